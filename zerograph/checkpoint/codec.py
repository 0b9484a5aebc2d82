"""Plain data as JSON, with its tensors kept apart. Reading it back runs nothing from the file."""

import argparse
import base64
import dataclasses
import enum
import math
import warnings
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from zerograph.errors import CheckpointError

_SEQUENCES: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_LEAVES = bool, bytes, PurePath, Tensor, torch.Size, torch.device, torch.dtype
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
        data = encode(value.tobytes(), place, keep)
        return {
            "numpy": [value.dtype.str, value.shape if isinstance(value, np.ndarray) else None, data]
        }
    if type(value) is argparse.Namespace:
        return {"namespace": encode(vars(value), place, keep)}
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


def simplified(value: Any, place: str) -> Any:
    """Turn a client's own containers, enums and dataclasses into what `encode` takes.

    Any other object becomes `None` with a warning, since it is no reason to lose a checkpoint.
    """
    if isinstance(value, enum.Enum):
        return simplified(value.value, place)
    if value is None or isinstance(value, _LEAVES):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return value if value.dtype.kind in "biufc" else simplified(value.tolist(), place)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, argparse.Namespace):
        return argparse.Namespace(**simplified(vars(value), place))
    if isinstance(value, Mapping):
        items = {simplified(k, place): simplified(v, f"{place}[{k!r}]") for k, v in value.items()}
        return _MAPPINGS[_NAMES.get(type(value), "dict")](items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return simplified({name: getattr(value, name, None) for name in names}, place)
    if isinstance(value, Sequence | Set):
        kind = next((kind for kind in (tuple, set, frozenset) if isinstance(value, kind)), list)
        return kind(simplified(item, f"{place}[{i}]") for i, item in enumerate(value))
    warnings.warn(
        f"{place} is a {type(value).__name__}. Loading one could run code, so None is saved.",
        stacklevel=2,
    )
    return None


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
        return argparse.Namespace(**decode(content, fetch))
    readers = {
        "tensor": fetch,
        "dtype": dtype_named,
        "device": torch.device,
        "float": float,
        "bytes": base64.b64decode,
        "path": Path,
    }
    reader: Any = readers[name]
    return reader(content)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"This torch has no dtype '{name}'. Load it with a later one.")
    return dtype
