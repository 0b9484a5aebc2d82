"""The nodes of a schedule.

Units and parameters are numbered by the layout. Other tensors are numbered values: the
schedule's inputs come first, then each compute node's outputs.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from zerograph.schedule.plan import Plan
from zerograph.sharding.portions import Portion

Direction = Literal["forward", "backward"]

# A kernel takes its values and then its weights in one list, which it may clear.
Kernel = Callable[[list[Any]], Sequence[Any]]

# A number, or a sympy expression in the world size, the batch and the sequence.
Formula = Any


class Cost(NamedTuple):
    """What a segment takes. Bytes count from what was allocated at its start."""

    flops: Formula = 0
    peaks: tuple[Formula, ...] = ()  # the candidates for its highest point
    growth: Formula = 0  # of the activations, by its end


@dataclass(frozen=True)
class AllGather:
    """Start gathering a unit, unless it is here or on its way."""

    op: ClassVar[str] = "all_gather"
    unit: int
    via: str = ""  # how it travels, if not plainly between all ranks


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
    """Run one segment.

    It makes a gradient, or a term of one, for each parameter in `gradients`. It adds up the
    terms in `absorbs`, which earlier segments made. The outputs at the places in `products` are
    gradients that it can add to their waiting sums itself.
    """

    op: ClassVar[str] = "compute"
    weights: tuple[int, ...]
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    gradients: tuple[int, ...] = ()
    absorbs: tuple[int, ...] = ()
    products: tuple[int, ...] = field(default=(), compare=False, repr=False)
    kernel: Kernel | None = field(default=None, compare=False, repr=False)
    cost: Callable[[], Cost] = field(default=Cost, compare=False, repr=False)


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
    via: str = ""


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


# So many offloads of activations run at a time. A backward finds their sources on the device.
LEAVING = 2


@dataclass(frozen=True)
class Copy:
    """Of a unit's `weights`, of the `activations` in `inputs`, or of a portion's `state`."""

    op: ClassVar[str]
    what: Literal["weights", "activations", "state"]
    unit: int | None = None
    inputs: tuple[int, ...] = ()
    nbytes: Formula = 0
    portion: int = 0


class Offload(Copy):
    """Start moving something off the device. A gradient follows its reduction by itself."""

    op = "offload"


class Reload(Copy):
    """Start bringing something to where it is used. A unit's gather waits for its weights."""

    op = "reload"


class WaitReload(Copy):
    """Wait until it is there."""

    op = "wait_reload"


@dataclass(frozen=True)
class Update:
    """Take the optimizer's step on one portion."""

    op: ClassVar[str] = "update"
    unit: int
    portion: int


class UpdateSchedule(NamedTuple):
    """The ordered nodes of an optimizer step on the offloaded parameters."""

    portions: tuple[Portion, ...] = ()
    nodes: tuple[Reload | WaitReload | Update | Offload, ...] = ()


Node = (
    AllGather
    | Wait
    | Release
    | Compute
    | ReduceScatter
    | WaitReductions
    | HandOver
    | Offload
    | Reload
    | WaitReload
)


@dataclass(frozen=True)
class Constant:
    """A result that no node computes."""

    value: Any


@dataclass(frozen=True)
class Schedule:
    """The ordered nodes of one graph's forward or backward."""

    direction: Direction
    plan: Plan
    nodes: tuple[Node, ...]
    input_count: int = 0
    results: tuple[int | Constant, ...] = ()
    gradients: frozenset[int] = frozenset()  # the parameters that the graph has gradients for
    source: Any = field(default=None, compare=False, repr=False)  # what it was planned from

    @functools.cached_property
    def opening(self) -> tuple[tuple[int, ...], bool]:
        """The units that are gathered ahead of the first release, and whether there is one."""
        units: list[int] = []
        for node in self.nodes:
            if isinstance(node, Release):
                return tuple(units), True
            if isinstance(node, AllGather) and node.unit not in self.plan.resident:
                units.append(node.unit)
        return tuple(units), False


class EagerRead(NamedTuple):
    """Code outside a graph read a unit."""

    unit: int


class EagerGradients(NamedTuple):
    """Code outside a graph made these gradients of a unit."""

    unit: int
    params: tuple[int, ...]


# A forward or a backward is a sequence of these.
Piece = Schedule | EagerRead | EagerGradients
