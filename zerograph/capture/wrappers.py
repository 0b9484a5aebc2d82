"""What a compiled model tells the libraries that would wrap it in DDP."""

import functools
import inspect
import sys
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from zerograph.errors import UnsupportedError
from zerograph.state import lookup


class PreparedForAccelerate:
    """`_is_accelerate_prepared`, with which `accelerator.prepare` leaves a model as it is.

    Reading it raises where that would train with other results, or fail at the first checkpoint.
    """

    def __get__(self, model: Any, _: type) -> bool:
        callers = [each.frame.f_locals for each in inspect.stack(0)]
        accelerator = callers[1].get("self")
        # Only `Accelerator.prepare_model` has this argument. It wraps models that ranks train.
        if model is None or callers[1].get("evaluation_mode", True) or accelerator is None:
            return False
        if accelerator.num_processes == 1:
            return False
        config, precision = model._zerograph.zero_state.config, accelerator.mixed_precision
        trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
        if config.stage > 0 and any(isinstance(each.get("self"), trainer) for each in callers):
            raise UnsupportedError(
                "The stock Trainer cannot save a compiled model's shards. Use "
                "zerograph.hf.Trainer, or put zerograph.hf.TrainerMixin first among your "
                "trainer's base classes."
            )
        if precision == "bf16" and "bf16" not in (config.precision, config.torch_autocast):
            raise UnsupportedError(
                "Accelerate's mixed_precision is 'bf16', and it leaves a compiled model as it is. "
                "Compile the model with precision='bf16' or torch_autocast='bf16'."
            )
        if precision not in ("no", "bf16") or config.scales_loss:
            raise UnsupportedError(
                "Accelerate cannot scale the loss of a compiled model. Use bf16, or give it a "
                "DeepSpeed config and a plain model, and start it with zerograph run."
            )
        return True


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
