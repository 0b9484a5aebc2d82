"""Plans one model's graphs under one budget. Training and the offline dump both use it."""

import functools
import pkgutil
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn

from zerograph.config import Config, name_of_pass
from zerograph.errors import ConfigError, ScheduleError
from zerograph.passes import ir
from zerograph.passes.find_activations import find_activations
from zerograph.passes.fuse_accumulation import fuse_accumulation
from zerograph.passes.measure_costs import measure_costs
from zerograph.passes.pipeline import PIPELINE, Pass, to_schedule
from zerograph.passes.plan_update import plan_update
from zerograph.planning.budget import MemoryModel, spend_budget
from zerograph.schedule.nodes import (
    Compute,
    Direction,
    Kernel,
    ReduceScatter,
    Schedule,
    UpdateSchedule,
)
from zerograph.schedule.plan import GradientTally, GraphRequirements, Plan
from zerograph.schedule.verify import verify, verify_update
from zerograph.sharding.backend_traits import BackendTraits
from zerograph.sharding.layout import Layout

# The rest of the headroom is for fragmentation, longer sequences, and other processes.
_SHARE_SPENT = 0.8


@dataclass(frozen=True, eq=False)
class SegmentedGraph:
    """A graph that is cut into segments, which is the part of a schedule that no plan changes."""

    graph: fx.Graph
    direction: Direction

    def renamed(self, params: Mapping[int, int]) -> "SegmentedGraph":
        """Return the same segments for other parameters, which lie alike in their units."""
        graph = ir.copy_of(self.graph)
        node: Any
        for node in ir.calls(graph, Compute):
            for name in ir.PARAMETER_FIELDS:
                node.update_kwarg(name, tuple(params[param] for param in ir.field(node, name)))
        for node in ir.calls(graph, ir.reduce):
            node.update_arg(1, params[node.args[1]])
        return SegmentedGraph(graph, self.direction)

    def recomputed(self) -> "SegmentedGraph":
        """Return this forward as a checkpoint repeats it: prefetching backward, no offload."""
        graph = ir.copy_of(self.graph)
        for compute in ir.calls(graph, Compute):
            compute.meta.pop("activations", None)
        return SegmentedGraph(graph, "backward")


class Planner:
    """Holds a model's plan and its schedules. It never communicates."""

    def __init__(
        self, config: Config, layout: Layout, traits: BackendTraits, model: nn.Module
    ) -> None:
        self.config = config
        self.layout = layout
        self.traits = traits
        self.trainable = frozenset(i for i, p in enumerate(model.parameters()) if p.requires_grad)
        self.budget = config.budget_bytes
        self._own_passes = [(name_of_pass(own), _resolve(own)) for own in config.passes]
        self._requirements = GraphRequirements()
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._schedules: dict[tuple[Any, ...], Schedule] = {}
        self._fallback_graphs: dict[tuple[Direction, frozenset[int]], SegmentedGraph] = {}
        # A budget that is too small, or a faulty pass, shows before the model is changed.
        self.fallback("forward")
        self.fallback("backward")

    def plan(self, coalescing: bool = False) -> Plan:
        """The plan for the budget, the trainable parameters, and the graphs seen so far."""
        budget = self.budget
        # Without a budget, what the graphs need changes nothing.
        requirements = GraphRequirements() if budget is None else self._requirements
        key = budget, coalescing, self.trainable, requirements
        if key not in self._plans:
            memory_model = MemoryModel(
                self.config, self.layout, self.traits, self.trainable, requirements
            )
            if budget is not None and self.config.memory_budget == "auto":
                budget = max(budget, sum(memory_model.default().shares))
            self._plans[key] = spend_budget(memory_model, budget, coalescing)
        return self._plans[key]

    @functools.cached_property
    def update(self) -> UpdateSchedule:
        """The verified schedule of an optimizer step."""
        schedule = plan_update(self.layout)
        verify_update(schedule, self.layout)
        return schedule

    def spend_headroom(self, headroom: int) -> None:
        """Set the budget that `"auto"` stands for, given what a step without one leaves free."""
        self.budget = sum(self.plan().shares) + max(0, int(_SHARE_SPENT * headroom))

    def may_postpone(self, coalescing: bool) -> bool:
        """Whether a plan of this model may leave gradients unreduced between micro-steps."""
        return coalescing or self.config.stage < 2 or self.config.memory_budget is not None

    def cut(
        self,
        graph: fx.Graph,
        direction: Direction,
        build_kernel: Callable[[fx.GraphModule], Kernel] | None = None,
        accumulates: bool = False,
    ) -> SegmentedGraph:
        """Cut a graph with markers. Without `build_kernel`, its schedules cannot run.

        With `accumulates`, its matrix products can add gradients to their postponed sums.
        """
        graph = PIPELINE[0](graph, ir.Context(self.layout, direction, self.plan(), self.trainable))
        if accumulates:
            fuse_accumulation(graph, self.layout)
        if build_kernel is not None:
            for compute in ir.calls(graph, Compute):
                compute.meta["kernel"] = build_kernel(compute.meta["segment"])
        return SegmentedGraph(graph, direction)

    def measure(
        self, segmented: SegmentedGraph, outputs: int | None, names: Mapping[Any, Any] | None = None
    ) -> None:
        """Note the segments' costs and large activations. Arguments as `measure_costs`."""
        measure_costs(segmented.graph, outputs, self.config.backend == "inductor", names)
        if self.config.offload_activations:
            find_activations(segmented.graph, outputs, self.config.activation_threshold, names)

    def schedule(self, segmented: SegmentedGraph, coalescing: bool = False) -> Schedule:
        """The verified schedule. A graph that needs more than the plan foresaw changes the plan."""
        key = segmented, self.plan(coalescing), self.trainable
        if key not in self._schedules:
            context = ir.Context(self.layout, segmented.direction, key[1], self.trainable)
            stages = self.stages(segmented, context.plan)
            graph = next(graph for name, graph in stages if name == PIPELINE[-1].__name__)
            markers = ir.calls(segmented.graph, ir.reduce)
            gradients: frozenset[Any] = frozenset(marker.args[1] for marker in markers)
            schedule = to_schedule(graph, context, gradients)
            self._requirements |= _requirements_of(schedule, self.layout)
            if self.plan(coalescing) != context.plan:
                return self.schedule(segmented, coalescing)
            verify(schedule, self.layout)
            for name, graph in stages:
                schedule = _check_own(name, graph, context, schedule)
            self._schedules[key] = replace(schedule, source=segmented)
        return self._schedules[key]

    def fallback(self, direction: Direction, coalescing: bool = False) -> Schedule:
        """The schedule for the code that Dynamo cannot capture."""
        key = direction, self.trainable
        if key not in self._fallback_graphs:
            self._fallback_graphs[key] = self.cut(
                self._graph_in_execution_order(direction), direction
            )
        return self.schedule(self._fallback_graphs[key], coalescing)

    def stages(self, segmented: SegmentedGraph, plan: Plan) -> Iterator[tuple[str, fx.Graph]]:
        """The graph after each pass, which the next pass changes in place."""
        context = ir.Context(self.layout, segmented.direction, plan, self.trainable)
        graph = ir.copy_of(segmented.graph)
        yield PIPELINE[0].__name__, graph
        for name, run in [(run.__name__, run) for run in PIPELINE[1:]] + self._own_passes:
            graph = run(graph, context)
            yield name, graph

    def require_pass(self, name: str) -> None:
        """Raise unless the pipeline has a pass of this name."""
        names = [run.__name__ for run in PIPELINE] + [own for own, _ in self._own_passes]
        if name not in names:
            raise ConfigError(f"There is no pass '{name}'. Choose from {', '.join(names)}.")

    def forget(self) -> None:
        """Drop the plans and the schedules."""
        self._plans.clear()
        self._schedules.clear()

    def _graph_in_execution_order(self, direction: Direction) -> fx.Graph:
        """Build a graph with one opaque op for each unit, in the expected order of execution."""
        order = ir.execution_order_of(self.layout, direction)
        graph = fx.Graph()
        value = graph.placeholder("value")
        last_stop = {unit: stop for stop, unit in enumerate(order)}
        for stop, unit in enumerate(order):
            params = self.layout.units[unit].params
            weights = [graph.call_function(ir.read, (param,)) for param in params]
            value = graph.call_function(torch.stack, ([value, *weights],))
            if direction == "backward" and stop == last_stop[unit]:
                for param in self.trainable.intersection(params):
                    graph.call_function(ir.reduce, (value, param))
        graph.output((value,))
        return graph


def _requirements_of(schedule: Schedule, layout: Layout) -> GraphRequirements:
    stops, most = set(), 0
    tally = GradientTally(layout)
    for node in schedule.nodes:
        if isinstance(node, ReduceScatter):
            tally.remove(node.params)
        elif isinstance(node, Compute):
            units = {layout.specs[param].unit for param in node.weights}
            stops.add(frozenset(unit for unit in units if not layout.units[unit].packed))
            tally.add(node.gradients)
            most = max(most, tally.nbytes)
            tally.remove(node.absorbs)
    return GraphRequirements(frozenset(stop for stop in stops if len(stop) > 1), most)


def _check_own(name: str, graph: Any, context: ir.Context, before: Schedule) -> Schedule:
    """Verify what a user's pass returned."""
    try:
        if not isinstance(graph, fx.Graph):
            raise ScheduleError(f"it returned {graph!r} in place of a graph")
        schedule = to_schedule(graph, context, before.gradients)
        if _segments(schedule) != _segments(before):
            raise ScheduleError("it added, dropped or reordered compute")
    except (ScheduleError, TypeError) as error:
        raise ScheduleError(
            f"The pass '{name}' left no schedule: {error}. Mend it, or take it out of 'passes'."
        ) from None
    verify(schedule, context.layout, culprit=name)
    return schedule


def _segments(schedule: Schedule) -> list[tuple[int, ...]]:
    # Segments draw random numbers, and may have other effects that their inputs do not show.
    return [node.weights for node in schedule.nodes if isinstance(node, Compute)]


def _resolve(own: Pass | str) -> Pass:
    try:
        found = pkgutil.resolve_name(own) if isinstance(own, str) else own
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"Cannot import '{own}' of 'passes': {error}. Check the name.") from None
    if not callable(found):
        raise ConfigError(f"'{own}' of 'passes' is no function. Check the name.")
    return found  # type: ignore[no-any-return]


class SegmentedGraphCache:
    """One model's segmented graphs. Equal blocks share one cut, and invalidation keeps them."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._graphs: dict[Hashable, SegmentedGraph] = {}
        self._templates: dict[Hashable, tuple[Sequence[int], SegmentedGraph]] = {}

    def get(
        self,
        graph: Hashable,
        params: tuple[int, ...],
        recomputed: bool,
        segmented: Callable[[], SegmentedGraph],
    ) -> SegmentedGraph:
        """Return the graph's segments for these parameters, and call `cut` if they are new."""
        key = graph, params, recomputed
        if key not in self._graphs:
            kind = graph, self._pattern(params)
            if kind not in self._templates:
                self._templates[kind] = params, segmented()
            first, template = self._templates[kind]
            own = template.renamed(dict(zip(first, params, strict=True)))
            self._graphs[key] = own.recomputed() if recomputed else own
        return self._graphs[key]

    def _pattern(self, params: Sequence[int]) -> Hashable:
        """All that cutting looks at: which are the same, share a unit, or are packed."""
        units = [self._layout.specs[param].unit for param in params]
        packed = tuple(self._layout.units[unit].packed for unit in units)
        return _by_first_appearance(params), _by_first_appearance(units), packed


def _by_first_appearance(numbers: Sequence[int]) -> tuple[int, ...]:
    order: dict[int, int] = {}
    return tuple(order.setdefault(number, len(order)) for number in numbers)
