"""The factor on the loss that keeps fp16's small gradients from vanishing."""

from typing import Any

from torch import Tensor

from zerograph import _torch
from zerograph.config import Config
from zerograph.errors import LossScaleError

# The gradients are unscaled in fp32, which must hold both the scale and its inverse.
_WIDEST = 2.0**126


class ScaledBackward:
    """Tells a backward that comes from a scaled loss from a plain `loss.backward()`.

    One backward may pass through several models, so this is the same for all of them.
    """

    is_running = False

    @classmethod
    def mark(cls, scaled: Tensor) -> Tensor:
        """Return the loss as a view whose backward counts as scaled."""
        cls.forget_failed()
        view = scaled.view_as(scaled)
        if view.requires_grad:
            view.register_hook(cls._begin)
        return view

    @classmethod
    def forget_failed(cls) -> None:
        """Forget a backward that raised, and so never reached its end."""
        cls.is_running &= _torch.in_backward()

    @classmethod
    def _begin(cls, _: Tensor) -> None:
        cls.is_running = True
        _torch.after_backward(lambda: setattr(cls, "is_running", False))


class LossScale:
    """A static or dynamic loss scale. Outside fp16 it is 1."""

    def __init__(self, config: Config) -> None:
        self.enabled = config.scales_loss
        self.dynamic = self.enabled and not config.loss_scale
        first = config.loss_scale or 2**config.initial_scale_power
        self.value = float(first if self.enabled else 1)
        self._config = config
        self._clean_steps = 0
        self._hysteresis = config.hysteresis

    def after_clean_step(self) -> None:
        if not self.dynamic:
            return
        self._clean_steps += 1
        grows = self._clean_steps >= self._config.loss_scale_window
        if grows:
            self.value, self._clean_steps = min(2 * self.value, _WIDEST), 0
        if grows or self._config.consecutive_hysteresis:
            self._hysteresis = self._config.hysteresis

    def after_overflow(self, cause: str) -> None:
        if not self.dynamic:
            return
        self._clean_steps = 0
        least = max(self._config.min_loss_scale, 1 / _WIDEST)
        if self._hysteresis > 1:
            self._hysteresis -= 1
        elif self.value > least:
            self.value = float(max(self.value / 2, least))
        else:
            raise LossScaleError(
                f"{cause}, and the loss scale is at its minimum ('min_loss_scale' is {least:g}). "
                "The step was skipped. Look for the cause in the data or the learning rate, or "
                "use bf16."
            )

    def state_dict(self) -> dict[str, Any]:
        counters = {"clean_steps": self._clean_steps, "hysteresis": self._hysteresis}
        return {"value": self.value, **counters}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load a dynamic scale's state. A static scale stays as the config has it."""
        if self.dynamic:
            self.value = float(state["value"])
            self._clean_steps, self._hysteresis = state["clean_steps"], state["hysteresis"]
