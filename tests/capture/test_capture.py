"""Graph breaks, checkpointing and changing shapes: right results, few gathers, few compiles."""

import copy
import json

import pytest
import torch
from torch._dynamo.utils import counters

import zerograph
from tests.models import (
    Block,
    BreakBetween,
    BreakInside,
    Checkpointed,
    Stack,
    Uncaptured,
    WeightEscapes,
)
from tests.ranks import on_ranks
from tests.world import PARTLY, REFUSED, data, on_dimension_0, plain_loop, runtime_of
from zerograph.capture.lowering import KernelCache

pytestmark = pytest.mark.shares_graphs

DEPTH = 12
BROKEN = {
    "none": lambda: Stack(Block, DEPTH),
    "regions": lambda: Stack(Block, DEPTH),
    "between blocks": lambda: BreakBetween(Block, DEPTH),
    "inside blocks": lambda: Stack(BreakInside, DEPTH),
    "uncaptured blocks": lambda: Stack(Uncaptured, DEPTH),
    "a weight escapes": lambda: Stack(WeightEscapes, DEPTH),
}
CAPTURED = {"uncaptured blocks": REFUSED}


def scope(breaks):
    return "auto" if breaks == "regions" else "model"


def graphs_compiled():
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("breaks", BROKEN)
@pytest.mark.traces_anew
@on_ranks(1, 2, 3)
def test_graph_breaks_cost_no_communication(world, breaks):
    before = graphs_compiled()
    loop, captured = plain_loop(steps=2, lr=0.01), CAPTURED.get(breaks, True)
    with on_dimension_0():
        model = world.check(BROKEN[breaks](), loop, captured, capture=scope(breaks))
    traffic = zerograph.explain(model).traffic
    # Each step gathers every block twice but the last two, which stay for the backward.
    # Reading the weights at the end takes one more gather for each parameter.
    assert traffic["all_gathers"] == 2 * (2 * DEPTH - 2) + 4 * DEPTH
    assert traffic["reductions"] == 2 * DEPTH
    # The first block differs, since its input needs no gradient.
    assert graphs_compiled() - before <= 4
    assert runtime_of(model).most_buffers <= 3


@pytest.mark.parametrize("breaks", BROKEN)
@on_ranks(2)
def test_each_gather_starts_a_block_ahead(world, breaks):
    model = world.compile(BROKEN[breaks](), capture=scope(breaks))
    gatherer = runtime_of(model).gatherer
    held_at_first_wait, wait = [], gatherer.wait

    def noting_wait(unit):
        if gatherer.held[unit].transfer is not None:
            held_at_first_wait.append((unit, sorted(gatherer.held)))
        return wait(unit)

    gatherer.wait = noting_wait
    model(data(0).requires_grad_()).sum().backward()
    forward = [(u, [u, u + 1]) for u in range(DEPTH - 1)]
    backward = [(u, [u - 1, u]) for u in range(DEPTH - 3, 0, -1)]
    assert held_at_first_wait[: DEPTH - 1] == forward
    assert held_at_first_wait[DEPTH:-1] == backward


@pytest.mark.parametrize("target", ["module", "closure"])
@pytest.mark.parametrize("block", [Block, BreakInside], ids=["graph", "eager"])
@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(1, 2, 3, seed=2)
def test_activation_checkpointing(world, reentrant, block, target):
    model = Checkpointed(reentrant, block, target)
    captured = PARTLY if block is BreakInside else True
    model = world.check(model, plain_loop(steps=2), captured, persistence_threshold=7)
    explanation = zerograph.explain(model)
    # A step has four blocks and the small parameters, with two blocks gathered again.
    assert explanation.traffic["all_gathers"] == 2 * 7 + 16
    assert explanation.traffic["reductions"] == 2 * 5


@pytest.mark.traces_anew
@on_ranks(2, 3)
def test_lengths_that_change_and_differ_compile_twice(world):
    def loss(model, step, rank):
        # Rank 0 keeps its static graph while the others move to a dynamic one.
        length = 2 + rank * (3 * step + 1) + (step > 3) * step
        return model(data(step, rank, shape=(2, length, 6))).flatten(0, 1).square().mean()

    before = graphs_compiled()
    model = world.check(Stack(), plain_loop(loss, steps=7, lr=0.03))
    assert zerograph.explain(model).to_dict()["memory"]["at_peak"]["activations"] > 0
    assert graphs_compiled() - before == 2


@pytest.mark.traces_anew
@on_ranks(2)
def test_invalidate_plans_again_with_the_same_kernels(world):
    model = world.compile(Stack(depth=8), capture="model")
    build, built = KernelCache._build, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KernelCache, "_build", lambda *args: built.append(1) or build(*args))
        model(data(0)).sum().backward()
        first, kernels, graphs = zerograph.explain(model), len(built), graphs_compiled()
        gradients = [p.grad.to_local().clone() for p in model.parameters()]
        # Sixteen segments, of which only those at the ends differ.
        assert kernels <= 5

        zerograph.invalidate(model)
        assert zerograph.explain(model).graphs == ()
        model.zero_grad()
        model(data(0)).sum().backward()
    second = zerograph.explain(model)
    assert (len(built), graphs_compiled()) == (kernels, graphs)
    assert second.epoch == first.epoch + 1
    assert second.schedules == first.schedules
    assert second.schedules["forward"] is not first.schedules["forward"]
    torch.testing.assert_close([p.grad.to_local() for p in model.parameters()], gradients)


@on_ranks(2)
def test_explain_shows_the_nodes_and_what_ran_outside(world):
    model = Stack()
    model.blocks.append(Uncaptured())
    world.compile(model)
    assert "Nothing is captured" in str(zerograph.explain(model))
    model(data(0)).sum().backward()
    explanation = zerograph.explain(model)
    content = json.loads(json.dumps(explanation.to_dict()))
    ops = {node["op"] for node in content["nodes"] if node["captured"]}
    assert ops >= {"all_gather", "wait", "compute", "reduce_scatter"}
    assert {name.rsplit(".", 2)[0] for name in content["outside_graphs"]} == {"blocks.4"}
    assert "Outside a graph: blocks.4" in str(explanation)


@pytest.mark.parametrize("prefetch", [0, 3])
@pytest.mark.parametrize("breaks", ["none", "regions", "between blocks", "uncaptured blocks"])
@on_ranks(2)
def test_prefetch_sets_the_window(world, breaks, prefetch):
    loop = plain_loop(steps=1, lr=0.01)
    options = {"window": prefetch + 1, "prefetch": prefetch, "capture": scope(breaks)}
    model = world.check(BROKEN[breaks](), loop, CAPTURED.get(breaks, True), **options)
    assert runtime_of(model).widest == prefetch + 1


class ReturnsAWeight(Stack):
    def forward(self, x):
        return self.blocks[0].up.weight.t()[1:], super().forward(x)


@on_ranks(2)
def test_a_returned_view_of_a_weight_outlives_its_buffer(world):
    reference = ReturnsAWeight()
    model = world.compile(copy.deepcopy(reference))
    view, _ = model(data(0))
    model(data(1))[1].sum().backward()
    assert torch.equal(view, reference(data(0))[0])


@pytest.mark.traces_anew
@on_ranks(2)
def test_a_training_step_under_the_users_own_torch_compile(world):
    def loss(model, x):
        return model(x * 2).square().mean()

    compiled = torch.compile(loss, backend="eager")
    world.check(Stack(), plain_loop(lambda model, *key: compiled(model, data(*key)), lr=0.01))
