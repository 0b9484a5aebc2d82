"""Lets the matrix products that make gradients add them to the sums that wait."""

from typing import Any

from torch import fx

from zerograph.mm_accumulate import PRODUCT, can_add_to
from zerograph.passes import ir
from zerograph.schedule.nodes import Compute
from zerograph.sharding.layout import Layout


def fuse_accumulation(graph: fx.Graph, layout: Layout) -> None:
    """Rewrite the segments of a cut graph, and list those outputs in each `meta["products"]`.

    Inductor cannot tune a product that is rewritten, so one that could never add is left alone.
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
        if not _transposes(node):
            break
        node, transposed = node.all_input_nodes[0], not transposed
    return None


def _transposes(node: fx.Node) -> bool:
    swaps = node.target is ir.aten.permute.default and node.args[1] in ([1, 0], (1, 0))
    return swaps or node.target is ir.aten.t.default
