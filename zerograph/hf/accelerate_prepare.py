"""Makes `accelerator.prepare` leave a compiled model as it is, where it would wrap it in DDP."""

import functools
import importlib.abc
import importlib.util
import sys
import traceback
from typing import Any

from zerograph.capture.modules import module_state_of
from zerograph.config import Config
from zerograph.errors import UnsupportedError

_MODULE = "accelerate.accelerator"


@functools.cache
def watch() -> None:
    """Wrap `Accelerator.prepare_model`, now or as soon as the script imports it."""
    if _MODULE in sys.modules:
        _wrap_prepare_model(sys.modules[_MODULE].Accelerator)
    else:
        sys.meta_path.insert(0, _AfterImport())


class _AfterImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, *_: Any, **__: Any) -> Any:
        if name != _MODULE:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_wrap(module: Any) -> None:
            execute(module)
            _wrap_prepare_model(module.Accelerator)

        spec.loader.exec_module = execute_and_wrap
        return spec


def _wrap_prepare_model(accelerator: Any) -> None:
    prepare = accelerator.prepare_model

    @functools.wraps(prepare)
    def prepare_model(
        self: Any, model: Any, device_placement: Any = None, evaluation_mode: bool = False
    ) -> Any:
        module_state = module_state_of(model, provisional=True)
        is_for_ddp = self.num_processes > 1 and not evaluation_mode
        if module_state and is_for_ddp and not vars(model).get("_is_accelerate_prepared"):
            _check(module_state.zero_state.config, self.mixed_precision)
            model._is_accelerate_prepared = True
        return prepare(self, model, device_placement, evaluation_mode)

    accelerator.prepare_model = prepare_model


def _check(config: Config, precision: str) -> None:
    """Raise where the job would train with other results, or fail at its first checkpoint."""
    callers = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    if config.stage > 0 and "transformers.trainer" in callers:
        raise UnsupportedError(
            "The stock Trainer cannot save a compiled model's shards. Use zerograph.hf.Trainer, or "
            "put zerograph.hf.TrainerMixin first among your trainer's base classes."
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
