"""Moves masters' rows and saved activations between the host and the device, beside compute."""

from typing import Any

from torch import fx

from zerograph.passes import ir
from zerograph.schedule.nodes import AllGather, Compute, Offload, Reload, WaitReload


def offload(graph: fx.Graph, context: ir.Context) -> fx.Graph:
    """Start each reload one segment before it is needed, and each offload after the last use."""
    inputs = graph.find_nodes(op="placeholder")
    results: Any = graph.output_node().args[0]
    previous = None
    for node in ir.calls(graph, AllGather, Compute):
        early = previous or node
        if node.target is AllGather:
            if context.layout.has_offloaded_shards(unit := ir.field(node, "unit")):
                ir.insert_before(early, Reload, what="weights", unit=unit)
            continue
        previous = node
        if "activations" not in node.meta:
            continue
        positions, nbytes = node.meta["activations"]
        fields = {"what": "activations", "nbytes": nbytes}
        if context.direction == "forward":
            ir.insert_before(ir.after(node), Offload, *(results[p] for p in positions), **fields)
        else:
            ir.insert_before(early, Reload, *(inputs[p] for p in positions), **fields)
            ir.insert_before(node, WaitReload, *(inputs[p] for p in positions), **fields)
    return graph
