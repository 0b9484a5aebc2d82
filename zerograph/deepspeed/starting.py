"""`initialize`, and the command-line arguments that it reads."""

import argparse
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import zerograph
from zerograph.capture.lookup import unwrapped
from zerograph.capture.modules import module_state_of
from zerograph.config import batch_sizes
from zerograph.config.reader import ConfigLike, name_idle_logs, read, warn_of_ignored
from zerograph.deepspeed import comm
from zerograph.deepspeed.engine import DeepSpeedEngine, DeepSpeedOptimizer, loader_problems
from zerograph.deepspeed.ulysses import SlicedInputs, UlyssesSPAttentionHF
from zerograph.errors import ConfigError, UnsupportedError
from zerograph.init.compile import compile_with
from zerograph.optim import from_config
from zerograph.optim.choose_update import problem_with
from zerograph.optim.zenflow import require_adam


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add `--deepspeed` and `--deepspeed_config`."""
    group = parser.add_argument_group("zerograph")
    group.add_argument("--deepspeed", "--deepscale", action="store_true", help="for your script")
    group.add_argument("--deepspeed_config", "--deepscale_config", help="the config file")
    return parser


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: torch.optim.Optimizer | Callable[[Any], torch.optim.Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int | None = None,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    config: ConfigLike = None,
    mesh_param: Any = None,
    config_params: ConfigLike = None,
    *,
    process_group: dist.ProcessGroup | None = None,
) -> tuple[DeepSpeedEngine, zerograph.Optimizer | None, Any, Any]:
    """Compile the model, and return `(engine, optimizer, loader, scheduler)`. It is collective.

    An optimizer or a scheduler that is passed, or a function that makes one, wins over the
    config's. The config and the arguments are checked before the model is changed.
    """
    if model is None:
        raise ConfigError("initialize needs a model. Pass model=...")
    if mesh_param is not None and any(size > 1 for size in mesh_param[1:]):
        raise UnsupportedError(
            "'mesh_param' asks for sequence parallelism. Set 'sequence_parallel_size' in its place."
        )
    model, slices, split = unwrapped(model), None, dict[str, Any]()
    if isinstance(mpu, UlyssesSPAttentionHF):
        slices, split = SlicedInputs(model, mpu), {"sequence_parallel_size": mpu.group.size()}
        mpu = None
    group = comm.data_parallel_group(mpu, process_group)
    ranks = comm.get_world_size(group)
    parameters = None if model_parameters is None else _listed(model_parameters)

    def review(fields: Mapping[str, Any]) -> list[str]:
        given = {"optimizer": optimizer, "scheduler": lr_scheduler}
        to_build = {name: value for name, value in fields.items() if given.get(name) is None}
        problems = [
            f"'{name}' is {fields[name]}, and Accelerate's 'sp_size' is {size}. Keep one."
            for name, size in split.items()
            if fields.get(name, 1) not in (1, size)
        ]
        fields = {**fields, **split}
        problems += batch_sizes.problems_with(fields, ranks) + from_config.problems_in(to_build)
        if training_data is not None:
            loaders = ranks if slices else batch_sizes.data_parallel_size(fields, ranks)
            problems += loader_problems(training_data, batch_sizes.solve(fields, ranks), loaders)
        return problems

    reading = read(_choose_config(args, config, config_params), review)
    warn_of_ignored(reading, stacklevel=2)
    name_idle_logs(reading, has_engine=True)
    settings = dataclasses.replace(reading.config, **split) if split else reading.config
    scheduler_block = settings.scheduler if lr_scheduler is None else None
    trains = optimizer is not None or settings.optimizer is not None
    if trains:
        _dry_run(settings, model, optimizer, parameters, scheduler_block)
    elif lr_scheduler is not None:
        raise ConfigError("'lr_scheduler' needs an optimizer. Pass one, or add 'optimizer'.")
    if trains and settings.gradient_clipping is None:
        warnings.warn(from_config.NO_CLIPPING, stacklevel=2)

    module_state = module_state_of(model)
    if module_state is None:
        zerograph.compile(model, settings, process_group=group)
    elif _needs_other_layout(module_state.zero_state.config, settings, trains):
        compile_with(model, settings)
    SlicedInputs.remove_from(model)
    if slices is not None:
        slices.add_to(model)
    engine = DeepSpeedEngine(
        model, reading.content, collate_fn, takes_slices=slices is not None, logs=reading.logs
    )
    if hasattr(args, "local_rank"):
        args.local_rank = engine.local_rank
    if trains:
        parameters = list(model.parameters()) if parameters is None else parameters
        if optimizer is None:
            optimizer = from_config.build_optimizer(settings.optimizer, parameters, scheduler_block)
        elif not isinstance(optimizer, torch.optim.Optimizer):
            optimizer = optimizer(parameters)
        if not isinstance(optimizer, zerograph.Optimizer):
            optimizer = DeepSpeedOptimizer(model, optimizer)
        engine.optimizer = optimizer
        if scheduler_block is not None:
            lr_scheduler = engine.optimizer.build_scheduler()
        elif callable(lr_scheduler):
            lr_scheduler = lr_scheduler(engine.optimizer.optimizer)
        engine.lr_scheduler = lr_scheduler
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
        if engine.optimizer is not None and hasattr(training_data, "__len__"):
            steps = len(engine.training_dataloader) // engine.gradient_accumulation_steps()
            engine.optimizer.steps_per_epoch = max(1, steps)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def _needs_other_layout(old: zerograph.Config, new: zerograph.Config, trains: bool) -> bool:
    """Whether to compile a model again, as a library initializes it anew to train or evaluate."""
    if trains:
        return old != new
    # The model can evaluate at any stage, and an earlier engine may go on training it.
    names = "precision", "torch_autocast", "sequence_parallel_size"
    return any(getattr(old, name) != getattr(new, name) for name in names)


def _choose_config(args: Any, *given: ConfigLike) -> ConfigLike:
    flags = (getattr(args, name, None) for name in ("deepspeed_config", "deepscale_config"))
    configs = [config for config in (*given, *flags) if config is not None]
    if not configs:
        raise ConfigError("initialize needs a config. Pass config=..., or --deepspeed_config.")
    if any(config != configs[0] for config in configs):
        raise ConfigError(
            "initialize got different configs in 'config', 'config_params' or "
            "--deepspeed_config. Pass one."
        )
    return configs[0]


def _listed(parameters: Iterable[Any]) -> list[Any]:
    """List parameters or groups. A generator could run out, or see the model change."""

    def members(params: Any) -> list[Any]:
        return [params] if isinstance(params, torch.Tensor) else list(params)

    listed = members(parameters)
    return [{**p, "params": members(p["params"])} if isinstance(p, dict) else p for p in listed]


def _dry_run(
    settings: zerograph.Config,
    model: nn.Module,
    optimizer: Any,
    parameters: list[Any] | None,
    scheduler: Mapping[str, Any] | None,
) -> None:
    """Build on stand-ins what will be built after `compile`, so that a failure loses nothing."""
    groups: list[Any] = [group for group in parameters or () if isinstance(group, dict)]
    if isinstance(optimizer, torch.optim.Optimizer):
        groups = optimizer.param_groups
        inner = optimizer.optimizer if isinstance(optimizer, zerograph.Optimizer) else optimizer
        offloads = bool(settings.offload_optimizer or settings.offload_param)
        if settings.stage and (problem := problem_with(inner, offloads=offloads)):
            raise UnsupportedError(problem)
    elif optimizer is not None and not callable(optimizer):
        raise ConfigError(
            f"'optimizer' is a {type(optimizer).__name__}. Pass a torch.optim.Optimizer, or a "
            "function that makes one from the parameters."
        )
    elif parameters == []:
        raise ConfigError("'model_parameters' is empty. Pass model.parameters(), or groups.")
    stand_ins: list[Any] = [{**group, "params": [torch.zeros(1, 1)]} for group in groups or [{}]]
    if optimizer is None:
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        if settings.optimizer is not None and settings.optimizer["type"] == "Muon":
            # Muon's groups follow from the parameters' shapes and names, and it allocates nothing.
            stand_ins = list(model.parameters()) if parameters is None else parameters
        stand_in = from_config.build_optimizer(settings.optimizer, stand_ins, scheduler, names)
    elif isinstance(optimizer, torch.optim.Optimizer):
        stand_in = torch.optim.Optimizer(stand_ins, optimizer.defaults)
    else:
        return
    if settings.zenflow:
        require_adam(stand_in if optimizer is None else getattr(optimizer, "optimizer", optimizer))
    if scheduler is not None:
        from_config.build_scheduler(scheduler, stand_in)
