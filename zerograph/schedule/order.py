"""The order in which a forward or a backward uses the units, from which its schedule is planned.

An order names units and parameters, and no graph. So it holds for any input shapes, for captured
and for eager code, and after a recompile.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from zerograph.schedule.nodes import (
    AddToBucket,
    Compute,
    Direction,
    EagerGradients,
    EagerRead,
    Piece,
)
from zerograph.sharding.layout import Layout

_NONE = frozenset[int]()


class UnitUse(NamedTuple):
    """All the compute from the point at which the model turns to a unit until it turns to the next.

    One op may need several units at once. Small parameters are read everywhere, and do not count.
    """

    units: frozenset[int]
    reads: frozenset[int] = _NONE  # the units whose weights it reads
    started: frozenset[int] = _NONE  # the parameters for which it computes a gradient, or a term
    finished: frozenset[int] = _NONE  # the parameters whose gradients it adds to their buckets


@dataclass(frozen=True, eq=False)
class ExecutionOrder:
    """The uses of one forward or backward, and what it does with small parameters."""

    direction: Direction
    uses: tuple[UnitUse, ...]
    small_reads: frozenset[int] = _NONE  # units
    small_gradients: frozenset[int] = _NONE  # parameters

    def has_units_of(self, other: "ExecutionOrder") -> bool:
        """Whether both orders use the same units in turn, whatever they do with them."""
        return [use.units for use in self.uses] == [use.units for use in other.uses]

    def equals(self, other: "ExecutionOrder") -> bool:
        return vars(self) == vars(other)


def units_of(layout: Layout, segment: Compute) -> tuple[frozenset[int], frozenset[int]]:
    """Return the units of the use to which a segment belongs, and all units that it reads."""
    reads = frozenset(layout.specs[param].unit for param in segment.weights)
    makes = frozenset(layout.specs[param].unit for param in segment.gradients)
    return (reads - layout.packed_units) or (makes - layout.packed_units), reads


def guess_order(
    layout: Layout, direction: Direction, trainable: frozenset[int], scope: Collection[int]
) -> ExecutionOrder:
    """Take the order from the module tree. `scope` has the units of the module that is called."""
    units = [unit for unit in layout.forward_order if unit in scope]
    small = layout.packed_units.intersection(scope)
    if direction == "forward":
        uses = [UnitUse(frozenset([unit]), frozenset([unit])) for unit in units]
        return _complete(direction, uses, small, _NONE)

    # A backward ends at the first parameter that trains.
    first = min(trainable, default=0)
    units = list(itertools.dropwhile(lambda unit: layout.units[unit].params[-1] < first, units))
    to_read, uses = [unit for unit in reversed(layout.backward_order) if unit in units], []
    for unit in reversed(units):
        reads = frozenset([to_read.pop()] if to_read[-1:] == [unit] else [])
        gradients = trainable.intersection(layout.units[unit].params)
        if reads or gradients:
            uses.append(UnitUse(frozenset([unit]), reads, gradients, gradients))
    small_params = (param for unit in small for param in layout.units[unit].params)
    return _complete(direction, uses, small, trainable.intersection(small_params))


def order_of(layout: Layout, direction: Direction, pieces: Iterable[Piece]) -> ExecutionOrder:
    """Return the order in which these graphs and this eager code use the units."""
    uses: list[UnitUse] = []
    packed, small_reads, small_gradients = layout.packed_units, _NONE, _NONE
    small = {param for unit in packed for param in layout.units[unit].params}
    for step in _steps(layout, pieces):
        small_reads |= step.reads & packed
        small_gradients |= step.finished & small
        if not (units := step.units - packed):
            continue
        goes_on = uses and continues(uses[-1], units, adds_to_bucket=bool(step.finished))
        use = uses.pop() if goes_on else UnitUse(units)
        reads, started = use.reads | (step.reads - packed), (step.started | step.finished) - small
        uses.append(UnitUse(use.units, reads, use.started | started, use.finished | step.finished))
    return _complete(direction, uses, small_reads, small_gradients)


def continues(use: UnitUse, units: frozenset[int], adds_to_bucket: bool) -> bool:
    """Whether work on these units belongs to the use."""
    return units <= use.units if adds_to_bucket else units == use.units


def _steps(layout: Layout, pieces: Iterable[Piece]) -> Iterator[UnitUse]:
    for piece in pieces:
        for node in (piece,) if isinstance(piece, EagerRead | EagerGradients) else piece.nodes:
            if isinstance(node, Compute):
                yield UnitUse(*units_of(layout, node), frozenset(node.gradients))
            elif isinstance(node, EagerRead):
                yield UnitUse(frozenset([node.unit]), frozenset([node.unit]))
            elif isinstance(node, AddToBucket | EagerGradients):
                yield UnitUse(frozenset([node.unit]), finished=frozenset(node.params))


def _complete(direction: Direction, uses: list[UnitUse], *small: frozenset[int]) -> ExecutionOrder:
    # The module tree may name a tied unit twice running.
    distinct = [next(run) for _, run in itertools.groupby(uses, lambda use: use.units)]
    if not distinct and any(small):
        distinct = [UnitUse(_NONE)]
    return ExecutionOrder(direction, tuple(distinct), *small)
