"""Averages gradients over the ranks, now or later, and adds them to `p.grad`."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence, Set
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.kernels.accumulate import accumulate_sums
from zerograph.layout import Layout
from zerograph.product import can_add_to
from zerograph.runtime.backlog import Backlog
from zerograph.runtime.communicator import Communicator, Transfer
from zerograph.runtime.offload.link import Link
from zerograph.runtime.offload.outbox import Consignment, Outbox
from zerograph.runtime.pool import Pool, view
from zerograph.runtime.waiting import WaitingGradient
from zerograph.runtime.ways import Way
from zerograph.schedule.agenda import Errand, Kind
from zerograph.schedule.buckets import Buckets
from zerograph.schedule.plan import Plan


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
