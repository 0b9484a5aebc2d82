"""Models for `zerograph schedule tests.factories:NAME`."""

import torch
import transformers as hf
from torch import nn

from tests.models import Block, BreakInside, Checkpointed, FewRows, Stack

MARKUP = '<img src=x onerror="alert(1)"></pre></title>\x1b[2J'


def wide(block=Block):
    return Stack(block, depth=6, width=128, hidden=192), torch.ones(8, 16, 128)


def few_rows():
    return FewRows(width=128, hidden=191), torch.ones(4, 128)


def broken():
    return wide(BreakInside)


def deep():
    return Stack(depth=11).to("cpu"), (torch.ones(3, 6),)


def alternating():
    blocks = [Block(hidden=hidden) for _ in range(8) for hidden in (18000, 20000)]
    return nn.Sequential(*blocks), torch.ones(3, 6)


def huge():
    print("a factory that prints")
    return Stack(depth=12, width=2**14, hidden=2**15), {"x": torch.ones(1, 2**14)}


def checkpointed():
    model = Checkpointed(reentrant=False, block=lambda: Block(64, 1024))
    return model, torch.ones(512, 64)


def llama(layers=2):
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}
    config = hf.LlamaConfig(vocab_size=512, num_hidden_layers=layers, use_cache=False, **sizes)
    tokens = torch.ones(2, 32, dtype=torch.long)
    return hf.LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens.clone()}


def deep_llama():
    return llama(layers=8)


def tied():
    config = hf.GPT2Config(vocab_size=300, n_embd=16, n_layer=8, n_head=2, use_cache=False)
    tokens = torch.ones(2, 8, dtype=torch.long)
    return hf.GPT2LMHeadModel(config), {"input_ids": tokens, "labels": tokens.clone()}


class Irregular(Stack):
    def forward(self, x):
        for number, block in enumerate(self.blocks):
            x = block(x).repeat(1 + (number == 5), 1)
        return x


def irregular():
    return Irregular(depth=9), torch.ones(3, 6)


class Branching(Stack):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x


def branching():
    return Branching(), torch.ones(3, 6)


class Counting(Stack):
    def forward(self, x):
        return super().forward(x).repeat(x.long().max().item(), 1)


def counting():
    return Counting(), torch.ones(3, 6)


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({MARKUP: Block(), "plain": Block(), "third": Block()})

    def forward(self, x):
        self.logged = x.max().item()
        return sum(part(x) for part in self.parts.values())


def named():
    return Named(), torch.ones(3, 6)


def mismatched():
    return Stack(), torch.ones(3, 5)


def frozen():
    return Stack().requires_grad_(False), torch.ones(3, 6)


def only_a_model():
    return Stack()


def failing():
    raise KeyError("no such\nsetting")
