"""The passes and the verifier, without processes, on graphs that Hypothesis draws."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import zerograph
from examples.own_pass import reductions_first
from tests import graphs
from tests.graphs import graph_of, outline, planner_for, schedule_of, segments_of
from zerograph.passes import ir
from zerograph.schedule.nodes import (
    AllGather,
    Compute,
    ReduceScatter,
    Release,
    Start,
    Wait,
    WaitReductions,
)
from zerograph.schedule.verify import verify

THREE_BLOCKS = [[4, 5], [2, 3], [0, 1]]


@settings(max_examples=300)
@given(
    graphs.setups, st.sampled_from(["forward", "backward"]), graphs.reads, st.sets(graphs.params)
)
def test_every_plan_computes_its_graph_within_the_window(setup, direction, reads, gradients):
    planner, graph = planner_for(**setup), graph_of(reads, gradients)
    segments = segments_of(planner, graph, direction)

    expected, expected_gradients = torch.tensor(0.5), {}
    for step in reads:
        for param in step:
            expected = expected + param
        expected = expected.sin()
        expected_gradients |= dict.fromkeys(set(step) & gradients, expected)

    values, computed = {0: torch.tensor(0.5)}, {}
    for node in segments.nodes:
        if isinstance(node, Compute):
            arguments = [values[value] for value in node.inputs] + list(node.weights)
            values.update(zip(node.outputs, node.kernel(arguments), strict=True))
        else:
            computed |= {
                p: values[value] for p, value in zip(node.params, node.inputs, strict=True)
            }
    assert values[segments.results[0]] == expected
    assert computed == expected_gradients

    schedule, held = schedule_of(planner, graph, direction=direction, start=Start()), set()
    for node in schedule.nodes:
        if isinstance(node, AllGather) and node.unit not in schedule.plan.resident:
            held.add(node.unit)
        elif isinstance(node, Release):
            held.remove(node.unit)
        assert len(held) <= setup["prefetch"] + 1
    reductions = [node for node in schedule.nodes if isinstance(node, ReduceScatter)]
    assert sorted(param for node in reductions for param in node.params) == sorted(computed)
    assert not held and len(reductions) == len({node.unit for node in reductions})


def test_a_backward_overlaps_gathers_and_reductions_with_compute():
    assert outline(schedule_of(planner_for(), graph_of(THREE_BLOCKS, range(6)))) == (
        "G2 G1 W2 compute F2 G0 WR R2 W1 compute WR R1 W0 compute WR R0 end"
    )


def test_graphs_of_one_block_each_get_the_schedule_of_one_graph():
    blocks = [graph_of([block], block) for block in THREE_BLOCKS]
    whole = schedule_of(planner_for(), graph_of(THREE_BLOCKS, range(6)))
    assert schedule_of(planner_for(), *blocks).nodes == whole.nodes


@pytest.mark.parametrize(
    ("settings", "start", "expected"),
    [
        ({}, Start(), "G2 G1 W2 compute F2 G0 R2 W1 compute WR R1 W0 compute WR R0 F1 F0 WR"),
        (
            {},
            Start(held=frozenset([2, 1, 0]), arriving=frozenset([0, 1])),
            "W0 F0 compute F2 G0 R2 W1 compute WR R1 W0 compute WR R0 F1 F0 WR",
        ),
        (
            {"stage": 1},
            Start(held=frozenset(range(6)), postponing=True),
            "compute A2 compute A1 compute A0",
        ),
    ],
)
def test_a_schedule_has_only_the_nodes_that_its_start_needs(settings, start, expected):
    graph = graph_of(THREE_BLOCKS, range(6))
    assert outline(schedule_of(planner_for(**settings), graph, start=start)) == expected


def test_a_gather_starts_from_hpzs_shards_where_they_exist():
    planner = planner_for(ranks=4, hpz_partition_size=2, quantized_weights=True, prefetch=0)
    graph, start = graph_of([[0], [2], [0]]), Start(secondaries=frozenset([1]))
    nodes = schedule_of(planner, graph, direction="forward", start=start).nodes
    algorithms = [node.algorithm for node in nodes if isinstance(node, AllGather)]
    assert algorithms == ["int8", "hpz", "hpz"]


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_below_stage_3_nothing_is_released_or_gathered_twice(stage):
    schedule = schedule_of(
        planner_for(stage=stage), graph_of([[10], [0], [2], [4], [10]]), direction="forward"
    )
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
    planner = planner_for()
    schedule = planner.scheduler().planned(planner.scheduler().guess("backward"))
    messages = []
    for nodes in faults(schedule):
        with pytest.raises(zerograph.ScheduleError) as caught:
            verify(dataclasses.replace(schedule, nodes=tuple(nodes)), planner.layout)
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


def test_the_verifier_holds_a_backward_to_what_its_forward_handed_over():
    planner = planner_for(memory_budget=sum(planner_for().plan().shares))
    scheduler = planner.scheduler()
    forward = scheduler.schedule(scheduler.guess("forward"), Start(backward_follows=True))
    start = Start(held=frozenset(forward.nodes[-1].units))
    assert start.held == {4, 5}
    backward = scheduler.schedule(scheduler.guess("backward"), start)
    for held, fault in (({5}, "unit '4' is|'4.weight' is used"), ({0, 4, 5}, "weights take")):
        with pytest.raises(zerograph.ScheduleError, match=fault):
            verify(dataclasses.replace(backward, start=Start(frozenset(held))), planner.layout)


def test_a_users_pass_runs_last():
    for own in (reductions_first, "examples.own_pass:reductions_first"):
        schedule = schedule_of(planner_for(passes=[own]), graph_of(THREE_BLOCKS, range(6)))
        assert (
            outline(schedule)
            == "G2 G1 W2 compute F2 WR R2 G0 W1 compute WR R1 W0 compute WR R0 end"
        )


def without(target):
    def drop_all(graph, context):
        for node in ir.calls(graph, target):
            graph.erase_node(node)
        return graph

    return drop_all


def gather_early(graph, context):
    first, *others = ir.calls(graph, AllGather)
    for node in others:
        first.append(node)
    return graph


def forgets_to_return(graph, context):
    pass


def calls_a_function(graph, context):
    ir.insert_before(graph.output_node(), print)
    return graph


@pytest.mark.parametrize(
    ("own", "match"),
    [
        (without(Wait), "used before its wait. Mend the pass 'drop_all'"),
        (without(Release), "gathered weights take .* Mend the pass 'drop_all'"),
        (without(WaitReductions), "unreduced gradients take .* Mend the pass 'drop_all'"),
        (gather_early, "the budget leaves .* Mend the pass 'gather_early'"),
        (forgets_to_return, "'forgets_to_return' left no schedule: it returned None"),
        (calls_a_function, "'calls_a_function' left no schedule: .*print"),
    ],
)
def test_the_verifier_names_a_faulty_pass(own, match):
    budget = sum(planner_for().plan().shares)
    with pytest.raises(zerograph.ScheduleError, match=match):
        planner_for(passes=[own], memory_budget=budget)


def test_a_pass_that_cannot_be_imported():
    with pytest.raises(zerograph.ConfigError, match=r"Cannot import 'tests\.graphs:nothing'"):
        planner_for(passes=["tests.graphs:nothing"])
