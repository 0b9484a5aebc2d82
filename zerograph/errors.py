"""Every error that zerograph raises. A message names the thing at fault and the remedy."""

import reprlib
from collections.abc import Sequence
from typing import Any


class ZerographError(Exception):
    """The base of all zerograph errors."""


class ConfigError(ZerographError, ValueError):
    """A config has an unknown key or a bad value, or its file cannot be read."""

    @classmethod
    def of(cls, problems: Sequence[str], source: str = "The config") -> "ConfigError":
        """One error for all of a config's problems."""
        if len(problems) == 1:
            return cls(problems[0])
        return cls("\n- ".join([f"{source} has {len(problems)} problems:", *problems]))


class MemoryLimitError(ConfigError, RuntimeError):
    """Even the leanest plan passes `memory_limit`. Accelerate takes it for out-of-memory."""


class CheckpointError(ZerographError, RuntimeError):
    """A checkpoint cannot be written, is damaged, or does not fit the model."""


class LossScaleError(ZerographError, ArithmeticError):
    """The gradients overflow in fp16 even at the smallest loss scale."""


class SkippedStepsError(ZerographError, ArithmeticError):
    """The gradients were not finite in `max_skipped_steps` steps in a row."""


class OffloadError(ZerographError, OSError):
    """A file of offloaded state cannot be made, written or read, or an update of it failed."""


class ToolchainError(ZerographError, RuntimeError):
    """A program that Inductor needs to build kernels is missing."""


class UnsupportedError(ZerographError, RuntimeError):
    """The model or the training loop does something that sharding cannot reproduce."""


class RankMismatchError(ZerographError, RuntimeError):
    """The ranks disagree about the model, the config, or what to do next."""


class StaleScheduleError(ZerographError, RuntimeError):
    """A backward needs weights that are no longer the ones that its forward used."""


class ScheduleError(ZerographError, RuntimeError):
    """The verifier rejected a schedule."""


def bad_value(key: str, value: Any, expected: str) -> str:
    """Build the message for an invalid setting: its name, its value, and what it should be."""
    return f"'{key}' is {shown(value)}. Set it to {expected}."


def shown(value: Any) -> str:
    """Return the value's `repr`, shortened for an error message."""
    short = reprlib.Repr()
    short.maxstring = short.maxother = 80
    short.maxlevel = 3
    return short.repr(value)
