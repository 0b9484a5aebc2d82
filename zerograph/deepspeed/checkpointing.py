"""`deepspeed.checkpointing`: activation checkpointing, as `torch.utils.checkpoint`."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

_calls_of_configure: list[None] = []


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """Call the function, and run it again in the backward instead of saving its activations."""
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)


non_reentrant_checkpoint = checkpoint


def configure(mpu_: Any, deepspeed_config: Any = None, *hints: Any, **named_hints: Any) -> None:
    """Accept DeepSpeed's settings, which change no result. `offload_activations` saves memory."""
    _calls_of_configure.append(None)


def is_configured() -> bool:
    return bool(_calls_of_configure)


def reset() -> None:
    """There are no buffers to free."""
