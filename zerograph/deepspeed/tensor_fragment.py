"""Reads and writes one parameter's master, gradient and optimizer state.

The `full` getters are collective, and return a copy in fp32 and the full shape. A setter takes
the same value on all ranks. The `local` ones deal in this rank's shard, flattened. As in DeepSpeed,
an fp16 gradient still has the loss scale on it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.capture.lookup import require_sharded
from zerograph.errors import UnsupportedError
from zerograph.optim.update import is_elementwise
from zerograph.tensors import history
from zerograph.tensors.sharded_tensor import ShardedTensor


def safe_get_full_fp32_param(param: Tensor) -> Any:
    return _Fragment(param, "fp32_param").get_full()


def safe_get_full_grad(param: Tensor) -> Any:
    """Return the mean gradient, or inside a coalescing block this rank's own unreduced sum."""
    return _Fragment(param, "grad").get_full()


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Any:
    """Return `None` before the parameter's first step. A counter such as `step` comes as it is."""
    return _Fragment(param, "optimizer_state", optim_state_key).get_full()


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    """Overwrite the master, and so the weight that the next forward computes with."""
    _Fragment(param, "fp32_param").set_full(value)


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    """Inside a coalescing block it sets this rank's own unreduced sum."""
    _Fragment(param, "grad").set_full(value)


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _Fragment(param, "optimizer_state", optim_state_key).set_full(value)


def safe_get_local_fp32_param(param: Tensor) -> Tensor | None:
    return _Fragment(param, "fp32_param").get_local()


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    """Return the gradient's shard. That is collective if its reduction was postponed."""
    return _Fragment(param, "grad").get_local()


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    return _Fragment(param, "optimizer_state", optim_state_key).get_local()


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    _Fragment(param, "fp32_param").set_local(value)


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    _Fragment(param, "grad").set_local(value)


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _Fragment(param, "optimizer_state", optim_state_key).set_local(value)


class _Fragment:
    """This rank's shard of a master, of its gradient, or of its optimizer state under `key`."""

    def __init__(self, parameter: Tensor, kind: str, key: str = "") -> None:
        self.kind, self.key = kind, key
        self.sharded = sharded = require_sharded(parameter)
        self.zero_state, self.master, self.spec = sharded.zero_state, sharded.master, sharded.spec

    def get_full(self) -> Any:
        if (unreduced := self._unreduced()) is not None:
            return _widened(unreduced)
        value = self._value()
        facts = {
            "The model": f"number {self.zero_state.communicator.model}",
            "The parameter": f"'{self.spec.name}'",
            "What is asked for": "missing" if value is None else "there",
        }
        doing = f"safe_get_full_{self.kind}" + (f" of '{self.key}'" if self.key else "")
        self.zero_state.assert_same_across_ranks(doing, facts)
        if not is_elementwise(self.key, value, self.master):
            return value
        return _widened(self.zero_state.sharder.whole(value, self.spec))

    def get_local(self) -> Tensor | None:
        value = self._value()
        return None if value is None else _widened(_torch.local_tensor(value)).flatten()

    def set_full(self, value: Tensor) -> None:
        self._require_shape(value, self.spec.full_shape)
        if (unreduced := self._unreduced()) is not None:
            unreduced.copy_(value.detach())
        elif isinstance(value, DTensor):
            shard = _torch.local_tensor(self.zero_state.reshard(self.sharded.index, value))
            self._write(shard, value)
        else:
            self._write(self.spec.shard_of(value, self.zero_state.rank), value)

    def set_local(self, value: Tensor) -> None:
        own = _torch.local_tensor(self.master)
        self._require_shape(value.flatten(), (own.numel(),))
        self._write(value.reshape(own.shape), None)

    def _value(self) -> Any:
        if self.kind == "fp32_param":
            return self.master
        if self.kind == "grad":
            unreduced = self.sharded.unreduced_grad
            return self.master.grad if unreduced is None else unreduced.finished()
        self.zero_state.fold_states()
        states = (optimizer.state.get(self.master) for optimizer in self.zero_state.optimizers)
        if (state := next(filter(None, states), None)) is not None and self.key not in state:
            raise UnsupportedError(
                f"The optimizer has no '{self.key}' for '{self.spec.name}'. "
                f"Ask for one of {[*state]}."
            )
        return state and state[self.key]

    def _write(self, shard: Tensor, whole: Tensor | None) -> None:
        """Overwrite this rank's shard. The ranks will compare the `whole` value that it is of."""
        if self.kind == "grad":
            # An uninitialised gradient takes the place of `p.grad` and its postponed sums.
            self.master.grad = self.sharded.new_gradient()
            tensor = self.master.grad
        elif not is_elementwise(self.key, tensor := self._value(), self.master):
            raise UnsupportedError(
                f"The optimizer has no '{self.key}' in the shape of '{self.spec.name}'. Set a "
                "moment such as 'exp_avg', after the first step."
            )
        if whole is not None and not self.key and isinstance(tensor, ShardedTensor):
            history.set_to(tensor, whole)
        with torch.no_grad():
            _torch.local_tensor(tensor).copy_(shard)
        torch.autograd.graph.increment_version(tensor)

    def _unreduced(self) -> Tensor | None:
        """Return this rank's own sum of gradients, if that is asked for in a coalescing block."""
        if self.kind != "grad" or not self.zero_state.coalescing or self.master.grad is None:
            return None
        if (gradient := self.sharded.unreduced_grad) is not None and gradient.local is not None:
            return gradient.local
        if self.zero_state.has_budget:
            raise UnsupportedError(
                f"The gradient of '{self.spec.name}' is reduced already, since 'memory_budget' has "
                "no room to postpone it, so this rank's own is gone. Use it after the coalescing "
                "block, or raise the budget."
            )
        return None

    def _require_shape(self, value: Tensor, shape: tuple[int, ...]) -> None:
        if tuple(value.shape) != shape:
            raise UnsupportedError(
                f"The value for '{self.spec.name}' has shape {tuple(value.shape)}. "
                f"Pass one of shape {shape}."
            )


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)
