"""The passes and the verifier, without processes, on graphs that Hypothesis draws."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx, nn

import zerograph
from zerograph.layout import build_layout
from zerograph.passes import ir
from zerograph.passes.pipeline import plan, plan_fallback
from zerograph.schedule.nodes import (
    AllGather,
    Compute,
    HandOver,
    ReduceScatter,
    Release,
    Wait,
    WaitReductions,
)
from zerograph.schedule.verify import verify

BLOCKS = 6


def context_for(direction="backward", stage=3, prefetch=1, threshold=0):
    model = nn.Sequential(*(nn.Linear(4, 4, device="meta") for _ in range(BLOCKS)))
    config = zerograph.Config(stage=stage, persistence_threshold=threshold)
    layout = build_layout(model, config, world_size=3)
    return ir.Context(layout, direction, prefetch, frozenset(range(2 * BLOCKS)))


def graph_of(reads, gradients=()):
    """A chain of ops that read these parameters. A gradient is the value after its last read."""
    graph = fx.Graph()
    value = graph.placeholder("x")
    for position, params in enumerate(reads):
        for param in params:
            value = graph.call_function(torch.add, (value, graph.call_function(ir.read, (param,))))
        value = graph.call_function(torch.sin, (value,))
        for param in set(params) & set(gradients):
            if not any(param in later for later in reads[position + 1 :]):
                graph.call_function(ir.reduce, (value, param))
    graph.output((value,))
    return graph


params = st.integers(0, 2 * BLOCKS - 1)
contexts = st.builds(
    context_for,
    direction=st.sampled_from(["forward", "backward"]),
    stage=st.integers(0, 3),
    prefetch=st.integers(0, 3),
    threshold=st.sampled_from([0, 5]),
)


@settings(max_examples=300)
@given(contexts, st.lists(st.lists(params, max_size=3), max_size=14), st.sets(params))
def test_every_plan_computes_its_graph_within_the_window(context, reads, gradients):
    schedule = plan(
        graph_of(reads, gradients), context, lambda segment: lambda args: segment(*args)
    )

    expected, expected_gradients = torch.tensor(0.5), {}
    for step in reads:
        for param in step:
            expected = expected + param
        expected = expected.sin()
        expected_gradients |= dict.fromkeys(set(step) & gradients, expected)

    values, reduced, held = {0: torch.tensor(0.5)}, {}, set()
    for node in schedule.nodes:
        if isinstance(node, Compute):
            arguments = [values[value] for value in node.inputs] + list(node.weights)
            values.update(zip(node.outputs, node.kernel(arguments), strict=True))
        elif isinstance(node, ReduceScatter):
            reduced |= {p: values[value] for p, value in zip(node.params, node.inputs, strict=True)}
        elif isinstance(node, AllGather) and not context.layout.units[node.unit].resident:
            held.add(node.unit)
        elif isinstance(node, Release):
            held.remove(node.unit)
        assert len(held) <= context.prefetch + 1
    assert values[schedule.results[0]] == expected
    assert reduced == expected_gradients
    units = [node.unit for node in schedule.nodes if isinstance(node, ReduceScatter)]
    assert len(units) == len(set(units))


def outline(schedule):
    letters = {AllGather: "G", Wait: "W", Release: "F", ReduceScatter: "R"}
    others = {Compute: "compute", WaitReductions: "WR", HandOver: "end"}
    return " ".join(
        others.get(type(node)) or f"{letters[type(node)]}{node.unit}" for node in schedule.nodes
    )


def test_a_backward_overlaps_gathers_and_reductions_with_compute():
    reads = [[4, 5], [2, 3], [0, 1]]
    assert outline(plan(graph_of(reads, range(6)), context_for())) == (
        "G2 G1 W2 compute F2 G0 WR R2 W1 compute WR R1 W0 compute WR R0 end"
    )


def test_a_block_by_itself_prefetches_the_next():
    assert outline(plan(graph_of([[4, 5]]), context_for("forward"))) == "G2 G3 W2 compute end"


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_below_stage_3_nothing_is_released_or_gathered_twice(stage):
    schedule = plan(graph_of([[10], [0], [2], [4], [10]]), context_for("forward", stage))
    assert "F" not in outline(schedule)
    assert outline(schedule).count("G5") == 1


def faults(schedule):
    """Every way to break the schedule by dropping, repeating or moving one node."""
    nodes = list(schedule.nodes)
    for i, node in enumerate(nodes):
        if not isinstance(node, WaitReductions):
            yield nodes[:i] + nodes[i + 1 :]
        if isinstance(node, AllGather | Release | ReduceScatter):
            yield [*nodes[:i], node, *nodes[i:]]
        if isinstance(node, Release | ReduceScatter):
            compute = max(j for j in range(i) if isinstance(nodes[j], Compute))
            yield [*nodes[:compute], node, *nodes[compute:i], *nodes[i + 1 :]]
    yield [node for node in nodes if not isinstance(node, WaitReductions)]


def test_the_verifier_rejects_every_broken_schedule():
    context = context_for()
    schedule = plan_fallback(context)
    messages = []
    for nodes in faults(schedule):
        with pytest.raises(zerograph.ScheduleError) as caught:
            verify(dataclasses.replace(schedule, nodes=tuple(nodes)), context.layout)
        messages.append(str(caught.value))
    for fault in (
        "'3.weight' is used before its wait",
        "'3.weight' is used while released",
        "unit '3' is never released",
        "the gradient of '3.weight' is reduced twice",
        "the gradient of '3.weight' is never reduced",
        "the gradient of '3.weight' is not computed yet",
        "the reduction of unit '1' is never waited for",
    ):
        assert any(fault in message for message in messages), fault
