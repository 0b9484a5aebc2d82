"""Moves masters' rows and saved activations between the host and the device, beside compute."""

from typing import Any

from torch import fx

from zerograph.passes import ir
from zerograph.schedule.nodes import AllGather, Compute, Direction, Offload, Reload, WaitReload


def offload(graph: fx.Graph, context: ir.Context) -> fx.Graph:
    """Start reloading a unit's offloaded shards one `Compute` before its gather."""
    previous = None
    for node in ir.calls(graph, AllGather, Compute):
        if node.target is Compute:
            previous = node
        elif context.layout.has_offloaded_shards(unit := ir.field(node, "unit")):
            ir.insert_before(previous or node, Reload, what="weights", unit=unit)
    return graph


def offload_activations(graph: fx.Graph, direction: Direction) -> None:
    """Offload a captured graph's activations after their last use, and reload them early."""
    inputs = graph.find_nodes(op="placeholder")
    results: Any = graph.output_node().args[0]
    computes = ir.calls(graph, Compute)
    for early, node in zip([*computes[:1], *computes], computes, strict=False):
        if "activations" not in node.meta:
            continue
        positions, nbytes = node.meta["activations"]
        fields = {"what": "activations", "nbytes": nbytes}
        if direction == "forward":
            ir.insert_before(ir.after(node), Offload, *(results[p] for p in positions), **fields)
        else:
            ir.insert_before(early, Reload, *(inputs[p] for p in positions), **fields)
            ir.insert_before(node, WaitReload, *(inputs[p] for p in positions), **fields)
