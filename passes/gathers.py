"""The passes that place the all-gathers of a forward or a backward, and their releases."""

from collections.abc import Sequence

from torch import fx

from zerograph.passes import ir
from zerograph.schedule.nodes import (
    AllGather,
    Compute,
    HandOver,
    Node,
    ReduceScatter,
    Release,
    Reload,
    Wait,
    WaitReductions,
)
from zerograph.sharding.layout import Layout


def insert_gathers(graph: fx.Graph, context: ir.Context) -> fx.Graph:
    """Gather the units that a segment reads just before it, and release them just after."""
    for compute in ir.calls(graph, Compute):
        following = ir.after(compute)
        units = context.units_of(ir.field(compute, "weights"))
        for target, anchor in ((AllGather, compute), (Wait, compute), (Release, following)):
            for unit in units:
                ir.insert_before(anchor, target, unit=unit)
    return graph


def keep_resident(graph: fx.Graph, context: ir.Context) -> fx.Graph:
    """Keep resident units for good, and others if prefetch would bring them back at once."""
    released: dict[int, tuple[fx.Node, int]] = {}
    kept: set[int] = set()
    segments = 0
    for node in ir.calls(graph, AllGather, Wait, Compute, Release):
        if node.target is Compute:
            segments += 1
            continue
        unit = ir.field(node, "unit")
        if node.target is Release:
            released[unit] = node, segments
            kept.discard(unit)
        elif node.target is AllGather and unit in released:
            release, since = released.pop(unit)
            if unit in context.plan.resident or segments - since <= context.plan.prefetch:
                graph.erase_node(release)
                graph.erase_node(node)
                kept.add(unit)
        elif node.target is Wait and unit in kept:
            graph.erase_node(node)
    for unit, (release, _) in released.items():
        if unit in context.plan.resident:
            graph.erase_node(release)
    return graph


def prefetch(graph: fx.Graph, context: ir.Context) -> fx.Graph:
    """Move gathers up as far as the plan says, so that each runs beside the compute before it."""
    computes = ir.calls(graph, Compute)
    # A gather goes right behind the release that makes room for it, ahead of any wait, so the
    # link never idles and the window does not grow.
    top = next(node for node in graph.nodes if node.op != "placeholder")
    anchors = [top, *(ir.after(compute, Release) for compute in computes)]
    fences = [ir.insert_before(anchor, _fence) for anchor in anchors]

    segment = 0
    for node in ir.calls(graph, AllGather, Compute):
        if node.target is Compute:
            segment += 1
        else:
            fences[max(0, segment - context.plan.prefetch)].prepend(node)
    for fence in fences:
        graph.erase_node(fence)
    return graph


def _fence() -> None:
    """Holds a place while nodes move around it."""


def hand_over(graph: fx.Graph, context: ir.Context) -> fx.Graph:
    """Drop the last releases, which make room for nothing, and name the units that stay held.

    The last units of a forward are the first of its backward, and so need no second gather.
    """
    segments = 0
    for node in reversed(ir.calls(graph, AllGather, Compute, Release)):
        segments += node.target is Compute
        if node.target is AllGather or segments > context.plan.prefetch:
            break
        if node.target is Release:
            graph.erase_node(node)

    held: dict[int, None] = {}
    reductions: list[int] = []
    for node in ir.calls(graph, AllGather, Release, ReduceScatter, WaitReductions):
        if node.target is WaitReductions:
            reductions.clear()
        elif node.target is ReduceScatter:
            reductions.append(ir.field(node, "unit"))
        elif node.target is Release:
            del held[ir.field(node, "unit")]
        elif ir.field(node, "unit") not in context.plan.resident:
            held[ir.field(node, "unit")] = None
    if held or reductions:
        end = graph.output_node()
        ir.insert_before(end, HandOver, units=tuple(held), reductions=tuple(reductions))
    return graph


def plan_gathers(layout: Layout, units: Sequence[int]) -> tuple[Node, ...]:
    """Start all these gathers, as stages 1 and 2 do for the units that a step has changed.

    Offloaded shards cross to the device a few units at a time.
    """
    offloaded = set(filter(layout.has_offloaded_shards, units))
    nodes: list[Node] = [Reload("weights", unit) for unit in units[:1] if unit in offloaded]
    for previous, unit, following in zip([-1, *units], units, [*units[1:], -1], strict=False):
        if following in offloaded:
            nodes.append(Reload("weights", following))
        nodes.append(AllGather(unit, layout.units[unit].sharding.gather_algorithm(False)))
        if previous in offloaded:
            nodes.append(Wait(previous))
    return tuple(nodes)
