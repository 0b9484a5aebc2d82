"""Proves a schedule safe before it runs, by walking it without tensors."""

from zerograph.errors import ScheduleError
from zerograph.schedule.nodes import (
    AllGather,
    Compute,
    HandOver,
    Node,
    Offload,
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
from zerograph.schedule.plan import GradientTally
from zerograph.sharding.layout import Layout
from zerograph.sharding.placement import ON_DEVICE
from zerograph.sharding.portions import STAGED


class _Fault(Exception):
    pass


def verify(schedule: Schedule, layout: Layout, culprit: str | None = None) -> None:
    """Raise `ScheduleError` unless all of this holds.

    - A weight is waited for before its use, and not used after its release.
    - Every unit is released, resident, or handed over.
    - Each gradient is reduced once, and each reduction is waited for or handed over.
    - A collective uses the algorithm that a rank which only shadows it would use.
    - A value is computed before its use, and not used while it is off the device.
    - Offloaded weights are reloaded once for each gather.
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
            # The latest that was offloaded still has its buffer.
            _require(staged < STAGED, f"over {STAGED} portions are staged")
        _require(set(progress) <= {len(order)}, "a portion is never written back")
        for param, start, stop in (run for portion in schedule.portions for run in portion.runs):
            _require(start == covered[param], f"'{layout.specs[param].name}' has a gap or overlap")
            covered[param] = stop
        for spec, end in zip(layout.specs, covered, strict=True):
            _require(
                end == spec.chunk * (spec.placement != ON_DEVICE), f"'{spec.name}' is not covered"
            )
    except _Fault as fault:
        raise ScheduleError(f"The update is unsafe: {fault}. Please report this.") from None


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise _Fault(fault)


class _Walk:
    def __init__(self, schedule: Schedule, layout: Layout) -> None:
        self.schedule = schedule
        self.layout = layout
        self.gathered: set[int] = set()
        self.whole: set[int] = set()
        self.reducing: set[int] = set()
        self.reduced: set[int] = set()
        self.values = set(range(schedule.input_count))
        self.reloading: set[int] = set()
        reloads = (node for node in schedule.nodes if isinstance(node, Reload | WaitReload))
        self.away = {value for node in reloads for value in node.inputs} & self.values
        self.arriving: set[int] = set()
        self.handed_over = False
        self.unreduced = GradientTally(layout)
        self.sent: list[int] = []

    def unit(self, unit: int) -> str:
        return f"unit '{self.layout.units[unit].name}'"

    def param(self, param: int) -> str:
        return f"'{self.layout.specs[param].name}'"

    def step(self, node: Node) -> None:
        _require(not self.handed_over, "it follows the hand-over")
        if isinstance(node, AllGather | Wait | Release | ReduceScatter):
            _require(node.unit in range(len(self.layout.units)), f"there is no unit {node.unit!r}")
        if isinstance(node, AllGather | ReduceScatter) and node.via:
            sharding = self.layout.units[node.unit].sharding
            via = sharding.gather() if isinstance(node, AllGather) else sharding.reduction
            _require(node.via == via, f"other ranks would not expect {node.via!r}")
        match node:
            case AllGather(unit):
                _require(unit not in self.gathered, f"{self.unit(unit)} is gathered twice")
                ready = unit in self.reloading or not self.layout.has_offloaded_shards(unit)
                _require(ready, f"{self.unit(unit)} is gathered before its reload")
                self.reloading.discard(unit)
                self.gathered.add(unit)
                window = self.gathered - self.schedule.plan.resident
                nbytes = sum(self.layout.units[member].nbytes for member in window)
                self.afford("gathered weights", nbytes, self.schedule.plan.shares.window)
            case Wait(unit):
                _require(unit in self.gathered, f"{self.unit(unit)} is not being gathered")
                self.whole.add(unit)
            case Release(unit):
                _require(unit in self.whole, f"{self.unit(unit)} is released before it is whole")
                self.gathered.remove(unit)
                self.whole.remove(unit)
            case Compute():
                self.compute(node)
            case ReduceScatter():
                self.reduce(node)
            case WaitReductions():
                self.reducing.clear()
                self.unreduced.remove(self.sent)
                self.sent.clear()
            case Offload() | Reload() | WaitReload():
                self.copy(node)
            case HandOver(units, reductions):
                for unit in units:
                    _require(unit in self.gathered, f"{self.unit(unit)} is not gathered")
                self.gathered -= set(units)
                self.reducing -= set(reductions)
                self.handed_over = True

    def copy(self, node: Offload | Reload | WaitReload) -> None:
        values = set(node.inputs)
        if node.what != "activations":
            _require(isinstance(node, Reload) and node.what == "weights", "a graph cannot do that")
            _require(node.unit in range(len(self.layout.units)), f"there is no unit {node.unit!r}")
            assert node.unit is not None
            _require(node.unit not in self.reloading, f"{self.unit(node.unit)} is reloaded twice")
            self.reloading.add(node.unit)
        elif isinstance(node, Offload):
            _require(values <= self.values - self.away, "an activation is not on the device")
            self.away |= values
        elif isinstance(node, Reload):
            _require(values <= self.away - self.arriving, "an activation is not on the host")
            self.arriving |= values
        else:
            _require(values <= self.arriving, "an activation is not being reloaded")
            self.arriving -= values
            self.away -= values

    def compute(self, node: Compute) -> None:
        for param in node.weights:
            unit = self.layout.specs[param].unit
            _require(unit in self.gathered, f"{self.param(param)} is used while released")
            _require(unit in self.whole, f"{self.param(param)} is used before its wait")
        _require(self.values.issuperset(node.inputs), "an input is not computed yet")
        _require(self.away.isdisjoint(node.inputs), "an input is used while it is offloaded")
        self.values.update(node.outputs)
        self.unreduced.add(node.gradients)
        share = self.schedule.plan.shares.gradients
        self.afford("unreduced gradients", self.unreduced.nbytes, share)
        self.unreduced.remove(node.absorbs)

    def afford(self, what: str, nbytes: int, share: int) -> None:
        if self.schedule.plan.budget is not None:
            _require(nbytes <= share, f"{what} take {nbytes} bytes, and the budget leaves {share}")

    def reduce(self, node: ReduceScatter) -> None:
        _require(len(node.inputs) == len(node.params), "gradients and parameters do not pair up")
        for param, value in zip(node.params, node.inputs, strict=True):
            gradient = f"the gradient of {self.param(param)}"
            _require(param in self.schedule.gradients, f"{gradient} does not exist")
            _require(value in self.values, f"{gradient} is not computed yet")
            _require(param not in self.reduced, f"{gradient} is reduced twice")
            _require(self.layout.specs[param].unit == node.unit, f"{gradient} is in another unit")
            self.reduced.add(param)
        self.reducing.add(node.unit)
        self.sent += node.params

    def finish(self) -> None:
        for unit in sorted(self.gathered):
            _require(unit in self.schedule.plan.resident, f"{self.unit(unit)} is never released")
        for unit in sorted(self.reloading):
            raise _Fault(f"{self.unit(unit)} is reloaded and never gathered")
        _require(not self.arriving, "an activation's reload is never waited for")
        for unit in sorted(self.reducing):
            raise _Fault(f"the reduction of {self.unit(unit)} is never waited for")
        for param in sorted(self.schedule.gradients - self.reduced):
            raise _Fault(f"the gradient of {self.param(param)} is never reduced")
        results = [result for result in self.schedule.results if isinstance(result, int)]
        _require(self.values.issuperset(results), "a result is never computed")
