"""Stands in for the kernels that a model uses on a GPU, where its fallback is a loop over tokens.

Such a loop would take an hour to trace, and its memory is not that of the real job.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_DELTA_RULE = "torch_chunk_gated_delta_rule"


@contextlib.contextmanager
def assuming_fused_kernels(model: nn.Module) -> Iterator[None]:
    """Replace the gated delta rule in the model's source files, for the length of the block."""
    libraries = {sys.modules.get(type(module).__module__) for module in model.modules()}
    with contextlib.ExitStack() as undo:
        for library in libraries:
            if hasattr(library, _DELTA_RULE):
                undo.callback(setattr, library, _DELTA_RULE, getattr(library, _DELTA_RULE))
                setattr(library, _DELTA_RULE, _gated_delta_rule)
        yield


def _gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """Read all inputs, and return a tensor of the result's shape, as the kernel does."""
    weights = (query * key).mean((-2, -1), keepdim=True) * (g * beta)[..., None]
    return torch.tanh(value * weights.to(value.dtype)), None
