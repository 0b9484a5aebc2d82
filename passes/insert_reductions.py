"""Replaces the gradient markers with reductions, each of one unit."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import fx

from zerograph.passes import ir
from zerograph.schedule.nodes import AddToBucket, ReduceScatter, WaitReductions
from zerograph.sharding.layout import Layout


def insert_reductions(graph: fx.Graph, context: ir.Context) -> fx.Graph:
    """Reduce the gradients that follow each `Compute`, and wait for that at once."""
    for anchor, unit, bucket in _take_buckets(graph, context.layout, each_compute=True):
        members = context.layout.units[unit]
        partial = members.tied or not context.trainable.intersection(members.params) <= set(bucket)
        ir.insert_before(
            anchor,
            ReduceScatter,
            *bucket.values(),
            unit=unit,
            params=tuple(bucket),
            partial=partial,
        )
        ir.insert_before(anchor, WaitReductions)
    return graph


def insert_buckets(graph: fx.Graph, layout: Layout) -> None:
    """Make a captured graph give up each unit's gradients together, once it has the last."""
    for anchor, unit, bucket in _take_buckets(graph, layout, each_compute=False):
        ir.insert_before(anchor, AddToBucket, *bucket.values(), unit=unit, params=tuple(bucket))


def _take_buckets(
    graph: fx.Graph, layout: Layout, each_compute: bool
) -> Iterator[tuple[fx.Node, int, dict[int, fx.Node]]]:
    """Erase the markers, and yield the node behind each bucket, its unit and its gradients."""
    markers = ir.calls(graph, ir.reduce)
    anchors: dict[fx.Node, fx.Node] = {}
    for marker in reversed(markers):
        anchors[marker] = anchors.get(marker.next) or ir.after(marker, ir.reduce)
    buckets: dict[tuple[int, fx.Node | None], dict[int, fx.Node]] = defaultdict(dict)
    last = {}
    for marker in markers:
        param: Any = marker.args[1]
        key = layout.specs[param].unit, anchors[marker] if each_compute else None
        buckets[key][param], last[key] = marker.all_input_nodes[0], anchors[marker]
        graph.erase_node(marker)
    # Buckets that fill together go in layout order, whatever the order inside the segment.
    for key in sorted(buckets, key=lambda key: key[0]):
        yield last[key], key[0], dict(sorted(buckets[key].items()))
