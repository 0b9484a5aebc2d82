"""Makes a block's per-token regions run on a list of the tokens that are needed and distinct.

Attention and all other ops that mix tokens get the plain layout, so nothing can leak between rows.
A tensor on the list keeps its dimensions: it has one row, whose length is the list's.
"""

from typing import Any, NamedTuple

import networkx
import torch
import torch.nn.functional as F
from torch import Tensor, fx

from zerograph.passes import ir, token_ops
from zerograph.passes.chunk_loss import example
from zerograph.passes.token_flow import TokenFlow
from zerograph.passes.token_ops import PRODUCTS, Axes, by_position, data_inputs, op_name, with_axes

# Changing a tensor's layout takes about this many times as long as one more op in the plain layout.
_CONVERSION_COST, _PRODUCT_COST = 4, 2**40


class TokenList(NamedTuple):
    """The maps between the plain layout and the list. Positions are numbered row by row.

    Attributes:
        positions: For each token of the list, the first position that has it.
        tokens: For each row and position, its token. Those that are left out get the first token.
        is_first: For each position, whether `positions` names it.
        copies: All positions that are not left out, sorted by their tokens.
        offsets: For each token, where its positions begin in `copies`.
    """

    positions: Tensor
    tokens: Tensor
    is_first: Tensor
    copies: Tensor
    offsets: Tensor

    def as_inputs(self) -> tuple[Any, ...]:
        """Return what a compacted graph takes after its own inputs."""
        return self.positions.shape[0], self.copies.shape[0], *self


def compact_tokens(
    module: fx.GraphModule, flow: TokenFlow, is_causal: bool = False
) -> fx.GraphModule:
    """Return a copy of the graph that also takes `TokenList.as_inputs`, and computes on it.

    With `is_causal`, each mask that is a condition of the flow is known to hide just later keys.
    """
    compact, graph = _choose_compact(flow), fx.Graph()
    plain = {node: graph.node_copy(node) for node in flow.graph.find_nodes(op="placeholder")}
    _, _, *maps = map(graph.placeholder, ("count", "copied", *TokenList._fields))
    listed: dict[fx.Node, fx.Node] = {}

    def convert(node: fx.Node) -> None:
        """Do this right after the node, where gradients are on or off as they were for it."""
        if isinstance(value := example(node), Tensor) and node in flow.axes:
            axes = flow.axes[node][:3]
            # Of a value in sorted order, the plain layout needs the shape at most.
            if node in compact and flow.axes[node].role in ("counts", "offsets"):
                plain[node] = listed[node]
            elif node in compact:
                plain[node] = graph.call_function(
                    _to_plain, (listed[node], axes, token_ops.memory_order(value), maps)
                )
            else:
                listed[node] = graph.call_function(_to_list, (plain[node], axes, maps))

    for node in list(plain):
        convert(node)
    for node in flow.graph.nodes:
        if node in compact:
            reads = [source for source in data_inputs(node) if source in flow.axes]
            if token_ops.is_resize(node):
                method, sizes = token_ops.resized(node, flow.axes[node], 1)
                listed[node] = graph.call_method(method, (listed[reads[0]], *sizes))
            elif op_name(node) == "index_copy":
                listed[node] = graph.call_function(
                    token_ops.unsort, tuple(map(listed.get, node.args[2:]))
                )
            else:
                listed[node] = graph.node_copy(node, lambda s: (listed if s in reads else plain)[s])  # noqa: B023
        elif node.op != "placeholder":
            plain[node] = graph.node_copy(node, plain.__getitem__)
            if is_causal and node in flow.masked_attention:
                plain[node].target = _causal_attention
        if node.op.startswith("call"):
            convert(node)
    for node in reversed(graph.nodes):
        if node.target in (_to_plain, _to_list) and not node.users:
            graph.erase_node(node)
    return fx.GraphModule(module, graph)


def has_products(flow: TokenFlow) -> bool:
    """Whether a list of tokens would spare the graph any matrix product."""
    return any(op_name(node) in PRODUCTS for node in flow.compactable)


def _choose_compact(flow: TokenFlow) -> set[fx.Node]:
    """Find the cheapest cut between the matrix products and the ops that need the plain layout."""
    network = networkx.DiGraph()

    def side(node: fx.Node) -> Any:
        return node if node in flow.compactable else "plain"

    network.add_nodes_from(["list", "plain"])
    for node, axes in flow.axes.items():
        value = example(node)
        readers = [user for user in node.users if user.op == "output" or node in data_inputs(user)]
        # An edge without a capacity cannot be cut.
        can_convert = isinstance(value, Tensor) and not axes.order
        width = token_ops.width_of(value, axes) * value.dtype.itemsize if can_convert else None
        capacity = {} if width is None else {"capacity": _CONVERSION_COST * width}
        network.add_edge((node, "in"), (node, "out"), **capacity)
        for end in map(side, (node, *readers)):
            network.add_edges_from([(end, (node, "in")), ((node, "out"), end)])
        if node in flow.compactable and op_name(node) in PRODUCTS:
            network.add_edge("list", node, capacity=_PRODUCT_COST)
        elif node in flow.compactable and width and not token_ops.is_item(node):
            is_view = ir.storages(value) <= ir.storages(example(data_inputs(node)[0]))
            network.add_edge("list", node, capacity=0 if is_view else width)
    return networkx.minimum_cut(network, "list", "plain")[1][0] & flow.compactable  # type: ignore[no-any-return]


def _to_list(tensor: Tensor, axes: Any, maps: Any) -> Tensor:
    axes = Axes(*axes)
    return with_axes(_Take.apply(by_position(tensor, axes), TokenList(*maps)), axes, 1)


def _to_plain(tensor: Tensor, axes: Any, order: tuple[int, ...], maps: Any) -> Tensor:
    axes, maps = Axes(*axes), TokenList(*maps)
    plain = with_axes(_Spread.apply(by_position(tensor, axes), maps), axes, maps.tokens.shape[0])
    # Later views, and the numbers that dropout draws, depend on the strides.
    return plain.permute(order).contiguous().permute([*map(order.index, range(len(order)))])


def _causal_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Tensor:
    """Without a mask, the kernel skips half of the keys, and a GPU takes flash attention."""
    options |= {"attn_mask": None, "is_causal": True}
    return F.scaled_dot_product_attention(query, key, value, **options)


class _Take(torch.autograd.Function):
    """Picks the list's tokens. Its backward is a gather too, which needs no atomics."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, maps: TokenList) -> Tensor:
        ctx.maps = maps
        return tensor.index_select(0, maps.positions)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        spread = gradient.index_select(0, ctx.maps.tokens.flatten())
        return spread.where(ctx.maps.is_first.view(-1, *[1] * (spread.dim() - 1)), 0), None


class _Spread(torch.autograd.Function):
    """Gives each position its token. Its backward adds up the gradients of a token's copies."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, maps: TokenList) -> Tensor:
        ctx.maps = maps
        return tensor.index_select(0, maps.tokens.flatten())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        sums = _sum_copies(gradient.reshape(gradient.shape[0], -1), *ctx.maps[-2:])
        return sums.view(sums.shape[0], *gradient.shape[1:]), None


@torch.library.custom_op("zerograph_ops::sum_copies", mutates_args=())
def _sum_copies(gradient: Tensor, copies: Tensor, offsets: Tensor) -> Tensor:
    """Unlike `index_add`, this kernel sums in a fixed order, and in fp32."""
    return F.embedding_bag(copies, gradient, offsets, mode="sum")


_sum_copies.register_fake(
    lambda gradient, _, offsets: gradient.new_empty(offsets.shape[0], gradient.shape[1])
)
