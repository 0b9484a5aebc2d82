"""Ends a forward with a full window, for the backward that follows."""

from torch import fx

from zerograph.passes import ir
from zerograph.schedule.nodes import (
    AllGather,
    Compute,
    HandOver,
    ReduceScatter,
    Release,
    WaitReductions,
)


def hand_over(graph: fx.Graph, context: ir.Context) -> fx.Graph:
    """Drop the releases that make room for nothing, and name what is still held at the end.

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
        ir.insert_before(
            graph.output_node(), HandOver, units=tuple(held), reductions=tuple(reductions)
        )
    return graph
