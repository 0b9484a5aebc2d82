"""Moved to reductions.py."""

from zerograph.passes.reductions import fuse_accumulation  # noqa: F401
