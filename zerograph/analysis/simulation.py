"""Walks the schedules of one optimizer step without tensors, and notes what would happen.

The window, the buckets and the reuse of buffers are the runtime's own code.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import sympy
import torch

from zerograph.analysis import formulas
from zerograph.analysis.formulas import Point
from zerograph.analysis.memory_tracker import MemoryTracker, PoolModel
from zerograph.config import Config
from zerograph.runtime.buckets import Buckets
from zerograph.runtime.window import Window
from zerograph.schedule.nodes import (
    LEAVING,
    AllGather,
    Compute,
    Direction,
    EagerGradients,
    EagerRead,
    Formula,
    Offload,
    Piece,
    ReduceScatter,
    Release,
    Reload,
    Schedule,
    Update,
    UpdateSchedule,
    Wait,
    WaitReductions,
    WaitReload,
)
from zerograph.schedule.plan import Plan
from zerograph.sharding.backend_traits import BackendTraits, gather_buffers
from zerograph.sharding.layout import Layout
from zerograph.sharding.placement import Tier
from zerograph.sharding.portions import STAGED


@dataclass(frozen=True)
class Job:
    """One rank's model, and what a micro-step of it runs."""

    config: Config
    layout: Layout
    traits: BackendTraits
    trainable: frozenset[int]
    pieces: Mapping[Direction, Sequence[Piece]]
    fallbacks: Mapping[Direction, Schedule]
    optimizer_states: int = 2  # tensors of a master's size
    buffer_bytes: int = 0
    update: UpdateSchedule = field(default_factory=UpdateSchedule)

    @property
    def plan(self) -> Plan:
        return self.fallbacks["forward"].plan


@dataclass(frozen=True)
class StepPart:
    """The forward or the backward of one micro-step or of several that are alike, or the update."""

    direction: str
    micro_step: int
    repeats: int


@dataclass(frozen=True)
class Event:
    """A node that does something. A gather of a unit that is held does not."""

    op: str
    phase: StepPart
    captured: bool = True
    unit: int | None = None
    params: tuple[int, ...] = ()
    sent: Formula = 0
    far: Formula = 0  # what of that leaves the node
    via: str = ""
    flops: Formula = 0
    what: str = ""  # that a copy moves
    moved: Formula = 0  # to or from the host
    disk: Formula = 0  # read or written
    hidden: bool = False  # whether it runs beside the next step
    memory: Mapping[str, int] = field(default_factory=dict)


def simulate(job: Job, micro_steps: int, point: Point) -> tuple[list[Event], MemoryTracker]:
    """A steady step, in which all micro-steps but the last run under `no_sync`."""
    rank = _Rank(job, point)
    # Middle micro-steps are all alike, so one stands for them.
    starts = sorted({0, min(1, micro_steps - 1), micro_steps - 1})
    # The step before has left kept units, and under a budget idle buffers.
    for _ in range(2):
        rank.begin_step()
        for start, end in zip(starts, [*starts[1:], micro_steps], strict=True):
            rank.micro_step(start, end - start, last=end == micro_steps)
        rank.phase = StepPart("update", micro_steps - 1, 1)
        rank.copies.update()
    return rank.events, rank.tracker


class _Rank(Buckets[None]):
    """Stands in for the gatherer and the reducer."""

    def __init__(self, job: Job, point: Point) -> None:
        super().__init__(job.layout, job.plan, job.trainable)
        self.job = job
        self.tracker = tracker = MemoryTracker(point)
        self.events: list[Event] = []
        self.phase = StepPart("forward", 0, 1)
        self.captured = True
        self.copies = Copies(job, tracker, self.note)
        self.weights = _Weights(self)
        limit = None if job.plan.budget is None else job.plan.shares.transfers
        self._pool = PoolModel(tracker, "transfers", limit)
        self._postponing = False
        self._waiting: set[int] = set()
        self._reduced: set[int] = set()
        self._running: list[tuple[Mapping[int, torch.dtype], list[int] | None, Formula]] = []
        states = formulas.model_states(job.layout, job.config, job.trainable, job.optimizer_states)
        tracker.add("parameters", states["parameters"] + job.buffer_bytes)
        tracker.add("optimizer", states["optimizer"])
        tracker.add(
            "weights", formulas.secondary_bytes(job.layout) + formulas.mirror_bytes(job.layout)
        )
        self._shard_bytes = functools.cache(
            lambda spec: formulas.shard_elements(job.layout, spec) * spec.grad_dtype.itemsize
        )

    def note(self, op: str, **fields: Formula) -> None:
        self.events.append(
            Event(op, self.phase, self.captured, memory=self.tracker.look(), **fields)
        )

    def begin_step(self) -> None:
        self.tracker.clear("gradients")
        self._reduced.clear()
        changed = {self._layout.specs[param].unit for param in self.trainable}
        self.weights.drop(changed)
        self.weights.secondary -= changed
        self.copies.begin_step()
        self.events.clear()

    def micro_step(self, number: int, repeats: int, last: bool) -> None:
        self._postponing = not last
        self.weights.drop(self.weights.held.keys() - self.plan.kept)
        for direction, pieces in self.job.pieces.items():
            self.phase = StepPart(direction, number, repeats)
            window = Window(self._layout, self.weights, self.job.fallbacks[direction])
            for piece in pieces:
                self.captured = isinstance(piece, Schedule)
                self._run(piece, window)
            if direction == "forward":
                self.weights.pool.trim()
        self.finish()
        window.keep_only(())
        self.weights.drop_staged()
        self.weights.pool.trim()
        self._pool.trim()
        self.tracker.clear("activations")

    def _run(self, piece: Piece, window: Window) -> None:
        if isinstance(piece, EagerRead):
            window.move_to(piece.unit)
            self.weights.wait(piece.unit)
        elif isinstance(piece, EagerGradients):
            self._made(piece.params)
            self.offer(piece.unit, dict.fromkeys(piece.params))
        else:
            window.open_for(piece)
            self._run_graph(piece)

    def _run_graph(self, schedule: Schedule) -> None:
        made: set[int] = set()
        last_maker = {
            param: node
            for node in schedule.nodes
            if isinstance(node, Compute)
            for param in node.gradients
        }
        for node in schedule.nodes:
            match node:
                case AllGather():
                    self.weights.start(node.unit)
                case Wait():
                    self.weights.wait(node.unit)
                case Release():
                    self.weights.release(node.unit)
                case Compute():
                    cost = node.cost()
                    peak = max(cost.peaks, key=self.tracker.point, default=0)
                    self.tracker.add("activations", peak)
                    self.note(node.op, params=node.weights, flops=cost.flops)
                    self.tracker.add("activations", peak, times=-1)
                    self.tracker.add("activations", cost.growth)
                    finished = {param for param in node.gradients if last_maker[param] is node}
                    self._made(finished)
                    made |= finished
                case ReduceScatter():
                    self._made(set(node.params) - made)
                    send = self.offer if node.partial else self.start
                    send(node.unit, dict.fromkeys(node.params))
                case WaitReductions():
                    self.wait()
                case Reload(unit=int(unit)):
                    self.weights.reload(unit)
                case Offload() | Reload() | WaitReload():
                    self.copies.activations(node)

    def _made(self, params: Iterable[int]) -> None:
        self.tracker.add("unreduced", 1, times=sum(self._layout.specs[p].nbytes for p in params))

    def _add(self, param: int, earlier: None, later: None) -> None:
        self.tracker.look()
        self.tracker.add("unreduced", 1, times=-self._layout.specs[param].nbytes)

    def _send(self, unit: int, gradients: dict[int, None]) -> None:
        specs, params = self._layout.specs, tuple(sorted(gradients))
        fresh = sum(specs[param].nbytes for param in params)
        dtypes = {p: specs[p].grad_dtype if p in self._waiting else specs[p].dtype for p in params}
        if self._postponing and unit in self.plan.postponed:
            self._running.append((dtypes, None, fresh))
            self.note("postpone", unit=unit, params=params)
            return
        buffers = list(
            map(self._pool.take, self.job.traits.reduction_buffers(self._layout, dtypes))
        )
        sent, far = formulas.reduction_bytes(self._layout, self.job.traits, dtypes)
        sharding = self._layout.units[unit].sharding
        via = sharding.reduction
        self.note(ReduceScatter.op, unit=unit, params=params, sent=sent, far=far, via=via)
        # A gradient that was added to a waiting one, or copied into a buffer, is gone already.
        packed = self._layout.units[unit].packed and not sharding.quantized_gradients
        held = 0
        for param, dtype in dtypes.items():
            nbytes = specs[param].numel * dtype.itemsize
            fresh += nbytes if param in self._waiting else 0
            read = specs[param].sharded and not (
                packed or self.job.traits.needs_staging(specs[param], dtype)
            )
            held += nbytes if param in self._waiting or read else 0
        self._waiting -= set(params)
        self.tracker.add("unreduced", 1, times=held - fresh)
        self._running.append((dtypes, buffers, held))

    def wait(self) -> None:
        while self._running:
            dtypes, buffers, held = self._running.pop(0)
            specs = [(param, self._layout.specs[param]) for param in dtypes]
            if buffers is None:
                new = sum(
                    s.numel * s.grad_dtype.itemsize for p, s in specs if p not in self._waiting
                )
                self._waiting.update(dtypes)
                self.tracker.add("unreduced", 1, times=new - held)
                continue
            for param, spec in specs:
                if param not in self._reduced and spec.placement.gradient == "device":
                    self.tracker.add("gradients", self._shard_bytes(spec))
            self.note(WaitReductions.op, unit=specs[0][1].unit)
            self.copies.gradients(dtypes, self._reduced)
            self._reduced.update(dtypes)
            self.tracker.add("unreduced", 1, times=-held)
            for size in buffers:
                self._pool.give_back(size)


class _Weights:
    """The gathered units, each with the size of its buffer in the pool."""

    def __init__(self, rank: _Rank) -> None:
        job = self._job = rank.job
        self._rank = rank
        self.held: dict[int, int] = {}
        self._arriving: dict[int, list[int]] = {}  # with the sizes of its other buffers
        self._staged: dict[int, tuple[int, bool]] = {}  # with its buffer, and whether it copies
        self.secondary: set[int] = set()
        self._allocated: set[int] = set()
        shares = job.plan.shares
        limit = None if job.plan.budget is None else shares.window + shares.messages
        self.pool = PoolModel(rank.tracker, "weights", limit)
        self._sent = functools.cache(functools.partial(formulas.gather_bytes, job.layout))

    def reload(self, unit: int) -> None:
        layout = self._job.layout
        needless = unit in self.held or unit in self.secondary or unit in self._staged
        if not needless and layout.has_offloaded_shards(unit):
            size = layout.staged_bytes(unit)
            self._staged[unit] = size and self.pool.take(size), self._rank.copies.weights(unit)

    def drop_staged(self) -> None:
        while self._staged:
            if size := self._staged.popitem()[1][0]:
                self.pool.give_back(size)

    def start(self, unit: int) -> None:
        if unit in self.held:
            return
        self.reload(unit)
        staged, copies = self._staged.pop(unit, (0, False))
        if copies:
            self._rank.note(WaitReload.op, what="weights", unit=unit)
        job, members = self._job, self._job.layout.units[unit]
        self.held[unit] = 0
        if unit not in job.plan.resident:
            self.held[unit] = self.pool.take(members.nbytes)
        elif unit not in self._allocated and self._needs_buffer(unit):
            self._allocated.add(unit)
            self._rank.tracker.add("weights", members.nbytes)
        if any(job.layout.specs[param].travels for param in members.params):
            near = unit in self.secondary
            messages = [] if near else gather_buffers(job.layout, unit)
            self._arriving[unit] = [staged, *map(self.pool.take, messages)]
            sent, far = self._sent(unit, near)
            via = members.sharding.gather(first=not near)
            self._rank.note(AllGather.op, unit=unit, sent=sent, far=far, via=via)
            if members.sharding.secondary_group.size > 1:
                self.secondary.add(unit)

    def wait(self, unit: int) -> None:
        if unit in self._arriving:
            self._rank.note(Wait.op, unit=unit)
            for size in filter(None, self._arriving.pop(unit)):
                self.pool.give_back(size)

    def release(self, unit: int) -> None:
        self.wait(unit)
        if size := self.held.pop(unit):
            self.pool.give_back(size)
            self._rank.note(Release.op, unit=unit)

    def drop(self, units: Iterable[int]) -> None:
        for unit in sorted(self.held.keys() & set(units)):
            self.release(unit)

    def _needs_buffer(self, unit: int) -> bool:
        job = self._job
        trained = job.trainable.intersection(job.layout.units[unit].params)
        specs = [job.layout.specs[param] for param in trained]
        return job.config.stage > 0 or any(spec.master_dtype != spec.dtype for spec in specs)


class Copies:
    """Notes the events of one rank."""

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
        """These have been reduced. A term that is added to earlier ones travels in fp32."""
        specs = [(p in added_to, self._specs[p]) for p in params]
        moved = sum(
            spec.chunk * max(4 * adds, spec.grad_dtype.itemsize)
            for adds, spec in specs
            if spec.placement.gradient != "device"
        )
        if moved:
            self._note(Offload.op, what="gradients", unit=specs[0][1].unit, moved=moved)

    def activations(self, node: Offload | Reload | WaitReload) -> None:
        moved = 0 if isinstance(node, WaitReload) else node.nbytes
        if isinstance(node, Offload):
            self._leaving.append(node.nbytes)
            if len(self._leaving) > LEAVING:
                self._tracker.add("activations", self._leaving.popleft(), times=-1)
        elif isinstance(node, Reload) and self._leaving:
            # They have not left yet.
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
            tiers: list[Tier] = [placement.master, *[placement.state] * job.optimizer_states]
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
        """A step's mean between selections. With `"auto"`, the host is taken to update in each."""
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
