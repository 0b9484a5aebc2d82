"""The changes that Accelerate and the Trainer need to run DeepSpeed jobs on zerograph."""

import dataclasses
import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from zerograph.capture.modules import module_state_of
from zerograph.config.reader import read
from zerograph.deepspeed.ulysses import UlyssesSPDataLoaderAdapter
from zerograph.errors import ConfigError


def adapt() -> None:
    """Apply them, if Accelerate is imported. It calls `comm.is_initialized` as it starts."""
    if (accelerate := sys.modules.get("accelerate")) and hasattr(accelerate, "DeepSpeedPlugin"):
        _wrap(accelerate.DeepSpeedPlugin, "fill_match", _fill_unless_ours)
        _count_cpu_ranks(accelerate)
        if hasattr(sys.modules.get("transformers.training_args"), "TrainingArguments"):
            integration = importlib.import_module("transformers.integrations.deepspeed")
            _wrap(integration.HfTrainerDeepSpeedConfig, "trainer_config_finalize", _finalize)


@functools.cache
def _wrap(kind: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method, once, with a function that gets the original as its first argument."""
    method = getattr(kind, name)
    setattr(kind, name, functools.wraps(method)(lambda *a, **kw: wrapper(method, *a, **kw)))


def _fill_unless_ours(fill: Any, plugin: Any, ds_key_long: str, *args: Any, **kwargs: Any) -> None:
    """Accelerate refuses each "auto" that it cannot fill, such as that of `memory_limit`."""
    if not ds_key_long.startswith("zerograph."):
        fill(plugin, ds_key_long, *args, **kwargs)


def _finalize(finalize: Any, config: Any, args: Any, *others: Any, **kwargs: Any) -> None:
    """The Trainer leaves clipping to the engine, and tells it the limit only through an "auto"."""
    if config.get_value("optimizer.params.max_grad_norm") is None:
        config.config.setdefault("gradient_clipping", args.max_grad_norm or 0)
    finalize(config, args, *others, **kwargs)
    _require_sp_size(config.config)
    # A script may import the Trainer after `deepspeed`, but has done so by now.
    from zerograph.hf import long_jobs

    trainer = importlib.import_module("transformers.trainer").Trainer
    _wrap(trainer, "_prepare_input", _move_unrounded)
    _wrap(trainer, "_get_num_items_in_batch", long_jobs.as_a_wait)
    _wrap(trainer, "training_step", _accumulate_by_layer)
    _wrap(sys.modules["transformers.trainer_callback"].CallbackHandler, "on_train_begin", _begin)
    if hasattr(trainer, "get_resumed_dataloader"):
        _wrap(trainer, "get_resumed_dataloader", _resume_slices)


def _begin(on_train_begin: Any, handler: Any, args: Any, *others: Any, **kwargs: Any) -> Any:
    """Add the metrics to the Trainer's logs, and make its checkpoint on SIGTERM collective."""
    from zerograph.hf.long_jobs import LongJobCallback

    if (module_state := module_state_of(handler.model)) and module_state.zero_state.has_engine:
        LongJobCallback.add_to(handler, stops=args.enable_jit_checkpoint)
    return on_train_begin(handler, args, *others, **kwargs)


def _require_sp_size(config: dict[str, Any]) -> None:
    """The stock Trainer knows of the groups that split sequences only through Accelerate."""
    asked = sys.modules["accelerate.state"].AcceleratorState._shared_state.get("parallelism_config")
    size = read(config).config.sequence_parallel_size
    if size > 1 and not (asked and asked.sp_size > 1):
        raise ConfigError(
            f"'sequence_parallel_size' is {size}, and the stock Trainer gives each rank another "
            f"batch. Pass parallelism_config=ParallelismConfig(sp_size={size}, dp_shard_size=ranks "
            f"// {size}) to the training arguments, or use zerograph.hf.TrainerMixin."
        )


def _resume_slices(skip: Any, trainer: Any, dataloader: Any, num_batches: int) -> Any:
    """Accelerate can skip only the inner loader's batches, each of which makes several slices."""
    if not isinstance(dataloader, UlyssesSPDataLoaderAdapter):
        return skip(trainer, dataloader, num_batches)
    loaded, slices = divmod(num_batches, dataloader.sp_world_size)
    return dataclasses.replace(dataloader, dl=skip(trainer, dataloader.dl, loaded), skipped=slices)


def _move_unrounded(prepare: Any, trainer: Any, data: Any) -> Any:
    """For DeepSpeed, the Trainer casts all floating inputs to 16 bits, which rounds targets."""
    engine = trainer.is_deepspeed_enabled and getattr(trainer, "deepspeed", None)
    is_cast_later = engine and (engine.bfloat16_enabled() or engine.fp16_enabled())
    if is_cast_later and isinstance(data, torch.Tensor):
        return data.to(trainer.args.device)
    return prepare(trainer, data)


def _accumulate_by_layer(training_step: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Under a memory limit, run a step's micro-batches together, as `TrainerMixin` does."""
    from zerograph.hf import by_layer

    step = functools.partial(training_step, trainer, *args, **kwargs)
    engine = trainer.is_deepspeed_enabled and getattr(trainer, "deepspeed", None)
    if not engine or not engine.managed_gradient_accumulation():
        return step()

    # Accelerate's `backward` steps the engine, and the Trainer has divided the loss already.
    def update() -> None:
        engine.set_gradient_accumulation_boundary(True)
        engine.step()

    return by_layer.training_step(trainer, step, engine._scaled_up, update)


def _count_cpu_ranks(accelerate: Any) -> None:
    """Without a GPU, Accelerate would take each rank of a DeepSpeed job for the only one."""
    state = accelerate.PartialState._shared_state
    is_starting = "distributed_type" in state and "num_processes" not in state
    if is_starting and "LOCAL_RANK" in os.environ and not torch.cuda.is_available():
        state.update(backend="gloo", distributed_type=accelerate.DistributedType.MULTI_CPU)
