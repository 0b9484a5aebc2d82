"""Keeps DDP from wrapping a compiled model."""

import functools

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from zerograph.errors import UnsupportedError
from zerograph.state import lookup


@functools.cache
def refuse_ddp() -> None:
    """Make DDP raise for a model with a compiled part."""
    register_module_module_registration_hook(_check_wrapper)


def _check_wrapper(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    if not isinstance(parent, nn.parallel.DistributedDataParallel) or child is None:
        return
    ignored = getattr(child, "_ddp_params_and_buffers_to_ignore", ())
    if any(lookup(p) and name not in ignored for name, p in child.named_parameters()):
        raise UnsupportedError(
            "DistributedDataParallel cannot wrap a compiled model, which averages its gradients "
            "itself. Leave DDP out. In Lightning, leave zerograph.compile out instead, choose "
            "strategy='deepspeed_stage_3', and start the script with zerograph run."
        )
