"""AdamW's `update` in Triton."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from zerograph.kernels.adamw import GradScale, Settings, Shard
from zerograph.kernels.multi_tensor import element_count, find_row, plan_launches, pointer

BLOCK = 2048
OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}


@triton.jit
def kernel(
    table: tl.tensor,
    bias_corrections: tl.tensor,
    divisor: tl.tensor,
    found_inf: tl.tensor,
    lr: tl.tensor,
    penalty: tl.tensor,
    shrink: tl.tensor,
    mean_rate: tl.tensor,
    variance_rate: tl.tensor,
    variance_kept: tl.tensor,
    eps: tl.tensor,
    GRADIENT: tl.constexpr,
    COPY: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = find_row(table, 5)
    count = element_count(row, ALIGNED)
    master, gradient = pointer(row, 0, tl.float32, ALIGNED), pointer(row, 1, GRADIENT, ALIGNED)
    mean, variance = pointer(row, 2, tl.float32, ALIGNED), pointer(row, 3, tl.float32, ALIGNED)

    # Plain `/` and `sqrt` are approximations in Triton.
    corrections = bias_corrections + 2 * tl.load(row)
    step_size = tl.div_rn(lr, tl.load(corrections))
    deviation_gain = tl.div_rn(1.0, tl.sqrt_rn(tl.load(corrections + 1)))
    gain = tl.div_rn(1.0, tl.load(divisor))
    applies = tl.load(found_inf) == 0

    start = tl.program_id(0).to(tl.int64) * BLOCK
    while start < count:
        offsets = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
        inside = offsets < count
        weight = tl.load(master + offsets, inside)
        if applies:
            slope = tl.load(gradient + offsets, inside).to(tl.float32) * gain + penalty * weight
            first, second = tl.load(mean + offsets, inside), tl.load(variance + offsets, inside)
            first += mean_rate * (slope - first)
            second = variance_kept * second + variance_rate * slope * slope
            direction = tl.div_rn(first, tl.sqrt_rn(second) * deviation_gain + eps)
            weight = shrink * weight - step_size * direction
            tl.store(master + offsets, weight, inside)
            tl.store(mean + offsets, first, inside)
            tl.store(variance + offsets, second, inside)
        # The next gather takes the copy as it finds it, also after a skipped step.
        if COPY is not None:
            tl.store(pointer(row, 4, COPY, ALIGNED) + offsets, weight.to(COPY), inside)
        start += tl.num_programs(0).to(tl.int64) * BLOCK


def update(
    shards: Sequence[Shard | None], steps: Tensor, settings: Settings, scale: GradScale
) -> None:
    (beta1, beta2), decay = settings.betas, settings.weight_decay
    # All of this is worked out in float64, since 1 - 0.999 is far from exact in fp32.
    exact = steps.double()
    corrections = (1 - torch.stack([beta1**exact, beta2**exact], dim=1)).float()
    factors = {
        "lr": settings.lr,
        "penalty": 0 if settings.decoupled else decay,
        "shrink": 1 - settings.lr * decay if settings.decoupled else 1,
        "mean_rate": 1 - beta1,
        "variance_rate": 1 - beta2,
        "variance_kept": beta2,
        "eps": settings.eps,
    }
    floats = {name: float(factor) for name, factor in factors.items()}
    for grid, table, types, aligned in plan_launches([s or [None] for s in shards], BLOCK):
        constants = {"GRADIENT": types[1], "COPY": types[4], "ALIGNED": aligned, "BLOCK": BLOCK}
        kernel[grid](table, corrections, *scale, **floats, **constants, **OPTIONS)
