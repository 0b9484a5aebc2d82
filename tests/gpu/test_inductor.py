"""Inductor's code for a GPU. On the host-memory device it is written, and its FX graph runs."""

import copy
import re

import pytest
import torch
import transformers as hf
from torch import nn

from tests import hostcuda
from tests.hf.test_transformers import DECODER, loss_of
from tests.models import Checkpointed
from tests.ranks import on_ranks
from tests.world import data, plain_loop, whole

SIZES = {"vocab_size": 1000, "hidden_size": 32, "intermediate_size": 48}


@on_ranks(2)
def test_a_llama_in_bf16_captured_by_blocks(world):
    reference = hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER | SIZES)).to(world.device)
    settings = {"precision": "bf16", "capture": "blocks", "persistence_threshold": 40}
    model = world.compile(copy.deepcopy(reference), backend="inductor", **settings)
    loss_of(model, world.rank).backward()
    world.mean(lambda rank: loss_of(reference, rank)).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert (whole(ours.grad) - theirs.grad).norm() < 0.03 * theirs.grad.norm()


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 1000, bias=False)

    def forward(self, x, labels):
        logits = self.linear(x)
        return nn.functional.cross_entropy(logits.float(), labels), logits


@pytest.mark.hostcuda
@on_ranks(1)
def test_a_loss_has_no_buffer_that_torch_compile_would_not_have(world):
    def large_buffers(model):
        hostcuda.inductor.sources.clear()
        labels = torch.arange(24, device=world.device)
        model(data(0, shape=(24, 32)).bfloat16().requires_grad_(), labels)[0].backward()
        allocation = r"empty_strided_cuda\(\(24, 1000\), .*torch\.(\w+)\)"
        return re.findall(allocation, "".join(hostcuda.inductor.sources))

    theirs = large_buffers(torch.compile(Head().to(world.device, torch.bfloat16)))
    ours = large_buffers(world.compile(Head(), backend="inductor", precision="bf16"))
    assert set(ours) == {"bfloat16"} and len(ours) <= len(theirs), (ours, theirs)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@on_ranks(2)
def test_dropout_under_checkpointing_draws_as_in_one_process(world, backend):
    model = Checkpointed(reentrant=False)
    for block in model.blocks:
        block.down = nn.Sequential(nn.Dropout(0.3), block.down)

    def loss(model, step, rank):
        torch.manual_seed(10 * step + rank)
        return model(data(step, rank)).square().mean()

    world.check(model, plain_loop(loss), backend=backend, tolerance=1e-4)
