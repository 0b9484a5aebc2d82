"""Plain data as JSON, with its tensors kept apart. Reading it back runs nothing from the file."""

import argparse
import base64
import dataclasses
import enum
import itertools
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from zerograph.errors import CheckpointError

_SEQUENCES: dict[str, Any] = {k.__name__.lower(): k for k in (tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_NAMES = {kind: name for name, kind in (_SEQUENCES | _MAPPINGS).items()} | {defaultdict: "dict"}


def encode(value: Any, place: str, keep: Callable[[Tensor], str]) -> Any:
    """Turn a value into JSON data. `keep` stores each tensor, and errors name `place`."""
    name = _NAMES.get(type(value))
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if type(value) is list or name in _SEQUENCES:
        items = [encode(item, f"{place}[{i}]", keep) for i, item in enumerate(value)]
        return items if name is None else {name: items}
    if name in _MAPPINGS:
        pairs = (((key, item), f"{place}[{key!r}]") for key, item in value.items())
        return {name: [[encode(part, where, keep) for part in pair] for pair, where in pairs]}
    if isinstance(value, Tensor) and not isinstance(value, DTensor) and not value.is_sparse:
        return {"tensor": keep(value.detach())}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        shape = value.shape if isinstance(value, np.ndarray) else None
        return {"numpy": [value.dtype.str, shape, encode(value.tobytes(), place, keep)]}
    if type(value) is argparse.Namespace:
        return {"namespace": encode(vars(value), place, keep)}
    if type(value) is SimpleNamespace:
        return {"namespace": encode(OrderedDict(vars(value)), place, keep)}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, PurePath):
        return {"path": str(value)}
    if isinstance(value, torch.dtype):
        return {"dtype": name_of(value)}
    raise CheckpointError(
        f"{place} is a {type(value).__name__}, and loading one could run code. Turn it into "
        "numbers, strings, lists, dicts, whole tensors or arrays."
    )


def simplified(value: Any) -> Any:
    """Turn a client's own containers, enums and dataclasses into what `encode` takes.

    Any other object stays as it is, for `encode` to refuse.
    """
    if isinstance(value, enum.Enum):
        return simplified(value.value)
    if isinstance(value, bool | bytes | torch.Size):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return value if value.dtype.kind in "biufc" else simplified(value.tolist())
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    for namespace in (argparse.Namespace, SimpleNamespace):
        if isinstance(value, namespace):
            return namespace(**simplified(vars(value)))
    if isinstance(value, Mapping):
        items = {simplified(key): simplified(item) for key, item in value.items()}
        return _MAPPINGS[_NAMES.get(type(value), "dict")](items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
        # `__post_init__` may have added attributes that are no fields.
        return simplified(fields | getattr(value, "__dict__", {}))
    if isinstance(value, Sequence | Set):
        kind = next((kind for kind in (tuple, set, frozenset) if isinstance(value, kind)), list)
        return kind(map(simplified, value))
    return value


def decode(value: Any, fetch: Callable[[str], Tensor]) -> Any:
    """Rebuild the value that `encode` was given."""
    if isinstance(value, list):
        return [decode(item, fetch) for item in value]
    if not isinstance(value, dict):
        return value
    ((name, content),) = value.items()
    if name in _SEQUENCES:
        return _SEQUENCES[name](decode(content, fetch))
    if name in _MAPPINGS:
        return _MAPPINGS[name](dict(decode(content, fetch)))
    if name == "numpy":
        dtype, shape, data = content
        flat = np.frombuffer(decode(data, fetch), dtype)
        return flat[0] if shape is None else flat.reshape(shape).copy()
    if name == "namespace":
        kind = SimpleNamespace if "ordered" in content else argparse.Namespace
        return kind(**decode(content, fetch))
    readers: dict[str, Callable[[str], Any]] = {
        "tensor": fetch,
        "dtype": dtype_named,
        "device": torch.device,
        "float": float,
        "bytes": base64.b64decode,
        "path": Path,
    }
    return readers[name](content)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"This torch has no dtype '{name}'. Load it with a later one.")
    return dtype


_DEEPEST = 200
# Counted with their repeats, there may be this many values, or this many for each that is stored.
_MOST_VALUES, _MOST_REPEATS = 2**22, 16
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


def require_bounded(root: Any, name: str, *holders: type) -> None:
    """Raise for data that is nested too deep, or repeats its parts too often.

    A pickle, like a Python object, can hold one list many times. 40 lists that each hold the next
    one twice take a few bytes, and stand for 10^12 values to whatever walks them.

    The attributes of namespaces, dataclasses and the `holders` count as their parts.
    """
    holders += (argparse.Namespace, SimpleNamespace)
    # Each container is kept with its size, so that its id is not used again.
    sizes: dict[int, tuple[int, Any]] = {}
    stored = 0

    def parts_of(value: Any) -> Iterable[Any]:
        if isinstance(value, Mapping):
            return itertools.chain(value, value.values())
        if isinstance(value, list | tuple | set | frozenset | deque):
            return value
        if isinstance(value, holders) or dataclasses.is_dataclass(type(value)):
            return getattr(value, "__dict__", {}).values()
        return ()

    def size_of(value: Any, depth: int) -> int:
        nonlocal stored
        if id(value) not in sizes:
            if depth > _DEEPEST:
                raise CheckpointError(f"{name} is nested over {_DEEPEST} deep. Flatten its data.")
            sizes[id(value)], size = (1, value), 1
            for part in parts_of(value):
                stored += 1
                size += 1 if type(part) in _SCALARS else size_of(part, depth + 1)
            sizes[id(value)] = size, value
        return sizes[id(value)][0]

    if (size := size_of(root, 1)) > max(_MOST_VALUES, _MOST_REPEATS * stored):
        raise CheckpointError(
            f"{name} repeats its containers so often that {stored:,} values stand for {size:,}. "
            f"The limit is {_MOST_VALUES:,}, or {_MOST_REPEATS} times those that it has. "
            "Save the data without those repeats."
        )
