"""`GatheredParameters` shows whole values, and keeps one rank's edits or raises."""

import copy

import pytest
import torch
from torch import nn

import zerograph
from tests.models import Awkward, Block, Stack
from tests.ranks import on_ranks
from tests.world import capture, data, plain_loop
from zerograph.deepspeed.runtime.zero import GatheredParameters


@pytest.mark.parametrize("stage", range(4))
@on_ranks(1, 2, 3)
def test_parameters_are_whole_inside(world, stage):
    reference = Awkward()
    model = world.compile(copy.deepcopy(reference), stage=stage)
    held = list(model.parameters())
    with GatheredParameters(held):
        for ours, theirs in zip(held, reference.parameters(), strict=True):
            assert torch.equal(ours, theirs) and ours.data.tolist() == theirs.tolist()
            assert type(ours.detach().clone()) is torch.Tensor
        torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert all(a is b for a, b in zip(held, model.parameters(), strict=True))
    assert all(hasattr(parameter, "to_local") == (stage > 0) for parameter in held)


def edit(block):
    block.up.weight.data[6] = 3
    with torch.no_grad():
        block.up.bias += 1
    block.down.weight.data = torch.full((6, 7), 0.25)
    nn.init.zeros_(block.down.bias)


@pytest.mark.parametrize(
    "settings",
    [{"stage": 0}, {"stage": 1}, {"stage": 2}, {}, {"memory_budget": "1MiB"}],
    ids=str,
)
@on_ranks(2, 3)
def test_an_edit_reaches_masters_and_weights(world, settings):
    reference = Stack()
    model = world.compile(copy.deepcopy(reference), precision="bf16", **settings)
    with capture(False):
        model(data(0)).sum().backward()
        with GatheredParameters(model.blocks[2].parameters(), modifier_rank=1):
            if world.rank == 1:
                edit(model.blocks[2])
            else:
                model.blocks[2].up.weight.data.fill_(9)
        edit(reference.blocks[2])
        with torch.no_grad():
            output = model(data(0).bfloat16())
    weights = zerograph.full_state_dict(model)
    torch.testing.assert_close(weights, reference.state_dict(), atol=0, rtol=0)
    assert torch.equal(output, reference.bfloat16()(data(0).bfloat16()))


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(2)
def test_an_edit_without_a_modifier_raises_and_is_undone(world, stage):
    def train(model, over_ranks):
        if over_ranks == world.own:
            with (
                pytest.raises(zerograph.UnsupportedError, match=r"rank 1 has edited 'up\.weight'"),
                GatheredParameters(model.parameters()),
            ):
                model.up.weight.data[0, 0] += world.rank
        return plain_loop()(model, over_ranks)

    world.check(Block(), train, False, stage=stage)


@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks(2, 3)
def test_edits_that_all_ranks_make_alike_need_no_modifier_rank(world, stage):
    def train(model, over_ranks):
        plain_loop(steps=1)(model, over_ranks)
        with GatheredParameters(model.parameters()):
            edit(model.blocks[2])
        return plain_loop(steps=1, lr=0.01)(model, over_ranks)

    world.check(Stack(), train, False, stage=stage)


@on_ranks(2)
def test_blocks_nest_and_a_forward_inside_is_right_or_raises(world):
    reference = Block()
    model = world.compile(copy.deepcopy(reference))
    with capture(False), torch.no_grad(), GatheredParameters(model.parameters(), modifier_rank=0):
        torch.testing.assert_close(model(data(0)), reference(data(0)))
        with GatheredParameters([model.up.bias, None, nn.Parameter(data(1))], modifier_rank=1):
            model.up.bias.fill_(world.rank)
        with pytest.raises(zerograph.UnsupportedError, match=r"'up\.bias' was edited inside"):
            model(data(0))
    assert zerograph.full_state_dict(model)["up.bias"].tolist() == [1] * 7


@on_ranks(2)
def test_ranks_that_ask_for_different_things_are_told(world):
    model = world.compile(Block())
    with pytest.raises(zerograph.RankMismatchError, match=r"'up\.weight' .* on rank 0 and 'up\.b"):
        GatheredParameters(list(model.parameters())[world.rank]).__enter__()
    with pytest.raises(zerograph.ConfigError, match="'modifier_rank' is 7"):
        GatheredParameters(model.up.bias, modifier_rank=7).__enter__()
