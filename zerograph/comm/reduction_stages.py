"""The collectives that make up a reduction.

A stage allocates its buffers as it is built, on the compute stream. It starts on the reduction
stream.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zerograph.buffer_pool import BufferPool
from zerograph.comm.transports import FlatBuffer, Transport, packets_by_parameter, packets_in
from zerograph.kernels.accumulate import accumulate_sums
from zerograph.kernels.quantize import dequantize, quantize
from zerograph.sharding.backend_traits import GRADIENT_FORMAT


class ReductionStage(ABC):
    """One collective of a reduction."""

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
        self._inboxes = transport.inboxes(flats, pool)
        self.terms = list(map(transport.terms, flats, self._inboxes))
        self.sent_bytes = sum(
            p.data.nbytes - p.length(transport.rank) * p.data.itemsize for p in flats
        )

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
    numbers are this rank's place in the hop, modulo the hop's size.

    Attributes:
        sums: Those rows, as the input of a next hop.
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
