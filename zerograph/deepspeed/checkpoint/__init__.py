"""`deepspeed.checkpoint`."""

from zerograph.deepspeed.checkpoint import utils

__all__ = ["utils"]
