"""Takes a forward or a backward from its execution order to the nodes of its schedule.

`build_graph` makes the graph. The passes of `PIPELINE`, and a user's, plan for a start with nothing
gathered. `adapt_to_start` fits their result to the real start, and `read_nodes` lists the nodes.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from zerograph.errors import ScheduleError
from zerograph.passes import ir
from zerograph.passes.cut_segments import cut_segments
from zerograph.passes.gathers import hand_over, insert_gathers, keep_resident, prefetch
from zerograph.passes.offload import offload
from zerograph.passes.reductions import insert_reductions, overlap_reductions
from zerograph.schedule.nodes import (
    Accumulate,
    AllGather,
    Compute,
    Constant,
    HandOver,
    Node,
    Offload,
    ReduceScatter,
    Release,
    Reload,
    Wait,
    WaitReductions,
)
from zerograph.schedule.order import ExecutionOrder
from zerograph.sharding.layout import Layout


def build_graph(order: ExecutionOrder, layout: Layout) -> fx.Graph:
    """Return a chain of `Compute` nodes, one for each use, with the `reduce` markers behind them.

    A tied unit's marker follows its last use, and those of small parameters end the graph.
    """
    last_use = {param: i for i, use in enumerate(order.uses) for param in use.finished}
    tied = {param for unit in layout.units if unit.tied for param in unit.params}
    graph = fx.Graph()
    value = graph.placeholder("value")
    unfinished: frozenset[int] = frozenset()
    in_bucket: frozenset[int] = frozenset()
    for position, use in enumerate(order.uses):
        # Small parameters are never released, so the first use stands for all that read them.
        units = [*sorted(use.reads), *sorted(order.small_reads if position == 0 else ())]
        small = order.small_gradients if position == len(order.uses) - 1 else frozenset()
        made = (use.started - unfinished) | small
        weights = tuple(param for unit in units for param in layout.units[unit].params)
        gradients, absorbs = tuple(sorted(made)), tuple(sorted(made & in_bucket))
        fields: Any = {"weights": weights, "gradients": gradients, "absorbs": absorbs}
        compute = graph.call_function(Compute, (value,), fields)
        value = graph.call_function(operator.getitem, (compute, 0))
        due = {p for p in use.finished if last_use[p] == position or p not in tied}
        for param in sorted(due | small):
            graph.call_function(ir.reduce, (value, param))
        unfinished = (unfinished | use.started) - use.finished
        in_bucket = (in_bucket | use.finished) - due
    graph.output((value,))
    return graph


def choose_collectives(graph: fx.Graph, context: ir.Context) -> fx.Graph:
    """Set each node's `algorithm`, which the executor runs, and describe it in `via`.

    Under hpZ, a unit's first gather leaves secondary shards, from which the later ones start.
    """
    secondaries = set(context.start.secondaries)
    for node in ir.calls(graph, AllGather, ReduceScatter):
        unit = ir.field(node, "unit")
        sharding = context.layout.units[unit].sharding
        if node.target is ReduceScatter:
            algorithm, via = sharding.reduction_algorithm, sharding.reduction
        else:
            algorithm, via = sharding.gather_algorithm(unit in secondaries), sharding.gather()
            if sharding.secondary_group.size > 1 and unit in context.layout.sharded_units:
                secondaries.add(unit)
        node.update_kwarg("algorithm", algorithm)
        if via:
            node.update_kwarg("via", via)
    return graph


Pass = Callable[[fx.Graph, ir.Context], fx.Graph]

# The first pass cuts each captured graph, whatever the plan. The others run on the graph of a whole
# forward or backward.
PIPELINE: tuple[Pass, ...] = (
    cut_segments,
    insert_gathers,
    insert_reductions,
    keep_resident,
    prefetch,
    overlap_reductions,
    choose_collectives,
    offload,
    hand_over,
)


def read_nodes(graph: fx.Graph) -> tuple[tuple[Node, ...], int, tuple[int | Constant, ...]]:
    """Return the graph's nodes, the number of its inputs, and its results, all unverified."""
    values = {node: number for number, node in enumerate(graph.find_nodes(op="placeholder"))}
    input_count = len(values)

    def number(node: Any) -> int:
        return values.setdefault(node, len(values))

    nodes: list[Node] = []
    for node in graph.nodes:
        if node.op != "call_function" or node.target in (operator.getitem, ir.reduce):
            continue
        kind: Any = node.target
        if not (isinstance(kind, type) and issubclass(kind, Node)):
            raise ScheduleError(f"{kind} is no schedule node")
        fields: dict[str, Any] = dict(node.kwargs)
        if hasattr(kind, "inputs"):
            fields["inputs"] = tuple(map(number, node.args))
        if kind is Compute:
            items = sorted(node.users, key=lambda item: item.args[1])  # type: ignore[arg-type,return-value]
            fields["outputs"] = tuple(map(number, items))
            fields |= {n: node.meta[n] for n in ("products", "kernel", "cost") if n in node.meta}
        nodes.append(kind(**fields))
    returned: Any = graph.output_node().args[0]
    results = tuple(number(r) if isinstance(r, fx.Node) else Constant(r) for r in returned)
    return tuple(nodes), input_count, results


def adapt_to_start(graph: fx.Graph, context: ir.Context) -> fx.Graph:
    """Gather nothing that is there, accumulate where reductions wait, and spell out each wait."""
    _finish(graph, context)
    _skip_gathered(graph, context)
    choose_collectives(graph, context)
    _drop_idle_reloads(graph)
    if context.start.postponing:
        _accumulate(graph, context)
    _wait_by_unit(graph, context)
    return repeat_by_layer(graph, context)


def _finish(graph: fx.Graph, context: ir.Context) -> None:
    """Release and wait for what is left at the end, unless a backward takes it over."""
    if context.start.backward_follows:
        return
    for node in ir.calls(graph, HandOver):
        for unit in ir.field(node, "units"):
            ir.insert_before(node, Wait, unit=unit)
            ir.insert_before(node, Release, unit=unit)
        ir.insert_before(node, WaitReductions)
        graph.erase_node(node)


def _skip_gathered(graph: fx.Graph, context: ir.Context) -> None:
    """Keep the units that the schedule begins with, and release those that it needs only later."""
    opening = set()
    for node in ir.calls(graph, AllGather, Release, Compute):
        if node.target is not AllGather:
            break
        opening.add(ir.field(node, "unit"))
    top = next(node for node in graph.nodes if node.op != "placeholder")
    for unit in sorted(context.start.held - opening - context.plan.resident):
        ir.insert_before(top, Wait, unit=unit)
        ir.insert_before(top, Release, unit=unit)

    held, arriving = set(context.start.held), set(context.start.arriving)
    for node in ir.calls(graph, AllGather, Wait, Release):
        unit = ir.field(node, "unit")
        if node.target is Release:
            held.discard(unit)
        elif node.target is Wait and unit in arriving:
            arriving.remove(unit)
        elif node.target is AllGather and unit not in held:
            held.add(unit)
            arriving.add(unit)
        else:
            graph.erase_node(node)


def _drop_idle_reloads(graph: fx.Graph) -> None:
    """Drop the reloads whose gathers are gone, or start from hpZ's shards."""
    needed = set()
    for node in reversed(ir.calls(graph, AllGather, Reload)):
        unit = ir.field(node, "unit")
        if node.target is AllGather and ir.field(node, "algorithm") != "hpz":
            needed.add(unit)
        elif node.target is Reload and unit in needed:
            needed.remove(unit)
        elif node.target is Reload:
            graph.erase_node(node)


def _accumulate(graph: fx.Graph, context: ir.Context) -> None:
    for node in ir.calls(graph, ReduceScatter):
        unit, params = ir.field(node, "unit"), ir.field(node, "params")
        if unit in context.plan.postponed:
            ir.insert_before(node, Accumulate, *node.args, unit=unit, params=params)
            graph.erase_node(node)


def _wait_by_unit(graph: fx.Graph, context: ir.Context) -> None:
    """Give each reduction one wait, and behind that the offload of its gradients."""
    running: list[fx.Node] = []
    for node in ir.calls(graph, ReduceScatter, WaitReductions):
        if node.target is ReduceScatter:
            running.append(node)
            continue
        for reduction in running:
            unit = ir.field(reduction, "unit")
            ir.insert_before(node, WaitReductions, unit=unit)
            if context.layout.has_offloaded_gradients(ir.field(reduction, "params")):
                ir.insert_before(node, Offload, what="gradients", unit=unit)
        running.clear()
        graph.erase_node(node)


def repeat_by_layer(graph: fx.Graph, context: ir.Context) -> fx.Graph:
    """Repeat each compute for all micro-batches of a group, which then share every transfer."""
    for node in ir.calls(graph, Compute):
        node.update_kwarg("micro_batches", context.start.micro_batches)
    return graph
