"""The global norm of sharded gradients, and the clipping that follows from it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.kernels.adamw import GradScale
from zerograph.kernels.dispatch import upload
from zerograph.kernels.norm import squared_norms
from zerograph.sharding.layout import ParamSpec
from zerograph.state import ZeroState

# torch's `clip_grad_norm_` adds this to the norm.
_CLIPPING_EPS = 1e-6


def global_squares(zero_states: Sequence[ZeroState], parameters: Sequence[Tensor]) -> Tensor:
    """Return each gradient's squared norm over all ranks. This is the step's one collective."""
    communicator = zero_states[0].all_ranks
    gradients = [None if p.grad is None else _values(p.grad) for p in parameters]
    squares = squared_norms(gradients, communicator.device)
    communicator.add_up("the gradients' norm", squares)
    # Every copy has sent its square, so that one rank's infinity reaches all.
    specs = {id(p): s for o in zero_states for p, s in zip(o.params, o.layout.specs, strict=True)}
    copies = [communicator.size // _distinct_parts(p, specs.get(id(p))) for p in parameters]
    return squares.div_(upload(copies, torch.float64, communicator.device))


def clipping_divisor(norm: float, limit: float | None) -> float:
    """Return the divisor that clips the gradients, for a norm that is on the host."""
    return max(1.0, (norm + _CLIPPING_EPS) / limit) if limit else 1.0


def clip_on_device(squares: Tensor, limit: float | None) -> GradScale:
    """Compute the clipping divisor and the flag for a non-finite norm, without a host sync."""
    norm = squares.sum().sqrt()
    divisor = ((norm + _CLIPPING_EPS) / limit).clamp(min=1) if limit else torch.ones_like(norm)
    return GradScale(divisor.float(), norm.isfinite().logical_not().float())


@torch.no_grad()
def clip_gradients(
    zero_state: ZeroState, limit: float, loss_scale: Tensor | float | None
) -> Tensor:
    """Do as `clip_grad_norm_` on a model's gradients, which may still have a loss scale on them."""
    norm = global_squares([zero_state], zero_state.params).sum().sqrt()
    if loss_scale is not None:
        norm = norm / (loss_scale.to(norm.device) if isinstance(loss_scale, Tensor) else loss_scale)
    factor = (limit / (norm + _CLIPPING_EPS)).clamp(max=1).float()
    shards = [_torch.local_tensor(p.grad) for p in zero_state.params if p.grad is not None]
    _torch.multiply_many(shards, factor)
    return norm


def _values(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else _torch.local_tensor(gradient)


def _distinct_parts(parameter: Tensor, spec: ParamSpec | None) -> int:
    """Count the distinct shards, or experts, that the ranks hold of this parameter."""
    if spec is not None:
        return spec.distinct_shards
    if not isinstance(parameter, DTensor):
        return 1
    pairs = zip(parameter.placements, parameter.device_mesh.shape, strict=True)
    return math.prod(size for placement, size in pairs if not placement.is_replicate())
