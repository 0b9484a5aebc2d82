"""How each backend best does an all-gather and a reduce-scatter, and the stages of a reduction."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from zerograph import _torch
from zerograph.comm.buffer_pool import BufferPool
from zerograph.coordination.process_groups import backend_of
from zerograph.kernels.accumulate import accumulate_sums
from zerograph.kernels.quantize import Packets, dequantize, quantize
from zerograph.sharding.backend_traits import (
    ALL_TO_ALL,
    GRADIENT_FORMAT,
    NCCL,
    PAIRWISE,
    QuantizationFormat,
    choose_traits,
)

# Keeps our messages apart from those that the user's script sends in the same group.
_FIRST_TAG = 0x5A << 20


class FlatBuffer(NamedTuple):
    """A flat tensor of which each rank owns `chunk` elements, in rank order."""

    data: Tensor
    chunk: int
    tag: int

    def piece(self, rank: int) -> Tensor:
        return self.data[rank * self.chunk : (rank + 1) * self.chunk]

    def length(self, rank: int) -> int:
        """The elements in a rank's piece. Without padding, the last ones are short or empty."""
        return max(0, min(self.chunk, self.data.numel() - rank * self.chunk))


class Transport:
    """Runs one all-gather or all-to-all for each buffer, which any backend can do.

    gloo's own reduce-scatter is an all-reduce inside, and sends twice the bytes needed.
    """

    traits = ALL_TO_ALL

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank = group.rank()
        self.size = group.size()

    def all_gather(self, flats: Sequence[FlatBuffer]) -> list[Any]:
        """Fill in the other ranks' pieces, and return the works to wait for."""
        pairs = zip(*self._as_bytes(flats), strict=True)
        return [_torch.all_gather_single(*pair, self.group, async_op=True) for pair in pairs]

    def reduce_scatter(self, flats: Sequence[FlatBuffer], inboxes: Sequence[Tensor]) -> list[Any]:
        """Fill each buffer's inbox with the rows that it receives, and return the works."""
        return [
            dist.all_to_all_single(inbox.view(-1), flat.data, group=self.group, async_op=True)
            for flat, inbox in zip(flats, inboxes, strict=True)
        ]

    def terms(self, flat: FlatBuffer, inbox: Tensor) -> list[Tensor]:
        """Return the tensors that add up to this rank's piece once the reduction has ended."""
        return list(inbox)

    def all_to_all(self, out: Tensor, into: Tensor, tag: int) -> list[Any]:
        """Send each rank its row."""
        return [dist.all_to_all_single(into, out, group=self.group, async_op=True)]

    def _as_bytes(self, flats: Sequence[FlatBuffer]) -> tuple[list[Tensor], list[Tensor]]:
        """View the buffers, and this rank's pieces of them, in a dtype that any backend takes."""
        wholes = [flat.data.view(torch.uint8) for flat in flats]
        return wholes, [flat.piece(self.rank).view(torch.uint8) for flat in flats]


class Pairwise(Transport):
    """Sends point to point, straight between the tensors, where gloo's collectives copy twice."""

    traits = PAIRWISE

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        # Each rank starts with its neighbour, so that no one rank is everybody's first.
        self.peers = [(self.rank + step) % self.size for step in range(1, self.size)]

    def all_gather(self, flats: Sequence[FlatBuffer]) -> list[Any]:
        works: list[Any] = []
        for flat in flats:
            own = flat.piece(self.rank)
            for peer in self.peers:
                self._exchange(works, own, flat.piece(peer), peer, 2 * flat.tag)
        return works

    def reduce_scatter(self, flats: Sequence[FlatBuffer], inboxes: Sequence[Tensor]) -> list[Any]:
        works: list[Any] = []
        for flat, inbox in zip(flats, inboxes, strict=True):
            rows = _rows(inbox, flat.length(self.rank))
            for peer, row in zip(self.peers, rows, strict=True):
                self._exchange(works, flat.piece(peer), row, peer, 2 * flat.tag + 1)
        return works

    def terms(self, flat: FlatBuffer, inbox: Tensor) -> list[Tensor]:
        own = flat.piece(self.rank)
        return [own, *_rows(inbox, own.numel())]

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


def _rows(inbox: Tensor, length: int) -> Sequence[Tensor]:
    return (inbox if inbox.shape[1] == length else inbox[:, :length]).unbind()


class Coalesced(Transport):
    """Uses NCCL's own collectives, coalesced into one call a unit."""

    traits = NCCL

    def all_gather(self, flats: Sequence[FlatBuffer]) -> list[Any]:
        return [_torch.all_gather_coalesced(self.group, *self._as_bytes(flats))]

    def reduce_scatter(self, flats: Sequence[FlatBuffer], inboxes: Sequence[Tensor]) -> list[Any]:
        works = []
        for dtype in dict.fromkeys(flat.data.dtype for flat in flats):
            pieces = [inbox[0].view(dtype.to_real()) for inbox in inboxes if inbox.dtype == dtype]
            wholes = [p.data.view(dtype.to_real()) for p in flats if p.data.dtype == dtype]
            works.append(_torch.reduce_scatter_coalesced(self.group, pieces, wholes))
        return works


def choose_transport(group: dist.ProcessGroup, device: torch.device) -> Transport:
    """The fastest transport that the group's backend has for the device."""
    traits = choose_traits(backend_of(group, device.type), device.type, group.size())
    return next(kind for kind in (Transport, Pairwise, Coalesced) if kind.traits == traits)(group)


def packets_in(message: Tensor, quantization: QuantizationFormat) -> Packets:
    """View a quantized message. Each row has the codes of all its blocks, and then their scales."""
    bits, width = quantization.bits, quantization.block * quantization.bits // 8
    blocks = message.shape[-1] // (width + 4)
    codes, scales = message.split([blocks * width, blocks * 4], dim=-1)
    return Packets(codes.unflatten(-1, (blocks, width)), scales.view(torch.float32), bits)


def packets_by_parameter(
    message: Tensor, quantization: QuantizationFormat, chunks: Sequence[int]
) -> list[Packets]:
    """View a quantized message as one packet for each shard of these sizes."""
    codes, scales, bits = packets_in(message, quantization)
    counts = [quantization.blocks(chunk) for chunk in chunks]
    pairs = zip(codes.split(counts, dim=-2), scales.split(counts, dim=-1), strict=True)
    return [Packets(*pair, bits) for pair in pairs]


class ReductionStage(ABC):
    """One collective of a reduction.

    It allocates as it is built, on the compute stream, and starts on the reduction stream.
    """

    sent_bytes: int

    @abstractmethod
    def start(self) -> list[Any]:
        """Launch the collective, and return the works to wait for."""

    def finish(self) -> None:  # noqa: B027
        """Do the work that follows the wait."""


class Scatter(ReductionStage):
    """A reduce-scatter, in whichever way the transport does that best."""

    def __init__(self, transport: Transport, flats: Sequence[FlatBuffer], pool: BufferPool) -> None:
        self._transport, self._flats = transport, flats
        rows = transport.traits.inbox_rows(transport.size)
        self._inboxes = pool.empty_many([((rows, flat.chunk), flat.data.dtype) for flat in flats])
        self.terms = list(map(transport.terms, flats, self._inboxes))
        kept = sum(flat.length(transport.rank) * flat.data.itemsize for flat in flats)
        self.sent_bytes = sum(flat.data.nbytes for flat in flats) - kept

    def start(self) -> list[Any]:
        return self._transport.reduce_scatter(self._flats, self._inboxes)


class AllReduce(ReductionStage):
    """Adds up each input's terms times `scale`, and then the ranks' sums, as one message."""

    def __init__(
        self,
        transport: Transport,
        inputs: Sequence[Sequence[Tensor]],
        scale: float,
        dtype: torch.dtype,
        pool: BufferPool,
    ) -> None:
        self._transport, self._inputs, self._scale = transport, inputs, scale
        sizes = [terms[0].numel() for terms in inputs]
        self._flat = pool.empty((sum(sizes),), dtype)
        self.terms = [[piece] for piece in self._flat.split(sizes)]
        self.sent_bytes = 2 * self._flat.nbytes * (transport.size - 1) // transport.size

    def fill(self) -> None:
        """Form this rank's sums. Inputs that are there already can be let go of early this way."""
        pairs = zip(self.terms, self._inputs, strict=False)
        sums = [(piece.view(terms[0].shape), terms) for (piece,), terms in pairs]
        accumulate_sums(sums, self._scale, overwrite=True)
        self._inputs = ()

    def start(self) -> list[Any]:
        self.fill()
        if not self._flat.numel():
            return []
        return [dist.all_reduce(self._flat, group=self._transport.group, async_op=True)]


class QuantizedHop(ReductionStage):
    """An all-to-all of int4 blocks, which the receiver adds up in fp32.

    It starts with a row for each of `rows` ranks, and ends with the sums of those rows whose
    numbers are this rank's place in the hop, modulo the hop's size. A next hop starts from `sums`.
    """

    def __init__(
        self, transport: Transport, flats: Sequence[FlatBuffer], rows: int, pool: BufferPool
    ) -> None:
        self._transport, self._flats = transport, flats
        self._chunks = chunks = [flat.chunk for flat in flats]
        shape = transport.size, rows // transport.size, GRADIENT_FORMAT.nbytes(chunks)
        self._message, self._inbox = (pool.empty(shape, torch.uint8) for _ in range(2))
        lengths = [GRADIENT_FORMAT.block * GRADIENT_FORMAT.blocks(chunk) for chunk in chunks]
        sums = pool.empty((shape[1] * sum(lengths),), torch.float32)
        self.sums = FlatBuffer(sums, sum(lengths), flats[0].tag)
        self.sent_bytes = self._message[1:].nbytes

    def start(self) -> list[Any]:
        peers, each, nbytes = self._message.shape
        # The inbox is free until the exchange, and holds the rows in their order meanwhile.
        ordered = (self._inbox if each > 1 else self._message).view(-1, nbytes)
        by_parameter = packets_by_parameter(ordered, GRADIENT_FORMAT, self._chunks)
        for flat, packets in zip(self._flats, by_parameter, strict=True):
            quantize(flat.data, flat.chunk, packets)
        if each > 1:
            self._message.copy_(ordered.view(each, peers, nbytes).transpose(0, 1))
        return self._transport.all_to_all(self._message, self._inbox, self.sums.tag)

    def finish(self) -> None:
        dequantize(self.sums.data, self.sums.chunk, packets_in(self._inbox, GRADIENT_FORMAT))
