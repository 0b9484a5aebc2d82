"""Predicts the requests of a whole forward or backward that consists of many graphs.

Each graph knows only its own requests, and would negotiate for them. A habit is what the same
forward or backward requested the last few times. It decides what is announced, never what runs.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from zerograph.coordination.requests import CollectiveRequest

_MOST_HABITS = 64


@dataclass
class _Habit:
    requests: tuple[CollectiveRequest, ...] = ()
    repeats: int = 0
    # A broken habit costs needless collectives, so each break doubles this.
    needed: int = 2


class Habits:
    """One rank's habits. A stretch of requests ends at the first that is no gather or reduction."""

    def __init__(self) -> None:
        self._known: OrderedDict[Hashable, _Habit] = OrderedDict()
        self._situation: tuple[int, Hashable] | None = None
        self._stretch: list[CollectiveRequest] = []

    def begin(self, model: int, situation: Hashable) -> None:
        """Start a stretch of one model. `situation` has all else that its requests depend on."""
        self.end()
        self._situation = model, situation

    def extend(self, requests: Sequence[CollectiveRequest]) -> Sequence[CollectiveRequest]:
        """Return these requests, with those that usually follow if they open a stretch."""
        if not requests or self._stretch:
            return requests
        habit = self._known.get((self._situation, requests[0]), _Habit())
        fits = habit.requests[: len(requests)] == tuple(requests)
        return habit.requests if fits and habit.repeats >= habit.needed else requests

    def note(self, request: CollectiveRequest) -> None:
        """Record that this rank needs the collective now."""
        if self._situation is not None:
            if request.kind in ("gather", "reduce") and request.model == self._situation[0]:
                self._stretch.append(request)
            else:
                self.end()

    def end(self) -> None:
        """End the stretch, and learn from it."""
        if stretch := tuple(self._stretch):
            key = self._situation, stretch[0]
            habit = self._known.setdefault(key, _Habit())
            if stretch != habit.requests:
                habit.needed *= 2 if habit.repeats >= habit.needed else 1
                habit.requests, habit.repeats = stretch, 0
            habit.repeats += 1
            self._known.move_to_end(key)
            if len(self._known) > _MOST_HABITS:
                self._known.popitem(last=False)
        self._situation, self._stretch = None, []
