"""Reusable buffers that cannot be reused too early."""

import math
from collections.abc import Sequence

import torch

from zerograph import _torch

# More idle buffers than this are left over from a burst, not part of a steady step.
_MOST_IDLE = 8


class Pool:
    """Hands out storages, each of which returns by itself when its last tensor dies.

    So a view of a gathered weight that outlives its unit's release stays right. It costs the
    memory of its buffer, and the pool uses another.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.storages: list[torch.UntypedStorage] = []
        self.allocations = 0

    def take(self, nbytes: int) -> torch.Tensor:
        """A byte tensor of at least this size, with undefined contents."""
        idle = sorted(filter(_torch.is_unreferenced, self.storages), key=lambda s: s.nbytes())
        storage = next((s for s in idle if nbytes <= s.nbytes() <= 2 * nbytes), None)
        if storage is None:
            # The new buffer can do the work of those that are a little smaller.
            self._drop([s for s in idle if nbytes <= 2 * s.nbytes() < 2 * nbytes][-1:])
            storage = torch.UntypedStorage(nbytes, device=self.device)
            self.storages.append(storage)
            self.allocations += 1
        self._drop([s for s in idle if s is not storage][_MOST_IDLE:])
        return view(storage, torch.uint8, 0, (storage.nbytes(),))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Like `torch.empty`."""
        return view(self.take(math.prod(shape) * dtype.itemsize).untyped_storage(), dtype, 0, shape)

    def _drop(self, storages: list[torch.UntypedStorage]) -> None:
        if storages:
            dropped = set(map(id, storages))
            self.storages = [s for s in self.storages if id(s) not in dropped]


def view(
    storage: torch.UntypedStorage, dtype: torch.dtype, byte_offset: int, shape: Sequence[int]
) -> torch.Tensor:
    """A contiguous tensor in the storage that autograd does not take for a view of anything."""
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    return tensor.set_(storage, byte_offset // dtype.itemsize, shape)  # type: ignore[call-overload,no-any-return]
