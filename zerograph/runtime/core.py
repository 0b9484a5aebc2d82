"""One model's runtime, and the beginnings and ends of its forwards and backwards."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from zerograph import _torch
from zerograph.comm.communicator import Communicator
from zerograph.config import Config
from zerograph.coordination import desync
from zerograph.coordination.group_state import Lockstep
from zerograph.coordination.requests import Errand, Phase, Stamp
from zerograph.errors import RankMismatchError, StaleScheduleError, UnsupportedError
from zerograph.offload import copy_engine
from zerograph.offload.activations import Activations
from zerograph.offload.storage_tiers import WEIGHTS, Parking
from zerograph.runtime.all_gather import Gatherer, Held
from zerograph.runtime.dirty_tracking import Versions
from zerograph.runtime.handles import Handles
from zerograph.runtime.profiling import unit_range
from zerograph.runtime.reduce_scatter import Reducer
from zerograph.runtime.window import Window
from zerograph.schedule.nodes import (
    Direction,
    EagerGradients,
    EagerRead,
    Piece,
    ReduceScatter,
    Schedule,
)
from zerograph.sharding.layout import Layout

_END_OF_BLOCK = "the end of coalesce_grad_reduction"
_PURPOSES = {
    "expect": "say which gradients wait",
    "retract": "say which gradients are empty",
    "outdate": "say which weights have changed",
    "correct": "say which weights have changed",
    "measure": "measure the free memory",
    "exchange": "exchange tokens between experts",
}


class Runtime:
    """The state that a model's graphs and eager code share.

    `fallback` gives the schedule for eager code in a direction, inside or outside a coalescing
    block. Its plan is the one in force.
    """

    def __init__(
        self,
        number: int,
        layout: Layout,
        params: Sequence[Tensor],
        communicator: Communicator,
        lockstep: Lockstep,
        config: Config,
        fallback: Callable[[Direction, bool], Schedule],
        measure_budget: Callable[[], None],
    ) -> None:
        self.layout = layout
        self.params = params
        self.communicator = communicator
        self.lockstep = lockstep
        self._measure_budget = measure_budget
        self._stays_whole = config.stage < 3
        self.splits_experts = any(unit.spread.experts.size > 1 for unit in layout.units)
        self._ran_alone = False
        self._fallback = fallback
        first = fallback("forward", False)
        self.plan = first.plan
        self.link = copy_engine.choose_link(communicator.device)
        self.activations = Activations(self.link, config.activation_threshold)
        self.parking = Parking(self.link)
        self.gatherer = Gatherer(layout, self.plan, params, communicator, self.link)
        self.reducer = Reducer(layout, self.plan, params, communicator, self.link, self.settle)
        self.window = Window(layout, self.gatherer, first)
        self.handles = Handles(number, layout, params, self.reducer, lockstep)
        self.coalescing = False
        self.backwards = self.unwraps = 0
        self._no_sync_depth = 0
        # What the latest forward and backward ran. Only `explain` reads it.
        self.ran: dict[Direction, list[Piece]] = {"forward": [], "backward": []}
        lockstep.roll.members[communicator.model] = self

    @property
    def trainable(self) -> frozenset[int]:
        return self.reducer.trainable

    @property
    def in_no_sync(self) -> bool:
        return self._no_sync_depth > 0

    @property
    def is_postponing(self) -> bool:
        return self.reducer.postponing

    def forward(self, doing: str, *, training: bool) -> contextlib.AbstractContextManager[None]:
        """Around an outermost forward, or several that belong together."""
        self.parking.fetch(WEIGHTS)
        if (
            self._stays_whole
            and not (training or self.splits_experts)
            and self.gatherer.is_current()
        ):
            # This takes no other rank, so one may evaluate by itself.
            return contextlib.nullcontext()
        phase = Phase.FORWARD if training else Phase.EVALUATION
        return self.lockstep.activity(phase, doing, self.communicator.timeout)

    def begin_forward(self) -> None:
        """Start an outermost forward."""
        self.lockstep.forwards += 1
        self.ran["forward"] = []
        self.activations.let_go()
        self.gatherer.detach()
        self._follow("forward")
        if self.lockstep.roll.phase == Phase.EVALUATION:
            self.lockstep.roll.edits = self.stamp().edits
        self._catch_up()
        self._follow_habit(self.lockstep.roll.doing)

    def end_forward(self, *, backward_follows: bool) -> None:
        """End it. The last units stay for the turn into backward."""
        self.gatherer.detach()
        self.gatherer.supply.drop()
        if not backward_follows:
            self.window.keep_only(())
        if self.lockstep.roll.phase == Phase.EVALUATION and self.gatherer.sharded_units:
            self.gatherer.edits.note_evaluation()
        self.trim_pools()
        self._return_to_user()

    def gather_ahead(self, doing: str) -> None:
        """At stages 1 and 2, start gathering what has changed, while all ranks are here."""
        if self._stays_whole and self.gatherer.sharded_units and not self.lockstep.busy:
            with self.forward(doing, training=True):
                self._catch_up()
            self._return_to_user()

    def enter_backward(self) -> None:
        """Note that a backward has reached the model. Later calls in the same one do nothing."""
        if self.lockstep.enter_backward(self.communicator.model, self.communicator.timeout):
            self.parking.fetch((*WEIGHTS, "lp_grads"))
            self.backwards += 1
            self.ran["backward"] = []
            self.reducer.postponing = self.coalescing or self.in_no_sync
            self.reducer.answering = False
            self._follow("backward")
            self._follow_habit(self.reducer.situation())

    def end_backward(self) -> None:
        """Send what is left, and let go of the window."""
        self.reducer.finish()
        self.window.keep_only(())
        self.gatherer.detach()
        self.gatherer.supply.drop()
        self.activations.let_go()
        if self.reducer.postponing:
            self.reducer.announce_waiting()
        else:
            self.reducer.settle()
        self.trim_pools()

    def abandon_backward(self) -> None:
        self.reducer.abandon()

    def drop_zero_filled(self) -> None:
        self.reducer.retract()

    def deliver_leftovers(self) -> None:
        self.handles.deliver_leftovers()

    def note_meeting(self) -> None:
        self.gatherer.edits.note_meeting()

    def trim_pools(self) -> None:
        """Free the idle buffers of gathers and reductions, unless a budget pays for them."""
        self.gatherer.pool.trim()
        self.reducer.pool.trim()

    def begin_graph(self, schedule: Schedule) -> None:
        """Adopt a graph's plan, and release the gathered units that it does not need."""
        if schedule.plan != self.plan:
            self._follow(self.window.fallback.direction)
        self._note(schedule)
        self.window.open_for(schedule)

    def step_aside(self) -> None:
        """Before compiling: let the others go on to a roll call, where they wait with patience."""
        # The next wait raises this again, outside the compiler.
        with contextlib.suppress(RankMismatchError):
            self.lockstep.roll.withdraw()

    def open_sums(self, params: Collection[int]) -> dict[int, Tensor]:
        """The waiting sums to which a kernel may add these parameters' gradients as they are."""
        if not params or self.lockstep.weight != 1:
            return {}
        return self.reducer.open_sums(self.handles.sent(params))

    def serve(self, errand: Errand) -> None:
        """Take part in another rank's errand."""
        # The errand's buffers take the place that the budget has for a running reduction.
        self.reducer.wait()
        self.parking.fetch(WEIGHTS if errand.kind == "gather" else ("lp_grads",))
        with torch.inference_mode(False), torch.no_grad():
            if errand.kind == "gather":
                self.gatherer.serve(errand.unit)
            elif errand.kind in ("outdate", "correct"):
                if errand.kind == "correct" and self._ran_alone and self.gatherer.is_current():
                    name = self.layout.slots[errand.params[0]].name
                    warnings.warn(desync.missed_edit(name), stacklevel=1)
                self.gatherer.outdate(errand.params)
            elif errand.kind == "measure":
                self._measure_budget()
            else:
                self.reducer.serve(errand)
        self.trim_pools()

    def describe(self, errand: Errand) -> str:
        """The errand in words that follow 'to'."""
        if errand.kind in _PURPOSES:
            return _PURPOSES[errand.kind]
        verb = "gather" if errand.kind == "gather" else "reduce the gradients of"
        return f"{verb} '{self.layout.units[errand.unit].name}'"

    def stamp(self) -> Stamp:
        """What has happened to the shards since the ranks last met."""
        return self.gatherer.edits.stamp()

    def drop_gradients(self) -> None:
        """Forget all gradients."""
        self.reducer.abandon()
        for parameter in self.params:
            parameter.grad = None

    def need(self, unit: int) -> Held:
        """Gather a unit for eager code."""
        self._note(EagerRead(unit))
        with unit_range("read", self.layout, unit):
            self.window.move_to(unit)
            return self.gatherer.wait(unit)

    def offer(self, unit: int, gradients: dict[int, Tensor]) -> None:
        """Take the gradients that eager code made."""
        gradients = self.handles.wanted(gradients)
        self._note(EagerGradients(unit, tuple(gradients)))
        with unit_range(ReduceScatter.op, self.layout, unit):
            self.reducer.offer(unit, gradients)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Postpone what the plan has room for, until a backward outside the block."""
        if self.coalescing:
            raise _nested("no_sync", "coalesce_grad_reduction")
        self._no_sync_depth += 1
        try:
            yield
        finally:
            self._no_sync_depth -= 1

    @contextlib.contextmanager
    def coalesce(self) -> Iterator[None]:
        """Postpone all that fits, until the end of the block."""
        if self.coalescing or self._no_sync_depth:
            outer = "coalesce_grad_reduction" if self.coalescing else "no_sync"
            raise _nested("coalesce_grad_reduction", outer)
        self.coalescing = True
        try:
            yield
        except Exception:
            # If the others have failed too, or fail to come, the gradients stay and wait on.
            with contextlib.suppress(RankMismatchError):
                if not (self.lockstep.busy or self.lockstep.roll.has_failed):
                    self.settle(_END_OF_BLOCK)
            raise
        else:
            self.settle(_END_OF_BLOCK)
        finally:
            self.coalescing = False

    def settle(
        self,
        doing: str = "a use of a gradient whose reduction waits",
        parked: Sequence[str] = ("lp_grads",),
    ) -> None:
        """Bring back these kinds of parked state, and finish the reductions that are postponed."""
        with self.lockstep.activity(Phase.SETTLE, doing, self.communicator.timeout):
            self.gatherer.supply.check()
            self.parking.fetch(parked)
            self.reducer.settle()
        self.trim_pools()

    def reset(self) -> None:
        """Release every unit, resident ones too."""
        self.ran = {"forward": [], "backward": []}
        self.gatherer.drop_landings()
        self.gatherer.supply.drop()
        if self.gatherer.filler.has_hpz:
            # Its shards go when all ranks have heard of this, at the next forward.
            self.gatherer.edits.doubt_all()
        for unit in list(self.gatherer.held):
            self.gatherer.release(unit)

    def free_buffers(self) -> None:
        """Release every unit, and give the memory of all idle buffers back."""
        self.reset()
        for pool in (*self.gatherer.pools, self.reducer.pool):
            pool.free_idle()

    def versions(self, params: Iterable[int]) -> Versions:
        """What `require_unchanged` compares with."""
        return Versions(self.unwraps, {p: _torch.version(self.params[p]) for p in params})

    def require_unchanged(self, versions: Versions) -> None:
        """Raise if a backward would gather other weights than its forward used."""
        if versions.unwraps != self.unwraps:
            raise StaleScheduleError(
                "This backward's forward ran before unwrap_model_for_generation, which dropped "
                "its schedule. Call backward before the unwrap, or run the forward after it."
            )
        for param, version in versions.masters.items():
            if _torch.version(self.params[param]) != version:
                raise StaleScheduleError(
                    f"'{self.layout.slots[param].name}' was modified by an inplace operation, "
                    "such as an optimizer step, between a forward and its backward. "
                    "Call backward before the step, or run the forward again."
                )

    def _follow(self, direction: Direction) -> None:
        fallback = self._fallback(direction, self.coalescing)
        if fallback.plan != self.plan:
            self.plan = fallback.plan
            self.gatherer.adopt(self.plan)
            self.reducer.adopt(self.plan)
        self.window = Window(self.layout, self.gatherer, fallback)

    def _follow_habit(self, situation: Hashable | None) -> None:
        roll = self.lockstep.roll
        roll.habits.end()
        if situation is not None:
            held = frozenset(self.gatherer.held)
            roll.habits.begin(self.communicator.model, (situation, roll.phase, self.plan, held))

    def _note(self, piece: Piece) -> None:
        pieces = self.ran[self.window.fallback.direction]
        if not (isinstance(piece, EagerRead) and pieces and pieces[-1] == piece):
            pieces.append(piece)

    def _return_to_user(self) -> None:
        # A gloo message writes to its profiler record at the wait, even if the profiler has
        # stopped and freed that.
        if self.communicator.waits_on_host and _torch.is_profiling():
            self.gatherer.wait_for_all()

    def _catch_up(self) -> None:
        """Drop the weights whose masters have changed. A write may touch only one rank's rows."""
        gatherer, roll = self.gatherer, self.lockstep.roll
        # Under a budget, a rank that runs other graphs may keep other units.
        lasts = self.plan.kept or self.plan.budget is not None or gatherer.filler.has_hpz
        keeps = gatherer.sharded_units and lasts
        alone = not self.lockstep.busy
        if keeps and not alone:
            training = roll.phase != Phase.EVALUATION
            with roll.at(Phase.FORWARD_START if training else Phase.EVALUATION_START):
                if edited := gatherer.edited():
                    errand = Errand(
                        "outdate" if training else "correct", self.communicator.model, params=edited
                    )
                    gatherer.outdate(roll.take(errand).params)
                roll.meet()
        self._ran_alone = alone
        gatherer.supply.drop()
        gatherer.drop_stale()
        if self._stays_whole and (missing := sorted(gatherer.sharded_units - gatherer.held.keys())):
            roll.announce(gatherer.errands_for(missing))
            gatherer.start_all(missing)


def _nested(inner: str, outer: str) -> UnsupportedError:
    return UnsupportedError(
        f"{inner} cannot be nested inside {outer}, since they end the wait at different points. "
        "Use one block around all the micro-steps."
    )
