"""Builds the graph of a whole forward or backward, on which the passes work."""

import operator

from torch import fx

from zerograph.passes import ir
from zerograph.schedule.nodes import Compute
from zerograph.schedule.order import ExecutionOrder
from zerograph.sharding.layout import Layout


def build_graph(order: ExecutionOrder, layout: Layout) -> fx.Graph:
    """Return a chain of `Compute` nodes, one for each use, with the `reduce` markers behind them.

    A tied unit's marker follows its last use, and those of small parameters end the graph.
    """
    last_use = {param: i for i, use in enumerate(order.uses) for param in use.finished}
    graph = fx.Graph()
    value = graph.placeholder("value")
    unfinished: frozenset[int] = frozenset()
    in_bucket: frozenset[int] = frozenset()
    for position, use in enumerate(order.uses):
        # Small parameters are never released, so the first use stands for all that read them.
        units = [*sorted(use.reads), *sorted(order.small_reads if position == 0 else ())]
        small = order.small_gradients if position == len(order.uses) - 1 else frozenset()
        made = (use.started - unfinished) | small
        fields = {
            "weights": tuple(param for unit in units for param in layout.units[unit].params),
            "gradients": tuple(sorted(made)),
            "absorbs": tuple(sorted(made & in_bucket)),
        }
        compute = graph.call_function(Compute, (value,), dict(fields))
        value = graph.call_function(operator.getitem, (compute, 0))
        due = {
            param
            for param in use.finished
            if last_use[param] == position or not layout.units[layout.specs[param].unit].tied
        }
        for param in sorted(due | small):
            graph.call_function(ir.reduce, (value, param))
        unfinished = (unfinished | use.started) - use.finished
        in_bucket = (in_bucket | use.finished) - due
    graph.output((value,))
    return graph
