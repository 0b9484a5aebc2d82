"""Refuses data that would take without end to read or write.

A pickle, like a Python object, can hold one list many times. 40 lists that each hold the next one
twice take a few bytes, and stand for 10^12 values to whatever walks them.
"""

import argparse
import dataclasses
import itertools
import types
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from zerograph.errors import CheckpointError

_DEEPEST = 200
# Counted with their repeats, there may be this many values, or this many for each that is stored.
_MOST_VALUES, _MOST_REPEATS = 2**22, 16
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


def require_bounded(root: Any, name: str, *holders: type) -> None:
    """Raise for data that is nested too deep, or repeats its parts too often.

    The attributes of namespaces, dataclasses and the `holders` count as their parts.
    """
    holders += (argparse.Namespace, types.SimpleNamespace)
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
