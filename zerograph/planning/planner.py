"""Runs the passes on one model's graphs, and verifies what they return.

The `Planner` holds the plan and cuts captured graphs, and a `Scheduler` makes one plan's schedules.
Training and the offline dump both use them.
"""

import functools
import pkgutil
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import fx, nn

from zerograph.config import Config, name_of_pass
from zerograph.errors import ConfigError, ScheduleError
from zerograph.passes import ir
from zerograph.passes.cut_segments import cut_segments
from zerograph.passes.gathers import plan_gathers
from zerograph.passes.measure_costs import measure_costs
from zerograph.passes.offload import find_activations, offload_activations, plan_update
from zerograph.passes.pipeline import PIPELINE, Pass, adapt_to_start, build_graph, read_nodes
from zerograph.passes.reductions import fuse_accumulation, insert_buckets, insert_reductions
from zerograph.passes.tile_tokens import tile_tokens
from zerograph.planning.budget import MemoryModel, spend_budget
from zerograph.schedule.nodes import (
    AddToBucket,
    Compute,
    Direction,
    Kernel,
    Node,
    ReduceScatter,
    Schedule,
    Segments,
    Start,
    UpdateSchedule,
)
from zerograph.schedule.order import ExecutionOrder, guess_order
from zerograph.schedule.plan import GradientTally, GraphRequirements, Plan
from zerograph.schedule.verify import verify, verify_segments, verify_update
from zerograph.sharding.backend_traits import BackendTraits
from zerograph.sharding.layout import Layout

# A step has a handful of schedules. Editing single parameters between steps makes more.
_MOST_SCHEDULES = 128


class Scheduler:
    """Makes and keeps the schedules of one plan, for one set of trainable parameters."""

    def __init__(
        self, layout: Layout, plan: Plan, trainable: frozenset[int], own: Sequence[tuple[str, Pass]]
    ) -> None:
        self.layout, self.plan, self.trainable = layout, plan, trainable
        self._own_passes = own
        self._guess = functools.cache(functools.partial(guess_order, layout))
        self._planned = functools.cache(self._run_passes)
        self.schedule = functools.lru_cache(_MOST_SCHEDULES)(self._adapt)
        self.gathers = functools.lru_cache(_MOST_SCHEDULES)(self._plan_gathers)

    def guess(self, direction: Direction, scope: frozenset[int] | None = None) -> ExecutionOrder:
        """Return the order of the module tree, for the units in `scope` or for all."""
        everything = range(len(self.layout.units))
        is_all = scope is None or len(scope) == len(everything)
        return self._guess(direction, self.trainable, everything if is_all else scope)

    def planned(self, order: ExecutionOrder) -> Schedule:
        """Return the verified result of the passes, which starts with nothing gathered."""
        return self._planned(order)[1]

    def stages(self, order: ExecutionOrder) -> Iterator[tuple[str, fx.Graph]]:
        """Yield the graph after each pass, which the next pass changes in place."""
        context = ir.Context(self.layout, order.direction, self.plan, self.trainable)
        graph = build_graph(order, self.layout)
        yield PIPELINE[0].__name__, graph
        # A forward that uses no parameter has nothing for a user's pass.
        own = self._own_passes if order.uses else ()
        for name, run in [*((run.__name__, run) for run in PIPELINE[1:]), *own]:
            graph = run(graph, context)
            yield name, graph

    def _run_passes(self, order: ExecutionOrder) -> tuple[fx.Graph, Schedule]:
        gradients = order.small_gradients.union(*(use.finished for use in order.uses))
        stages = self.stages(order)
        graph = next(graph for name, graph in stages if name == PIPELINE[-1].__name__)
        schedule = Schedule(order.direction, self.plan, *read_nodes(graph), gradients)
        verify(schedule, self.layout)
        for name, graph in stages:
            schedule = _check_own(name, graph, self.layout, schedule)
        return graph, schedule

    def _adapt(self, order: ExecutionOrder, start: Start) -> Schedule:
        """Return the verified schedule that runs the order from this state."""
        graph, planned = self._planned(order)
        context = ir.Context(self.layout, order.direction, self.plan, self.trainable, start)
        graph = adapt_to_start(ir.copy_of(graph), context)
        return verify(replace(planned, nodes=read_nodes(graph)[0], start=start), self.layout)

    def _plan_gathers(self, units: tuple[int, ...]) -> Schedule:
        """Return the verified schedule with which stages 1 and 2 gather these units."""
        return verify(Schedule("forward", self.plan, plan_gathers(self.layout, units)), self.layout)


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
        self._own_passes = [(name_of_pass(own), _resolve_pass(own)) for own in config.passes]
        self._requirements = GraphRequirements()
        self._plans: dict[Hashable, Plan] = {}
        self._schedulers: dict[tuple[Any, ...], Scheduler] = {}
        # A budget that is too small, or a faulty pass, raises before the model is changed.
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
        # Under a memory limit, only a budget has room for a coalescing block's unsharded sums.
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
        tiled: Collection[int] = (),
    ) -> SegmentedGraph:
        """Cut a graph with markers. Without `build_kernel`, its segments cannot run.

        With `accumulates`, its matrix products can add gradients to their postponed sums.
        The segments that read a parameter of `tiled` run in tiles.
        """
        context = ir.Context(self.layout, direction, self.plan(), self.trainable)
        graph = cut_segments(graph, context, regions)
        tile_tokens(graph, context, tiled, self.config.backend == "inductor", build_kernel)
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
        names = [run.__name__ for run in PIPELINE] + [own for own, _ in self._own_passes]
        if name not in names:
            raise ConfigError(f"There is no pass '{name}'. Choose from {', '.join(names)}.")

    def forget(self) -> None:
        """Drop the schedules."""
        self._schedulers.clear()


def _resolve_pass(own: Pass | str) -> Pass:
    try:
        found = pkgutil.resolve_name(own) if isinstance(own, str) else own
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"Cannot import '{own}' of 'passes': {error}. Check the name.") from None
    if not callable(found):
        raise ConfigError(f"'{own}' of 'passes' is no function. Check the name.")
    return found  # type: ignore[no-any-return]


def _check_own(name: str, graph: Any, layout: Layout, before: Schedule) -> Schedule:
    """Verify what a user's pass returned."""
    try:
        if not isinstance(graph, fx.Graph):
            raise ScheduleError(f"it returned {graph!r} in place of a graph")
        schedule = replace(before, nodes=read_nodes(graph)[0])
        if _computes(schedule) != _computes(before):
            raise ScheduleError("it added, dropped or reordered compute")
    except (ScheduleError, TypeError) as error:
        raise ScheduleError(
            f"The pass '{name}' left no schedule: {error}. Mend it, or take it out of 'passes'."
        ) from None
    return verify(schedule, layout, culprit=name)


def _computes(schedule: Schedule) -> list[tuple[tuple[int, ...], ...]]:
    # The model's code decides the order of the computes, so no pass may change it.
    return [(node.weights, node.gradients) for node in schedule.nodes if isinstance(node, Compute)]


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
