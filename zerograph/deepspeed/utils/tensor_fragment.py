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


def safe_get_full_fp32_param(param: Tensor) -> Tensor:
    fragment = _Fragment(param)
    fragment.assert_same_across_ranks("safe_get_full_fp32_param", fragment.master)
    return fragment.whole(fragment.master)


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """Return the mean gradient, or inside a coalescing block this rank's own unreduced sum."""
    fragment = _Fragment(param)
    if (unreduced := fragment.unreduced()) is not None:
        return _widened(unreduced)
    gradient = fragment.gradient()
    fragment.assert_same_across_ranks("safe_get_full_grad", gradient)
    return None if gradient is None else fragment.whole(gradient)


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Any:
    """`None` before the parameter's first step. A counter such as `step` comes as it is."""
    fragment = _Fragment(param)
    value = fragment.state(optim_state_key)
    fragment.assert_same_across_ranks(
        f"safe_get_full_optimizer_state of '{optim_state_key}'", value
    )
    return (
        fragment.whole(value) if is_elementwise(optim_state_key, value, fragment.master) else value
    )


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    """Overwrite the master, and so the weight that the next forward computes with."""
    fragment = _Fragment(param)
    fragment.write(fragment.master, fragment.rows_of(value), value)


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    """Inside a coalescing block it sets this rank's own unreduced sum."""
    fragment = _Fragment(param)
    rows = fragment.rows_of(value)
    if (unreduced := fragment.unreduced()) is not None:
        unreduced.copy_(value.detach())
    else:
        fragment.write(fragment.new_gradient(), rows, value)


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    fragment = _Fragment(param)
    fragment.write(fragment.moment(optim_state_key), fragment.rows_of(value))


def safe_get_local_fp32_param(param: Tensor) -> Tensor | None:
    return _flat(_Fragment(param).master)


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    """Return the gradient's shard. That is collective if its reduction was postponed."""
    return _flat(_Fragment(param).gradient())


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    return _flat(_Fragment(param).state(optim_state_key))


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    fragment = _Fragment(param)
    fragment.write(fragment.master, fragment.as_rows(value))


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    fragment = _Fragment(param)
    rows = fragment.as_rows(value)
    fragment.write(fragment.new_gradient(), rows)


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    fragment = _Fragment(param)
    fragment.write(fragment.moment(optim_state_key), fragment.as_rows(value))


class _Fragment:
    """This rank's fragment of a parameter, as DeepSpeed calls it, with its gradient and state."""

    def __init__(self, parameter: Tensor) -> None:
        self.sharded = sharded = require_sharded(parameter)
        self.zero_state, self.master, self.spec = sharded.zero_state, sharded.master, sharded.spec

    def assert_same_across_ranks(self, doing: str, found: Any) -> None:
        facts = {
            "The model": f"number {self.zero_state.communicator.model}",
            "The parameter": f"'{self.spec.name}'",
            "What is asked for": "missing" if found is None else "there",
        }
        self.zero_state.assert_same_across_ranks(doing, facts)

    def whole(self, tensor: Tensor) -> Tensor:
        return _widened(self.zero_state.sharder.whole(tensor, self.spec))

    def gradient(self) -> Tensor | None:
        unreduced = self.sharded.unreduced_grad
        return self.master.grad if unreduced is None else unreduced.finished()

    def new_gradient(self) -> Tensor:
        """Put an uninitialised gradient in the place of `p.grad` and its postponed sums."""
        self.master.grad = self.sharded.new_gradient()
        return self.master.grad

    def unreduced(self) -> Tensor | None:
        """This rank's sum, inside a coalescing block."""
        gradient = self.sharded.unreduced_grad
        if not self.zero_state.coalescing or self.master.grad is None:
            return None
        if gradient is not None and gradient.local is not None:
            return gradient.local
        if self.zero_state.has_budget:
            raise UnsupportedError(
                f"The gradient of '{self.spec.name}' is reduced already, since 'memory_budget' has "
                "no room to postpone it, so this rank's own is gone. Use it after the coalescing "
                "block, or raise the budget."
            )
        return None

    def state(self, key: str) -> Any:
        self.zero_state.fold_states()
        states = (optimizer.state.get(self.master) for optimizer in self.zero_state.optimizers)
        state = next(filter(None, states), None)
        if state is not None and key not in state:
            raise UnsupportedError(
                f"The optimizer has no '{key}' for '{self.spec.name}'. Ask for one of {[*state]}."
            )
        return None if state is None else state[key]

    def moment(self, key: str) -> Tensor:
        value = self.state(key)
        if not is_elementwise(key, value, self.master):
            raise UnsupportedError(
                f"The optimizer has no '{key}' in the shape of '{self.spec.name}'. Set a moment "
                "such as 'exp_avg', after the first step."
            )
        return value  # type: ignore[no-any-return]

    def rows_of(self, value: Tensor) -> Tensor:
        self._require_shape(value, self.spec.full_shape)
        if isinstance(value, DTensor):
            return _torch.local_tensor(self.zero_state.reshard(self.sharded.index, value))
        return self.spec.shard_of(value, self.zero_state.rank)

    def as_rows(self, value: Tensor) -> Tensor:
        own = _torch.local_tensor(self.master)
        self._require_shape(value.flatten(), (own.numel(),))
        return value.reshape(own.shape)

    def write(self, tensor: Tensor, rows: Tensor, whole: Tensor | None = None) -> None:
        """Overwrite this rank's rows. The ranks will compare the `whole` value that they are of."""
        if whole is not None and isinstance(tensor, ShardedTensor):
            history.set_to(tensor, whole)
        with torch.no_grad():
            _torch.local_tensor(tensor).copy_(rows)
        torch.autograd.graph.increment_version(tensor)

    def _require_shape(self, value: Tensor, shape: tuple[int, ...]) -> None:
        if tuple(value.shape) != shape:
            raise UnsupportedError(
                f"The value for '{self.spec.name}' has shape {tuple(value.shape)}. "
                f"Pass one of shape {shape}."
            )


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _flat(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else _widened(_torch.local_tensor(tensor)).flatten()
