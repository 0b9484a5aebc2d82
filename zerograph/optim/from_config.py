"""Builds the optimizer and the scheduler that a config describes."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from zerograph.config import recipes
from zerograph.errors import ConfigError
from zerograph.lr_schedulers import WarmupLR
from zerograph.optim.step_hooks import is_elementwise, whole_tensor_problem

NO_CLIPPING = (
    "The config has no 'gradient_clipping', so nothing is clipped. DeepSpeed since 0.19.3 clips "
    "at 1.0 then. Set it to 1.0 for that, or to 0."
)


def build_optimizer(
    block: Mapping[str, Any] | None,
    parameters: Iterable[Any],
    scheduler: Mapping[str, Any] | None = None,
) -> Optimizer:
    """Build the config's optimizer. Its learning rates may come from the `scheduler` block."""
    if block is None:
        raise ConfigError(
            "The config has no 'optimizer'. Add one, such as "
            '{"type": "AdamW", "params": {"lr": 1e-4}}, or pass an optimizer.'
        )
    parameters, resolved = list(parameters), _resolve("optimizer", block)
    groups_have_rates = all(isinstance(group, dict) and "lr" in group for group in parameters)
    if groups_have_rates or _brings_rates(scheduler):
        resolved = resolved._replace(open=[key for key in resolved.open if key != "lr"])
    return _build("optimizer", resolved, parameters)  # type: ignore[no-any-return]


def build_scheduler(block: Mapping[str, Any], optimizer: Optimizer) -> LRScheduler:
    return _build("scheduler", _resolve("scheduler", block), optimizer)  # type: ignore[no-any-return]


def problems_in(fields: Mapping[str, Any]) -> list[str]:
    """List why the optimizer or the scheduler cannot be built. Values of "auto" are accepted."""
    problems: list[str] = []
    scheduler = (fields.get("scheduler") or {}).get("params", {})
    rates = (value for key, value in scheduler.items() if "lr" in key)
    groups = max((len(value) for value in rates if isinstance(value, list | tuple)), default=1)
    target: Any = [{"params": [torch.zeros(1, 1, device="cpu")]} for _ in range(groups)]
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
        if resolved and fields.get("stage") and (problem := whole_tensor_problem(resolved.kind)):
            problems.append(f"'{name}.type' is not supported: {problem}")
    return problems


def states_kept(block: Mapping[str, Any] | None) -> int:
    """Count the optimizer's state tensors for each parameter. The default is AdamW's two."""
    if block is None:
        return 2
    resolved = recipes.resolve("optimizer", block, [])
    if resolved is None:
        return 1 if block["type"].lower() == "lion" else 2
    with torch.device("cpu"):
        master = torch.zeros(2, 2)
        master.grad = torch.zeros(2, 2)
        optimizer = _build("optimizer", resolved._replace(open=[]), [master])
        optimizer.step(lambda: torch.zeros(()))
    return sum(is_elementwise(key, value, master) for key, value in optimizer.state[master].items())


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


def _build(name: str, resolved: recipes.Resolved, first: Any) -> Any:
    if resolved.open:
        raise ConfigError.of(
            [
                f"'{name}.params.{key}' is 'auto', and has no default. Set it to a number, or "
                f"pass the {name} in code."
                for key in resolved.open
            ]
        )
    try:
        return resolved.kind(first, **resolved.arguments)
    except (ValueError, TypeError, IndexError, KeyError, RuntimeError) as error:
        raise ConfigError(
            f"{resolved.kind.__name__} refuses '{name}.params', which is {resolved.arguments}: "
            f"{str(error).rstrip('.')}. Mend that value."
        ) from error
