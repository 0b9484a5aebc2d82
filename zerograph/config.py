"""The settings of one compiled model."""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from zerograph.errors import ConfigError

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
        timeout: Seconds to wait for another rank.
        persistence_threshold: Parameters with fewer elements travel together, once a forward.
        prefetch: How many units are gathered ahead of the one in use.
    """

    stage: int = 3
    precision: Precision | None = None
    backend: Backend = "inductor"
    timeout: float = 600
    persistence_threshold: int = 100_000
    prefetch: int = 1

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

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ConfigError(f"'{name}' is {getattr(self, name)!r}. Set it to {expected}.")

    @property
    def compute_dtype(self) -> torch.dtype | None:
        """The dtype that `precision` names."""
        return _DTYPES[self.precision] if self.precision else None
