"""One model's runtime, and the beginnings and ends of its forwards and backwards."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from zerograph import _torch
from zerograph.errors import RankMismatchError, StaleScheduleError, UnsupportedError
from zerograph.layout import Layout
from zerograph.runtime.communicator import Communicator
from zerograph.runtime.gatherer import Gatherer, Held
from zerograph.runtime.handles import Handles
from zerograph.runtime.program import Program
from zerograph.runtime.reducer import Reducer
from zerograph.schedule.nodes import Direction, EagerGradients, EagerRead, Piece, Schedule
from zerograph.schedule.window import Window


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
        fallback: Callable[[Direction, bool], Schedule],
    ) -> None:
        self.layout = layout
        self.params = params
        self.communicator = communicator
        self._fallback = fallback
        first = fallback("forward", False)
        self.plan = first.plan
        self.gatherer = Gatherer(layout, self.plan, params, communicator)
        self.reducer = Reducer(layout, self.plan, params, communicator, self.settle)
        self.window = Window(layout, self.gatherer, first)
        self.handles = Handles(number, params, self.reducer)
        self.coalescing = False
        self._no_sync_depth = 0
        # What the latest forward and backward ran. Only `explain` reads it.
        self.ran: dict[Direction, list[Piece]] = {"forward": [], "backward": []}
        # The engine holds the callback while a backward lives, so this dies if one fails.
        self._backward: Callable[[], object] | None = None

    @property
    def trainable(self) -> frozenset[int]:
        return self.reducer.trainable

    def begin_forward(self) -> None:
        """Start an outermost forward."""
        self._recover()
        self.ran["forward"] = []
        self.gatherer.detach()
        self._follow("forward")
        self.gatherer.drop_stale()

    def end_forward(self, *, backward_follows: bool) -> None:
        """End it. The last units stay for the turn into backward."""
        self.gatherer.detach()
        if not backward_follows:
            self.window.keep_only(())

    def enter_backward(self) -> None:
        """Note that a backward has reached the model. Later calls in the same one do nothing."""
        self._recover()
        if self._backward is not None:
            return

        def finish() -> None:
            self.reducer.finish()
            self._backward = None
            self.window.keep_only(())
            self.gatherer.detach()
            if not self.reducer.postponing:
                self.reducer.settle()

        self._backward = weakref.ref(finish)
        _torch.after_backward(finish)
        self.ran["backward"] = []
        self.reducer.postponing = self.coalescing or self._no_sync_depth > 0
        self._follow("backward")

    def run(self, program: Program, inputs: list[Any]) -> list[Any]:
        """Run one graph."""
        if program.schedule.plan != self.plan:
            self._follow(self.window.fallback.direction)
        self._note(program.schedule)
        self.window.open_for(program.schedule)
        return program.run(inputs, self.gatherer, self.reducer, self.handles.wanted)

    def need(self, unit: int) -> Held:
        """Gather a unit for eager code."""
        self._note(EagerRead(unit))
        self.window.move_to(unit)
        return self.gatherer.wait(unit)

    def offer(self, unit: int, gradients: dict[int, Tensor]) -> None:
        """Take the gradients that eager code made."""
        gradients = self.handles.wanted(gradients)
        self._note(EagerGradients(unit, tuple(gradients)))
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
        except Exception as error:
            # The other ranks are known not to come. The gradients stay, and wait on.
            if not isinstance(error, RankMismatchError):
                self.settle()
            raise
        else:
            self.settle()
        finally:
            self.coalescing = False

    def settle(self) -> None:
        """Finish the reductions that are postponed."""
        self._recover()
        self.reducer.settle()

    def reset(self) -> None:
        """Release every unit, resident ones too."""
        self._recover()
        self.ran = {"forward": [], "backward": []}
        for unit in list(self.gatherer.held):
            self.gatherer.release(unit)

    def versions(self, params: Iterable[int]) -> dict[int, int]:
        """A stamp for `require_unchanged`."""
        return {param: _torch.version(self.params[param]) for param in params}

    def require_unchanged(self, versions: dict[int, int]) -> None:
        """Raise if a backward would gather other weights than its forward used."""
        for param, version in versions.items():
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

    def _note(self, piece: Piece) -> None:
        pieces = self.ran[self.window.fallback.direction]
        if not (isinstance(piece, EagerRead) and pieces and pieces[-1] == piece):
            pieces.append(piece)

    def _recover(self) -> None:
        if self._backward is not None and self._backward() is None:
            self._backward = None
            self.reducer.abandon()


def _nested(inner: str, outer: str) -> UnsupportedError:
    return UnsupportedError(
        f"{inner} cannot be nested inside {outer}, since they end the wait at different points. "
        "Use one block around all the micro-steps."
    )
