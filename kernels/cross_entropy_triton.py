"""`cross_entropy` in Triton. A program takes one row, reads it twice and writes it once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 8192
OPTIONS = {"num_warps": 16}


@triton.jit
def _transformed(raw: tl.tensor, scale: tl.tensor, cap: tl.tensor, CAPPED: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return the transformed logits and their derivative."""
    values = raw.to(tl.float32) * scale
    slope = tl.zeros_like(values) + scale
    if CAPPED:
        squashed = 2 * tl.sigmoid(2 * values) - 1
        values, slope = cap * squashed, slope * cap * (1 - squashed * squashed)
    return values, slope


@triton.jit
def kernel(
    logits: tl.tensor,
    gradient: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    classes: tl.constexpr,
    scale: tl.tensor,
    cap: tl.tensor,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits, gradient = logits + row * classes, gradient + row * classes
    target = tl.load(targets + row)
    # A target out of range gives a loss that is not a number, and reads nothing.
    is_valid = (target >= 0) & (target < classes)
    at_target = tl.load(logits + target, is_valid, float("nan"))
    chosen = _transformed(at_target, scale, cap, CAPPED)[0]

    # The lowest finite number, since the difference of two infinities would be none.
    largest, total = -3.4e38, 0.0
    for start in range(0, classes, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = _transformed(tl.load(logits + columns, columns < classes), scale, cap, CAPPED)[0]
        values = tl.where(columns < classes, values, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(values))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(values - new_largest))
        largest = new_largest
    tl.store(losses + row, largest - chosen + tl.log(total))

    # In place, no thread may overwrite the target's logit before all have read it.
    tl.debug_barrier()
    for start in range(0, classes, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        raw = tl.load(logits + columns, columns < classes)
        values, slope = _transformed(raw, scale, cap, CAPPED)
        result = (tl.exp(values - largest) / total - tl.where(columns == target, 1.0, 0.0)) * slope
        tl.store(gradient + columns, result.to(gradient.dtype.element_ty), columns < classes)


def cross_entropy(
    logits: Tensor, targets: Tensor, transform: tuple[float, float], gradient: Tensor
) -> Tensor:
    (rows, classes), (scale, cap) = logits.shape, transform
    losses = torch.empty(rows, dtype=torch.float32, device=logits.device)
    tensors = logits, gradient, targets.contiguous(), losses
    kernel[(rows,)](*tensors, classes, scale, cap, bool(cap), BLOCK, **OPTIONS)
    return losses
