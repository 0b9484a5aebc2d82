"""What a backend sends and allocates for a gather or a reduction."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from zerograph.config import DTYPES, Config
from zerograph.sharding.layout import Layout, ParamSpec, Unit, aligned
from zerograph.sharding.mesh import ShardingSpec

# Past this many ranks, a message to every peer for every parameter is too many at once.
_MOST_PAIRWISE_RANKS = 8


@dataclass(frozen=True)
class BackendTraits:
    """How a backend's collectives pad, cast and add up what they carry."""

    name: str
    padded: bool  # whether all ranks' pieces must be full
    sums: bool  # whether gradients are added on the way, in the dtype in which they are sent
    dtype: torch.dtype | None = None  # the config's `communication_data_type`

    def configured(self, config: Config) -> "BackendTraits":
        asked = config.communication_data_type
        return replace(self, dtype=DTYPES[asked] if asked else None)

    def dtype_sent(self, gradient: torch.dtype) -> torch.dtype:
        """Return a gradient's dtype in transit. 16 bits lose nothing if the receivers add up."""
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

    def needs_staging(self, spec: ParamSpec, gradient: torch.dtype) -> bool:
        """Whether a sharded gradient is copied first, for its order, a cast, a scale or padding."""
        if spec.is_strided or spec.sharding.quantized_gradients:
            return spec.is_strided
        needs_padding = self.padded and spec.chunk * spec.sharding.shard_group.size != spec.numel
        return needs_padding or self.dtype_sent(gradient) != gradient or self.dtype == torch.float16

    def staged_dtype(self, spec: ParamSpec, gradient: torch.dtype) -> torch.dtype:
        """The dtype of the copy that `needs_staging` asks for."""
        return gradient if spec.sharding.quantized_gradients else self.dtype_sent(gradient)

    def inbox_rows(self, world_size: int) -> int:
        """How many shard-sized terms a reduction receives."""
        return 1 if self.sums else world_size if self.padded else world_size - 1

    def reduction_buffers(self, layout: Layout, dtypes: Mapping[int, torch.dtype]) -> list[int]:
        """The sizes of the buffers for reducing gradients of one unit, given with their dtypes."""
        specs = {layout.specs[param]: dtype for param, dtype in dtypes.items()}
        sizes = self._all_reduce_buffers((s.numel, d) for s, d in specs.items() if not s.sharded)
        if sharded := {spec: dtype for spec, dtype in specs.items() if spec.travels}:
            unit = layout.units[next(iter(sharded)).unit]
            if unit.sharding.quantized_gradients:
                sizes.append(self._staging_bytes(sharded))
                sizes += _quantized_buffers(unit.sharding, [spec.chunk for spec in sharded])
            else:
                sizes += self._plain_buffers(unit, sharded)
            if unit.sharding.replicate_group.size > 1:
                sizes += self._all_reduce_buffers((s.chunk, d) for s, d in sharded.items())
        return [nbytes for nbytes in sizes if nbytes]

    def _all_reduce_buffers(self, gradients: Iterable[tuple[int, torch.dtype]]) -> list[int]:
        counts: Counter[torch.dtype] = Counter()
        for numel, dtype in gradients:
            counts[self.dtype_summed(dtype)] += numel
        return [count * dtype.itemsize for dtype, count in counts.items()]

    def _plain_buffers(self, unit: Unit, dtypes: Mapping[ParamSpec, torch.dtype]) -> list[int]:
        size, staging = unit.sharding.shard_group.size, self._staging_bytes(dtypes)
        chunks = [spec.chunk * self.dtype_sent(dtype).itemsize for spec, dtype in dtypes.items()]
        if unit.single_message and len(chunks) > 1:
            staging, chunks = aligned(sum(chunks) * size), [sum(chunks)]
        return [staging, sum(aligned(self.inbox_rows(size) * chunk) for chunk in chunks)]

    def _staging_bytes(self, dtypes: Mapping[ParamSpec, torch.dtype]) -> int:
        total = 0
        for spec, dtype in dtypes.items():
            numel = spec.chunk * spec.sharding.shard_group.size * self.needs_staging(spec, dtype)
            total += aligned(numel * self.staged_dtype(spec, dtype).itemsize)
        return total


class QuantizationFormat(NamedTuple):
    """Symmetric integers, with one fp32 scale for each block. No block spans two parameters."""

    bits: int
    block: int

    def blocks(self, elements: int) -> int:
        return -(-elements // self.block)

    def nbytes(self, chunks: Iterable[int]) -> int:
        """The bytes of the packet that holds one rank's shards of these sizes."""
        return sum(map(self.blocks, chunks)) * (self.block * self.bits // 8 + 4)


WEIGHT_FORMAT, GRADIENT_FORMAT = QuantizationFormat(8, 256), QuantizationFormat(4, 64)

PAIRWISE = BackendTraits("gloo, point to point", padded=False, sums=False)
ALL_TO_ALL = BackendTraits("gloo", padded=True, sums=False)
NCCL = BackendTraits("NCCL", padded=True, sums=True)


def choose_traits(backend: str | None, device_type: str, world_size: int) -> BackendTraits:
    """The fastest way that the backend has for the device."""
    if backend != "gloo":
        return NCCL
    return PAIRWISE if device_type == "cpu" and world_size <= _MOST_PAIRWISE_RANKS else ALL_TO_ALL


def gather_buffers(layout: Layout, unit: int) -> list[int]:
    """The sizes of the buffers in which a unit's strided, packed or quantized shards arrive."""
    members = layout.units[unit]
    specs = [spec for param in members.params if (spec := layout.specs[param]).travels]
    size = members.sharding.shard_group.size
    sizes = [sum(aligned(size * s.chunk * s.dtype.itemsize) for s in specs if s.is_strided)]
    if members.sharding.quantized_weights:
        sizes.append(size * WEIGHT_FORMAT.nbytes(spec.chunk for spec in specs))
    elif members.single_message:
        sizes.append(size * sum(spec.chunk * spec.dtype.itemsize for spec in specs))
    return [nbytes for nbytes in sizes if nbytes]


def _quantized_buffers(sharding: ShardingSpec, chunks: Sequence[int]) -> list[int]:
    """Each hop has a message, an inbox, and the sums in fp32."""
    packet = GRADIENT_FORMAT.nbytes(chunks)
    sums = 4 * GRADIENT_FORMAT.block * sum(map(GRADIENT_FORMAT.blocks, chunks))
    sizes: list[int] = []
    rows = sharding.shard_group.size
    for hop in sharding.hops:
        sizes += rows * packet, rows * packet, rows // hop.size * sums
        rows //= hop.size
    return sizes
