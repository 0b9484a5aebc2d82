"""The settings of one compiled model."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from zerograph.errors import ConfigError
from zerograph.quantities import parse_bytes

Precision = Literal["fp32", "bf16", "fp16"]
Backend = Literal["inductor", "eager"]

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class Config:
    """How to shard and run a model.

    Attributes:
        stage: The ZeRO stage, 0 to 3.
        precision: The dtype to compute in. `None` keeps the model's own dtypes.
        backend: `"eager"` runs the same schedule without generating kernels.
        memory_budget: Bytes a rank may spend on gathered weights, unreduced gradients and
            transfer buffers, beyond what its stage holds by definition: a number, a size such
            as `"20GiB"`, or `"auto"`. `None` takes the smallest window that still overlaps.
        timeout: Seconds to wait for another rank.
        persistence_threshold: Parameters with fewer elements travel together, once a forward.
        prefetch: How many units are gathered ahead of the one in use.
        passes: Passes of your own, as functions or `"module:function"`. They run last.
        leaf_modules: Modules that are never cut into several units: classes, class names, or
            module names or their endings.
    """

    stage: int = 3
    precision: Precision | None = None
    backend: Backend = "inductor"
    memory_budget: int | str | None = None
    timeout: float = 600
    persistence_threshold: int = 100_000
    prefetch: int = 1
    passes: Sequence[Callable[..., Any] | str] = ()
    leaf_modules: Sequence[type | str] = ()

    def __post_init__(self) -> None:
        self._require("stage", type(self.stage) is int and 0 <= self.stage <= 3, "0, 1, 2 or 3")
        self._require(
            "precision", self.precision in (None, *_DTYPES), "'fp32', 'bf16', 'fp16' or None"
        )
        self._require("backend", self.backend in ("inductor", "eager"), "'inductor' or 'eager'")
        self._require(
            "timeout",
            type(self.timeout) in (int, float) and 0 < self.timeout < math.inf,
            "a positive number of seconds",
        )
        for name in ("persistence_threshold", "prefetch"):
            value = getattr(self, name)
            self._require(name, type(value) is int and value >= 0, "an integer, 0 or more")
        self._require(
            "memory_budget",
            self.memory_budget in (None, "auto") or self.budget_bytes is not None,
            "a number of bytes, a size such as '20GiB', 'auto' or None",
        )
        self._require(
            "passes",
            isinstance(self.passes, list | tuple)
            and all(callable(p) or (isinstance(p, str) and ":" in p) for p in self.passes),
            "a list of functions, or of names such as 'module:function'",
        )
        object.__setattr__(self, "passes", tuple(self.passes))
        self._require(
            "leaf_modules",
            isinstance(self.leaf_modules, list | tuple)
            and all(isinstance(leaf, type | str) for leaf in self.leaf_modules),
            "a list of module classes, class names or module names",
        )
        object.__setattr__(self, "leaf_modules", tuple(self.leaf_modules))

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ConfigError(f"'{name}' is {getattr(self, name)!r}. Set it to {expected}.")

    @property
    def compute_dtype(self) -> torch.dtype | None:
        """The dtype that `precision` names."""
        return _DTYPES[self.precision] if self.precision else None

    @property
    def budget_bytes(self) -> int | None:
        """The bytes that `memory_budget` names, unless it is `None` or `"auto"`."""
        return parse_bytes(str(self.memory_budget))

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain data, with passes and classes by their names."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return fields | {
            "passes": [name_of_pass(own) for own in self.passes],
            "leaf_modules": sorted(str(getattr(x, "__name__", x)) for x in self.leaf_modules),
        }


def name_of_pass(own: Callable[..., Any] | str) -> str:
    """The name by which errors and `--after-pass` know a pass."""
    if isinstance(own, str):
        return own.rpartition(":")[2]
    return str(getattr(getattr(own, "func", own), "__name__", type(own).__name__))
