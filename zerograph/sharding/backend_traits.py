"""What a backend sends and allocates for a gather or a reduction."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from zerograph.config import DTYPES, Config
from zerograph.sharding.layout import Layout, Slot, Unit, aligned
from zerograph.sharding.mesh import Spread

# Past this many ranks, a message to every peer for every parameter is too many at once.
_MOST_PAIRWISE_RANKS = 8


@dataclass(frozen=True)
class Wire:
    """The traits of a transport."""

    name: str
    padded: bool  # whether all ranks' pieces must be full
    sums: bool  # whether gradients are added on the way, in the dtype in which they are sent
    dtype: torch.dtype | None = None  # that the config asks gradients to travel in

    def configured(self, config: Config) -> "Wire":
        """The same, with the config's `communication_data_type`."""
        asked = config.communication_data_type
        return replace(self, dtype=DTYPES[asked] if asked else None)

    def dtype_sent(self, gradient: torch.dtype) -> torch.dtype:
        """Where each rank adds up the terms itself, sending 16 bits loses nothing."""
        return self.dtype_summed(gradient) if self.sums or self.dtype else gradient

    def dtype_summed(self, gradient: torch.dtype) -> torch.dtype:
        """The dtype of a gradient that is added on the way, as in an all-reduce."""
        wide = torch.promote_types(gradient, torch.float32)
        return self.dtype if self.dtype and wide == torch.float32 else wide

    def prescale(self, world_size: int) -> float:
        """The factor on gradients before they travel, so that fp16 holds a sum whose mean it holds.

        It is a power of two, and so rounds nothing.
        """
        return 0.5 ** (world_size - 1).bit_length() if self.dtype == torch.float16 else 1

    def stages(self, slot: Slot, gradient: torch.dtype) -> bool:
        """Whether a sharded gradient is copied first, for its order, a cast, a scale or padding."""
        if slot.is_strided or slot.spread.quantized_gradients:
            return slot.is_strided
        needs_padding = self.padded and slot.chunk * slot.spread.shards.size != slot.numel
        return needs_padding or self.dtype_sent(gradient) != gradient or self.dtype == torch.float16

    def staged_dtype(self, slot: Slot, gradient: torch.dtype) -> torch.dtype:
        """The dtype of that copy."""
        return gradient if slot.spread.quantized_gradients else self.dtype_sent(gradient)

    def inbox_rows(self, world_size: int) -> int:
        """How many shard-sized terms a reduction receives."""
        return 1 if self.sums else world_size if self.padded else world_size - 1

    def reduction_buffers(self, layout: Layout, dtypes: Mapping[int, torch.dtype]) -> list[int]:
        """The sizes of the buffers for reducing gradients of one unit, given with their dtypes."""
        slots = {layout.slots[param]: dtype for param, dtype in dtypes.items()}
        replicated: Counter[torch.dtype] = Counter()
        for slot, dtype in slots.items():
            if not slot.sharded:
                replicated[self.dtype_summed(dtype)] += slot.numel
        sizes = [count * dtype.itemsize for dtype, count in replicated.items()]
        if sharded := {slot: dtype for slot, dtype in slots.items() if slot.travels}:
            unit = layout.units[next(iter(sharded)).unit]
            if unit.spread.quantized_gradients:
                sizes.append(self._staging_bytes(sharded))
                sizes += _quantized_buffers(unit.spread, [slot.chunk for slot in sharded])
            else:
                sizes += self._plain_buffers(unit, sharded)
            if unit.spread.copies.size > 1:
                sums: Counter[torch.dtype] = Counter()
                for slot, dtype in sharded.items():
                    sums[self.dtype_summed(dtype)] += slot.chunk
                sizes += (count * dtype.itemsize for dtype, count in sums.items())
        return [nbytes for nbytes in sizes if nbytes]

    def _plain_buffers(self, unit: Unit, dtypes: Mapping[Slot, torch.dtype]) -> list[int]:
        size, staging = unit.spread.shards.size, self._staging_bytes(dtypes)
        chunks = [slot.chunk * self.dtype_sent(dtype).itemsize for slot, dtype in dtypes.items()]
        if unit.packed and len(chunks) > 1:
            staging, chunks = aligned(sum(chunks) * size), [sum(chunks)]
        return [staging, sum(aligned(self.inbox_rows(size) * chunk) for chunk in chunks)]

    def _staging_bytes(self, dtypes: Mapping[Slot, torch.dtype]) -> int:
        return sum(
            aligned(slot.chunk * slot.spread.shards.size * self.staged_dtype(slot, dtype).itemsize)
            for slot, dtype in dtypes.items()
            if self.stages(slot, dtype)
        )


class Code(NamedTuple):
    """Symmetric integers, with one fp32 scale for each block. No block spans two parameters."""

    bits: int
    block: int

    def blocks(self, elements: int) -> int:
        return -(-elements // self.block)

    def nbytes(self, chunks: Iterable[int]) -> int:
        """Of the packet that holds one rank's shards of these sizes."""
        return sum(map(self.blocks, chunks)) * (self.block * self.bits // 8 + 4)


WEIGHT_CODE, GRADIENT_CODE = Code(8, 256), Code(4, 64)

PAIRWISE = Wire("gloo, point to point", padded=False, sums=False)
ALL_TO_ALL = Wire("gloo", padded=True, sums=False)
NCCL = Wire("NCCL", padded=True, sums=True)


def choose_wire(backend: str | None, device_type: str, world_size: int) -> Wire:
    """The fastest way that the backend has for the device."""
    if backend != "gloo":
        return NCCL
    return PAIRWISE if device_type == "cpu" and world_size <= _MOST_PAIRWISE_RANKS else ALL_TO_ALL


def gather_buffers(layout: Layout, unit: int) -> list[int]:
    """The sizes of the buffers in which a unit's strided, packed or quantized shards arrive."""
    members = layout.units[unit]
    slots = [slot for param in members.params if (slot := layout.slots[param]).travels]
    size = members.spread.shards.size
    sizes = [sum(aligned(size * s.chunk * s.dtype.itemsize) for s in slots if s.is_strided)]
    if members.spread.quantized_weights:
        sizes.append(size * WEIGHT_CODE.nbytes(slot.chunk for slot in slots))
    elif members.packed:
        sizes.append(size * sum(slot.chunk * slot.dtype.itemsize for slot in slots))
    return [nbytes for nbytes in sizes if nbytes]


def _quantized_buffers(spread: Spread, chunks: Sequence[int]) -> list[int]:
    """Each hop has a message, an inbox, and the sums in fp32."""
    packet = GRADIENT_CODE.nbytes(chunks)
    sums = 4 * GRADIENT_CODE.block * sum(map(GRADIENT_CODE.blocks, chunks))
    sizes: list[int] = []
    rows = spread.shards.size
    for hop in spread.hops:
        sizes += rows * packet, rows * packet, rows // hop.size * sums
        rows //= hop.size
    return sizes
