"""`squared_norms` in Triton. No atomics, so the sums do not depend on timing."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from zerograph.kernels import multi_tensor
from zerograph.kernels.multi_tensor import element_count, find_row, plan_launches, pointer

BLOCK = 4096
OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}


@triton.jit
def kernel(
    table: tl.tensor,
    partials: tl.tensor,
    stride: tl.tensor,
    VALUES: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = find_row(table, 1)
    count, values = element_count(row, ALIGNED), pointer(row, 0, VALUES, ALIGNED)
    start = tl.program_id(0).to(tl.int64) * BLOCK
    if start < count:
        # No finite fp32 overflows here, so the sum is finite exactly if all elements are.
        total = tl.zeros([BLOCK], tl.float64)
        while start < count:
            offsets = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
            block = tl.load(values + offsets, offsets < count, other=0.0)
            wide = block.to(tl.float32).to(tl.float64)
            total += wide * wide
            start += tl.num_programs(0).to(tl.int64) * BLOCK
        tl.store(partials + tl.load(row) * stride + tl.program_id(0), tl.sum(total))


def squared_norms(tensors: Sequence[Tensor | None], device: torch.device) -> Tensor:
    # Each program writes one partial sum.
    partials = torch.zeros(len(tensors), multi_tensor.PROGRAMS, dtype=torch.float64, device=device)
    for grid, table, types, aligned in plan_launches([[tensor] for tensor in tensors], BLOCK):
        kernel[grid](table, partials, partials.stride(0), *types, aligned, BLOCK, **OPTIONS)
    return partials.sum(dim=1)
