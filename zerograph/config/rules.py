"""The values that the fields of `Config` accept, and how a file writes them.

Each field has its rule as its metadata.
"""

import math
import os
from collections.abc import Callable, Mapping
from typing import Any

from zerograph.config.values import Parser, anything, count, dtype, flag, is_auto, number, word
from zerograph.quantities import parse_bytes

Rule = Mapping[str, Any]


def rule(is_valid: Callable[[Any], bool], expected: str, parse: Parser = anything) -> Rule:
    """Join a check, the words after "Set it to" in its error, and the parser of a file's value."""
    return {"is_valid": is_valid, "expected": expected, "parse": parse}


def one_of(*choices: str | None, parse: Parser = word) -> Rule:
    *others, last = map(repr, choices)
    return rule(lambda value: value in choices, f"{', '.join(others)} or {last}", parse)


def _is_positive(value: Any) -> bool:
    return type(value) is int and value >= 1


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _is_list_of(value: Any, is_valid: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and all(map(is_valid, value))


def _is_recipe(value: Any) -> bool:
    return value is None or (
        isinstance(value, Mapping)
        and value.keys() <= {"type", "params"}
        and isinstance(value.get("type"), str)
        and isinstance(value.get("params", {}), Mapping)
    )


SWITCH = rule(lambda v: type(v) is bool, "true or false", flag)
DTYPE = one_of("fp32", "bf16", "fp16", None, parse=dtype)
AUTOCAST = one_of("bf16", "fp16", None, parse=dtype)
TIER = one_of("cpu", "nvme", None)

STAGE = rule(lambda v: type(v) is int and 0 <= v <= 3, "0, 1, 2 or 3", count)
COUNT = rule(lambda v: type(v) is int and v >= 0, "an integer, 0 or more", count)
POSITIVE = rule(_is_positive, "an integer, 1 or more", count)
SIZE = rule(lambda v: v is None or _is_positive(v), POSITIVE["expected"], count)
INTERVAL = rule(lambda v: v == "auto" or _is_positive(v), "an integer, 1 or more, or 'auto'", count)
EXPONENT = rule(lambda v: type(v) is int and 0 <= v <= 126, "an integer, 0 to 126", count)

AMOUNT = rule(_is_amount, "a finite number, 0 or more", number)
OPTIONAL_AMOUNT = rule(lambda v: v is None or _is_amount(v), AMOUNT["expected"], number)
SECONDS = rule(lambda v: _is_amount(v) and v > 0, "a positive number of seconds", number)
SHARE = rule(lambda v: _is_amount(v) and v <= 1, "a number from 0 to 1", number)
POSITIVE_SHARE = rule(lambda v: _is_amount(v) and 0 < v <= 1, "a number above 0, up to 1", number)

BUDGET = rule(
    lambda v: v in (None, "auto") or parse_bytes(str(v)) is not None,
    "a number of bytes, a size such as '20GiB', 'auto' or None",
    lambda v: "auto" if is_auto(v) else v,
)
PATH = rule(lambda v: v is None or isinstance(v, str | os.PathLike), "the path of a folder")
RECIPE = rule(_is_recipe, "a block with a 'type' and 'params'")
PASSES = rule(
    lambda v: _is_list_of(v, lambda p: callable(p) or (isinstance(p, str) and ":" in p)),
    "a list of functions, or of names such as 'module:function'",
)
MODULES = rule(
    lambda v: _is_list_of(v, lambda leaf: isinstance(leaf, type | str)),
    "a list of module classes, class names or module names",
)
