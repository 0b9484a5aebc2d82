"""Makes a Dynamo graph compute one rank's slice of the positions.

Per-token ops run on that slice. Attention trades tokens for heads by an all-to-all before and
after, as in DeepSpeed-Ulysses. Any other op gets gathered inputs, and runs whole on every rank.
"""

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
    flow, graph = TokenFlow(module.graph, streams), fx.Graph()
    inputs = module.graph.find_nodes(op="placeholder")
    whole = {node: graph.node_copy(node) for node in inputs}
    sliced = {inputs[position]: whole.pop(inputs[position]) for position in streams}
    first, group = sliced[inputs[streams[0]]], graph.placeholder("group")
    rows, count = (graph.call_method("size", (first, dim)) for dim in (0, 1))
    # Dynamo has made each symbol in a shape an input.
    symbols = {
        str(example(node)): whole[node] for node in whole if isinstance(example(node), torch.SymInt)
    }
    length = example(inputs[streams[0]]).shape[1]
    split = group, ranks, symbols.get(str(length)) or int(length), count, rows

    def move(node: fx.Node, axes: Axes, source: Placement, target: Placement) -> fx.Node:
        return graph.call_function(_move, (node, axes[:3], source, target, split))

    def own(node: fx.Node, axes: Axes) -> fx.Node:
        """Return an operand's slice, or all of one that is the same at all positions."""
        if node in sliced:
            return sliced[node]
        value = example(node)
        varies = isinstance(value, Tensor) and -axes.position <= value.dim()
        is_sliced = varies and sizes_of(value)[axes.position] != 1
        return move(whole[node], axes, "whole", "tokens") if is_sliced else whole[node]

    def gather(node: fx.Node) -> None:
        """Do this right after the node, where gradients are on or off as they were for it."""
        if isinstance(example(node), Tensor):
            axes = flow.axes[node]
            is_count = axes.role in ("counts", "offsets")
            whole[node] = sliced[node] if is_count else move(sliced[node], axes, "tokens", "whole")

    for node in list(sliced):
        gather(node)
    local = _local_nodes(flow, ranks)
    for node in (node for node in module.graph.nodes if node.op not in ("placeholder", "output")):
        name, axes = op_name(node), flow.axes.get(node, Axes(-4, -3))
        if node.target is own_heads:
            states = [own(each, axes) for each in node.args[:3]]  # type: ignore[arg-type]
            whole[node] = graph.call_function(_to_heads, (states, [-3, -2], split))
        elif node.target is all_heads:
            sliced[node] = graph.call_function(_to_tokens, (whole[node.args[0]], [-3, -2], split))
            whole[node] = move(sliced[node], axes, "tokens", "whole")
        elif (
            name == "cross_entropy"
            and node.args
            and node.args[0] in sliced
            and _is_plain_loss(node, flow)
        ):
            whole[node] = _add_loss(graph, node, sliced[node.args[0]], whole, flow, split)
        elif node not in local:
            whole[node] = graph.node_copy(node, whole.__getitem__)
        else:
            reads = {s: own(s, flow.axes[s]) for s in data_inputs(node) if s in flow.axes}
            if node.target is attended:
                sliced[node] = sliced[node.args[0]]
            elif name == "scaled_dot_product_attention":
                given = dict(zip(_ATTENTION, node.args, strict=False)) | node.kwargs
                given = fx.map_arg(given, lambda source: reads.get(source) or whole[source])  # noqa: B023
                function = self_attention if argument(node, 1, "key") in reads else _cross_attention
                sliced[node] = graph.call_function(function, (split,), given)
            elif token_ops.is_resize(node):
                method, sizes = token_ops.resized(node, axes, rows)
                sliced[node] = graph.call_method(method, (*reads.values(), *sizes))
            elif name == "index_copy":
                sliced[node] = graph.call_function(token_ops.unsort, (*reads.values(),))
            else:
                if token_ops.is_pointwise(node):
                    reads = {s: reads.get(s) or own(s, axes) for s in data_inputs(node)}
                sliced[node] = graph.node_copy(node, lambda s: reads.get(s) or whole[s])  # noqa: B023
            gather(node)
    results = _torch.tree_leaves(module.graph.output_node().args[0])
    dims = {
        position: flow.axes[result].position
        for position, result in enumerate(results)
        if result in sliced and result in flow.axes and not flow.axes[result].is_flat
    }
    graph.output(tuple((sliced if at in dims else whole).get(r, r) for at, r in enumerate(results)))
    for node in reversed(graph.nodes):
        if node.target is _move and not node.users:
            graph.erase_node(node)
    return fx.GraphModule(module, graph), dims


def _local_nodes(flow: TokenFlow, ranks: int) -> set[fx.Node]:
    """Find the nodes that run on a slice."""
    local = set(flow.followed)
    for node in flow.followed:
        if node.target is attended:
            can_split = getattr(node.args[0], "target", None) is all_heads
        elif op_name(node) == "scaled_dot_product_attention":
            is_self = argument(node, 1, "key") in flow.axes
            heads = sizes_of(example(node))[-3]
            can_split = heads % ranks == 0 if is_self else not argument(node, 5, "is_causal")
        else:
            can_split = not token_ops.is_resize(node) or token_ops.has_fixed_width(
                example(node), flow.axes[node]
            )
        local -= set() if can_split else {node}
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
    states, arguments = (
        _with_enough_heads(states, dims[1], split[1]),
        ("tokens", "heads", dims, *split[:4]),
    )
    if len({each.dtype for each in states}) == 1:
        return redistribute(states, *arguments)  # type: ignore[no-any-return]
    return [redistribute([each], *arguments)[0] for each in states]


def _to_tokens(result: Tensor, dims: list[int], split: Any) -> Tensor:
    return redistribute([result], "heads", "tokens", dims, *split[:4])[0]  # type: ignore[no-any-return]


def self_attention(split: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Run `scaled_dot_product_attention` for this rank's heads, on all positions."""
    states = _to_heads([each.transpose(1, 2) for each in (query, key, value)], [-3, -2], split)
    if (mask := options.get("attn_mask")) is not None and mask.dim() > 2 and mask.shape[-3] > 1:
        options["attn_mask"] = redistribute([mask], "whole", "heads", [0, -3], *split[:4])[0]
    query, key, value = (each.transpose(1, 2) for each in states)
    options["enable_gqa"] = key.shape[1] != query.shape[1]
    result = F.scaled_dot_product_attention(query, key, value, **options)
    return _to_tokens(result.transpose(1, 2), [-3, -2], split).transpose(1, 2)


def _cross_attention(split: Any, **options: Any) -> Tensor:
    """Let this rank's queries attend to all of another sequence."""
    if (mask := options.get("attn_mask")) is not None and mask.shape[-2] > 1:
        options["attn_mask"] = _move(mask, (0, -2, 1), "whole", "tokens", split)
    return F.scaled_dot_product_attention(**options)


def _is_plain_loss(node: fx.Node, flow: TokenFlow) -> bool:
    """Whether a cross entropy is the mean or the sum over tokens with one label each."""
    logits, target, weight, size_average, _, reduce, reduction = (
        argument(node, *each) for each in enumerate(_LOSS[:7])
    )
    axes, rank = flow.axes.get(logits), example(logits).dim()
    is_usual = weight is size_average is reduce is None and reduction in (None, "mean", "sum")
    is_by_token = axes is not None and not axes.order and 1 - rank not in axes[:2]
    return (
        is_usual and is_by_token and target not in flow.axes and example(target).dim() == rank - 1
    )


_LOSS = (
    "input",
    "target",
    "weight",
    "size_average",
    "ignore_index",
    "reduce",
    "reduction",
    "label_smoothing",
)


def _add_loss(
    graph: fx.Graph, node: fx.Node, logits: fx.Node, whole: Any, flow: TokenFlow, split: Any
) -> fx.Node:
    """Add each rank's own cross entropy, which stays a call that `chunk_loss` can find."""
    given = fx.map_arg(dict(zip(_LOSS, node.args, strict=False)) | node.kwargs, whole.get)
    axes, rank = flow.axes[node.args[0]], example(node.args[0]).dim()  # type: ignore[index]
    # The target lacks the dimension of the classes, which is the second.
    dims = [dim + (dim == -rank) for dim in axes[:2]]
    target = graph.call_function(
        _move, (given["target"], (*dims, axes.factor), "whole", "tokens", split)
    )
    options: dict[str, Any] = {
        name: given[name] for name in ("ignore_index", "label_smoothing") if name in given
    }
    own = graph.call_function(F.cross_entropy, (logits, target), {**options, "reduction": "sum"})
    counted = None if given.get("reduction") == "sum" else given["target"]
    return graph.call_function(_total_loss, (own, counted, given.get("ignore_index", -100), split))


def _total_loss(own: Tensor, target: Tensor | None, ignore_index: int, split: Any) -> Tensor:
    total: Tensor = redistribute([own], "partial", "whole", [0, 0], *split[:4])[0]
    if target is None:
        return total
    # As in torch, the mean of no tokens is not a number, and its gradients are zero.
    count = (target != ignore_index).sum()
    return total / count.clamp(min=1) + torch.where(count > 0, 0, torch.nan).to(total.dtype)
