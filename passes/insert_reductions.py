"""Moved to reductions.py."""

from zerograph.passes.reductions import insert_buckets, insert_reductions  # noqa: F401
