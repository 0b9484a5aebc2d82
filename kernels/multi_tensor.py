"""Lets one launch of a Triton kernel work on many tensors.

The kernel gets a table of int64 with one row for each set of equally large tensors: the set's
position in the caller's list, its number of elements, and the tensors' addresses. The grid's second
axis picks the row, and the programs along its first axis stride over that row's elements.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from zerograph.kernels.dispatch import upload

# This many programs fill the largest cards with a single tensor.
PROGRAMS = 1024
# CUDA's limit on the second axis of a grid.
_MOST_ROWS = 65535
_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
# One launch of a kernel: its grid, its table, Triton's dtype or `None` for each tensor of a set,
# and whether all addresses and sizes allow loads of 16 bytes.
Launch = tuple[tuple[int, int], Tensor, tuple[Any, ...], bool]


def plan_launches(sets: Sequence[Sequence[Tensor | None]], block: int) -> Iterator[Launch]:
    """Group contiguous tensors by dtypes and alignment. Empty ones are left out."""
    groups: dict[Any, list[tuple[int, ...]]] = defaultdict(list)
    for position, tensors in enumerate(sets):
        first = tensors[0]
        if first is not None and (count := first.numel()):
            addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
            types = tuple(None if tensor is None else _TYPES[tensor.dtype] for tensor in tensors)
            aligned = not (count % 8 or any(address % 16 for address in addresses))
            groups[first.device, types, aligned].append((position, count, *addresses))
    for (device, types, aligned), rows in groups.items():
        stream = torch.cuda.current_stream(device).stream_id if device.type == "cuda" else 0
        for start in range(0, len(rows), _MOST_ROWS):
            own = tuple(rows[start : start + _MOST_ROWS])
            programs = min(PROGRAMS, -(-max(row[1] for row in own) // block))
            yield (programs, len(own)), _table(own, device, stream), types, aligned


@functools.lru_cache(512)
def _table(rows: tuple[tuple[int, ...], ...], device: torch.device, stream: int) -> Tensor:
    """Steady steps repeat their addresses. A table stays on one stream, which orders its uses."""
    return upload(rows, torch.int64, device)


@triton.jit
def find_row(table: tl.tensor, TENSORS: tl.constexpr) -> tl.tensor:
    """This program's row, in a table of sets of so many tensors."""
    return table + tl.program_id(1).to(tl.int64) * (2 + TENSORS)


@triton.jit
def element_count(row: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """The size of each of the row's tensors."""
    count = tl.load(row + 1)
    if ALIGNED:
        count = tl.multiple_of(count, 8)
    return count


@triton.jit
def pointer(
    row: tl.tensor, TENSOR: tl.constexpr, TYPE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """The start of one of the row's tensors."""
    start = tl.load(row + 2 + TENSOR).to(tl.pointer_type(TYPE))
    if ALIGNED:
        start = tl.multiple_of(start, 16)
    return start
