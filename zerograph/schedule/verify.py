"""Proves a schedule safe before it runs, by walking it without tensors."""

from collections.abc import Iterable

from zerograph.errors import ScheduleError
from zerograph.schedule.nodes import (
    Accumulate,
    AddToBucket,
    AllGather,
    Compute,
    Copy,
    HandOver,
    Node,
    Offload,
    ReduceScatter,
    Release,
    Reload,
    Schedule,
    Segments,
    Update,
    UpdateSchedule,
    Wait,
    WaitReductions,
    WaitReload,
)
from zerograph.schedule.plan import GradientTally, widening
from zerograph.sharding.layout import ON_DEVICE, Layout
from zerograph.sharding.portions import STAGED


class _Fault(Exception):
    pass


def verify(schedule: Schedule, layout: Layout, culprit: str | None = None) -> Schedule:
    """Return the schedule, or raise `ScheduleError` unless all of this holds.

    - A weight is waited for before its use, and not used after its release.
    - Every unit is released, resident, or handed over. That includes the units that the schedule
      starts with, so a backward releases what its forward handed over.
    - Each gradient is reduced or accumulated once, and each reduction is waited for or handed over.
    - A collective uses an algorithm that its unit's sharding has buffers and groups for.
    - Offloaded weights are reloaded once for each gather.
    - Each compute runs for all micro-batches that share the schedule.
    - Gathered weights and unreduced gradients stay within their shares of the budget.

    The error blames `culprit`, a user's pass, if one is given.
    """
    walk = _Walk(schedule, layout)
    where = "its start"
    try:
        for position, node in enumerate(schedule.nodes):
            where = f"node {position} ({node.op})"
            walk.step(node)
        where = "its end"
        walk.finish()
    except _Fault as fault:
        remedy = "A pass is at fault; please report this with the model."
        if culprit is not None:
            remedy = f"Mend the pass '{culprit}', or take it out of 'passes'."
        raise ScheduleError(
            f"The {schedule.direction} schedule is unsafe at {where}: {fault}. {remedy}"
        ) from None
    return schedule


def verify_segments(graph: Segments) -> None:
    """Raise unless each value is computed before its use, and not used while it is offloaded."""
    values = set(range(graph.input_count))
    reloads = (node for node in graph.nodes if isinstance(node, Reload | WaitReload))
    away = {value for node in reloads for value in node.inputs} & values
    arriving: set[int] = set()
    try:
        for node in graph.nodes:
            _require(isinstance(node, Compute | AddToBucket | Copy), f"it has a {node.op} node")
            inputs = set(getattr(node, "inputs", ()))
            if isinstance(node, Reload):
                _require(inputs <= away - arriving, "an activation is not on the host")
                arriving |= inputs
            elif isinstance(node, WaitReload):
                _require(inputs <= arriving, "an activation is not being reloaded")
                arriving, away = arriving - inputs, away - inputs
            else:
                _require(inputs <= values, "an input is not computed yet")
                _require(inputs.isdisjoint(away), "an input is used while it is offloaded")
                away |= inputs if isinstance(node, Offload) else set()
                values.update(getattr(node, "outputs", ()))
        _require(not arriving, "an activation's reload is never waited for")
        results = [result for result in graph.results if isinstance(result, int)]
        _require(values.issuperset(results), "a result is never computed")
    except _Fault as fault:
        raise ScheduleError(
            f"A {graph.direction} graph is unsafe: {fault}. Please report this with the model."
        ) from None


def verify_update(schedule: UpdateSchedule, layout: Layout) -> None:
    """Raise unless each offloaded element is read, updated and written once, in bounded buffers."""
    order = [Reload, WaitReload, Update, Offload]
    progress = [0] * len(schedule.portions)
    covered, staged = [0] * len(layout.specs), 0
    try:
        for node in schedule.nodes:
            due = order[progress[node.portion] :][:1]
            _require(due == [type(node)], f"portion {node.portion} is not ready for {node.op}")
            progress[node.portion] += 1
            staged += isinstance(node, Reload) - isinstance(node, Offload)
            # The portion that was offloaded last still has its buffer.
            _require(staged < STAGED, f"over {STAGED} portions are staged")
        _require(set(progress) <= {len(order)}, "a portion is never written back")
        for param, start, stop in (run for portion in schedule.portions for run in portion.runs):
            _require(start == covered[param], f"'{layout.specs[param].name}' has a gap or overlap")
            covered[param] = stop
        for spec, end in zip(layout.specs, covered, strict=True):
            offloaded = spec.chunk if spec.placement != ON_DEVICE else 0
            _require(end == offloaded, f"'{spec.name}' is not covered")
    except _Fault as fault:
        raise ScheduleError(f"The update is unsafe: {fault}. Please report this.") from None


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise _Fault(fault)


def _require_algorithm(node: AllGather | ReduceScatter, usable: Iterable[str], via: str) -> None:
    _require(node.via in ("", via), f"other ranks would not expect {node.via!r}")
    _require(node.algorithm in (None, *usable), f"{node.algorithm!r} cannot be used here")


class _Walk:
    def __init__(self, schedule: Schedule, layout: Layout) -> None:
        self.schedule, self.plan, self.layout = schedule, schedule.plan, layout
        self.gathered = set(schedule.start.held)
        self.whole = set(schedule.start.held - schedule.start.arriving)
        self.secondaries = set(schedule.start.secondaries)
        # The running reductions, each with its unit and its parameters.
        self.reducing: list[tuple[int, tuple[int, ...]]] = []
        # The parameters with a gradient that is yet to be reduced, and those that have had one.
        self.computed: set[int] = set()
        self.reduced: set[int] = set()
        self.values = set(range(schedule.input_count))
        self.reloading: set[int] = set()
        self.handed_over = False
        self.unreduced = GradientTally(layout)

    def unit(self, unit: int) -> str:
        return f"unit '{self.layout.units[unit].name}'"

    def param(self, param: int) -> str:
        return f"'{self.layout.specs[param].name}'"

    def step(self, node: Node) -> None:
        _require(not self.handed_over, "it follows the hand-over")
        if isinstance(node, AllGather | Wait | Release | ReduceScatter | Accumulate | Copy):
            _require(node.unit in range(len(self.layout.units)), f"there is no unit {node.unit!r}")
        match node:
            case AllGather(unit):
                self.gather(node)
            case Wait(unit):
                _require(unit in self.gathered, f"{self.unit(unit)} is not being gathered")
                self.whole.add(unit)
            case Release(unit):
                _require(unit in self.whole, f"{self.unit(unit)} is released before it is whole")
                self.gathered.remove(unit)
                self.whole.remove(unit)
            case Compute():
                self.compute(node)
            case ReduceScatter(unit):
                sharding = self.layout.units[unit].sharding
                _require_algorithm(node, [sharding.reduction_algorithm], sharding.reduction)
                self.reduce(node)
                self.reducing.append((node.unit, node.params))
            case Accumulate(unit):
                _require(unit in self.plan.postponed, f"{self.unit(unit)} has no sums")
                self.reduce(node)
                self.unreduced.remove(node.params)
            case WaitReductions(unit):
                for reduction in [r for r in self.reducing if unit in (None, r[0])]:
                    self.reducing.remove(reduction)
                    self.unreduced.remove(reduction[1])
            case Reload("weights", int(unit)):
                _require(unit not in self.reloading, f"{self.unit(unit)} is reloaded twice")
                self.reloading.add(unit)
            case Offload("gradients"):
                pass
            case HandOver(units, reductions):
                for unit in units:
                    _require(unit in self.gathered, f"{self.unit(unit)} is not gathered")
                self.gathered -= set(units)
                self.reducing = [r for r in self.reducing if r[0] not in reductions]
                self.handed_over = True
            case _:
                raise _Fault("a schedule cannot do that")

    def gather(self, node: AllGather) -> None:
        unit, plan, sharding = node.unit, self.plan, self.layout.units[node.unit].sharding
        algorithms = map(sharding.gather_algorithm, (False, unit in self.secondaries))
        _require_algorithm(node, algorithms, sharding.gather())
        _require(unit not in self.gathered, f"{self.unit(unit)} is gathered twice")
        needs_reload = node.algorithm != "hpz" and self.layout.has_offloaded_shards(unit)
        ready = unit in self.reloading or not needs_reload
        _require(ready, f"{self.unit(unit)} is gathered before its reload")
        self.reloading.discard(unit)
        self.gathered.add(unit)
        if sharding.secondary_group.size > 1:
            self.secondaries.add(unit)
        nbytes = sum(self.layout.units[member].nbytes for member in self.gathered - plan.resident)
        self.afford("gathered weights", nbytes, plan.shares.window)

    def compute(self, node: Compute) -> None:
        for param in node.weights:
            unit = self.layout.specs[param].unit
            if unit not in self.whole:
                when = "before its wait" if unit in self.gathered else "while released"
                raise _Fault(f"{self.param(param)} is used {when}")
        _require(self.values.issuperset(node.inputs), "an input is not computed yet")
        self.values.update(node.outputs)
        self.computed.update(node.gradients)
        self.unreduced.add(node.gradients)
        self.afford("unreduced gradients", self.unreduced.nbytes, self.plan.shares.gradients)
        self.unreduced.remove(node.absorbs)
        _require(node.micro_batches == self.schedule.start.micro_batches, "it skips micro-batches")
        if node.micro_batches > 1 and node.gradients and self.plan.budget is not None:
            nbytes = widening(self.layout) * self.unreduced.nbytes
            _require(nbytes <= self.plan.shares.waiting, "the gradients' sums exceed their share")

    def afford(self, what: str, nbytes: int, share: int) -> None:
        if self.plan.budget is not None:
            _require(nbytes <= share, f"{what} take {nbytes} bytes, and the budget leaves {share}")

    def reduce(self, node: ReduceScatter | Accumulate) -> None:
        _require(len(node.inputs) == len(node.params), "gradients and parameters do not pair up")
        for param, value in zip(node.params, node.inputs, strict=True):
            gradient = f"the gradient of {self.param(param)}"
            _require(param in self.schedule.gradients, f"{gradient} does not exist")
            _require(value in self.values, f"{gradient} is not computed yet")
            state = "reduced twice" if param in self.reduced else "not computed yet"
            _require(param in self.computed, f"{gradient} is {state}")
            _require(self.layout.specs[param].unit == node.unit, f"{gradient} is in another unit")
            self.computed.remove(param)
            self.reduced.add(param)

    def finish(self) -> None:
        for unit in sorted(self.gathered):
            _require(unit in self.plan.resident, f"{self.unit(unit)} is never released")
        for unit in sorted(self.reloading):
            raise _Fault(f"{self.unit(unit)} is reloaded and never gathered")
        for unit, _ in sorted(self.reducing):
            raise _Fault(f"the reduction of {self.unit(unit)} is never waited for")
        for param in sorted(self.schedule.gradients & self.computed):
            raise _Fault(f"the gradient of {self.param(param)} is never reduced")
