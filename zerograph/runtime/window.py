"""Decides which units stay gathered as control passes between graphs and eager code.

It needs no tensors, so the runtime and the cost model share it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from zerograph.schedule.nodes import AllGather, Compute, Release, Reload, Schedule
from zerograph.sharding.layout import Layout


class Holder(Protocol):
    """The gatherer, or the cost model's stand-in for it."""

    @property
    def held(self) -> Mapping[int, Any]: ...

    def start(self, unit: int) -> None: ...

    def reload(self, unit: int) -> None: ...

    def release(self, unit: int) -> None: ...


class _Stop(NamedTuple):
    previous: int | None
    held: tuple[int, ...]  # the units that the fallback schedule holds at this point
    reloading: tuple[int, ...] = ()


class Window:
    """Moves to the point of a schedule at which the next graph or eager read begins."""

    def __init__(self, layout: Layout, holder: Holder, fallback: Schedule) -> None:
        """Begin a forward or a backward, whose eager code runs by `fallback`."""
        self.fallback = fallback
        self._layout = layout
        self._holder = holder
        self._resident = fallback.plan.resident
        self._entered: set[int] = set()
        self._current: int | None = None
        self._stops: dict[int, list[_Stop]] | None = None

    def move_to(self, unit: int) -> None:
        """Start gathering a unit for eager code, with those that the fallback has ahead of it."""
        if self._layout.units[unit].packed:
            self._holder.start(unit)
        elif unit not in self._entered or unit not in self._holder.held:
            # Only the first read after a gather moves the window. So two units that are read
            # in turn both stay, and the number of reads may differ between ranks.
            if self._stops is None:
                self._stops = self._find_stops()
            stops = self._stops.get(unit) or [_Stop(None, ())]
            stop = next((s for s in stops if s.previous == self._current), stops[0])
            wanted = (unit, *stop.held)
            self.keep_only(wanted)
            for member in wanted:
                self._holder.start(member)
            for member in stop.reloading:
                self._holder.reload(member)
            self._entered.add(unit)
            self._current = unit

    def open_for(self, schedule: Schedule) -> None:
        """Release the units that a graph does not need at its start."""
        opening, releases = schedule.opening
        if not opening:
            return
        # A short graph at the end of the forward leaves room for units that the backward needs.
        room = 0 if releases else max(0, schedule.plan.prefetch + 1 - len(opening))
        others = [
            unit
            for unit in reversed(list(self._holder.held))
            if unit not in opening and unit not in self._resident
        ]
        self.keep_only([*opening, *others[:room]])

    def keep_only(self, units: Iterable[int]) -> None:
        """Release all but these and the resident units."""
        for unit in sorted(self._holder.held.keys() - set(units) - self._resident):
            self._entered.discard(unit)
            self._holder.release(unit)

    def _find_stops(self) -> dict[int, list[_Stop]]:
        stops = defaultdict(list)
        held: dict[int, None] = {}
        reloading: dict[int, None] = {}
        previous = None
        for node in self.fallback.nodes:
            if isinstance(node, AllGather):
                held[node.unit] = None
                reloading.pop(node.unit, None)
            elif isinstance(node, Reload) and node.unit is not None:
                reloading[node.unit] = None
            elif isinstance(node, Release):
                held.pop(node.unit, None)
            elif isinstance(node, Compute) and node.weights:
                unit = self._layout.specs[node.weights[0]].unit
                stops[unit].append(_Stop(previous, tuple(held), tuple(reloading)))
                # Resident units pile up, and those behind this stop are not its concern.
                if unit in self._resident:
                    held.pop(unit, None)
                previous = unit
        return stops
