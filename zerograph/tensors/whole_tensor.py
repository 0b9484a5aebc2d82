"""`WholeTensor`, the class of a norm or any other whole result of sharded tensors alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate

from zerograph import _torch
from zerograph.tensors import history
from zerograph.tensors.ops import MAY_MOVE, Kind, classify

_AS_PLAIN = "__format__", "__repr__", "__reduce_ex__", "__deepcopy__"


class WholeTensor(Tensor):
    """A plain tensor that also has a replicated `DTensor`'s methods.

    So `clip_grad_norm_(...).full_tensor()` works, as scripts for FSDP2 expect.
    """

    placements = (Replicate(),)
    # A hash of the script's numbers that have gone into it, or `None` if plain tensors have too.
    # So a gradient that is clipped by it gets a history without a wait for the device.
    _known_history: int | None = 0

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
            # A device may be given as a number, which differs by rank.
            operands = args[:1] if op.name in MAY_MOVE else _torch.tree_leaves((args, kwargs))
            if op.name in MAY_MOVE and (result is args[0] or type(args[0]) is not WholeTensor):
                return result
            is_alike = op.kind not in (Kind.RANDOM, Kind.FACTORY)
            return mark_whole(result, operands, is_alike=is_alike)


def start_backward(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `backward` or `autograd.grad`, so that hooks still get the subclasses' behaviour."""
    # The first gradient has the class of the loss, and compiled graphs want a plain one.
    outputs = _torch.tree_map_only(WholeTensor, WholeTensor.full_tensor, args[0])
    return _torch.without_override(func)(outputs, *args[1:], **kwargs)


def mark_whole(result: Any, operands: Sequence[Any], *, is_alike: bool = True) -> Any:
    """Make the result's new tensors `WholeTensor`s, unless plain tensors were mixed in.

    Without `is_alike`, the result may differ between ranks that have the same operands.
    """
    plain = [operand for operand in operands if type(operand) in (Tensor, torch.nn.Parameter)]
    is_mixed = any(tensor.dim() for tensor in plain)
    terms = [t._known_history for t in operands if type(t) is WholeTensor and t._known_history != 0]
    terms += [history.value_of(number) for number in operands if type(number) in (int, float)]
    known = None if plain or None in terms or not is_alike else hash(tuple(terms)) if terms else 0
    for tensor in result if isinstance(result, tuple | list) else [result]:
        if type(tensor) is Tensor and not (is_mixed or any(tensor is other for other in plain)):
            tensor.__class__ = WholeTensor
        if type(tensor) is WholeTensor and known != 0:
            tensor._known_history = known
    return result


_torch.skip_frame_and_callees(WholeTensor.__torch_function__.__code__)
_torch.allow_foreach(WholeTensor)
