"""Moved to layout.py."""

from zerograph.sharding.layout import OffloadPlacement, Tier  # noqa: F401
