"""Runs a schedule's nodes, after announcing the collectives that they will need."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from zerograph.coordination.requests import CollectiveRequest
from zerograph.mm_accumulate import adding_to
from zerograph.runtime.all_gather import Gatherer
from zerograph.runtime.buckets import Buckets
from zerograph.runtime.core import Runtime
from zerograph.runtime.profiling import node_range
from zerograph.runtime.reduce_scatter import Reducer
from zerograph.schedule.nodes import (
    AllGather,
    Compute,
    Copy,
    Node,
    Offload,
    ReduceScatter,
    Release,
    Reload,
    Schedule,
    Wait,
    WaitReductions,
    WaitReload,
)
from zerograph.sharding.layout import Layout


class Executor:
    """Runs one schedule's nodes in order, and drops each value at its last use."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        live = {result for result in schedule.results if isinstance(result, int)}
        self._dying: list[set[int]] = []
        for node in reversed(schedule.nodes):
            used = set(node.inputs) if isinstance(node, Compute | ReduceScatter | Copy) else set()
            self._dying.append(used - live)
            live |= used
        self._dying.reverse()
        self._inputs = sorted(value for value in live if value < schedule.input_count)
        reloaded = {v for node in schedule.nodes if isinstance(node, Reload) for v in node.inputs}
        self._unplanned = [value for value in self._inputs if value not in reloaded]
        self._gradient_of = {
            value: param
            for node in schedule.nodes
            if isinstance(node, ReduceScatter)
            for value, param in zip(node.inputs, node.params, strict=True)
        }

    def run(self, inputs: list[Any], runtime: Runtime) -> list[Any]:
        """Run the schedule and return its results. `inputs` is cleared, to free activations."""
        schedule, coordinator, sent = (
            self.schedule,
            runtime.group_state.coordinator,
            runtime.handles.sent,
        )
        runtime.begin_graph(schedule)
        coordinator.announce(
            forecast(schedule, runtime.layout, runtime.gatherer, runtime.reducer, sent)
        )
        try:
            return self._run_nodes(inputs, runtime)
        except Exception:
            # The others count on what was agreed. A second error would hide the first.
            with contextlib.suppress(Exception):
                coordinator.withdraw()
            raise

    def _run_nodes(self, inputs: list[Any], runtime: Runtime) -> list[Any]:
        values = {value: inputs[value] for value in self._inputs}
        inputs.clear()
        if runtime.activations.is_used:
            # The forward was planned apart, and may have taken others for large.
            values.update({v: runtime.activations.wait(values[v]) for v in self._unplanned})
        for node, dying in zip(self.schedule.nodes, self._dying, strict=True):
            with node_range(node, runtime.layout):
                self._run_node(node, values, dying, runtime)
        return [values[r] if isinstance(r, int) else r.value for r in self.schedule.results]

    def _run_node(
        self, node: Node, values: dict[int, Any], dying: set[int], runtime: Runtime
    ) -> None:
        gatherer, reducer, activations = runtime.gatherer, runtime.reducer, runtime.activations
        match node:
            case AllGather():
                gatherer.start(node.unit)
            case Wait():
                gatherer.wait(node.unit)
            case Release():
                gatherer.release(node.unit)
            case Compute():
                self._compute(node, values, dying, runtime)
            case ReduceScatter():
                send = reducer.offer if node.partial else reducer.start
                gradients = dict(zip(node.params, _take(values, node.inputs, dying), strict=True))
                send(node.unit, runtime.handles.wanted(gradients))
            case WaitReductions():
                reducer.wait()
            case Reload(unit=int(unit)):
                gatherer.reload(unit)
            case Reload():
                for value in node.inputs:
                    activations.reload(values[value])
            case WaitReload():
                values.update({v: activations.wait(values[v]) for v in node.inputs})
            case Offload():
                copies = activations.offload([values[value] for value in node.inputs])
                values.update(zip(node.inputs, copies, strict=True))

    def _compute(
        self, node: Compute, values: dict[int, Any], dying: set[int], runtime: Runtime
    ) -> None:
        assert node.kernel is not None
        arguments = _take(values, node.inputs, dying)
        arguments += map(runtime.gatherer.weight, node.weights)
        places = {self._gradient_of[node.outputs[place]]: place for place in node.products}
        sums = {places[param]: total for param, total in runtime.open_sums(places).items()}
        with adding_to(sums):
            values.update(zip(node.outputs, node.kernel(arguments), strict=True))
        for place, total in sums.items():
            values[node.outputs[place]] = runtime.reducer.accumulator.added_already(total)


def _take(values: dict[int, Any], numbers: tuple[int, ...], dying: set[int]) -> list[Any]:
    taken = [values[number] for number in numbers]
    for number in dying:
        del values[number]
    return taken


class _DryRun(Buckets[None]):
    """Follows the reducer's buckets without tensors, and collects their requests."""

    def __init__(self, layout: Layout, reducer: Reducer) -> None:
        super().__init__(layout, reducer.plan, reducer.trainable)
        self.requests: list[CollectiveRequest] = []
        self._buckets = {unit: dict.fromkeys(params) for unit, params in reducer.filled()}
        self._reducer = reducer
        self._unreduced: dict[int, set[int]] = {}

    def wait(self) -> None:
        pass

    def _add(self, param: int, earlier: None, later: None) -> None:
        pass

    def _send(self, unit: int, gradients: dict[int, None]) -> None:
        if unit not in self._unreduced:
            self._unreduced[unit] = self._reducer.unreduced_in(unit)
        requests = self._reducer.requests_for(unit, gradients.keys(), self._unreduced[unit])
        self.requests += filter(None, requests)


def forecast(
    schedule: Schedule,
    layout: Layout,
    gatherer: Gatherer,
    reducer: Reducer,
    sent: Callable[[Iterable[int]], Iterable[int]],
) -> Iterator[CollectiveRequest]:
    """Yield the collectives that the schedule will request, given what is gathered and unreduced.

    `sent` picks the parameters whose gradients this rank contributes.
    """
    held = set(gatherer.held)
    rehearsal = _DryRun(layout, reducer)
    for node in schedule.nodes:
        if isinstance(node, AllGather) and node.unit not in held:
            held.add(node.unit)
            yield from gatherer.requests_for([node.unit])
        elif isinstance(node, Release):
            held.discard(node.unit)
        elif isinstance(node, ReduceScatter):
            send = rehearsal.offer if node.partial else rehearsal.start
            send(node.unit, dict.fromkeys(sent(node.params)))
            yield from rehearsal.requests
            rehearsal.requests.clear()
