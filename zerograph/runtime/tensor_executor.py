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
from zerograph.coordination.requests import CollectiveRequest
from zerograph.kernels.mm_accumulate import adding_to
from zerograph.offload.activations import ActivationOffloader
from zerograph.runtime.all_gather import Gatherer
from zerograph.runtime.compile_log import CompileLog
from zerograph.runtime.executor import Executor, Schedules, take
from zerograph.runtime.handles import Handles
from zerograph.runtime.masters import Masters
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

_NO_RANGE = contextlib.nullcontext()


class TensorExecutor(Executor):
    """Runs one model's schedules on real tensors."""

    weights: Gatherer
    gradients: Reducer

    def __init__(
        self,
        masters: Masters,
        gatherer: Gatherer,
        reducer: Reducer,
        schedules: Schedules,
        activations: ActivationOffloader,
        handles: Handles,
    ) -> None:
        super().__init__(masters.layout, gatherer, reducer, schedules)
        # Whether this rank followed the running schedule exactly the last time. If not, it
        # announces collectives only up to the next `Compute`, so leaving the schedule costs none.
        self.may_announce_all = False
        self._activations, self._handles = activations, handles
        self._coordinator = masters.communicator.coordinator
        self._model = masters.communicator.model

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
                self._coordinator.withdraw()
            raise
        return [values[r] if isinstance(r, int) else r.value for r in graph.results]

    def interruptions(self) -> int:
        """Count the collectives and barriers so far that no schedule of this model foresaw."""
        return self._coordinator.foreign_requests(self._model) + self._coordinator.withdrawn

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
        if self._coordinator.channel is None:
            return False
        announces_all = self.may_announce_all and self.is_exact and self._is_certain(nodes)
        self._coordinator.announce(self._requests(nodes, later if announces_all else ()))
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
        return bool(has_gradients) and self.gradients.fills_grad_directly(self.schedules.trainable)

    def _requests(self, due: Sequence[Node], later: Iterable[Node]) -> Iterator[CollectiveRequest]:
        reducer, unreduced = self.gradients, {}
        for position, node in enumerate(itertools.chain(due, later)):
            if isinstance(node, AllGather):
                assert node.algorithm is not None
                yield from self.weights.requests_for(node.unit, node.algorithm)
            elif isinstance(node, ReduceScatter | Accumulate):
                is_due = position < len(due)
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
        units, unit = self.layout.units, getattr(node, "unit", None)
        if isinstance(node, AllGather | Wait) and unit not in self.layout.sharded_units:
            return _NO_RANGE
        names = [] if unit is None or isinstance(node, WaitReductions) else [units[unit].name]
        if isinstance(node, Compute):
            specs = [self.layout.specs[param] for param in (*node.weights, *node.gradients)]
            names = [units[spec.unit].name for spec in specs if not units[spec.unit].packed]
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
    """The order for which one kind of forward or backward is scheduled."""

    order: ExecutionOrder
    is_guess: bool = True  # whether it is the module tree's, and no run has confirmed it yet
    was_followed: bool = False  # by the latest run, exactly and with no other collectives between
    known: list[ExecutionOrder] = field(default_factory=list)  # the orders planned so far
    missed: ExecutionOrder | None = None  # the latest run's order, if that left the schedule


class Ran(NamedTuple):
    """The order in force for the latest forward or backward, and its pieces, for `explain`."""

    order: ExecutionOrder | None = None
    pieces: Sequence[Piece] = ()
    micro_batches: int = 1


class Orders:
    """Starts and ends the executor's runs of one model."""

    def __init__(
        self, executor: TensorExecutor, make_room: Callable[[ExecutionOrder], None], log: CompileLog
    ) -> None:
        self.epoch = 0  # how often the schedules were dropped, or planned again for another order
        self.ran: dict[Direction, Ran] = {"forward": Ran(), "backward": Ran()}
        self._executor, self._make_room, self._log = executor, make_room, log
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
        order = planned.order
        executor.begin(order, backward_follows=backward_follows, micro_batches=micro_batches)
        self._interruptions = executor.interruptions()
        self.ran[direction] = Ran(order, executor.pieces, micro_batches)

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
        if known is None:
            if len(planned.known) == _MOST_ORDERS:
                return
            self._make_room(met)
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
        self.abandon()
        self.ran = {"forward": Ran(), "backward": Ran()}

    def invalidate(self) -> None:
        """Go back to the order of the module tree."""
        self.epoch += 1
        self._planned.clear()
