"""Buckets gradients by unit, averages them over the ranks, and adds them to `p.grad`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.kernels.accumulate import accumulate_mean
from zerograph.layout import Layout
from zerograph.runtime.communicator import Communicator, Transfer
from zerograph.runtime.pool import Pool
from zerograph.runtime.transports import Parcel


@dataclass
class _Reduction:
    transfer: Transfer
    parts: dict[int, list[Tensor]]  # for each parameter, the terms of its shard's sum


class Reducer:
    """Holds the gradients that are not yet in their shards."""

    def __init__(self, layout: Layout, params: Sequence[Tensor], communicator: Communicator):
        self.pool = Pool(communicator.device)
        # Parameters whose result autograd is to deliver, with what they have so far.
        self.diverted: dict[int, Tensor | None] = {}
        self._layout = layout
        self._params = params
        self._communicator = communicator
        self._buckets: dict[int, dict[int, Tensor]] = {}
        self._running: list[_Reduction] = []

    def start(self, unit: int, gradients: Mapping[int, Tensor]) -> None:
        """Start reducing these gradients, with any of the unit's that came before."""
        self._fill(unit, gradients)
        self._launch(unit)

    def offer(self, unit: int, gradients: Mapping[int, Tensor]) -> None:
        """Take some of a unit's gradients. They leave once all are there, or backward moves on."""
        self._fill(unit, gradients)
        members, bucket = self._layout.units[unit], self._buckets[unit]
        if not (members.tied or members.packed) and all(
            param in bucket or not self._params[param].requires_grad for param in members.params
        ):
            self.wait()
            self._launch(unit)

    def wait(self) -> None:
        """Wait for the running reductions, and accumulate their results."""
        while self._running:
            reduction = self._running.pop(0)
            self._communicator.wait(reduction.transfer)
            with torch.no_grad():
                for param, parts in reduction.parts.items():
                    self._accumulate(param, parts)

    def finish(self) -> None:
        """Reduce all that is left."""
        for unit in sorted(self._buckets):
            self.wait()
            self._launch(unit)
        self.wait()

    def abandon(self) -> None:
        """Forget the gradients of a backward that failed. The user may have cleared the rest."""
        self._buckets.clear()
        self.diverted.clear()
        while self._running:
            self._communicator.wait(self._running.pop(0).transfer)

    def _fill(self, unit: int, gradients: Mapping[int, Tensor]) -> None:
        units = self._layout.units
        if not (units[unit].tied or units[unit].packed):
            # Tied and small parameters get gradients from anywhere until the very end.
            for other in [u for u in self._buckets if not (units[u].tied or units[u].packed)]:
                if other != unit:
                    self.wait()
                    self._launch(other)
        bucket = self._buckets.setdefault(unit, {})
        for param, gradient in gradients.items():
            gradient = gradient.detach().to_dense()
            # Never in place: a gradient may be another op's too.
            bucket[param] = bucket[param] + gradient if param in bucket else gradient

    def _launch(self, unit: int) -> None:
        slots, members = self._layout.slots, self._layout.units[unit]
        gradients = dict(sorted(self._buckets.pop(unit).items()))
        if not gradients:
            return
        sharded = {p: g for p, g in gradients.items() if slots[p].travels}
        replicated = {p: g for p, g in gradients.items() if not slots[p].sharded and g.numel()}
        parts: dict[int, list[Tensor]] = {param: [] for param in gradients}

        flats = []
        for dtype in dict.fromkeys(_wide(gradient.dtype) for gradient in replicated.values()):
            alike = {p: g for p, g in replicated.items() if _wide(g.dtype) == dtype}
            sizes = [gradient.numel() for gradient in alike.values()]
            flats.append(self.pool.empty((sum(sizes),), dtype))
            for (param, gradient), piece in zip(alike.items(), flats[-1].split(sizes), strict=True):
                piece.view(gradient.shape).copy_(gradient)
                parts[param] = [piece]

        groups = [list(sharded)] if members.packed and sharded else [[p] for p in sharded]
        parcels = [self._parcel({param: sharded[param] for param in group}) for group in groups]
        transfer, terms = self._communicator.reduce(f"'{members.name}'", parcels, flats, self.pool)
        for group, own_terms in zip(groups, terms, strict=True):
            start = 0
            for param in group:
                parts[param] = [term[start : start + slots[param].chunk] for term in own_terms]
                start += slots[param].chunk
        self._running.append(_Reduction(transfer, parts))

    def _parcel(self, gradients: dict[int, Tensor]) -> Parcel:
        transport = self._communicator.transport
        param, first = next(iter(gradients.items()))
        chunk = sum(self._layout.slots[p].chunk for p in gradients)
        # Where each rank adds up the terms itself, sending 16 bits loses nothing.
        dtype = _wide(first.dtype) if transport.sums else first.dtype
        fits = not transport.padded or first.numel() == chunk * transport.size
        if len(gradients) == 1 and fits and first.dtype == dtype:
            return Parcel(first.contiguous().view(-1), chunk, param)
        message = self.pool.empty((transport.size, chunk), dtype)
        sources = [gradient.contiguous() for gradient in gradients.values()]
        _torch.chunk_cat(sources, 0, transport.size, out=message)
        return Parcel(message.view(-1), chunk, param)

    def _accumulate(self, param: int, parts: list[Tensor]) -> None:
        master = self._params[param]
        gradient = self.diverted.get(param, master.grad)
        overwrite = gradient is None
        if gradient is None:
            local = _torch.local_tensor(master)
            gradient = torch.empty(local.shape, dtype=local.dtype, device=local.device)
            if isinstance(master, DTensor):
                gradient = _torch.dtensor_like(master, gradient)
            if param in self.diverted:
                self.diverted[param] = gradient
            else:
                master.grad = gradient
        shard = _torch.local_tensor(gradient)
        if shard.numel():
            terms = [part[: shard.numel()].view(shard.shape) for part in parts]
            accumulate_mean(shard, terms, self._communicator.size, overwrite=overwrite)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
