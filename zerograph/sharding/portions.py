"""Cuts the offloaded parameters into the portions that an update takes one at a time."""

from collections import defaultdict
from typing import NamedTuple

from zerograph.sharding.layout import ON_DEVICE, Layout, OffloadPlacement

# The portions with a staging buffer: one is read, one is updated, and one is written.
STAGED = 3

# A portion's size. Runs begin at multiples of `_LEAST`, which suits direct I/O in any dtype.
_LEAST, _MOST = 2**16, 2**24
_USUAL_COUNT = 48


class Run(NamedTuple):
    """Elements of a full shard, flattened. The last ranks may have fewer."""

    param: int
    start: int
    stop: int


class Portion(NamedTuple):
    """Runs of elements from one unit that have the same offload placement."""

    unit: int
    placement: OffloadPlacement
    runs: tuple[Run, ...]


def cut_portions(layout: Layout) -> tuple[Portion, ...]:
    """Cut the offloaded parameters so finely that the staging buffers are small beside them."""
    away = defaultdict(list)
    for param, spec in enumerate(layout.specs):
        if spec.placement != ON_DEVICE:
            away[spec.unit, spec.placement].append((param, spec))
    even_share = sum(spec.chunk for group in away.values() for _, spec in group) // _USUAL_COUNT
    size = min(_MOST, max(1, even_share // _LEAST) * _LEAST)
    portions: list[Portion] = []
    for unit, placement in sorted(away):
        batches: list[list[Run]] = []
        room = 0
        for param, spec in away[unit, placement]:
            for start in range(0, spec.chunk, size):
                run = Run(param, start, min(spec.chunk, start + size))
                if run.stop - start > room:
                    batches.append([])
                    room = size
                batches[-1].append(run)
                room -= run.stop - start
        portions += (Portion(unit, placement, tuple(runs)) for runs in batches)
    return tuple(portions)
