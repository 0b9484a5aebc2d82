"""Sorts torch's functions by what they need of a sharded tensor.

A function that is not listed here gets whole tensors, which is always right. The lists only save
communication, or keep a result tied to the shards.
"""

import enum
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from zerograph import _torch


class Kind(enum.Enum):
    """What a function needs of its sharded operands."""

    METADATA = enum.auto()  # no values
    ALIAS = enum.auto()  # the same shard, outside autograd
    SET_DATA = enum.auto()
    BACKWARD = enum.auto()  # starts autograd, which calls the script's hooks
    VIEW = enum.auto()  # no values until the view is used
    POINTWISE = enum.auto()  # each rank's shard
    FOREACH = enum.auto()  # each rank's shards of lists of tensors
    REDUCTION = enum.auto()  # each rank's shard, and the exchange of one number
    FACTORY = enum.auto()  # the dtype and the device
    RANDOM = enum.auto()  # the whole shape, so that the draws are a plain tensor's
    OTHER = enum.auto()  # the whole tensor


class Op(NamedTuple):
    """A function's name, kind, and whether it writes to its first operand."""

    name: str
    kind: Kind
    in_place: bool = False


_METADATA = re.compile(
    r"is_(?!nonzero)\w+|size|stride|dim|dim_order|ndimension|numel|nelement|element_size"
    r"|untyped_storage|storage|_typed_storage|storage_offset|data_ptr|get_device|has_names"
    r"|requires_grad_|detach_|retain_grad|register_\w*hook|result_type|record_stream|sym_\w+"
    r"|_is_view|_is_zerotensor|_has_\w+|__len__|__hash__|__dir__|__setstate__"
)
_OPERATORS = re.compile(
    r"__[ri]?(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift)__"
    r"|__(eq|ne|lt|le|gt|ge|neg|pos|abs|invert)__"
)
# These functions work element by element, though their operators lack torch's tag for that.
_POINTWISE = re.compile(
    r"copy|fill|zero|constant|clone|contiguous|(zeros|ones|empty|full)_like|where"
    r"|masked_fill|isclose|isfinite|to|_to_copy|type_as|cpu|cuda|pin_memory|float|double|half"
    r"|bfloat16|long|int|short|char|byte|bool|multiply|divide|subtract|floor_divide|absolute"
    r"|negative|clip|square|greater(_equal)?|less(_equal)?|not_equal|eq|ne|lt|le|gt|ge"
)
_REDUCTIONS = re.compile(
    r"sum|mean|norm|linalg_norm|linalg_vector_norm|a?max|a?min|any|all|count_nonzero|_foreach_norm"
)
_RANDOM = re.compile(
    r"(normal|(kaiming_)?uniform|random|exponential|log_normal|cauchy|geometric)_|rand(n|int)?_like"
)
_NOT_BY_ELEMENT = torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded
_VIEW_ATTRIBUTES = "T", "mT", "H", "mH", "real", "imag"
_ATTRIBUTES = {
    ("__get__", "data"): Kind.ALIAS,
    ("__set__", "data"): Kind.SET_DATA,
    **{("__get__", name): Kind.VIEW for name in _VIEW_ATTRIBUTES},
}

# These methods read only the shape, the dtype or the device of their second operand.
TAKE_A_TEMPLATE = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})
# These methods may put their result on another device.
MAY_MOVE = frozenset({"to", "cpu", "cuda", "type_as"})
# These ops refuse operands of different dtypes, so a master takes the dtype of 16-bit activations.
NEED_ONE_DTYPE = re.compile(
    r"(bi)?linear\w*|(__r?)?matmul(__)?|(add|badd)?b?mm|(add)?mv|dot|einsum|tensordot|conv\w*"
    r"|(layer|group|rms)_norm|prelu"
)


@functools.cache
def classify(func: Callable[..., Any]) -> Op:
    """Classify a function, a tensor's method or attribute, or an ATen operator."""
    name = func.__name__.partition(".")[0]
    if name in ("__get__", "__set__", "__delete__"):
        owner = func.__self__  # type: ignore[attr-defined]
        attribute = getattr(owner, "__name__", "")
        return Op(attribute, _ATTRIBUTES.get((name, attribute), Kind.METADATA))
    if name.startswith("__"):
        in_place = name == "__setitem__" or bool(re.match("__i(?!n|t)", name))
    else:
        in_place = name.endswith("_")
    return Op(name, _kind(name), in_place)


def _kind(name: str) -> Kind:
    stem = name.removesuffix("_")
    if _METADATA.fullmatch(name):
        return Kind.METADATA
    if name in ("backward", "grad"):
        return Kind.BACKWARD
    if name in ("detach", "alias"):
        return Kind.ALIAS
    if name.startswith("new_"):
        return Kind.FACTORY
    if _RANDOM.fullmatch(name):
        return Kind.RANDOM
    if _REDUCTIONS.fullmatch(name):
        return Kind.REDUCTION
    if name.startswith(("_fused_", "_amp_foreach_")) and name.endswith("_"):
        return Kind.FOREACH
    if stem.startswith("_foreach_"):
        is_pointwise = _kind(stem.removeprefix("_foreach_")) is Kind.POINTWISE
        return Kind.FOREACH if is_pointwise else Kind.OTHER
    overloads = _torch.aten_overloads(stem)
    tags = {tag for overload in overloads for tag in overload.tags}
    is_tagged = torch.Tag.pointwise in tags and tags.isdisjoint(_NOT_BY_ELEMENT)
    if is_tagged or _POINTWISE.fullmatch(stem) or _OPERATORS.fullmatch(name):
        return Kind.POINTWISE
    if name == "__getitem__" or (name == stem and any(o.is_view for o in overloads)):
        return Kind.VIEW
    return Kind.OTHER
