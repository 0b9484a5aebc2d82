"""Averages gradients over the ranks, now or later, and adds them to `p.grad`."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.buffer_pool import Pool, view
from zerograph.comm.communicator import Communicator, Transfer
from zerograph.comm.reduction_stages import AllReduce, Leg, QuantizedHop, Scatter
from zerograph.comm.transports import Parcel
from zerograph.coordination.requests import Errand, Kind
from zerograph.kernels.accumulate import accumulate, accumulate_sums
from zerograph.mm_accumulate import can_add_to
from zerograph.offload.copy_engine import Consignment, Link, Outbox
from zerograph.runtime.buckets import Buckets
from zerograph.runtime.grad_accumulation import Backlog, WaitingGradient
from zerograph.schedule.plan import Plan
from zerograph.sharding.backend_traits import GRADIENT_CODE
from zerograph.sharding.layout import Layout
from zerograph.sharding.mesh import Span


@dataclass
class _Reduction:
    unit: int
    transfer: Transfer | None  # none if it is postponed
    parts: dict[int, list[Tensor]]  # for each parameter, the terms of its sum
    scales: dict[int, float] = field(default_factory=dict)  # from each sum to its mean
    settles: dict[int, WaitingGradient] = field(default_factory=dict)


class Reducer(Buckets[Tensor]):
    """Holds the gradients that are not yet in their shards."""

    def __init__(
        self,
        layout: Layout,
        plan: Plan,
        params: Sequence[Tensor],
        communicator: Communicator,
        link: Link,
        settle: Callable[[], None],
    ) -> None:
        super().__init__(layout, plan, trainable=frozenset())
        self.pool = Pool(communicator.device)
        # Whether the running backward was told that more micro-steps follow.
        self.postponing = False
        # Parameters whose result autograd is to deliver, with what they have so far.
        self.diverted: dict[int, Tensor | None] = {}
        # Those of them that `autograd.grad` asks for, on any rank.
        self.answers: set[int] = set()
        # Whether the running backward is such a call.
        self.answering = False
        self._params = params
        self._communicator = communicator
        self._roll = communicator.roll
        self.backlog = Backlog(layout, params, settle)
        # The parameters whose gradients hold nothing but zeros from this rank.
        self._hollow: set[int] = set()
        self._running: list[_Reduction] = []
        self._link, self._outbox = link, Outbox(link)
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
                if reduction.transfer is None:
                    self.backlog.add({p: reduction.parts.pop(p)[0] for p in list(reduction.parts)})
                    continue
                leaving = self._accumulate(reduction)
            if leaving:
                self._outbox.send(leaving)
                self._outbox.wait(but=1)

    def finish(self) -> None:
        super().finish()
        self._outbox.wait()

    def new_gradient(self, param: int) -> Tensor:
        """An uninitialised one, where the parameter's gradient lives."""
        master, slot = self._params[param], self._layout.slots[param]
        device = self._communicator.device if slot.home.gradient == "device" else "cpu"
        local = torch.empty(_torch.local_tensor(master).shape, dtype=slot.grad_dtype, device=device)
        return _torch.dtensor_like(master, local) if isinstance(master, DTensor) else local

    def settle(self, but: Collection[int] = ()) -> None:
        """Finish the postponed reductions, but those of these units."""
        self.wait()
        self.backlog.unannounced.clear()
        units = (unit for unit in range(len(self._layout.units)) if unit not in but)
        errands = [e for unit in units if (e := self._errand(unit, (), self.waiting_in(unit)))]
        if errands:
            self._roll.announce(errands)
        for errand in errands:
            self._reduce(self._roll.take(errand), {})
            self.wait()
        self._outbox.wait()

    def announce_waiting(self) -> None:
        """Make the gradients that wait here wait on all ranks, so that all see the same `None`s."""
        if params := tuple(sorted(self.backlog.unannounced)):
            self.serve(self._roll.take(Errand("expect", self._communicator.model, params=params)))

    def retract(self) -> None:
        """Make those gradients `None` again to which no rank has added anything."""
        if params := tuple(sorted(self._hollow)):
            self.serve(self._roll.take(Errand("retract", self._communicator.model, params=params)))

    def situation(self) -> Hashable | None:
        """What a backward's reductions depend on. Hooks would see one that is retracted."""
        if any(any(_torch.gradient_hooks(self._params[param])) for param in self.trainable):
            return None
        waits = any(self.backlog.of(param) is not None for param in self.trainable)
        return self.trainable, self.postponing, waits

    def serve(self, errand: Errand) -> None:
        """Take part in an errand without a gradient of this backward."""
        with torch.inference_mode(False), torch.no_grad():
            if errand.kind == "expect":
                for param in errand.params:
                    self.backlog.expect(param)
            elif errand.kind == "retract":
                self._drop_hollow(errand.params)
            else:
                self._reduce(errand, {})
        self.wait()
        self._outbox.wait()

    def waiting_in(self, unit: int) -> set[int]:
        """The unit's parameters whose gradients wait, once the running reductions have ended."""
        waiting = {p for p in self._layout.units[unit].params if self.backlog.of(p) is not None}
        for reduction in self._running:
            if reduction.unit == unit:
                waiting -= reduction.settles.keys()
                waiting |= reduction.parts.keys() if reduction.transfer is None else set()
        return waiting

    def open_sums(self, params: Iterable[int]) -> dict[int, Tensor]:
        """The sums that wait for these parameters, if a kernel may add their gradients there."""
        leaving = {param for reduction in self._running for param in reduction.settles}
        sums, device = {}, self._communicator.device
        for param in () if self.answering else set(params) - leaving - self.diverted.keys():
            total = getattr(self.backlog.of(param), "local", None)
            if total is not None and can_add_to(
                total.dtype, self._layout.slots[param].dtype, device
            ):
                sums[param] = total
        return sums

    def errands_for(
        self, unit: int, params: Set[int], waiting: set[int]
    ) -> tuple[Errand | None, Errand | None]:
        """What sending these gradients takes: one reduction ahead of them, and theirs.

        `waiting` is the unit's, and is changed to what waits afterwards.
        """
        # What goes to autograd cannot wait, and must not carry what waited.
        diverted = self.diverted.keys() & params
        ahead = self._errand(unit, (), diverted & waiting)
        waiting -= diverted
        if self.answering or self._postpones(unit):
            waiting |= params - diverted
            return ahead, self._errand(unit, diverted, ())
        own = self._errand(unit, params, waiting)
        waiting.clear()
        return ahead, own

    def divert(self, param: int, *, answer: bool) -> None:
        """Keep the parameter's result for autograd."""
        self.diverted.setdefault(param, None)
        if answer:
            self.answers.add(param)

    def abandon(self) -> None:
        """Forget the gradients of a backward that failed. The user may have cleared the rest."""
        self._buckets.clear()
        self.diverted.clear()
        self.answers.clear()
        while self._running:
            if transfer := self._running.pop(0).transfer:
                self._communicator.wait(transfer)
        self._outbox.wait()

    def _drop_hollow(self, params: Sequence[int]) -> None:
        self.wait()
        self._outbox.wait()
        own = [p for p in params if p in self._hollow and self.backlog.of(p) is None]
        for param in set(own).intersection(*self._roll.share(own)):
            self._params[param].grad = None
            self._hollow.discard(param)

    def _add(self, param: int, earlier: Tensor, later: Tensor) -> Tensor:
        # A gradient may be another op's too.
        return earlier.add_(later) if _torch.is_sole_owner(earlier) else earlier + later

    def _send(self, unit: int, gradients: dict[int, Tensor]) -> None:
        if any(reduction.unit == unit for reduction in self._running):
            self.wait()
        ahead, own = self.errands_for(unit, gradients.keys(), self.waiting_in(unit))
        if ahead is not None:
            self._reduce(self._roll.take(ahead), {})
            self.wait()
        if own is not None:
            now = {param: gradients.pop(param) for param in own.params if param in gradients}
            self._reduce(self._roll.take(own), now)
        if gradients:
            # The sum is formed at the wait, when nothing else holds these tensors any more.
            self._running.append(_Reduction(unit, None, {p: [g] for p, g in gradients.items()}))

    def _postpones(self, unit: int) -> bool:
        return self.postponing and unit in self.plan.postponed

    def _errand(self, unit: int, fresh: Collection[int], waited: Collection[int]) -> Errand | None:
        if not (fresh or waited):
            return None
        kind: Kind = "answer" if self.answering and fresh else "reduce"
        params = tuple(sorted({*fresh, *waited}))
        return Errand(kind, self._communicator.model, unit, params, tuple(sorted(waited)))

    def _complete(self, errand: Errand, gradients: dict[int, Tensor]) -> dict[int, WaitingGradient]:
        """Give `gradients` a term for each of the errand's parameters. Return what that settles."""
        slots = self._layout.slots
        settles = self.backlog.close(errand.waited, gradients)
        for param, waiting in settles.items():
            assert waiting.local is not None
            gradients[param] = waiting.local.to(slots[param].grad_dtype)
        if lacking := [param for param in errand.params if param not in gradients]:
            nbytes = max(slots[param].nbytes for param in lacking)
            zeros = torch.zeros(
                nbytes, dtype=torch.uint8, device=self.pool.device
            ).untyped_storage()
            for param in lacking:
                gradients[param] = view(zeros, slots[param].dtype, 0, slots[param].shape)
                if errand.kind == "answer" or any(_torch.gradient_hooks(self._params[param])):
                    self.divert(param, answer=errand.kind == "answer")
        return settles

    def _reduce(self, errand: Errand, gradients: dict[int, Tensor]) -> None:
        for param in errand.params:
            if param in gradients or self.backlog.of(param) is not None:
                self._hollow.discard(param)
            elif self._params[param].grad is None:
                self._hollow.add(param)
        settles = self._complete(errand, gradients)
        self._hollow -= self.diverted.keys()
        name, gradients = self._layout.units[errand.unit].name, dict(sorted(gradients.items()))
        way = Way(self._layout, errand.unit, gradients, self._communicator, self.pool)
        transfer = self._communicator.reduce(f"'{name}'", way.legs, way.beside)
        self._running.append(_Reduction(errand.unit, transfer, way.terms, way.scales, settles))

    def _accumulate(self, reduction: _Reduction) -> list[Consignment]:
        """Add the means to the gradients, and return what is to be added to those on the host."""
        leaving = []
        sums: dict[tuple[float, bool], list[tuple[Tensor, list[Tensor]]]] = defaultdict(list)
        for param in list(reduction.parts):
            gradient, overwrite = self._destination(param, reduction.settles.get(param))
            shard, parts = _torch.local_tensor(gradient), reduction.parts.pop(param)
            if not shard.numel():
                continue
            if self._link.separate and self._layout.slots[param].home.gradient != "device":
                wide = torch.promote_types(shard.dtype, torch.float32)
                term = self.pool.empty(shard.shape, shard.dtype if overwrite else wide)
                leaving.append(Consignment(shard, term, overwrite))
                shard, overwrite = term, True
            terms = [part[: shard.numel()].view(shard.shape) for part in parts]
            sums[reduction.scales[param], overwrite].append((shard, terms))
        for (scale, overwrite), alike in sums.items():
            accumulate_sums(alike, scale, overwrite=overwrite)
        return leaving

    def _destination(self, param: int, waiting: WaitingGradient | None) -> tuple[Tensor, bool]:
        """Install the gradient that gets the parameter's mean, and say whether it is new."""
        master = self._params[param]
        gradient = self.diverted.get(param, master.grad) if waiting is None else waiting
        if isinstance(gradient, WaitingGradient):
            gradient = gradient.reduced
        is_new = gradient is None
        if gradient is None:
            gradient = self.new_gradient(param)
        if waiting is not None:
            waiting.local, waiting.reduced = None, gradient
        if waiting is None and param in self.diverted:
            self.diverted[param] = gradient
        elif (still_waiting := self.backlog.of(param)) is not None:
            # Other ranks sent this, and this rank's own sum waits on.
            still_waiting.reduced = gradient
        else:
            master.grad = gradient
        return gradient, is_new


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
