"""Moved to pipeline.py."""

from zerograph.passes.pipeline import build_graph  # noqa: F401
