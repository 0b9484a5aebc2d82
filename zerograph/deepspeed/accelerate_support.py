"""The changes that Accelerate and the Trainer need to run DeepSpeed jobs on zerograph."""

import functools
import importlib
import os
import sys
from typing import Any

import torch

from zerograph.optim.loss_scale import ScaledBackward


def adapt() -> None:
    """Apply them, if Accelerate is imported. It calls `comm.is_initialized` as it starts."""
    if (accelerate := sys.modules.get("accelerate")) and hasattr(accelerate, "DeepSpeedPlugin"):
        _leave_our_block_alone(accelerate.DeepSpeedPlugin)
        _count_cpu_ranks(accelerate)
        if hasattr(sys.modules.get("transformers.training_args"), "TrainingArguments"):
            _adapt_the_trainer(importlib.import_module("transformers.integrations.deepspeed"))


@functools.cache
def _leave_our_block_alone(plugin: Any) -> None:
    """Accelerate refuses each "auto" that it cannot fill, such as that of `memory_limit`."""
    fill_match = plugin.fill_match

    @functools.wraps(fill_match)
    def fill_unless_ours(self: Any, ds_key_long: str, *args: Any, **kwargs: Any) -> None:
        if not ds_key_long.startswith("zerograph."):
            fill_match(self, ds_key_long, *args, **kwargs)

    plugin.fill_match = fill_unless_ours


@functools.cache
def _adapt_the_trainer(integration: Any) -> None:
    """The Trainer leaves clipping to the engine, and tells it the limit only through an "auto"."""
    trainer_config = integration.HfTrainerDeepSpeedConfig
    finalize = trainer_config.trainer_config_finalize

    @functools.wraps(finalize)
    def finalize_with_clipping(self: Any, args: Any, *others: Any, **kwargs: Any) -> None:
        if self.get_value("optimizer.params.max_grad_norm") is None:
            self.config.setdefault("gradient_clipping", args.max_grad_norm or 0)
        finalize(self, args, *others, **kwargs)
        # A script may import the Trainer after `deepspeed`, but has done so by now.
        trainer = importlib.import_module("transformers.trainer").Trainer
        _leave_inputs_unrounded(trainer)
        _accumulate_by_layer(trainer)

    trainer_config.trainer_config_finalize = finalize_with_clipping


@functools.cache
def _leave_inputs_unrounded(trainer: Any) -> None:
    """For DeepSpeed, the Trainer casts all floating inputs to 16 bits, which rounds targets."""
    prepare = trainer._prepare_input

    @functools.wraps(prepare)
    def move(self: Any, data: Any) -> Any:
        engine = self.is_deepspeed_enabled and getattr(self, "deepspeed", None)
        is_cast_later = engine and (engine.bfloat16_enabled() or engine.fp16_enabled())
        if is_cast_later and isinstance(data, torch.Tensor):
            return data.to(self.args.device)
        return prepare(self, data)

    trainer._prepare_input = move


@functools.cache
def _accumulate_by_layer(trainer: Any) -> None:
    """Under a memory limit, run a step's micro-batches together, as `TrainerMixin` does."""
    from zerograph.hf import by_layer

    own_step = trainer.training_step

    @functools.wraps(own_step)
    def training_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        step = functools.partial(own_step, self, *args, **kwargs)
        engine = self.is_deepspeed_enabled and getattr(self, "deepspeed", None)
        if not engine or not engine.managed_gradient_accumulation():
            return step()

        # Accelerate's `backward` steps the engine, and the Trainer has divided the loss already.
        def scale(loss: torch.Tensor) -> torch.Tensor:
            return ScaledBackward.mark(engine.optimizer.scale(loss))

        def update() -> None:
            engine.set_gradient_accumulation_boundary(True)
            engine.step()

        return by_layer.training_step(self, step, scale, update)

    trainer.training_step = training_step


def _count_cpu_ranks(accelerate: Any) -> None:
    """Without a GPU, Accelerate would take each rank of a DeepSpeed job for the only one."""
    state = accelerate.PartialState._shared_state
    is_starting = "distributed_type" in state and "num_processes" not in state
    if is_starting and "LOCAL_RANK" in os.environ and not torch.cuda.is_available():
        state.update(backend="gloo", distributed_type=accelerate.DistributedType.MULTI_CPU)
