"""Moved to by_layer.py."""

from zerograph.hf.by_layer import why_in_turn  # noqa: F401
