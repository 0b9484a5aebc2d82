"""Single values as people write them. A parser that refuses one says what it expects."""

import difflib
import math
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

Parser = Callable[[Any], Any]

_DTYPES = {
    "fp32": ("fp32", "float32", "float"),
    "bf16": ("bf16", "bfloat16", "bfp16"),
    "fp16": ("fp16", "float16", "half"),
}


class Expected(Exception):
    """A parser refuses a value. The message completes 'Set it to ...'."""


def word(value: Any) -> str:
    """Write a scalar in lower case. Hjson leaves the comma on one that is not in quotes."""
    return str(value).strip().removesuffix(",").lower()


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and word(value) == "auto"


def is_unset(value: Any) -> bool:
    """Whether the value leaves its key at the default."""
    return value is None or is_auto(value)


def flag(value: Any) -> bool:
    if word(value) in ("true", "yes", "on", "1", "1.0"):
        return True
    if word(value) in ("false", "no", "off", "0", "0.0"):
        return False
    raise Expected("true or false")


def is_on(value: Any) -> bool:
    """Read a switch that is off by default."""
    return not is_unset(value) and flag(value)


def number(value: Any) -> float:
    try:
        parsed = float(word(value))
    except ValueError:
        raise Expected("a number") from None
    if math.isnan(parsed):
        raise Expected("a number")
    return parsed


def integer(value: Any) -> int:
    if not number(value).is_integer():
        raise Expected("a whole number")
    return int(number(value))


def count(value: Any) -> int:
    if number(value) < 0 or not number(value).is_integer():
        raise Expected("a whole number, 0 or more")
    return int(number(value))


def dtype(value: Any) -> str:
    for name, spellings in _DTYPES.items():
        if word(value).removeprefix("torch.") in spellings:
            return name
    raise Expected("'fp32', 'bf16' or 'fp16'")


def names(value: Any) -> list[type | str]:
    listed = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(name, type | str) for name in listed):
        raise Expected("a list of names")
    # A suffix may begin with its dot.
    return [name.removeprefix(".") if isinstance(name, str) else name for name in listed]


def text(value: Any) -> str:
    if not isinstance(value, str | int | os.PathLike):
        raise Expected("a name or a path, in quotes")
    return str(value)


def block(value: Any) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise Expected("a {...} block of keys")
    return value


def anything(value: Any) -> Any:
    return value


def closest(key: str, known: Collection[str]) -> str | None:
    """Return the known key that this may be a misspelling of."""
    # Long keys share whole words: gradient_checkpointing is no gradient_clipping.
    cutoff = 0.75 if len(key) < 12 else 0.8
    lowered = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(key[:200].strip().lower(), lowered, n=1, cutoff=cutoff)
    return lowered[matches[0]] if matches else None


def unknown_key(path: str, known: Collection[str]) -> str:
    """Build the message for a key that a block does not have."""
    match = closest(path.rpartition(".")[2], known)
    remedy = f"Did you mean '{match}'?" if match else "Remove it."
    return f"'{path}' is not a known key. {remedy}"
