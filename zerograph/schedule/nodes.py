"""The nodes of a schedule.

Units and parameters are numbered by the layout. Other tensors are numbered values: the
schedule's inputs come first, then each compute node's outputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

Direction = Literal["forward", "backward"]

# A kernel takes its values and then its weights in one list, which it may clear.
Kernel = Callable[[list[Any]], Sequence[Any]]


@dataclass(frozen=True)
class AllGather:
    """Start gathering a unit, unless it is here or on its way."""

    op: ClassVar[str] = "all_gather"
    unit: int


@dataclass(frozen=True)
class Wait:
    """Wait until a unit's weights are whole."""

    op: ClassVar[str] = "wait"
    unit: int


@dataclass(frozen=True)
class Release:
    """Give a unit's buffer back."""

    op: ClassVar[str] = "release"
    unit: int


@dataclass(frozen=True)
class Compute:
    """Run one segment."""

    op: ClassVar[str] = "compute"
    weights: tuple[int, ...]
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    kernel: Kernel | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class ReduceScatter:
    """Start averaging the gradients in `inputs` into the shards of `params`.

    A partial one waits for the rest of its unit's gradients, which other code produces.
    Parameters that are not sharded are all-reduced.
    """

    op: ClassVar[str] = "reduce_scatter"
    unit: int
    params: tuple[int, ...]
    inputs: tuple[int, ...] = ()
    partial: bool = False


@dataclass(frozen=True)
class WaitReductions:
    """Wait for the reductions under way, and add their results to `p.grad`."""

    op: ClassVar[str] = "wait_reductions"


@dataclass(frozen=True)
class HandOver:
    """Leave gathered units and running reductions to whatever runs next.

    The next graph or eager unit releases what it does not need. The end of the backward waits
    for the reductions and releases everything.
    """

    op: ClassVar[str] = "hand_over"
    units: tuple[int, ...] = ()
    reductions: tuple[int, ...] = ()


Node = AllGather | Wait | Release | Compute | ReduceScatter | WaitReductions | HandOver


@dataclass(frozen=True)
class Constant:
    """A result that no node computes."""

    value: Any


@dataclass(frozen=True)
class Schedule:
    """The ordered nodes of one graph's forward or backward."""

    direction: Direction
    nodes: tuple[Node, ...]
    input_count: int = 0
    results: tuple[int | Constant, ...] = ()
    gradients: frozenset[int] = frozenset()  # the parameters that the graph has gradients for
