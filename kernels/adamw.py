"""AdamW over many flat shards in one pass: unscale, clip, update, and write the 16-bit copy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from zerograph.kernels.dispatch import suits_triton


class Shard(NamedTuple):
    """Contiguous tensors of one size. The master and the moments are fp32."""

    master: Tensor
    gradient: Tensor
    mean: Tensor
    variance: Tensor
    copy: Tensor | None  # gets the new master, cast


class Settings(NamedTuple):
    """A parameter group's hyperparameters."""

    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    decoupled: bool  # AdamW's decay, and not Adam's

    def for_torch(self) -> dict[str, Any]:
        """Return the keywords of torch's functional `adam`."""
        rates = {"lr": self.lr, "beta1": self.betas[0], "beta2": self.betas[1], "eps": self.eps}
        decay = {"weight_decay": self.weight_decay, "decoupled_weight_decay": self.decoupled}
        return rates | decay | {"amsgrad": False, "maximize": False}


class GradScale(NamedTuple):
    """What the gradients' norm decides, as two fp32 scalars that the host need not have seen."""

    divisor: Tensor  # the loss scale, times what clipping asks for
    found_inf: Tensor  # 1 to leave masters and moments as they are, else 0

    @classmethod
    def known(cls, divisor: float, device: torch.device) -> "GradScale":
        """Return the scale of a step that the host has decided to take."""
        return cls(*(torch.full([], x, dtype=torch.float32, device=device) for x in (divisor, 0)))


def update(shards: Sequence[Shard], steps: Tensor, settings: Settings, scale: GradScale) -> None:
    """Take one step on shards of one device. It may leave the gradients divided.

    `steps` has the number of this step for each shard, counted from 1, in fp32 on that device.
    """
    suits = [suits_triton(*shard) for shard in shards]
    if any(suits):
        from zerograph.kernels import adamw_triton

        chosen = [shard if fast else None for shard, fast in zip(shards, suits, strict=True)]
        adamw_triton.update(chosen, steps, settings, scale)
    if not all(suits):
        chosen = [None if fast else shard for shard, fast in zip(shards, suits, strict=True)]
        update_in_torch(chosen, steps, settings, scale)


def update_in_torch(
    shards: Sequence[Shard | None], steps: Tensor, settings: Settings, scale: GradScale
) -> None:
    # torch's step adds 1 to the counts that it is given.
    counts = (steps - 1).unbind()
    work = [(s, count) for s, count in zip(shards, counts, strict=True) if s and s.master.numel()]
    _fused([(s, count) for s, count in work if s.gradient.dtype == s.master.dtype], settings, scale)
    for shard, count in work:
        # 16-bit gradients are widened one at a time, since copies of all would undo their saving.
        if shard.gradient.dtype != shard.master.dtype:
            _fused([(shard._replace(gradient=shard.gradient.float()), count)], settings, scale)
    if copies := [(shard.copy, shard.master) for shard, _ in work if shard.copy is not None]:
        destinations, masters = zip(*copies, strict=True)
        torch._foreach_copy_(destinations, masters)


def _fused(work: Sequence[tuple[Shard, Tensor]], settings: Settings, scale: GradScale) -> None:
    if not work:
        return
    shards, counts = zip(*work, strict=True)
    masters, gradients, means, variances, _ = map(list, zip(*shards, strict=True))
    # Dividing writes the gradients, which a CPU can see to be needless.
    divides = not scale.divisor.is_cpu or scale.divisor.item() != 1
    adam(
        *(masters, gradients, means, variances, [], list(counts)),
        fused=True,
        grad_scale=scale.divisor if divides else None,
        found_inf=scale.found_inf,
        **settings.for_torch(),
    )
