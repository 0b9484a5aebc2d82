"""A rank's memory by kind, as the cost model follows it through a step."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from zerograph.analysis.formulas import Point, total
from zerograph.comm.buffer_pool import choose_buffer
from zerograph.schedule.nodes import Formula

KINDS = {
    "parameters": "this rank's masters, and the model's buffers",
    "optimizer": "optimizer state",
    "gradients": "reduced gradients",
    "weights": "gathered weights",
    "unreduced": "gradients before and during their reduction",
    "transfers": "buffers of reductions",
    "activations": "saved and temporary tensors",
}


class MemoryTracker:
    """Tracks bytes by kind, as numbers and as formulas, and keeps those of the peak."""

    def __init__(self, point: Point) -> None:
        self.point = point
        self.now = dict.fromkeys(KINDS, 0)
        self.peak = dict(self.now)
        self._terms: dict[str, Counter[Formula]] = {kind: Counter() for kind in KINDS}
        self._terms_at_peak: list[Counter[Formula]] = []

    def add(self, kind: str, nbytes: Formula, times: int = 1) -> None:
        self.now[kind] += times * self.point(nbytes)
        term, factor = (1, nbytes) if isinstance(nbytes, int) else (nbytes, 1)
        self._terms[kind][term] += times * factor

    @contextlib.contextmanager
    def holding(self, kind: str, nbytes: Formula) -> Iterator[None]:
        self.add(kind, nbytes)
        yield
        self.add(kind, nbytes, times=-1)

    def clear(self, kind: str) -> None:
        self.now[kind] = 0
        self._terms[kind].clear()

    def look(self) -> dict[str, int]:
        """Return the bytes of each kind, and keep them if they are the peak so far."""
        now = {kind: max(0, nbytes) for kind, nbytes in self.now.items()}
        if sum(now.values()) > sum(self.peak.values()):
            self.peak = now
            self._terms_at_peak = [terms.copy() for terms in self._terms.values()]
        return now

    def peak_formula(self) -> Formula:
        return total(n * term for terms in self._terms_at_peak for term, n in terms.items())


class PoolModel:
    """The sizes of a pool's buffers. Idle ones count, as they do in the runtime."""

    def __init__(self, tracker: MemoryTracker, kind: str, limit: int | None) -> None:
        self._tracker, self._kind, self._limit = tracker, kind, limit
        self._idle: list[int] = []
        self._busy = 0

    def take(self, nbytes: int) -> int:
        """Take a buffer as `BufferPool` would, and return its size."""
        self._idle.sort()
        room = None if self._limit is None else self._limit - self._busy
        chosen, freed = choose_buffer(self._idle, nbytes, room)
        size = nbytes if chosen is None else self._idle[chosen]
        change = (size if chosen is None else 0) - sum(self._idle[i] for i in freed)
        self._tracker.add(self._kind, change)
        self._idle = [s for i, s in enumerate(self._idle) if i != chosen and i not in freed]
        self._busy += size
        return size

    def trim(self) -> None:
        """Free the idle buffers, unless a budget has set their memory aside."""
        if self._limit is None:
            self._tracker.add(self._kind, -sum(self._idle))
            self._idle.clear()

    def give_back(self, *sizes: int) -> None:
        self._busy -= sum(sizes)
        self._idle += filter(None, sizes)
