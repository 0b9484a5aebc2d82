"""The class of a frozen parameter that stage 0 stores in 16 bits, until it is edited.

A small update, such as a moving average's, would be rounded away there. So the first edit gives the
parameter its full precision back. At the other stages, `ShardedTensor` does that.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zerograph import _torch
from zerograph.state import lookup
from zerograph.tensors.ops import Kind, classify
from zerograph.tensors.whole_tensor import start_backward


def _torch_function(
    cls: type, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    kwargs = kwargs or {}
    if torch.compiler.is_dynamo_compiling():
        with _torch.without_torch_function():
            return func(*args, **kwargs)
    if any(hasattr(kind, "stands_in") or hasattr(kind, "is_sharded") for kind in types):
        return NotImplemented
    op = classify(func)
    if op.kind is Kind.BACKWARD:
        return start_backward(func, args, kwargs)
    with _torch.without_torch_function():
        if op.kind is Kind.ALIAS:
            alias = func(*args).as_subclass(_Alias)
            alias.parameter = getattr(args[0], "parameter", args[0])
            return alias
        if op.name in ("__reduce_ex__", "__deepcopy__", "__repr__") and cls is _Alias:
            return func(args[0].as_subclass(Tensor), *args[1:], **kwargs)
        is_copy = op.kind is Kind.SET_DATA or op.name == "copy_"
        if is_copy and getattr(args[1], "dtype", None) == args[0].dtype:
            return func(*args, **kwargs)
        writes = is_copy or (op.in_place and op.kind is not Kind.METADATA)
        for target in _torch.tree_leaves((args[:1] if writes else (), kwargs.get("out"))):
            _widen(target)
        return func(*args, **kwargs)


class NarrowedParameter(nn.Parameter):
    """A frozen parameter in 16 bits, which becomes a plain fp32 one when it is edited."""

    __torch_function__: Any = classmethod(_torch_function)


class _Alias(Tensor):
    """A narrowed parameter's `data`."""

    parameter: nn.Parameter
    __torch_function__: Any = classmethod(_torch_function)


CLASSES = NarrowedParameter, _Alias


def _widen(tensor: Any) -> None:
    parameter = tensor.parameter if isinstance(tensor, _Alias) else tensor
    if not isinstance(parameter, NarrowedParameter) or (sharded := lookup(parameter)) is None:
        return
    if _torch.same_storage(tensor, parameter):
        sharded.widen()
        tensor.data = parameter.data
        parameter.__class__ = nn.Parameter  # type: ignore[assignment]


_torch.skip_frame_and_callees(_torch_function.__code__)
_torch.allow_foreach(NarrowedParameter)
