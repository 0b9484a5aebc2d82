"""Builds the library, or says why it cannot."""

from tests.hostcuda import build

print(build.why_unavailable() or "The host-memory cuda device is built.")
