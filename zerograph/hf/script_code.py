"""Finds the script's own code between a Trainer's micro-batches, which rules out reordering them.

Such code may keep state in a global, where accumulation by layer cannot see it.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import transformers
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from zerograph.capture.libraries import is_script_code, script_code_in, script_methods

# The attributes of a Trainer that are called only before or after the micro-batches of a step.
_OUTSIDE_STEPS = re.compile(
    r"train|log|model_init|data_collator|compute_metrics|preprocess_logits_for_metrics"
    r"|create_\w+|_?get_\w*(dataloader|sampler)|evaluat\w+|predict\w*|_?(save|load)\w*"
    r"|_prepare_dataset|processing_class|_?tokenizer"
)


def why_in_turn(trainer: Any, model: nn.Module) -> str | None:
    """Say why the trainer's micro-batches must run one after the other, if they must."""
    kinds = type(trainer).__mro__
    others = [kind for kind in kinds if kind.__module__.startswith("trl.")]
    if any(kind.__name__ not in ("SFTTrainer", "_BaseTrainer") for kind in others):
        return f"{others[0].__name__} does more in a step than compute the loss"
    if getattr(trainer.args, "activation_offloading", False):
        return "TRL's activation offloading takes one forward at a time"
    callbacks = script_callbacks(trainer, "on_substep_end")
    found = itertools.chain(_in_trainer(trainer), callbacks, _in_model(model))
    return next((f"they could share state through {name}" for name in found), None)


def _in_trainer(trainer: Any) -> Iterator[str]:
    owners = [*type(trainer).__mro__, trainer]
    # The libraries call only the names that they define.
    known = {name for kind in owners[:-1] if not is_script_code(kind) for name in vars(kind)}
    for found in script_methods(owners):
        name = found.rpartition(".")[2]
        if (name in known or name in vars(trainer)) and not _OUTSIDE_STEPS.fullmatch(name):
            yield found


def script_callbacks(trainer: Any, event: str) -> list[str]:
    """Name the trainer's callbacks that run the script's code at this event."""
    callbacks = trainer.callback_handler.callbacks
    return [f"{type(c).__name__}.{event}" for c in callbacks if is_script_code(getattr(c, event))]


def _in_model(model: nn.Module) -> Iterator[str]:
    if name := script_code_in(model):
        yield name
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            attention = module.config._attn_implementation
            if is_script_code(ALL_ATTENTION_FUNCTIONS.get(attention)):
                yield f"the attention function '{attention}'"
