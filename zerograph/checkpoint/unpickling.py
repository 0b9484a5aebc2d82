"""The earlier place of `foreign.unpickling`, until the tests import it from there."""

from zerograph.checkpoint.foreign.unpickling import as_data, load_torch

__all__ = ["as_data", "load_torch"]
