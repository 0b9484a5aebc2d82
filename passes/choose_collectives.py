"""Gives each transfer its way between the ranks: hpZ, hybrid sharding and quantization."""

from torch import fx

from zerograph.passes import ir
from zerograph.schedule.nodes import AllGather, ReduceScatter


def choose_collectives(graph: fx.Graph, context: ir.Context) -> fx.Graph:
    """Name each collective's algorithm, which follows from the unit alone."""
    for node in ir.calls(graph, AllGather, ReduceScatter):
        sharding = context.layout.units[ir.field(node, "unit")].sharding
        if via := sharding.gather() if node.target is AllGather else sharding.reduction:
            node.update_kwarg("via", via)
    return graph
