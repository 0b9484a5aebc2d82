"""Applies a model's config to the step of a plain optimizer, or raises where that cannot be.

[Note: clipping with a plain optimizer]
The config's clipping is `clip_grad_norm_` over all the model's gradients, just before the update.
Several optimizers may share a model, so the first one to step clips for all. The next clipping is
due when new gradients have been reduced, or when a parameter is stepped a second time. All ranks
take part in each reduction, even those without a backward, so they agree on when it is due.
"""

import warnings
import weakref
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from zerograph import _torch
from zerograph.errors import UnsupportedError
from zerograph.optim.grad_norm import clip_gradients
from zerograph.state import ZeroState

_WRAP = "Step through zerograph.Optimizer(model, optimizer)"


class _Clipping(NamedTuple):
    """A model's latest clipping."""

    reductions: int  # that the model had run by then
    stepped: set[int]  # the ids of the parameters that have been stepped since


_latest: weakref.WeakKeyDictionary[ZeroState, _Clipping] = weakref.WeakKeyDictionary()


def review_config(optimizer: Optimizer, zero_state: ZeroState) -> None:
    """Raise if this step would leave out a setting that changes results."""
    config, name = zero_state.config, type(optimizer).__name__
    if any(spec.grad_dtype != spec.master_dtype for spec in zero_state.layout.specs):
        raise UnsupportedError(
            f"'grad_accum_dtype' is '{config.grad_accum_dtype}', and a plain {name} cannot widen "
            f"such gradients. {_WRAP}."
        )
    placements = {spec.placement for spec in zero_state.layout.specs}
    if zero_state.copy_engine.separate and any(p.master != "device" for p in placements):
        raise UnsupportedError(f"A plain {name} cannot step offloaded masters. {_WRAP}.")
    if config.zenflow:
        raise UnsupportedError(f"A plain {name} cannot apply 'zenflow'. {_WRAP}.")
    if config.needs_scaled_loss and not _torch.is_stepped_by_grad_scaler(optimizer):
        raise UnsupportedError(
            f"The model computes in fp16, and a plain {name} neither scales the loss nor skips an "
            f"overflow. {_WRAP} after optimizer.scale(loss).backward(), or use torch's "
            "GradScaler. To do without a loss scale, set 'loss_scale' to 1."
        )
    if config.gradient_clipping and _torch.in_backward():
        raise UnsupportedError(
            f"'gradient_clipping' needs the norm of all gradients, so {name} cannot step inside "
            "a backward. Step after it, or set 'gradient_clipping' to 0."
        )
    if zero_state.optimizer_states is None and any(p.state != p.gradient for p in placements):
        message = f"A plain {name} does not apply 'offload_optimizer'. {_WRAP}."
        warnings.warn(message, stacklevel=4)


@torch.compiler.disable
def clip_once(optimizer: Optimizer, zero_state: ZeroState, limit: float) -> None:
    """Clip the model's complete gradients, unless another optimizer has in this step."""
    with_gradients = {id(p) for p in zero_state.params if p.grad is not None}
    own, latest = with_gradients & _ids_in(optimizer), _latest.get(zero_state)
    reductions = zero_state.communicator.traffic.reductions
    if latest is not None and latest.reductions == reductions and latest.stepped.isdisjoint(own):
        return
    if len(own) < len(with_gradients) and _torch.is_stepped_by_grad_scaler(optimizer):
        pairs = zip(zero_state.layout.specs, zero_state.params, strict=True)
        other = next(spec.name for spec, p in pairs if p.grad is not None and id(p) not in own)
        raise UnsupportedError(
            f"'gradient_clipping' needs all the model's gradients unscaled, and the GradScaler "
            f"unscales those of one optimizer at a time. This one lacks '{other}'. Use one "
            "optimizer, or set 'gradient_clipping' to 0 and call clip_grad_norm_ after "
            "scaler.unscale_ of each."
        )
    # A GradScaler leaves it to a fused optimizer to unscale, and hands it the scale.
    clip_gradients(zero_state, limit, getattr(optimizer, "grad_scale", None))
    _latest[zero_state] = _Clipping(reductions, set())


def note_step(optimizer: Optimizer, zero_state: ZeroState) -> None:
    """Note that a step has ended. One that runs inside another's is so no new step yet."""
    if (latest := _latest.get(zero_state)) is not None:
        latest.stepped.update(_ids_in(optimizer))


def _ids_in(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
