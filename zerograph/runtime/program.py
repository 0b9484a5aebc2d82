"""A schedule, ready to run."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from zerograph.runtime.gatherer import Gatherer
from zerograph.runtime.reducer import Reducer
from zerograph.schedule.nodes import (
    AllGather,
    Compute,
    ReduceScatter,
    Release,
    Schedule,
    Wait,
    WaitReductions,
)


class Program:
    """Runs the nodes in order, and drops each value at its last use."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        live = {result for result in schedule.results if isinstance(result, int)}
        self._dying: list[set[int]] = []
        for node in reversed(schedule.nodes):
            used = set(node.inputs) if isinstance(node, Compute | ReduceScatter) else set()
            self._dying.append(used - live)
            live |= used
        self._dying.reverse()
        self._inputs = sorted(value for value in live if value < schedule.input_count)

    def run(
        self,
        inputs: list[Any],
        gatherer: Gatherer,
        reducer: Reducer,
        wanted: Callable[[Mapping[int, Tensor]], Mapping[int, Tensor]],
    ) -> list[Any]:
        """Return the results. `inputs` is cleared, so that activations can be freed on the way."""
        values = {value: inputs[value] for value in self._inputs}
        inputs.clear()
        for node, dying in zip(self.schedule.nodes, self._dying, strict=True):
            match node:
                case AllGather():
                    gatherer.start(node.unit)
                case Wait():
                    gatherer.wait(node.unit)
                case Release():
                    gatherer.release(node.unit)
                case Compute():
                    assert node.kernel is not None
                    arguments = _take(values, node.inputs, dying)
                    arguments += map(gatherer.weight, node.weights)
                    values.update(zip(node.outputs, node.kernel(arguments), strict=True))
                    arguments.clear()
                case ReduceScatter():
                    send = reducer.offer if node.partial else reducer.start
                    gradients = _take(values, node.inputs, dying)
                    send(node.unit, wanted(dict(zip(node.params, gradients, strict=True))))
                    gradients.clear()
                case WaitReductions():
                    reducer.wait()
        return [values[r] if isinstance(r, int) else r.value for r in self.schedule.results]


def _take(values: dict[int, Any], numbers: tuple[int, ...], dying: set[int]) -> list[Any]:
    taken = [values[number] for number in numbers]
    for number in dying:
        del values[number]
    return taken
