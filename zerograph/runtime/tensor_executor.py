"""The executor of training, which runs kernels and announces its collectives to the other ranks."""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.profiler import record_function

from zerograph import _torch
from zerograph.coordination.group_state import GroupState
from zerograph.coordination.requests import CollectiveRequest
from zerograph.mm_accumulate import adding_to
from zerograph.offload.activations import ActivationOffloader
from zerograph.runtime.all_gather import Gatherer
from zerograph.runtime.executor import Executor, Schedules, take
from zerograph.runtime.handles import Handles
from zerograph.runtime.reduce_scatter import Reducer
from zerograph.schedule.nodes import (
    Accumulate,
    AllGather,
    Compute,
    Copy,
    HandOver,
    Node,
    Offload,
    ReduceScatter,
    Reload,
    Segments,
    Wait,
    WaitReductions,
)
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
            # The forward was planned apart, and may have taken others for large.
            planned = {v for node in graph.nodes if isinstance(node, Reload) for v in node.inputs}
            values.update({v: self._activations.wait(values[v]) for v in values.keys() - planned})
        try:
            self.run_graph(graph, values)
        except Exception:
            # The others count on what was agreed. A second error would hide the first.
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
