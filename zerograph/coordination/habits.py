"""Foretells the errands of a whole forward or backward that consists of many graphs.

Each graph knows only its own, and would hold a roll call for them. A habit is what the same
forward or backward asked for the last few times. It decides what is announced, and never what runs.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from zerograph.coordination.requests import Errand

_MOST_HABITS = 64


@dataclass
class _Habit:
    errands: tuple[Errand, ...] = ()
    repeats: int = 0
    # A broken habit costs needless collectives, so each break doubles this.
    needed: int = 2


class Habits:
    """One rank's. A stretch runs from `begin` to the first errand that is no plain collective."""

    def __init__(self) -> None:
        self._known: OrderedDict[Hashable, _Habit] = OrderedDict()
        self._situation: tuple[int, Hashable] | None = None
        self._stretch: list[Errand] = []

    def begin(self, model: int, situation: Hashable) -> None:
        """Start a stretch of one model. The situation has all else that its errands depend on."""
        self.end()
        self._situation = model, situation

    def extend(self, errands: Sequence[Errand]) -> Sequence[Errand]:
        """These errands, with those that usually follow if they open a stretch."""
        if not errands or self._stretch:
            return errands
        habit = self._known.get((self._situation, errands[0]), _Habit())
        fits = habit.errands[: len(errands)] == tuple(errands)
        return habit.errands if fits and habit.repeats >= habit.needed else errands

    def note(self, errand: Errand) -> None:
        """This rank needs the errand now."""
        if self._situation is not None:
            if errand.kind in ("gather", "reduce") and errand.model == self._situation[0]:
                self._stretch.append(errand)
            else:
                self.end()

    def end(self) -> None:
        """End the stretch, and learn from it."""
        if stretch := tuple(self._stretch):
            key = self._situation, stretch[0]
            habit = self._known.setdefault(key, _Habit())
            if stretch != habit.errands:
                habit.needed *= 2 if habit.repeats >= habit.needed else 1
                habit.errands, habit.repeats = stretch, 0
            habit.repeats += 1
            self._known.move_to_end(key)
            if len(self._known) > _MOST_HABITS:
                self._known.popitem(last=False)
        self._situation, self._stretch = None, []
