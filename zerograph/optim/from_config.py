"""Builds the optimizer and the scheduler that a config describes."""

import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any, cast

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from zerograph.config import recipes
from zerograph.errors import ConfigError
from zerograph.optim.choose_update import problem_with, update_of
from zerograph.optim.lr_schedulers import WarmupLR
from zerograph.optim.muon import MuonWithAdam
from zerograph.optim.update import is_elementwise, members_of, parameters_of
from zerograph.sharding.footprint import ADAMW, OptimizerFootprint
from zerograph.sharding.layout import Layout

NO_CLIPPING = (
    "The config has no 'gradient_clipping', so nothing is clipped. DeepSpeed since 0.19.3 clips "
    "at 1.0 then. Set it to 1.0 for that, or to 0."
)


def build_optimizer(
    block: Mapping[str, Any] | None,
    parameters: Iterable[Any],
    scheduler: Mapping[str, Any] | None = None,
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
    parameters, resolved = list(parameters), _resolve("optimizer", block)
    groups_have_rates = all(isinstance(group, dict) and "lr" in group for group in parameters)
    if groups_have_rates or _brings_rates(scheduler):
        resolved = resolved._replace(open=[key for key in resolved.open if key != "lr"])
    return _build("optimizer", resolved, parameters, names)  # type: ignore[no-any-return]


def build_scheduler(block: Mapping[str, Any], optimizer: Optimizer) -> LRScheduler:
    return _build("scheduler", _resolve("scheduler", block), optimizer)  # type: ignore[no-any-return]


def problems_in(fields: Mapping[str, Any]) -> list[str]:
    """List why the optimizer or the scheduler cannot be built. Values of "auto" are accepted."""
    problems: list[str] = []
    scheduler = (fields.get("scheduler") or {}).get("params", {})
    rates = (value for key, value in scheduler.items() if "lr" in key)
    groups = max((len(value) for value in rates if isinstance(value, list | tuple)), default=1)
    target: Any = [
        {"params": [torch.zeros(1, 1, device="cpu", requires_grad=True)]} for _ in range(groups)
    ]
    for name in ("optimizer", "scheduler"):
        resolved = fields.get(name) and recipes.resolve(name, fields[name], problems)
        try:
            if name == "scheduler" and not isinstance(target, Optimizer):
                target = torch.optim.Adam(target)
            if resolved and set(resolved.open) <= {"lr"}:
                with warnings.catch_warnings(action="ignore"):
                    target = _build(name, resolved._replace(open=[]), target)
        except ConfigError as error:
            problems.append(str(error))
        if name == "optimizer" and resolved and fields.get("stage"):
            offloads = any(map(fields.get, ("offload_optimizer", "offload_param", "zenflow")))
            if isinstance(target, Optimizer) and (
                problem := problem_with(target, offloads=offloads)
            ):
                problems.append(f"'{name}.type' is not supported: {problem}")
    return problems


def footprint_of(
    block: Mapping[str, Any] | None, layout: Layout, trainable: Collection[int]
) -> OptimizerFootprint:
    """Work out what the config's optimizer would keep and send. The default is AdamW's."""
    if block is None:
        return ADAMW
    if (stand_in := _stand_in(block)) is None:
        return OptimizerFootprint(1 if block["type"].lower() == "lion" else 2)
    if update_of(stand_in).can_be_offloaded():
        (master,) = parameters_of(stand_in)
        with torch.device("cpu"):
            master.grad = torch.zeros(2, 2)
            stand_in.step(lambda: 0.0)
        state = stand_in.state[master].items()
        return OptimizerFootprint(sum(is_elementwise(key, value, master) for key, value in state))
    specs = {index: layout.specs[index] for index in sorted(trainable)}
    masters = [torch.empty(s.shape, device="meta", requires_grad=True) for s in specs.values()]
    indices = dict(zip(map(id, masters), specs, strict=True))
    names = {key: specs[index].name for key, index in indices.items()}
    if not masters:
        return ADAMW
    optimizer = _build("optimizer", _resolve("optimizer", block)._replace(open=[]), masters, names)
    members = {indices[id(member.parameter)]: member for member in members_of(optimizer)}
    members = {index: member._replace(spec=specs[index]) for index, member in members.items()}
    return update_of(optimizer).add_to(ADAMW, members)


def offload_problem(block: Mapping[str, Any] | None) -> str | None:
    """Return why the config's optimizer cannot step offloaded parameters, if it cannot."""
    stand_in = None if block is None else _stand_in(block)
    if stand_in is None or update_of(stand_in).can_be_offloaded():
        return None
    return problem_with(stand_in, offloads=True)


def _stand_in(block: Mapping[str, Any]) -> Optimizer | None:
    """Build the config's optimizer on one small matrix, unless it has to be passed in code."""
    if (resolved := recipes.resolve("optimizer", block, [])) is None:
        return None
    with torch.device("cpu"):
        master = torch.zeros(2, 2, requires_grad=True)
        return cast(Optimizer, _build("optimizer", resolved._replace(open=[]), [master]))


def _brings_rates(scheduler: Mapping[str, Any] | None) -> bool:
    resolved = None if scheduler is None else recipes.resolve("scheduler", scheduler, [])
    if resolved is None or not issubclass(resolved.kind, WarmupLR):
        return False
    return "warmup_max_lr" in resolved.arguments


def _resolve(name: str, block: Mapping[str, Any]) -> recipes.Resolved:
    problems: list[str] = []
    resolved = recipes.resolve(name, block, problems)
    if resolved is None:
        raise ConfigError.of(problems)
    return resolved


def _build(
    name: str, resolved: recipes.Resolved, first: Any, names: Mapping[int, str] | None = None
) -> Any:
    if resolved.open:
        raise ConfigError.of(
            [
                f"'{name}.params.{key}' is 'auto', and has no default. Set it to a number, or "
                f"pass the {name} in code."
                for key in resolved.open
            ]
        )
    try:
        built = resolved.kind(first, **resolved.arguments)
        return MuonWithAdam(built, names) if isinstance(built, recipes.Muon) else built
    except (ValueError, TypeError, IndexError, KeyError, RuntimeError) as error:
        raise ConfigError(
            f"{resolved.kind.__name__} refuses '{name}.params', which is {resolved.arguments}: "
            f"{str(error).rstrip('.')}. Mend that value."
        ) from error
