"""Casts, scales and accumulates gradients into their buckets and shards, many at a time."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from zerograph.kernels.dispatch import is_interpreted, suits_triton

# A bucket, and the term of the same shape that goes into it.
Pair = tuple[Tensor, Tensor]


def accumulate(pairs: Iterable[Pair], scale: float = 1, *, overwrite: bool = False) -> None:
    """Add `scale * term` to each bucket, or overwrite it. That is formed in at least fp32."""
    fast: list[Pair] = []
    others: list[Pair] = []
    on_cpu = is_interpreted()
    for bucket, term in pairs:
        suits = (on_cpu or bucket.is_cuda) and suits_triton(bucket, term)
        (fast if suits and bucket.shape == term.shape else others).append((bucket, term))
    if fast:
        from zerograph.kernels import accumulate_triton

        accumulate_triton.accumulate(fast, scale, overwrite=overwrite)
    if others:
        accumulate_in_torch(others, scale, overwrite=overwrite)


def accumulate_sums(
    sums: Iterable[tuple[Tensor, Sequence[Tensor]]], scale: float, *, overwrite: bool
) -> None:
    """Like `accumulate`, with several terms for each bucket. A 16-bit bucket is rounded once."""
    by_position: dict[int, list[Pair]] = defaultdict(list)
    for bucket, terms in sums:
        if bucket.dtype.itemsize < 4 and len(terms) > 1:
            _accumulate_through_fp32(bucket, terms, scale, overwrite=overwrite)
            continue
        for position, term in enumerate(terms):
            by_position[position].append((bucket, term))
    for position, pairs in by_position.items():
        accumulate(pairs, scale, overwrite=overwrite and not position)


def accumulate_in_torch(pairs: Sequence[Pair], scale: float, *, overwrite: bool) -> None:
    # A foreach operator is one launch only if each of its lists has one dtype.
    groups: dict[tuple[torch.dtype, torch.dtype], list[Pair]] = defaultdict(list)
    for bucket, term in pairs:
        groups[bucket.dtype, term.dtype].append((bucket, term))
    for (dtype, term_dtype), group in groups.items():
        buckets, terms = map(list, zip(*group, strict=True))
        if scale != 1 and dtype.itemsize < 4:
            # A 16-bit add would round the scale, and the product.
            for bucket, term in group:
                _accumulate_through_fp32(bucket, [term], scale, overwrite=overwrite)
        elif not overwrite:
            torch._foreach_add_(buckets, terms, alpha=scale)
        elif scale == 1:
            torch._foreach_copy_(buckets, terms)
        elif term_dtype == dtype and buckets[0].is_cpu:
            # On a CPU a second pass costs more than a call for each tensor.
            for bucket, term in group:
                torch.mul(term, scale, out=bucket)
        else:
            torch._foreach_copy_(buckets, terms)
            torch._foreach_mul_(buckets, scale)


def _accumulate_through_fp32(
    bucket: Tensor, terms: Sequence[Tensor], scale: float, *, overwrite: bool
) -> None:
    total = torch.empty_like(bucket, dtype=torch.float32) if overwrite else bucket.float()
    accumulate_sums([(total, terms)], scale, overwrite=overwrite)
    bucket.copy_(total)
