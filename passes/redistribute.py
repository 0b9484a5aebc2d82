"""The op that changes how tensors are divided among the ranks that split a sequence.

Its derivative is the adjoint for the sum of the ranks' losses. So inside a graph a gradient is as
many times its true value as the group has ranks, which the mean over all ranks takes back.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, fx

from zerograph.passes.measure_costs import OP_COSTS, OP_SENDS

# Each rank has a slice of the positions or of the heads, all of the tensor, or a term of its sum.
Placement = Literal["tokens", "heads", "whole", "partial"]
_ADJOINT = {"whole": "partial", "partial": "whole"}


class Group(Protocol):
    """The ranks that split one sequence."""

    rank: int

    def all_to_all(
        self, what: str, out: Tensor, sent: list[int], received: list[int]
    ) -> Tensor: ...


# A graph belongs to no model, so it takes a tensor that holds a key of this table.
GROUPS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def bounds(size: Any, rank: int, ranks: int) -> tuple[Any, Any]:
    """Return the start and the length of a rank's slice."""
    start = size * rank // ranks
    return start, size * (rank + 1) // ranks - start


@torch.library.custom_op("zerograph_ops::redistribute", mutates_args=())
def redistribute(
    tensors: list[Tensor],
    source: str,
    target: str,
    dims: list[int],
    group: Tensor,
    ranks: int,
    length: int,
    count: int,
) -> list[Tensor]:
    """Move tensors of one dtype from one placement to another, with at most one all-to-all.

    Args:
        tensors: This rank's parts.
        source, target: The placements.
        dims: The dimension of the positions, and that of the heads.
        group, ranks: The key of the group, and its size.
        length, count: The positions of the sequence, and those of this rank.
    """
    peers: Group = GROUPS[int(group)]
    dim_of = dict(zip(("tokens", "heads"), dims, strict=True))

    def part(tensor: Tensor, placement: str, rank: int) -> Tensor:
        dim = dim_of.get(placement)
        return (
            tensor if dim is None else tensor.narrow(dim, *bounds(tensor.shape[dim], rank, ranks))
        )

    arguments = source, target, dims, group, ranks, length, count
    if source == "whole" or target == "partial":
        results = _allocate(tensors, *arguments)
        for tensor, result in zip(tensors, results, strict=True):
            own = result.zero_() if target == "partial" else result
            part(own, source, peers.rank).copy_(part(tensor, target, peers.rank))
        return results

    def parts(wholes: Sequence[Tensor], placement: str) -> list[list[Tensor]]:
        return [[part(whole, placement, rank) for whole in wholes] for rank in range(ranks)]

    # The results get their memory only once the outgoing message is free.
    shapes = _allocate([tensor.to("meta") for tensor in tensors], *arguments)
    out, into = parts(tensors, target), parts(shapes, source)
    sent, received = ([sum(map(Tensor.numel, own)) for own in each] for each in (out, into))
    message = tensors[0].new_empty(sum(sent))
    _copy_pieces(message, out, into_message=True)
    message = peers.all_to_all(f"{source} to {target}", message, sent, received)
    message = message.view(ranks, -1).sum(0) if source == "partial" else message
    results = _allocate(tensors, *arguments)
    _copy_pieces(message, parts(results, source)[: 1 if source == "partial" else ranks])
    return results


def _copy_pieces(
    message: Tensor, places: Sequence[Sequence[Tensor]], *, into_message: bool = False
) -> None:
    """Copy between each tensor and its stretch of a flat message."""
    flat = [place for own in places for place in own]
    for piece, place in zip(message.split([place.numel() for place in flat]), flat, strict=True):
        pair = piece.view(place.shape), place
        Tensor.copy_(*(pair if into_message else pair[::-1]))


def _allocate(
    tensors: list[Tensor],
    source: str,
    target: str,
    dims: list[int],
    group: Tensor,
    ranks: int,
    length: Any,
    count: Any,
) -> list[Tensor]:
    results = []
    for tensor in tensors:
        shape = list(tensor.shape)
        if "tokens" in (source, target):
            shape[dims[0]] = count if target == "tokens" else length
        if "heads" in (source, target):
            shape[dims[1]] = (
                shape[dims[1]] // ranks if target == "heads" else shape[dims[1]] * ranks
            )
        results.append(tensor.new_empty(shape))
    return results


def _save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.placements = [_ADJOINT.get(placement, placement) for placement in inputs[2:0:-1]]
    ctx.dims, ctx.sizes = inputs[3], inputs[5:]
    ctx.save_for_backward(inputs[4])


def _adjoint(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    arguments = *ctx.placements, ctx.dims, *ctx.saved_tensors, *ctx.sizes
    return redistribute(list(gradients), *arguments), *[None] * 7


redistribute.register_fake(_allocate)
redistribute.register_autograd(_adjoint, setup_context=_save_arguments)

REDISTRIBUTE = torch.ops.zerograph_ops.redistribute.default


def is_exchange(node: fx.Node) -> bool:
    """Whether the node is a `redistribute` that communicates."""
    return node.target is REDISTRIBUTE and node.args[1] != "whole" and node.args[2] != "partial"


def _sent_bytes(node: fx.Node, shape_of: Callable[[Tensor], list[Any]]) -> Any:
    tensors, ranks = [each.meta["val"] for each in node.args[0]], node.args[5]  # type: ignore[union-attr]
    nbytes = sum(math.prod(shape_of(tensor)) * tensor.dtype.itemsize for tensor in tensors)
    shares = 1 if node.args[2] == "whole" else ranks
    return nbytes * (ranks - 1) // shares if is_exchange(node) else 0  # type: ignore[operator]


def _cost(node: fx.Node, shape_of: Callable[[Tensor], list[Any]]) -> tuple[Any, Any]:
    """Return no FLOPs, and the bytes that the flat messages take beyond the results."""
    arguments: Any = node.args
    tensors, source, target, _, _, ranks = arguments[:6]
    given = [each.meta["val"] for each in tensors]
    sent, received = (
        sum(math.prod(shape_of(tensor)) * tensor.dtype.itemsize for tensor in own)
        for own in (given, node.meta["val"])
    )
    # A gather sends as much as its result has, and the terms of a sum arrive from all ranks.
    sent = received if target == "whole" else sent
    arriving = received * ranks if source == "partial" else 0
    return 0, sent + arriving if is_exchange(node) else 0


OP_SENDS[REDISTRIBUTE], OP_COSTS[REDISTRIBUTE] = _sent_bytes, _cost
