"""Parameters from before `compile`, which optimizers and scripts may still hold.

torch cannot turn a `Parameter` into a `DTensor` in place. So the old object gives up its
memory and passes everything on to its successor.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zerograph import _torch
from zerograph.compiler.entry import eager_view
from zerograph.compiler.owner import Owner


class RetiredParameter(nn.Parameter):
    """Stands for the parameter that replaced it."""

    successor: nn.Parameter
    owner: weakref.ref[Owner]
    param: int

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = _torch.tree_map_only(cls, _current, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        """Never called. Its presence keeps Dynamo from taking this for a tensor input."""
        return NotImplemented


@torch.compiler.disable
def _current(retired: RetiredParameter) -> Tensor:
    owner = retired.owner()
    return (
        retired.successor if owner is None else eager_view(owner, retired.param, retired.successor)
    )


def hand_down(old: nn.Parameter, new: nn.Parameter) -> None:
    """Move a parameter's attributes and hooks to its successor, and free its memory."""
    vars(new).update(vars(old))
    before, after = _torch.gradient_hooks(old)
    for hook in before:
        new.register_hook(hook)
    for hook in after:
        new.register_post_accumulate_grad_hook(hook)
    old.data = old.new_empty(0)


def retire(old: nn.Parameter, owner: Owner, param: int) -> None:
    """Make `old` stand for the owner's parameter."""
    vars(old).update(successor=owner.params[param], owner=weakref.ref(owner), param=param)
    old.__class__ = RetiredParameter
