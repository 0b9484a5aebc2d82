"""Predicts the plan that training chooses under a memory limit, from traces on fake tensors.

A simulation of the leanest plan stands in for the device's meter, and the traces give the blocks'
costs. `choose` spends what is free, and a simulation of its choice is the prediction.
"""

import copy
import dataclasses
import itertools
import math
import sys
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from zerograph.analysis.assumptions import Assumptions
from zerograph.analysis.block_costs import Call, costs_of, with_options
from zerograph.analysis.explanation import Explanation, explain_pieces
from zerograph.analysis.formulas import Point
from zerograph.analysis.prediction import point_of, step_seconds, time_step
from zerograph.analysis.simulation import Event, simulate
from zerograph.analysis.trace import Trace, Traces
from zerograph.memory import choose
from zerograph.memory.rates import Rates
from zerograph.offload.copy_engine import SLAB_FILL
from zerograph.optim.from_config import footprint_of
from zerograph.planning.planner import Planner
from zerograph.schedule.nodes import Compute
from zerograph.schedule.plan import Level, MemoryPlan

# A first, a middle and a last micro-step are all the kinds that accumulation has.
ACCUMULATING = 3
# Groups save only transfers. They gain nothing where a step waits less than this share for those.
_HIDDEN = 0.02


class _Trial(NamedTuple):
    """A plan to simulate. Without options, the blocks save everything and the logits are real."""

    budget: int | None
    options: Mapping[Call, choose.Option] | None = None
    group_size: int = 1


class Step(NamedTuple):
    """What the cost model predicts for a plan."""

    explanation: Explanation
    plan: MemoryPlan
    events: list[Event]
    peak: int
    peaks: np.ndarray  # the peak in each of the trace's calls
    in_update: int  # the peak of an optimizer step that makes a temporary for each gradient
    seconds: float


class MemoryPlanner:
    """Plans the steps of one model and layout inside a limit.

    Args:
        planner: The model's planner, which stays as it is.
        limit: The bytes that a rank may take on its device.
        host_room: The bytes that it may pin on the host for activations.
    """

    def __init__(self, planner: Planner, traces: Traces, limit: int, host_room: float) -> None:
        self._planner, self._config = copy.copy(planner), planner.config
        self._traces, self._limit = traces, limit
        self._host_room = host_room if traces.example.on_gpu else 0
        self._spendable = int(choose.SHARE_SPENT * limit)
        self._states = footprint_of(planner.config.optimizer, planner.layout, planner.trainable)
        self._explanations: dict[Hashable, Explanation] = {}
        self._window, cap = sum(planner.plan_for(None).shares), self._config.budget_bytes
        # The budget of a plan that overlaps what it may, and keeps no unit.
        self._plain = cap if cap is not None and cap < self._window else None

    def plan(self, given: Assumptions, by_layer: bool) -> Step | None:
        """Predict the step, if it fits. With `by_layer`, its micro-batches may go in groups."""
        alone = self._plan(given, 1)
        can_group = by_layer and given.micro_steps > 1 and self._config.stage > 1
        if alone is None or not can_group or (size := self._group_size(given)) == 1:
            return alone
        return self._plan(given, size) or alone

    def fits(self, given: Assumptions) -> bool:
        """Whether any plan stays inside the limit."""
        is_roomy = self._predict(given, _Trial(self._plain)).peak <= self._spendable
        return is_roomy or self.minimum(given) <= self._limit

    def minimum(self, given: Assumptions, group_size: int = 1) -> int:
        """Return the peak of the leanest plan."""
        return self._predict(given, _leanest(self._blocks(given, group_size), 0, group_size)).peak

    def _plan(self, given: Assumptions, group_size: int) -> Step | None:
        room, richest = self._spendable, self._predict(given, _Trial(self._plain, None, group_size))
        # Where the memory buys all that `choose` offers, the leaner levels need no trace.
        if richest.peak <= room:
            return self._with_budget(given, richest, room, group_size)
        blocks = self._blocks(given, group_size)
        lean = self._predict(given, _leanest(blocks, 0, group_size))
        if lean.peak > self._limit:
            return None
        overlap = self._predict(given, _leanest(blocks, self._plain, group_size)).peaks - lean.peaks
        while room > 0:
            free = room - lean.peaks
            choice = choose.choose(list(blocks.values()), free, overlap, limit=self._limit)
            options = dict(zip(blocks, choice.options, strict=True))
            budget = self._plain if choice.overlaps else 0
            step = self._predict(given, _Trial(budget, options, group_size))
            if step.peak <= self._limit:
                return step
            # Training too plans leaner when a step takes more than its costs have said.
            room -= step.peak - self._spendable
        return lean

    def _with_budget(self, given: Assumptions, plain: Step, room: int, group_size: int) -> Step:
        """Spend what a step without recomputation leaves free on kept and postponed units."""
        most = min(self._full_budget(group_size), self._config.budget_bytes or sys.maxsize)
        budget = min(most, self._window + room - max(plain.peak, plain.in_update))
        while budget > self._window:
            step = self._predict(given, _Trial(budget, None, group_size))
            spent, spare = sum(step.explanation.plan.shares), room - max(step.peak, step.in_update)
            if spare >= 0:
                return step
            budget = spent + spare if spent <= budget else 0
        return plain

    def _full_budget(self, group_size: int) -> int:
        """Return the budget that keeps and postpones every unit, or 0 if that gains nothing."""
        if self._config.stage < 2 or self._planner.layout.world_size == 1:
            return 0
        return sum(self._planner.plan_for(sys.maxsize, with_sums=group_size > 1).shares)

    def _group_size(self, given: Assumptions) -> int:
        count, plain = given.micro_steps, self._predict(given, _Trial(self._plain))
        timing = time_step(plain.events, point_of(plain.explanation.job, given), given)
        if timing.exposed < _HIDDEN * timing.step or not (blocks := self._blocks(given, 1)):
            return 1
        lean, overlapping = (self._predict(given, _leanest(blocks, b)) for b in (0, self._plain))
        pair, whole = (self.minimum(given, size) - lean.peak for size in (2, count))
        caps = self._full_budget(1), self._config.budget_bytes or math.inf
        kept, most = (max(0, cap - self._window) for cap in caps)
        return choose.choose_group_size(
            list(blocks.values()),
            self._spendable - lean.peaks,
            overlapping.peaks - lean.peaks,
            count,
            lambda size: int(np.interp(size, (2, count), (pair, whole))),
            choose.Traffic(timing.compute / count, timing.communication / count, int(kept), most),
            _rates(given),
        )

    def _trace(self, given: Assumptions, level: Level, lazy_logits: bool = True) -> Trace:
        return self._traces.get(self._planner, given.sizes, level, lazy_logits)

    def _blocks(self, given: Assumptions, group_size: int) -> dict[Call, choose.Block]:
        """Describe each block's forward that has a backward."""
        point, traces = Point(given.sizes), {level: self._trace(given, level) for level in Level}
        costs = {level: costs_of(trace.calls, point, group_size) for level, trace in traces.items()}
        on_host = {level: sum(c.saved for c in own.values()) for level, own in costs.items()}
        fit_host = {level for level, n in on_host.items() if 0 < n <= SLAB_FILL * self._host_room}
        intervals = {call: number for number, call in enumerate(traces[Level.INPUT].calls)}
        calls = [call for call in costs[Level.INPUT] if all(call in c for c in costs.values())]
        blocks, offloads_all = {}, self._config.offload_activations
        for call in calls:
            # The last block's saved tensors are needed again at once.
            may_offload = Level.INPUT in fit_host and call != calls[-1]
            own = {level: costs[level][call] for level in Level}
            options = choose.options_of(own, _rates(given), may_offload, offloads_all)
            options = [o for o in options if offloads_all or not o.offloads or o.level in fit_host]
            blocks[call] = choose.Block(options, intervals[call], intervals[call.backward])
        return blocks

    def _explain(self, given: Assumptions, trial: _Trial) -> tuple[Trace, Explanation]:
        """Lower and schedule a plan. The result serves all sizes for which its traces hold."""
        options = trial.options or {}
        chosen = {c: (self._trace(given, o.level), o.offloads) for c, o in options.items()}
        first = next((option.level for option in options.values()), Level.EVERYTHING)
        trace = self._trace(given, first, lazy_logits=trial.options is not None)
        key = trace, *chosen.items(), trial.budget, trial.group_size
        if key not in self._explanations:
            planner, offloads_all = self._planner, self._config.offload_activations
            calls = {c: (own.calls, offloads) for c, (own, offloads) in chosen.items()}
            graphs = with_options(trace.graphs, trace.calls, calls, offloads_all)
            planner.set_budget(trial.budget)
            pieces = {cut.direction: [planner.lower(cut, offloads=True)] for cut in graphs}
            self._explanations[key] = explain_pieces(
                self._traces.model,
                planner,
                pieces,
                given,
                self._states,
                group_size=trial.group_size,
            )
        return trace, self._explanations[key]

    def _predict(self, given: Assumptions, trial: _Trial) -> Step:
        trace, explanation = self._explain(given, trial)
        point = point_of(job := explanation.job, given)
        events, tracker, _ = simulate(job, given.micro_steps, point)
        peak, options = sum(tracker.peak.values()), trial.options or {}
        levels = {call.block: Level.EVERYTHING for call in trace.calls if call.block}
        plan = MemoryPlan(
            self._limit,
            levels | {call.block: option.level for call, option in options.items()},
            trial.budget,
            lazy_logits=trial.options is not None and trace.has_logits,
            offloads=any(option.offloads for option in options.values()),
            peak=peak,
        )
        # The simulation fills the last group, which may be a smaller one.
        share = given.micro_steps / (given.micro_steps + -given.micro_steps % trial.group_size)
        return Step(
            dataclasses.replace(explanation, assumptions=given, memory_plan=plan),
            plan,
            events,
            peak,
            _peaks_by_call(events, trace),
            sum(tracker.now.values()) + tracker.now["gradients"],
            share * step_seconds(events, point, given),
        )


def _leanest(
    blocks: Mapping[Call, choose.Block], budget: int | None, group_size: int = 1
) -> _Trial:
    return _Trial(budget, {call: block.options[0] for call, block in blocks.items()}, group_size)


def _rates(given: Assumptions) -> Rates:
    return Rates(given.flops, given.bandwidth, given.host_bandwidth, given.transfers_use_cores)


def _peaks_by_call(events: Iterable[Event], trace: Trace) -> np.ndarray:
    """Return the most memory of any micro-step from the start of each call to that of the next."""
    calls = (number for number, computes in enumerate(trace.calls.values()) for _ in computes)
    following, peaks, call = itertools.cycle(calls), [0] * len(trace.calls), 0
    for event in events:
        call = next(following) if event.op == Compute.op else call
        peaks[call] = max(peaks[call], sum(event.memory.values()))
    return np.array(peaks)
