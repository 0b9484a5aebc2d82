"""`zerograph.Optimizer`."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from zerograph import _torch
from zerograph.capture.lookup import zero_state_of
from zerograph.coordination.interrupts import interrupts
from zerograph.errors import CheckpointError, ConfigError, SkippedStepsError, UnsupportedError
from zerograph.offload.readback import Readback
from zerograph.optim import step_hooks
from zerograph.optim.choose_update import choose_update, require_supported, update_of
from zerograph.optim.from_config import build_optimizer, build_scheduler
from zerograph.optim.grad_norm import clip_on_device, clipping_divisor, global_squares
from zerograph.optim.loss_scale import LossScale, ScaledBackward
from zerograph.optim.update import MANAGED, Step
from zerograph.optim.zenflow_columns import UNPICKED
from zerograph.state import ZeroState


def _inner(name: str) -> Any:
    """Make a property for an attribute of the wrapped optimizer, which may replace it on load."""
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
    )


def _outcome(name: str) -> Any:
    """Make a property that first waits for the gradients' norm, which may be on the GPU."""

    def get(self: "Optimizer") -> Any:
        self._read_norms(wait=True)
        return getattr(self, name)

    def assign(self: "Optimizer", value: Any) -> None:
        self._read_norms(wait=True)
        setattr(self, name, value)

    return property(get, assign)


class Optimizer(torch.optim.Optimizer):
    """Adds global clipping, loss scaling, the skipping of non-finite steps, and offload.

    The compiled model's config has the settings. The optimizer to wrap is any elementwise one,
    Muon, Adafactor or an 8-bit one. By default the config's is built.

    Attributes:
        optimizer: The wrapped optimizer.
        gradient_clipping: The config's largest norm, unless it is changed on all ranks.
        grad_norm: The latest step's global norm, unscaled and before clipping.
        step_was_skipped: Whether the latest step found a gradient that is not finite.
        skipped_steps: How many steps were skipped. Reading these three may wait for the GPU.
        steps_per_epoch: For ZenFlow's selections, unless the config has it.
    """

    param_groups = _inner("param_groups")
    state = _inner("state")
    defaults = _inner("defaults")
    register_state_dict_pre_hook = _inner("register_state_dict_pre_hook")
    register_state_dict_post_hook = _inner("register_state_dict_post_hook")
    register_load_state_dict_pre_hook = _inner("register_load_state_dict_pre_hook")
    register_load_state_dict_post_hook = _inner("register_load_state_dict_post_hook")
    grad_norm = _outcome("_grad_norm")
    step_was_skipped = _outcome("_step_was_skipped")
    skipped_steps = _outcome("_skipped_steps")

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> None:
        self._model, zero_state = model, zero_state_of(model)
        if optimizer is None:
            optimizer = build_optimizer(zero_state.config.optimizer, model.parameters())
        if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, Optimizer):
            raise UnsupportedError(
                f"'optimizer' is a {type(optimizer).__module__}.{type(optimizer).__name__}. "
                "Pass a plain torch.optim.Optimizer, or none."
            )
        self.optimizer = optimizer
        self.gradient_clipping = zero_state.config.gradient_clipping
        self.uses_zenflow = zero_state.config.zenflow
        self.steps_per_epoch: int | None = None
        self._update = choose_update(optimizer, [zero_state], None)
        self._grad_norm: float | None = None
        self._step_was_skipped = False
        self._skipped_steps = 0
        # The steps that were skipped since the latest that was not, and the latest's first culprit.
        self._skipped_in_a_row, self._culprit = 0, ""
        # The names and squared norms of the steps that the GPU decides.
        self._unread: deque[tuple[Sequence[str], Readback]] = deque()
        self._scale, self._monitor = LossScale(zero_state.config), zero_state.monitor
        # Whether a loss was scaled since the latest step, and the model's backwards by that step.
        self._has_scaled, self._backwards = False, zero_state.backwards
        # This sets up the step hooks, without the parameters that `__init__` would want.
        self.__setstate__({})
        vars(self)[MANAGED] = True
        self._adopt()
        zero_state.add_optimizer(optimizer)
        self._scale_plain_backwards([zero_state, *step_hooks.zero_states_of(optimizer)])

    def __getattr__(self, name: str) -> Any:
        """Pass on the wrapped optimizer's own methods, such as a schedule-free one's `eval`."""
        inner = vars(self).get("optimizer")
        if name.startswith("_") or not callable(getattr(type(inner), name, None)):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(inner, name)

    @property
    def _zero_state(self) -> ZeroState:
        return zero_state_of(self._model)

    @property
    def loss_scale(self) -> float:
        """The factor that `scale` applies. Outside fp16 it is 1."""
        return self._scale.value

    # DeepSpeed's names.
    cur_scale = loss_scale
    overflow = property(lambda self: self.step_was_skipped)

    def scale(self, loss: Tensor) -> Tensor:
        """Return the scaled loss, on which to call `backward`."""
        if not self._scale.enabled:
            return loss
        self._has_scaled = True
        wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
        return ScaledBackward.mark(wide * self.loss_scale)

    def build_scheduler(self) -> LRScheduler:
        """Build the config's scheduler. Step it unless `step_was_skipped`."""
        if self._zero_state.config.scheduler is None:
            raise ConfigError("The config has no 'scheduler'. Add one, or build your own.")
        return build_scheduler(self._zero_state.config.scheduler, self)

    @interrupts.held()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Unscale, clip and update, or skip on all ranks. All ranks call this together."""
        if _torch.in_backward():
            raise UnsupportedError(
                "zerograph.Optimizer needs all gradients for their norm, so it cannot step inside "
                "a backward. Step a plain optimizer there."
            )
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._adopt()
        zero_states = self._zero_states()
        parameters = self._named_parameters(zero_states)
        # Backwards may have run since the latest step, with no loss scaled for them.
        has_run = zero_states[0].backwards != self._backwards
        lacks_scale = zero_states[0].config.needs_scaled_loss and has_run and not self._has_scaled
        facts = {
            "The loss": "not scaled" if lacks_scale else "scaled",
            "The loss scale": repr(self._scale.value),
            "The clipping": repr(self.gradient_clipping or 0),
            "The steps in an epoch": str(self.steps_per_epoch if self.uses_zenflow else None),
            "The number of the optimizer's parameters": str(len(parameters)),
        }
        for zero_state in zero_states:
            step_hooks.agree(self.optimizer, zero_state, facts)
        if lacks_scale:
            raise UnsupportedError(
                "The gradients come from a plain loss.backward(), so fp16 has rounded them before "
                "the loss scale. Call optimizer.scale(loss).backward(), or with an engine "
                "engine.backward(loss)."
            )
        self._has_scaled, self._backwards = False, zero_states[0].backwards
        self._scale_plain_backwards(zero_states)
        _torch.mark_stepped(self.optimizer)

        self._monitor = zero_states[0].monitor
        self._monitor.watch_skips(self._read_norms)
        has_stepped = self._clip_and_update(zero_states, parameters)
        for zero_state in zero_states:
            if has_stepped:
                step_hooks.conclude(self.optimizer, zero_state)
            else:
                zero_state.after_update()
                zero_state.monitor.count_step(self.optimizer)
        self._require_progress(zero_states[0].config.max_skipped_steps or math.inf)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        self._adopt()

    def state_dict(self) -> dict[str, Any]:
        """Return the inner optimizer's sharded state, with `"loss_scale"` and `"zenflow"`."""
        self._zero_state.require_consistent()
        self._zero_state.fold_states()
        own = {key: value for key, value in self.own_state().items() if key != "skipped_steps"}
        return {**self.optimizer.state_dict(), **own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this class's state dict, or a plain optimizer's with unsharded tensors."""
        keys = {key for state in state_dict["state"].values() for key in state}
        if "zenflow" in state_dict and not self.uses_zenflow and keys.intersection(UNPICKED):
            raise CheckpointError(
                "The state dict has updates that ZenFlow has postponed, which this job would lose. "
                "Load it with 'zenflow' on. From there, zerograph.save and zerograph.load carry "
                "those updates into a job without ZenFlow."
            )
        # torch casts the moments to their master's dtype, so an unfrozen master is widened first.
        self._zero_state.refresh()
        self._zero_state.fold_states()
        inner = {k: v for k, v in state_dict.items() if k not in ("loss_scale", "zenflow")}
        zero_states = self._zero_states()
        self._update = choose_update(self.optimizer, zero_states, self._update)
        self._update.load(inner, zero_states)
        self.load_own_state(state_dict)

    def own_state(self) -> dict[str, Any]:
        """Return the state that this wrapper adds to the inner optimizer's."""
        own: dict[str, Any] = {"skipped_steps": self.skipped_steps}
        if self._scale.enabled:
            own["loss_scale"] = self._scale.state_dict()
        return own | self._update.counters()

    def load_own_state(self, state: dict[str, Any]) -> None:
        self.skipped_steps = state.get("skipped_steps", self.skipped_steps)
        self._skipped_in_a_row = 0
        self._update.load_counters(state)
        if "loss_scale" in state:
            self._scale.load_state_dict(state["loss_scale"])

    def __repr__(self) -> str:
        return f"zerograph.Optimizer({self.optimizer!r})"

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise UnsupportedError(
            "A zerograph.Optimizer cannot be copied or pickled. Use its state_dict()."
        )

    def _adopt(self) -> None:
        update_of(self.optimizer).adopt()
        require_supported(self.optimizer)

    def _zero_states(self) -> list[ZeroState]:
        own = self._zero_state
        zero_states = list(dict.fromkeys([own, *step_hooks.zero_states_of(self.optimizer)]))
        if len({(each.group_state, each.all_ranks.group_state) for each in zero_states}) > 1:
            raise UnsupportedError(
                "The optimizer has parameters of models in different process groups, which have "
                "no common norm. Give each model an optimizer of its own."
            )
        return zero_states

    def _named_parameters(self, zero_states: Sequence[ZeroState]) -> list[tuple[str, Tensor]]:
        """List the parameters in model order, which is the same on all ranks."""
        others = {
            id(parameter): (f"parameter {position} of group {number}", parameter)
            for number, group in enumerate(self.param_groups)
            for position, parameter in enumerate(group["params"])
        }
        ours = [
            (f"'{spec.name}'", parameter)
            for zero_state in zero_states
            for spec, parameter in zip(zero_state.layout.specs, zero_state.params, strict=True)
            if others.pop(id(parameter), None) is not None
        ]
        return [*ours, *others.values()]

    def _clip_and_update(
        self, zero_states: Sequence[ZeroState], parameters: Sequence[tuple[str, Tensor]]
    ) -> bool:
        """Take the step, and return false if the host has decided to skip it."""
        update = self._update = choose_update(self.optimizer, zero_states, self._update)
        names = [name for name, _ in parameters]
        # fp16's next loss scale needs the norm on the host.
        waits = self._scale.enabled or zero_states[0].device.type == "cpu"
        with torch.no_grad():
            squares = global_squares(zero_states, [parameter for _, parameter in parameters])
            on_device = None if waits else update.step_on_device()
            self._read_norms(wait=on_device is None)
            if on_device is not None:
                self._unread.append((names, Readback(squares)))
                on_device(clip_on_device(squares, self.gradient_clipping))
                return True
            norm = self._note_norm(names, squares.tolist())
            if self._step_was_skipped:
                return False
            divisor = self._scale.value * clipping_divisor(norm, self.gradient_clipping)
            update.step(Step(zero_states, divisor, self.steps_per_epoch))
        self._scale.after_clean_step()
        return True

    def _read_norms(self, *, wait: bool) -> None:
        """Read the norms of the steps that the GPU has decided: all, or those that are ready."""
        while self._unread and (wait or self._unread[0][1].is_ready):
            names, squares = self._unread.popleft()
            self._note_norm(names, squares.read())

    def _require_progress(self, most: float) -> None:
        """Raise on all ranks in the same step, which waits for the GPU only if that may be this."""
        if self._skipped_in_a_row + len(self._unread) >= most:
            self._read_norms(wait=True)
        if self._skipped_in_a_row >= most:
            raise SkippedStepsError(
                f"The last {self._skipped_in_a_row} steps were all skipped, and "
                f"'max_skipped_steps' is {most}. In the latest, the first gradient that is not "
                f"finite is that of {self._culprit}. Look for the cause in the data or the "
                "learning rate, and resume from a checkpoint before it."
            )

    def _note_norm(self, names: Sequence[str], squares: Sequence[float]) -> float:
        self._grad_norm = math.sqrt(sum(squares)) / self._scale.value
        self._step_was_skipped = not math.isfinite(self._grad_norm)
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if self._step_was_skipped else 0
        if self._step_was_skipped:
            pairs = zip(names, squares, strict=True)
            self._note_skip([name for name, square in pairs if not math.isfinite(square)])
        return self._grad_norm

    def _note_skip(self, culprits: Sequence[str]) -> None:
        self._skipped_steps += 1
        self._monitor.count_skip()
        culprits = culprits or ["all parameters together"]
        self._culprit = culprits[0]
        if len(culprits) > 4:
            # A backward starts at the last parameter, so the fault is likely near it.
            culprits = [*culprits[:2], f"{len(culprits) - 4} more", *culprits[-2:]]
        cause = f"The gradient of {', '.join(culprits)} is not finite"
        before = self._scale.value
        self._scale.after_overflow(cause)
        message = f"{cause}, so all ranks skip the step (skipped so far: {self._skipped_steps})."
        if self._scale.dynamic:
            message += f" The loss scale was {before:g}, and is {self._scale.value:g}."
        warnings.warn(message, stacklevel=6)

    def _scale_plain_backwards(self, zero_states: Sequence[ZeroState]) -> None:
        """Give the scale to an unscaled term of a step's gradients, as an engine does by itself."""
        for zero_state in zero_states:
            if self._scale.enabled and not zero_state.has_engine:
                zero_state.scale_gradients_by(self._missing_scale)

    def _missing_scale(self) -> float:
        return 1.0 if ScaledBackward.is_running else self._scale.value
