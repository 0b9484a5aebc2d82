"""Describes an optimizer step, which all ranks must take alike or their shards drift apart."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from zerograph.coordination.edits import History
from zerograph.state import ZeroState, lookup
from zerograph.tensors import history

# The keys of a parameter group that are no hyperparameters.
_LABELS = frozenset(("params", "param_names", "name"))
_EXACT = frozenset((type(None), bool, int, str))


def facts_of(optimizer: Optimizer, zero_state: ZeroState, *, reads_device: bool) -> dict[str, str]:
    """Say how the step treats each of the model's parameters, for the ranks to compare.

    The first parameter with some hyperparameters lists them, and later ones refer to it. So the
    order of the groups is free, and an error names the hyperparameter that differs. One that is a
    tensor on a GPU counts only with `reads_device`, since reading it waits for the GPU.
    """
    settings = [_settings_of(group, reads_device) for group in optimizer.param_groups]
    # Groups with equal settings count as one.
    distinct: dict[tuple[Any, ...], int] = {}
    numbers = {}
    for number, group in enumerate(optimizer.param_groups):
        first = distinct.setdefault(tuple(settings[number].items()), number)
        numbers.update(dict.fromkeys(map(id, group["params"]), first))
    facts = {
        "The model": f"number {zero_state.communicator.model}",
        "The optimizer": type(optimizer).__name__,
    }
    references: dict[int, str] = {}
    for spec, parameter in zip(zero_state.layout.specs, zero_state.params, strict=True):
        name, number = f"'{spec.name}'", numbers.get(id(parameter), -1)
        if number < 0:
            facts[name] = "not stepped"
        elif parameter.grad is None:
            facts[name] = "without a gradient"
        elif number in references:
            facts[name] = references[number]
        else:
            own, references[number] = settings[number], f"stepped as {name} is"
            facts[name] = f"stepped with lr {own['lr']}" if "lr" in own else "stepped"
            facts.update((f"The {key} of {name}", text) for key, text in own.items())
    states = filter(None, map(optimizer.state.get, zero_state.params))
    return facts | history.as_facts(
        state[key] for state in states for key in sorted(state, key=str)
    )


def record_in_histories(optimizer: Optimizer) -> None:
    """Leave a step's settings with its parameters, for the ranks to compare at their next use.

    That is for a step inside a backward, which each rank may take at another time.
    """
    for group in optimizer.param_groups:
        text = f"{type(optimizer).__name__} {_settings_of(group, reads_device=False)}"
        for parameter in group["params"]:
            if parameter.grad is None or (sharded := lookup(parameter)) is None:
                continue
            if isinstance(parameter, DTensor):
                history.record_fill(parameter, "step", [parameter, text], {})
            else:
                sharded.track(History(history.value_of(text)))


def _settings_of(group: dict[str, Any], reads_device: bool) -> dict[str, str]:
    return {key: _text(group[key], reads_device) for key in sorted(group.keys() - _LABELS)}


def _text(value: Any, reads_device: bool) -> str:
    """Write a hyperparameter without addresses, which differ between processes."""
    if type(value) in _EXACT:
        return str(value)
    if isinstance(value, float | Real):
        return f"{float(value):.9g}"
    if isinstance(value, tuple | list):
        return f"({', '.join(_text(member, reads_device) for member in value)})"
    if type(value) is Tensor and value.numel() == 1 and (value.is_cpu or reads_device):
        return _text(value.item(), reads_device)
    if isinstance(value, torch.dtype):
        return str(value)
    return str(getattr(value, "__qualname__", f"a {type(value).__name__}"))
