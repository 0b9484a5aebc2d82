"""Adapts a schedule to the state in which it starts, so that each of its nodes does something.

The passes before this one, and a user's, plan for a start with nothing gathered.
"""

from torch import fx

from zerograph.passes import ir
from zerograph.passes.choose_collectives import choose_collectives
from zerograph.passes.repeat_by_layer import repeat_by_layer
from zerograph.schedule.nodes import (
    Accumulate,
    AllGather,
    Compute,
    HandOver,
    Offload,
    ReduceScatter,
    Release,
    Reload,
    Wait,
    WaitReductions,
)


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
        if (unit := ir.field(node, "unit")) in context.plan.postponed:
            ir.insert_before(
                node, Accumulate, *node.args, unit=unit, params=ir.field(node, "params")
            )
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
