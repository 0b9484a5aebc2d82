"""Finds the rank that keeps the others waiting, from what rides along in each negotiation.

The hosts' clocks cannot be compared. But all ranks leave a negotiation together, so the one that
has been busy for longest since then comes last to the next. A rank is not busy while it waits for
a collective of ours, nor while it compiles, which `compile_seconds` reports.
"""

import struct
import time
from collections import Counter
from collections.abc import Mapping

from zerograph import _torch

# The longest busy time among some ranks, the rank that had it, and the shortest.
_ARRIVALS = struct.Struct("<fif")
NBYTES = _ARRIVALS.size


class Arrivals:
    """One rank's record of the waits on a control channel.

    Attributes:
        waiting: Has the time for which this rank has waited for others.
        delays: For each rank, by how many seconds it came after the first one when it was last.
            They are equal on all ranks.
    """

    def __init__(self, rank: int) -> None:
        self.waiting = _torch.Stopwatch()
        self.delays: Counter[int] = Counter()
        self._rank, self._left = rank, self._busy_clock()

    def arrive(self) -> bytes:
        """Return this rank's part of a negotiation's message."""
        busy = self._busy_clock() - self._left
        return _ARRIVALS.pack(busy, self._rank, busy)

    def leave(self, arrivals: bytes) -> None:
        """Note the result of `combine` over all ranks."""
        longest, last, shortest = _ARRIVALS.unpack(arrivals)
        self.delays[last] += longest - shortest
        self._left = self._busy_clock()

    def _busy_clock(self) -> float:
        return time.monotonic() - self.waiting.seconds - _torch.compile_clock.seconds


def combine(first: bytes, second: bytes) -> bytes:
    one, other = _ARRIVALS.unpack(first), _ARRIVALS.unpack(second)
    return _ARRIVALS.pack(*max(one, other)[:2], min(one[2], other[2]))


def slowest(delays: Mapping[int, float], ranks: int) -> tuple[int, float]:
    """Return the rank with the most delay, and by how much that exceeds the others' mean.

    Ranks with batches of changing lengths take turns at being last, which cancels out.
    """
    rank = max(delays, key=delays.__getitem__)
    return rank, delays[rank] - (sum(delays.values()) - delays[rank]) / (ranks - 1)
