"""Moved to reduce_scatter.py."""

from zerograph.runtime.reduce_scatter import UnreducedGrad  # noqa: F401
