"""Moved to offload.py."""

from zerograph.passes.offload import plan_update  # noqa: F401
