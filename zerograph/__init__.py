"""ZeRO sharded training as compiler passes on torch.compile and FX."""

from zerograph.config import Config
from zerograph.errors import (
    ConfigError,
    RankMismatchError,
    ScheduleError,
    StaleScheduleError,
    ToolchainError,
    UnsupportedError,
    ZerographError,
)
from zerograph.front.api import (
    barrier,
    coalesce_grad_reduction,
    compile,
    explain,
    full_state_dict,
    invalidate,
    join,
)
from zerograph.schedule.explanation import Explanation

__version__ = "0.1.0"

__all__ = [
    "Config",
    "ConfigError",
    "Explanation",
    "RankMismatchError",
    "ScheduleError",
    "StaleScheduleError",
    "ToolchainError",
    "UnsupportedError",
    "ZerographError",
    "barrier",
    "coalesce_grad_reduction",
    "compile",
    "explain",
    "full_state_dict",
    "invalidate",
    "join",
]
