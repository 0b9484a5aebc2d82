"""Keeps the window when control passes between graphs and eager code."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from zerograph.layout import Layout
from zerograph.runtime.gatherer import Gatherer, Held
from zerograph.runtime.program import Program
from zerograph.schedule.nodes import AllGather, Compute, Release, Schedule


class _Stop(NamedTuple):
    previous: int | None
    held: tuple[int, ...]  # the units that the fallback schedule holds at this point


class Window:
    """Moves to the point of a schedule at which the next graph or eager read begins."""

    def __init__(self, layout: Layout, gatherer: Gatherer, size: int) -> None:
        self._size = size
        self._layout = layout
        self._gatherer = gatherer
        self._stops: dict[int, list[_Stop]] = {}
        self._entered: set[int] = set()
        self._current: int | None = None

    def follow(self, fallback: Schedule) -> None:
        """Begin a forward or a backward, whose eager code runs by this schedule."""
        self._entered.clear()
        self._current = None
        self._stops = defaultdict(list)
        held: dict[int, None] = {}
        previous = None
        for node in fallback.nodes:
            if isinstance(node, AllGather):
                held[node.unit] = None
            elif isinstance(node, Release):
                del held[node.unit]
            elif isinstance(node, Compute):
                unit = self._layout.slots[node.weights[0]].unit
                # Resident units pile up, and those behind this stop are not its concern.
                self._stops[unit].append(_Stop(previous, tuple(held)))
                if self._layout.units[unit].resident:
                    held.pop(unit, None)
                previous = unit

    def need(self, unit: int) -> Held:
        """Gather a unit for eager code, with those that the fallback schedule has ahead of it."""
        gatherer = self._gatherer
        if self._layout.units[unit].packed:
            gatherer.start(unit)
        elif unit not in self._entered or unit not in gatherer.held:
            # Only the first read after a gather moves the window. So two units that are read
            # in turn both stay, and the number of reads may differ between ranks.
            stops = self._stops.get(unit) or [_Stop(None, ())]
            stop = next((s for s in stops if s.previous == self._current), stops[0])
            wanted = (unit, *stop.held)
            self.keep_only(wanted)
            for member in wanted:
                gatherer.start(member)
            self._entered.add(unit)
            self._current = unit
        return gatherer.wait(unit)

    def open_for(self, program: Program) -> None:
        """Make room for a graph."""
        if not program.opening:
            return
        # A short graph at the end of the route leaves room, and the turn needs what is there.
        room = 0 if program.releases else max(0, self._size - len(program.opening))
        others = [
            unit
            for unit in reversed(self._gatherer.held)
            if unit not in program.opening and not self._layout.units[unit].resident
        ]
        self.keep_only(program.opening + others[:room])

    def keep_only(self, units: Iterable[int]) -> None:
        """Release all but these and the resident units."""
        for unit in sorted(self._gatherer.held.keys() - set(units)):
            if not self._layout.units[unit].resident:
                self._entered.discard(unit)
                self._gatherer.release(unit)
