"""Waits for each reduction late, so that it runs beside the compute after it."""

from torch import fx

from zerograph.passes import ir
from zerograph.schedule.nodes import Compute, ReduceScatter, WaitReductions


def overlap_reductions(graph: fx.Graph, context: ir.Context) -> fx.Graph:
    """Wait for the running reductions only when a later segment has gradients to send."""
    if not context.plan.overlap:
        return graph
    # A budget pays for one reduction at a time.
    one_by_one = context.plan.budget is not None
    computed = True
    for node in ir.calls(graph, Compute, ReduceScatter, WaitReductions):
        if node.target is WaitReductions:
            graph.erase_node(node)
        elif node.target is Compute:
            computed = True
        elif one_by_one or computed:
            ir.insert_before(node, WaitReductions)
            computed = False
    return graph
