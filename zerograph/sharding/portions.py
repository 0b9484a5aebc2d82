"""Cuts the offloaded parameters into the portions that an update takes one at a time."""

import itertools
from typing import NamedTuple

from zerograph.sharding.layout import Layout
from zerograph.sharding.placement import ON_DEVICE, Home

# One is read, one is updated, and one is written.
STAGED = 3

# In elements. A portion begins at a multiple of the least, which suits direct I/O in any dtype.
_LEAST, _MOST = 2**16, 2**24
_USUAL_COUNT = 48


class Run(NamedTuple):
    """Elements of a full shard, flattened. The last ranks may have fewer."""

    param: int
    start: int
    stop: int


class Portion(NamedTuple):
    """Runs of one unit, with one home."""

    unit: int
    home: Home
    runs: tuple[Run, ...]


def cut_portions(layout: Layout) -> tuple[Portion, ...]:
    """So many that staging takes a small part of what is offloaded."""
    away = [(p, slot) for p, slot in enumerate(layout.slots) if slot.home != ON_DEVICE]
    away.sort(key=lambda pair: (pair[1].unit, pair[1].home))
    even_share = sum(slot.chunk for _, slot in away) // _USUAL_COUNT
    size = min(_MOST, max(1, even_share // _LEAST) * _LEAST)
    portions: list[Portion] = []
    for (unit, home), members in itertools.groupby(away, lambda pair: (pair[1].unit, pair[1].home)):
        batches: list[list[Run]] = []
        room = 0
        for param, slot in members:
            for start in range(0, slot.chunk, size):
                run = Run(param, start, min(slot.chunk, start + size))
                if run.stop - start > room:
                    batches.append([])
                    room = size
                batches[-1].append(run)
                room -= run.stop - start
        portions += (Portion(unit, home, tuple(runs)) for runs in batches)
    return tuple(portions)
