"""The cross entropy of a chunk of logits, and its gradient in the same pass."""

from typing import NamedTuple

import torch
from torch import Tensor

from zerograph.kernels.dispatch import suits_triton


class Transform(NamedTuple):
    """What a model does to its logits: `scale * x`, and with a soft cap `cap * tanh(scale * x)`."""

    scale: float = 1.0
    cap: float = 0.0


def cross_entropy(
    logits: Tensor, targets: Tensor, transform: Transform, *, overwrite: bool
) -> tuple[Tensor, Tensor]:
    """Return each row's loss in at least fp32, and its gradient with respect to the logits.

    The gradient has the logits' dtype. With `overwrite`, it may take their memory.
    """
    if suits_triton(logits):
        from zerograph.kernels import cross_entropy_triton

        gradient = logits if overwrite else torch.empty_like(logits)
        return cross_entropy_triton.cross_entropy(logits, targets, transform, gradient), gradient
    return cross_entropy_in_torch(logits, targets, transform)


def cross_entropy_in_torch(
    logits: Tensor, targets: Tensor, transform: Transform
) -> tuple[Tensor, Tensor]:
    scale, cap = transform
    values = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if cap:
        squashed = (values * scale).tanh_()
        values = squashed * cap
    elif scale != 1:
        values = values * scale
    values = values.log_softmax(dim=1)
    columns = targets[:, None]
    losses = -values.gather(1, columns)[:, 0]
    gradient = values.exp_().scatter_add_(1, columns, values.new_full(columns.shape, -1))
    if cap:
        gradient.mul_(squashed.square_().sub_(1).mul_(-cap * scale))
    elif scale != 1:
        gradient.mul_(scale)
    return losses, gradient.to(logits.dtype)
