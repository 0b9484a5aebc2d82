"""Builds the optimizer and the scheduler that a config describes."""

import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any, cast

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from zerograph.config import recipes
from zerograph.errors import ConfigError
from zerograph.optim import lr_schedulers
from zerograph.optim.choose_update import problem_with, update_of
from zerograph.optim.muon import MuonWithAdam
from zerograph.optim.update import members_of, moments_in, parameters_of
from zerograph.sharding.footprint import ADAMW, OptimizerFootprint
from zerograph.sharding.layout import Layout

recipes.add_schedulers(lr_schedulers)

Recipe = Mapping[str, Any]  # a config's "optimizer" or "scheduler" block

NO_CLIPPING = (
    "The config has no 'gradient_clipping', so nothing is clipped. DeepSpeed since 0.19.3 clips "
    "at 1.0 then. Set it to 1.0 for that, or to 0."
)


def build_optimizer(
    block: Recipe | None,
    parameters: Iterable[Any],
    scheduler: Recipe | None = None,
    names: Mapping[int, str] | None = None,
) -> Optimizer:
    """Build the config's optimizer. Its learning rates may come from the `scheduler` block.

    Muon needs the parameters' `names`, by their `id`, unless their model is compiled.
    """
    if block is None:
        raise ConfigError(
            "The config has no 'optimizer'. Add one, such as "
            '{"type": "AdamW", "params": {"lr": 1e-4}}, or pass an optimizer.'
        )
    parameters = list(parameters)
    groups_have_rates = all(isinstance(group, dict) and "lr" in group for group in parameters)
    needs_rate = not (groups_have_rates or _brings_rates(scheduler))
    return cast(Optimizer, _build("optimizer", block, parameters, names, needs_rate=needs_rate))


def build_scheduler(block: Recipe, optimizer: Optimizer) -> LRScheduler:
    return cast(LRScheduler, _build("scheduler", block, optimizer))


def problems_in(fields: Mapping[str, Any]) -> list[str]:
    """List why the optimizer or the scheduler cannot be built. Values of "auto" are accepted."""
    problems: list[str] = []
    scheduler = (fields.get("scheduler") or {}).get("params", {})
    rates = (value for key, value in scheduler.items() if "lr" in key)
    groups = max((len(value) for value in rates if isinstance(value, list | tuple)), default=1)
    matrices = (torch.zeros(1, 1, device="cpu", requires_grad=True) for _ in range(groups))
    target: Any = [{"params": [matrix]} for matrix in matrices]
    offloads = any(map(fields.get, ("offload_optimizer", "offload_param", "zenflow")))
    for name in ("optimizer", "scheduler"):
        resolved = fields.get(name) and recipes.resolve(name, fields[name], problems)
        if not resolved or set(resolved.open) - {"lr"}:
            continue
        if name == "scheduler" and not isinstance(target, Optimizer):
            target = torch.optim.Adam(target)
        try:
            with warnings.catch_warnings(action="ignore"):
                target = _build(name, fields[name], target)
        except ConfigError as error:
            problems.append(str(error))
        else:
            steps_shards = name == "optimizer" and fields.get("stage")
            if steps_shards and (problem := problem_with(target, offloads=offloads)):
                problems.append(f"'{name}.type' is not supported: {problem}")
    return problems


def footprint_of(
    block: Recipe | None, layout: Layout, trainable: Collection[int]
) -> OptimizerFootprint:
    """Work out what the config's optimizer would keep and send. The default is AdamW's."""
    if block is None:
        return ADAMW
    if (stand_in := _stand_in(block)) is None:
        return OptimizerFootprint(1 if block["type"].lower() == "lion" else 2)
    if update_of(stand_in).can_be_offloaded:
        (master,) = parameters_of(stand_in)
        with torch.device("cpu"):
            master.grad = torch.zeros(2, 2)
            stand_in.step(lambda: 0.0)
        return OptimizerFootprint(len(moments_in(stand_in.state[master], master)))
    specs = {index: layout.specs[index] for index in sorted(trainable)}
    masters = [torch.empty(s.shape, device="meta", requires_grad=True) for s in specs.values()]
    if not masters:
        return ADAMW
    index_of = dict(zip(map(id, masters), specs, strict=True))
    optimizer = _build("optimizer", block, masters, {k: specs[i].name for k, i in index_of.items()})
    members = {index_of[id(member.parameter)]: member for member in members_of(optimizer)}
    members = {index: member._replace(spec=specs[index]) for index, member in members.items()}
    return update_of(optimizer).add_to(ADAMW, members)


def offload_problem(block: Recipe | None) -> str | None:
    """Return why the config's optimizer cannot step offloaded parameters, if it cannot."""
    stand_in = None if block is None else _stand_in(block)
    if stand_in is None or update_of(stand_in).can_be_offloaded:
        return None
    return problem_with(stand_in, offloads=True)


def _stand_in(block: Recipe) -> Optimizer | None:
    """Build the config's optimizer on one small matrix, unless it has to be passed in code."""
    if recipes.resolve("optimizer", block, []) is None:
        return None
    with torch.device("cpu"):
        return cast(Optimizer, _build("optimizer", block, [torch.zeros(2, 2, requires_grad=True)]))


def _brings_rates(scheduler: Recipe | None) -> bool:
    resolved = None if scheduler is None else recipes.resolve("scheduler", scheduler, [])
    return resolved is not None and "warmup_max_lr" in resolved.arguments


def _build(
    name: str, block: Recipe, first: Any, names: Any = None, *, needs_rate: bool = False
) -> Any:
    """Call the block's class. Without `needs_rate`, an `lr` of "auto" is the class's default."""
    problems: list[str] = []
    resolved = recipes.resolve(name, block, problems)
    problems += (
        f"'{name}.params.{key}' is 'auto', and has no default. Set it to a number, or pass the "
        f"{name} in code."
        for key in (resolved.open if resolved else ())
        if needs_rate or key != "lr"
    )
    if resolved is None or problems:
        raise ConfigError.of(problems)
    try:
        built = resolved.kind(first, **resolved.arguments)
        return MuonWithAdam(built, names) if isinstance(built, recipes.Muon) else built
    except (ValueError, TypeError, IndexError, KeyError, RuntimeError) as error:
        raise ConfigError(
            f"{resolved.kind.__name__} refuses '{name}.params', which is {resolved.arguments}: "
            f"{str(error).rstrip('.')}. Mend that value."
        ) from error
