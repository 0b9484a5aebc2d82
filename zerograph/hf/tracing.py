"""Makes a model of transformers do on fake tensors what it does in training."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from zerograph.capture.regions import choose_roles, find_stacks
from zerograph.config import Config


@contextlib.contextmanager
def as_in_training(model: nn.Module, config: Config) -> Iterator[None]:
    """Prepare a model for the offline trace, which runs inside the block."""
    roles = choose_roles(model, config.capture_mode)
    with contextlib.ExitStack() as stack:

        def replace(owner: object, name: str, value: object) -> None:
            if hasattr(owner, name):
                stack.enter_context(mock.patch.object(owner, name, value))

        # Without its GPU kernel, linear attention is a loop that takes an hour to trace.
        for library in {sys.modules.get(type(module).__module__) for module in model.modules()}:
            replace(library, "torch_chunk_gated_delta_rule", _gated_delta_rule)
        if roles:
            # Code around the blocks runs eagerly, and finds that no sequences are packed. A trace
            # cannot look, and would give attention a dense mask.
            masking = sys.modules.get("transformers.masking_utils")
            replace(masking, "find_packed_sequence_indices", lambda positions: None)
        if config.memory_limit is not None and find_stacks(roles):
            # The plan takes the place of the model's checkpoints, and training builds no KV cache.
            for module in model.modules():
                replace(module, "gradient_checkpointing", False)
                replace(getattr(module, "config", None), "use_cache", False)
        yield


def _gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """Read all inputs, and return a tensor of the result's shape, as the kernel does."""
    weights = (query * key).mean((-2, -1), keepdim=True) * (g * beta)[..., None]
    return torch.tanh(value * weights.to(value.dtype)), None
