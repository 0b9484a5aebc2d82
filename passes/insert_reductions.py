"""Replaces the gradient markers with one reduction a unit."""

from collections import defaultdict
from typing import Any

from torch import fx

from zerograph.passes import ir
from zerograph.schedule.nodes import ReduceScatter, WaitReductions


def insert_reductions(graph: fx.Graph, context: ir.Context) -> fx.Graph:
    """Bucket each unit's gradients, and reduce them as soon as the last one is there."""
    buckets: dict[int, dict[int, fx.Node]] = defaultdict(dict)
    last: dict[int, fx.Node] = {}
    markers = ir.calls(graph, ir.reduce)
    for marker in markers:
        param: Any = marker.args[1]
        unit = context.layout.specs[param].unit
        buckets[unit][param] = marker.all_input_nodes[0]
        last[unit] = marker

    # Buckets that fill in the same segment go in layout order, whatever the order inside it.
    anchors = {unit: ir.after(marker, ir.reduce) for unit, marker in last.items()}
    for unit, bucket in sorted(buckets.items()):
        members = context.layout.units[unit]
        params = tuple(sorted(bucket))
        partial = members.tied or not context.trainable.intersection(members.params) <= set(params)
        gradients = (bucket[param] for param in params)
        ir.insert_before(
            anchors[unit], ReduceScatter, *gradients, unit=unit, params=params, partial=partial
        )
        ir.insert_before(anchors[unit], WaitReductions)
    for marker in markers:
        graph.erase_node(marker)
    return graph
