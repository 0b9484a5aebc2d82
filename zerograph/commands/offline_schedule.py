"""`zerograph schedule`: plans a step in one process, with no ranks or weights."""

import argparse
import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Iterator
from pathlib import Path

from torch import nn

from zerograph.analysis.assumptions import Assumptions, read_assumptions
from zerograph.analysis.explanation import Explanation, explain_pieces
from zerograph.analysis.formulas import BATCH, SEQUENCE
from zerograph.analysis.memory_planning import MemoryPlanner
from zerograph.analysis.trace import Traces, capture
from zerograph.commands.model_sources import build_model
from zerograph.config import Config, batch_sizes
from zerograph.config.reader import read_config
from zerograph.errors import ConfigError
from zerograph.hf.meta_models import as_in_training, in_slices, laid_out
from zerograph.init import preflight
from zerograph.memory.budget import auto_budget
from zerograph.memory.device import SHARE_OF_FREE
from zerograph.memory.limit import remedies
from zerograph.memory.rates import GPUS
from zerograph.optim.from_config import footprint_of, offload_problem
from zerograph.planning.planner import Planner
from zerograph.quantities import format_bytes
from zerograph.sharding.backend_traits import choose_traits
from zerograph.sharding.layout import build_layout
from zerograph.sharding.mesh import sequence_dims

_LABELS = {BATCH: "micro-batch", SEQUENCE: "sequence"}


def explain_offline(arguments: argparse.Namespace) -> Explanation:
    """Trace and plan what the arguments describe."""
    config = read_config(arguments.config)
    ranks, group = data_parallel_ranks(arguments), arguments.sp or config.sequence_parallel_size
    config = dataclasses.replace(config, sequence_parallel_size=group)
    sequence_dims(config, ranks)
    # A file is written for one world size, and may be tried here at others.
    _, batch, micro_steps = batch_sizes.solve(vars(config), ranks)
    offloads = config.offload_optimizer or config.offload_param
    if offloads and (problem := offload_problem(config.optimizer)):
        raise ConfigError(problem)
    flags = {n: getattr(arguments, n) for n in ("memory_budget", "memory_limit")}
    flags["ranks_per_node"] = node_size_of(arguments, config)
    config = dataclasses.replace(config, **{n: v for n, v in flags.items() if v is not None})
    given = read_machine(arguments, arguments.micro_steps or micro_steps)

    batch, checkpointing = arguments.batch or batch, arguments.gradient_checkpointing
    with traces_of(arguments, config, batch, checkpointing) as traces:
        model, device = traces.model, arguments.device
        given = dataclasses.replace(given, sizes=traces.example.sizes)
        sizes = (f"{_LABELS[symbol]} {size:,}" for symbol, size in given.sizes.items())
        subject = ", ".join([name_of(arguments.model), *sizes])
        planner = build_planner(model, config, device, ranks)
        if arguments.after_pass is not None:
            planner.require_pass(arguments.after_pass)
        if config.memory_limit is not None:
            limit = limit_of(config, given, device)
            memory = MemoryPlanner(planner, traces, limit, host_limit=math.inf)
            if (step := memory.plan(given, arguments.by_layer)) is None:
                raise ConfigError(
                    f"'memory_limit' is {format_bytes(limit)}, and the minimum for these inputs "
                    f"is {math.ceil(memory.leanest(given).peak / 2**20)} MiB. {remedies(config)}"
                )
            return dataclasses.replace(step.explanation, subject=subject)
        graphs = capture(model, traces.example, planner).graphs

    pieces = {cut.direction: [planner.lower(cut, config.offload_activations)] for cut in graphs}
    states = footprint_of(config.optimizer, planner.layout, planner.trainable)
    can_group = arguments.by_layer and config.stage > 1 and config.capture != "model"
    size = given.micro_steps if can_group else 1
    explain = functools.partial(
        explain_pieces, model, planner, pieces, given, states, group_size=size, subject=subject
    )
    # Without a device to measure, "auto" shows the first step, which has no budget.
    if config.memory_budget == "auto" and given.device_memory is not None:
        free = given.device_memory - explain().to_dict()["memory"]["peak_bytes"]
        planner.set_budget(auto_budget(planner, free))
    return explain()


@contextlib.contextmanager
def traces_of(
    arguments: argparse.Namespace, config: Config, batch: int | None, checkpointing: bool
) -> Iterator[Traces]:
    """Build the model as training under this config would run it. Trace it inside the block."""
    lora, mesh = (arguments.lora, arguments.load_in_4bit), (arguments.tp, arguments.ep)
    with warnings.catch_warnings(action="ignore"):
        model, example = build_model(arguments.model, batch, arguments.seq, checkpointing, *lora)
        with as_in_training(model, config), laid_out(model, config, *mesh, any(lora)):
            preflight.check_model(model, config)
            on_gpu, slicing = arguments.device == "cuda", functools.partial(in_slices, model)
            yield Traces(model, dataclasses.replace(example, on_gpu=on_gpu, slicing=slicing))


def data_parallel_ranks(arguments: argparse.Namespace) -> int:
    """Return how many ranks share the shards, or raise if the sizes do not fit."""
    ranks, tp, ep = arguments.world_size, arguments.tp, arguments.ep
    if ranks % tp or ranks % ep or (ep > 1 and ep % tp):
        raise ConfigError(
            f"--tp is {tp} and --ep is {ep}. Both must divide --world-size, which is {ranks}, and "
            "--ep must be 1 or a multiple of --tp."
        )
    return int(ranks // tp)


def read_machine(arguments: argparse.Namespace, micro_steps: int) -> Assumptions:
    """Read the memory and the rates. One that is given by itself overrides the GPU's."""
    gpu = GPUS[arguments.gpu]._asdict() if arguments.gpu else {}
    flags = {name: value for name, value in vars(arguments).items() if value is not None}
    return read_assumptions(**gpu | flags | {"micro_steps": micro_steps})


def node_size_of(arguments: argparse.Namespace, config: Config) -> int | None:
    """Return the data-parallel ranks on a node. With `--gpu`, a node has eight GPUs by default."""
    usual = 8 if arguments.gpu and not arguments.world_size % 8 else None
    gpus = arguments.ranks_per_node or (None if config.ranks_per_node else usual)
    return max(1, int(gpus // arguments.tp)) if gpus else config.ranks_per_node


def build_planner(model: nn.Module, config: Config, device: str, ranks: int) -> Planner:
    """Lay the model out as `compile` would on so many ranks."""
    traits = choose_traits("nccl" if device == "cuda" else "gloo", device, ranks)
    return Planner(config, build_layout(model, config, ranks), traits.configured(config), model)


def limit_of(config: Config, given: Assumptions, device: str) -> int:
    """Return the bytes of the config's `memory_limit`, or else what `"auto"` would find."""
    if config.limit_bytes is not None:
        return config.limit_bytes
    if given.device_memory is None:
        raise ConfigError("The device's memory is not known. Give --gpu or --device-memory.")
    # The CUDA context and NCCL's communicators have taken their part before `compile` looks.
    context = min(2**30, given.device_memory // 16) if device == "cuda" else 0
    return int(SHARE_OF_FREE * (given.device_memory - context))


def name_of(source: str) -> str:
    """Return a folder's own name, or any other model's whole one."""
    return Path(source).resolve().name if Path(source).exists() else source
