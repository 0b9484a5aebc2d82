"""Finds the `ZeroState` or the `ShardedParam` behind what a user passes in.

That may be a parameter from before `compile`, which optimizers and scripts can still hold. torch
cannot turn a `Parameter` into a `DTensor` in place, so the old object frees its memory and passes
every operation on to its successor.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from zerograph import _torch
from zerograph.capture.module_state import eager_view
from zerograph.capture.modules import module_state_of
from zerograph.errors import UnsupportedError
from zerograph.sharded_param import ShardedParam
from zerograph.state import ZeroState, lookup


class RetiredParameter(nn.Parameter):
    """Stands for the parameter that replaced it."""

    successor: nn.Parameter
    stands_in = True

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _call_with_successors(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        """Never called. Its presence keeps Dynamo from taking this for a tensor input."""
        return NotImplemented


@torch.compiler.disable
def _call_with_successors(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = _torch.tree_map_only(RetiredParameter, _current, (args, kwargs))
    return func(*args, **kwargs)


def _current(retired: RetiredParameter) -> Tensor:
    successor = current(retired)
    sharded = lookup(successor)
    return (
        successor if sharded is None else eager_view(sharded.zero_state, sharded.index, successor)
    )


def current(parameter: nn.Parameter) -> nn.Parameter:
    """The parameter that stands in this one's place by now, which may be itself."""
    while isinstance(parameter, RetiredParameter):
        parameter = parameter.successor
    return parameter


def replace_retired(modules: Iterable[nn.Module]) -> None:
    """Put the successors into the modules' tables."""
    for module in modules:
        table = _torch.own_parameters(module)
        table.update({name: current(old) for name, old in table.items()})


def retire(old: nn.Parameter, new: nn.Parameter) -> None:
    """Move a parameter's attributes and hooks to its successor, free it, and make it stand in."""
    vars(new).update(vars(old))
    before, after = _torch.gradient_hooks(old)
    for hook in before:
        new.register_hook(hook)
    for hook in after:
        new.register_post_accumulate_grad_hook(hook)
    if not _torch.has_own_dispatch(old):
        old.data = old.new_empty(0)
    vars(old).update(successor=new)
    old.__class__ = RetiredParameter


class Wrapper(nn.Module):
    """A module that may be passed wherever the compiled model in it goes."""

    module: nn.Module


def unwrapped(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, Wrapper) else model


def zero_state_of(model: nn.Module, *, provisional: bool = False) -> ZeroState:
    """Return the model's state, after compiling it again if its parameters have changed.

    With `provisional`, the state that `Init` has given the model will do.
    """
    module_state = module_state_of(unwrapped(model), provisional=provisional)
    if module_state is None:
        raise UnsupportedError(
            f"This {type(model).__name__} is not compiled. Call zerograph.compile on it first."
        )
    zero_state = module_state.zero_state
    if not zero_state.in_forward and module_state.parameter_guard.catch_up(zero_state):
        return zero_state_of(model, provisional=provisional)
    return zero_state


def require_sharded(parameter: Tensor) -> ShardedParam:
    """Find the `ShardedParam` of a parameter that a user passed in, or raise."""
    if (sharded := lookup(current(parameter))) is not None:  # type: ignore[arg-type]
        return sharded
    raise UnsupportedError(
        f"This {type(parameter).__name__} is no parameter of a compiled model. Pass one of "
        "model.parameters(), after initialize or zerograph.compile."
    )
