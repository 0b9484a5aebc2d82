"""Puts together the legs that one unit's gradients take to their shards."""

import functools
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from zerograph import _torch
from zerograph.kernels.accumulate import accumulate
from zerograph.layout import Layout
from zerograph.runtime.communicator import Communicator
from zerograph.runtime.legs import AllReduce, Leg, QuantizedHop, Scatter
from zerograph.runtime.pool import Pool
from zerograph.runtime.transports import Parcel
from zerograph.schedule.wire import GRADIENT_CODE
from zerograph.topology import Span


class Way:
    """One reduction, ready to start.

    Attributes:
        legs: Those of the sharded gradients, in order.
        beside: Those of the gradients that are not sharded.
        terms: For each parameter, the tensors that will add up to its shard of the sum.
        scales: For each parameter, the factor that turns that sum into the mean.
    """

    def __init__(
        self,
        layout: Layout,
        unit: int,
        gradients: Mapping[int, Tensor],
        communicator: Communicator,
        pool: Pool,
    ) -> None:
        self.legs: list[Leg] = []
        self.terms: dict[int, list[Tensor]] = {param: [] for param in gradients}
        self.scales = dict.fromkeys(gradients, 1 / communicator.size)
        self._unscaled = set(gradients)
        self._slots, self._unit = layout.slots, layout.units[unit]
        self._communicator, self._pool = communicator, pool
        spread = self._unit.spread
        whole = {p: [g] for p, g in gradients.items() if not self._slots[p].sharded and g.numel()}
        self.beside = self._all_reduce(spread.holders, whole, gradients)
        for leg in self.beside:
            leg.fill()
        if sharded := {p: g for p, g in gradients.items() if self._slots[p].travels}:
            (self._quantized if spread.quantized_gradients else self._scatter)(sharded)
            if spread.copies.size > 1:
                sums = {param: self.terms[param] for param in sharded}
                self.legs += self._all_reduce(spread.copies, sums, gradients)

    def _prescale(self, params: Collection[int]) -> float:
        """The factor that the next leg of these gradients must apply, unless an earlier one has."""
        if self._unscaled.isdisjoint(params):
            return 1
        self._unscaled.difference_update(params)
        scale = self._communicator.wire.prescale(self._communicator.size)
        self.scales.update((param, self.scales[param] / scale) for param in params)
        return scale

    def _all_reduce(
        self, span: Span, terms: Mapping[int, list[Tensor]], gradients: Mapping[int, Tensor]
    ) -> list[AllReduce]:
        dtypes = {p: self._communicator.wire.dtype_summed(gradients[p].dtype) for p in terms}
        legs = []
        for dtype in dict.fromkeys(dtypes.values()):
            params = [param for param in terms if dtypes[param] == dtype]
            inputs = [terms[param] for param in params]
            transport = self._communicator.reducing_over(span)
            leg = AllReduce(transport, inputs, self._prescale(params), dtype, self._pool)
            self.terms.update(zip(params, leg.terms, strict=True))
            legs.append(leg)
        return legs

    def _scatter(self, gradients: Mapping[int, Tensor]) -> None:
        scale = self._prescale(gradients)
        if self._unit.packed and len(gradients) > 1:
            groups, parcels = [list(gradients)], [self._pack(gradients, scale)]
        else:
            groups, parcels = [[param] for param in gradients], self._stage(gradients, scale)
        transport = self._communicator.reducing_over(self._unit.spread.shards)
        leg = Scatter(transport, parcels, self._pool)
        for group, terms in zip(groups, leg.terms, strict=True):
            start = 0
            for param in group:
                end = start + self._slots[param].chunk
                self.terms[param], start = [term[start:end] for term in terms], end
        self.legs.append(leg)

    def _stage(self, gradients: Mapping[int, Tensor], scale: float) -> list[Parcel]:
        """Flatten each gradient into rank order. Those that need a copy go into one buffer."""
        wire, size = self._communicator.wire, self._unit.spread.shards.size
        staged = {
            param: (
                (self._slots[param].chunk * size,),
                wire.staged_dtype(self._slots[param], g.dtype),
            )
            for param, g in gradients.items()
            if wire.stages(self._slots[param], g.dtype)
        }
        messages = dict(zip(staged, self._pool.empty_many(list(staged.values())), strict=True))

        copies, paddings = [], []
        for param, message in messages.items():
            gradient = gradients[param]
            views = self._slots[param].matching_views(gradient, message)
            copies += [(destination, source) for source, destination in views]
            if gradient.numel() < len(message):
                paddings.append(message[gradient.numel() :])
        accumulate(copies, scale, overwrite=True)
        if paddings:
            _torch.foreach_zero_(paddings)
        return [
            Parcel(
                messages.get(param, gradient).contiguous().view(-1), self._slots[param].chunk, param
            )
            for param, gradient in gradients.items()
        ]

    def _pack(self, gradients: Mapping[int, Tensor], scale: float) -> Parcel:
        """Interleave small gradients in one message, so that each rank's rows are together."""
        wire, size = self._communicator.wire, self._unit.spread.shards.size
        chunk = sum(self._slots[param].chunk for param in gradients)
        # Small gradients that waited are wider than those that did not.
        common = functools.reduce(torch.promote_types, (g.dtype for g in gradients.values()))
        sources: Sequence[Tensor] = [g.to(common).contiguous() for g in gradients.values()]
        if scale != 1:
            sources = _torch.foreach_mul(list(sources), scale)
        message = self._pool.empty((size, chunk), wire.dtype_sent(common))
        _torch.chunk_cat(list(sources), 0, size, out=message)
        return Parcel(message.view(-1), chunk, next(iter(gradients)))

    def _quantized(self, gradients: Mapping[int, Tensor]) -> None:
        parcels = self._stage(gradients, scale=1)
        rows = self._unit.spread.shards.size
        for span in self._unit.spread.hops:
            hop = QuantizedHop(self._communicator.reducing_over(span), parcels, rows, self._pool)
            parcels, rows = [hop.sums], rows // span.size
            self.legs.append(hop)
        start = 0
        for param in gradients:
            chunk = self._slots[param].chunk
            self.terms[param] = [hop.sums.data[start : start + chunk]]
            start += GRADIENT_CODE.block * GRADIENT_CODE.blocks(chunk)
