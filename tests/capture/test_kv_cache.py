"""Blocks share a graph under transformers' default `use_cache=True`, and the cache stays right."""

import copy
import logging

import pytest
import torch
import transformers as hf
from torch import nn

import zerograph
from tests.capture.test_capture import graphs_compiled
from tests.hf.test_transformers import DECODER, VOCABULARY, loss_of, tokens
from tests.models import Stack
from tests.ranks import on_ranks, slow
from tests.world import data, plain_loop


def build(name, depth):
    if name == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 22, "num_layers": depth, "num_heads": 2}
        config = hf.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
        return hf.T5ForConditionalGeneration(config).eval()
    sizes = DECODER | {"num_hidden_layers": depth, "use_cache": True, "head_dim": 8}
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(name, **sizes)).eval()


def tensors_in(outputs):
    cache = next(value for value in outputs.values() if isinstance(value, hf.Cache))
    return cache, [outputs.logits, *([t for t in layer if t is not None] for layer in cache)]


@pytest.mark.parametrize("name", ["llama", "gpt2", *map(slow, ["gemma2", "gpt_neox", "opt", "t5"])])
@on_ranks(1)
def test_the_graphs_do_not_grow_with_the_depth(world, name):
    counts = []
    for depth in (3, 5):
        torch.compiler.reset()
        before, loop = graphs_compiled(), plain_loop(loss_of, steps=1)
        world.check(build(name, depth), loop, window=4, capture="blocks", persistence_threshold=40)
        counts.append(graphs_compiled() - before)
    assert counts[0] == counts[1]


@on_ranks(2)
def test_the_cache_is_that_of_a_plain_model_and_decoding_goes_on_from_it(world):
    reference = build("llama", 3)
    model, results = world.compile(copy.deepcopy(reference), capture="blocks"), []
    for each in (model, reference):
        with torch.no_grad():
            cache, first = tensors_in(each(tokens(world.rank)))
            assert vars(cache).keys() == vars(hf.DynamicCache(config=each.config)).keys()
            name = "cache" if "cache" in each(tokens(0)) else "past_key_values"
            results.append([first, tensors_in(each(tokens(1, length=1), **{name: cache}))[1]])
    torch.testing.assert_close(*results)
    assert not zerograph.explain(model).read_eagerly


class SharesKeys(nn.Module):
    """Writes to the cache under an index that equals its own in the first block only."""

    def __init__(self, layer_idx):
        super().__init__()
        self.layer_idx, self.shared, self.linear = layer_idx, layer_idx // 2, nn.Linear(6, 6)

    def forward(self, x, cache):
        states = self.linear(x)[None, None]
        keys, _ = cache.update(states, states, self.shared)
        return x + keys.mean(dim=(0, 1, 2)) * (1 + self.layer_idx)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(map(SharesKeys, range(4)))

    def forward(self, x):
        cache = hf.DynamicCache(config=hf.LlamaConfig(num_hidden_layers=4))
        for block in self.blocks:
            x = block(x, cache)
        return x


@on_ranks(1)
def test_another_index_than_the_blocks_own_reaches_its_layer(world):
    world.check(Decoder(), plain_loop(steps=1, lr=0.01), capture="blocks")


@on_ranks(2)
def test_the_first_rank_logs_what_it_compiles_and_why(world):
    records, logger = [], logging.getLogger("zerograph")
    handler = logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    model = world.compile(Stack(depth=8))
    logger.addHandler(handler)
    try:
        for length in (3, 3, 5):
            model(data(0, shape=(length, 6)).requires_grad_()).sum().backward()
    finally:
        logger.removeHandler(handler)
    if world.rank:
        assert not records
        return
    first, backward, again, _ = records
    assert first == "Compiling the forward of 'blocks.0' (Block), which has no graph yet."
    assert "backward" in backward and "'blocks.7.up.weight'" in backward
    assert "'blocks.0' (Block) again" in again and "size mismatch at index 0" in again
