"""Lets a group of micro-batches share a schedule, by repeating each compute for all of them."""

from torch import fx

from zerograph.passes import ir
from zerograph.schedule.nodes import Compute


def repeat_by_layer(graph: fx.Graph, context: ir.Context) -> fx.Graph:
    """Leave every transfer as it is. The gradients of a repeated compute add up in one sum."""
    for node in ir.calls(graph, Compute):
        node.update_kwarg("micro_batches", context.start.micro_batches)
    return graph
