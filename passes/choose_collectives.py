"""Chooses the algorithm of each collective: plain, through hpZ, or quantized."""

from torch import fx

from zerograph.passes import ir
from zerograph.schedule.nodes import AllGather, ReduceScatter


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
