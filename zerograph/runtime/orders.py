"""Moved to tensor_executor.py."""

from zerograph.runtime.tensor_executor import Orders, Ran  # noqa: F401
