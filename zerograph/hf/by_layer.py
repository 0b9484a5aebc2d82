"""Accumulation by layer for a Trainer, with the mixin or under `zerograph run`."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from zerograph.accumulation import SharedStateError, accumulate
from zerograph.hf.script_code import why_in_turn
from zerograph.lookup import zero_state_of

_TOKEN_COUNT = "_total_train_tokens"

Step = Callable[[], Tensor]
Scale = Callable[[Tensor], Tensor]


@dataclass
class _Training:
    """One call of `Trainer.train`, which is known by the `TrainerState` that it creates."""

    state: Any
    is_by_layer: bool
    waiting: list[Step] = field(default_factory=list)


def training_step(
    trainer: Any, step: Step, scale: Scale, update: Callable[[], None] | None = None
) -> Tensor:
    """Run a micro-batch, or under a memory limit all those of a step when the last one comes.

    Args:
        trainer: One whose model is compiled.
        step: Its own `training_step`, bound to the micro-batch.
        scale: What `accelerator.backward` does to a loss before the backward.
        update: What `accelerator.backward` does after a step's last backward.
    """
    if not trainer.is_in_train:
        return step()
    training = vars(trainer).get("_zerograph_training")
    if training is None or training.state is not trainer.state:
        training = trainer._zerograph_training = _Training(trainer.state, _can_accumulate(trainer))
    if not training.is_by_layer:
        return step()
    training.waiting.append(step)
    if not trainer.accelerator.sync_gradients:
        return torch.zeros((), device=trainer.args.device)
    loss: Tensor = _accumulate(trainer, training, scale)
    if update is not None:
        update()
    return loss


def _accumulate(trainer: Any, training: _Training, scale: Scale) -> Any:
    """Run the steps that wait, with their backwards left to `accumulate`."""
    steps, training.waiting = training.waiting, []
    losses: list[Tensor] = []
    reported, backward = {}, trainer.accelerator.backward
    # TRL counts tokens as it computes a loss, and a group that runs again must count once.
    counts = {-1: vars(trainer).get(_TOKEN_COUNT)}

    def loss_of(position: int) -> Tensor:
        reported[position] = steps[position]()
        counts[position] = vars(trainer).get(_TOKEN_COUNT)
        return scale(losses.pop())

    trainer.accelerator.backward = lambda loss, **_: losses.append(loss)
    try:
        accumulate(trainer.model, loss_of, range(len(steps)))
    except SharedStateError as error:
        zero_state_of(trainer.model).compile_log.plain_loop(f"they share {error.shared}")
        training.is_by_layer = False
        if (count := counts[error.finished - 1]) is not None:
            setattr(trainer, _TOKEN_COUNT, count)
        # The traceback holds the group's activations.
        traceback.clear_frames(error.__traceback__)
        accumulate(trainer.model, loss_of, range(error.finished, len(steps)), group_size=1)
    finally:
        trainer.accelerator.backward = backward
    return sum(reported.values())


def _can_accumulate(trainer: Any) -> bool:
    """Whether there is a limit, and on no rank anything that could tell the order."""
    zero_state = zero_state_of(trainer.model)
    if zero_state.config.memory_limit is None or trainer.args.gradient_accumulation_steps == 1:
        return False
    causes = from_all_ranks(trainer.model, why_in_turn(trainer, trainer.model))
    if cause := next(filter(None, causes), None):
        zero_state.compile_log.plain_loop(cause)
    return cause is None


def from_all_ranks(model: Any, value: Any) -> list[Any]:
    """Gather what the ranks have found. A script may give only some of them a callback."""
    zero_state = zero_state_of(model)
    zero_state.assert_same_across_ranks("the Trainer's first step")
    return zero_state.coordinator.all_gather_object(value)
