"""`deepspeed.ops`."""

from zerograph.deepspeed.ops import adagrad, adam

__all__ = ["adagrad", "adam"]
