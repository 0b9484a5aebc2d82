"""Gives each segment its weights."""

from torch import fx

from zerograph.passes import ir
from zerograph.schedule.nodes import AllGather, Compute, Release, Wait


def insert_gathers(graph: fx.Graph, context: ir.Context) -> fx.Graph:
    """Gather the units that a segment reads just before it, and release them just after."""
    for compute in ir.calls(graph, Compute):
        following = ir.after(compute)
        units = context.units_of(ir.field(compute, "weights"))
        for target, anchor in ((AllGather, compute), (Wait, compute), (Release, following)):
            for unit in units:
                ir.insert_before(anchor, target, unit=unit)
    return graph
