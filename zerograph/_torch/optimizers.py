"""The private interfaces of optimizers, with the parts of Muon that shards must repeat exactly."""

import importlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# `torch.optim` deletes the names of its modules.
_muon = importlib.import_module("torch.optim._muon")


def newton_schulz(matrix: Tensor, group: Mapping[str, Any]) -> Tensor:
    """Orthogonalize a matrix with the settings of a Muon group. One in bf16 is overwritten."""
    settings = group["ns_coefficients"], group["ns_steps"], group["eps"]
    return _muon._zeropower_via_newtonschulz(matrix, *settings)  # type: ignore[no-any-return]


def muon_rate_factor(group: Mapping[str, Any], rows: int, columns: int) -> float:
    """Return the factor on a Muon group's learning rate, for a matrix of this shape."""
    return float(_muon._adjust_lr(1.0, group["adjust_lr_fn"], torch.Size((rows, columns))))


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether this optimizer has hooks of its own around its step."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def mark_stepped(optimizer: Any) -> None:
    """Tell its schedulers that the optimizer has stepped."""
    optimizer._opt_called = True
