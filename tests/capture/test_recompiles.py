"""Batches of other lengths or aliases share their graphs, and levels share their trace."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from tests.capture.test_capture import graphs_compiled
from tests.hf.test_transformers import build, tokens
from tests.memory.steps import Limited, Wide, at_level, levels
from tests.models import Stack
from tests.ranks import on_ranks, slow
from tests.tokens.batches import Pair, right_padded
from tests.tokens.test_stacks import Attention, Decoder
from tests.world import data, plain_loop, runtime_of, whole
from zerograph import _torch
from zerograph.schedule.plan import Level
from zerograph.tokens.batch import Batch


@pytest.mark.parametrize(
    ("lengths", "compiling_steps"),
    [
        ((19, 25, 32, 5), [0]),
        slow((32, 19, 25, 32), [0, 1]),
        slow((32, 32, 32, 32), [0]),
        # That is the width of the MLP too, which must stay a constant.
        slow((22, 19, 25, 32), [0, 1]),
    ],
)
@on_ranks(1)
def test_changing_lengths_are_compiled_once(world, lengths, compiling_steps):
    if not hasattr(torch.compiler.config, "dynamic_values"):
        compiling_steps = [0, 1] if lengths[0] != lengths[1] else [0]
    steps, built = [], []

    def interpreted(graph, inputs):
        built.append((steps[-1], bool(_torch.symbols_in(inputs))))
        return lambda arguments: graph.forward(*arguments)

    def loss(model, step, rank):
        steps.append(step)
        ids = tokens(step, rank, length=lengths[step])
        mask = torch.ones_like(ids)
        mask[1, -2:] = 0
        return model(ids, mask, labels=ids.masked_fill(mask == 0, -100)).loss

    # The code after a graph break is the library's, and so has the graphs of earlier tests.
    torch.compiler.reset()
    before = graphs_compiled()
    with mock.patch.object(_torch, "inductor_compile", interpreted):
        world.check(build("llama"), plain_loop(loss, steps=4), backend="inductor", capture="blocks")
    torch.compiler.reset()
    assert sorted({step for step, _ in built}) == compiling_steps
    # The embedding, the block, the norm, and the head with the loss have a graph each.
    assert graphs_compiled() - before == 4 * len(compiling_steps)
    # A fixed length keeps the kernels that are built for it alone.
    assert any(is_symbolic for _, is_symbolic in built) == (len(set(lengths)) > 1)


@pytest.mark.parametrize("name", ["attention_mask", "position_ids"])
def test_a_length_is_taken_to_change_unless_it_is_round(name):
    def guess(length, name=name):
        return Batch({name: torch.ones(2, length, dtype=torch.int64)}).changing_length()

    assert [guess(length) for length in (17, 93, 1001)] == [17, 93, 1001]
    assert {guess(length) for length in (0, 1, 9, 80, 300, 1023, 2048)} == {None}
    assert guess(93, "input_ids") is None


class Labelled(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(53, 53)

    def forward(self, input_ids, labels, **others):
        logits = self.table(input_ids + others.get("position_ids", 0))
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


@on_ranks(1)
def test_one_tensor_may_be_both_the_ids_and_the_labels(world):
    def loss(model, step, rank):
        ids = tokens(step, rank)
        others = {"position_ids": torch.zeros_like(ids)} if step == 0 else {"use_cache": False}
        return model(input_ids=ids, labels=ids if step % 2 else ids.clone(), **others)

    model = world.check(Labelled(), plain_loop(loss))
    assert runtime_of(model).compile_log.traces == 2


class Scaled(Wide):
    """Dynamo takes a float for a symbol once it has differed between two blocks."""

    scale = 1.0

    def forward(self, x):
        return super().forward(x) * self.scale


@pytest.mark.parametrize("scales_differ", [False, slow(True)])
@on_ranks(1)
def test_a_further_level_is_compiled_from_the_first_trace(world, scales_differ):
    plain = Stack(lambda: Scaled(dropout=0.2), depth=3).to(world.device)
    for number, block in enumerate(plain.blocks):
        block.scale = 1 + scales_differ * number / 4
    model, traces, nbytes = Limited(world, plain, 100).model, [], []
    x = data(0, shape=(512, 32)).requires_grad_()
    torch.manual_seed(0)
    plain(x).square().mean().backward()
    for level in (Level.INPUT, Level.EVERYTHING, Level.PRODUCTS):
        saved = []
        with (
            at_level(level),
            torch.autograd.graph.saved_tensors_hooks(
                lambda tensor, saved=saved: saved.append(tensor.nbytes) or tensor,
                lambda tensor: tensor,
            ),
        ):
            torch.manual_seed(0)
            model(x).square().mean().backward()
        assert set(levels(model)) == {level.name.lower()}
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(whole(ours.grad), theirs.grad)
        model.zero_grad()
        traces.append(counters["aot_autograd"]["total"])
        nbytes.append(sum(saved))
    assert nbytes[0] < nbytes[2] <= nbytes[1]
    assert scales_differ or len(set(traces)) == 1


class Leaky(Attention):
    def forward(self, x, mask):
        x = super().forward(x, mask)
        return nn.functional.leaky_relu(x, self.slope) * self.scale


# torch keeps a factor as a symbol, and traces again to make a slope a constant.
@pytest.mark.parametrize("name", ["slope", slow("scale")])
@on_ranks(1)
def test_blocks_on_a_list_of_tokens_may_differ_in_a_float(world, name):
    plain = Decoder()
    plain.blocks.extend(Leaky("mask") for _ in range(2))
    for block in plain.blocks:
        block.slope = block.scale = 0.5
    setattr(block, name, 0.25)
    pair = Pair(world, plain, padding_free=True)
    for _ in range(2):
        tokens = pair.check(right_padded(), lambda model, batch: model(*batch.values()))
    assert tokens["computed"] == 26
