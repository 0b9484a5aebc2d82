"""Many graphs share one negotiation, and a forecast that turns out wrong changes no result."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.optim.optimizer import register_optimizer_step_pre_hook

import zerograph
from tests.models import Routed, Stack
from tests.ranks import on_ranks
from tests.world import capture, data, micro_loop, plain_loop, runtime_of, whole
from zerograph import _torch
from zerograph.capture.lowering import KernelCache
from zerograph.capture.modules import module_state_of
from zerograph.coordination.group_state import group_state_of
from zerograph.coordination.habits import Habits
from zerograph.coordination.requests import CollectiveRequest

USUAL = (0, 1, 2, 3, 4)


def foretold(habits, units, situation="forward"):
    """How many requests are announced for a stretch of gathers."""
    requests = [CollectiveRequest("gather", 0, unit) for unit in units]
    habits.begin(0, situation)
    announced = habits.extend(requests[:1])
    for request in requests:
        habits.note(request)
    habits.end()
    return len(announced)


def test_each_break_doubles_the_repeats_that_a_habit_takes():
    habits, long, short = Habits(), (0, 1, 2), (0, 2)
    assert [foretold(habits, long) for _ in range(3)] == [1, 1, 3]
    assert foretold(habits, long, "another") == 1
    assert [foretold(habits, short) for _ in range(6)] == [3, 1, 1, 1, 2, 2]


@pytest.mark.parametrize("captured", [True, False], ids=["regions", "eager"])
@on_ranks(2)
def test_a_steady_step_takes_four_negotiations_at_any_depth(world, captured):
    model = world.compile(Stack(depth=12), persistence_threshold=7)
    watchdog = runtime_of(model).group_state.coordinator.channel.watchdog
    with capture(captured):
        for step in range(3):
            before = watchdog.exchanges
            model(data(step)).sum().backward()
    assert watchdog.exchanges - before == 4


class Discarding(Stack):
    def forward(self, x, discarded):
        for index, block in enumerate(self.blocks):
            result = block(x)
            x = x if index in discarded else result
        return x


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("threshold", [0, 7])
@on_ranks(2, 3)
def test_a_block_that_no_loss_depends_on_for_once_gets_no_gradient(world, stage, threshold):
    def loss(model, step, rank):
        return model(data(step, rank), (0, 1) if step == 3 else ()).square().mean()

    coordinator = group_state_of(world.group, 60).coordinator
    before, options = coordinator.withdrawn, {"stage": stage, "persistence_threshold": threshold}
    world.check(Discarding(), plain_loop(loss, steps=5, lr=0.02), captured=False, **options)
    assert coordinator.withdrawn > before


@on_ranks(2)
def routes_after_a_habit(world, sequences, block, stage):
    def loss(model, step, micro, rank):
        sequence = sequences[2 * micro + rank] if step == 3 else USUAL
        return model(data(step, micro, rank), sequence).square().mean()

    def train(model, over_ranks):
        missing = []
        hook = register_optimizer_step_pre_hook(
            lambda *_: missing.append([p.grad is None for p in model.parameters()])
        )
        with hook:
            micro_loop(block, loss, steps=5, micro_steps=2)(model, over_ranks)
        return missing

    budget = None if block == "plain" else "1MiB"
    world.check(Routed(), train, False, window=5, stage=stage, memory_budget=budget)


@settings(max_examples=12, suppress_health_check=list(HealthCheck))
@given(
    sequences=st.tuples(*[st.sampled_from([USUAL, (0, 3, 4), (0, 1, 4), (0, 4), (4, 3, 4)])] * 4),
    block=st.sampled_from(["plain", "no_sync", "coalesce"]),
    stage=st.integers(0, 3),
)
def test_any_sequences_after_a_habit(ranks, sequences, block, stage):
    arguments = {"sequences": sequences, "block": block, "stage": stage}
    ranks.run(__name__, "routes_after_a_habit", 2, arguments)


class Shrinking(Stack):
    def forward(self, x, rows):
        for index, block in enumerate(self.blocks):
            x = block(x if index < 2 else x[:rows])
        return x


@on_ranks(2)
def test_a_rank_that_recompiles_in_the_middle_of_a_habit_outlasts_the_timeout(world):
    build, slow = KernelCache._build, []

    def slowly(*arguments):
        # A backward's kernel is built outside Dynamo, and the eager backend has no Inductor.
        with mock.patch.object(_torch, "is_compiler_code", lambda _: True):
            time.sleep(4 if slow and slow.pop() else 0)
        return build(*arguments)

    def loss(model, step, rank):
        late = step == 3 and rank == world.rank == 1 and module_state_of(model)
        slow.extend([True, True] if late else [])
        return model(data(step, rank), 2 if (step, rank) == (3, 1) else 3).square().mean()

    dist.barrier(world.group)
    with mock.patch.object(KernelCache, "_build", slowly):
        world.check(Shrinking(depth=6), plain_loop(loss, 4, 0.02), capture="blocks", timeout=3)
    assert not slow


@on_ranks(2)
def test_autograd_grad_after_a_habit_leaves_no_gradient(world):
    model = world.compile(Stack(), capture="blocks")
    for _ in range(3):
        model.zero_grad()
        model(data(world.rank)).sum().backward()
    expected = [whole(p.grad) for p in model.parameters()]
    model.zero_grad()
    found = torch.autograd.grad(model(data(world.rank)).sum(), list(model.parameters()))
    torch.testing.assert_close(list(map(whole, found)), expected)
    assert all(p.grad is None for p in model.parameters())


@on_ranks(2)
def test_a_backward_that_raises_alike_after_a_habit_keeps_the_earlier_gradients(world):
    def fail(_):
        raise ArithmeticError

    model = world.compile(Stack(), capture="blocks")
    for _ in range(3):
        model(data(world.rank)).sum().backward()
    first = model.blocks[0].up.weight
    expected = whole(first.grad)
    with model.blocks[1].register_forward_hook(lambda _, __, out: out.register_hook(fail) and None):
        loss = model(data(world.rank)).sum()
    with pytest.raises(ArithmeticError):
        loss.backward()
    zerograph.full_state_dict(model)
    torch.testing.assert_close(whole(first.grad), expected)
