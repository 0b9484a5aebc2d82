"""A pool of buffers for all-gathers and reductions, which never reuses one too early.

[Note: buffer lifetime]
Nothing frees a buffer by hand. The pool keeps each storage, and reuses it only when no tensor
points into it any more.

- A `Release` node drops the runtime's own tensors. A view of the weight that the user's code has
  kept stays valid: it costs that buffer, and the pool allocates another.
- A `Transfer` holds its tensors until the compute stream has waited for it. Buffers are allocated
  on that stream, and a side stream waits for it before it touches one. So there is no
  `record_stream`, and the peak does not depend on how far the host runs ahead.
- Without a budget, idle buffers are freed at the end of each forward and backward. With one, they
  stay as long as the pool's share of the budget has room.
"""

import itertools
import math
from collections.abc import Sequence

import torch

from zerograph import _torch
from zerograph.sharding.layout import aligned


class BufferPool:
    """Hands out storages, each of which becomes idle when its last tensor is freed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.storages: list[torch.UntypedStorage] = []
        self.allocations = 0
        self._limit: int | None = None

    def set_limit(self, limit: int | None) -> None:
        """Free the idle buffers, and from now on keep none that would pass this total."""
        if limit != self._limit:
            self._limit = limit
            self.free_idle()

    def trim(self) -> None:
        """Free the idle buffers for activations, unless a budget has set their memory aside."""
        if self._limit is None:
            self.free_idle()

    def free_idle(self) -> None:
        self.storages = [s for s in self.storages if not _torch.is_unreferenced(s)]

    def take(self, nbytes: int) -> torch.Tensor:
        """Return an uninitialised byte tensor of at least this size."""
        storage = self._storage(nbytes)
        return view(storage, torch.uint8, 0, (storage.nbytes(),))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return view(self._storage(math.prod(shape) * dtype.itemsize), dtype, 0, shape)

    def empty_many(self, kinds: Sequence[tuple[Sequence[int], torch.dtype]]) -> list[torch.Tensor]:
        """Return aligned, uninitialised tensors of these shapes and dtypes, in one buffer."""
        if not kinds:
            return []
        sizes = [aligned(math.prod(shape) * dtype.itemsize) for shape, dtype in kinds]
        *offsets, nbytes = itertools.accumulate(sizes, initial=0)
        storage = self._storage(nbytes)
        places = zip(kinds, offsets, strict=True)
        return [view(storage, dtype, offset, shape) for (shape, dtype), offset in places]

    def _storage(self, nbytes: int) -> torch.UntypedStorage:
        storage = self._reuse(nbytes)
        if storage is None:
            storage = torch.UntypedStorage(nbytes, device=self.device)
            self.storages.append(storage)
            self.allocations += 1
        return storage

    def _reuse(self, nbytes: int) -> torch.UntypedStorage | None:
        idle = sorted(filter(_torch.is_unreferenced, self.storages), key=lambda s: s.nbytes())
        sizes = [storage.nbytes() for storage in idle]
        room = None
        if self._limit is not None:
            room = self._limit - sum(storage.nbytes() for storage in self.storages) + sum(sizes)
        chosen, freed = choose_buffer(sizes, nbytes, room)
        if dropped := {id(idle[position]) for position in freed}:
            self.storages = [s for s in self.storages if id(s) not in dropped]
        return None if chosen is None else idle[chosen]


def view(
    storage: torch.UntypedStorage, dtype: torch.dtype, byte_offset: int, shape: Sequence[int]
) -> torch.Tensor:
    """A contiguous tensor in the storage that autograd does not take for a view of anything."""
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    return tensor.set_(storage, byte_offset // dtype.itemsize, shape)  # type: ignore[call-overload,no-any-return]


def front(flat: torch.Tensor, numel: int) -> torch.Tensor:
    """The first elements of a flat tensor. Most shards have no padding, and then need no view."""
    return flat if flat.numel() == numel else flat[:numel]


# More idle buffers than this are left over from a burst, not part of a steady step.
_MOST_IDLE = 8


def choose_buffer(
    idle: Sequence[int], nbytes: int, room: int | None
) -> tuple[int | None, list[int]]:
    """Return the position of the buffer to reuse, if any, and the positions of those to free.

    Args:
        idle: The sizes of the idle buffers, in ascending order.
        nbytes: The size that is asked for.
        room: What a budget leaves of the pool's share beside the buffers in use.
    """
    # A larger buffer would pass from block to block, and add to the peak.
    largest = nbytes + nbytes // 8 if room is None else nbytes
    chosen = next((i for i, size in enumerate(idle) if nbytes <= size <= largest), None)
    others = [i for i in range(len(idle)) if i != chosen]
    others, freed = others[:_MOST_IDLE], others[_MOST_IDLE:]
    if room is not None:
        while others and nbytes + sum(idle[i] for i in others) > room:
            freed.append(others.pop())
    elif chosen is None:
        # The step has moved on to units of another size.
        freed += others
    return chosen, freed
