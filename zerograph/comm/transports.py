"""How each backend best does an all-gather and a reduce-scatter."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from zerograph import _torch
from zerograph.buffer_pool import Pool
from zerograph.kernels.quantize import Packets
from zerograph.process_groups import backend_of
from zerograph.sharding.backend_traits import ALL_TO_ALL, NCCL, PAIRWISE, Code, choose_wire

# Keeps our messages apart from those that the user's script sends in the same group.
_FIRST_TAG = 0x5A << 20


class Parcel(NamedTuple):
    """A flat tensor of which each rank owns `chunk` elements, in rank order."""

    data: Tensor
    chunk: int
    tag: int

    def piece(self, rank: int) -> Tensor:
        return self.data[rank * self.chunk : (rank + 1) * self.chunk]


class Transport:
    """One all-gather or all-to-all for each parcel, which any backend has.

    gloo's own reduce-scatter is an all-reduce inside, and sends twice the bytes needed.
    """

    wire = ALL_TO_ALL

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank = group.rank()
        self.size = group.size()

    def all_gather(self, parcels: Sequence[Parcel]) -> list[Any]:
        """Fill in the other ranks' pieces, and return the works to wait for."""
        return [
            _torch.all_gather_single(
                parcel.data.view(torch.uint8),
                parcel.piece(self.rank).view(torch.uint8),
                self.group,
                async_op=True,
            )
            for parcel in parcels
        ]

    def inboxes(self, parcels: Sequence[Parcel], pool: Pool) -> list[Tensor]:
        """For each parcel, the rows that its reduction receives."""
        rows = self.wire.inbox_rows(self.size)
        return pool.empty_many([((rows, parcel.chunk), parcel.data.dtype) for parcel in parcels])

    def reduce_scatter(self, parcels: Sequence[Parcel], inboxes: Sequence[Tensor]) -> list[Any]:
        """Fill the inboxes, and return the works to wait for."""
        return [
            dist.all_to_all_single(inbox.view(-1), parcel.data, group=self.group, async_op=True)
            for parcel, inbox in zip(parcels, inboxes, strict=True)
        ]

    def terms(self, parcel: Parcel, inbox: Tensor) -> list[Tensor]:
        """The tensors that then add up to this rank's piece."""
        return list(inbox)

    def all_to_all(self, out: Tensor, into: Tensor, tag: int) -> list[Any]:
        """Send each rank its row."""
        return [dist.all_to_all_single(into, out, group=self.group, async_op=True)]


class Pairwise(Transport):
    """Point-to-point messages, straight between the tensors: gloo's collectives copy twice."""

    wire = PAIRWISE

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        # Each rank starts with its neighbour, so that no one rank is everybody's first.
        self.peers = [(self.rank + step) % self.size for step in range(1, self.size)]

    def all_gather(self, parcels: Sequence[Parcel]) -> list[Any]:
        works: list[Any] = []
        for parcel in parcels:
            own = parcel.piece(self.rank)
            for peer in self.peers:
                self._exchange(works, own, parcel.piece(peer), peer, 2 * parcel.tag)
        return works

    def reduce_scatter(self, parcels: Sequence[Parcel], inboxes: Sequence[Tensor]) -> list[Any]:
        works: list[Any] = []
        for parcel, inbox in zip(parcels, inboxes, strict=True):
            for peer, row in zip(self.peers, self.terms(parcel, inbox)[1:], strict=True):
                self._exchange(works, parcel.piece(peer), row, peer, 2 * parcel.tag + 1)
        return works

    def terms(self, parcel: Parcel, inbox: Tensor) -> list[Tensor]:
        own = parcel.piece(self.rank)
        return [own, *inbox[:, : own.numel()]]

    def all_to_all(self, out: Tensor, into: Tensor, tag: int) -> list[Any]:
        works: list[Any] = []
        for peer in self.peers:
            self._exchange(works, out[peer], into[peer], peer, 2 * tag + 1)
        into[self.rank].copy_(out[self.rank])
        return works

    def _exchange(self, works: list[Any], out: Tensor, into: Tensor, peer: int, tag: int) -> None:
        # A tag names the parameter, so ranks that disagree time out rather than mix weights.
        if into.numel():
            works.append(self.group.recv([into], peer, _FIRST_TAG + tag))
        if out.numel():
            works.append(self.group.send([out], peer, _FIRST_TAG + tag))


class Coalesced(Transport):
    """NCCL's own collectives, as one call a unit."""

    wire = NCCL

    def all_gather(self, parcels: Sequence[Parcel]) -> list[Any]:
        wholes = [parcel.data.view(torch.uint8) for parcel in parcels]
        pieces = [parcel.piece(self.rank).view(torch.uint8) for parcel in parcels]
        return [_torch.all_gather_coalesced(self.group, wholes, pieces)]

    def reduce_scatter(self, parcels: Sequence[Parcel], inboxes: Sequence[Tensor]) -> list[Any]:
        works = []
        for dtype in dict.fromkeys(parcel.data.dtype for parcel in parcels):
            pieces = [inbox[0].view(dtype.to_real()) for inbox in inboxes if inbox.dtype == dtype]
            wholes = [p.data.view(dtype.to_real()) for p in parcels if p.data.dtype == dtype]
            works.append(_torch.reduce_scatter_coalesced(self.group, pieces, wholes))
        return works


def choose_transport(group: dist.ProcessGroup, device: torch.device) -> Transport:
    """The fastest transport that the group's backend has for the device."""
    wire = choose_wire(backend_of(group, device.type), device.type, group.size())
    return next(kind for kind in (Transport, Pairwise, Coalesced) if kind.wire == wire)(group)


def packets_in(message: Tensor, code: Code) -> Packets:
    """Views of a byte tensor whose last dimension is one row."""
    width = code.block * code.bits // 8
    blocks = message.shape[-1] // (width + 4)
    codes, scales = message.split([blocks * width, blocks * 4], dim=-1)
    return Packets(codes.unflatten(-1, (blocks, width)), scales.view(torch.float32), code.bits)


def packets_by_parameter(message: Tensor, code: Code, chunks: Sequence[int]) -> list[Packets]:
    """The same, cut up for shards of these sizes."""
    codes, scales, bits = packets_in(message, code)
    counts = [code.blocks(chunk) for chunk in chunks]
    pairs = zip(codes.split(counts, dim=-2), scales.split(counts, dim=-1), strict=True)
    return [Packets(*pair, bits) for pair in pairs]
