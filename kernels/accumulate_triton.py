"""`accumulate` in Triton."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from zerograph.kernels.multi_tensor import element_count, find_row, plan_launches, pointer

BLOCK = 2048
OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}


@triton.jit
def kernel(
    table: tl.tensor,
    scale: tl.tensor,
    BUCKET: tl.constexpr,
    TERM: tl.constexpr,
    ALIGNED: tl.constexpr,
    OVERWRITE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = find_row(table, 2)
    count = element_count(row, ALIGNED)
    bucket, term = pointer(row, 0, BUCKET, ALIGNED), pointer(row, 1, TERM, ALIGNED)
    start = tl.program_id(0).to(tl.int64) * BLOCK
    while start < count:
        offsets = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
        inside = offsets < count
        total = tl.load(term + offsets, inside).to(tl.float32) * scale
        if not OVERWRITE:
            total += tl.load(bucket + offsets, inside).to(tl.float32)
        tl.store(bucket + offsets, total.to(BUCKET), inside)
        start += tl.num_programs(0).to(tl.int64) * BLOCK


def accumulate(pairs: Sequence[tuple[Tensor, Tensor]], scale: float, *, overwrite: bool) -> None:
    for grid, table, types, aligned in plan_launches(pairs, BLOCK):
        kernel[grid](table, float(scale), *types, aligned, overwrite, BLOCK, **OPTIONS)
