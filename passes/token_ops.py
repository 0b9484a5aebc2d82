"""What single ops, of a Dynamo graph or an ATen graph, do to the dimensions that hold tokens.

Each rule returns the `Axes` of an op's result if every token of it comes from the same token of its
inputs alone, and else `None`. An op without a rule is taken to mix tokens.
"""

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from zerograph import _torch
from zerograph.passes import ir
from zerograph.passes.chunk_loss import example

# These ops read the values of their first argument alone, and the next ones those of none.
_FIRST_ARGUMENT = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
_NO_ARGUMENT = {
    *("size", "dim", "numel", "stride", "new_zeros", "new_ones", "new_empty", "new_full"),
    *("new_tensor", "zeros_like", "ones_like", "empty_like", "full_like", "rand_like"),
}
# Elementwise ops that have no ATen op of their name with the tag for it.
_POINTWISE = {
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "int", "long", "bool"),
    *("contiguous", "detach", "expand", "expand_as", "dropout", "masked_fill", "leaky_relu"),
    *("truediv", "floordiv", "mod", "and", "or", "invert", "logsigmoid", "hardswish", "square"),
    *("to_copy", "convert_element_type", "alias", "gelu_backward"),
}
_RESHAPES = {
    *("view", "reshape", "view_as", "reshape_as"),
    *("flatten", "unflatten", "squeeze", "unsqueeze", "unsafe_view"),
}
_PLAIN_PRODUCTS = {"linear", "matmul", "mm", "addmm", "einsum", "quantized_linear"}
_GROUPED_PRODUCTS = {"grouped_mm", "grouped_mm_fallback"}
PRODUCTS = _PLAIN_PRODUCTS | _GROUPED_PRODUCTS
# These keep a dimension's size only if they treat its elements apart.
_SHAPE_TELLS = _PLAIN_PRODUCTS | {
    *("getitem", "transpose", "permute", "movedim", "t", "narrow", "select", "repeat_interleave"),
    *("cat", "concat", "stack", "chunk", "split", "unbind", "glu", "layer_norm", "rms_norm"),
    *("sum", "mean", "amax", "amin", "var", "std", "norm", "linalg_vector_norm", "logsumexp"),
    *("topk", "argmax", "slice", "split_with_sizes", "native_layer_norm", "var_mean"),
}
# These mix along their argument `dim`, which stands at this position.
_ALONG = {"softmax": 1, "log_softmax": 1, "cumsum": 1, "normalize": 2}
_IN_PLACE_OPERATORS = {"iadd", "isub", "imul", "itruediv"}
# No other size of a model equals these primes, or their product.
_PROBE_ROWS, _PROBE_LENGTH = 100_003, 100_019


class Axes(NamedTuple):
    """The dimensions of a tensor's rows and positions, counted from the end.

    Attributes:
        factor: If both are flattened into one dimension, the entries that each token has there.
        order: The node that has sorted those entries, as a router does by their experts.
        role: What the values are, if they serve that sort and are no tokens' own.
    """

    row: int
    position: int
    factor: int = 1
    order: fx.Node | None = None
    role: Literal["permutation", "tokens", "counts", "offsets"] | None = None

    @classmethod
    def leading(cls, value: Tensor) -> "Axes":
        return cls(-value.dim(), 1 - value.dim())

    @property
    def is_flat(self) -> bool:
        return self.row == self.position


Known = Mapping[Any, Axes]


def attended(
    result: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Any, causal: bool, p: float
) -> Tensor:
    """Mark a kernel's result as attention on `[rows, length, heads, width]`, with dropout `p`."""
    return result


def axes_of(node: fx.Node, known: Known, shape: Sequence[Any]) -> Axes | None:
    """Apply the node's rule. `known` has its inputs with tokens, and `shape` rows and length."""
    name, (first, axes) = op_name(node), next(iter(known.items()))
    if (routed := _routed(node, name, known)) or any(each.role for each in known.values()):
        return routed
    if any(each[2:] != axes[2:] or each.is_flat != axes.is_flat for each in known.values()):
        return None
    if is_item(node):
        return axes
    if is_pointwise(node):
        old, new = sizes_of(example(first)), sizes_of(example(node))
        is_stretched = any(new[dim] != old[dim] for dim in axes[:2])
        return None if is_stretched or set(known.values()) != {axes} else axes
    if is_reshape(node):
        found = _reshaped(example(first), example(node), axes, *shape)
        is_alike = found and found.is_flat and found.factor == axes.factor
        return found._replace(order=axes.order) if is_alike else None if axes.order else found  # type: ignore[union-attr]
    index = {"getitem": 1, "embedding": 0}.get(name)
    is_lookup = index is not None and node.args[index] is first and len(known) == 1
    if is_lookup and example(first).dtype == torch.int64:
        # A table's entry is looked up for each token.
        shift = example(node).dim() - example(first).dim()
        # These options make an embedding's weight, or its gradient, depend on all tokens.
        if name == "embedding" and (
            argument(node, 3, "max_norm") or argument(node, 5, "scale_grad_by_freq")
        ):
            return None
        return axes._replace(row=axes.row - shift, position=axes.position - shift)
    return _probed(node, name, known) if name in _SHAPE_TELLS or name in _ALONG else None


def _reshaped(source: Tensor, result: Tensor, axes: Axes, rows: Any, length: Any) -> Axes | None:
    if source.dtype != result.dtype:
        return None
    old, new = sizes_of(source), sizes_of(result)

    def dims(before: Any, size: Any = None) -> Iterator[int]:
        """Yield the result's dimensions of this size that follow so many elements."""
        for dim in range(-len(new), 0):
            if math.prod(new[:dim]) == before and size in (None, new[dim]):
                yield dim

    first = math.prod(old[: axes.row])
    second = first * rows if axes.is_flat else math.prod(old[: axes.position])
    found = [Axes(row, position) for row in dims(first, rows) for position in dims(second, length)]
    for dim in dims(first) if second == first * rows else ():
        if (factor := sympy.cancel(new[dim] / (rows * length))).is_Integer:
            found.append(Axes(dim, dim, int(factor)))
    return found[0] if found else None


def _probed(node: fx.Node, name: str, known: Known) -> Axes | None:
    """Run the op on meta tensors with telltale sizes, and look for those in its results."""
    axes = next(iter(known.values()))
    if name == "getitem" and not is_basic_index(node.args[1]):
        return None
    if name in _ALONG:
        dim, rank = argument(node, _ALONG[name], "dim"), example(node).dim()
        if not isinstance(dim, int) or dim % rank - rank in axes[:2]:
            return None
    sizes = [_PROBE_ROWS, _PROBE_LENGTH]
    sizes = [math.prod(sizes) * axes.factor] * 2 if axes.is_flat else sizes

    def probe(source: fx.Node) -> Any:
        value = example(source)
        if not isinstance(value, Tensor):
            return _torch.size_formula(value, {}) if isinstance(value, torch.SymInt) else value
        shape = [_torch.size_formula(size, {}) for size in value.shape]
        if source in known:
            shape[known[source].row], shape[known[source].position] = sizes
        return torch.empty(shape, device="meta")

    try:
        results = _torch.tree_leaves(call(node, *fx.map_arg((node.args, node.kwargs), probe)))
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
        return None
    found = {
        tuple(tuple(d for d in range(-r.dim(), 0) if r.shape[d] == size) for size in sizes)
        for r in results
    }
    if len(found) != 1 or any(len(dims) != 1 for dims in next(iter(found))):
        return None
    (row,), (position,) = found.pop()
    # A slice whose bounds are symbols may keep all tokens in the example alone.
    old, new = sizes_of(example(next(iter(known)))), _torch.tree_leaves(example(node))
    is_whole = all(sizes_of(each)[position] == old[axes.position] for each in new)
    is_whole &= all(sizes_of(each)[row] == old[axes.row] for each in new)
    return axes._replace(row=row, position=position) if is_whole else None


def _routed(node: fx.Node, name: str, known: Known) -> Axes | None:
    """Follow experts without a capacity: a sort by expert, grouped products, and the way back."""
    source: Any = node.args[0] if node.args else None
    axes, last = known.get(source), [*known.values()][-1]
    is_outermost = axes and axes.is_flat and axes.row == -getattr(example(source), "ndim", 0)
    if name == "sort" and axes and axes.row == -1 and is_outermost and not axes.order:
        return axes._replace(order=node) if len(node.args) == 1 and not node.kwargs else None
    if is_item(node) and axes and axes.order is source:
        return axes._replace(role="permutation" if node.args[1] else None)
    if name == "floordiv" and axes and axes.role == "permutation" and node.args[1] == axes.factor:
        return axes._replace(role="tokens")
    if name == "getitem" and axes and is_outermost and not axes.order and node.args[1] in [*known]:
        fits = {"permutation": last.factor, "tokens": 1}.get(str(last.role)) == axes.factor
        return axes._replace(factor=last.factor, order=last.order) if fits else None
    if name == "histc" and axes and axes.order:
        while op_name(source) in ("float", "int", "to"):
            source = source.args[0]
        bins, low, high = (argument(node, *each) for each in enumerate(("bins", "min", "max"), 1))
        counts_ids = source.args == (axes.order, 0) and (low, high) == (0, (bins or 0) - 1)
        return axes._replace(role="counts") if counts_ids else None
    if name == "cumsum" and axes and axes.role == "counts":
        return axes._replace(role="offsets")
    if name in _GROUPED_PRODUCTS and axes and axes.row == -2 and len(known) == 2:
        is_grouped = last.role == "offsets" and last.order is axes.order and not axes.role
        return axes if is_grouped and example(node).dim() == 2 else None
    if name == "index_copy" and len(node.args) == 4 and op_name(source) == "empty_like":
        index, values = map(known.get, node.args[2:])
        if node.args[1] == 0 and index and values and index.role == "permutation":
            is_sorted = values == (*[-example(node).dim()] * 2, *index[2:4], None)
            return values._replace(order=None) if is_sorted else None
    return None


def op_name(node: fx.Node) -> str:
    """Return one name for a torch function, its method, its operator and their in-place forms."""
    name = str(getattr(node.target, "__name__", node.target)).split(".")[0].strip("_")
    return name[1:] if name in _IN_PLACE_OPERATORS else name


def data_inputs(node: fx.Node) -> list[fx.Node]:
    """List the inputs whose values a node reads, and not just their shapes or dtypes."""
    name = op_name(node)
    if name in _NO_ARGUMENT or (name == "getattr" and not isinstance(example(node), Tensor)):
        return []
    if node.target is attended:
        return [source for source in node.args[1:] if isinstance(source, fx.Node)]
    return node.all_input_nodes[: 1 if name in _FIRST_ARGUMENT else None]


def is_item(node: fx.Node) -> bool:
    """Whether the node picks one of another's several results."""
    return node.target is operator.getitem and isinstance(example(node.args[0]), tuple | list)


def is_reshape(node: fx.Node) -> bool:
    return op_name(node) in _RESHAPES and isinstance(example(node), Tensor)


def is_pointwise(node: fx.Node) -> bool:
    name = op_name(node)
    # `max` and `min` are pointwise for two tensors, and reduce one.
    is_tagged = torch.Tag.pointwise in _tags(name) and name not in ("max", "min")
    is_known = name in _POINTWISE or (is_tagged and is_repeatable(node))
    return is_known and isinstance(example(node), Tensor)


def is_repeatable(node: fx.Node) -> bool:
    """Whether the node calls one of torch's ops, which gives the same result each time."""
    name = op_name(node)
    is_listed = name in _POINTWISE | _SHAPE_TELLS | _RESHAPES | _NO_ARGUMENT
    is_known = is_listed or hasattr(ir.aten, name)
    is_random = torch.Tag.nondeterministic_seeded in _tags(name) or "dropout" in name
    return node.op.startswith("call") and is_known and not is_random and "empty" not in name


def writes_in_place(node: fx.Node) -> bool:
    name = str(getattr(node.target, "__name__", node.target))
    return name.endswith("_") or name in _IN_PLACE_OPERATORS or bool(node.kwargs.get("inplace"))


def has_fixed_width(value: Tensor, axes: Axes) -> bool:
    """Whether only the sizes of the token axes can change from call to call."""
    sizes = sizes_of(value)
    return all(sizes[dim].is_Integer for dim in range(-len(sizes), 0) if dim not in axes[:2])


def width_of(value: Tensor, axes: Axes) -> int:
    """Return the elements that one token has in this tensor."""
    sizes = (value.shape[dim] for dim in range(-value.dim(), 0) if dim not in axes[:2])
    elements = math.prod(_torch.size_formula(size, {}) for size in sizes)
    return int(axes.factor * elements)


def memory_order(value: Tensor) -> tuple[int, ...]:
    """Return the dimensions from the outermost in memory to the innermost."""
    strides = [_torch.size_formula(stride, {}) for stride in value.stride()]
    is_dense = all(strides)
    return tuple(sorted(range(value.dim()), key=lambda dim: -strides[dim] * is_dense))


def by_position(tensor: Tensor, axes: Axes) -> Tensor:
    """Return the tensor with one leading dimension, for all positions of all rows."""
    if axes.is_flat:
        return torch.unflatten(tensor.movedim(axes.row, 0), 0, (-1, axes.factor))
    return tensor.movedim(axes[:2], (0, 1)).flatten(0, 1)


def with_axes(tensor: Tensor, axes: Axes, rows: int) -> Tensor:
    """Undo `by_position`."""
    if axes.is_flat:
        return tensor.flatten(0, 1).movedim(0, axes.row)
    return torch.unflatten(tensor, 0, (rows, -1)).movedim((0, 1), axes[:2])


def is_resize(node: fx.Node) -> bool:
    """Whether the node's arguments may name the sizes of the token axes."""
    return is_reshape(node) or op_name(node).startswith("expand")


def resized(node: fx.Node, axes: Axes, rows: Any) -> tuple[str, list[Any]]:
    """Return the method and the sizes with which such a node runs on so many rows of any length."""
    sizes = [_torch.size_formula(size, {}) for size in example(node).shape]
    sizes[axes.row], sizes[axes.position] = rows, -1
    return "reshape" if is_reshape(node) else "expand", sizes


def unsort(permutation: Tensor, values: Tensor) -> Tensor:
    """Do what the `index_copy` after a sort by expert does, for any number of tokens."""
    return torch.empty_like(values).index_copy(0, permutation, values)


def varies(operand: Tensor, axes: Axes) -> bool:
    """Whether a pointwise op's operand may differ from token to token."""
    return any(-dim <= operand.dim() and sizes_of(operand)[dim] != 1 for dim in axes[:2])


def call(node: fx.Node, args: Any, kwargs: Any) -> Any:
    """Run a node's function or method on these arguments."""
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    return node.target(*args, **kwargs)  # type: ignore[operator]


@functools.cache
def _tags(name: str) -> set[torch.Tag]:
    return {tag for overload in _torch.aten_overloads(name) for tag in overload.tags}


def is_basic_index(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is None or part is ... or isinstance(part, slice | int) for part in parts)


def argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def storages(value: Any) -> set[int]:
    """Return the identities of a value's storages. A tensor under `vmap` shows none."""
    return ir.storages(list(filter(_torch.has_storage, _torch.tree_leaves(value))))


def sizes_of(value: Tensor) -> list[Any]:
    """Return a shape as sympy expressions, which compare without adding guards."""
    return [
        sympy.Integer(size) if isinstance(size, int) else size.node.expr for size in value.shape
    ]
