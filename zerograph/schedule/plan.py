"""What holds for a whole step: which units stay, which reductions wait, and what that takes."""

import enum
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from zerograph.sharding.layout import Layout


class BudgetBreakdown(NamedTuple):
    """The most bytes that each use of the budget takes."""

    resident: int  # weights that are not released between uses
    window: int  # other gathered weights
    messages: int  # that carry small, strided, quantized or offloaded parameters
    waiting: int  # sums of gradients, whose reduction is postponed or waits for a group
    gradients: int  # others, from the op that makes them to the end of their reduction
    lingering: int  # those of tied and small parameters, which come from all over the model
    transfers: int  # the buffers of one reduction, and of gradients that leave for the host


@dataclass(frozen=True)
class Plan:
    """The choices that all schedules of a model share."""

    budget: int | None
    prefetch: int
    overlap: bool  # whether a reduction runs beside the compute after it
    kept: frozenset[int]  # units that stay gathered until their masters change
    resident: frozenset[int]  # those, and the packed units
    postponed: frozenset[int]  # units whose reductions wait while more micro-steps follow
    shares: BudgetBreakdown


class Level(enum.IntEnum):
    """What a block saves for its backward. Each level saves less than the one before."""

    EVERYTHING = enum.auto()  # what `torch.compile` would
    PRODUCTS = enum.auto()  # the results of matrix products and of attention
    ATTENTION = enum.auto()  # the results of attention
    INPUT = enum.auto()  # only its inputs, as gradient checkpointing does
    TILES = enum.auto()  # the same, and its per-token regions run on a tile of the tokens at a time


@dataclass(frozen=True)
class MemoryPlan:
    """How a rank stays inside its memory limit, for inputs of one size."""

    limit: int
    levels: Mapping[str, Level]  # by the blocks' names
    budget: int | None
    lazy_logits: bool = False
    offloads: bool = False  # whether the saved tensors wait on the host
    peak: int | None = None  # as planned, once a step has been measured or simulated


@dataclass(frozen=True)
class GraphRequirements:
    """What the captured graphs need at once, where that is more than one unit."""

    stops: frozenset[frozenset[int]] = frozenset()  # units that one segment reads together
    gradients: int = 0  # bytes that are made before any of them can be reduced
    sums: bool = False  # whether micro-batches add up a unit's gradients before its reduction

    def __or__(self, other: "GraphRequirements") -> "GraphRequirements":
        gradients = max(self.gradients, other.gradients)
        return GraphRequirements(self.stops | other.stops, gradients, self.sums or other.sums)


class GradientTally:
    """Counts unreduced gradients, without the one copy of each that may linger."""

    def __init__(self, layout: Layout) -> None:
        self.nbytes = 0
        self._layout = layout
        self._copies: Counter[int] = Counter()

    def add(self, params: Iterable[int]) -> None:
        for param in params:
            self._copies[param] += 1
            self.nbytes += self._top_copy(param)

    def remove(self, params: Iterable[int]) -> None:
        for param in params:
            # A gradient that is one of the graph's inputs was never added.
            if self._copies[param]:
                self.nbytes -= self._top_copy(param)
                self._copies[param] -= 1

    def _top_copy(self, param: int) -> int:
        spec = self._layout.specs[param]
        lingers = self._layout.units[spec.unit].scattered and self._copies[param] == 1
        return 0 if lingers else spec.nbytes


def smallest_budget(budgets: Iterable[int | None]) -> int | None:
    """Return the one that takes least. A plan without a budget takes more than only that of 0."""
    return min(budgets, key=lambda budget: 0.5 if budget is None else budget)


def widening(layout: Layout) -> float:
    """Return how many times a gradient's bytes its sum takes at most."""
    return max((spec.grad_dtype.itemsize / spec.dtype.itemsize for spec in layout.specs), default=1)
