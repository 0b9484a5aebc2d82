"""Has moved to `zerograph.passes.markers`."""

from zerograph.passes.markers import READ

__all__ = ["READ"]
