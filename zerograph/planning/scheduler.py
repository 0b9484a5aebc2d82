"""Runs the passes on a whole forward or backward, under one plan, and verifies what they return."""

import pkgutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx

from zerograph.errors import ConfigError, ScheduleError
from zerograph.passes import ir
from zerograph.passes.gathers import plan_gathers
from zerograph.passes.pipeline import PIPELINE, Pass, adapt_to_start, build_graph, read_nodes
from zerograph.schedule.nodes import Compute, Direction, Schedule, Start
from zerograph.schedule.order import ExecutionOrder, guess_order
from zerograph.schedule.plan import Plan
from zerograph.schedule.verify import verify
from zerograph.sharding.layout import Layout

# A step has a handful of schedules. Editing single parameters between steps makes more.
_MOST_SCHEDULES = 128


@dataclass(eq=False)
class Scheduler:
    """Makes and keeps the schedules of one plan, for one set of trainable parameters."""

    layout: Layout
    plan: Plan
    trainable: frozenset[int]
    own_passes: Sequence[tuple[str, Pass]]  # the user's, with their names
    _guesses: dict[tuple[Any, ...], ExecutionOrder] = field(default_factory=dict)
    _graphs: dict[ExecutionOrder, tuple[fx.Graph, Schedule]] = field(default_factory=dict)
    _schedules: dict[tuple[Any, ...], Schedule] = field(default_factory=dict)

    def guess(self, direction: Direction, scope: frozenset[int] | None = None) -> ExecutionOrder:
        """Return the order of the module tree, for the units in `scope` or for all."""
        everything = range(len(self.layout.units))
        key = direction, everything if scope is None or len(scope) == len(everything) else scope
        if key not in self._guesses:
            self._guesses[key] = guess_order(self.layout, direction, self.trainable, key[1])
        return self._guesses[key]

    def planned(self, order: ExecutionOrder) -> Schedule:
        """Return the verified result of the passes, which starts with nothing gathered."""
        if order not in self._graphs:
            context = ir.Context(self.layout, order.direction, self.plan, self.trainable)
            gradients = order.small_gradients.union(*(use.finished for use in order.uses))
            stages = self.stages(order)
            graph = next(graph for name, graph in stages if name == PIPELINE[-1].__name__)
            schedule = Schedule(order.direction, self.plan, *read_nodes(graph), gradients)
            verify(schedule, self.layout)
            for name, graph in stages:
                schedule = _check_own(name, graph, context, schedule)
            self._graphs[order] = graph, schedule
        return self._graphs[order][1]

    def schedule(self, order: ExecutionOrder, start: Start) -> Schedule:
        """Return the verified schedule that runs the order from this state."""
        if (order, start) not in self._schedules:
            planned = self.planned(order)
            context = ir.Context(self.layout, order.direction, self.plan, self.trainable, start)
            graph = adapt_to_start(ir.copy_of(self._graphs[order][0]), context)
            self._keep((order, start), replace(planned, nodes=read_nodes(graph)[0], start=start))
        return self._schedules[order, start]

    def gathers(self, units: tuple[int, ...]) -> Schedule:
        """Return the verified schedule with which stages 1 and 2 gather these units."""
        if (units,) not in self._schedules:
            self._keep((units,), Schedule("forward", self.plan, plan_gathers(self.layout, units)))
        return self._schedules[units,]

    def stages(self, order: ExecutionOrder) -> Iterator[tuple[str, fx.Graph]]:
        """Yield the graph after each pass, which the next pass changes in place."""
        context = ir.Context(self.layout, order.direction, self.plan, self.trainable)
        graph = build_graph(order, self.layout)
        yield PIPELINE[0].__name__, graph
        # A forward that uses no parameter has nothing for a user's pass.
        own = self.own_passes if order.uses else ()
        for name, run in [*((run.__name__, run) for run in PIPELINE[1:]), *own]:
            graph = run(graph, context)
            yield name, graph

    def _keep(self, key: tuple[Any, ...], schedule: Schedule) -> None:
        verify(schedule, self.layout)
        if len(self._schedules) == _MOST_SCHEDULES:
            del self._schedules[next(iter(self._schedules))]
        self._schedules[key] = schedule


def resolve_pass(own: Pass | str) -> Pass:
    """Import a user's pass, if it is given by name."""
    try:
        found = pkgutil.resolve_name(own) if isinstance(own, str) else own
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"Cannot import '{own}' of 'passes': {error}. Check the name.") from None
    if not callable(found):
        raise ConfigError(f"'{own}' of 'passes' is no function. Check the name.")
    return found  # type: ignore[no-any-return]


def _check_own(name: str, graph: Any, context: ir.Context, before: Schedule) -> Schedule:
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
    verify(schedule, context.layout, culprit=name)
    return schedule


def _computes(schedule: Schedule) -> list[tuple[tuple[int, ...], ...]]:
    # The model's code decides the order of the computes, so no pass may change it.
    return [(node.weights, node.gradients) for node in schedule.nodes if isinstance(node, Compute)]
