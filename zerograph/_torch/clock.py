"""Measures how long this process traces and builds kernels."""

import time
from typing import Any


class Stopwatch:
    """Adds up the time inside its `with` blocks. Blocks that nest or overlap count once."""

    def __init__(self) -> None:
        self.seconds = self._since = 0.0
        self._depth = 0

    def __enter__(self, *_: Any) -> None:
        self._depth += 1
        if self._depth == 1:
            self._since = time.monotonic()

    def __exit__(self, *_: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            self.seconds += time.monotonic() - self._since


compile_clock = Stopwatch()
