"""The collectives that make up a reduction, and the `ReductionPlan` that chooses them.

A stage allocates its buffers as it is built, on the compute stream. It starts on the reduction
stream.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from zerograph import _torch
from zerograph.buffer_pool import BufferPool
from zerograph.comm.transports import FlatBuffer, Transport, packets_by_parameter, packets_in
from zerograph.coordination.requests import CollectiveRequest
from zerograph.kernels.accumulate import accumulate, accumulate_sums
from zerograph.kernels.quantize import dequantize, quantize
from zerograph.sharding.backend_traits import GRADIENT_FORMAT, BackendTraits
from zerograph.sharding.layout import Layout, ParamSpec
from zerograph.sharding.mesh import MeshDim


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


class Transports(Protocol):
    """What a reduction needs of the `Communicator`."""

    size: int
    traits: BackendTraits

    def reducing_over(self, mesh_dim: MeshDim) -> Transport: ...


class ReductionPlan:
    """Builds the collectives that reduce one unit.

    They are a reduce-scatter or int4 all-to-alls, and then an all-reduce across replicas.

    Attributes:
        stages: The collectives of the sharded gradients, in order.
        beside: The all-reduces of the gradients that are not sharded.
        terms: For each parameter, the tensors that will add up to its shard of the sum.
        scales: For each parameter, the factor that turns that sum into the mean.
    """

    def __init__(
        self,
        layout: Layout,
        request: CollectiveRequest,
        gradients: Mapping[int, Tensor],
        communicator: Transports,
        pool: BufferPool,
    ) -> None:
        self.stages: list[ReductionStage] = []
        self.terms: dict[int, list[Tensor]] = {param: [] for param in gradients}
        self.scales = dict.fromkeys(gradients, 1 / communicator.size)
        self._unscaled = set(gradients)
        self._specs, self._unit = layout.specs, layout.units[request.unit]
        self._communicator, self._pool = communicator, pool
        sharding = self._unit.sharding
        whole = {p: [g] for p, g in gradients.items() if not self._specs[p].sharded and g.numel()}
        self.beside = self._all_reduce(sharding.data_parallel_group, whole, gradients)
        for stage in self.beside:
            stage.fill()
        if sharded := {p: g for p, g in gradients.items() if self._specs[p].travels}:
            (self._quantized if request.algorithm == "int4" else self._scatter)(sharded)
            if sharding.replicate_group.size > 1:
                sums = {param: self.terms[param] for param in sharded}
                self.stages += self._all_reduce(sharding.replicate_group, sums, gradients)

    def _prescale(self, params: Collection[int]) -> float:
        """Return the factor that the next stage must apply, or 1 if an earlier one has."""
        if self._unscaled.isdisjoint(params):
            return 1
        self._unscaled.difference_update(params)
        scale = self._communicator.traits.prescale(self._communicator.size)
        self.scales.update((param, self.scales[param] / scale) for param in params)
        return scale

    def _all_reduce(
        self, mesh_dim: MeshDim, terms: Mapping[int, list[Tensor]], gradients: Mapping[int, Tensor]
    ) -> list[AllReduce]:
        dtypes = {p: self._communicator.traits.dtype_summed(gradients[p].dtype) for p in terms}
        stages = []
        for dtype in dict.fromkeys(dtypes.values()):
            params = [param for param in terms if dtypes[param] == dtype]
            inputs = [terms[param] for param in params]
            transport = self._communicator.reducing_over(mesh_dim)
            stage = AllReduce(transport, inputs, self._prescale(params), dtype, self._pool)
            self.terms.update(zip(params, stage.terms, strict=True))
            stages.append(stage)
        return stages

    def _scatter(self, gradients: Mapping[int, Tensor]) -> None:
        scale = self._prescale(gradients)
        if self._unit.single_message and len(gradients) > 1:
            groups, flats = [list(gradients)], [self._pack(gradients, scale)]
        else:
            groups, flats = [[param] for param in gradients], self._flatten(gradients, scale)
        transport = self._communicator.reducing_over(self._unit.sharding.shard_group)
        stage = Scatter(transport, flats, self._pool)
        for group, terms in zip(groups, stage.terms, strict=True):
            if len(group) == 1:
                self.terms[group[0]] = terms
                continue
            chunks = [self._specs[param].chunk for param in group]
            by_param = zip(*(term.split_with_sizes(chunks) for term in terms), strict=True)
            self.terms.update(zip(group, map(list, by_param), strict=True))
        self.stages.append(stage)

    def _flatten(self, gradients: Mapping[int, Tensor], scale: float) -> list[FlatBuffer]:
        """Flatten each gradient into rank order. Those that need a copy go into one buffer."""
        traits, size = self._communicator.traits, self._unit.sharding.shard_group.size
        staged = {
            param: (
                (self._specs[param].chunk * size,),
                traits.staged_dtype(self._specs[param], g.dtype),
            )
            for param, g in gradients.items()
            if traits.needs_staging(self._specs[param], g.dtype)
        }
        messages = dict(zip(staged, self._pool.empty_many(list(staged.values())), strict=True))

        copies, paddings = [], []
        for param, message in messages.items():
            gradient = gradients[param]
            views = self._specs[param].matching_views(gradient, message)
            copies += [(destination, source) for source, destination in views]
            if gradient.numel() < len(message):
                paddings.append(message[gradient.numel() :])
        accumulate(copies, scale, overwrite=True)
        if paddings:
            _torch.foreach_zero_(paddings)
        return [
            FlatBuffer(
                messages.get(param, gradient).contiguous().view(-1), self._specs[param].chunk, param
            )
            for param, gradient in gradients.items()
        ]

    def _pack(self, gradients: Mapping[int, Tensor], scale: float) -> FlatBuffer:
        """Interleave small gradients in one message, so that each rank's rows are together."""
        traits, size = self._communicator.traits, self._unit.sharding.shard_group.size
        chunk = sum(self._specs[param].chunk for param in gradients)
        # Small gradients that waited are wider than those that did not.
        common = functools.reduce(torch.promote_types, {g.dtype for g in gradients.values()})
        sources: Sequence[Tensor] = [
            _in_rank_order(self._specs[param], g if g.dtype == common else g.to(common))
            for param, g in gradients.items()
        ]
        if scale != 1:
            sources = _torch.foreach_mul(list(sources), scale)
        message = self._pool.empty((size, chunk), traits.dtype_sent(common))
        _torch.chunk_cat(list(sources), 0, size, out=message)
        return FlatBuffer(message.view(-1), chunk, next(iter(gradients)))

    def _quantized(self, gradients: Mapping[int, Tensor]) -> None:
        flats = self._flatten(gradients, scale=1)
        rows = self._unit.sharding.shard_group.size
        for mesh_dim in self._unit.sharding.hops:
            hop = QuantizedHop(self._communicator.reducing_over(mesh_dim), flats, rows, self._pool)
            flats, rows = [hop.sums], rows // mesh_dim.size
            self.stages.append(hop)
        start = 0
        for param in gradients:
            chunk = self._specs[param].chunk
            self.terms[param] = [hop.sums.data[start : start + chunk]]
            start += GRADIENT_FORMAT.block * GRADIENT_FORMAT.blocks(chunk)


def _in_rank_order(spec: ParamSpec, gradient: Tensor) -> Tensor:
    """Return the gradient as a tensor whose chunks along dimension 0 are the ranks' shards."""
    if spec.dim == 0:
        return gradient.contiguous()
    flat = gradient.new_zeros(spec.chunk * spec.sharding.shard_group.size)
    for source, destination in spec.matching_views(gradient, flat):
        destination.copy_(source)
    return flat
