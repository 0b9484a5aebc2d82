"""Runs the schedule of a forward or a backward, in step with the model's code.

The model's code decides when compute runs, whether it is a captured graph or eager. Before it uses
a unit, it calls the `Executor`, which runs the schedule's nodes up to the matching `Compute`. If
the schedule has another unit there, the rank leaves it, and `DynamicPath` supplies the nodes.

Training runs this class on tensors (tensor_executor.py), and the cost model runs it on their sizes
(analysis/simulation.py).
"""

import contextlib
import functools
import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from zerograph.errors import ScheduleError
from zerograph.schedule.nodes import (
    Accumulate,
    AddToBucket,
    AllGather,
    Compute,
    Copy,
    Direction,
    EagerGradients,
    EagerRead,
    HandOver,
    Node,
    Offload,
    Piece,
    ReduceScatter,
    Release,
    Reload,
    Schedule,
    Segments,
    Start,
    Wait,
    WaitReductions,
)
from zerograph.schedule.order import ExecutionOrder, continues, units_of
from zerograph.schedule.plan import Plan
from zerograph.sharding.layout import Layout
from zerograph.sharding.mesh import Algorithm


class Schedules(Protocol):
    """The verified schedules of one plan. The planner's `Scheduler` makes them."""

    plan: Plan
    trainable: frozenset[int]

    def guess(self, direction: Direction, scope: frozenset[int] | None = ...) -> ExecutionOrder: ...

    def planned(self, order: ExecutionOrder) -> Schedule: ...

    def schedule(self, order: ExecutionOrder, start: Start) -> Schedule: ...

    def gathers(self, units: tuple[int, ...]) -> Schedule: ...


class Weights(Protocol):
    """The `Gatherer`, or the cost model's stand-in for it."""

    held: dict[int, Any]  # the units that are gathered, or on their way

    @property
    def secondaries(self) -> Collection[int]:
        """The units that have hpZ's secondary shards."""

    def arriving(self) -> Iterable[int]:
        """List the units whose gathers have not been waited for."""

    def is_whole(self, unit: int) -> bool:
        """Whether the unit is gathered and waited for."""

    def reload(self, unit: int) -> None: ...

    def start(self, unit: int, algorithm: Algorithm) -> None: ...

    def wait(self, unit: int) -> object: ...

    def release(self, unit: int) -> None: ...


class Gradients(Protocol):
    """The `Reducer`, or the cost model's stand-in for it."""

    postponing: bool  # whether more micro-steps follow the running backward
    buckets: dict[int, dict[int, Any]]  # the gradients that no node has taken, by unit

    def running(self) -> Sequence[tuple[int, Collection[int]]]:
        """List the unit and the parameters of each reduction under way."""

    def add(self, unit: int, gradients: Mapping[int, Any]) -> None: ...

    def reduce(self, unit: int, algorithm: Algorithm) -> None: ...

    def accumulate(self, unit: int) -> None: ...

    def sum(self, unit: int) -> None: ...

    def wait_for(self, unit: int | None) -> None: ...

    def offload(self) -> None: ...


class Departure(NamedTuple):
    """Where a rank left its schedule: the units that it used, and those that were planned.

    The first are empty if the model's code ended early, and the second if the schedule did.
    """

    used: frozenset[int]
    planned: frozenset[int]

    def describe(self, layout: Layout) -> str:
        """Say what happened, in words that can follow 'the forward' or 'the backward'."""
        used, planned = (
            " and ".join(f"'{layout.units[unit].name}'" for unit in sorted(units)) for units in self
        )
        if used == planned:
            return f"read the weights of {used}, which were not gathered"
        did = f"used {used}" if used else "ended"
        return f"{did} where the schedule {f'has {planned}' if planned else 'ends'}"


class Executor(ABC):
    """One model's position in the schedule of the running forward or backward."""

    def __init__(
        self, layout: Layout, weights: Weights, gradients: Gradients, schedules: Schedules
    ) -> None:
        self.layout, self.weights, self.gradients = layout, weights, gradients
        self.schedules = schedules
        self.pieces: list[Piece] = []  # what the model's code has done since `begin`
        self.departure: Departure | None = None  # where this rank left the schedule, if it has
        self.is_exact = False  # whether every node so far has done just what the schedule says
        self._order = schedules.guess("forward")
        self._schedule: Schedule | None = None
        self._position = -1
        self._sums = False  # whether several micro-batches add to each gradient
        self._dynamic: DynamicPath | None = None
        # Whether the other ranks count on this one for all remaining collectives of the schedule.
        self._has_announced_all = False

    def begin(
        self, order: ExecutionOrder, *, backward_follows: bool = False, micro_batches: int = 1
    ) -> None:
        """Start on the schedule for this order, which so many micro-batches may share."""
        start = Start(
            frozenset(self.weights.held),
            frozenset(self.weights.arriving()),
            frozenset(self.weights.secondaries),
            order.direction == "backward" and self.gradients.postponing,
            backward_follows,
            micro_batches,
        )
        self._order, self._schedule = order, self.schedules.schedule(order, start)
        self._sums = micro_batches > 1 and bool(self._schedule.gradients)
        self._position, self._dynamic, self._has_announced_all = -1, None, False
        self.pieces, self.departure, self.is_exact = [], None, True

    def gather_all(self, units: Iterable[int]) -> None:
        """Start these all-gathers, as stages 1 and 2 do ahead of a forward."""
        nodes = self.schedules.gathers(tuple(sorted(units))).nodes
        self._announce(nodes, ())
        self._run(nodes)

    def run_graph(self, graph: Segments, values: dict[int, Any]) -> None:
        """Run a captured graph's segments, each at its place in the schedule."""
        self.pieces.append(graph)
        for node, last_uses in zip(graph.nodes, graph.last_uses, strict=True):
            if isinstance(node, Compute):
                self._turn_to(*units_of(self.layout, node))
                with self._range(node):
                    self._compute(graph, node, values, last_uses)
            elif isinstance(node, AddToBucket):
                terms = dict(zip(node.params, take(values, node.inputs, last_uses), strict=True))
                self._add(node.unit, terms)
            elif isinstance(node, Copy):
                with self._range(node):
                    self._copy_activations(node, values)
            else:
                raise ScheduleError(f"A graph cannot run {node!r}.")

    def read(self, unit: int) -> None:
        """Make a unit's weights ready for eager code."""
        if not self.pieces or self.pieces[-1] != EagerRead(unit):
            self.pieces.append(EagerRead(unit))
        self._turn_to(frozenset([unit]) - self.layout.packed_units, frozenset([unit]))

    def add_gradients(self, unit: int, gradients: dict[int, Any]) -> None:
        self.pieces.append(EagerGradients(unit, tuple(gradients)))
        self._add(unit, gradients)

    def finish_reductions(self) -> None:
        """Reduce or accumulate all that is in the buckets now, and wait for it."""
        self.is_exact &= not self.gradients.buckets
        self._run(self._dynamic_path().empty_buckets())

    def end(self, *, keep_weights: bool = False) -> None:
        """Run the rest of the schedule. On the dynamic path, finish whatever is open."""
        if self._schedule is not None and self._position == len(self._order.uses) - 1:
            self._advance()
        else:
            self._depart(frozenset())
        self.leave()
        if self.gradients.buckets or self.gradients.running():
            self.finish_reductions()
        if not keep_weights:
            self.release_all()

    def release_all(self) -> None:
        """Release all units but the resident ones."""
        if not self.weights.held.keys() <= self.schedules.plan.resident:
            self._run(self._dynamic_path().release())

    def leave(self) -> None:
        """Take the dynamic path until the next `begin`."""
        self._schedule = self._dynamic = None

    def _turn_to(self, units: frozenset[int], reads: frozenset[int]) -> None:
        if self._follows(units, adds_to_bucket=False):
            if not (missing := frozenset(itertools.filterfalse(self.weights.is_whole, reads))):
                return
            self.departure = self.departure or Departure(missing, missing)
            self._depart(missing)
        self._run(self._dynamic_path().read(reads))

    def _add(self, unit: int, gradients: dict[int, Any]) -> None:
        """Move these gradients into the unit's bucket, which leaves the dict empty."""
        units = frozenset([unit]) - self.layout.packed_units
        is_due = self._follows(units, adds_to_bucket=True) and not self.layout.units[unit].scattered
        if is_due and self._order.uses[self._position].finished.isdisjoint(gradients):
            self._depart(units)
        if self._schedule is None:
            self._run(self._dynamic_path().before_gradients(unit))
        self.gradients.add(unit, self._wanted(gradients))
        gradients.clear()
        if self._schedule is None:
            self._run(self._dynamic_path().after_gradients(unit))
        if self._sums and unit in self.gradients.buckets:
            self.gradients.sum(unit)

    def _follows(self, units: frozenset[int], adds_to_bucket: bool) -> bool:
        """Run the nodes up to the use of these units, and return whether the schedule has one."""
        if self._schedule is None:
            return False
        # A rank that has announced all owes the collectives of the uses that it skips.
        uses, position = self._order.uses, self._position
        end = len(uses) if self._has_announced_all else min(position + 2, len(uses))
        for target in range(max(0, position), end):
            if not units or continues(uses[target], units, adds_to_bucket):
                if target > position + 1:
                    self._note_departure(units)
                for _ in range(position, target):
                    self._advance()
                return True
        self._depart(units)
        return False

    def _advance(self) -> None:
        """Run the nodes between this `Compute` and the next."""
        assert self._schedule is not None
        self._position += 1
        runs = self._schedule.between_computes
        nodes = runs[self._position]
        for node in nodes:
            if isinstance(node, ReduceScatter | Accumulate):
                bucket = self.gradients.buckets.get(node.unit, {})
                self.is_exact &= bucket.keys() == set(node.params)
        if not self._has_announced_all:
            later = (node for run in runs[self._position + 1 :] for node in run)
            self._has_announced_all = self._announce(nodes, later)
        self._run(nodes)

    def _note_departure(self, units: frozenset[int]) -> None:
        following = self._order.uses[self._position + 1 :][:1]
        planned = following[0].units if following else frozenset()
        self.departure, self.is_exact = self.departure or Departure(units, planned), False

    def _depart(self, units: frozenset[int]) -> None:
        if self._schedule is not None:
            self._note_departure(units)
            self.leave()
            self._run(self._dynamic_path().before_gradients(None))

    def _dynamic_path(self) -> "DynamicPath":
        if self._dynamic is None:
            guess = self.schedules.planned(self.schedules.guess(self._order.direction))
            trainable = self.schedules.trainable
            self._dynamic = DynamicPath(self.layout, guess, trainable, self.weights, self.gradients)
        return self._dynamic

    def _run(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            with self._range(node):
                self._run_node(node)

    def _run_node(self, node: Node) -> None:
        match node:
            case AllGather(unit, algorithm) if algorithm:
                self.weights.start(unit, algorithm)
            # The model's code may have released units itself, as `offload_states` does.
            case Wait(unit) | Release(unit) if unit not in self.weights.held:
                pass
            case Wait(unit):
                self.weights.wait(unit)
            case Release(unit):
                self.weights.release(unit)
            case ReduceScatter(unit, algorithm=algorithm) if algorithm:
                self.gradients.reduce(unit, algorithm)
            case WaitReductions(unit):
                self.gradients.wait_for(unit)
            case Accumulate(unit):
                self.gradients.accumulate(unit)
            case Reload("weights", int(unit)):
                self.weights.reload(unit)
            case Offload("gradients"):
                self.gradients.offload()
            case HandOver():
                pass
            case _:
                raise ScheduleError(f"The executor cannot run {node!r}.")

    @abstractmethod
    def _compute(
        self, graph: Segments, node: Compute, values: dict[int, Any], last_uses: Collection[int]
    ) -> None:
        """Run a segment, and add its outputs to `values`."""

    @abstractmethod
    def _copy_activations(self, node: Copy, values: dict[int, Any]) -> None:
        """Offload, reload or wait for the node's inputs."""

    def _announce(self, nodes: Sequence[Node], later: Iterable[Node]) -> bool:
        """Tell the other ranks of these nodes' collectives, and return whether also of `later`."""
        return False

    def _wanted(self, gradients: dict[int, Any]) -> dict[int, Any]:
        """Return those of the gradients that the running backward asks for."""
        return gradients

    def _range(self, node: Node) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()


def take(values: dict[int, Any], numbers: Iterable[int], last_uses: Iterable[int]) -> list[Any]:
    """Return these values, and drop those that nothing else needs."""
    taken = [values[number] for number in numbers]
    for number in last_uses:
        del values[number]
    return taken


class _Window(NamedTuple):
    """What the schedule for the module tree holds while it computes with one unit."""

    previous: int | None  # the unit before
    held: tuple[int, ...] = ()
    reloading: tuple[int, ...] = ()


@dataclass(eq=False)
class DynamicPath:
    """Makes up the nodes for a rank that has left its schedule. Each must run before the next.

    They follow from what is gathered and what is in the buckets. It prefetches in the order of the
    module tree, and stays within the same memory budget as the schedule.
    """

    layout: Layout
    guess: Schedule  # the schedule for the order of the module tree
    trainable: frozenset[int]
    weights: Weights
    gradients: Gradients
    entered: set[int] = field(default_factory=set)  # the units read since their all-gathers
    current: int | None = None  # the unit that has moved the window last

    def read(self, reads: frozenset[int]) -> Iterator[Node]:
        """Gather these units and those that probably follow, release others, and wait."""
        held, units = self.weights.held, sorted(reads - self.layout.packed_units)
        yield from self._gather(sorted(reads & self.layout.packed_units))
        # Only the first read after a gather moves the window. So two units that are read in turn
        # both stay, and the number of reads may differ between ranks.
        if any(unit not in self.entered or unit not in held for unit in units):
            windows = self._windows.get(units[-1]) or [_Window(None)]
            window = next((w for w in windows if w.previous == self.current), windows[0])
            wanted = dict.fromkeys([*units, *window.held])
            yield from self.release(but=wanted)
            yield from self._gather(wanted)
            yield from (Reload("weights", unit) for unit in window.reloading if self._reloads(unit))
            self.entered.update(units)
            self.current = units[-1]
        yield from (Wait(unit) for unit in sorted(reads) if not self.weights.is_whole(unit))

    def release(self, but: Collection[int] = ()) -> Iterator[Node]:
        """Release all units but these and the resident ones."""
        for unit in sorted(self.weights.held.keys() - but - self.guess.plan.resident):
            self.entered.discard(unit)
            if not self.weights.is_whole(unit):
                yield Wait(unit)
            yield Release(unit)

    def before_gradients(self, unit: int | None) -> Iterator[Node]:
        """Send the buckets from which the backward has moved on."""
        units = self.layout.units
        if unit is None or not units[unit].scattered:
            for other in list(self.gradients.buckets):
                if other != unit and not units[other].scattered:
                    yield from self._send(other)

    def after_gradients(self, unit: int) -> Iterator[Node]:
        """Send the unit's bucket if it is full, or if the budget has no room for it to wait."""
        members, bucket = self.layout.units[unit], self.gradients.buckets.get(unit)
        if members.scattered or not bucket:
            return
        is_full = self.trainable.intersection(members.params) <= bucket.keys()
        if is_full or not self.guess.plan.overlap:
            yield from self._send(unit)
        elif self.guess.plan.budget is not None:
            # The bucket takes the place that the budget has for a running reduction.
            yield from self._wait()

    def empty_buckets(self) -> Iterator[Node]:
        """Send all that is left, and wait for it."""
        for unit in sorted(self.gradients.buckets):
            yield from self._send(unit)
        yield from self._wait()

    def _gather(self, units: Iterable[int]) -> Iterator[Node]:
        for unit in units:
            if self._reloads(unit):
                yield Reload("weights", unit)
            if unit not in self.weights.held:
                sharding = self.layout.units[unit].sharding
                yield AllGather(unit, sharding.gather_algorithm(unit in self.weights.secondaries))

    def _reloads(self, unit: int) -> bool:
        is_here = unit in self.weights.held or unit in self.weights.secondaries
        return not is_here and self.layout.has_offloaded_shards(unit)

    def _send(self, unit: int) -> Iterator[Node]:
        params, sharding = tuple(self.gradients.buckets[unit]), self.layout.units[unit].sharding
        yield from self._wait()
        if self.gradients.postponing and unit in self.guess.plan.postponed:
            yield Accumulate(unit, params)
        else:
            yield ReduceScatter(unit, params, algorithm=sharding.reduction_algorithm)
        if not self.guess.plan.overlap:
            yield from self._wait()

    def _wait(self) -> Iterator[Node]:
        for unit, params in self.gradients.running():
            yield WaitReductions(unit)
            if self.layout.has_offloaded_gradients(params):
                yield Offload("gradients", unit)

    @functools.cached_property
    def _windows(self) -> dict[int, list[_Window]]:
        windows = defaultdict(list)
        held: dict[int, None] = {}
        reloading: dict[int, None] = {}
        previous = None
        for node in self.guess.nodes:
            if isinstance(node, AllGather):
                held.update({} if node.unit in self.layout.packed_units else {node.unit: None})
                reloading.pop(node.unit, None)
            elif isinstance(node, Reload) and node.unit is not None:
                reloading[node.unit] = None
            elif isinstance(node, Release):
                held.pop(node.unit, None)
            elif isinstance(node, Compute) and node.weights:
                unit = self.layout.specs[node.weights[0]].unit
                windows[unit].append(_Window(previous, tuple(held), tuple(reloading)))
                # Resident units pile up, so a window leaves out those that came before its own.
                if unit in self.guess.plan.resident:
                    held.pop(unit, None)
                previous = unit
        return windows
