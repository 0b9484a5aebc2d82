"""What the passes share: the markers, the context, and ways to find and place nodes.

A captured graph has ATen ops with `read` and `reduce` markers. The passes work on calls whose
targets are the classes of `zerograph.schedule.nodes`. Tensors are a call's arguments,
the node's other fields are its keywords, and the order of the calls is the order of execution.
"""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import fx

from zerograph import _torch
from zerograph.schedule.nodes import Direction, Start
from zerograph.schedule.plan import Plan
from zerograph.sharding.layout import Layout

aten = torch.ops.aten
# The fields of a `Compute` that hold parameters.
PARAMETER_FIELDS = "weights", "gradients", "absorbs"
# The key in `meta` under which an op of ours has the operator that it runs, with fake arguments.
WRAPPED_CALL = "zerograph_wrapped_call"

# Words in the names of attention ops. The hub's builds of flash-attn have them in their namespaces.
_ATTENTION = "scaled_dot_product", "flash_attention", "flash_attn", "flex_attention"
_PRODUCTS = (
    *("mm", "addmm", "bmm", "baddbmm", "convolution", "quantized_linear"),
    *("_grouped_mm", "grouped_mm_fallback"),
)


def read(param: int) -> NoReturn:
    """Marks the whole weight of a parameter."""
    raise TypeError("A marker cannot run; the passes replace it.")


def reduce(gradient: Any, param: int) -> NoReturn:
    """Marks this rank's gradient of a parameter."""
    raise TypeError("A marker cannot run; the passes replace it.")


@dataclass(frozen=True)
class Context:
    """All that a pass may know besides the graph."""

    layout: Layout
    direction: Direction
    plan: Plan
    trainable: frozenset[int]
    start: Start = Start()  # noqa: RUF009, it is immutable

    def units_of(self, params: tuple[int, ...]) -> list[int]:
        """The units that hold these parameters, in order of first appearance."""
        return list(dict.fromkeys(self.layout.specs[param].unit for param in params))


def copy_of(graph: fx.Graph) -> fx.Graph:
    """A graph that can be changed apart from this one. They share the values in `meta`."""
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def calls(graph: fx.Graph, *targets: Any) -> list[fx.Node]:
    """The calls of any of these targets, in order."""
    return [node for node in graph.nodes if node.op == "call_function" and node.target in targets]


def field(node: fx.Node, name: str) -> Any:
    return node.kwargs[name]


def insert_before(anchor: fx.Node, target: Any, *tensors: Any, **fields: Any) -> fx.Node:
    """Add a schedule node in front of `anchor`."""
    with anchor.graph.inserting_before(anchor):
        return anchor.graph.call_function(target, tensors, fields)


def after(node: fx.Node, *targets: Any) -> fx.Node:
    """The first node past `node`, its outputs, and any calls of `targets` that follow it."""
    node = node.next
    while node.op == "placeholder" or node.target in (operator.getitem, *targets):
        node = node.next
    return node


def storages(value: Any) -> set[int]:
    """The identities of the storages in a fake value."""
    return {
        _torch.storage_id(leaf.untyped_storage())
        for leaf in _torch.tree_leaves(value)
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
    }


def op_name(node: Any) -> str:
    """The name of the operator that the node calls, such as `mm`. It is empty for other nodes."""
    target = getattr(node, "target", None)
    is_operator = hasattr(target, "namespace")
    return str(getattr(target, "overloadpacket", target).__name__) if is_operator else ""  # type: ignore[union-attr]


def operator_call(node: fx.Node) -> tuple[Any, dict[str, Any]]:
    """The operator that the node runs inside any wrapper, or `None`, and its arguments by name."""
    call: tuple[Any, dict[str, Any]] = node.meta.get(WRAPPED_CALL) or _torch.operator_call(node)
    return call


def values_of(arguments: Any) -> Any:
    """The arguments of a call, with fake values in place of nodes."""
    return fx.map_arg(arguments, lambda node: node.meta.get("val"))


def is_attention(node: fx.Node) -> bool:
    """Whether the node runs a fused attention kernel, of torch's or of a library's."""
    op, _ = operator_call(node)
    return op is not None and any(part in op.name() for part in _ATTENTION)


def is_product(node: fx.Node) -> bool:
    """Whether the node runs a matrix product or a convolution."""
    op, _ = operator_call(node)
    return hasattr(op, "overloadpacket") and op.overloadpacket.__name__ in _PRODUCTS


def is_collective(node: Any) -> bool:
    """Whether the node is one of the model's own collectives, or the wait for one."""
    return "c10d" in getattr(getattr(node, "target", None), "namespace", "")


def is_tangent(node: fx.Node) -> bool:
    """Whether the node is an input of a backward that holds the gradient of an output."""
    return node.op == "placeholder" and node.name.startswith("tangents")


def descendants(graph: fx.Graph, roots: Iterable[fx.Node]) -> set[fx.Node]:
    """These nodes, and all that are computed from any of them."""
    found = set(roots)
    for node in graph.nodes:
        if node.op != "output" and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def is_symbolic(node: fx.Node) -> bool:
    """Whether the node is a size or another symbolic scalar."""
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)


def is_view(node: fx.Node) -> bool:
    """Whether the node's value lies in the storage of its first input.

    Schemas do not tell: they miss `_unsafe_view` and the items of a `split`.
    """
    own = storages(node.meta.get("val"))
    sources = node.all_input_nodes
    return bool(own and sources) and own <= storages(sources[0].meta.get("val"))


_COPIES = (
    aten._to_copy.default,
    aten.clone.default,
    aten.cat.default,
    aten.copy.default,
    aten.constant_pad_nd.default,
)


def is_cheap(node: fx.Node) -> bool:
    """Whether the node is a view, a copy or a pointwise op, and draws no random numbers."""
    tags = getattr(node.target, "tags", ())
    if torch.Tag.nondeterministic_seeded in tags:
        return False
    cast = "convert_element_type" in str(node.target)
    return cast or node.target in _COPIES or torch.Tag.pointwise in tags or is_view(node)


def _is_padding(source: fx.Node, user: fx.Node) -> bool:
    """Inductor aligns a matrix product's operands by appending zeros to them."""
    return user.target is aten.cat.default and source.target is aten.full.default


def weight_nodes(graph: fx.Graph, marker: Any = read) -> dict[fx.Node, tuple[fx.Node, ...]]:
    """The markers and all that is cheaply made from them alone, each with its markers.

    Views, casts and the like are as large as the weight, so they are never kept. They are
    made again wherever they are needed.
    """
    found: dict[fx.Node, tuple[fx.Node, ...]] = {}
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if node.target is marker:
            found[node] = (node,)
            continue
        sources = [s for s in node.all_input_nodes if not (is_symbolic(s) or _is_padding(s, node))]
        if sources and all(source in found for source in sources) and is_cheap(node):
            found[node] = tuple(dict.fromkeys(m for source in sources for m in found[source]))
    return found
