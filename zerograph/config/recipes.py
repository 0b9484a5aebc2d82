"""The `optimizer` and `scheduler` blocks: which class each names, and with which arguments."""

import importlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.optim import lr_scheduler

from zerograph.config import values
from zerograph.errors import bad_value, shown

# These parameters choose between DeepSpeed's implementations of one algorithm.
_IMPLEMENTATION = ("torch_adam", "fp32_optimizer_states", "set_grad_none")
_ADAM_ALIASES = ("adam", "fusedadam", "cpuadam", "deepspeedcpuadam")
_ONE_BIT = ("onebitadam", "onebitlamb", "zerooneadam")
# The libraries that have an `optim.AdamW8bit`, by the Trainer's names for those optimizers.
_LIBRARIES = {"adamw_bnb_8bit": "bitsandbytes", "adamw_torch_8bit": "torchao"}


@dataclass(frozen=True)
class Muon:
    """The arguments of the type "Muon", which as in DeepSpeed is Muon beside Adam.

    The defaults are DeepSpeed's. Its two `ns_method`s are the same iteration, up to rounding.
    """

    params: Any
    lr: float | None = None
    muon_lr: float | None = None
    adam_lr: float | None = None
    weight_decay: float = 0.0
    momentum: float = 0.95
    nesterov: bool = True
    ns_method: str = "gram"
    ns_steps: int | None = None
    ns_coefficients: tuple[float, float, float] | None = None
    adjust_lr_fn: str | None = None
    per_head_muon: bool = False
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-10
    adam_w_mode: bool = True

    def __post_init__(self) -> None:
        if self.ns_method not in ("gram", "standard"):
            raise ValueError("'ns_method' is neither 'gram' nor 'standard'")
        if self.per_head_muon:
            raise ValueError("'per_head_muon' is not supported")

    def of_muon(self) -> dict[str, Any]:
        """Return the arguments for `torch.optim.Muon`."""
        names = "weight_decay", "momentum", "nesterov", "ns_steps", "ns_coefficients"
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        return {"lr": self._rate(self.muon_lr, 0.02), "adjust_lr_fn": self.adjust_lr_fn, **given}

    def of_adam(self) -> dict[str, Any]:
        """Return the arguments for `torch.optim.Adam`."""
        decay = {"weight_decay": self.weight_decay, "decoupled_weight_decay": self.adam_w_mode}
        return {"lr": self._rate(self.adam_lr, 3e-4), "betas": self.betas, "eps": self.eps, **decay}

    def _rate(self, own: float | None, default: float) -> float:
        return next(rate for rate in (own, self.lr, default) if rate is not None)


def _classes(module: Any, base: type) -> dict[str, type]:
    kinds = (m for m in vars(module).values() if isinstance(m, type) and base in m.__mro__[1:])
    return {kind.__name__.lower(): kind for kind in kinds if not kind.__name__.startswith("_")}


_CLASSES = {
    "optimizer": _classes(torch.optim, torch.optim.Optimizer) | {"muon": Muon},
    "scheduler": _classes(lr_scheduler, lr_scheduler.LRScheduler),
}


def add_schedulers(module: Any) -> None:
    """Accept a module's schedulers beside torch's. optim/from_config.py adds DeepSpeed's."""
    _CLASSES["scheduler"] |= _classes(module, lr_scheduler.LRScheduler)


class Resolved(NamedTuple):
    """A class, its arguments, and those of them that are "auto" and have no default."""

    kind: type
    arguments: dict[str, Any]
    open: list[str]


def tidy(
    name: str, block: Mapping[str, Any], path: str, problems: list[str]
) -> tuple[dict[str, Any] | None, float]:
    """Return the block in its one spelling, and the clipping that it asks for, if any.

    An unknown type, or an unknown parameter that is no misspelling, stays. It is an error only if
    no object is passed in the block's place.
    """
    block = _entries(block)
    for key in block.keys() - {"type", "params", "legacy_fusion"}:
        problems.append(values.unknown_key(f"{path}.{key}", ("type", "params")))
    written, params = block.get("type"), block.get("params") or {}
    if not isinstance(params, Mapping):
        problems.append(bad_value(f"{path}.params", params, "a {...} block of keys"))
        params = {}
    if not isinstance(written, str):
        if written is not None or params:
            example = "AdamW" if name == "optimizer" else "WarmupLR"
            problems.append(bad_value(f"{path}.type", written, f"a name such as '{example}'"))
        return None, 0
    params, lowered, clipping = _entries(params), values.word(written), 0.0

    def take(key: str, parse: Any, default: Any) -> Any:
        value = params.pop(key, None)
        try:
            return default if values.is_unset(value) else parse(value)
        except values.Expected as expected:
            problems.append(bad_value(f"{path}.params.{key}", value, str(expected)))
            return default

    if name == "optimizer":
        clipping = take("max_grad_norm", values.number, 0)
        for key in _IMPLEMENTATION:
            take(key, values.flag, None)
        if lowered in _ONE_BIT:
            problems.append(f"'{path}.type' is '{written}', which is not supported. Use AdamW.")
        if lowered in (*_ADAM_ALIASES, "adamw"):
            decoupled = take("adam_w_mode", values.flag, take("adamw_mode", values.flag, True))
            if not take("bias_correction", values.flag, True):
                problems.append(bad_value(f"{path}.params.bias_correction", False, "true"))
            lowered = "adamw" if decoupled or lowered == "adamw" else "adam"
    kind = _CLASSES[name].get(lowered)
    if kind is None:
        return {"type": written, "params": params}, clipping
    for key, parameter in _parameters(kind).items():
        needed = key == "lr" or parameter.default is parameter.empty
        if key in params and needed and values.is_auto(params[key]):
            params[key] = "auto"
        elif (value := take(key, lambda v, p=parameter: _argument(v, p), None)) is not None:
            params[key] = value
    for key in sorted(params.keys() - _parameters(kind).keys()):
        if values.closest(key, _parameters(kind)):
            problems.append(values.unknown_key(f"{path}.params.{key}", _parameters(kind)))
    if kind is torch.optim.Adam:
        params["adam_w_mode"] = False
    return {"type": kind.__name__, "params": dict(sorted(params.items()))}, clipping


def resolve(name: str, block: Mapping[str, Any], problems: list[str]) -> Resolved | None:
    """Return the block's class and arguments, or `None` with the reasons added to `problems`."""
    known = len(problems)
    recipe, clipping = tidy(name, block, name, problems)
    if clipping:
        problems.append("'max_grad_norm' is no argument of an optimizer. Set 'gradient_clipping'.")
    if recipe is None or len(problems) > known:
        return None
    written = recipe["type"]
    kind, start = _CLASSES[name].get(written.lower()), f"'{name}.type' is {shown(written)}"
    if name == "optimizer" and (library := _LIBRARIES.get(written.lower())):
        try:
            kind = importlib.import_module(f"{library}.optim").AdamW8bit
        except ImportError as error:
            problems.append(f"{start}: {error}. Install {library}.")
            return None
        # These libraries' signatures have no types, and "auto" means the default.
        given = recipe["params"].items()
        recipe["params"] = {k: v for k, v in given if k == "lr" or not values.is_unset(v)}
    if kind is None:
        match = values.closest(written, [k.__name__ for k in _CLASSES[name].values()])
        remedy = f"Did you mean '{match}'? Otherwise" if match else "Name one of torch's, or"
        problems.append(f"{start}, which is not supported. {remedy} pass the {name} in code.")
        return None
    parameters, arguments = _parameters(kind), recipe["params"]
    if kind is torch.optim.Adam:
        del arguments["adam_w_mode"]
    if name == "optimizer" and "weight_decay" in parameters:
        arguments.setdefault("weight_decay", 0.0)
    for key in arguments.keys() - parameters.keys():
        problems.append(values.unknown_key(f"{name}.params.{key}", parameters))
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in arguments:
            problems.append(f"'{name}.params.{key}' is missing. {kind.__name__} needs it.")
    if len(problems) > known:
        return None
    if kind is Muon and arguments.keys() >= {"muon_lr", "adam_lr"}:
        arguments.pop("lr", None)
    left_open = [key for key, value in arguments.items() if values.is_auto(value)]
    return Resolved(kind, {k: v for k, v in arguments.items() if k not in left_open}, left_open)


def _entries(block: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key): value for key, value in block.items() if not str(key).startswith("_")}


def _parameters(kind: type) -> dict[str, inspect.Parameter]:
    """Return a constructor's parameters after the first, which is the model's or the optimizer."""
    return dict(list(inspect.signature(kind).parameters.items())[1:])


def _argument(value: Any, parameter: inspect.Parameter) -> Any:
    """Convert the value to the type that the parameter declares."""
    declared = str(parameter.annotation).lower()
    if isinstance(value, list | tuple):
        return tuple(_argument(member, parameter) for member in value)
    if "tuple" in declared and isinstance(value, str) and "," in value.strip(" ,"):
        return _argument(value.strip("[]() ").split(","), parameter)
    for name, parse in (("bool", values.flag), ("float", values.number), ("int", values.integer)):
        if name in declared and "callable" not in declared:
            return parse(value)
    return value
