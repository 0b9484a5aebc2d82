"""The subclasses of plain tensors: whole results of sharded ones, and stage 0's frozen weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Replicate

from zerograph import _torch
from zerograph.state import lookup
from zerograph.tensors import history
from zerograph.tensors.ops import MAY_MOVE, Kind, Op, classify

Function = Callable[..., Any]

_AS_PLAIN = "__format__", "__repr__", "__reduce_ex__", "__deepcopy__"


def _torch_function(
    cls: type, func: Function, types: Any, args: Any = (), kwargs: Any = None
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
    if op.name in _AS_PLAIN and not issubclass(cls, NarrowedParameter):
        return func(args[0].as_subclass(Tensor), *args[1:], **kwargs)
    with _torch.without_torch_function():
        run = _run_on_whole if issubclass(cls, WholeTensor) else _run_on_narrowed
        return run(func, op, args, kwargs)


class WholeTensor(Tensor):
    """A norm or any other whole result of sharded tensors alone.

    It is a plain tensor that also has a replicated `DTensor`'s methods. So
    `clip_grad_norm_(...).full_tensor()` works, as scripts for FSDP2 expect.
    """

    placements = (Replicate(),)
    # A hash of the script's numbers that have gone into it, or `None` if plain tensors have too.
    # So a gradient that is clipped by it gets a history without a wait for the device.
    _known_history: int | None = 0
    __torch_function__: Any = classmethod(_torch_function)

    def full_tensor(self, **_: Any) -> Tensor:
        return self.as_subclass(Tensor)

    to_local = full_tensor

    def redistribute(self, *_: Any, **__: Any) -> Tensor:
        return self


def _run_on_whole(func: Function, op: Op, args: Any, kwargs: Any) -> Any:
    result, may_move = func(*args, **kwargs), op.name in MAY_MOVE
    is_unchanged = may_move and (result is args[0] or type(args[0]) is not WholeTensor)
    if op.kind is Kind.METADATA or is_unchanged:
        return result
    # A device may be given as a number, which differs by rank.
    operands = args[:1] if may_move else _torch.tree_leaves((args, kwargs))
    return mark_whole(result, operands, is_alike=op.kind not in (Kind.RANDOM, Kind.FACTORY))


def start_backward(func: Function, args: Any, kwargs: Any) -> Any:
    """Call `backward` or `autograd.grad`, so that hooks still get the subclasses' behaviour."""
    # The first gradient has the class of the loss, and compiled graphs want a plain one.
    outputs = _torch.tree_map_only(WholeTensor, WholeTensor.full_tensor, args[0])
    return _torch.without_override(func)(outputs, *args[1:], **kwargs)


def mark_whole(result: Any, operands: Sequence[Any], *, is_alike: bool = True) -> Any:
    """Make the result's new tensors `WholeTensor`s, unless plain tensors were mixed in.

    Without `is_alike`, the result may differ between ranks that have the same operands.
    """
    plain = [operand for operand in operands if type(operand) in (Tensor, nn.Parameter)]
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


class NarrowedParameter(nn.Parameter):
    """A frozen parameter that stage 0 stores in 16 bits, until it is edited.

    A small update, such as a moving average's, would be rounded away there. So the first edit makes
    it a plain fp32 parameter again. At the other stages, `ShardedTensor` does that.
    """

    __torch_function__: Any = classmethod(_torch_function)


class _Alias(Tensor):
    """A narrowed parameter's `data`."""

    parameter: nn.Parameter
    __torch_function__: Any = classmethod(_torch_function)


def _run_on_narrowed(func: Function, op: Op, args: Any, kwargs: Any) -> Any:
    if op.kind is Kind.ALIAS:
        alias = func(*args).as_subclass(_Alias)
        alias.parameter = getattr(args[0], "parameter", args[0])
        return alias
    is_copy = op.kind is Kind.SET_DATA or op.name == "copy_"
    if is_copy and getattr(args[1], "dtype", None) == args[0].dtype:
        return func(*args, **kwargs)
    writes = is_copy or (op.in_place and op.kind is not Kind.METADATA)
    for target in _torch.tree_leaves((args[:1] if writes else (), kwargs.get("out"))):
        parameter = target.parameter if isinstance(target, _Alias) else target
        sharded = lookup(parameter) if isinstance(parameter, NarrowedParameter) else None
        if sharded is not None and _torch.same_storage(target, parameter):
            sharded.widen()
            target.data = parameter.data
            parameter.__class__ = nn.Parameter
    return func(*args, **kwargs)


CLASSES = WholeTensor, NarrowedParameter, _Alias

_torch.skip_frame_and_callees(_torch_function.__code__)
_torch.allow_foreach(WholeTensor, NarrowedParameter)
