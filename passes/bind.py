"""Moved to markers.py."""

from zerograph.passes.markers import bind, handle_positions, reads_any  # noqa: F401
