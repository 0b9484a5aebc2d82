"""The executor of training, which runs kernels and announces its collectives to the other ranks.

`Orders` gives it the execution order of each forward and backward, and corrects a wrong guess.
"""

import contextlib
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.profiler import record_function

from zerograph import _torch
from zerograph.coordination.group_state import GroupState
from zerograph.coordination.requests import CollectiveRequest
from zerograph.mm_accumulate import adding_to
from zerograph.offload.activations import ActivationOffloader
from zerograph.runtime.all_gather import Gatherer
from zerograph.runtime.compile_log import CompileLog
from zerograph.runtime.executor import Executor, Schedules, take
from zerograph.runtime.handles import Handles
from zerograph.runtime.reduce_scatter import Reducer
from zerograph.schedule.nodes import (
    Accumulate,
    AllGather,
    Compute,
    Copy,
    Direction,
    HandOver,
    Node,
    Offload,
    Piece,
    ReduceScatter,
    Reload,
    Segments,
    Wait,
    WaitReductions,
)
from zerograph.schedule.order import ExecutionOrder, order_of
from zerograph.sharding.layout import Layout

_NO_RANGE = contextlib.nullcontext()


class TensorExecutor(Executor):
    """Runs one model's schedules on real tensors.

    Attributes:
        may_announce_all: Whether this rank followed the running schedule exactly the last time. If
            not, it announces only the collectives up to the next `Compute`, so that leaving the
            schedule costs none.
    """

    weights: Gatherer
    gradients: Reducer

    def __init__(
        self,
        layout: Layout,
        gatherer: Gatherer,
        reducer: Reducer,
        schedules: Schedules,
        activations: ActivationOffloader,
        handles: Handles,
        group_state: GroupState,
    ) -> None:
        super().__init__(layout, gatherer, reducer, schedules)
        self.may_announce_all = False
        self._activations, self._handles, self._group_state = activations, handles, group_state

    def call(self, graph: Segments, inputs: list[Any]) -> list[Any]:
        """Run a captured graph and return its results. `inputs` is cleared, to free activations."""
        values = {value: inputs[value] for value in graph.inputs_used}
        inputs.clear()
        if self._activations.is_used:
            # The forward was planned apart, and may have offloaded tensors that have no `Reload`.
            planned = {v for node in graph.nodes if isinstance(node, Reload) for v in node.inputs}
            values.update({v: self._activations.wait(values[v]) for v in values.keys() - planned})
        try:
            self.run_graph(graph, values)
        except Exception:
            # Other ranks count on the agreed collectives. A second error would hide the first.
            self.is_exact = False
            self.leave()
            with contextlib.suppress(Exception):
                self._group_state.coordinator.withdraw()
            raise
        return [values[r] if isinstance(r, int) else r.value for r in graph.results]

    def interruptions(self) -> int:
        """Count the collectives and barriers so far that no schedule of this model foresaw."""
        coordinator = self._group_state.coordinator
        return coordinator.foreign_requests(self.weights.model) + coordinator.withdrawn

    def _compute(
        self, graph: Segments, node: Compute, values: dict[int, Any], last_uses: Collection[int]
    ) -> None:
        assert node.kernel is not None
        arguments = take(values, node.inputs, last_uses)
        arguments += map(self.weights.weight, node.weights)
        places = {graph.gradient_of[node.outputs[place]]: place for place in node.products}
        sums: dict[int, Tensor] = {}
        if places and self._handles.weight() == 1:
            found = self.gradients.open_sums(self._handles.sent(places))
            sums = {places[param]: total for param, total in found.items()}
        with adding_to(sums):
            values.update(zip(node.outputs, node.kernel(arguments), strict=True))
        for place, total in sums.items():
            values[node.outputs[place]] = self.gradients.accumulator.added_already(total)

    def _copy_activations(self, node: Copy, values: dict[int, Any]) -> None:
        if isinstance(node, Offload):
            copies = self._activations.offload([values[value] for value in node.inputs])
            values.update(zip(node.inputs, copies, strict=True))
        elif isinstance(node, Reload):
            for value in node.inputs:
                self._activations.reload(values[value])
        else:
            values.update({v: self._activations.wait(values[v]) for v in node.inputs})

    def _wanted(self, gradients: dict[int, Any]) -> dict[int, Any]:
        return self._handles.wanted(gradients)

    def _announce(self, nodes: Sequence[Node], later: Iterable[Node]) -> bool:
        coordinator = self._group_state.coordinator
        if coordinator.channel is None:
            return False
        announces_all = self.may_announce_all and self.is_exact and self._is_certain(nodes)
        coordinator.announce(self._requests(nodes, later if announces_all else ()))
        return announces_all

    def _is_certain(self, nodes: Sequence[Node]) -> bool:
        """Whether the remaining collectives are known to be the schedule's.

        A backward shows with its first gradients whether it fills `p.grad`. A hook would see the
        zeros of a reduction that was announced and not needed.
        """
        if self._schedule is None or not self._schedule.gradients:
            return True
        reduces = any(isinstance(node, ReduceScatter | Accumulate) for node in nodes)
        has_gradients = reduces or self.gradients.buckets
        return bool(has_gradients) and self.gradients.fills_grad_directly()

    def _requests(
        self, nodes: Sequence[Node], later: Iterable[Node]
    ) -> Iterator[CollectiveRequest]:
        reducer, unreduced = self.gradients, {}
        for position, node in enumerate(itertools.chain(nodes, later)):
            if isinstance(node, AllGather):
                assert node.algorithm is not None
                yield from self.weights.requests_for(node.unit, node.algorithm)
            elif isinstance(node, ReduceScatter | Accumulate):
                is_due = position < len(nodes)
                if params := set(reducer.buckets.get(node.unit, ()) if is_due else node.params):
                    if node.unit not in unreduced:
                        unreduced[node.unit] = reducer.unreduced_in(node.unit)
                    if self._sums and not is_due:
                        unreduced[node.unit] |= params
                    algorithm = node.algorithm if isinstance(node, ReduceScatter) else None
                    found = reducer.requests_for(node.unit, params, unreduced[node.unit], algorithm)
                    yield from filter(None, found)

    def _range(self, node: Node) -> contextlib.AbstractContextManager[object]:
        """Label the node for torch's profiler, with the names of the modules involved."""
        if not _torch.is_profiling() or isinstance(node, HandOver):
            return _NO_RANGE
        layout, unit = self.layout, getattr(node, "unit", None)
        if isinstance(node, AllGather | Wait) and unit not in layout.sharded_units:
            return _NO_RANGE
        names = (
            [] if unit is None or isinstance(node, WaitReductions) else [layout.units[unit].name]
        )
        if isinstance(node, Compute):
            specs = [layout.specs[param] for param in (*node.weights, *node.gradients)]
            names = [layout.units[s.unit].name for s in specs if s.unit not in layout.packed_units]
            names = names or [spec.name.rpartition(".")[0] or spec.name for spec in specs]
        return profiler_range(node.op, names)


def profiler_range(op: str, names: Iterable[str]) -> contextlib.AbstractContextManager[object]:
    """Return a range for torch's profiler. It costs nothing while no profiler runs."""
    if not _torch.is_profiling():
        return _NO_RANGE
    return record_function(f"zerograph::{op} {', '.join(dict.fromkeys(names))}".rstrip())


# A model that picks its modules by the data has no order that would be worth planning.
_MOST_ORDERS = 4


@dataclass
class _Planned:
    """The order for which one kind of forward or backward is scheduled.

    Attributes:
        is_guess: Whether it comes from the module tree, and has not yet been compared with a run.
        was_followed: Whether the latest run followed its schedule exactly, with no other
            collectives between.
        known: The orders that have been planned so far.
        missed: The order of the latest run, if that left the schedule.
    """

    order: ExecutionOrder
    is_guess: bool = True
    was_followed: bool = False
    known: list[ExecutionOrder] = field(default_factory=list)
    missed: ExecutionOrder | None = None


class Ran(NamedTuple):
    """The order in force for the latest forward or backward, and what the model's code did."""

    order: ExecutionOrder | None = None
    pieces: Sequence[Piece] = ()
    micro_batches: int = 1


class Orders:
    """Starts and ends the executor's runs of one model.

    Attributes:
        epoch: How often the schedules were dropped, or planned again for another order.
        ran: The latest forward and backward. Only `explain` reads it.
    """

    def __init__(
        self,
        executor: TensorExecutor,
        make_room_for: Callable[[ExecutionOrder], None],
        log: CompileLog,
    ) -> None:
        self.epoch = 0
        self.ran: dict[Direction, Ran] = {"forward": Ran(), "backward": Ran()}
        self._executor, self._make_room_for, self._log = executor, make_room_for, log
        self._planned: dict[Hashable, _Planned] = {}
        self._running: _Planned | None = None
        self._interruptions = 0

    def begin(
        self,
        direction: Direction,
        kind: Hashable,
        micro_batches: int,
        scope: frozenset[int] | None = None,
        backward_follows: bool = False,
    ) -> None:
        """Start the schedule for this kind of run, of a module with the units in `scope`."""
        executor, key = self._executor, (direction, kind, micro_batches, scope)
        if key not in self._planned:
            self._planned[key] = _Planned(executor.schedules.guess(direction, scope))
        planned = self._running = self._planned[key]
        executor.may_announce_all, planned.was_followed = planned.was_followed, False
        executor.begin(
            planned.order, backward_follows=backward_follows, micro_batches=micro_batches
        )
        self._interruptions = executor.interruptions()
        self.ran[direction] = Ran(planned.order, executor.pieces, micro_batches)

    def end(self, *, keep_weights: bool) -> None:
        """Finish the schedule, and plan again if the first run, or two in a row, differed."""
        executor, planned, self._running = self._executor, self._running, None
        executor.end(keep_weights=keep_weights)
        pieces, executor.pieces = executor.pieces, []
        if planned is None:
            return
        planned.was_followed = executor.is_exact and executor.interruptions() == self._interruptions
        missed, planned.missed = planned.missed, None
        if not planned.is_guess and executor.departure is None:
            return
        met = order_of(executor.layout, planned.order.direction, pieces)
        if planned.is_guess or (missed is not None and met.equals(missed)):
            planned.is_guess = False
            self._switch(planned, met)
        else:
            planned.missed = met

    def _switch(self, planned: _Planned, met: ExecutionOrder) -> None:
        """Schedule the next runs for this order."""
        executor, before = self._executor, planned.order
        known = next((order for order in (before, *planned.known) if order.equals(met)), None)
        if known is None and len(planned.known) == _MOST_ORDERS:
            return
        if known is None:
            self._make_room_for(met)
            if executor.departure is not None and not met.has_units_of(before):
                self.epoch += 1
                self._log.new_order(met.direction, executor.departure.describe(executor.layout))
        planned.order = known or met
        if planned.order not in planned.known:
            planned.known.append(planned.order)
        self.ran[met.direction] = self.ran[met.direction]._replace(order=planned.order)

    def abandon(self) -> None:
        """Give up the running schedule, and learn nothing from this run."""
        self._running, self._executor.pieces = None, []
        self._executor.leave()

    def forget_runs(self) -> None:
        """Give up the running schedule, and forget what ran."""
        self.abandon()
        self.ran = {"forward": Ran(), "backward": Ran()}

    def invalidate(self) -> None:
        """Go back to the order of the module tree."""
        self.epoch += 1
        self._planned.clear()
