"""The nodes of a schedule.

Units and parameters are numbered by the layout. Other tensors are numbered values: the
schedule's inputs come first, then each compute node's outputs.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from zerograph.schedule.plan import Plan
from zerograph.sharding.mesh import Algorithm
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
    growth: Formula = 0  # the bytes that the activations have grown by at its end
    recomputed: Formula | None = None  # the FLOPs that repeat the forward's, if any op does
    saved_inputs: Formula = 0  # the bytes of a forward's growth that are its graph's inputs
    sent: Formula = 0  # the bytes sent in the model's own collectives, as of tensor parallelism
    expert_bytes: Formula = 0  # the bytes that its grouped products move in the device's memory
    expert_products: Formula = 0  # how many products of one expert each they consist of


class Node:
    """A node of a forward or a backward. `op` is its name in dumps and in the profiler."""

    op: ClassVar[str]


@dataclass(frozen=True)
class AllGather(Node):
    """Start gathering a unit."""

    op = "all_gather"
    unit: int
    algorithm: Algorithm | None = None  # until `choose_collectives` has run
    via: str = ""  # the algorithm in words, unless it is a plain all-gather between all ranks


@dataclass(frozen=True)
class Wait(Node):
    """Wait until a unit's weights are whole."""

    op = "wait"
    unit: int


@dataclass(frozen=True)
class Release(Node):
    """Give a unit's buffer back."""

    op = "release"
    unit: int


@dataclass(frozen=True)
class Compute(Node):
    """Run one segment of a graph, or in a schedule all the compute of one use of a unit.

    It makes a gradient, or a term of one, for each parameter in `gradients`. It adds up the
    terms in `absorbs`, which earlier segments made. The outputs at the places in `products` are
    gradients that it can add to their waiting sums itself. In a schedule it runs once for each
    of its `micro_batches`, whose gradients add up in one sum.
    """

    op = "compute"
    weights: tuple[int, ...]
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    gradients: tuple[int, ...] = ()
    absorbs: tuple[int, ...] = ()
    micro_batches: int = 1
    products: tuple[int, ...] = field(default=(), compare=False, repr=False)
    kernel: Kernel | None = field(default=None, compare=False, repr=False)
    cost: Callable[[], Cost] = field(default=Cost, compare=False, repr=False)


@dataclass(frozen=True)
class ReduceScatter(Node):
    """Start averaging `inputs` into the shards of `params`. Unsharded ones are all-reduced."""

    op = "reduce_scatter"
    unit: int
    params: tuple[int, ...]
    inputs: tuple[int, ...] = ()
    algorithm: Algorithm | None = None
    via: str = ""


@dataclass(frozen=True)
class Accumulate(Node):
    """Add the gradients in `inputs` to this rank's unreduced sums, as more micro-steps follow."""

    op = "postpone"
    unit: int
    params: tuple[int, ...]
    inputs: tuple[int, ...] = ()


@dataclass(frozen=True)
class AddToBucket(Node):
    """Put a graph's gradients into their unit's bucket, where the schedule's nodes find them."""

    op = "add_to_bucket"
    unit: int
    params: tuple[int, ...]
    inputs: tuple[int, ...] = ()


@dataclass(frozen=True)
class WaitReductions(Node):
    """Wait for the reductions under way, or for one unit's, and add the results to `p.grad`."""

    op = "wait_reductions"
    unit: int | None = None


@dataclass(frozen=True)
class HandOver(Node):
    """End with these units gathered and these reductions running.

    A forward leaves the units to its backward. Otherwise `adapt_to_start` replaces this node with
    their releases and waits.
    """

    op = "hand_over"
    units: tuple[int, ...] = ()
    reductions: tuple[int, ...] = ()


# So many offloads of activations run at a time. A backward finds their sources on the device.
LEAVING = 2


@dataclass(frozen=True)
class Copy(Node):
    """Moves a unit's weights or gradients, the activations in `inputs`, or a portion's state."""

    what: Literal["weights", "gradients", "activations", "state"]
    unit: int | None = None
    inputs: tuple[int, ...] = ()
    nbytes: Formula = 0
    portion: int = 0


class Offload(Copy):
    """Start moving something off the device."""

    op = "offload"


class Reload(Copy):
    """Start bringing something to where it is used. A unit's gather waits for its weights."""

    op = "reload"


class WaitReload(Copy):
    """Wait for a `Reload` of activations or of optimizer state."""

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


@dataclass(frozen=True)
class Constant:
    """A result that no node computes."""

    value: Any


class Start(NamedTuple):
    """The state in which a forward or a backward begins."""

    held: frozenset[int] = frozenset()  # the units that are gathered, or on their way
    arriving: frozenset[int] = frozenset()  # the held units whose gathers are in flight
    secondaries: frozenset[int] = frozenset()  # the units that have hpZ's secondary shards
    postponing: bool = False  # whether more micro-steps follow this backward
    backward_follows: bool = False  # whether a backward follows this forward
    micro_batches: int = 1  # how many micro-batches pass each unit together


@dataclass(frozen=True)
class Schedule:
    """The ordered nodes of a whole forward or backward, with one `Compute` for each unit's use."""

    direction: Direction
    plan: Plan
    nodes: tuple[Node, ...]
    input_count: int = 0
    results: tuple[int | Constant, ...] = ()
    gradients: frozenset[int] = frozenset()  # the parameters that get a gradient
    start: Start = field(default_factory=Start)

    @functools.cached_property
    def between_computes(self) -> tuple[tuple[Node, ...], ...]:
        """The nodes before the first `Compute`, between each two, and after the last."""
        runs: list[list[Node]] = [[]]
        for node in self.nodes:
            if isinstance(node, Compute):
                runs.append([])
            else:
                runs[-1].append(node)
        return tuple(map(tuple, runs))


@dataclass(frozen=True, eq=False)
class Segments:
    """The compute of one captured graph, which runs at the `Compute` nodes of a schedule.

    It has no collective, and so depends on no plan and may differ between ranks. Beside its
    segments, it has `AddToBucket` nodes and the copies of its own activations.
    """

    direction: Direction
    nodes: tuple[Node, ...]
    input_count: int = 0
    results: tuple[int | Constant, ...] = ()

    @functools.cached_property
    def last_uses(self) -> tuple[frozenset[int], ...]:
        """For each node, the values that are not needed after it."""
        live = {result for result in self.results if isinstance(result, int)}
        dying = []
        for node in reversed(self.nodes):
            used = frozenset(getattr(node, "inputs", ()))
            dying.append(used - live)
            live |= used
        return tuple(reversed(dying))

    @functools.cached_property
    def values_used(self) -> frozenset[int]:
        returned = (result for result in self.results if isinstance(result, int))
        return frozenset(returned).union(*self.last_uses)

    @functools.cached_property
    def inputs_used(self) -> tuple[int, ...]:
        return tuple(sorted(value for value in self.values_used if value < self.input_count))

    @functools.cached_property
    def last_terms(self) -> dict[int, Compute]:
        """For each parameter, the segment that computes the last term of its gradient."""
        segments = (node for node in self.nodes if isinstance(node, Compute))
        return {param: segment for segment in segments for param in segment.gradients}

    @functools.cached_property
    def gradient_of(self) -> dict[int, int]:
        """For each value that is a gradient, its parameter."""
        return {
            value: param
            for node in self.nodes
            if isinstance(node, AddToBucket)
            for value, param in zip(node.inputs, node.params, strict=True)
        }


class EagerRead(NamedTuple):
    """Code outside a graph read a unit."""

    unit: int


class EagerGradients(NamedTuple):
    """Code outside a graph made these gradients of a unit."""

    unit: int
    params: tuple[int, ...]


# What the model's code does in a forward or a backward is a sequence of pieces.
Piece = Segments | EagerRead | EagerGradients
