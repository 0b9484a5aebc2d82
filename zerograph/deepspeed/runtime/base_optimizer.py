"""The optimizer that `initialize` returns."""

from types import SimpleNamespace
from typing import Any

import zerograph
from zerograph.capture.lookup import unwrapped


class DeepSpeedOptimizer(zerograph.Optimizer):
    """A `zerograph.Optimizer` with the members of DeepSpeed's optimizers that scripts use."""

    @property
    def loss_scaler(self) -> Any:
        """A view of the loss scale's state."""
        scale = self._scale
        return SimpleNamespace(cur_scale=scale.value, loss_scale=scale.value, dynamic=scale.dynamic)

    @property
    def dynamic_loss_scale(self) -> bool:
        return self._scale.dynamic

    @property
    def parameter_offload(self) -> Any:
        """The hooks that TRL removes while it generates, and adds again. There are none here."""
        return SimpleNamespace(
            module=unwrapped(self._model),
            forward_hooks=[],
            backward_hooks=[],
            _register_deepspeed_module=lambda module: None,
        )

    def offload_states(
        self,
        include: Any = None,
        device: Any = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """As `zerograph.offload_states`."""
        if getattr(device, "value", device) != "none":
            zerograph.offload_states(self._model, include, device)

    def reload_states(self, non_blocking: bool = False) -> None:
        zerograph.reload_states(self._model)
