"""`zerograph.hf.Trainer`, and the mixin that makes one of any subclass of transformers' Trainer."""

import contextlib
import dataclasses
import functools
import inspect
import os
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

import zerograph
from zerograph import _torch
from zerograph.capture.lookup import zero_state_of
from zerograph.capture.modules import module_state_of
from zerograph.checkpoint.reading import contents, holds_checkpoint
from zerograph.config.reader import ConfigLike, read
from zerograph.coordination.interrupts import interrupts
from zerograph.errors import ConfigError, UnsupportedError
from zerograph.hf import by_layer
from zerograph.hf.auto_values import merge, resolve
from zerograph.hf.by_layer import from_all_ranks, script_callbacks
from zerograph.hf.long_jobs import LongJobCallback, as_a_wait
from zerograph.hf.sequence_groups import count_groups, counting_groups, dispatch_to_groups
from zerograph.init.compile import compile_around
from zerograph.optim import from_config
from zerograph.optim.grad_norm import clip_gradients
from zerograph.tokens.sequence_group import SplitTensor

# The folder for the shards in each of the Trainer's checkpoints.
_SHARDS = "zerograph"


class TrainerMixin:
    """Put this mixin first: `class Trainer(zerograph.hf.TrainerMixin, trl.SFTTrainer)`.

    The model is compiled at its first use, so a subclass may wrap it before. One that is compiled
    already keeps its settings, and takes only clipping, optimizer and scheduler from the config.
    The config's other settings that change results must then be the model's.
    """

    def __init__(self: Any, *args: Any, zerograph_config: ConfigLike = None, **kwargs: Any) -> None:
        model = kwargs.get("model", next(iter(args), None))
        if getattr(model, "_mesh_manager", None) is not None:
            raise UnsupportedError(
                "The Trainer does not take a model with a DistributedConfig. Load it without one, "
                "or write the loop."
            )
        _require_overridden_methods()
        self.zerograph_config = zerograph_config
        # TRL may load data before its constructor ends.
        self._group_size = _group_size(model, zerograph_config)
        super().__init__(*args, **kwargs)
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise ConfigError(
                "The training arguments ask for DeepSpeed or FSDP. Leave out 'deepspeed' and "
                "'fsdp', and pass the config as zerograph_config."
            )
        if self.get_sp_size() > 1:
            raise ConfigError(
                "Accelerate's 'sp_size' is for the stock Trainer under zerograph run. Leave it "
                "out, and set 'sequence_parallel_size' in zerograph_config."
            )
        compile_around(self.model)
        if self._group_size == 1 and (size := _group_size(self.model, None)) > 1:
            # `model_init` has compiled the model.
            self._group_size = size
            count_groups(self, size)
        compiled = _config_of(self.model)
        self.zerograph_config = compiled if zerograph_config is None else zerograph_config
        self._zerograph = self._resolve()
        if self.args.fp16:
            self._zerograph = dataclasses.replace(self._zerograph, precision="fp16")
        if self.args.fp16 and compiled is not None and compiled.precision != "fp16":
            raise ConfigError("The training arguments ask for fp16. Compile the model with that.")
        if compiled is not None:
            self._zerograph = merge(self._zerograph, compiled, self.args)
        self._steps_per_epoch = None
        # The optimizer scales the loss and clips.
        self.accelerator.scaler, backward = None, self.accelerator.backward
        self.accelerator.backward = lambda loss, **options: backward(
            self.optimizer.scale(loss), **options
        )
        # The limit, if gradients are clipped before the optimizer's step. The first step decides.
        self._early_clipping: float | None = None

    def create_accelerator_and_postprocess(self: Any) -> None:
        """TRL prepares its reference and reward models for evaluation, which now shards them."""
        super().create_accelerator_and_postprocess()  # type: ignore[misc]
        if self._group_size > 1:
            count_groups(self, self._group_size)
        prepare = self.accelerator.prepare_model

        def prepare_model(
            model: Any, device_placement: Any = None, evaluation_mode: Any = False
        ) -> Any:
            if evaluation_mode and model is not self.model and module_state_of(model) is None:
                zerograph.compile(model.requires_grad_(False), self._config_for_frozen_models())
                return model
            return prepare(model, device_placement, evaluation_mode)

        self.accelerator.prepare_model = prepare_model

    def _resolve(self: Any, steps: int | None = None) -> zerograph.Config:
        with counting_groups(self.args, self._group_size):
            return resolve(self.zerograph_config, self.args, steps)

    def _config_for_frozen_models(self: Any) -> zerograph.Config:
        with warnings.catch_warnings(action="ignore"):
            config: zerograph.Config = _config_of(self.model) or self._resolve()
        precision = "fp16" if self.args.fp16 else config.precision
        return dataclasses.replace(
            config,
            # Stages 1 and 2 shard only what training adds.
            stage=3 if config.stage else 0,
            precision=precision,
            torch_autocast="bf16" if self.args.bf16 and not precision else config.torch_autocast,
            offload_optimizer=None,
            zenflow=False,
            memory_budget=None,
            memory_limit=None,
        )

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        """Leave the model where it is, since `compile` moves only its shards."""

    def _compiled_model(self: Any) -> Any:
        if module_state_of(self.model) is None:
            zerograph.compile(self.model, self._zerograph)
            _load_hub_kernels(self.model)
        # Without this flag, Accelerate would wrap the model in DDP.
        self.model._is_accelerate_prepared = True
        return self.model

    def _wrap_model(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        return self._compiled_model()

    def autocast_smart_context_manager(self: Any, cache_enabled: bool | None = True) -> Any:
        """Use autocast as under DDP, unless the config has a precision."""
        if _config_of(self._compiled_model()).precision is None and self.args.bf16:
            return torch.autocast(self.args.device.type, torch.bfloat16)
        return contextlib.nullcontext()

    def training_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        step = functools.partial(super().training_step, *args, **kwargs)  # type: ignore[misc]
        count = self.accelerator.gradient_accumulation_steps
        return by_layer.training_step(self, step, lambda loss: self.optimizer.scale(loss / count))

    def _get_num_items_in_batch(self: Any, *args: Any, **kwargs: Any) -> Any:
        count_labels = super()._get_num_items_in_batch.__func__  # type: ignore[misc]
        return as_a_wait(count_labels, self, *args, **kwargs)

    # Sequence parallelism, where the Trainer counts ranks without asking the accelerator

    def _get_dataloader(self: Any, *args: Any, **kwargs: Any) -> Any:
        with counting_groups(self.args, self._group_size):
            return super()._get_dataloader(*args, **kwargs)  # type: ignore[misc]

    def get_resumed_dataloader(self: Any, *args: Any, **kwargs: Any) -> Any:
        loader = super().get_resumed_dataloader(*args, **kwargs)  # type: ignore[misc]
        return dispatch_to_groups(loader, self._group_size)

    def get_total_train_batch_size(self: Any, args: Any) -> Any:
        return super().get_total_train_batch_size(args) // self._group_size  # type: ignore[misc]

    def store_flos(self: Any) -> None:
        self.current_flos /= self._group_size
        super().store_flos()  # type: ignore[misc]

    def prediction_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Gather split logits now. The Trainer would use them first in some groups only."""
        found = super().prediction_step(*args, **kwargs)  # type: ignore[misc]
        if self._group_size == 1:
            return found
        return _torch.tree_map_only(SplitTensor, SplitTensor.gathered, found)

    # The optimizer

    def set_initial_training_values(self: Any, *args: Any, **kwargs: Any) -> Any:
        values = super().set_initial_training_values(*args, **kwargs)  # type: ignore[misc]
        self._steps_per_epoch = values[1]
        self._early_clipping = None
        return values

    def create_optimizer(self: Any, *args: Any, **kwargs: Any) -> Any:
        model, config = self._compiled_model(), self._zerograph
        if self.optimizer is None and config.optimizer is not None:
            decaying = set(self.get_decay_parameter_names(model))
            trained = [(n in decaying, p) for n, p in model.named_parameters() if p.requires_grad]
            groups = [
                {"params": [p for decays, p in trained if decays]},
                {"params": [p for decays, p in trained if not decays], "weight_decay": 0.0},
            ]
            self.optimizer = from_config.build_optimizer(config.optimizer, groups)
        optimizer = super().create_optimizer(*args, **kwargs)  # type: ignore[misc]
        if not isinstance(optimizer, zerograph.Optimizer):
            optimizer = zerograph.Optimizer(model, optimizer)
        limit = config.gradient_clipping
        optimizer.gradient_clipping = self.args.max_grad_norm if limit is None else limit
        optimizer.steps_per_epoch = self._steps_per_epoch
        vars(optimizer)["_is_accelerate_prepared"] = True
        self.optimizer = optimizer
        return optimizer

    def create_scheduler(self: Any, num_training_steps: int, optimizer: Any = None) -> Any:
        block = self._resolve(num_training_steps).scheduler
        block = block or self._zerograph.scheduler
        if self.lr_scheduler is None and block is not None:
            self.lr_scheduler = from_config.build_scheduler(block, optimizer or self.optimizer)
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)  # type: ignore[misc]

    def _clip_grad_norm(self, model: Any) -> None:
        """Leave clipping to the step or to `_get_grad_norm`, which the Trainer always calls."""

    def _get_grad_norm(self: Any, model: Any, grad_norm: Any = None) -> Any:
        """Leave the norm to the step, unless a callback before it expects clipped gradients."""
        optimizer, zero_state = self.optimizer, zero_state_of(self.model)
        if self._early_clipping is None:
            callbacks = from_all_ranks(self.model, script_callbacks(self, "on_pre_optimizer_step"))
            self._early_clipping = (any(callbacks) and optimizer.gradient_clipping) or 0
        if not self._early_clipping:
            return None
        optimizer.gradient_clipping = 0
        zero_state.complete_gradients("the Trainer's clipping")
        return clip_gradients(zero_state, self._early_clipping, optimizer.loss_scale)

    def _maybe_log_save_evaluate(
        self: Any, loss: Any, grad_norm: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._early_clipping:
            self.optimizer.gradient_clipping = self._early_clipping
        norm = None
        # Reading the norm waits for the GPU.
        if self.control.should_log:
            norm = self.optimizer.grad_norm if grad_norm is None else float(grad_norm)
        return super()._maybe_log_save_evaluate(loss, norm, *args, **kwargs)  # type: ignore[misc]

    # Checkpoints

    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            # The state file is written last, so a killed job may have left a folder without one.
            pattern = f"{PREFIX_CHECKPOINT_DIR}-*/{TRAINER_STATE_NAME}"
            states = Path(self.args.output_dir).glob(pattern)
            steps = {s.parent.name.rpartition("-")[2]: s.parent for s in states if s.stat().st_size}
            whole = {int(step): folder for step, folder in steps.items() if step.isdecimal()}
            resume_from_checkpoint = str(whole[max(whole)]) if whole else True
        LongJobCallback.add_to(self.callback_handler, stops=True)
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)  # type: ignore[misc]
        finally:
            interrupts.stop_listening()

    def save_model(self: Any, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """All ranks call this together."""
        folder = output_dir or self.args.output_dir
        zerograph.export(self._compiled_model(), folder)
        if self.args.should_save:
            if tokenizer := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                tokenizer.save_pretrained(folder)
            torch.save(self.args, os.path.join(folder, TRAINING_ARGS_NAME))
        if _internal_call and self.args.save_only_model:
            self._save_shards(folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self: Any, output_dir: str) -> None:
        self._save_shards(output_dir, self.optimizer, self.lr_scheduler)

    def _save_shards(self: Any, folder: str, *training: Any) -> None:
        # As in the stock checkpoints, an adapter's base is not saved.
        frozen = not hasattr(self.model, "peft_config")
        zerograph.save(Path(folder, _SHARDS), self.model, *training, frozen=frozen)

    def _load_from_checkpoint(self: Any, resume_from_checkpoint: str, model: Any = None) -> None:
        if (shards := _shards_in(resume_from_checkpoint)) is None:
            super()._load_from_checkpoint(resume_from_checkpoint, model)  # type: ignore[misc]
        elif not (self.is_in_train and "optimizer" in contents(shards)):
            zerograph.load(shards, self._compiled_model(), random_state=False)

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        if checkpoint is None or (shards := _shards_in(checkpoint)) is None:
            super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
        elif "optimizer" in (held := contents(shards)):
            scheduler = self.lr_scheduler if "scheduler" in held else None
            zerograph.load(shards, self.model, self.optimizer, scheduler, random_state=False)
            # Beside an engine's checkpoint, the stock Trainer saves its scheduler itself.
            if scheduler is None and (path := Path(checkpoint, SCHEDULER_NAME)).exists():
                self.lr_scheduler.load_state_dict(torch.load(path, weights_only=True))

    def _load_best_model(self: Any) -> None:
        if (shards := _shards_in(self.state.best_model_checkpoint)) is not None:
            zerograph.load(shards, self.model, random_state=False)
        else:
            super()._load_best_model()  # type: ignore[misc]


def _config_of(model: Any) -> Any:
    """Return the config of a compiled model, or else `None`."""
    module_state = module_state_of(model)
    return module_state and module_state.zero_state.config


def _group_size(model: Any, config: ConfigLike) -> int:
    """Return how many ranks split each sequence. A compiled model keeps its own setting."""
    compiled = map(_config_of, model.modules() if isinstance(model, torch.nn.Module) else ())
    return int((next(filter(None, compiled), None) or read(config).config).sequence_parallel_size)


def _shards_in(checkpoint: str) -> Path | None:
    """Find the sharded state in a Trainer's checkpoint: ours, DeepSpeed's or FSDP2's."""
    if (ours := Path(checkpoint, _SHARDS)).exists():
        return ours
    return Path(checkpoint) if holds_checkpoint(Path(checkpoint)) else None


def _load_hub_kernels(model: Any) -> None:
    """Have transformers fetch its kernels for a GPU now, and go on without them if it cannot."""
    if not getattr(model, "use_kernels", False):
        return
    try:
        for mode in (not model.training, model.training):
            model.train(mode)
    except (OSError, ValueError) as error:
        warnings.warn(f"The model runs without the hub's kernels: {error}", stacklevel=2)
        # A PEFT model passes reads on to the model that it wraps, and not writes.
        getattr(model, "get_base_model", lambda: model)().use_kernels = False


def _require_overridden_methods() -> None:
    """An override of a method that was renamed never runs, and then both sides would clip."""
    methods = {name for name, member in vars(TrainerMixin).items() if inspect.isfunction(member)}
    own = {"_compiled_model", "_config_for_frozen_models", "_resolve", "_save_shards"}
    # Where this one is missing, a resumed stream's batches differ in a group, which raises.
    own.add("get_resumed_dataloader")
    if missing := sorted(name for name in methods - own if not hasattr(transformers.Trainer, name)):
        raise UnsupportedError(
            f"The Trainer of transformers {transformers.__version__} has no "
            f"{' or '.join(missing)}, which zerograph must override. Install transformers 5.27, "
            "or a newer zerograph."
        )


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` that also takes `zerograph_config`."""
