"""The private interfaces of optimizers, with the parts of Muon that shards must repeat exactly."""

import importlib
import sys
import traceback
from collections.abc import Mapping, Sequence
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
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def is_under_torch_compile() -> bool:
    """Whether a function of `torch.compile`'s has called this, in a graph or between two."""
    return torch.compiler.is_compiling() or bool(
        torch._C._dynamo.eval_frame.get_eval_frame_callback()
    )


def mark_stepped(optimizer: Any) -> None:
    """Tell its schedulers that the optimizer has stepped."""
    optimizer._opt_called = True


@torch.compiler.disable
def is_stepped_by_grad_scaler(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `GradScaler.step` has called the running step.

    It leaves its findings on a fused optimizer. Any other shows no sign of it but the call stack.
    """
    caller = torch.amp.GradScaler._maybe_opt_step.__code__
    frames = traceback.walk_stack(sys._getframe())
    return "found_inf" in vars(optimizer) or any(frame.f_code is caller for frame, _ in frames)


def multiply_many(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """Multiply tensors by a scalar tensor in place, in one launch for each device and dtype."""
    if tensors:
        groups = torch.optim.Optimizer._group_tensors_by_device_and_dtype([list(tensors)])
        for (device, _), ((alike,), _) in groups.items():
            torch._foreach_mul_(alike, factor.to(device))  # type: ignore[arg-type]


def on_device(managed: Tensor, device: torch.device) -> Tensor:
    """View CUDA's managed memory, which a library has wrapped as the host's, as the device's.

    The view does not keep the memory alive.
    """
    storage = torch._C._construct_storage_from_data_pointer(
        managed.data_ptr(), device, managed.nbytes
    )
    view = torch.empty(0, dtype=managed.dtype, device=device)
    return view.set_(storage, 0, managed.shape, managed.stride())
