"""Averages the ranks' parts of a gradient into its shard."""

from collections.abc import Sequence

import torch
from torch import Tensor


def accumulate_mean(shard: Tensor, parts: Sequence[Tensor], ranks: int, *, overwrite: bool) -> None:
    """Add `sum(parts) / ranks` to `shard`, or overwrite it with that, in at least fp32."""
    if shard.dtype.itemsize < 4:
        total = torch.empty_like(shard, dtype=torch.float32) if overwrite else shard.float()
        accumulate_mean(total, parts, ranks, overwrite=overwrite)
        shard.copy_(total)
        return
    if overwrite:
        first, *parts = parts
        if first.dtype == shard.dtype:
            torch.mul(first, 1 / ranks, out=shard)
        else:
            shard.copy_(first).mul_(1 / ranks)
    for part in parts:
        shard.add_(part, alpha=1 / ranks)
