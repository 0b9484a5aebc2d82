"""Memory and bytes, which a lost release or a needless gather would leave the numbers blind to."""

import pytest
import torch

import zerograph
from benchmarks import window
from tests.models import Stack
from tests.ranks import on_ranks, slow
from tests.world import capture, data, micro_loop, plain_loop, runtime_of
from zerograph.comm.buffer_pool import BufferPool

pytestmark = pytest.mark.shares_graphs


@pytest.mark.parametrize("mode", [slow(window.MODES[0]), *window.MODES[1:]])
@on_ranks(4)
def test_a_rank_peaks_under_one_model_size(world, mode):
    # Shards and their gradients are half a model on four ranks.
    assert 0.5 < window.peak_in_model_sizes(mode, torch.device("cpu"), width=256) < 1.0


@pytest.mark.parametrize("captured", [True, False], ids=["graph", "eager"])
@pytest.mark.parametrize(("stage", "sizes"), [(0, 2), slow(1, 2), (2, 2), (3, 3 - 2 / 8)])
@on_ranks(2, 3, seed=8)
def test_a_step_sends_what_the_zero_paper_says(world, stage, sizes, captured):
    model = Stack(depth=8, hidden=12)
    model_bytes = sum(parameter.nbytes for parameter in model.parameters())
    world.compile(model, stage=stage)
    before = zerograph.explain(model).traffic["sent_bytes"]
    with capture(captured):
        plain_loop(steps=2, lr=0.01)(model, world.own)
    sent = (zerograph.explain(model).traffic["sent_bytes"] - before) / 2
    assert sent == pytest.approx(sizes * model_bytes * (world.size - 1) / world.size)


@on_ranks(2)
def test_stage_2_gathers_only_what_a_step_changed(world):
    model = Stack()
    model.blocks[0].requires_grad_(False)
    world.compile(model, stage=2)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    gathers = []
    for step in range(2):
        for micro in range(2):
            model(data(step, micro)).sum().backward()
            gathers.append(zerograph.explain(model).traffic["all_gathers"])
        optimizer.step()
    assert gathers == [4, 4, 7, 7]


@pytest.mark.parametrize("depth", [8, 16])
@on_ranks(2)
def test_buffers_are_reused_within_a_step_and_given_back_after_it(world, depth):
    model = world.compile(Stack(depth=depth))
    pools = runtime_of(model).gatherer.pool, runtime_of(model).reducer.pool
    for steps in (1, 2, 3):
        plain_loop(steps=1, lr=0.001)(model, world.own)
        assert [pool.allocations for pool in pools] == [2 * steps, steps]
        assert not any(pool.storages for pool in pools)


@pytest.mark.parametrize(
    ("settings", "per_step"),
    # Twice each: a forward, a backward and their ends. Two for the optimizer step. With a
    # budget, the second micro-step gathers nothing, but ranks agree on edits and on what waits.
    [({}, 10), ({"stage": 1}, 14), ({"memory_budget": "1MiB"}, 12)],
)
@on_ranks(2)
def test_negotiations_do_not_grow_with_the_depth_while_ranks_agree(world, settings, per_step):
    model = world.compile(Stack(depth=7), **settings)
    coordinator, loop = (
        runtime_of(model).group_state.coordinator,
        micro_loop("no_sync", steps=1, micro_steps=2),
    )
    loop(model, world.own)
    exchanges, served = coordinator.channel.watchdog.exchanges, coordinator.shadowed
    loop(model, world.own)
    assert (coordinator.channel.watchdog.exchanges - exchanges, coordinator.shadowed - served) == (
        per_step,
        0,
    )


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_no_transfer_outlives_a_profiler(world, stage):
    model = world.compile(Stack(), hostile=False, stage=stage)
    for work in (lambda: plain_loop(steps=1)(model, world.own), lambda: model.blocks[0](data(0))):
        with capture(False), torch.profiler.profile():
            work()
        held = runtime_of(model).gatherer.held.values()
        assert all(unit.transfer is None for unit in held)
    assert held


def test_a_buffer_is_not_reused_while_a_view_of_it_lives():
    pool = BufferPool(torch.device("cpu"))
    first = pool.take(100)
    address, view = first.data_ptr(), first[10:20]
    del first
    assert pool.take(100).data_ptr() != address
    del view
    assert pool.take(90).data_ptr() == address


def test_a_block_does_not_inherit_the_larger_buffer_of_the_embedding():
    pool = BufferPool(torch.device("cpu"))
    pool.take(1600)
    assert len(pool.take(1200)) == 1200 and len(pool.storages) == 1
