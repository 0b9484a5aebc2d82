"""Finds the fastest way to run a step inside a memory limit, from traces on fake tensors.

The step is traced with all blocks at one level of recomputation, from the fastest level on, until
the cost model says that it fits. The next faster level then gets as many of the last blocks as
there is room for. The backward frees those before it recomputes any other. Offloading the saved
tensors, and a leaner level that pays for kept and postponed units, are taken where the cost model
finds them faster. Only if nothing fits are the logits made lazy, and then overlap is given up.
"""

import bisect
import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from zerograph.analysis import trace as offline
from zerograph.analysis.assumptions import Assumptions
from zerograph.analysis.explain import explain_pieces
from zerograph.analysis.folding import NotRegular
from zerograph.analysis.prediction import point_of
from zerograph.analysis.simulation import Job, simulate
from zerograph.analysis.timing import step_seconds
from zerograph.capture.recomputation import find_stacks
from zerograph.capture.regions import choose_roles
from zerograph.errors import ConfigError
from zerograph.passes import ir
from zerograph.planning.planner import Planner
from zerograph.quantities import format_bytes
from zerograph.schedule.nodes import Compute
from zerograph.schedule.plan import Level, MemoryPlan
from zerograph.sharding.footprint import OptimizerFootprint

# The cost model does not see every temporary of a kernel.
MARGIN = 1.03
# The rates are assumed, so a predicted gain must be this large to pay for more recomputation.
_LEAST_GAIN = 0.02
# A first, a middle and a last one.
ACCUMULATING = 3


class Traces:
    """A model's traces by level. Each serves all sizes and layouts for which it holds."""

    def __init__(
        self,
        make_inputs: Callable[[Mapping[Any, Any]], Any],
        around: Callable[[nn.Module], Any] = contextlib.nullcontext,
        device: torch.device = offline.CPU,
    ) -> None:
        self._make_inputs, self._around, self._device = make_inputs, around, device
        self._known: dict[Hashable, list[tuple[Level, offline.Trace]]] = {}

    def get(
        self, model: nn.Module, planner: Planner, sizes: Mapping[Any, int], level: Level, lazy: bool
    ) -> offline.Trace:
        """Return a trace in which the script keeps the outputs until the backward has ended."""
        units = tuple((unit.params, unit.packed) for unit in planner.layout.units)
        known = self._known.setdefault((units, planner.trainable, lazy), [])
        holding = {own: trace for own, trace in known if trace.holds_for(sizes)}
        if level in holding:
            return holding[level]
        stacks = find_stacks(choose_roles(model, planner.config.capture_mode))
        levels = {block: level for stack in stacks for block in stack}
        trace = None
        if holding:
            with contextlib.suppress(NotRegular):
                trace = next(iter(holding.values())).with_levels(levels)
        if trace is None:
            example = offline.Example(sizes, self._make_inputs, self._device)
            with self._around(model):
                trace = offline.capture(
                    model, example, planner, levels=levels, holds_outputs=True, lazy_logits=lazy
                )
        known.append((level, trace))
        return trace


class _Trial(NamedTuple):
    """A plan with all blocks at one level."""

    level: Level
    budget: int | None
    lazy_logits: bool = False
    offloads: bool = False


class _Step(NamedTuple):
    """What the cost model predicts for a trial."""

    peak: int
    saved: int  # the activations at the end of the forward
    outputs: int
    in_update: int  # the peak of an optimizer step that makes a temporary for each master
    seconds: float
    exposed: float
    called: Collection[nn.Module]  # some blocks of each stack that runs


class MemoryPlanner:
    """Plans a step of given sizes. It changes neither the model nor its planner.

    Args:
        model: The model, compiled or not.
        planner: The model's.
        traces: The model's.
        given: The machine's rates, the inputs' sizes and the number of micro-steps.
        optimizer_states: What the optimizers keep.
        has_host_link: Whether the device has memory of its own, which activations can leave.
        coalescing: Whether the step runs inside `coalesce_grad_reduction`.
        held_outputs: The bytes of earlier outputs that the script keeps during the forward, or
            `None` if it drops them.
    """

    def __init__(
        self,
        model: nn.Module,
        planner: Planner,
        traces: Traces,
        given: Assumptions,
        optimizer_states: OptimizerFootprint,
        *,
        has_host_link: bool,
        coalescing: bool = False,
        held_outputs: int | None = None,
    ) -> None:
        self._model, self._traces, self._given = model, traces, given
        self._config = config = planner.config
        self._planner = Planner(config, planner.layout, planner.traits, model)
        self._optimizer_states, self._coalescing = optimizer_states, coalescing
        self._held_outputs = held_outputs
        self._may_offload = has_host_link and not config.offload_activations
        roles = choose_roles(model, config.capture_mode)
        names = {module: name for name, module in model.named_modules()}
        self._blocks = dict(model.named_modules())
        self._stacks = [[names[block] for block in stack] for stack in find_stacks(roles)]
        self._levels = list(Level) if self._stacks else [Level.EVERYTHING]
        # Only a graph that has both the head and the loss can leave the logits out.
        self._may_be_lazy = model not in roles
        self._steps: dict[tuple[_Trial, Hashable], _Step] = {}
        self._jobs: dict[tuple[offline.Trace, _Trial], Job] = {}
        self._group_size = 1
        self._note_window()

    def _note_window(self) -> None:
        self._window = self._spent(None)
        cap = self._config.budget_bytes
        self._least_budget = cap if cap is not None and cap < self._window else None
        vars(self).pop("_most_budget", None)

    def resized(self, sizes: Mapping[Any, int], micro_steps: int) -> "MemoryPlanner":
        """Return a planner for other inputs, which shares this one's schedules."""
        other = copy.copy(self)
        other._given = dataclasses.replace(self._given, sizes=sizes, micro_steps=micro_steps)
        other._steps = {}
        return other

    def in_groups(self, size: int) -> "MemoryPlanner":
        """Return a planner for micro-batches that pass each block in groups of this size."""
        if size == self._group_size:
            return self
        other = self.resized(self._given.sizes, self._given.micro_steps)
        other._group_size = size
        other._planner = Planner(
            self._config, self._planner.layout, self._planner.traits, self._model
        )
        other._planner.make_room_for_sums()
        other._jobs = {}
        other._note_window()
        return other

    def fastest_grouping(self, limit: int, micro_batches: int) -> MemoryPlan | None:
        """Choose between the fewest groups that fit, and single micro-batches that keep units."""
        alone = self.fastest_if_any(limit)
        if alone is None or self._config.stage < 2 or not self._stacks:
            return alone
        if alone.exposed <= _LEAST_GAIN * alone.seconds:
            return alone
        sizes = sorted({-(-micro_batches // count) for count in range(1, micro_batches)})
        planner_for = functools.cache(self.in_groups)

        def is_too_large(size: int) -> bool:
            planner = planner_for(size)
            trial = _Trial(
                self._levels[-1], self._least_budget, alone.lazy_logits, self._may_offload
            )
            return not planner._fits(limit, trial)

        sizes = sizes[: bisect.bisect_left(sizes, True, key=is_too_large)]
        while sizes:
            size, steps = sizes[-1], self._given.micro_steps
            plan = planner_for(size).fastest_if_any(limit)
            # The last group may be a smaller one.
            seconds = plan.seconds * steps / (size * -(-steps // size)) if plan else math.inf
            if plan is not None and seconds < (1 - _LEAST_GAIN) * alone.seconds:
                return dataclasses.replace(plan, seconds=seconds)
            sizes = [smaller for smaller in sizes if 2 * smaller <= size]
        return alone

    def can_fit(self, limit: int) -> bool:
        """Whether any plan fits."""
        return any(
            self._fits(limit, trial)
            for trial in self._lean_trials()
            if not trial.lazy_logits or self._may_need_lazy(limit, trial.budget)
        )

    def fastest(self, limit: int) -> MemoryPlan:
        """Choose the plan with its budget, or raise `ConfigError` with the least limit."""
        if (plan := self.fastest_if_any(limit)) is None:
            raise self._too_small(limit)
        return plan

    def fastest_if_any(self, limit: int) -> MemoryPlan | None:
        """Choose the plan with its budget, if any fits."""
        best = self.within(limit, self._least_budget)
        if best is None:
            return self.within(limit, 0)
        if best.lazy_logits or best.offloads or self._most_budget is None:
            return best
        leanest = best.leanest
        for level in (level for level in self._levels if level >= leanest):
            is_free = set(best.levels.values()) <= {level}
            enough = math.inf if is_free else (1 - _LEAST_GAIN) * best.seconds
            if self._predict(_Trial(leanest, self._most_budget)).seconds > enough:
                break
            if (budget := self._budget_left(limit, level)) is not None:
                plan = self._mixed(limit, _Trial(level, budget))
                best = plan if plan is not None and plan.seconds < enough else best
            if best.budget == self._most_budget:
                break
        return best

    def within(self, limit: int, budget: int | None) -> MemoryPlan | None:
        """Choose the plan for a budget that is given, if any fits."""
        for lazy in (False, True):
            leanest = _Trial(self._levels[-1], budget, lazy)
            if lazy and not self._may_need_lazy(limit, budget):
                break
            best = self._mixed(limit, leanest)
            if self._may_offload and (best is None or best.leanest > Level.PRODUCTS):
                # The results of matrix products would take too much of the host and its link.
                for level in self._levels[-2:]:
                    trial = leanest._replace(level=level, offloads=True)
                    enough = math.inf if best is None else (1 - _LEAST_GAIN) * best.seconds
                    if self._fits(limit, trial) and self._predict(trial).seconds < enough:
                        best = self._uniform(limit, trial)
            if best is not None:
                return best
        return None

    def _may_need_lazy(self, limit: int, budget: int | None) -> bool:
        """Whether the logits, with a soft cap's two temporaries, could be what is too much."""
        step = self._predict(_Trial(self._levels[-1], budget, offloads=self._may_offload))
        return self._may_be_lazy and step.outputs > 0 and step.peak - 3 * step.outputs < limit

    def leanest(self, limit: int) -> MemoryPlan:
        """Return the plan that takes the least memory, whether or not it fits."""
        return self._uniform(limit, min(self._lean_trials(), key=lambda t: self._predict(t).peak))

    def unpredicted(self, limit: int) -> MemoryPlan:
        """Return the plan for a model that cannot be traced, which recomputes every block."""
        levels = {block: Level.INPUT for stack in self._stacks for block in stack}
        return MemoryPlan(limit, levels, self._least_budget)

    def _fits(self, limit: int, trial: _Trial) -> bool:
        return self._worst_peak(trial) * MARGIN <= limit

    def _worst_peak(self, trial: _Trial) -> int:
        """Return the peak for which a trial must have room.

        A budget must also hold if a backward turns out to run under `no_sync`, and it must leave
        room for the temporaries of an optimizer that is not fused.
        """
        if not trial.budget:
            return self._predict(trial).peak
        steps = max(ACCUMULATING * self._group_size, self._given.micro_steps)
        given = dataclasses.replace(self._given, micro_steps=steps, uses_no_sync=True)
        step = self._predict(trial, given)
        return max(step.peak, step.in_update * (trial.budget != self._least_budget))

    def _uniform(self, limit: int, trial: _Trial) -> MemoryPlan:
        step = self._predict(trial)
        levels = {block: trial.level for stack in self._stacks_run(step) for block in stack}
        return MemoryPlan(
            limit, levels, *trial[1:], step.peak, step.seconds, step.exposed, self._group_size
        )

    def _stacks_run(self, step: _Step) -> list[list[str]]:
        return [s for s in self._stacks if any(self._blocks[name] in step.called for name in s)]

    def _mixed(self, limit: int, leanest: _Trial) -> MemoryPlan | None:
        """Return the fastest levels that fit, up to the trial's."""
        trials = [leanest._replace(level=level) for level in self._levels if level <= leanest.level]
        if not (self._fits(limit, trials[0]) or self._fits(limit, leanest)):
            return None
        position = next(i for i, trial in enumerate(trials) if self._fits(limit, trial))
        plan = self._uniform(limit, trials[position])
        if position == 0:
            return plan
        faster = trials[position - 1]
        lean, rich = self._predict(trials[position]), self._predict(faster)
        gain = max(1, rich.saved - lean.saved)
        excess = self._worst_peak(faster) - limit / MARGIN
        stacks = self._stacks_run(lean)
        counts = [math.ceil(min(1, excess / gain) * len(stack)) for stack in stacks]
        share = min((n / len(stack) for stack, n in zip(stacks, counts, strict=True)), default=1)
        if share == 1:
            return plan
        last = (b for stack, count in zip(stacks, counts, strict=True) for b in stack[count:])
        return dataclasses.replace(
            plan,
            levels={**plan.levels, **dict.fromkeys(last, faster.level)},
            peak=max(lean.peak, int(rich.peak - share * gain)),
            seconds=share * lean.seconds + (1 - share) * rich.seconds,
        )

    def _spent(self, budget: int | None) -> int:
        self._planner.budget = budget
        return sum(self._planner.plan(self._coalescing).shares)

    @functools.cached_property
    def _most_budget(self) -> int | None:
        """The budget that buys all there is, or `None` if there is nothing to buy."""
        if self._config.stage < 2 or self._planner.layout.world_size == 1:
            return None
        most = self._spent(self._config.budget_bytes or sys.maxsize)
        return most if most > self._window else None

    def _budget_left(self, limit: int, level: Level) -> int | None:
        """Return the largest budget that is found to fit beside this level."""
        assert self._most_budget is not None
        room = int(limit / MARGIN)
        budget = self._window + room - self._predict(_Trial(level, None)).peak
        while (budget := min(budget, self._most_budget)) > self._window:
            trial = _Trial(level, budget := self._spent(budget))
            if (excess := self._worst_peak(trial) - room) <= 0:
                return budget if budget > self._window else None
            budget -= excess
        return None

    def _lean_trials(self) -> Iterator[_Trial]:
        for lazy, budget in itertools.product({False, self._may_be_lazy}, (self._least_budget, 0)):
            yield _Trial(self._levels[-1], budget, lazy, self._may_offload)
        # Where the weights take most, recomputation only raises the peak.
        yield _Trial(self._levels[0], self._least_budget)

    def _predict(self, trial: _Trial, given: Assumptions | None = None) -> _Step:
        given = given or self._given
        key = trial, (given.micro_steps, given.uses_no_sync)
        if key not in self._steps:
            self._steps[key] = self._simulate(trial, given)
        return self._steps[key]

    def _job(self, trace: offline.Trace, trial: _Trial) -> Job:
        if (trace, trial) not in self._jobs:
            planner = self._planner
            planner.budget = trial.budget
            planner.offloads_activations = trial.offloads or self._config.offload_activations
            pieces = {cut.direction: [planner.lower(cut)] for cut in trace.graphs}
            self._jobs[trace, trial] = explain_pieces(
                self._model,
                planner,
                pieces,
                self._given,
                self._optimizer_states,
                self._coalescing,
                group_size=self._group_size,
            ).job
        return self._jobs[trace, trial]

    def _simulate(self, trial: _Trial, given: Assumptions) -> _Step:
        trace = self._traces.get(
            self._model, self._planner, given.sizes, trial.level, trial.lazy_logits
        )
        job = self._job(trace, trial)
        point = point_of(job, given)
        events, tracker, _ = simulate(job, given.micro_steps, point, given.uses_no_sync)
        forward, backward = (
            [event.memory for event in events if event.phase.direction == direction]
            for direction in ("forward", "backward")
        )
        peak = sum(tracker.peak.values())
        # What the backward has not freed is the outputs.
        computes = (node for graph in trace.graphs for node in ir.calls(graph.graph, Compute))
        outputs = self._group_size * sum(point(node.meta["cost"]().growth) for node in computes)
        if self._held_outputs is not None:
            highest = max(sum(memory.values()) for memory in forward)
            peak = max(peak, highest + max(outputs, self._held_outputs))
        in_update = sum(tracker.now.values()) + tracker.now["gradients"]
        seconds = step_seconds(events, point, given)
        compute = sum(event.phase.repeats * point(event.flops) for event in events) / given.flops
        return _Step(
            peak,
            backward[0]["activations"],
            outputs,
            in_update,
            seconds,
            seconds - compute,
            trace.called,
        )

    def _too_small(self, limit: int) -> ConfigError:
        def least(micro_steps: int) -> int:
            given = dataclasses.replace(self._given, micro_steps=micro_steps)
            peaks = (self._predict(trial, given).peak for trial in self._lean_trials())
            return math.ceil(min(peaks) * MARGIN / 2**20)

        config, alone, accumulating = self._config, least(1), least(ACCUMULATING)
        minimum = f"{accumulating} MiB"
        if alone < accumulating and self._given.micro_steps == 1:
            minimum += f" ({alone} MiB without gradient accumulation)"
        remedies = ["a smaller micro-batch or a shorter sequence"]
        remedies += ["stage 3"] * (config.stage < 3) + ["precision='bf16'"] * (not config.precision)
        remedies += ["offload_optimizer='cpu'"] * (not config.offload_optimizer)
        remedies += ["capture='blocks'"] * (config.capture == "model")
        return ConfigError(
            f"'memory_limit' is {format_bytes(limit)}, and the minimum for these inputs is "
            f"{minimum}{', with every block recomputed' * bool(self._stacks)}. Raise it, or use "
            f"{', '.join(remedies)}, or more ranks."
        )
