"""The dynamic path, for a rank that has left its schedule.

It makes up nodes one by one, from what is gathered and what is in the buckets. It prefetches in the
order of the module tree, and stays within the same memory budget as the schedule.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from zerograph.schedule.nodes import (
    Accumulate,
    AllGather,
    Compute,
    Node,
    Offload,
    ReduceScatter,
    Release,
    Reload,
    Schedule,
    Wait,
    WaitReductions,
)
from zerograph.sharding.layout import Layout


class WeightState(Protocol):
    """Which units are gathered."""

    @property
    def held(self) -> Mapping[int, Any]:
        """The units that are gathered, or on their way."""

    @property
    def secondaries(self) -> Collection[int]:
        """The units that have hpZ's secondary shards."""

    def arriving(self) -> Iterable[int]:
        """List the units whose gathers have not been waited for."""

    def is_whole(self, unit: int) -> bool:
        """Whether the unit is gathered and waited for."""


class GradientState(Protocol):
    """Which gradients wait in buckets, and which are being reduced."""

    postponing: bool

    @property
    def buckets(self) -> Mapping[int, Mapping[int, Any]]:
        """The gradients that no node has taken yet, by unit and parameter."""

    def running(self) -> Sequence[tuple[int, Collection[int]]]:
        """List the unit and the parameters of each reduction under way."""


class _Window(NamedTuple):
    """What the schedule for the module tree holds while it computes with one unit."""

    previous: int | None  # the unit before
    held: tuple[int, ...] = ()
    reloading: tuple[int, ...] = ()


class DynamicPath:
    """Yields the nodes for whatever the model's code does next. Each must run before the next."""

    def __init__(
        self,
        layout: Layout,
        guess: Schedule,
        trainable: frozenset[int],
        weights: WeightState,
        gradients: GradientState,
    ) -> None:
        self._layout, self._plan, self._trainable = layout, guess.plan, trainable
        self._weights, self._gradients = weights, gradients
        self._guess = guess
        self._entered: set[int] = set()
        self._current: int | None = None

    @functools.cached_property
    def _windows(self) -> dict[int, list[_Window]]:
        return _windows_of(self._guess, self._layout)

    def read(self, reads: frozenset[int]) -> Iterator[Node]:
        """Gather these units and those that probably follow, release others, and wait."""
        held, units = self._weights.held, sorted(reads - self._layout.packed_units)
        yield from self._gather(sorted(reads & self._layout.packed_units))
        # Only the first read after a gather moves the window. So two units that are read in turn
        # both stay, and the number of reads may differ between ranks.
        if any(unit not in self._entered or unit not in held for unit in units):
            windows = self._windows.get(units[-1]) or [_Window(None)]
            window = next((w for w in windows if w.previous == self._current), windows[0])
            wanted = dict.fromkeys([*units, *window.held])
            yield from self.release(but=wanted)
            yield from self._gather(wanted)
            yield from (Reload("weights", unit) for unit in window.reloading if self._reloads(unit))
            self._entered.update(units)
            self._current = units[-1]
        yield from (Wait(unit) for unit in sorted(reads) if not self._weights.is_whole(unit))

    def release(self, but: Collection[int] = ()) -> Iterator[Node]:
        """Release all units but these and the resident ones."""
        for unit in sorted(self._weights.held.keys() - but - self._plan.resident):
            self._entered.discard(unit)
            if not self._weights.is_whole(unit):
                yield Wait(unit)
            yield Release(unit)

    def before_gradients(self, unit: int | None) -> Iterator[Node]:
        """Send the buckets from which the backward has moved on."""
        units = self._layout.units
        if unit is None or not units[unit].scattered:
            for other in [
                u for u in self._gradients.buckets if u != unit and not units[u].scattered
            ]:
                yield from self._send(other)

    def after_gradients(self, unit: int) -> Iterator[Node]:
        """Send the unit's bucket if it is full, or if the budget has no room for it to wait."""
        members, bucket = self._layout.units[unit], self._gradients.buckets.get(unit)
        if members.scattered or not bucket:
            return
        if self._trainable.intersection(members.params) <= bucket.keys() or not self._plan.overlap:
            yield from self._send(unit)
        elif self._plan.budget is not None:
            # The bucket takes the place that the budget has for a running reduction.
            yield from self._wait()

    def empty_buckets(self) -> Iterator[Node]:
        """Send all that is left, and wait for it."""
        for unit in sorted(self._gradients.buckets):
            yield from self._send(unit)
        yield from self._wait()

    def _gather(self, units: Iterable[int]) -> Iterator[Node]:
        for unit in units:
            if self._reloads(unit):
                yield Reload("weights", unit)
            if unit not in self._weights.held:
                sharding = self._layout.units[unit].sharding
                algorithm = sharding.gather_algorithm(unit in self._weights.secondaries)
                yield AllGather(unit, sharding.gather(), algorithm)

    def _reloads(self, unit: int) -> bool:
        is_here = unit in self._weights.held or unit in self._weights.secondaries
        return not is_here and self._layout.has_offloaded_shards(unit)

    def _send(self, unit: int) -> Iterator[Node]:
        params, sharding = tuple(self._gradients.buckets[unit]), self._layout.units[unit].sharding
        yield from self._wait()
        if self._gradients.postponing and unit in self._plan.postponed:
            yield Accumulate(unit, params)
        else:
            yield ReduceScatter(
                unit, params, via=sharding.reduction, algorithm=sharding.reduction_algorithm
            )
        if not self._plan.overlap:
            yield from self._wait()

    def _wait(self) -> Iterator[Node]:
        for unit, params in self._gradients.running():
            yield WaitReductions(unit)
            if self._layout.has_offloaded_gradients(params):
                yield Offload("gradients", unit)


def _windows_of(schedule: Schedule, layout: Layout) -> dict[int, list[_Window]]:
    windows = defaultdict(list)
    held: dict[int, None] = {}
    reloading: dict[int, None] = {}
    previous = None
    for node in schedule.nodes:
        if isinstance(node, AllGather):
            held.update({} if node.unit in layout.packed_units else {node.unit: None})
            reloading.pop(node.unit, None)
        elif isinstance(node, Reload) and node.unit is not None:
            reloading[node.unit] = None
        elif isinstance(node, Release):
            held.pop(node.unit, None)
        elif isinstance(node, Compute) and node.weights:
            unit = layout.specs[node.weights[0]].unit
            windows[unit].append(_Window(previous, tuple(held), tuple(reloading)))
            # Resident units pile up, and those behind this one are not its concern.
            if unit in schedule.plan.resident:
                held.pop(unit, None)
            previous = unit
    return windows
