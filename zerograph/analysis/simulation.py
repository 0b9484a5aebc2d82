"""Runs one optimizer step on the training's own executor, with sizes in place of tensors."""

import itertools
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy

from zerograph.analysis import formulas
from zerograph.analysis.assumptions import Assumptions
from zerograph.analysis.memory_tracker import MemoryTracker, PoolModel
from zerograph.config import Config
from zerograph.runtime.executor import Departure, Executor, Schedules
from zerograph.schedule import nodes
from zerograph.schedule.nodes import Compute, Direction, Formula, Offload, Reload, WaitReload
from zerograph.schedule.order import ExecutionOrder
from zerograph.schedule.plan import Plan
from zerograph.sharding.backend_traits import BackendTraits, gather_buffers
from zerograph.sharding.footprint import OptimizerFootprint
from zerograph.sharding.layout import Layout
from zerograph.sharding.mesh import Algorithm
from zerograph.sharding.portions import STAGED


@dataclass(frozen=True)
class Job:
    """One rank's model, and what a micro-step of it runs."""

    config: Config
    layout: Layout
    traits: BackendTraits
    trainable: frozenset[int]
    pieces: Mapping[Direction, Sequence[nodes.Piece]]
    orders: Mapping[Direction, ExecutionOrder]
    schedules: Schedules
    optimizer_states: OptimizerFootprint
    buffer_bytes: int
    update: nodes.UpdateSchedule
    group_size: int  # how many micro-batches pass each block together
    repeats: int  # for how many micro-batches each piece stands

    @property
    def plan(self) -> Plan:
        return self.schedules.plan

    def master_itemsize(self, param: int) -> int:
        spec = self.layout.specs[param]
        return (spec.master_dtype if param in self.trainable else spec.dtype).itemsize


class Event(NamedTuple):
    """A node that has run, with what it took."""

    op: str
    direction: str  # "forward", "backward" or "update"
    micro_step: int
    repeats: int  # for how many equal micro-steps this one stands
    captured: bool
    memory: Mapping[str, int]
    unit: int | None = None
    params: tuple[int, ...] = ()
    traffic: formulas.Sent = formulas.Sent()
    via: str = ""
    flops: Formula = 0
    recomputed: Formula | None = None  # the FLOPs that repeat the forward, if any op does
    expert_bytes: Formula = 0
    expert_products: Formula = 0
    what: str = ""  # the kind of tensor that a copy moves
    moved: Formula = 0  # the bytes copied to or from the host
    disk: Formula = 0  # the bytes read from or written to NVMe
    hidden: bool = False  # whether it runs beside the next step


class Simulation(Executor):
    """A steady step, in which all micro-steps but the last run under `no_sync`.

    Making one runs the step, and notes an event for each node. Simulations of one layout may share
    their `traffic`.
    """

    weights: "_Weights"
    gradients: "_Gradients"

    def __init__(
        self, job: Job, given: Assumptions, traffic: formulas.Traffic | None = None
    ) -> None:
        self.traffic = traffic or formulas.Traffic(job.layout, job.traits)
        self.job, self.given, self.point = job, given, _point_of(job, given)
        self.tracker = tracker = MemoryTracker(self.point)
        self.events: list[Event] = []
        self.departures: dict[Direction, Departure] = {}
        super().__init__(job.layout, _Weights(self), _Gradients(self), job.schedules)
        self._phase, self._captured = ("forward", 0, 1), True
        self._exchanging = formulas.exchanging_ranks(job.layout, job.config)
        # The gradients that the running graph has computed, and not yet added to a bucket.
        self._computed: set[int] = set()
        # The bytes of each offload of activations that is in flight.
        self._leaving: deque[Formula] = deque()
        # The forwards that a checkpoint repeats, with the bytes of the inputs that it keeps.
        graphs = (piece for piece in job.pieces["backward"] if isinstance(piece, nodes.Segments))
        self._repeated: dict[tuple[int, ...], list[Formula]] = {
            _computes_of(graph)[1]: [] for graph in graphs if graph.direction == "forward"
        }
        self.states = formulas.model_states(
            job.layout, job.config, job.trainable, job.optimizer_states
        )
        tracker.add("parameters", self.states["device"]["parameters"] + job.buffer_bytes)
        tracker.add("optimizer", self.states["device"]["optimizer"])
        tracker.add("weights", formulas.weight_shard_bytes(job.layout))
        # The step before may have left kept units, idle buffers, and copies of frozen weights.
        has_frozen = len(job.trainable) < len(job.layout.specs)
        if job.plan.kept or job.plan.budget is not None or has_frozen:
            self._step()
        self._step()

    def note(self, op: str, **fields: Any) -> None:
        self.events.append(Event(op, *self._phase, self._captured, self.tracker.look(), **fields))

    def _step(self) -> None:
        self.events.clear()
        self._leaving.clear()
        self.tracker.clear("gradients")
        self.gradients.reduced.clear()
        self.weights.forget_trained()
        # Middle micro-steps are all alike, so one stands for them.
        count = -(-self.given.micro_steps // self.job.group_size)
        for start, end in itertools.pairwise(sorted({0, 1, count - 1, count})):
            self.gradients.postponing = end < count
            self._micro_step(start, end - start)
        self._phase = "update", count - 1, 1
        if self.job.config.zenflow:
            self._zenflow_update()
        else:
            self._offloaded_update()

    def _micro_step(self, number: int, repeats: int) -> None:
        job = self.job
        self._phase = "forward", number, repeats
        self.weights.drop(self.weights.held.keys() - job.plan.kept)
        if job.config.stage < 3:
            self.gather_all(self.layout.sharded_units - self.weights.held.keys())
        for direction, pieces in job.pieces.items():
            self._phase = direction, number, repeats
            follows = direction == "forward" and bool(job.pieces["backward"])
            order = job.orders[direction]
            self.begin(order, backward_follows=follows, micro_batches=job.group_size)
            for piece in pieces:
                self._captured = isinstance(piece, nodes.Segments)
                if isinstance(piece, nodes.EagerRead):
                    self.read(piece.unit)
                elif isinstance(piece, nodes.EagerGradients):
                    self.add_gradients(piece.unit, dict.fromkeys(piece.params))
                else:
                    self._run_captured(piece, direction)
            self.end(keep_weights=follows)
            if self.departure is not None:
                self.departures[direction] = self.departure
            self.weights.trim()
        self.gradients.pool.trim()
        self.tracker.clear("activations")

    def _run_captured(self, graph: nodes.Segments, direction: Direction) -> None:
        """Run a graph. A forward that a checkpoint will repeat keeps only its inputs."""
        computes, params = _computes_of(graph)
        kept = self._repeated.get(params) if graph.direction == "forward" else None
        if kept and direction == "backward":
            self.tracker.add("activations", kept.pop(), times=-1)
        self.run_graph(graph, dict.fromkeys(graph.values_used))
        if kept is not None and direction == "forward":
            costs = [compute.cost() for compute in computes]
            kept.append(sum(cost.saved_inputs for cost in costs))
            self.tracker.add("activations", kept[-1] - sum(cost.growth for cost in costs))

    def _compute(self, graph: nodes.Segments, node: Compute, *_: Any) -> None:
        cost, repeats, tracker = node.cost(), self.job.repeats, self.tracker
        # The last micro-batch of a forward comes on top of the others, and the second of a backward
        # finds the first one's sums.
        before = 0 if repeats == 1 else (repeats - 1 if self.point(cost.growth) > 0 else 1)
        sums = self.gradients.missing_sums(node.gradients) if repeats > 1 else 0
        if sums + before * self.point(cost.growth) < 0:
            before = sums = 0
        peak = max(cost.peaks, key=self.point, default=0) + before * cost.growth
        with tracker.holding("activations", peak), tracker.holding("unreduced", sums):
            self.note(
                node.op,
                params=node.weights,
                flops=repeats * cost.flops,
                recomputed=None if cost.recomputed is None else repeats * cost.recomputed,
                traffic=formulas.sent_by_segment(
                    self.layout, self._exchanging, repeats * cost.sent
                ),
                expert_bytes=repeats * cost.expert_bytes,
                expert_products=repeats * cost.expert_products,
            )
        tracker.add("activations", cost.growth, times=repeats)
        # Until its last term is there, a gradient counts as an activation.
        self._count_gradients(p for p in node.gradients if graph.last_terms[p] is node)

    def _wanted(self, gradients: dict[int, Any]) -> dict[int, Any]:
        self._count_gradients(gradients)
        self._computed -= gradients.keys()
        return gradients

    def _count_gradients(self, params: Iterable[int]) -> None:
        new = set(params) - self._computed
        self._computed |= new
        self.tracker.add("unreduced", sum(self.layout.specs[param].nbytes for param in new))

    def _copy_activations(self, node: nodes.Copy, values: dict[int, Any]) -> None:
        moved = 0 if isinstance(node, WaitReload) else self.job.repeats * node.nbytes
        if isinstance(node, Offload):
            self._leaving.append(moved)
            if len(self._leaving) > nodes.LEAVING:
                self.tracker.add("activations", self._leaving.popleft(), times=-1)
        elif isinstance(node, Reload) and self._leaving:
            # These activations have not left the device yet.
            self.tracker.add("activations", moved - self._leaving.pop())
            moved = 0
        else:
            self.tracker.add("activations", moved)
        self.note(node.op, what=node.what, moved=moved)

    def _offloaded_update(self) -> None:
        job, sizes = self.job, []
        for _, placement, runs in job.update.portions:
            trained = (run for run in runs if run.param in job.trainable)
            each = sum((run.stop - run.start) * job.master_itemsize(run.param) for run in trained)
            tiers = [placement.master, *[placement.state] * job.optimizer_states.moments]
            away = len(tiers) - tiers.count("device") if placement.gradient == "device" else 0
            sizes.append((each, each * away, each * tiers.count("nvme")))
        with self.tracker.holding("optimizer", STAGED * max((s[1] for s in sizes), default=0)):
            for node in job.update.nodes:
                trains, moved, disk = sizes[node.portion]
                if isinstance(node, nodes.Update) and trains:
                    self.note(node.op, unit=node.unit)
                elif not isinstance(node, nodes.Update) and (moved or disk):
                    amounts = {} if isinstance(node, WaitReload) else {"moved": moved, "disk": disk}
                    self.note(node.op, what=node.what, unit=node.unit, **amounts)

    def _zenflow_update(self) -> None:
        """Note ZenFlow's mean traffic. With `"auto"`, the host is taken to update at each step."""
        config, specs = self.job.config, self.layout.specs
        interval = sympy.Integer(1 if config.update_interval == "auto" else config.update_interval)
        for unit, members in enumerate(self.layout.units):
            trained = self.job.trainable.intersection(members.params)
            fields = {"unit": unit, "hidden": config.overlap_step}
            if moved := sum(formulas.postponed_bytes(config, specs[param]) for param in trained):
                self.note(Offload.op, what="gradients", moved=moved, **fields)
                self.note(Reload.op, what="updates", moved=moved / interval, **fields)


def _point_of(job: Job, given: Assumptions) -> formulas.Point:
    """Give the formulas' symbols their values."""
    config = job.config
    offloads = config.offload_optimizer or config.offload_param or config.offload_activations
    copies = offloads or config.memory_limit is not None
    rates = {
        formulas.BANDWIDTH: given.bandwidth,
        formulas.FLOP_RATE: given.flops,
        formulas.HOST_BANDWIDTH: copies and given.host_bandwidth,
        formulas.DISK_BANDWIDTH: copies and given.disk_bandwidth,
        formulas.INTER_NODE_BANDWIDTH: given.inter_node_bandwidth,
        formulas.LATENCY: given.latency,
        formulas.MEMORY_BANDWIDTH: given.memory_bandwidth,
        formulas.EXPERT_LATENCY: given.expert_latency,
    }
    known = {symbol: rate for symbol, rate in rates.items() if rate}
    return formulas.Point({formulas.RANKS: job.layout.world_size, **given.sizes, **known})


def _computes_of(graph: nodes.Segments) -> tuple[list[Compute], tuple[int, ...]]:
    """Return a graph's segments, and the parameters that they read."""
    computes = [node for node in graph.nodes if isinstance(node, Compute)]
    return computes, tuple(param for compute in computes for param in compute.weights)


class _Reduction(NamedTuple):
    unit: int
    params: tuple[int, ...]
    buffers: list[int]
    held: int  # the bytes of gradients that it reads


class _Gradients:
    """Stands in for the `Reducer`."""

    def __init__(self, step: Simulation) -> None:
        job = self._job = step.job
        self._note, self._tracker, self._specs = step.note, step.tracker, job.layout.specs
        self._sent, self.postponing = step.traffic.reduction, False
        self.buckets: dict[int, dict[int, None]] = {}
        # The parameters with a sharded gradient, and those with an unreduced sum.
        self.reduced: set[int] = set()
        self._unreduced: set[int] = set()
        # The parameters whose terms in the buckets have been added to their sums.
        self._summed: set[int] = set()
        self._running: list[_Reduction] = []
        # The unit of the latest reduction, and the bytes of its results that go to the host.
        self._leaving = 0, 0
        limit = None if job.plan.budget is None else job.plan.shares.transfers
        self.pool = PoolModel(step.tracker, "transfers", limit)

    def running(self) -> list[tuple[int, Collection[int]]]:
        return [(reduction.unit, reduction.params) for reduction in self._running]

    def add(self, unit: int, gradients: Mapping[int, None]) -> None:
        bucket = self.buckets.setdefault(unit, {})
        if summed := (bucket.keys() & gradients.keys()) - self._summed:
            self._tracker.look()
            self._free_terms(summed)
        self._summed -= gradients.keys()
        bucket.update(gradients)

    def missing_sums(self, params: Iterable[int]) -> int:
        """Return the bytes of the unreduced sums that these parameters do not have yet."""
        first = (self._specs[param] for param in params if param not in self._unreduced)
        return sum(spec.numel * spec.grad_dtype.itemsize for spec in first)

    def sum(self, unit: int) -> None:
        params = self.buckets[unit].keys() - self._summed
        self._tracker.add("unreduced", self.missing_sums(params))
        self._free_terms(params)
        self._unreduced |= params
        self._summed |= params

    def accumulate(self, unit: int) -> None:
        if params := tuple(sorted(self.buckets.get(unit, ()))):
            self._note(nodes.Accumulate.op, unit=unit, params=params)
            self.sum(unit)
            self._summed -= self.buckets.pop(unit).keys()

    def reduce(self, unit: int, algorithm: Algorithm) -> None:
        if not (params := tuple(sorted(self.buckets.pop(unit, ())))):
            return
        specs, layout, traits = self._specs, self._job.layout, self._job.traits
        sums, terms = self._unreduced.intersection(params), set(params) - self._summed
        dtypes = {p: specs[p].grad_dtype if p in sums else specs[p].dtype for p in params}
        buffers = list(map(self.pool.take, traits.reduction_buffers(layout, dtypes)))
        sent = self._sent(tuple(dtypes.items()))
        via = layout.units[unit].sharding.reduction
        self._note(nodes.ReduceScatter.op, unit=unit, params=params, via=via, traffic=sent)
        # A gradient that was added to an unreduced sum, or copied into a buffer, is gone already.
        packed = layout.units[unit].single_message and algorithm == "plain"
        copied = {p for p in params if packed or traits.needs_staging(specs[p], dtypes[p])}
        in_place = {param for param in terms - sums - copied if specs[param].sharded}
        self._free_terms(terms - in_place)
        self._unreduced -= sums
        self._summed -= set(params)
        held = sum(specs[param].numel * dtypes[param].itemsize for param in sums | in_place)
        self._running.append(_Reduction(unit, params, buffers, held))

    def wait_for(self, unit: int | None) -> None:
        while any(unit in (None, reduction.unit) for reduction in self._running):
            done, moved = self._running.pop(0), 0
            for param in done.params:
                spec, adds = self._specs[param], param in self.reduced
                if spec.placement.gradient != "device":
                    # A gradient that is added to another on the host travels in fp32.
                    moved += spec.chunk * max(4 * adds, spec.grad_dtype.itemsize)
                elif not adds:
                    elements = formulas.shard_elements(self._job.layout, spec)
                    self._tracker.add("gradients", elements, times=spec.grad_dtype.itemsize)
            self._note(nodes.WaitReductions.op, unit=done.unit)
            self._leaving = done.unit, moved
            self.reduced.update(done.params)
            self._tracker.add("unreduced", -done.held)
            self.pool.give_back(*done.buffers)

    def offload(self) -> None:
        (unit, moved), self._leaving = self._leaving, (0, 0)
        if moved:
            self._note(Offload.op, what="gradients", unit=unit, moved=moved)

    def _free_terms(self, params: Iterable[int]) -> None:
        self._tracker.add("unreduced", -sum(self._specs[param].nbytes for param in params))


class _Weights:
    """Stands in for the `Gatherer`. It holds each gathered unit with the size of its buffer."""

    def __init__(self, step: Simulation) -> None:
        job = self._job = step.job
        self._note, self._tracker, self._specs = step.note, step.tracker, job.layout.specs
        self.held: dict[int, int] = {}
        self.secondaries: set[int] = set()
        self._arriving: dict[int, list[int]] = {}  # with the sizes of its other buffers
        self._staged: dict[int, tuple[int, bool]] = {}  # with its buffer, and whether it copies
        self._allocated: set[int] = set()  # the resident units that have a buffer
        self._mirrored: set[int] = set()  # the offloaded parameters whose mirrors are current
        shares = job.plan.shares
        limit = None if job.plan.budget is None else shares.window + shares.messages
        self._pool = PoolModel(step.tracker, "weights", limit)
        self._sent = step.traffic.gather

    def arriving(self) -> Iterable[int]:
        return self._arriving

    def is_whole(self, unit: int) -> bool:
        return unit in self.held and unit not in self._arriving

    def reload(self, unit: int) -> None:
        if unit in self._staged:
            return
        job, specs = self._job, self._specs
        params = set(job.layout.units[unit].params) - self._mirrored
        params = {param for param in params if specs[param].placement.master != "device"}
        self._mirrored |= {param for param in params if specs[param].placement.mirrored}
        size = job.layout.staged_bytes(unit)
        self._staged[unit] = size and self._pool.take(size), bool(params)
        if params:
            moved = sum(specs[param].chunk * specs[param].dtype.itemsize for param in params)
            in_files = (param for param in params if specs[param].placement.master == "nvme")
            disk = sum(specs[param].chunk * job.master_itemsize(param) for param in in_files)
            self._note(Reload.op, what="weights", unit=unit, moved=moved, disk=disk)

    def start(self, unit: int, algorithm: Algorithm) -> None:
        staged, copies = self._staged.pop(unit, (0, False))
        if copies:
            self._note(WaitReload.op, what="weights", unit=unit)
        job, members = self._job, self._job.layout.units[unit]
        self.held[unit], self._arriving[unit] = 0, []
        if unit not in job.plan.resident:
            self.held[unit] = self._pool.take(members.nbytes)
        elif unit not in self._allocated:
            # At stage 0 a master that needs no cast is its own weight.
            trained = (self._specs[param] for param in job.trainable.intersection(members.params))
            if job.config.stage > 0 or any(spec.master_dtype != spec.dtype for spec in trained):
                self._allocated.add(unit)
                self._tracker.add("weights", members.nbytes)
        if unit in job.layout.sharded_units:
            from_secondary = algorithm == "hpz"
            messages = [] if from_secondary else gather_buffers(job.layout, unit)
            self._arriving[unit] = [staged, *map(self._pool.take, messages)]
            via = members.sharding.gather(first=not from_secondary)
            sent = self._sent(unit, from_secondary)
            self._note(nodes.AllGather.op, unit=unit, via=via, traffic=sent)
            if members.sharding.secondary_group.size > 1:
                self.secondaries.add(unit)

    def wait(self, unit: int) -> None:
        if unit in self._job.layout.sharded_units:
            self._note(nodes.Wait.op, unit=unit)
        self._pool.give_back(*self._arriving.pop(unit, ()))

    def release(self, unit: int) -> None:
        self.drop({unit})
        self._note(nodes.Release.op, unit=unit)

    def drop(self, units: set[int]) -> None:
        for unit in self.held.keys() & units:
            self._pool.give_back(*self._arriving.pop(unit, ()), self.held.pop(unit))

    def forget_trained(self) -> None:
        """Drop all copies of the masters that an optimizer step has changed."""
        changed = {self._specs[param].unit for param in self._job.trainable}
        self.drop(changed)
        self.secondaries -= changed
        self._mirrored -= self._job.trainable

    def trim(self) -> None:
        """Drop the reloads that no all-gather has used, and free the idle buffers."""
        self._pool.give_back(*(size for size, _ in self._staged.values()))
        self._staged.clear()
        self._pool.trim()
