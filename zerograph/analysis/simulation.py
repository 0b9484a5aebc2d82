"""Runs one optimizer step on the training's own executor, with sizes in place of tensors."""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch

from zerograph.analysis import formulas
from zerograph.analysis.formulas import Point
from zerograph.analysis.memory_tracker import MemoryTracker, PoolModel
from zerograph.config import Config
from zerograph.runtime.executor import Departure, Executor, Schedules
from zerograph.schedule.nodes import (
    LEAVING,
    Accumulate,
    AllGather,
    Compute,
    Copy,
    Direction,
    EagerGradients,
    EagerRead,
    Formula,
    Offload,
    Piece,
    ReduceScatter,
    Release,
    Reload,
    Segments,
    Update,
    UpdateSchedule,
    Wait,
    WaitReductions,
    WaitReload,
)
from zerograph.schedule.order import ExecutionOrder
from zerograph.schedule.plan import Plan
from zerograph.sharding.backend_traits import BackendTraits, gather_buffers
from zerograph.sharding.footprint import ADAMW, OptimizerFootprint
from zerograph.sharding.layout import Layout, Tier
from zerograph.sharding.mesh import Algorithm
from zerograph.sharding.portions import STAGED


@dataclass(frozen=True)
class Job:
    """One rank's model, and what a micro-step of it runs."""

    config: Config
    layout: Layout
    traits: BackendTraits
    trainable: frozenset[int]
    pieces: Mapping[Direction, Sequence[Piece]]
    orders: Mapping[Direction, ExecutionOrder]
    schedules: Schedules
    optimizer_states: OptimizerFootprint = ADAMW
    buffer_bytes: int = 0
    update: UpdateSchedule = field(default_factory=UpdateSchedule)
    group_size: int = 1  # how many micro-batches pass each block together
    repeats: int = 1  # for how many micro-batches each piece stands

    @property
    def plan(self) -> Plan:
        return self.schedules.plan


@dataclass(frozen=True)
class StepPart:
    """The forward or the backward of one micro-step or of several that are alike, or the update."""

    direction: str
    micro_step: int
    repeats: int


@dataclass(frozen=True)
class Event:
    """A node that has run, with what it took."""

    op: str
    phase: StepPart
    captured: bool = True
    unit: int | None = None
    params: tuple[int, ...] = ()
    sent: Formula = 0
    far: Formula = 0  # the sent bytes that leave the node
    crossing: Formula = 0  # this rank's share of what its node sends to others
    via: str = ""
    flops: Formula = 0
    recomputed: Formula | None = None  # the FLOPs that repeat the forward, if any op does
    what: str = ""  # the kind of tensor that a copy moves
    moved: Formula = 0  # the bytes copied to or from the host
    disk: Formula = 0  # the bytes read from or written to NVMe
    hidden: bool = False  # whether it runs beside the next step
    memory: Mapping[str, int] = field(default_factory=dict)


class Simulation(NamedTuple):
    """A step's events and memory, and where its forward or backward leaves the schedule."""

    events: list[Event]
    tracker: MemoryTracker
    departures: dict[Direction, Departure]


def simulate(job: Job, micro_steps: int, point: Point) -> Simulation:
    """Run a steady step, in which all micro-steps but the last run under `no_sync`."""
    rank, micro_steps = _Rank(job, point), -(-micro_steps // job.group_size)
    # Middle micro-steps are all alike, so one stands for them.
    starts = sorted({0, min(1, micro_steps - 1), micro_steps - 1})
    # The step before may have left kept units, idle buffers, and copies of frozen weights.
    has_frozen = len(job.trainable) < len(job.layout.specs)
    for _ in range(1 + bool(job.plan.kept or job.plan.budget is not None or has_frozen)):
        rank.begin_step()
        for start, end in zip(starts, [*starts[1:], micro_steps], strict=True):
            rank.micro_step(start, end - start, postponing=end < micro_steps)
        rank.phase = StepPart("update", micro_steps - 1, 1)
        rank.copies.update()
    return Simulation(rank.events, rank.tracker, rank.departures)


class _Rank(Executor):
    """The executor of the cost model, which notes an event for each node."""

    weights: "_Weights"
    gradients: "_Gradients"

    def __init__(self, job: Job, point: Point) -> None:
        self.job = job
        self.tracker = tracker = MemoryTracker(point)
        self.events: list[Event] = []
        self.departures: dict[Direction, Departure] = {}
        self.phase = StepPart("forward", 0, 1)
        self.captured = True
        self.copies = Copies(job, tracker, self.note)
        super().__init__(job.layout, _Weights(self), _Gradients(self), job.schedules)
        # The gradients that the running graph has computed, and not yet added to a bucket.
        self._computed: set[int] = set()
        # The forwards that a checkpoint repeats, with the bytes of the inputs that it keeps.
        graphs = (piece for piece in job.pieces["backward"] if isinstance(piece, Segments))
        self._repeated: dict[tuple[int, ...], list[Formula]] = {
            _computes_of(graph)[1]: [] for graph in graphs if graph.direction == "forward"
        }
        states = formulas.model_states(job.layout, job.config, job.trainable, job.optimizer_states)
        tracker.add("parameters", states["parameters"] + job.buffer_bytes)
        tracker.add("optimizer", states["optimizer"])
        tracker.add(
            "weights", formulas.secondary_bytes(job.layout) + formulas.mirror_bytes(job.layout)
        )

    def note(self, op: str, **fields: Formula) -> None:
        self.events.append(
            Event(op, self.phase, self.captured, memory=self.tracker.look(), **fields)
        )

    def begin_step(self) -> None:
        self.tracker.clear("gradients")
        self.gradients.reduced.clear()
        changed = {self.layout.specs[param].unit for param in self.job.trainable}
        self.weights.drop(changed)
        self.weights.secondaries -= changed
        self.copies.begin_step()
        self.events.clear()

    def micro_step(self, number: int, repeats: int, postponing: bool) -> None:
        job = self.job
        self.gradients.postponing = postponing
        self.phase = StepPart("forward", number, repeats)
        self.weights.drop(self.weights.held.keys() - job.plan.kept)
        if job.config.stage < 3:
            self.gather_all(self.layout.sharded_units - self.weights.held.keys())
        for direction, pieces in job.pieces.items():
            self.phase = StepPart(direction, number, repeats)
            backward_follows = direction == "forward" and bool(job.pieces["backward"])
            self.begin(
                job.orders[direction],
                backward_follows=backward_follows,
                micro_batches=job.group_size,
            )
            for piece in pieces:
                self.captured = isinstance(piece, Segments)
                if isinstance(piece, EagerRead):
                    self.read(piece.unit)
                elif isinstance(piece, EagerGradients):
                    self.add_gradients(piece.unit, dict.fromkeys(piece.params))
                else:
                    self._run_captured(piece)
            self.end(keep_weights=backward_follows)
            if self.departure is not None:
                self.departures[direction] = self.departure
            self.weights.drop_staged()
            self.weights.pool.trim()
        self.gradients.pool.trim()
        self.tracker.clear("activations")

    def _run_captured(self, graph: Segments) -> None:
        """Run a graph. A forward that a checkpoint will repeat keeps only its inputs."""
        computes, params = _computes_of(graph)
        is_repeated = graph.direction == "forward" and params in self._repeated
        if is_repeated and self.phase.direction == "backward" and self._repeated[params]:
            self.tracker.add("activations", self._repeated[params].pop(), times=-1)
        self.run_graph(graph, dict.fromkeys(graph.values_used))
        if is_repeated and self.phase.direction == "forward":
            costs = [compute.cost() for compute in computes]
            self._repeated[params].append(inputs := sum(cost.saved_inputs for cost in costs))
            self.tracker.add("activations", inputs - sum(cost.growth for cost in costs))

    def _compute(
        self, graph: Segments, node: Compute, values: dict[int, Any], last_uses: Collection[int]
    ) -> None:
        cost, repeats, tracker = node.cost(), self.job.repeats, self.tracker
        peak = max(cost.peaks, key=tracker.point, default=0)
        # The last micro-batch of a forward comes on top of the others, and the second of a backward
        # finds the first one's sums.
        before = 0 if repeats == 1 else (repeats - 1 if tracker.point(cost.growth) > 0 else 1)
        sums = self.gradients.missing_sums(node.gradients) if repeats > 1 else 0
        if sums + before * tracker.point(cost.growth) < 0:
            before = sums = 0
        tracker.add("activations", peak + before * cost.growth)
        tracker.add("unreduced", sums)
        recomputed = None if cost.recomputed is None else repeats * cost.recomputed
        flops, sent = repeats * cost.flops, repeats * cost.sent
        self.note(node.op, params=node.weights, flops=flops, recomputed=recomputed, sent=sent)
        tracker.add("unreduced", sums, times=-1)
        tracker.add("activations", peak + before * cost.growth, times=-1)
        tracker.add("activations", cost.growth, times=repeats)
        # Until its last term is there, a gradient counts as an activation.
        self._count_gradients(p for p in node.gradients if graph.last_terms[p] is node)

    def _copy_activations(self, node: Copy, values: dict[int, Any]) -> None:
        self.copies.activations(dataclasses.replace(node, nbytes=self.job.repeats * node.nbytes))

    def _wanted(self, gradients: dict[int, Any]) -> dict[int, Any]:
        self._count_gradients(gradients)
        self._computed -= gradients.keys()
        return gradients

    def _count_gradients(self, params: Iterable[int]) -> None:
        new = set(params) - self._computed
        self._computed |= new
        self.tracker.add("unreduced", 1, times=sum(self.layout.specs[p].nbytes for p in new))


def _computes_of(graph: Segments) -> tuple[list[Compute], tuple[int, ...]]:
    """Return a graph's segments, and the parameters that they read."""
    computes = [node for node in graph.nodes if isinstance(node, Compute)]
    return computes, tuple(param for compute in computes for param in compute.weights)


class _Reduction(NamedTuple):
    unit: int
    dtypes: Mapping[int, torch.dtype]  # each parameter's gradient dtype
    buffers: list[int]
    held: int  # the bytes of gradients that it reads


class _Gradients:
    """Stands in for the `Reducer`."""

    def __init__(self, rank: _Rank) -> None:
        job = self._job = rank.job
        self._rank, self._tracker, self._specs = rank, rank.tracker, job.layout.specs
        self.postponing = False
        self.buckets: dict[int, dict[int, None]] = {}
        # The parameters with a sharded gradient, and those with an unreduced sum.
        self.reduced: set[int] = set()
        self._unreduced: set[int] = set()
        # The parameters whose terms in the buckets have been added to their sums.
        self._summed: set[int] = set()
        self._running: list[_Reduction] = []
        # The parameters of the latest reduction, and those among them that had a gradient before.
        self._leaving: tuple[Collection[int], set[int]] = (), set()
        limit = None if job.plan.budget is None else job.plan.shares.transfers
        self.pool = PoolModel(rank.tracker, "transfers", limit)
        self._shard_bytes = functools.cache(
            lambda spec: formulas.shard_elements(job.layout, spec) * spec.grad_dtype.itemsize
        )

    def running(self) -> list[tuple[int, Collection[int]]]:
        return [(reduction.unit, reduction.dtypes) for reduction in self._running]

    def add(self, unit: int, gradients: Mapping[int, None]) -> None:
        bucket = self.buckets.setdefault(unit, {})
        if summed := (bucket.keys() & gradients.keys()) - self._summed:
            self._tracker.look()
            self._tracker.add("unreduced", 1, times=-sum(self._specs[p].nbytes for p in summed))
        self._summed -= gradients.keys()
        bucket.update(gradients)

    def missing_sums(self, params: Iterable[int]) -> int:
        """Return the bytes of the unreduced sums that these parameters do not have yet."""
        first = (self._specs[param] for param in params if param not in self._unreduced)
        return sum(spec.numel * spec.grad_dtype.itemsize for spec in first)

    def sum(self, unit: int) -> None:
        params = self.buckets[unit].keys() - self._summed
        terms = sum(self._specs[param].nbytes for param in params)
        self._tracker.add("unreduced", 1, times=self.missing_sums(params) - terms)
        self._unreduced |= params
        self._summed |= params

    def accumulate(self, unit: int) -> None:
        if params := tuple(sorted(self.buckets.get(unit, ()))):
            self._rank.note(Accumulate.op, unit=unit, params=params)
            self.sum(unit)
            self._summed -= self.buckets.pop(unit).keys()

    def reduce(self, unit: int, algorithm: Algorithm) -> None:
        if not (params := tuple(sorted(self.buckets.pop(unit, ())))):
            return
        specs, layout, traits = self._specs, self._job.layout, self._job.traits
        fresh = sum(specs[param].nbytes for param in params if param not in self._summed)
        self._summed -= set(params)
        dtypes = {
            p: specs[p].grad_dtype if p in self._unreduced else specs[p].dtype for p in params
        }
        buffers = list(map(self.pool.take, traits.reduction_buffers(layout, dtypes)))
        sent = formulas.reduction_bytes(layout, traits, dtypes)._asdict()
        via = layout.units[unit].sharding.reduction
        self._rank.note(ReduceScatter.op, unit=unit, params=params, via=via, **sent)
        # A gradient that was added to an unreduced sum, or copied into a buffer, is gone already.
        packed = layout.units[unit].single_message and algorithm == "plain"
        held = 0
        for param, dtype in dtypes.items():
            nbytes = specs[param].numel * dtype.itemsize
            fresh += nbytes if param in self._unreduced else 0
            read = specs[param].sharded and not (
                packed or traits.needs_staging(specs[param], dtype)
            )
            held += nbytes if param in self._unreduced or read else 0
        self._unreduced -= set(params)
        self._tracker.add("unreduced", 1, times=held - fresh)
        self._running.append(_Reduction(unit, dtypes, buffers, held))

    def wait_for(self, unit: int | None) -> None:
        while any(unit in (None, reduction.unit) for reduction in self._running):
            done = self._running.pop(0)
            for param in done.dtypes.keys() - self.reduced:
                if self._specs[param].placement.gradient == "device":
                    self._tracker.add("gradients", self._shard_bytes(self._specs[param]))
            self._rank.note(WaitReductions.op, unit=done.unit)
            self._leaving = done.dtypes, self.reduced & done.dtypes.keys()
            self.reduced.update(done.dtypes)
            self._tracker.add("unreduced", 1, times=-done.held)
            for size in done.buffers:
                self.pool.give_back(size)

    def offload(self) -> None:
        self._rank.copies.gradients(*self._leaving)
        self._leaving = (), set()


class _Weights:
    """Stands in for the `Gatherer`. It holds each gathered unit with the size of its buffer."""

    def __init__(self, rank: _Rank) -> None:
        job = self._job = rank.job
        self._rank = rank
        self.held: dict[int, int] = {}
        self.secondaries: set[int] = set()
        self._arriving: dict[int, list[int]] = {}  # with the sizes of its other buffers
        self._staged: dict[int, tuple[int, bool]] = {}  # with its buffer, and whether it copies
        self._allocated: set[int] = set()
        shares = job.plan.shares
        limit = None if job.plan.budget is None else shares.window + shares.messages
        self.pool = PoolModel(rank.tracker, "weights", limit)
        self._sent = functools.cache(
            functools.partial(formulas.gather_bytes, job.layout, job.traits)
        )

    def arriving(self) -> Iterable[int]:
        return self._arriving

    def is_whole(self, unit: int) -> bool:
        return unit in self.held and unit not in self._arriving

    def reload(self, unit: int) -> None:
        if unit not in self._staged:
            size = self._job.layout.staged_bytes(unit)
            self._staged[unit] = size and self.pool.take(size), self._rank.copies.weights(unit)

    def drop_staged(self) -> None:
        while self._staged:
            if size := self._staged.popitem()[1][0]:
                self.pool.give_back(size)

    def start(self, unit: int, algorithm: Algorithm) -> None:
        staged, copies = self._staged.pop(unit, (0, False))
        if copies:
            self._rank.note(WaitReload.op, what="weights", unit=unit)
        job, members = self._job, self._job.layout.units[unit]
        self.held[unit], self._arriving[unit] = 0, []
        if unit not in job.plan.resident:
            self.held[unit] = self.pool.take(members.nbytes)
        elif unit not in self._allocated and self._needs_buffer(unit):
            self._allocated.add(unit)
            self._rank.tracker.add("weights", members.nbytes)
        if unit in job.layout.sharded_units:
            from_secondary = algorithm == "hpz"
            messages = [] if from_secondary else gather_buffers(job.layout, unit)
            self._arriving[unit] = [staged, *map(self.pool.take, messages)]
            sent = self._sent(unit, from_secondary)._asdict()
            via = members.sharding.gather(first=not from_secondary)
            self._rank.note(AllGather.op, unit=unit, via=via, **sent)
            if members.sharding.secondary_group.size > 1:
                self.secondaries.add(unit)

    def wait(self, unit: int) -> None:
        if unit in self._job.layout.sharded_units:
            self._rank.note(Wait.op, unit=unit)
        self._arrive(unit)

    def release(self, unit: int) -> None:
        self.drop([unit])
        self._rank.note(Release.op, unit=unit)

    def drop(self, units: Iterable[int]) -> None:
        """Forget these units' weights, which are out of date."""
        for unit in sorted(self.held.keys() & set(units)):
            self._arrive(unit)
            if size := self.held.pop(unit):
                self.pool.give_back(size)

    def _arrive(self, unit: int) -> None:
        for size in filter(None, self._arriving.pop(unit, ())):
            self.pool.give_back(size)

    def _needs_buffer(self, unit: int) -> bool:
        job = self._job
        trained = job.trainable.intersection(job.layout.units[unit].params)
        specs = [job.layout.specs[param] for param in trained]
        return job.config.stage > 0 or any(spec.master_dtype != spec.dtype for spec in specs)


class Copies:
    """Notes the events of one rank's copies between the device, the host and NVMe."""

    def __init__(self, job: "Job", tracker: MemoryTracker, note: Callable[..., None]) -> None:
        self._job, self._specs, self._tracker, self._note = job, job.layout.specs, tracker, note
        self._leaving: deque[Formula] = deque()
        self._mirrored: set[int] = set()

    def begin_step(self) -> None:
        self._mirrored -= self._job.trainable

    def weights(self, unit: int) -> bool:
        """Note the reload for a gather, and return whether there is anything to copy."""
        params = set(self._job.layout.units[unit].params) - self._mirrored
        params = {param for param in params if self._specs[param].placement.master != "device"}
        self._mirrored |= {param for param in params if self._specs[param].placement.mirrored}
        moved = sum(self._specs[p].chunk * self._specs[p].dtype.itemsize for p in params)
        in_files = (param for param in params if self._specs[param].placement.master == "nvme")
        disk = sum(self._specs[param].chunk * self._master_size(param) for param in in_files)
        if params:
            self._note(Reload.op, what="weights", unit=unit, moved=moved, disk=disk)
        return bool(params)

    def gradients(self, params: Iterable[int], added_to: set[int]) -> None:
        """Note the offload of reduced gradients. One that is added to another travels in fp32."""
        specs = [(p in added_to, self._specs[p]) for p in params]
        moved = sum(
            spec.chunk * max(4 * adds, spec.grad_dtype.itemsize)
            for adds, spec in specs
            if spec.placement.gradient != "device"
        )
        if moved:
            self._note(Offload.op, what="gradients", unit=specs[0][1].unit, moved=moved)

    def activations(self, node: Copy) -> None:
        moved = 0 if isinstance(node, WaitReload) else node.nbytes
        if isinstance(node, Offload):
            self._leaving.append(node.nbytes)
            if len(self._leaving) > LEAVING:
                self._tracker.add("activations", self._leaving.popleft(), times=-1)
        elif isinstance(node, Reload) and self._leaving:
            # These activations have not left the device yet.
            self._tracker.add("activations", moved - self._leaving.pop())
            moved = 0
        elif isinstance(node, Reload):
            self._tracker.add("activations", moved)
        self._note(node.op, what=node.what, moved=moved)

    def update(self) -> None:
        job = self._job
        self._leaving.clear()
        if job.config.zenflow:
            self._zenflow()
            return
        sizes = []
        for _, placement, runs in job.update.portions:
            trained = (run for run in runs if run.param in job.trainable)
            each = sum((run.stop - run.start) * self._master_size(run.param) for run in trained)
            moments = job.optimizer_states.moments
            tiers: list[Tier] = [placement.master, *[placement.state] * moments]
            away = sum(tier != placement.gradient for tier in tiers)
            sizes.append(
                (each, each * away * (placement.gradient == "device"), each * tiers.count("nvme"))
            )
        staging = STAGED * max((moved for _, moved, _ in sizes), default=0)
        self._tracker.add("optimizer", staging)
        for node in job.update.nodes:
            trains, moved, disk = sizes[node.portion]
            if isinstance(node, Update) and trains:
                self._note(node.op, unit=node.unit)
            elif not isinstance(node, Update) and (moved or disk):
                amounts = {} if isinstance(node, WaitReload) else {"moved": moved, "disk": disk}
                self._note(node.op, what=node.what, unit=node.unit, **amounts)
        self._tracker.add("optimizer", staging, times=-1)

    def _zenflow(self) -> None:
        """Note ZenFlow's mean traffic. With `"auto"`, the host is taken to update at each step."""
        config, layout = self._job.config, self._job.layout
        share = sympy.Rational(
            1, interval if type(interval := config.update_interval) is int else 1
        )
        for unit, members in enumerate(layout.units):
            trained = (
                self._specs[param] for param in members.params if param in self._job.trainable
            )
            moved = sum(formulas.postponed_bytes(config, spec) for spec in trained)
            fields = {"unit": unit, "hidden": config.overlap_step}
            if moved:
                self._note(Offload.op, what="gradients", moved=moved, **fields)
                self._note(Reload.op, what="updates", moved=share * moved, **fields)

    def _master_size(self, param: int) -> int:
        spec = self._specs[param]
        return (spec.master_dtype if param in self._job.trainable else spec.dtype).itemsize
