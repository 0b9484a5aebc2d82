"""16-bit compute with fp32 masters, and autocast."""

import copy

import pytest
import torch
from torch import nn

import zerograph
from tests.models import Block, Stack
from tests.ranks import on_ranks
from tests.world import capture, data, whole

pytestmark = pytest.mark.shares_graphs

both_ways = pytest.mark.parametrize("captured", [True, False], ids=["graph", "eager"])


@both_ways
@pytest.mark.parametrize("stage", range(4))
@on_ranks(1, 2, 3, seed=3)
def test_bf16_equals_a_cast_copy_with_fp32_masters(world, stage, captured):
    masters = Stack()
    model = world.compile(
        copy.deepcopy(masters), stage=stage, precision="bf16", persistence_threshold=7
    )
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.05) for m in (masters, model)]
    for step in range(3):
        for rank in range(world.size):
            cast = copy.deepcopy(masters).bfloat16()
            cast(data(step, rank).bfloat16()).float().square().mean().backward()
            for master, weight in zip(masters.parameters(), cast.parameters(), strict=True):
                share = weight.grad.float() / world.size
                master.grad = share if master.grad is None else master.grad + share
        with capture(captured):
            output = model(data(step, world.rank).bfloat16())
            output.float().square().mean().backward()
        assert output.dtype == torch.bfloat16
        assert {(p.dtype, p.grad.dtype) for p in model.parameters()} == {(torch.float32,) * 2}
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(zerograph.full_state_dict(model), masters.state_dict())


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(2)
def test_a_frozen_weight_gets_its_master_when_it_trains(world, stage):
    model = nn.Sequential(Block().requires_grad_(False), nn.BatchNorm1d(6), Block().bfloat16())
    world.compile(model, stage=stage, precision="bf16")
    weight = model[0].up.weight
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    assert (weight.dtype, model[2].up.weight.dtype) == (torch.bfloat16, torch.float32)
    model(data(world.rank)).square().mean().backward()
    assert weight.grad is None
    assert model[1].running_mean.dtype == torch.float32 and model[1].running_mean.any()

    before = whole(weight).detach().float().clone()
    weight.requires_grad_()
    model(data(world.rank)).square().mean().backward()
    optimizer.step()
    assert model[0].up.weight is weight and weight.dtype == weight.grad.dtype == torch.float32
    assert weight.grad.abs().sum() > 0
    torch.testing.assert_close(whole(weight), before - 1e-4 * whole(weight.grad), atol=1e-7, rtol=0)


@both_ways
@on_ranks(1, 2, 3, seed=2)
def test_autocast(world, captured):
    def train(model, over_ranks):
        # The oracle divides afterwards, as ranks do: a third of a loss rounds differently in bf16.
        scale = world.size if over_ranks == world.mean else 1
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1 / scale)

        def loss(rank):
            with torch.autocast("cpu", torch.bfloat16):
                return model(data(step, rank)).square().mean()

        for step in range(3):  # noqa: B007
            (scale * over_ranks(loss)).backward()
            optimizer.step()
            optimizer.zero_grad()

    world.check(Stack(), train, captured)


@both_ways
@on_ranks(2)
def test_autocast_saves_no_cast_weight(world, captured):
    model = world.compile(Stack(hidden=50))
    saved = []
    with (
        capture(captured),
        torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.append(t.numel()) or t, lambda t: t
        ),
        torch.autocast("cpu", torch.bfloat16),
    ):
        model(data(0).requires_grad_())
    assert 0 < max(saved) < 6 * 50


@on_ranks(3)
def test_a_bf16_model_keeps_its_dtype(world):
    reference = Stack().bfloat16()
    model = world.compile(copy.deepcopy(reference))
    model(data(0).bfloat16()).sum().backward()
    reference(data(0).bfloat16()).sum().backward()
    # Equal terms, added in fp32, average to themselves.
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert torch.equal(whole(ours.grad), theirs.grad)


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("sums", ["fp16", "fp32"])
@on_ranks(2, 3)
def test_fp16_reductions_do_not_overflow_where_the_mean_fits(world, sums, stage):
    settings = {"communication_data_type": "fp16", "grad_accum_dtype": sums, "stage": stage}
    model = world.compile(nn.Linear(6, 5), precision="fp16", persistence_threshold=7, **settings)
    with capture(False):
        (40000 * model(torch.ones(1, 6)).float()).sum().backward()
    for parameter in model.parameters():
        expected = torch.full(parameter.shape, 40000.0)
        torch.testing.assert_close(whole(parameter.grad).float(), expected, atol=64, rtol=0)
