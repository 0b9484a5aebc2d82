"""Squared norms, each of which is finite exactly if all its tensor's elements are."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from zerograph.kernels.dispatch import suits_triton, upload

# So many elements are summed at a time: their fp32 sum stays accurate, and their cast is small.
_RUN = 2**20


def squared_norms(tensors: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """Return each tensor's squared norm in float64, and 0 for `None`, with no wait for a GPU."""
    fast: list[Tensor | None] = [None] * len(tensors)
    on_host = [0.0] * len(tensors)
    on_gpu: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
    for position, tensor in enumerate(tensors):
        if tensor is None or not tensor.numel():
            continue
        if suits_triton(tensor) and tensor.device == device:
            fast[position] = tensor
        elif tensor.is_cpu:
            on_host[position] = squared_norm_on_host(_real(tensor))
        else:
            on_gpu[_real(tensor).dtype][position] = _real(tensor)

    result = upload(on_host, torch.float64, device)
    if any(tensor is not None for tensor in fast):
        from zerograph.kernels import norm_triton

        result += norm_triton.squared_norms(fast, device)
    for group in on_gpu.values():
        norms = torch._foreach_norm(list(group.values()), 2, dtype=torch.float64)
        positions = upload(list(group), torch.int64, device)
        result.index_copy_(0, positions, torch.stack(norms).square())
    return result


def squared_norm_on_host(tensor: Tensor) -> float:
    flat, total = tensor.reshape(-1), 0.0
    for run in flat.split(_RUN) if flat.numel() > _RUN else [flat]:
        wide = run.float() if run.dtype.itemsize < 4 else run
        total += wide.dot(wide).item()
    if math.isfinite(total):
        return total
    # In fp32 the squares of finite elements can overflow.
    return sum(run.double().square().sum().item() for run in flat.split(_RUN))


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
