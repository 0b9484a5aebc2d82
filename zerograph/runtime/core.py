"""One model's runtime, and the beginnings and ends of its forwards and backwards."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from zerograph import _torch
from zerograph.errors import StaleScheduleError
from zerograph.layout import Layout
from zerograph.runtime.communicator import Communicator
from zerograph.runtime.gatherer import Gatherer
from zerograph.runtime.handles import Handles
from zerograph.runtime.program import Program
from zerograph.runtime.reducer import Reducer
from zerograph.runtime.window import Window
from zerograph.schedule.nodes import Direction, Schedule


class Runtime:
    """The state that a model's graphs and eager code share."""

    def __init__(
        self,
        number: int,
        layout: Layout,
        params: Sequence[Tensor],
        communicator: Communicator,
        window: int,
    ) -> None:
        self.layout = layout
        self.params = params
        self.communicator = communicator
        self.gatherer = Gatherer(layout, params, communicator)
        self.reducer = Reducer(layout, params, communicator)
        self.window = Window(layout, self.gatherer, window)
        self.handles = Handles(number, params, self.reducer)
        self.trainable: frozenset[int] = frozenset()
        self.fallbacks: dict[Direction, Schedule] = {}
        # What the latest forward and backward ran. Only `explain` reads it.
        self.ran: dict[Direction, list[Schedule]] = {"forward": [], "backward": []}
        # The engine holds the callback while a backward lives, so this dies if one fails.
        self._backward: Callable[[], object] | None = None

    def begin_forward(self) -> None:
        """Start an outermost forward."""
        self._recover()
        self.ran["forward"] = []
        self.gatherer.detach()
        self.gatherer.drop_stale()
        self.window.follow(self.fallbacks["forward"])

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

        self._backward = weakref.ref(finish)
        _torch.after_backward(finish)
        self.ran["backward"] = []
        self.window.follow(self.fallbacks["backward"])

    def run(self, program: Program, inputs: list[Any]) -> list[Any]:
        """Run one graph."""
        recomputing = self._backward is not None and program.schedule.direction == "forward"
        self.ran["backward" if recomputing else program.schedule.direction].append(program.schedule)
        self.window.open_for(program)
        return program.run(inputs, self.gatherer, self.reducer, self.handles.wanted)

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

    def _recover(self) -> None:
        if self._backward is not None and self._backward() is None:
            self._backward = None
            self.reducer.abandon()
