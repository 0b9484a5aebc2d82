"""Runs the passes, and turns their graph into a verified schedule."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from zerograph.passes import ir
from zerograph.passes.cut_segments import cut_segments
from zerograph.passes.hand_over import hand_over
from zerograph.passes.insert_gathers import insert_gathers
from zerograph.passes.insert_reductions import insert_reductions
from zerograph.passes.keep_resident import keep_resident
from zerograph.passes.overlap_reductions import overlap_reductions
from zerograph.passes.prefetch import prefetch
from zerograph.schedule.nodes import Compute, Constant, Kernel, Node, ReduceScatter, Schedule
from zerograph.schedule.verify import verify

PIPELINE = (
    cut_segments,
    insert_gathers,
    insert_reductions,
    keep_resident,
    prefetch,
    overlap_reductions,
    hand_over,
)


def plan(
    graph: fx.Graph,
    context: ir.Context,
    build_kernel: Callable[[fx.GraphModule], Kernel] | None = None,
) -> Schedule:
    """Plan a graph with markers. Without `build_kernel` the schedule can be read but not run."""
    gradients: frozenset[Any] = frozenset(node.args[1] for node in ir.calls(graph, ir.reduce))
    for run_pass in PIPELINE:
        graph = run_pass(graph, context)

    values = {node: number for number, node in enumerate(graph.find_nodes(op="placeholder"))}
    input_count = len(values)
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.op != "call_function" or node.target is operator.getitem:
            continue
        fields: dict[str, Any] = dict(node.kwargs)
        if node.target in (Compute, ReduceScatter):
            fields["inputs"] = tuple(values[argument] for argument in node.args)
        if node.target is Compute:
            items = sorted(node.users, key=lambda item: item.args[1])
            fields["outputs"] = tuple(values.setdefault(item, len(values)) for item in items)
            fields["kernel"] = build_kernel(node.meta["segment"]) if build_kernel else None
        nodes.append(node.target(**fields))
    returned: Any = graph.output_node().args[0]
    results = tuple(values[r] if isinstance(r, fx.Node) else Constant(r) for r in returned)

    schedule = Schedule(context.direction, tuple(nodes), input_count, results, gradients)
    verify(schedule, context.layout)
    return schedule


def plan_fallback(context: ir.Context) -> Schedule:
    """Plan the code that Dynamo cannot capture, as one opaque op for each stop on the route."""
    graph = fx.Graph()
    value = graph.placeholder("value")
    last_stop = {unit: stop for stop, unit in enumerate(context.route)}
    for stop, unit in enumerate(context.route):
        params = context.layout.units[unit].params
        weights = [graph.call_function(ir.read, (param,)) for param in params]
        value = graph.call_function(torch.stack, ([value, *weights],))
        if context.direction == "backward" and stop == last_stop[unit]:
            for param in context.trainable.intersection(params):
                graph.call_function(ir.reduce, (value, param))
    graph.output((value,))
    return plan(graph, context)
