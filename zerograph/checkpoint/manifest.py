"""Moved to folders.py."""

from zerograph.checkpoint.folders import Manifest, Seal  # noqa: F401
