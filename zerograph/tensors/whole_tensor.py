"""`WholeTensor`, the class of a norm or any other whole result of sharded tensors alone."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate

from zerograph import _torch
from zerograph.tensors.ops import Kind, classify

_AS_PLAIN = "__format__", "__repr__", "__reduce_ex__", "__deepcopy__"


class WholeTensor(Tensor):
    """A plain tensor that also has a replicated `DTensor`'s methods.

    So `clip_grad_norm_(...).full_tensor()` works, as scripts for FSDP2 expect.
    """

    placements = (Replicate(),)

    def full_tensor(self, **_: Any) -> Tensor:
        return self.as_subclass(Tensor)

    to_local = full_tensor

    def redistribute(self, *_: Any, **__: Any) -> Tensor:
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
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
        if op.name in _AS_PLAIN:
            return func(args[0].as_subclass(Tensor), *args[1:], **kwargs)
        with _torch.without_torch_function():
            result = func(*args, **kwargs)
            if op.kind is Kind.METADATA:
                return result
            return mark_whole(result, _torch.tree_leaves((args, kwargs)))


def start_backward(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `backward` or `autograd.grad`, so that hooks still get the subclasses' behaviour."""
    # The first gradient has the class of the loss, and compiled graphs want a plain one.
    outputs = _torch.tree_map_only(WholeTensor, WholeTensor.full_tensor, args[0])
    return _torch.without_override(func)(outputs, *args[1:], **kwargs)


def mark_whole(result: Any, operands: Iterable[Any]) -> Any:
    """Make the result's new tensors `WholeTensor`s, unless plain tensors were mixed in."""
    plain = [operand for operand in operands if type(operand) in (Tensor, torch.nn.Parameter)]
    if not any(tensor.dim() for tensor in plain):
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if type(tensor) is Tensor and not any(tensor is operand for operand in plain):
                tensor.__class__ = WholeTensor
    return result


_torch.skip_frame_and_callees(WholeTensor.__torch_function__.__code__)
_torch.allow_foreach(WholeTensor)
