"""Keeps a unit gathered between two uses where releasing it would gain nothing."""

from torch import fx

from zerograph.passes import ir
from zerograph.schedule.nodes import AllGather, Compute, Release, Wait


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
