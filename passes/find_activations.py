"""Moved to offload.py."""

from zerograph.passes.offload import Activations, find_activations  # noqa: F401
