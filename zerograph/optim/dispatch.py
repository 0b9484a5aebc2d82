"""Hands each parameter to its update: ZenFlow's, the streamed one, or the ordinary one."""

from collections.abc import Sequence

from torch.optim import Optimizer

from zerograph import _torch
from zerograph.coordination.coordinator import failing_together
from zerograph.errors import UnsupportedError
from zerograph.optim import updates
from zerograph.optim.offloaded_state import changing
from zerograph.optim.streamed_update import Streaming
from zerograph.optim.zenflow import ZenFlow
from zerograph.state import Owner


def update(
    optimizer: Optimizer,
    owners: Sequence[Owner],
    divisor: float,
    zenflow: ZenFlow | None,
    steps_per_epoch: int | None,
) -> None:
    """Take one step on the gradients divided by `divisor`. All ranks call this together."""
    offloading = [owner for owner in owners if owner.planner.update.portions]
    if offloading and _torch.has_step_hooks(optimizer):
        raise UnsupportedError(
            "The inner optimizer's step hooks would not see the offloaded parameters. Register "
            "them on the zerograph.Optimizer."
        )
    streams = {}
    for owner in offloading:
        with failing_together(owner.roll, "The step has changed nothing."):
            streams[owner] = Streaming(optimizer, owner)
    if zenflow is not None:
        zenflow.step(divisor, steps_per_epoch)
    done = []
    for owner, stream in streams.items():
        with changing(owner):
            done += stream.run(divisor)
    gradients = [parameter.grad for parameter in done]
    try:
        for parameter in done:
            parameter.grad = None
        updates.update(optimizer, owners, divisor)
    finally:
        for parameter, gradient in zip(done, gradients, strict=True):
            parameter.grad = gradient
