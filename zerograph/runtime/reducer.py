"""Averages gradients over the ranks, now or later, and adds them to `p.grad`."""

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.kernels.accumulate import accumulate_mean
from zerograph.layout import Layout
from zerograph.runtime.communicator import Communicator, Transfer
from zerograph.runtime.pool import Pool
from zerograph.runtime.transports import Parcel
from zerograph.runtime.waiting import WaitingGradient
from zerograph.schedule.buckets import Buckets
from zerograph.schedule.plan import Plan
from zerograph.schedule.wire import wide


@dataclass
class _Reduction:
    unit: int
    transfer: Transfer | None  # none if it is postponed
    parts: dict[int, list[Tensor]]  # for each parameter, the terms of its sum
    settles: dict[int, WaitingGradient] = field(default_factory=dict)


class Reducer(Buckets[Tensor]):
    """Holds the gradients that are not yet in their shards."""

    def __init__(
        self,
        layout: Layout,
        plan: Plan,
        params: Sequence[Tensor],
        communicator: Communicator,
        settle: Callable[[], None],
    ) -> None:
        super().__init__(layout, plan, trainable=frozenset())
        self.pool = Pool(communicator.device)
        # Whether the running backward was told that more micro-steps follow.
        self.postponing = False
        # Parameters whose result autograd is to deliver, with what they have so far.
        self.diverted: dict[int, Tensor | None] = {}
        self._params = params
        self._communicator = communicator
        self._settle = weakref.WeakMethod(settle)
        self._running: list[_Reduction] = []
        self.adopt(plan)

    def adopt(self, plan: Plan) -> None:
        """Change to another plan, and reduce what it has no room for."""
        self.plan = plan
        self.settle(but=plan.postponed)
        self.pool.set_limit(None if plan.budget is None else plan.shares.transfers)

    def wait(self) -> None:
        while self._running:
            reduction = self._running.pop(0)
            if reduction.transfer is not None:
                self._communicator.wait(reduction.transfer)
            with torch.inference_mode(False), torch.no_grad():
                for param in list(reduction.parts):
                    if reduction.transfer is None:
                        self._postpone(param, *reduction.parts.pop(param))
                    else:
                        self._accumulate(param, reduction.parts.pop(param), reduction.settles)

    def settle(self, but: Collection[int] = ()) -> None:
        """Finish the postponed reductions, but those of these units."""
        self.wait()
        for unit, members in enumerate(self._layout.units):
            if unit not in but:
                self._reduce(unit, {}, self._waiting(members.params))
                self.wait()

    def abandon(self) -> None:
        """Forget the gradients of a backward that failed. The user may have cleared the rest."""
        self._buckets.clear()
        self.diverted.clear()
        while self._running:
            if transfer := self._running.pop(0).transfer:
                self._communicator.wait(transfer)

    def _add(self, param: int, earlier: Tensor, later: Tensor) -> Tensor:
        # A gradient may be another op's too.
        return earlier.add_(later) if _torch.is_sole_owner(earlier) else earlier + later

    def _send(self, unit: int, gradients: dict[int, Tensor]) -> None:
        if any(reduction.unit == unit for reduction in self._running):
            self.wait()
        # What goes to autograd cannot wait, and must not carry what waited.
        diverted = {p: gradients.pop(p) for p in list(gradients) if p in self.diverted}
        if earlier := self._waiting(diverted):
            self._reduce(unit, {}, earlier)
            self.wait()
        if self.postponing and unit in self.plan.postponed:
            # The sum is formed at the wait, when nothing else holds these tensors any more.
            self._running.append(_Reduction(unit, None, {p: [g] for p, g in gradients.items()}))
            self._reduce(unit, diverted, {})
        else:
            self._reduce(unit, gradients | diverted, self._waiting(self._layout.units[unit].params))

    def _waiting(self, params: Collection[int]) -> dict[int, WaitingGradient]:
        gradients = {param: self._params[param].grad for param in params}
        return {p: g for p, g in gradients.items() if _is_waiting(g)}  # type: ignore[misc]

    def _postpone(self, param: int, gradient: Tensor) -> None:
        master = self._params[param]
        earlier = master.grad
        if isinstance(earlier, WaitingGradient):
            if earlier.local is not None:
                earlier.local.add_(gradient)
                return
            earlier = earlier.reduced
        if earlier is not None and not isinstance(earlier, DTensor):
            # All ranks hold this whole, so it can go through the mean again.
            gradient, earlier = earlier.add_(gradient), None
        elif gradient.dtype != master.dtype or not _torch.is_sole_owner(gradient):
            gradient = gradient.to(master.dtype, copy=True, memory_format=torch.contiguous_format)
        master.grad = WaitingGradient.of(gradient, earlier, self._settle)

    def _reduce(
        self, unit: int, gradients: dict[int, Tensor], settles: dict[int, WaitingGradient]
    ) -> None:
        slots, members = self._layout.slots, self._layout.units[unit]
        for param, waiting in settles.items():
            assert waiting.local is not None
            if param in gradients:
                waiting.local.add_(gradients[param])
            gradients[param] = waiting.local
        if not gradients:
            return
        gradients = dict(sorted(gradients.items()))
        sharded = {p: g for p, g in gradients.items() if slots[p].travels}
        replicated = {p: g for p, g in gradients.items() if not slots[p].sharded and g.numel()}
        parts: dict[int, list[Tensor]] = {param: [] for param in gradients}

        flats = []
        for dtype in dict.fromkeys(wide(gradient.dtype) for gradient in replicated.values()):
            alike = {p: g for p, g in replicated.items() if wide(g.dtype) == dtype}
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
        self._running.append(_Reduction(unit, transfer, parts, settles))

    def _parcel(self, gradients: dict[int, Tensor]) -> Parcel:
        wire, size = self._communicator.transport.wire, self._communicator.size
        param, first = next(iter(gradients.items()))
        chunk = sum(self._layout.slots[p].chunk for p in gradients)
        # Small gradients that waited are wider than those that did not.
        common = functools.reduce(torch.promote_types, (g.dtype for g in gradients.values()))
        dtype = wire.dtype_sent(common)
        fits = not wire.padded or first.numel() == chunk * size
        if len(gradients) == 1 and fits and first.dtype == dtype:
            return Parcel(first.contiguous().view(-1), chunk, param)
        message = self.pool.empty((size, chunk), dtype)
        sources = [gradient.to(common).contiguous() for gradient in gradients.values()]
        _torch.chunk_cat(sources, 0, size, out=message)
        return Parcel(message.view(-1), chunk, param)

    def _accumulate(
        self, param: int, parts: list[Tensor], settles: dict[int, WaitingGradient]
    ) -> None:
        master, waiting = self._params[param], settles.get(param)
        gradient = self.diverted.get(param, master.grad) if waiting is None else waiting
        if isinstance(gradient, WaitingGradient):
            gradient = gradient.reduced
        overwrite = gradient is None
        if gradient is None:
            local = _torch.local_tensor(master)
            gradient = torch.empty(local.shape, dtype=local.dtype, device=local.device)
            if isinstance(master, DTensor):
                gradient = _torch.dtensor_like(master, gradient)
        shard = _torch.local_tensor(gradient)
        if shard.numel():
            terms = [part[: shard.numel()].view(shard.shape) for part in parts]
            accumulate_mean(shard, terms, self._communicator.size, overwrite=overwrite)
        if waiting is not None:
            waiting.local, waiting.reduced = None, gradient
        if waiting is None and param in self.diverted:
            self.diverted[param] = gradient
        else:
            master.grad = gradient


def _is_waiting(gradient: Tensor | None) -> bool:
    return isinstance(gradient, WaitingGradient) and gradient.local is not None
