"""Decides when a unit's gradients are reduced. The runtime and the cost model share it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from typing import Generic, TypeVar

from zerograph.schedule.plan import Plan
from zerograph.sharding.layout import Layout

Gradient = TypeVar("Gradient")


class Buckets(ABC, Generic[Gradient]):
    """Collects gradients by unit, across graphs and eager code."""

    def __init__(self, layout: Layout, plan: Plan, trainable: frozenset[int]) -> None:
        self.plan = plan
        self.trainable = trainable
        self._layout = layout
        self._buckets: dict[int, dict[int, Gradient]] = {}

    @abstractmethod
    def wait(self) -> None:
        """Wait for the running reductions, and accumulate their results."""

    @abstractmethod
    def _send(self, unit: int, gradients: dict[int, Gradient]) -> None:
        """Start reducing these gradients, or postpone that."""

    @abstractmethod
    def _add(self, param: int, earlier: Gradient, later: Gradient) -> Gradient:
        """The sum of two gradients of one parameter."""

    def start(self, unit: int, gradients: Mapping[int, Gradient]) -> None:
        """Start reducing these gradients, with any of the unit's that came before."""
        self._fill(unit, gradients)
        self._launch(unit, alone=self.plan.budget is not None)

    def offer(self, unit: int, gradients: Mapping[int, Gradient]) -> None:
        """Add gradients to a unit's bucket. It is reduced once it is full, or backward moves on."""
        self._fill(unit, gradients)
        members, bucket = self._layout.units[unit], self._buckets[unit]
        complete = all(param in bucket or param not in self.trainable for param in members.params)
        if not members.scattered and (complete or not self.plan.overlap):
            self._launch(unit, alone=True)
            if not self.plan.overlap:
                self.wait()
        elif not members.scattered and self.plan.budget is not None:
            # The bucket takes the place that the budget has for a running reduction.
            self.wait()

    def filled(self) -> Iterable[tuple[int, Collection[int]]]:
        """The units whose buckets are open, with the parameters in each."""
        return self._buckets.items()

    def finish(self) -> None:
        """Send all that is left, and wait for it."""
        for unit in sorted(self._buckets):
            self._launch(unit, alone=True)
        self.wait()

    def _fill(self, unit: int, gradients: Mapping[int, Gradient]) -> None:
        units = self._layout.units
        if not units[unit].scattered:
            for other in [u for u in self._buckets if u != unit and not units[u].scattered]:
                self._launch(other, alone=True)
        bucket = self._buckets.setdefault(unit, {})
        for param, new in gradients.items():
            bucket[param] = self._add(param, bucket[param], new) if param in bucket else new

    def _launch(self, unit: int, *, alone: bool) -> None:
        if alone:
            self.wait()
        if gradients := self._buckets.pop(unit):
            self._send(unit, gradients)
