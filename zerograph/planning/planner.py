"""Plans one model's graphs under one budget. Training and the offline dump both use it."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from zerograph.config import Config, name_of_pass
from zerograph.errors import ConfigError
from zerograph.passes import ir
from zerograph.passes.cut_segments import cut_segments
from zerograph.passes.measure_costs import measure_costs
from zerograph.passes.offload import find_activations, offload_activations, plan_update
from zerograph.passes.pipeline import PIPELINE, build_graph, read_nodes
from zerograph.passes.reductions import fuse_accumulation, insert_buckets, insert_reductions
from zerograph.planning.budget import MemoryModel, spend_budget
from zerograph.planning.scheduler import Scheduler, resolve_pass
from zerograph.schedule.nodes import (
    AddToBucket,
    Compute,
    Direction,
    Kernel,
    Node,
    ReduceScatter,
    Segments,
    UpdateSchedule,
)
from zerograph.schedule.order import ExecutionOrder
from zerograph.schedule.plan import GradientTally, GraphRequirements, Plan
from zerograph.schedule.verify import verify_segments, verify_update
from zerograph.sharding.backend_traits import BackendTraits
from zerograph.sharding.layout import Layout


@dataclass(frozen=True, eq=False)
class SegmentedGraph:
    """A captured graph that is cut into segments. No plan changes it."""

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
        """Return this forward as a checkpoint repeats it, which offloads nothing."""
        graph = ir.copy_of(self.graph)
        for compute in ir.calls(graph, Compute):
            compute.meta.pop("activations", None)
        return SegmentedGraph(graph, self.direction)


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
        self._own_passes = [(name_of_pass(own), resolve_pass(own)) for own in config.passes]
        self._requirements = GraphRequirements()
        self._plans: dict[Hashable, Plan] = {}
        self._schedulers: dict[tuple[Any, ...], Scheduler] = {}
        # A budget that is too small, or a faulty pass, shows before the model is changed.
        scheduler = self.scheduler()
        scheduler.planned(scheduler.guess("forward"))
        scheduler.planned(scheduler.guess("backward"))

    def set_trainable(self, trainable: frozenset[int]) -> None:
        self.trainable = trainable

    def plan(self, coalescing: bool = False) -> Plan:
        """The plan for the budget, the trainable parameters, and the graphs seen so far."""
        return self.plan_for(self.budget, coalescing)

    def plan_for(
        self, budget: int | None, coalescing: bool = False, *, with_sums: bool = False
    ) -> Plan:
        """Return the plan that a budget would give. That of 0 has no overlap or idle buffer.

        With `with_sums`, its shares have the sums of a group of micro-batches.
        """
        # A limit has room for whole gradients only in a budget.
        coalescing &= bool(budget) or self.config.memory_limit is None
        # Without a budget, what the graphs need changes nothing.
        requirements = self._requirements if budget else GraphRequirements()
        requirements |= GraphRequirements(sums=with_sums)
        key = budget, coalescing, self.trainable, requirements
        if key not in self._plans:
            config = self.config
            prices = MemoryModel(config, self.layout, self.traits, self.trainable, requirements)
            if budget == config.budget_bytes or budget is None:
                self._plans[key] = spend_budget(prices, budget, coalescing)
            elif budget:
                is_auto = config.memory_budget == "auto" and config.memory_limit is None
                least = sum((prices.default() if is_auto else prices.smallest()).shares)
                self._plans[key] = spend_budget(prices, max(budget, least), coalescing)
            else:
                self._plans[key] = prices.smallest()
        return self._plans[key]

    def scheduler(self, coalescing: bool = False) -> Scheduler:
        """Return the maker of the plan's schedules. It is one object for as long as that holds."""
        key = self.plan(coalescing), self.trainable
        if key not in self._schedulers:
            self._schedulers[key] = Scheduler(self.layout, *key, self._own_passes)
        return self._schedulers[key]

    @functools.cached_property
    def update(self) -> UpdateSchedule:
        """The verified schedule of an optimizer step."""
        schedule = plan_update(self.layout)
        verify_update(schedule, self.layout)
        return schedule

    def set_budget(self, budget: int | None) -> None:
        self.budget = budget

    def may_postpone(self, coalescing: bool) -> bool:
        """Whether a plan of this model may leave gradients unreduced between micro-steps."""
        has_budget = self.config.memory_budget is not None or self.config.memory_limit is not None
        return coalescing or self.config.stage < 2 or has_budget or self._requirements.sums

    def cut(
        self,
        graph: fx.Graph,
        direction: Direction,
        build_kernel: Callable[[fx.GraphModule], Kernel] | None = None,
        accumulates: bool = False,
        regions: Mapping[int, Hashable] | None = None,
    ) -> SegmentedGraph:
        """Cut a graph with markers. Without `build_kernel`, its segments cannot run.

        With `accumulates`, its matrix products can add gradients to their postponed sums.
        """
        context = ir.Context(self.layout, direction, self.plan(), self.trainable)
        graph = cut_segments(graph, context, regions)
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
        if self.config.offload_activations or self.config.memory_limit is not None:
            find_activations(segmented.graph, outputs, self.config.activation_threshold, names)

    def lower(self, segmented: SegmentedGraph, offloads: bool = False) -> Segments:
        """Return a graph's verified nodes. If it needs more than foreseen, the plan changes."""
        graph = ir.copy_of(segmented.graph)
        insert_buckets(graph, self.layout)
        if offloads:
            offload_activations(graph, segmented.direction)
        segments = Segments(segmented.direction, *read_nodes(graph))
        verify_segments(segments)
        self._requirements |= _requirements_of(segments.nodes, self.layout)
        return segments

    def make_room_for(self, order: ExecutionOrder) -> None:
        """Change the plan if this order needs more at once than its graphs do one by one."""
        context = ir.Context(self.layout, order.direction, self.plan(), self.trainable)
        graph = insert_reductions(build_graph(order, self.layout), context)
        self._requirements |= _requirements_of(read_nodes(graph)[0], self.layout)

    def make_room_for_sums(self) -> None:
        """Change the plan, so that micro-batches can add up each unit's gradients."""
        self._requirements |= GraphRequirements(sums=True)

    def require_pass(self, name: str) -> None:
        """Raise unless the pipeline has a pass of this name."""
        names = [run.__name__ for run in PIPELINE] + [own for own, _ in self._own_passes]
        if name not in names:
            raise ConfigError(f"There is no pass '{name}'. Choose from {', '.join(names)}.")

    def forget(self) -> None:
        """Drop the schedules."""
        self._schedulers.clear()


def _requirements_of(nodes: Iterable[Node], layout: Layout) -> GraphRequirements:
    stops, most = set(), 0
    tally = GradientTally(layout)
    for node in nodes:
        if isinstance(node, ReduceScatter | AddToBucket):
            tally.remove(node.params)
        elif isinstance(node, Compute):
            stops.add(frozenset(layout.specs[p].unit for p in node.weights) - layout.packed_units)
            tally.add(node.gradients)
            most = max(most, tally.nbytes)
            tally.remove(node.absorbs)
    return GraphRequirements(frozenset(stop for stop in stops if len(stop) > 1), most)


class SegmentsCache:
    """The segments of a model's graphs. Equal blocks share a cut, and `invalidate` keeps them."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._layout = planner, planner.layout
        self._segments: dict[Hashable, Segments] = {}
        self._templates: dict[Hashable, tuple[Sequence[int], SegmentedGraph]] = {}

    def get(
        self,
        graph: Hashable,
        params: tuple[int, ...],
        recomputed: bool,
        offloads: bool,
        cut: Callable[[], SegmentedGraph],
    ) -> Segments:
        """Return the graph's segments for these parameters, and call `cut` if they are new."""
        key = graph, params, recomputed, offloads
        if key not in self._segments:
            kind = graph, self._pattern(params)
            if kind not in self._templates:
                self._templates[kind] = params, cut()
            first, template = self._templates[kind]
            own = template.renamed(dict(zip(first, params, strict=True)))
            own = own.recomputed() if recomputed else own
            self._segments[key] = self._planner.lower(own, offloads)
        return self._segments[key]

    def _pattern(self, params: Sequence[int]) -> Hashable:
        """All that cutting looks at: which are the same, share a unit, or are packed."""
        units = [self._layout.specs[param].unit for param in params]
        packed = tuple(self._layout.units[unit].packed for unit in units)
        return _by_first_appearance(params), _by_first_appearance(units), packed


def _by_first_appearance(numbers: Sequence[int]) -> tuple[int, ...]:
    order: dict[int, int] = {}
    return tuple(order.setdefault(number, len(order)) for number in numbers)
