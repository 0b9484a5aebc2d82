"""One schedule covers a forward or a backward, and a rank that leaves it gets the same result."""

import logging
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.optim.optimizer import register_optimizer_step_pre_hook

import zerograph
from tests import factories
from tests.analysis.test_predictions import offline
from tests.models import Block, Routed, Stack
from tests.ranks import on_ranks, slow
from tests.world import capture, data, micro_loop, plain_loop, postponing, runtime_of, whole
from zerograph import _torch
from zerograph.capture.lowering import KernelCache
from zerograph.capture.modules import module_state_of
from zerograph.coordination.group_state import group_state_of
from zerograph.passes import ir
from zerograph.schedule.nodes import Compute

pytestmark = pytest.mark.shares_graphs

USUAL = (0, 1, 2, 3, 4)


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


def profiled_nodes(work):
    """The profiler's ranges, as the pairs that `listed_nodes` gives."""
    with torch.profiler.profile() as profiler:
        work()
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    names = (e.name.removeprefix("zerograph::") for e in events if e.name.startswith("zerograph::"))
    return [(op, unit * (op != "compute")) for op, _, unit in (n.partition(" ") for n in names)]


def listed_nodes(step):
    return [(n["op"], n.get("unit", "") * (n["op"] != "wait_reductions")) for n in step["nodes"]]


@pytest.mark.parametrize(
    "settings",
    [
        {"stage": 3},
        slow({"stage": 1}),
        slow({"stage": 0}),
        slow({"stage": 2}),
        slow({"stage": 3, "memory_budget": "2MiB"}),
    ],
    ids=str,
)
@on_ranks(2)
def test_explain_the_dump_and_the_profiler_list_the_same_nodes(world, settings):
    settings = {"backend": "eager", "persistence_threshold": 200, **settings}
    seen = []

    def count_units(graph, context):
        seen.append(len(ir.calls(graph, Compute)))
        return graph

    model, inputs = factories.deep_llama()
    world.compile(model, hostile=False, single_messages=True, passes=[count_units], **settings)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def backwards():
        for block in ("no_sync", "plain"):
            with postponing(model, block):
                model(**inputs).loss.backward()

    backwards()
    profiled = profiled_nodes(lambda: (optimizer.step(), optimizer.zero_grad(), backwards()))
    live = zerograph.explain(model, micro_steps=2).to_dict()
    assert set(seen) == {10}, "the embedding, eight blocks and the head"
    assert (live["epoch"], live["left_schedule"]) == (0, {})
    assert profiled == listed_nodes(live)
    if world.rank == 0:
        assert listed_nodes(offline(world, "deep_llama", 2, settings)) == listed_nodes(live)

    # Each gather is waited for once, and no unit is gathered twice or released for nothing.
    state = {}
    allowed = {"all_gather": (None, "release"), "wait": ("all_gather",), "release": ("wait",)}
    for op, unit in listed_nodes(live):
        if op in allowed and not unit.startswith("small"):
            assert state.get(unit) in allowed[op], (op, unit)
            state[unit] = op


class TowerLast(Stack):
    def __init__(self):
        super().__init__()
        self.tower = Block()

    def forward(self, x):
        return super().forward(self.tower(x))


@pytest.mark.parametrize("scope", ["model", "blocks", "eager"])
@on_ranks(2)
def test_another_fixed_order_is_planned_once_and_invalidate_drops_it(world, scope):
    captured, options = scope != "eager", {"capture": "blocks" if scope == "eager" else scope}
    with mock.patch.object(logging.getLogger("zerograph.compile"), "info") as info:
        model = world.check(TowerLast(), plain_loop(steps=4, lr=0.02), captured, **options)
    messages = [call.args[0] % call.args[1:] for call in info.call_args_list]
    assert [message for message in messages if message.startswith("Planning")] == [
        "Planning the forward again in the order in which it ran: "
        "it used 'tower' where the schedule has 'blocks.0'.",
        "Planning the backward again in the order in which it ran: "
        "it used 'blocks.3' where the schedule has 'tower'.",
    ] * (world.rank == 0)

    def first_gather():
        step = zerograph.explain(model).to_dict()
        assert not step["left_schedule"]
        return step["epoch"], step["nodes"][0]["unit"]

    def negotiations():
        watchdog = runtime_of(model).group_state.coordinator.channel.watchdog
        before = watchdog.exchanges
        with capture(captured):
            model(data(0)).sum().backward()
        return watchdog.exchanges - before

    assert (first_gather(), negotiations()) == ((2, "tower"), 4)
    zerograph.invalidate(model)
    assert first_gather() == (3, "blocks.0")
    assert negotiations() > 4


@on_ranks(2)
def test_explain_says_where_a_rank_left_the_schedule(world):
    def loss(model, step, rank):
        return (
            model(data(step, rank), (0, 3, 4) if (step, rank) == (2, 1) else USUAL).square().mean()
        )

    explanation = zerograph.explain(world.check(Routed(), plain_loop(loss, lr=0.02), False))
    line = "The forward left its schedule: it used 'blocks.3' where the schedule has 'blocks.1'"
    assert (line in explanation.summary()) == (world.rank == 1)
    assert bool(explanation.to_dict()["left_schedule"]) == (world.rank == 1)


class AddsUp(Stack):
    """It has a collective of its own between its blocks, and can skip or shrink before that."""

    def forward(self, x, add_up, rows=3, skipped=()):
        for index, block in enumerate(self.blocks):
            if index not in skipped:
                x = block(x if index < 1 else x[:rows])
            if index == 3:
                add_up()
        return x


@pytest.mark.parametrize("change", [{"rows": 2}, {"skipped": (1, 2)}], ids=["recompile", "skip"])
@on_ranks(2)
def test_a_users_collective_in_a_forward_survives_one_rank_that_changes(world, change):
    totals = []

    def add_up():
        totals.append(torch.ones(1))
        dist.all_reduce(totals[-1], group=world.group)

    def loss(model, step, rank):
        own = add_up if module_state_of(model) else lambda: None
        options = change if (step, rank) == (3, 1) else {}
        return model(data(step, rank), own, **options).square().mean()

    loop = plain_loop(loss, steps=5, lr=0.02)
    model = world.check(AddsUp(depth=8), loop, timeout=20)
    assert totals == [2] * 5 and zerograph.explain(model).epoch == 0


@on_ranks(2)
def test_two_models_in_one_backward_need_no_extra_collective(world):
    models = [world.compile(Stack(), persistence_threshold=7) for _ in range(2)]
    coordinator = runtime_of(models[0]).group_state.coordinator
    before = coordinator.shadowed
    for step in range(4):
        models[1](models[0](data(step))).sum().backward()
    assert coordinator.shadowed == before


class Discarding(Stack):
    def forward(self, x, discarded):
        for index, block in enumerate(self.blocks):
            result = block(x)
            x = x if index in discarded else result
        return x


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("threshold", [0, 7])
@on_ranks(2, 3, seed=1)
def test_a_block_that_no_loss_depends_on_for_once_gets_no_gradient(world, stage, threshold):
    def loss(model, step, rank):
        return model(data(step, rank), (0, 1) if step == 3 else ()).square().mean()

    coordinator = group_state_of(world.group, 60).coordinator
    before, options = coordinator.withdrawn, {"stage": stage, "persistence_threshold": threshold}
    world.check(Discarding(), plain_loop(loss, steps=5, lr=0.02), captured=False, **options)
    assert coordinator.withdrawn > before


@on_ranks(2)
def routes_after_steady_steps(world, sequences, block, stage):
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
def test_any_sequences_after_steady_steps(ranks, sequences, block, stage):
    arguments = {"sequences": sequences, "block": block, "stage": stage}
    ranks.run(__name__, "routes_after_steady_steps", 2, arguments)


class Shrinking(Stack):
    def forward(self, x, rows):
        for index, block in enumerate(self.blocks):
            x = block(x if index < 2 else x[:rows])
        return x


@pytest.mark.traces_anew
@on_ranks(2)
def test_a_rank_that_recompiles_in_the_middle_of_its_schedule_outlasts_the_timeout(world):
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
def test_autograd_grad_after_steady_steps_leaves_no_gradient(world):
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
def test_a_backward_that_raises_alike_after_steady_steps_keeps_the_earlier_gradients(world):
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


@on_ranks(2)
def test_an_order_that_comes_after_the_first_step_is_planned_too(world):
    """That is a vision tower's, if the first batch has no image."""
    routes = [(2, 3, 4)] + [(0, 1, 2, 3, 4)] * 3 + [(2, 3, 4)] * 3
    departures = []

    def loss(model, step, rank):
        output = model(data(step, rank), routes[step])
        if hasattr(model, "no_sync"):
            departures.append(runtime_of(model).executor.departure is not None)
        return output.square().mean()

    model = world.check(Routed(), plain_loop(loss, len(routes), lr=0.01), captured=False, window=3)
    assert departures == [True, True, True, False, True, True, False]
    # The forward and the backward were each planned for two orders, and once for each.
    assert zerograph.explain(model).epoch == 4
