"""Predicts the plan that training chooses under a memory limit, from traces on fake tensors.

A simulation of the leanest plan stands in for the device's meter, and the traces give the blocks'
costs. `choose` spends what is free, and a simulation of its choice is the prediction.
"""

import copy
import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import fx

from zerograph.analysis.assumptions import Assumptions
from zerograph.analysis.explanation import Explanation, explain_pieces
from zerograph.analysis.formulas import RANKS, Point, Traffic, model_states
from zerograph.analysis.prediction import Timeline
from zerograph.analysis.simulation import Simulation
from zerograph.analysis.trace import Call, Trace, Traces
from zerograph.memory import choose
from zerograph.memory.rates import Rates
from zerograph.offload.copy_engine import SLAB_FILL
from zerograph.optim.from_config import footprint_of
from zerograph.passes import ir
from zerograph.passes.offload import Activations
from zerograph.planning.planner import Planner, SegmentedGraph
from zerograph.schedule.nodes import Compute, Cost
from zerograph.schedule.plan import Level, MemoryPlan

# Groups save only transfers. They gain nothing where a step waits less than this share for those.
_HIDDEN = 0.02


class Step(NamedTuple):
    """What the cost model predicts for a plan."""

    explanation: Explanation
    plan: MemoryPlan
    timeline: Timeline
    peak: int
    peaks: np.ndarray  # the peak in each of the trace's calls
    in_update: int  # the peak of an optimizer step that makes a temporary for each gradient


class MemoryPlanner:
    """Plans the steps of one model and layout inside a rank's limits. The planner stays as it is.

    Attributes:
        on_host: The bytes of the model states that are offloaded to the host.
        holds_states: Whether the model states alone are inside both limits.
    """

    def __init__(self, planner: Planner, traces: Traces, limit: int, host_limit: float) -> None:
        config, layout = planner.config, planner.layout
        self._planner, self._config, self._traces = copy.copy(planner), config, traces
        self._limit, self._spendable = limit, int(choose.SHARE_SPENT * limit)
        self._states = footprint_of(config.optimizer, layout, planner.trainable)
        tiers = model_states(layout, config, planner.trainable, self._states)
        point = Point({RANKS: layout.world_size})
        on_device, self.on_host, _ = (sum(map(point, kinds.values())) for kinds in tiers.values())
        self._on_device = on_device
        self.holds_states = on_device <= limit and self.on_host <= host_limit
        # The bytes that a rank may pin on the host for activations.
        self._host_room = host_limit - self.on_host if traces.example.on_gpu else 0
        self._explanations: dict[Hashable, Explanation] = {}
        self._steps: dict[Hashable, Step] = {}
        self._traffic = Traffic(layout, planner.traits)
        self._tiles: dict[Hashable, bool] = {}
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
        is_roomy = self._predict(given, self._plain, 1).peak <= self._spendable
        return is_roomy or self.leanest(given).peak <= self._limit

    def leanest(self, given: Assumptions, budget: int | None = 0, group_size: int = 1) -> Step:
        """Predict the step in which each block takes its leanest option."""
        blocks = self._blocks(given, group_size, richest=Level.INPUT)
        return self._predict(
            given, budget, group_size, {c: b.options[0] for c, b in blocks.items()}
        )

    def _plan(self, given: Assumptions, group_size: int) -> Step | None:
        room, richest = self._spendable, self._predict(given, self._plain, group_size)
        # Where the memory buys all that `choose` offers, the leaner levels need no trace.
        if richest.peak <= room:
            return self._with_budget(given, richest, group_size)
        if (lean := self.leanest(given, 0, group_size)).peak > self._limit:
            return None
        overlap = self.leanest(given, self._plain, group_size).peaks - lean.peaks
        blocks = self._blocks(given, group_size)
        while room > 0:
            free = room - lean.peaks
            choice = choose.choose(list(blocks.values()), free, overlap, limit=self._limit)
            options = dict(zip(blocks, choice.options, strict=True))
            step = self._predict(given, self._plain if choice.overlaps else 0, group_size, options)
            if step.peak <= self._limit:
                return step
            # Training too plans leaner when a step takes more than its costs have said.
            room -= step.peak - self._spendable
        return lean

    def _with_budget(self, given: Assumptions, plain: Step, group_size: int) -> Step:
        """Spend what a step without recomputation leaves free on kept and postponed units."""
        most = min(self._full_budget(group_size), self._config.budget_bytes or sys.maxsize)
        budget = min(most, self._window + self._spendable - max(plain.peak, plain.in_update))
        while budget > self._window:
            step = self._predict(given, budget, group_size)
            if (spare := self._spendable - max(step.peak, step.in_update)) >= 0:
                return step
            spent = sum(step.explanation.plan.shares)
            budget = spent + spare if spent <= budget else 0
        return plain

    def _full_budget(self, group_size: int) -> int:
        """Return the budget that keeps and postpones every unit, or 0 if that gains nothing."""
        if self._config.stage < 2 or self._planner.layout.world_size == 1:
            return 0
        return sum(self._planner.plan_for(sys.maxsize, with_sums=group_size > 1).shares)

    def _group_size(self, given: Assumptions) -> int:
        count, timing = given.micro_steps, self._predict(given, self._plain, 1).timeline
        if timing.exposed < _HIDDEN * timing.step or not (blocks := self._blocks(given, 1)):
            return 1
        lean = self.leanest(given)
        pair, whole = (self.leanest(given, 0, size).peak - lean.peak for size in (2, count))
        caps = self._full_budget(1), self._config.budget_bytes or math.inf
        kept, most = (max(0, cap - self._window) for cap in caps)
        return choose.choose_group_size(
            list(blocks.values()),
            self._spendable - lean.peaks,
            self.leanest(given, self._plain).peaks - lean.peaks,
            count,
            lambda size: int(np.interp(size, (2, count), (pair, whole))),
            choose.Traffic(timing.compute / count, timing.communication / count, int(kept), most),
            _rates(given),
        )

    def _trace(self, given: Assumptions, level: Level, lazy_logits: bool = True) -> Trace:
        return self._traces.get(self._planner, given.sizes, level, lazy_logits)

    def _may_tile(self, given: Assumptions) -> bool:
        """Whether training would offer tiles, and a block might end up with them."""
        if (key := (*given.sizes.values(), given.micro_steps)) not in self._tiles:
            point, trace = Point(given.sizes), self._trace(given, Level.INPUT)
            costs, rates = _costs_of(trace, point, 1), _rates(given)
            offers = point(trace.tokens) >= choose.FEWEST_TILED and any(
                choose.needs_tiles(own, len(costs), self._on_device, self._limit)
                for own in costs.values()
            )
            # `choose` would buy all tiles back where the next level fits, so they need no trace.
            plain = {c: choose.options_of({Level.INPUT: costs[c]}, rates, False)[0] for c in costs}
            self._tiles[key] = (
                offers and self._predict(given, self._plain, 1, plain).peak > self._spendable
            )
        return self._tiles[key]

    def _blocks(
        self, given: Assumptions, group_size: int, richest: Level = Level.EVERYTHING
    ) -> dict[Call, choose.Block]:
        """Describe each block's forward that has a backward."""
        leanest = Level.TILES if self._may_tile(given) else Level.INPUT
        traces = {n: self._trace(given, n) for n in Level if richest <= n <= leanest}
        point, room = Point(given.sizes), SLAB_FILL * self._host_room
        costs = {level: _costs_of(trace, point, group_size) for level, trace in traces.items()}
        on_host = {level: sum(c.saved for c in own.values()) for level, own in costs.items()}
        fit_host = {level for level, n in on_host.items() if n <= room}
        intervals = {call: number for number, call in enumerate(traces[Level.INPUT].calls)}
        calls = [call for call in costs[Level.INPUT] if all(call in c for c in costs.values())]
        blocks, offloads_all = {}, self._config.offload_activations
        for call in calls:
            levels = [Level.INPUT] if call.block in traces[Level.INPUT].checkpointed else costs
            own = {level: costs[level][call] for level in levels}
            # The first blocks fill the host. The last one's saved tensors are needed again at once.
            may_offload = 0 < own[max(own)].saved <= room and call != calls[-1]
            room -= own[max(own)].saved * may_offload
            first, *others = choose.options_of(own, _rates(given), may_offload, offloads_all)
            others = [o for o in others if offloads_all or not o.offloads or o.level in fit_host]
            backward = call._replace(direction="backward")
            blocks[call] = choose.Block([first, *others], intervals[call], intervals[backward])
        return blocks

    def _predict(
        self,
        given: Assumptions,
        budget: int | None,
        group_size: int,
        options: Mapping[Call, choose.Option] | None = None,
    ) -> Step:
        """Simulate a plan. Without options, the blocks save everything and the logits are real."""
        lazy_logits, options = options is not None, options or {}
        chosen = {c: (self._trace(given, o.level), o.offloads) for c, o in options.items()}
        first = next((option.level for option in options.values()), Level.EVERYTHING)
        trace = self._trace(given, first, lazy_logits)
        # A plan that is lowered and scheduled serves all sizes for which its traces hold.
        key = trace, *chosen.items(), budget, group_size
        if (sized := (key, lazy_logits, *given.sizes.values(), given.micro_steps)) in self._steps:
            return self._steps[sized]
        if (explanation := self._explanations.get(key)) is None:
            planner, graphs = self._planner, _mixed(trace, chosen, self._config.offload_activations)
            planner.set_budget(budget)
            pieces = {cut.direction: [planner.lower(cut, offloads=True)] for cut in graphs}
            explanation = self._explanations[key] = explain_pieces(
                self._traces.model, planner, pieces, given, self._states, group_size=group_size
            )
        step = Simulation(explanation.job, given, self._traffic)
        now, peak = step.tracker.now, sum(step.tracker.peak.values())
        levels = {call.block: Level.EVERYTHING for call in trace.calls if call.block}
        levels |= dict.fromkeys(levels.keys() & trace.checkpointed, Level.INPUT)
        levels |= {call.block: option.level for call, option in options.items()}
        offloads = any(option.offloads for option in options.values())
        lazy_logits &= trace.has_logits
        plan = MemoryPlan(self._limit, levels, budget, lazy_logits, offloads, peak)
        explanation = dataclasses.replace(explanation, assumptions=given, memory_plan=plan)
        in_update = sum(now.values()) + now["gradients"]
        peaks = _peaks_by_call(step, trace)
        self._steps[sized] = Step(explanation, plan, Timeline(step), peak, peaks, in_update)
        return self._steps[sized]


def _rates(given: Assumptions) -> Rates:
    return Rates(given.flops, given.bandwidth, given.host_bandwidth, given.transfers_use_cores)


def _costs_of(trace: Trace, point: Point, group_size: int) -> dict[Call, choose.LevelCosts]:
    """Return the costs of each block's forward that has a backward, for a group of this size."""
    costs = {}
    for call, computes in trace.calls.items():
        others = trace.calls.get(call._replace(direction="backward"))
        if call.block and call.direction == "forward" and others:
            forward, backward = _joined(computes), _joined(others)
            saved = point(forward.growth)
            costs[call] = choose.LevelCosts(
                group_size * saved,
                max(map(point, forward.peaks)) - saved,
                max(map(point, backward.peaks)),
                group_size * point(forward.flops),
                group_size * point(backward.recomputed or 0),
            )
    return costs


def _mixed(
    trace: Trace, chosen: Mapping[Call, tuple[Trace, bool]], offloads_all: bool
) -> list[SegmentedGraph]:
    """Copy a trace's graphs, with each chosen block's costs from the trace of its own level.

    A level changes no collective, so the segments themselves stay. Only the blocks that are chosen
    to offload keep their list of activations, unless all code offloads.
    """
    graphs = [SegmentedGraph(ir.copy_of(cut.graph), cut.direction) for cut in trace.graphs]
    copies = (compute for cut in graphs for compute in ir.calls(cut.graph, Compute))
    for call, computes in trace.calls.items():
        source, offloads = chosen.get(call._replace(direction="forward"), (trace, False))
        parts: list[Sequence[fx.Node]] = [[compute] for compute in source.calls[call]]
        if len(parts) != len(computes):
            parts = [source.calls[call], *[()] * (len(computes) - 1)]
        for part, compute in zip(parts, copies, strict=False):
            compute.meta = {"cost": functools.cache(functools.partial(_joined, part))}
            sizes = [c.meta["activations"].nbytes for c in part if "activations" in c.meta]
            if sizes and (offloads or offloads_all):
                compute.meta["activations"] = Activations((), sum(sizes))
    return graphs


def _joined(computes: Sequence[fx.Node]) -> Cost:
    """Return the cost of segments that run one after the other."""
    return _in_sequence(*(compute.meta["cost"]() for compute in computes))


@functools.lru_cache(256)
def _in_sequence(cost: Cost = Cost(), *others: Cost) -> Cost:  # noqa: B008, it is immutable
    for own in others:
        cost = cost._replace(
            flops=cost.flops + own.flops,
            peaks=(*cost.peaks, *(cost.growth + peak for peak in own.peaks)),
            growth=cost.growth + own.growth,
            recomputed=(cost.recomputed or 0) + (own.recomputed or 0) or None,
            sent=cost.sent + own.sent,
            expert_bytes=cost.expert_bytes + own.expert_bytes,
            expert_products=cost.expert_products + own.expert_products,
        )
    return cost


def _peaks_by_call(step: Simulation, trace: Trace) -> np.ndarray:
    """Return the most memory of any micro-step from the start of each call to that of the next."""
    calls = (number for number, computes in enumerate(trace.calls.values()) for _ in computes)
    following, peaks, call = itertools.cycle(calls), [0] * len(trace.calls), 0
    for event in step.events:
        call = next(following) if event.op == Compute.op else call
        peaks[call] = max(peaks[call], sum(event.memory.values()))
    return np.array(peaks)
