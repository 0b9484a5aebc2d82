"""Moved to micro_batch_state.py."""

from zerograph.capture.micro_batch_state import MOST_COPIED_ELEMENTS, running_statistics  # noqa: F401
