"""Training under a memory budget: right weights, less traffic, and never more memory."""

import copy

import pytest
import torch

import zerograph
from benchmarks import window
from examples.own_pass import reductions_first
from tests.hf.test_transformers import build, tokens
from tests.models import Awkward, BreakInside, Checkpointed, Stack, Uncaptured
from tests.passes.test_planner import minimum_in
from tests.ranks import on_ranks, slow
from tests.world import PARTLY, REFUSED, capture, data, micro_loop, plain_loop, runtime_of
from zerograph.capture.lowering import KernelCache
from zerograph.memory import device
from zerograph.memory.budget import AutoBudget
from zerograph.memory.meter import MemoryMeter, Reading

pytestmark = pytest.mark.shares_graphs


def minimum_for(world, model, **settings):
    before = list(model.parameters())
    with pytest.raises(zerograph.ConfigError, match="'memory_budget' is too small") as caught:
        world.compile(model, **settings, memory_budget=1)
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    return minimum_in(caught.value)


MODELS = {
    "graph": Stack,
    "breaks": lambda: Stack(BreakInside),
    "eager": lambda: Stack(Uncaptured),
    "reentrant": lambda: Checkpointed(reentrant=True, block=BreakInside),
}


@pytest.mark.parametrize("name", MODELS)
@on_ranks(2)
def test_every_budget_gives_the_same_weights_and_a_larger_sends_less(world, name):
    least, sent = minimum_for(world, MODELS[name]()), []
    captured = {"eager": REFUSED, "reentrant": PARTLY}.get(name, True)
    for budget in (least, 2 * least, 3 * least, "1MiB"):
        model = world.check(MODELS[name](), micro_loop("no_sync"), captured, memory_budget=budget)
        sent.append(zerograph.explain(model).traffic["sent_bytes"])
    assert sent == sorted(sent, reverse=True) and sent[0] > 2 * sent[-1]


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@on_ranks(3)
def test_awkward_parameters(world, stage):
    for budget in (9000, "1MiB"):
        settings = {"stage": stage, "persistence_threshold": 7, "memory_budget": budget}
        world.check(Awkward(), micro_loop("no_sync", lr=0.1), captured=False, window=5, **settings)


@pytest.mark.parametrize("name", ["llama", slow("gpt2")])
@on_ranks(2)
def test_the_stated_minimum_trains_a_transformer(world, name):
    def loss(model, *key):
        return model(tokens(*key), labels=tokens(*key)).loss

    least = minimum_for(world, build(name), persistence_threshold=20)
    world.check(build(name), plain_loop(loss), persistence_threshold=20, memory_budget=least)


@pytest.mark.parametrize(
    ("block", "mode"),
    [
        slow("no_sync", "one graph"),
        slow("no_sync", "graph breaks"),
        ("no_sync", "no graph"),
        ("coalesce", "graph breaks"),
    ],
)
@on_ranks(2)
def test_the_allocator_never_sees_more_than_the_budget(world, block, mode):
    def fresh():
        return torch.nn.Sequential(*(window.Block(192, mode) for _ in range(8)))

    size = sum(parameter.nbytes for parameter in fresh().parameters())
    loop = micro_loop(block, lambda model, *key: model(data(*key, shape=(1, 192))).mean(), steps=2)
    activations = 40 * 192 * 4
    for budget in (minimum_for(world, fresh()), size, size * 3 // 2, size * 5 // 2):
        model = world.compile(fresh(), hostile=False, memory_budget=budget)
        peak = window.peak_bytes(lambda model=model: loop(model, world.own), torch.device("cpu"))
        gradient_shards = size / world.size
        assert 0.5 * budget < peak <= gradient_shards + budget + activations, budget / size


@pytest.mark.parametrize("threshold", [0, 10**5])
@on_ranks(2, 3, seed=5)
def test_with_room_for_all_a_step_sends_two_model_sizes(world, threshold):
    model = Stack(hidden=12)
    size = sum(parameter.nbytes for parameter in model.parameters())
    world.compile(model, memory_budget="1GiB", persistence_threshold=threshold)
    micro_loop("no_sync", steps=3)(model, world.own)
    sent = zerograph.explain(model).traffic["sent_bytes"] / 3
    assert sent == 2 * size * (world.size - 1) / world.size


@on_ranks(2)
def test_kept_units_follow_edits_on_one_ranks_rows(world):
    reference = Stack()
    model = world.compile(copy.deepcopy(reference), memory_budget="1MiB", persistence_threshold=7)
    model(data(0))
    with torch.no_grad():
        for name in ("blocks.1.up.weight", "blocks.2.down.bias"):
            reference.get_parameter(name)[-1] += 1
            if world.rank == 1:
                model.get_parameter(name).to_local()[-1] += 1
    torch.testing.assert_close(model(data(0)), reference(data(0)))


@pytest.mark.traces_anew
@pytest.mark.parametrize("captured", [True, False], ids=["graph", "eager"])
@on_ranks(2)
def test_auto_takes_the_poorest_ranks_headroom_and_builds_no_kernels(world, captured):
    model, loop = Stack(depth=8), micro_loop("no_sync", steps=1)
    reference = copy.deepcopy(model)
    build_kernel, built, plans = KernelCache._build, [], []
    with pytest.MonkeyPatch.context() as patch, capture(captured):
        patch.setattr(KernelCache, "_build", lambda *args: built.append(1) or build_kernel(*args))
        patch.setattr(MemoryMeter, "read", lambda _: Reading(0, 0, is_exact=True))
        # Both ranks are on one host, so each may count on half of what it finds free.
        patch.setattr(device, "free_bytes", lambda _: 10_000 * (1 + 9 * world.rank))
        patch.setattr(AutoBudget, "_promised", lambda _: 0)
        world.compile(model, memory_budget="auto")
        for _ in range(3):
            loop(model, world.own)
            loop(reference, world.mean)
            plans.append((runtime_of(model).plan, len(built)))
    (first, kernels), (second, _), third = plans
    assert (first.budget, first.kept) == (None, set())
    assert second.budget == sum(first.shares) + 0.8 * 10_000 / 2
    assert len(second.kept) == 3 and third == (second, kernels)
    torch.testing.assert_close(zerograph.full_state_dict(model), reference.state_dict())


@on_ranks(2)
def test_auto_on_this_machine_keeps_a_small_model(world):
    model = world.check(Stack(), micro_loop("no_sync"), memory_budget="auto")
    plan = zerograph.explain(model).plan
    assert len(plan.kept) == len(plan.postponed) == 4
    assert plan.budget < device.free_bytes(torch.device("cpu"))


@on_ranks(2)
def test_the_documented_pass_trains(world):
    for model, captured in ((Stack(), True), (Stack(Uncaptured), REFUSED)):
        world.check(model, plain_loop(), captured, passes=[reductions_first])
