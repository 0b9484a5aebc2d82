"""The callback that adds metrics to a Trainer's logs, and saves before a job is pre-empted."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from zerograph.capture.lookup import zero_state_of
from zerograph.capture.modules import module_state_of
from zerograph.coordination.interrupts import interrupts

_LOGGED = "step_seconds", "tokens_per_second", "flops_per_second", "mfu", "peak_bytes"
# `enable_jit_checkpoint` promises this file in a checkpoint that it has not finished.
_SENTINEL = "checkpoint-is-incomplete.txt"


class LongJobCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Follows the calls of `Trainer.train`, with the mixin or under `zerograph run`.

    It takes the place of transformers' callback for `enable_jit_checkpoint`, with which each rank
    would begin a collective save at a moment of its own.
    """

    def __init__(self) -> None:
        self.stops = False  # whether a signal leads to a checkpoint
        self.replaced: JITCheckpointCallback | None = None
        self._is_stopping = self._is_saved = False

    @classmethod
    def add_to(cls, handler: Any, *, stops: bool) -> None:
        """Put the callback after the one that decides the flow, and before all that log."""
        callback = handler.pop_callback(cls) or cls()
        callback.stops = stops
        callback.replaced = handler.pop_callback(JITCheckpointCallback) or callback.replaced
        handler.callbacks.insert(1, callback)

    def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
        self._is_stopping = False
        zero_state_of(model).metrics(reader=self)
        if self.stops:
            interrupts.listen_for_stops()

    def on_log(self, args: Any, state: Any, *_: Any, model: Any, logs: Any, **__: Any) -> None:
        if "loss" in logs and (module_state := module_state_of(model)):
            found = module_state.zero_state.metrics(reader=self)
            for entry in (logs, state.log_history[-1]):
                entry.update({key: found[key] for key in _LOGGED if key in found})

    def on_step_end(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        self._is_saved = False
        # Its handler takes a signal that comes before the training.
        manager = self.replaced and self.replaced.jit_manager
        interrupts.wants_stop |= bool(manager and manager.is_checkpoint_requested)
        if self.stops and zero_state_of(model).should_stop():
            self._is_stopping = control.should_training_stop = True
            if manager and args.should_save:
                (folder := _checkpoint(args, state)).mkdir(parents=True, exist_ok=True)
                (folder / _SENTINEL).touch()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Save, unless the step has. The Trainer ends the epoch early when it stops."""
        if self._is_stopping:
            # With `save_strategy="best"`, an evaluation would have the last word on saving.
            control.should_evaluate &= state.epoch % 1 == 0 and args.save_strategy != "best"
            control.should_save = control.should_evaluate or not self._is_saved

    def on_save(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._is_saved = True
        if not self._is_stopping:
            return
        # The Trainer would now load the best checkpoint, and might delete all others.
        state.best_model_checkpoint = None
        if args.should_save:
            (_checkpoint(args, state) / _SENTINEL).unlink(missing_ok=True)
            logging.getLogger("zerograph").warning(
                f"A signal has stopped the training at step {state.global_step} of "
                f"{state.max_steps}. Resume it from {_checkpoint(args, state)}."
            )

    def on_train_end(self, *args: Any, **_: Any) -> None:
        if self.stops:
            interrupts.stop_listening()
        if self.replaced is not None:
            self.replaced.on_train_end(*args)


def as_a_wait(count_labels: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the Trainer's count of labels, in whose collective ranks wait for a slow data loader."""
    module_state = module_state_of(trainer.model)
    with module_state.zero_state.monitor.waiting if module_state else contextlib.nullcontext():
        return count_labels(trainer, *args, **kwargs)


def _checkpoint(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
