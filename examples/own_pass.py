"""A pass of your own. Name it in the config: `"passes": ["examples.own_pass:reductions_first"]`."""

from zerograph.passes import ir
from zerograph.schedule.nodes import AllGather, Compute, ReduceScatter, Wait


def reductions_first(graph, context):
    """Put each reduction on the link ahead of the gathers beside it, to free its gradients soon."""
    gathers = []
    for node in ir.calls(graph, AllGather, Wait, Compute, ReduceScatter):
        if node.target is AllGather:
            gathers.append(node)
        elif node.target is ReduceScatter:
            for gather in reversed(gathers):
                node.append(gather)
        else:
            gathers.clear()
    return graph
