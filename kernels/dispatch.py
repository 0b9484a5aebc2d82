"""Chooses between a Triton kernel and its torch version."""

import functools
import importlib.util
import os
import shutil
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_DTYPES = torch.float32, torch.bfloat16, torch.float16


def is_interpreted() -> bool:
    """Whether Triton runs its kernels in Python."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def suits_triton(first: Tensor, *others: Tensor | None) -> bool:
    """Whether a kernel can take these as flat arrays. Triton's interpreter takes the CPU's too."""
    if first.is_cuda:
        if not _can_build() or first.device.index != torch.cuda.current_device():
            return False
    elif not (is_interpreted() and first.is_cpu):
        return False
    return all(
        t.is_contiguous() and t.dtype in _DTYPES and t.device == first.device
        for t in (first, *others)
        if t is not None
    )


@functools.cache
def _can_build() -> bool:
    """Triton needs a card of sm_80 or later for bf16, and a C compiler for its launchers."""
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    return (
        importlib.util.find_spec("triton") is not None
        and any(map(shutil.which, compilers))
        and torch.cuda.get_device_capability() >= (8, 0)
    )


def upload(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A small tensor on the device. The host does not wait for its copy."""
    on_host = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return on_host.to(device, non_blocking=True)
