"""Foretells the errands of a schedule, which depend on what is held and waiting as it starts."""

from collections.abc import Callable, Iterable, Iterator

from zerograph.layout import Layout
from zerograph.runtime.gatherer import Gatherer
from zerograph.runtime.reducer import Reducer
from zerograph.schedule.agenda import Errand
from zerograph.schedule.buckets import Buckets
from zerograph.schedule.nodes import AllGather, ReduceScatter, Release, Schedule


class _Rehearsal(Buckets[None]):
    """The reducer's buckets without their tensors."""

    def __init__(self, layout: Layout, reducer: Reducer) -> None:
        super().__init__(layout, reducer.plan, reducer.trainable)
        self.errands: list[Errand] = []
        self._buckets = {unit: dict.fromkeys(params) for unit, params in reducer.filled()}
        self._reducer = reducer
        self._waiting: dict[int, set[int]] = {}

    def wait(self) -> None:
        pass

    def _add(self, param: int, earlier: None, later: None) -> None:
        pass

    def _send(self, unit: int, gradients: dict[int, None]) -> None:
        if unit not in self._waiting:
            self._waiting[unit] = self._reducer.waiting_in(unit)
        errands = self._reducer.errands_for(unit, gradients.keys(), self._waiting[unit])
        self.errands += filter(None, errands)


def forecast(
    schedule: Schedule,
    layout: Layout,
    gatherer: Gatherer,
    reducer: Reducer,
    sent: Callable[[Iterable[int]], Iterable[int]],
) -> Iterator[Errand]:
    """The errands in order. `sent` picks the parameters whose gradients this rank gives."""
    held = set(gatherer.held)
    rehearsal = _Rehearsal(layout, reducer)
    for node in schedule.nodes:
        if isinstance(node, AllGather) and node.unit not in held:
            held.add(node.unit)
            yield from gatherer.errands_for([node.unit])
        elif isinstance(node, Release):
            held.discard(node.unit)
        elif isinstance(node, ReduceScatter):
            send = rehearsal.offer if node.partial else rehearsal.start
            send(node.unit, dict.fromkeys(sent(node.params)))
            yield from rehearsal.errands
            rehearsal.errands.clear()
