"""The gradient checkpointing of transformers and diffusers, whose place a memory plan takes.

Under a memory limit a model keeps its flag, and its modules' classes skip the checkpoints. So no
state changes between forwards, on which micro-batches or a recomputation could disagree.
"""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from zerograph import _torch

_FUNCTION = "_gradient_checkpointing_func"
# The arguments with which a caller asks for a cache, or passes one.
_CACHE_ARGUMENTS = "use_cache", "cache", "past_key_values", "cache_params"

_planned: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def restore(subclass: type) -> None:
    """Run the `__init_subclass__` of transformers' layers, which compiled classes suppress.

    It wraps the forward of each subclass, and only the outermost wrapper checkpoints. Without one,
    the results would be right and all activations saved.
    """
    module = sys.modules.get("transformers.modeling_layers")
    layer = getattr(module, "GradientCheckpointingLayer", None)
    # Older releases checkpoint in `__call__`, and have no hook.
    if layer in subclass.__mro__ and (hook := vars(layer).get("__init_subclass__")):
        hook.__func__(subclass)


def set_planned(model: nn.Module, blocks: Iterable[nn.Module]) -> None:
    """Note which of a model's blocks the plan recomputes. The others keep their checkpoints."""
    _planned.difference_update(model.modules())
    _planned.update(blocks)


def take_over(subclass: Any) -> None:
    """Change the class that a module has under a memory limit."""
    setattr(subclass, _FUNCTION, property(_get_function, _set_function))
    # A layer may take `use_cache` too, but only a model builds a cache.
    if any(kind.__name__ == "PreTrainedModel" for kind in subclass.__mro__):
        parameters = inspect.signature(subclass.forward).parameters
        if "use_cache" in parameters:
            names = [n for n, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
            subclass.forward = _without_default_cache(subclass.forward, names[1:])


def _get_function(owner: Any) -> Any:
    own = owner.__dict__[_FUNCTION] if _FUNCTION in owner.__dict__ else owner.__getattr__(_FUNCTION)
    # A block that is traced with its caller is no region, and the script sees its own function.
    if torch.compiler.is_compiling() or not owner._zerograph.zero_state.in_forward:
        return own
    return functools.partial(_checkpoint_unless_planned, owner, own)


def _set_function(owner: nn.Module, function: Any) -> None:
    vars(owner)[_FUNCTION] = function


def _checkpoint_unless_planned(
    owner: nn.Module, checkpoint: Any, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    # diffusers passes the block, remote code its `__call__`, and transformers the owner's forward.
    block = function if isinstance(function, nn.Module) else getattr(function, "__self__", owner)
    # Inside a checkpoint of the script's, the plan recomputes nothing.
    if block in _planned and not _torch.in_checkpoint():
        return function(*args, **kwargs)
    return checkpoint(function, *args, **kwargs)


def _without_default_cache(forward: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    """Wrap a model's forward, so that training builds no KV cache that nobody has asked for."""

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.training and torch.is_grad_enabled() and "use_cache" not in names[: len(args)]:
            given = {**dict(zip(names[: len(args)], args[: len(names)], strict=True)), **kwargs}
            # Without a cache, transformers would take such positions for packed sequences.
            may_pack = given.get("position_ids") is not None and given.get("attention_mask") is None
            if not may_pack and all(given.get(name) is None for name in _CACHE_ARGUMENTS):
                kwargs["use_cache"] = False
        return forward(self, *args, **kwargs)

    _torch.skip_frame(wrapper.__code__)
    return functools.wraps(forward)(wrapper)


# After a graph break these functions run as plain Python, and are no frames to compile.
_torch.skip_frame(_get_function.__code__)
_torch.skip_frame(_checkpoint_unless_planned.__code__)
