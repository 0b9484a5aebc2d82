"""Hands each parameter to its update: ZenFlow's, the streamed one, or the ordinary one.

The ordinary one is our AdamW or the optimizer's step, in which `step_hooks` runs a `ShardedUpdate`
if the optimizer has one.
"""

from collections.abc import Sequence

from torch.optim import Optimizer

from zerograph import _torch
from zerograph.coordination.coordinator import raise_on_all_ranks
from zerograph.errors import UnsupportedError
from zerograph.optim import updates
from zerograph.optim.offloaded_state import changing
from zerograph.optim.streamed_update import Streaming
from zerograph.optim.zenflow import ZenFlow
from zerograph.state import ZeroState


def update(
    optimizer: Optimizer,
    zero_states: Sequence[ZeroState],
    divisor: float,
    zenflow: ZenFlow | None,
    steps_per_epoch: int | None,
) -> None:
    """Take one step on the gradients divided by `divisor`. All ranks call this together."""
    offloading = [zero_state for zero_state in zero_states if zero_state.planner.update.portions]
    if offloading and _torch.has_step_hooks(optimizer):
        raise UnsupportedError(
            "The inner optimizer's step hooks would not see the offloaded parameters. Register "
            "them on the zerograph.Optimizer."
        )
    streams = {}
    for zero_state in offloading:
        with raise_on_all_ranks(zero_state.coordinator, "The step has changed nothing."):
            streams[zero_state] = Streaming(optimizer, zero_state)
        streams[zero_state].install_new_state()
    if zenflow is not None:
        zenflow.step(divisor, steps_per_epoch)
    done = []
    for zero_state, stream in streams.items():
        with changing(zero_state):
            done += stream.run(divisor)
    gradients = [parameter.grad for parameter in done]
    try:
        for parameter in done:
            parameter.grad = None
        updates.update(optimizer, zero_states, divisor)
    finally:
        for parameter, gradient in zip(done, gradients, strict=True):
            parameter.grad = gradient
