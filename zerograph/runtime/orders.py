"""Keeps the execution order for each kind of forward and backward, and corrects a wrong guess."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from zerograph.compile_log import CompileLog
from zerograph.runtime.tensor_executor import TensorExecutor
from zerograph.schedule.nodes import Direction, Piece
from zerograph.schedule.order import ExecutionOrder, order_of

# A model that picks its modules by the data has no order that would be worth planning.
_MOST_ORDERS = 4


@dataclass
class _Planned:
    """The order for which one kind of forward or backward is scheduled.

    Attributes:
        is_guess: Whether it comes from the module tree, and has not yet been compared with a run.
        was_followed: Whether the latest run followed its schedule exactly, with no other
            collectives between.
        known: The orders that have been planned so far.
        missed: The order of the latest run, if that left the schedule.
    """

    order: ExecutionOrder
    is_guess: bool = True
    was_followed: bool = False
    known: list[ExecutionOrder] = field(default_factory=list)
    missed: ExecutionOrder | None = None


class Ran(NamedTuple):
    """The order in force for the latest forward or backward, and what the model's code did."""

    order: ExecutionOrder | None = None
    pieces: Sequence[Piece] = ()
    micro_batches: int = 1


class Orders:
    """Starts and ends the executor's runs of one model.

    Attributes:
        epoch: How often the schedules were dropped, or planned again for another order.
        ran: The latest forward and backward. Only `explain` reads it.
    """

    def __init__(
        self,
        executor: TensorExecutor,
        make_room_for: Callable[[ExecutionOrder], None],
        log: CompileLog,
    ) -> None:
        self.epoch = 0
        self.ran: dict[Direction, Ran] = {"forward": Ran(), "backward": Ran()}
        self._executor, self._make_room_for, self._log = executor, make_room_for, log
        self._planned: dict[Hashable, _Planned] = {}
        self._running: _Planned | None = None
        self._interruptions = 0

    def begin(
        self,
        direction: Direction,
        kind: Hashable,
        micro_batches: int,
        scope: frozenset[int] | None = None,
        backward_follows: bool = False,
    ) -> None:
        """Start the schedule for this kind of run, of a module with the units in `scope`."""
        executor, key = self._executor, (direction, kind, micro_batches, scope)
        if key not in self._planned:
            self._planned[key] = _Planned(executor.schedules.guess(direction, scope))
        planned = self._running = self._planned[key]
        executor.may_announce_all, planned.was_followed = planned.was_followed, False
        executor.begin(
            planned.order, backward_follows=backward_follows, micro_batches=micro_batches
        )
        self._interruptions = executor.interruptions()
        self.ran[direction] = Ran(planned.order, executor.pieces, micro_batches)

    def end(self, *, keep_weights: bool) -> None:
        """Finish the schedule, and plan again if the first run, or two in a row, differed."""
        executor, planned, self._running = self._executor, self._running, None
        executor.end(keep_weights=keep_weights)
        pieces, executor.pieces = executor.pieces, []
        if planned is None:
            return
        planned.was_followed = executor.is_exact and executor.interruptions() == self._interruptions
        missed, planned.missed = planned.missed, None
        if not planned.is_guess and executor.departure is None:
            return
        met = order_of(executor.layout, planned.order.direction, pieces)
        if planned.is_guess or (missed is not None and met.equals(missed)):
            planned.is_guess = False
            self._switch(planned, met)
        else:
            planned.missed = met

    def _switch(self, planned: _Planned, met: ExecutionOrder) -> None:
        """Schedule the next runs for this order."""
        executor, before = self._executor, planned.order
        known = next((order for order in (before, *planned.known) if order.equals(met)), None)
        if known is None and len(planned.known) == _MOST_ORDERS:
            return
        if known is None:
            self._make_room_for(met)
            if executor.departure is not None and not met.has_units_of(before):
                self.epoch += 1
                self._log.new_order(met.direction, executor.departure.describe(executor.layout))
        planned.order = known or met
        if planned.order not in planned.known:
            planned.known.append(planned.order)
        self.ran[met.direction] = self.ran[met.direction]._replace(order=planned.order)

    def abandon(self) -> None:
        """Give up the running schedule, and learn nothing from this run."""
        self._running, self._executor.pieces = None, []
        self._executor.leave()

    def forget_runs(self) -> None:
        """Give up the running schedule, and forget what ran."""
        self.abandon()
        self.ran = {"forward": Ran(), "backward": Ran()}

    def invalidate(self) -> None:
        """Go back to the order of the module tree."""
        self.epoch += 1
        self._planned.clear()
