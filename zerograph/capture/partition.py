"""Has moved to `zerograph.passes.partition`."""

from zerograph.passes.partition import optimize, partition

__all__ = ["optimize", "partition"]
