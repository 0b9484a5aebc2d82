"""Accumulation by layer for a Trainer, with the mixin or under `zerograph run`.

The script's own code between micro-batches rules that out. It may keep state in a global, where
accumulation by layer cannot see it.
"""

import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from zerograph.accumulation.groups import SharedStateError, accumulate
from zerograph.capture.libraries import is_script_code, script_code_in, script_methods
from zerograph.capture.lookup import zero_state_of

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

    `step` is the trainer's own `training_step`, bound to the micro-batch. `scale` and `update` are
    what `accelerator.backward` does to a loss before a backward, and after a step's last one.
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


# The attributes of a Trainer that are called only before or after the micro-batches of a step.
_OUTSIDE_STEPS = re.compile(
    r"train|log|model_init|data_collator|compute_metrics|preprocess_logits_for_metrics"
    r"|create_\w+|_?get_\w*(dataloader|sampler)|evaluat\w+|predict\w*|_?(save|load)\w*"
    r"|_prepare_dataset|processing_class|_?tokenizer"
)


def why_in_turn(trainer: Any, model: nn.Module) -> str | None:
    """Say why the trainer's micro-batches must run one after the other, if they must."""
    others = [kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")]
    if any(kind.__name__ not in ("SFTTrainer", "_BaseTrainer") for kind in others):
        return f"{others[0].__name__} does more in a step than compute the loss"
    if getattr(trainer.args, "activation_offloading", False):
        return "TRL's activation offloading takes one forward at a time"
    found = _script_code(trainer, model)
    return next((f"they could share state through {name}" for name in found), None)


def _script_code(trainer: Any, model: nn.Module) -> Iterator[str]:
    """Name the script's functions that run in a micro-batch, or between two."""
    owners = [*type(trainer).__mro__, trainer]
    # The libraries call only the names that they define.
    known = {name for kind in owners[:-1] if not is_script_code(kind) for name in vars(kind)}
    for found in script_methods(owners):
        name = found.rpartition(".")[2]
        if (name in known or name in vars(trainer)) and not _OUTSIDE_STEPS.fullmatch(name):
            yield found
    yield from script_callbacks(trainer, "on_substep_end")
    yield from filter(None, [script_code_in(model)])
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            attention = module.config._attn_implementation
            if is_script_code(ALL_ATTENTION_FUNCTIONS.get(attention)):
                yield f"the attention function '{attention}'"


def script_callbacks(trainer: Any, event: str) -> list[str]:
    """Name the trainer's callbacks that run the script's code at this event."""
    callbacks = trainer.callback_handler.callbacks
    return [f"{type(c).__name__}.{event}" for c in callbacks if is_script_code(getattr(c, event))]
