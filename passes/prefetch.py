"""Starts each gather early, so that it runs beside the compute before it."""

from torch import fx

from zerograph.passes import ir
from zerograph.schedule.nodes import AllGather, Compute, Release


def prefetch(graph: fx.Graph, context: ir.Context) -> fx.Graph:
    """Move gathers up as far as the plan says."""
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
    for fence in fences:
        graph.erase_node(fence)
    return graph


def _fence() -> None:
    """Holds a place while nodes move around it."""
