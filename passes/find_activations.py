"""Moved to offload.py."""

from zerograph.passes.offload import find_activations  # noqa: F401
