"""Fills a config's `"auto"` from the training arguments, and finds where the two disagree."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from zerograph.config import Config, values
from zerograph.config.keys import SCALING_FIELDS
from zerograph.config.reader import ConfigLike, load, name_idle_logs, read, warn_of_ignored
from zerograph.errors import ConfigError

# The settings that change results, and that a model takes only when it is compiled.
_FIXED_AT_COMPILE = (
    *("precision", "torch_autocast", "grad_accum_dtype", "communication_data_type"),
    *("quantized_weights", "quantized_gradients", "zenflow", *sorted(SCALING_FIELDS)),
    "sequence_parallel_size",
)


def resolve(config: ConfigLike, args: Any, steps: int | None = None) -> Config:
    """Read the config, with `"auto"` filled in. `steps` is the training's length, once known."""
    if not isinstance(config, Config | None):
        config = copy.deepcopy(load(config))
        for path, value in _from_arguments(args, steps).items():
            *blocks, key = path.split(".")
            block: Any = config
            for name in blocks:
                block = block.get(name) if isinstance(block, Mapping) else None
            if isinstance(block, dict) and values.is_auto(block.get(key)):
                block[key] = value
    reading = read(config, lambda fields: _disagreements(fields, args))
    if steps is None:
        warn_of_ignored(reading, stacklevel=4)
        name_idle_logs(reading, has_engine=False)
    return reading.config


def merge(config: Config, compiled: Config, args: Any) -> Config:
    """Fill in from a compiled model's config, and raise if that lacks a setting of this one's."""
    asked, defaults = {name: getattr(config, name) for name in _FIXED_AT_COMPILE}, Config()
    if args.bf16 and compiled.precision is None:
        # This may be an "auto" that only the arguments have filled. They ask for autocast then.
        del asked["precision"]
    if problems := [
        f"'{name}' is {value!r}, and the model was compiled with {getattr(compiled, name)!r}. "
        "Compile it with this config, or leave that to the Trainer."
        for name, value in asked.items()
        if value not in (getattr(defaults, name), getattr(compiled, name))
    ]:
        raise ConfigError.of(problems)
    names = "gradient_clipping", "optimizer", "scheduler"
    unset = {name: getattr(compiled, name) for name in names if getattr(config, name) is None}
    return dataclasses.replace(config, **unset)


def _from_arguments(args: Any, steps: int | None) -> dict[str, Any]:
    asked = {
        **_batch_sizes(args),
        "gradient_clipping": args.max_grad_norm or 0,
        "fp16.enabled": bool(args.fp16),
        "bf16.enabled": bool(args.bf16),
        "bfloat16.enabled": bool(args.bf16),
        "optimizer.params.lr": args.learning_rate,
        "optimizer.params.betas": [args.adam_beta1, args.adam_beta2],
        "optimizer.params.eps": args.adam_epsilon,
        "optimizer.params.weight_decay": args.weight_decay,
        "scheduler.params.warmup_min_lr": 0,
        "scheduler.params.warmup_max_lr": args.learning_rate,
    }
    if steps is not None:
        asked["scheduler.params.total_num_steps"] = steps
        asked["scheduler.params.warmup_num_steps"] = args.get_warmup_steps(steps)
    return asked


def _batch_sizes(args: Any) -> dict[str, int]:
    micro, steps = args.per_device_train_batch_size, args.gradient_accumulation_steps
    return {
        "train_micro_batch_size_per_gpu": micro,
        "gradient_accumulation_steps": steps,
        "train_batch_size": micro * steps * args.world_size,
    }


def _disagreements(fields: Mapping[str, Any], args: Any) -> list[str]:
    asked: dict[str, Any] = dict(_batch_sizes(args))
    if args.fp16 or args.bf16:
        asked["precision"] = "fp16" if args.fp16 else "bf16"
    return [
        f"'{name}' is {fields[name]!r}, and the training arguments make it {value!r}. Set it to "
        "'auto', or change them."
        for name, value in asked.items()
        if fields.get(name) not in (None, value)
    ]
