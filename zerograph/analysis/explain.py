"""Moved to explanation.py."""

from zerograph.analysis.explanation import explain_pieces  # noqa: F401
