"""Every way to shard gives one process's result on NCCL ranks, with no race."""

import copy

import pytest
import torch

import zerograph
from tests.gpu.watching import host_waits, late_loss
from tests.models import (
    Awkward,
    Block,
    BreakInside,
    Checkpointed,
    FewRows,
    Routed,
    Stack,
    Uncaptured,
)
from tests.moe.test_moe import Mixture, training
from tests.ranks import on_ranks, slow
from tests.world import (
    PARTLY,
    by_layer_loop,
    capture,
    data,
    micro_loop,
    plain_loop,
    runtime_of,
    whole,
)
from zerograph.comm import launch_order
from zerograph.sharding.mesh import MeshDim

pytestmark = pytest.mark.shares_graphs

LOOSE = {"tolerance": 1e-4}


@pytest.mark.parametrize("stage", range(4))
@on_ranks(2, 4)
def test_awkward_parameters(world, stage):
    world.check(Awkward(), plain_loop(late_loss), False, window=3, stage=stage, **LOOSE)


@pytest.mark.parametrize("captured", [False, slow(True)])
@on_ranks(4)
def test_small_parameters_travel_packed(world, captured):
    loop = plain_loop(late_loss)
    world.check(Awkward(), loop, captured, window=3, persistence_threshold=20, **LOOSE)


@on_ranks(2)
def test_awkward_parameters_in_a_graph(world):
    world.check(Awkward(), plain_loop(late_loss), window=3, persistence_threshold=20, **LOOSE)


@on_ranks(2, 4)
def test_shards_on_other_dimensions(world):
    world.check(FewRows(), plain_loop(late_loss), captured=False, **LOOSE)


@on_ranks(2)
def test_units_that_travel_as_one_message(world):
    world.check(Stack(hidden=12), plain_loop(late_loss), False, single_messages=True, **LOOSE)


@on_ranks(2)
def test_graph_breaks_and_code_outside_graphs(world):
    model = Stack(BreakInside)
    model.blocks[2] = Uncaptured()
    world.check(model, plain_loop(late_loss), PARTLY, capture="blocks", **LOOSE)


@pytest.mark.parametrize("reentrant", [False, slow(True)])
@on_ranks(2)
def test_checkpointed_blocks(world, reentrant):
    world.check(Checkpointed(reentrant), plain_loop(late_loss), capture="blocks", **LOOSE)


@pytest.mark.parametrize(
    ("block", "settings"),
    [
        ("coalesce", {}),
        ("no_sync", {"stage": 1}),
        ("no_sync", {"memory_budget": 4000}),
        ("no_sync", {"memory_budget": "auto", "persistence_threshold": 7}),
    ],
    ids=str,
)
@on_ranks(2)
def test_postponed_reductions(world, block, settings):
    world.check(Stack(), micro_loop(block, late_loss, clip=0.5), **LOOSE, **settings)


@pytest.mark.parametrize("settings", [{}, {"offload_param": "cpu"}], ids=str)
@on_ranks(2)
def test_accumulation_by_layer(world, settings):
    world.check(Stack(), by_layer_loop(late_loss), **LOOSE, **settings)


@pytest.mark.parametrize("settings", [{"shard_size": 2}, {"hpz_partition_size": 2}], ids=str)
@on_ranks(4)
def test_hybrid_sharding_and_hpz(world, settings):
    world.check(Awkward(), plain_loop(late_loss), False, window=3, **LOOSE, **settings)


@on_ranks(2, 4)
def test_quantized_weights_and_gradients(world):
    reference = Stack().to(world.device)
    settings = {"quantized_weights": True, "quantized_gradients": True, "ranks_per_node": 2}
    model = world.compile(copy.deepcopy(reference), **settings)
    with capture(False):
        late_loss(model, world.rank).backward()
    world.mean(lambda rank: late_loss(reference, rank)).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        # int4 has seven steps on either side of zero.
        step = theirs.grad.abs().max().item() / 7
        torch.testing.assert_close(whole(ours.grad), theirs.grad, atol=2 * step, rtol=0)


@on_ranks(2)
def test_expert_parallelism(world):
    loop = training(lambda model, *key: model(data(*key)))
    world.check(Mixture(2), loop, False, window=3, **LOOSE)


@on_ranks(1)
def test_a_layer_of_experts_makes_the_host_wait_once(world):
    layer = zerograph.MoE(6, Block(), 4, k=2, capacity_factor=0.5, min_capacity=1).to(world.device)
    batch = data(0)
    layer(batch)
    assert host_waits(lambda: layer(batch)) == 1


@pytest.mark.parametrize("stage", [slow(1), 3])
@on_ranks(2, 4)
def test_ranks_that_run_different_blocks(world, stage):
    def loss(model, step, micro, rank):
        route = [(0, 1, 2), (4, 3), (2, 1, 1)][(step + micro + rank) % 3]
        return model(data(step, rank), route).square().mean()

    world.check(Routed(), micro_loop("no_sync", loss, steps=2), False, stage=stage, **LOOSE)


@on_ranks(2)
def test_reductions_have_a_communicator_of_their_own(world):
    assert launch_order.keeps_order(world.group, world.device)
    communicator = runtime_of(world.compile(Stack())).communicator
    assert communicator.reducing_over(MeshDim(2)).group is not communicator.over(MeshDim(2)).group


@on_ranks(2)
def test_bf16_equals_a_cast_copy(world):
    reference = Stack().to(world.device)
    model = world.compile(copy.deepcopy(reference), precision="bf16")
    model(data(0)).sum().backward()
    reference.bfloat16()(data(0).bfloat16()).sum().backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad.float(), atol=0.05, rtol=0.02)
    assert zerograph.explain(model).traffic["reductions"] == 4
