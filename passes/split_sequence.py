"""Makes a Dynamo graph compute one rank's slice of the positions.

Per-token ops run on that slice. Attention trades tokens for heads by an all-to-all before and
after, as in DeepSpeed-Ulysses. Any other op gets gathered inputs, and runs whole on every rank.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from zerograph import _torch
from zerograph.passes import token_ops
from zerograph.passes.chunk_loss import example
from zerograph.passes.redistribute import Placement, redistribute
from zerograph.passes.token_flow import TokenFlow
from zerograph.passes.token_ops import Axes, argument, attended, data_inputs, op_name, sizes_of

_ATTENTION = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"
_LOSS = (
    *("input", "target", "weight", "size_average"),
    *("ignore_index", "reduce", "reduction", "label_smoothing"),
)
# Where `[rows, length, heads, width]` has its tokens, and its positions and heads.
_FLASH_AXES, _FLASH_DIMS = Axes(-4, -3), [-3, -2]


def own_heads(query: Tensor, key: Tensor, value: Tensor, ranks: int) -> tuple[Tensor, ...]:
    """Mark the inputs of an attention kernel, as `[rows, length, heads, width]`.

    The kernel is then traced with the number of heads that it gets once the pass has run.
    """
    states = _with_enough_heads([query, key, value], -2, ranks)
    return tuple(each.chunk(ranks, -2)[0].contiguous() for each in states)


def all_heads(result: Tensor, ranks: int) -> Tensor:
    """Mark that kernel's result."""
    return result.repeat(1, 1, ranks, 1)


class Split(NamedTuple):
    """How a call divides its positions: the last arguments of `redistribute`, and the rows."""

    group: Tensor
    ranks: int
    length: Any
    count: Any
    rows: Any

    def move(self, tensor: Tensor, axes: Any, source: Placement, target: Placement) -> Tensor:
        """Change the placement of a tensor with these token axes."""
        row, position, factor = axes
        if row != position:
            return redistribute([tensor], source, target, [position, 0], *self[:4])[0]  # type: ignore[no-any-return]
        by_row = torch.unflatten(tensor, row, (self.rows, -1, factor))
        return self.move(by_row, (row - 2, row - 1, 1), source, target).flatten(row - 2, row)


def split_sequence(
    module: fx.GraphModule, streams: Sequence[int], ranks: int
) -> tuple[fx.GraphModule, dict[int, int]]:
    """Return a graph that takes slices at the positions `streams`, and last the group's key.

    Also return the results that are slices too, each with the dimension of its positions.
    """
    flow = TokenFlow(module.graph, streams)
    builder, local = _Builder(flow, ranks), _local_nodes(flow, ranks)
    for node in module.graph.nodes:
        if node in local:
            builder.add_local(node)
        elif node.op not in ("placeholder", "output"):
            builder.add_whole(node)
    results, graph = _torch.tree_leaves(module.graph.output_node().args[0]), builder.graph
    dims = {
        position: flow.axes[result].position
        for position, result in enumerate(results)
        if result in builder.sliced and result in flow.axes and not flow.axes[result].is_flat
    }
    tables = (builder.sliced if at in dims else builder.whole for at in range(len(results)))
    graph.output(tuple(table.get(r, r) for table, r in zip(tables, results, strict=True)))
    for node in reversed(graph.nodes):
        if node.target is _move and not node.users:
            graph.erase_node(node)
    return fx.GraphModule(module, graph), dims


class _Builder:
    """Builds the new graph. `sliced` and `whole` map an old node to its two forms there."""

    def __init__(self, flow: TokenFlow, ranks: int) -> None:
        self.flow, self.graph = flow, fx.Graph()
        inputs = flow.graph.find_nodes(op="placeholder")
        self.whole: dict[Any, fx.Node] = {node: self.graph.node_copy(node) for node in inputs}
        self.sliced: dict[Any, fx.Node] = {
            inputs[at]: self.whole[inputs[at]] for at in flow.streams
        }
        first, group = inputs[flow.streams[0]], self.graph.placeholder("group")
        self.rows, count = (self.graph.call_method("size", (self.whole[first], d)) for d in (0, 1))
        # Dynamo has made each symbol in a shape an input.
        length = example(first).shape[1]
        symbol = next((self.whole[n] for n in inputs if _is_size(example(n), length)), None)
        self.split = group, ranks, symbol or int(length), count, self.rows
        for node in self.sliced:
            self._gather(node, flow.axes[node])

    def add_local(self, node: fx.Node) -> None:
        """Add a per-token op or attention, whose result is a slice."""
        graph, known, name = self.graph, self.flow.axes, op_name(node)
        reads = {s: self._slice(s, known[s]) for s in data_inputs(node) if s in known}
        if token_ops.is_pointwise(node):
            reads = {s: reads.get(s) or self._slice(s, known[node]) for s in data_inputs(node)}

        def operand(source: fx.Node) -> fx.Node:
            return reads.get(source) or self.whole[source]

        if node.target is attended:
            result = self.sliced[node.args[0]]
        elif name == "scaled_dot_product_attention":
            given = dict(zip(_ATTENTION, node.args, strict=False)) | node.kwargs
            function = self_attention if given["key"] in reads else _cross_attention
            result = graph.call_function(function, (self.split,), fx.map_arg(given, operand))
        elif token_ops.is_resize(node):
            method, sizes = token_ops.resized(node, known[node], self.rows)
            result = graph.call_method(method, (reads[node.all_input_nodes[0]], *sizes))
        elif name == "index_copy":
            result = graph.call_function(token_ops.unsort, (*reads.values(),))
        else:
            result = graph.node_copy(node, operand)
        self.sliced[node] = result
        self._gather(node, known[node])

    def add_whole(self, node: fx.Node) -> None:
        """Add an op on whole tensors, a loss, or a part of a marked attention kernel."""
        call, arguments = self.graph.call_function, (_FLASH_DIMS, self.split)
        if node.target is own_heads:
            states = [self._slice(each, _FLASH_AXES) for each in node.args[:3]]
            self.whole[node] = call(_to_heads, (states, *arguments))
        elif node.target is all_heads:
            self.sliced[node] = call(_to_tokens, (self.whole[node.args[0]], *arguments))
            self._gather(node, _FLASH_AXES)
        elif _is_plain_loss(node, self.flow) and node.args[0] in self.sliced:
            self.whole[node] = self._loss(node)
        else:
            self.whole[node] = self.graph.node_copy(node, self.whole.__getitem__)

    def _loss(self, node: fx.Node) -> fx.Node:
        """Add this rank's own cross entropy, which stays a call that `chunk_loss` can find."""
        logits: Any = node.args[0]
        given: Any = dict(zip(_LOSS, node.args, strict=False)) | node.kwargs
        given, axes = fx.map_arg(given, self.whole.get), self.flow.axes[logits]
        # The target lacks the dimension of the classes, which is the second.
        row, position = (dim + (dim == -example(logits).dim()) for dim in axes[:2])
        target = self._move(given["target"], Axes(row, position, axes.factor), "whole", "tokens")
        options = {
            name: given[name] for name in ("ignore_index", "label_smoothing") if name in given
        }
        operands = self.sliced[logits], target
        own = self.graph.call_function(F.cross_entropy, operands, {**options, "reduction": "sum"})
        counted = None if given.get("reduction") == "sum" else given["target"]
        arguments = own, counted, given.get("ignore_index", -100), self.split
        return self.graph.call_function(_total_loss, arguments)

    def _slice(self, node: Any, axes: Axes) -> fx.Node:
        """Return an operand's slice, or all of one that is the same at all positions."""
        if node in self.sliced:
            return self.sliced[node]
        value, whole = example(node), self.whole[node]
        has_dim = isinstance(value, Tensor) and -axes.position <= value.dim()
        varies = has_dim and sizes_of(value)[axes.position] != 1
        return self._move(whole, axes, "whole", "tokens") if varies else whole

    def _gather(self, node: fx.Node, axes: Axes) -> None:
        """Do this right after the node, where gradients are on or off as they were for it."""
        if axes.role in ("counts", "offsets"):
            self.whole[node] = self.sliced[node]
        elif isinstance(example(node), Tensor):
            self.whole[node] = self._move(self.sliced[node], axes, "tokens", "whole")

    def _move(self, node: fx.Node, axes: Axes, source: Placement, target: Placement) -> fx.Node:
        return self.graph.call_function(_move, (node, axes[:3], source, target, self.split))


def _is_size(value: Any, size: Any) -> bool:
    return isinstance(value, torch.SymInt) and str(value) == str(size)


def _local_nodes(flow: TokenFlow, ranks: int) -> set[fx.Node]:
    """Find the nodes that run on a slice."""

    def can_split(node: fx.Node) -> bool:
        if node.target is attended:
            return getattr(node.args[0], "target", None) is all_heads
        if op_name(node) != "scaled_dot_product_attention":
            is_fixed = functools.partial(token_ops.has_fixed_width, example(node), flow.axes[node])
            return not token_ops.is_resize(node) or is_fixed()
        if argument(node, 1, "key") in flow.axes:
            return bool(sizes_of(example(node))[-3] % ranks == 0)
        return not argument(node, 5, "is_causal")

    local = set(filter(can_split, flow.followed))
    # A rank's own sort cannot be gathered, so an op that needs one whole has all of it run whole.
    sorts = {node: flow.axes[node].order for node in flow.followed if flow.axes[node].order}
    readers = ((node, user) for node in sorts for user in node.users if node in data_inputs(user))
    broken = {sorts[node] for node, user in readers if not {node, user} <= local}
    whole = {node for node, order in sorts.items() if order in broken}
    return local - whole - {user for node in whole for user in node.users}


def _move(tensor: Tensor, axes: Any, source: Placement, target: Placement, split: Any) -> Tensor:
    return Split(*split).move(tensor, axes, source, target)


def _with_enough_heads(states: Sequence[Tensor], dim: int, ranks: int) -> list[Tensor]:
    """Repeat the key and value heads until they divide among the ranks."""
    repeats = [math.lcm(int(each.shape[dim]), ranks) // int(each.shape[dim]) for each in states]
    return [
        s.repeat_interleave(n, dim) if n > 1 else s for s, n in zip(states, repeats, strict=True)
    ]


def _to_heads(states: Sequence[Tensor], dims: list[int], split: Any) -> list[Tensor]:
    states = _with_enough_heads(states, dims[1], split[1])
    arguments = "tokens", "heads", dims, *split[:4]
    if len({each.dtype for each in states}) == 1:
        return redistribute(states, *arguments)  # type: ignore[no-any-return]
    return [redistribute([each], *arguments)[0] for each in states]


def _to_tokens(result: Tensor, dims: list[int], split: Any) -> Tensor:
    return redistribute([result], "heads", "tokens", dims, *split[:4])[0]  # type: ignore[no-any-return]


def self_attention(split: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Run `scaled_dot_product_attention` for this rank's heads, on all positions."""
    states = _to_heads([each.transpose(1, 2) for each in (query, key, value)], _FLASH_DIMS, split)
    if (mask := options.get("attn_mask")) is not None and mask.dim() > 2 and mask.shape[-3] > 1:
        options["attn_mask"] = redistribute([mask], "whole", "heads", [0, -3], *split[:4])[0]
    query, key, value = (each.transpose(1, 2) for each in states)
    options["enable_gqa"] = key.shape[1] != query.shape[1]
    result = F.scaled_dot_product_attention(query, key, value, **options)
    return _to_tokens(result.transpose(1, 2), _FLASH_DIMS, split).transpose(1, 2)


def _cross_attention(split: Any, **options: Any) -> Tensor:
    """Let this rank's queries attend to all of another sequence."""
    if (mask := options.get("attn_mask")) is not None and mask.shape[-2] > 1:
        options["attn_mask"] = _move(mask, (0, -2, 1), "whole", "tokens", split)
    return F.scaled_dot_product_attention(**options)


def _is_plain_loss(node: fx.Node, flow: TokenFlow) -> bool:
    """Whether the node is a cross entropy's mean or sum, over tokens with one label each."""
    if op_name(node) != "cross_entropy" or not node.args or node.args[0] not in flow.axes:
        return False
    given: Any = dict(zip(_LOSS, node.args, strict=False)) | node.kwargs
    axes, rank = flow.axes[given["input"]], example(given["input"]).dim()
    is_unusual = any(given.get(name) is not None for name in ("weight", "size_average", "reduce"))
    if is_unusual or given.get("reduction") == "none" or axes.order or 1 - rank in axes[:2]:
        return False
    return given["target"] not in flow.axes and bool(example(given["target"]).dim() == rank - 1)


def _total_loss(own: Tensor, target: Tensor | None, ignore_index: int, split: Any) -> Tensor:
    total: Tensor = redistribute([own], "partial", "whole", [0, 0], *split[:4])[0]
    if target is None:
        return total
    # As in torch, the mean of no tokens is not a number, and its gradients are zero.
    count = (target != ignore_index).sum()
    return total / count.clamp(min=1) + torch.where(count > 0, 0, torch.nan).to(total.dtype)
