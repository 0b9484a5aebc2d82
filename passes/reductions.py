"""The passes that take gradients from their markers to buckets, reductions and postponed sums."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import fx

from zerograph.kernels.mm_accumulate import PRODUCT, can_add_to
from zerograph.passes import ir
from zerograph.schedule.nodes import AddToBucket, Compute, ReduceScatter, WaitReductions
from zerograph.sharding.layout import Layout


def insert_reductions(graph: fx.Graph, context: ir.Context) -> fx.Graph:
    """Reduce the gradients that follow each `Compute`, and wait for that at once."""
    for anchor, unit, bucket in _take_buckets(graph, context.layout, each_compute=True):
        ir.insert_before(anchor, ReduceScatter, *bucket.values(), unit=unit, params=tuple(bucket))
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


def overlap_reductions(graph: fx.Graph, context: ir.Context) -> fx.Graph:
    """Let each reduction run beside the compute, until a later segment has gradients to send."""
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


def fuse_accumulation(graph: fx.Graph, layout: Layout) -> None:
    """Let the matrix products that make gradients add them to the postponed sums.

    Each `Compute` lists those outputs in `meta["products"]`. Inductor cannot tune a product that is
    rewritten, so one that could never add is left alone.
    """
    for compute in ir.calls(graph, Compute):
        segment: fx.GraphModule = compute.meta["segment"]
        results: Any = segment.graph.output_node().args[0]
        places = []
        for item in compute.users:
            place: Any = item.args[1]
            if _can_add(item, layout) and (found := _product_under(results[place])):
                product, transposed = found
                product.target, product.args = PRODUCT, (*product.args, place, transposed)
                places.append(place)
        if places:
            compute.meta["products"] = tuple(places)
            segment.recompile()


def _can_add(result: fx.Node, layout: Layout) -> bool:
    """Whether the result is only a gradient, whose dtype suits its parameter's sum."""
    if [user.target for user in result.users] != [ir.reduce]:
        return False
    param: Any = next(iter(result.users)).args[1]
    value = result.meta["val"]
    return can_add_to(layout.specs[param].grad_dtype, value.dtype, value.device)


def _product_under(node: fx.Node) -> tuple[fx.Node, bool] | None:
    """The product that nothing reads but this result, and whether that is its transpose."""
    transposed = False
    while len(node.users) == 1:
        if node.target is ir.aten.mm.default:
            return node, transposed
        swaps = node.target is ir.aten.permute.default and node.args[1] in ([1, 0], (1, 0))
        if not (swaps or node.target is ir.aten.t.default):
            break
        node, transposed = node.all_input_nodes[0], not transposed
    return None
