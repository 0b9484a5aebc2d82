"""Starts each gather early, so that it runs beside the compute before it."""

from torch import fx

from zerograph.passes import ir
from zerograph.schedule.nodes import AllGather, Compute, ReduceScatter, Release


def prefetch(graph: fx.Graph, context: ir.Context) -> fx.Graph:
    """Move gathers up as far as the plan says, and start those that follow this graph."""
    computes = ir.calls(graph, Compute)
    if not computes:
        return graph
    # A gather goes right behind the release that makes room for it, ahead of any wait, so the
    # link never idles and the window does not grow.
    top = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(top):
        fences = [graph.call_function(_fence)]
    fences += [ir.insert_before(ir.after(compute, Release), _fence) for compute in computes]

    segment = 0
    for node in ir.calls(graph, AllGather, Compute):
        if node.target is Compute:
            segment += 1
        else:
            fences[max(0, segment - context.plan.prefetch)].prepend(node)
    for distance, unit in enumerate(_units_ahead(graph, context)):
        fence = fences[max(0, len(computes) + distance - context.plan.prefetch)]
        ir.insert_before(fence, AllGather, unit=unit)
    for fence in fences:
        graph.erase_node(fence)
    return graph


def _fence() -> None:
    """Holds a place while nodes move around it."""


def _units_ahead(graph: fx.Graph, context: ir.Context) -> list[int]:
    """List the units that follow this graph's in execution order, for after a graph break."""
    gathered = {ir.field(node, "unit") for node in ir.calls(graph, AllGather)}
    touched = gathered | {ir.field(node, "unit") for node in ir.calls(graph, ReduceScatter)}
    # A tied unit stands in several places, so it does not say where this graph is.
    places = [
        place
        for place, unit in enumerate(context.route)
        if unit in touched and not context.layout.units[unit].tied
    ]
    following = context.route[places[-1] + 1 :][: context.plan.prefetch] if places else ()
    return [unit for unit in dict.fromkeys(following) if unit not in gathered]
