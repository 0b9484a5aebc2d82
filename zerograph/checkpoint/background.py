"""A save that goes on beside training, and fails the process if the script misses its failure."""

import ctypes
import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from zerograph.errors import CheckpointError, RankMismatchError

_logger = logging.getLogger("zerograph")


class BackgroundSave:
    """What `zerograph.save(..., background=True)` returns. The process lives until it has ended.

    If it fails and no call raises that, the process exits with status 1.
    """

    def __init__(self, path: Path, write: Callable[[], None]) -> None:
        self._path, self._failure = path, ""
        self._ended, self._reported = threading.Event(), threading.Event()
        # In a list, so that the thread can let go of the host copy once that is written.
        threading.Thread(target=self._run, args=([write],), name="zerograph save").start()

    def done(self) -> bool:
        """Whether the save has ended on all ranks, with or without an error."""
        return self._ended.is_set()

    def wait(self) -> None:
        """Return once the checkpoint is on the disk, or raise. Any rank may call this alone."""
        self._ended.wait()
        self._reported.set()
        if self._failure:
            raise CheckpointError(self._failure)

    def flush(self) -> None:
        """Wait for the save, unless `wait` has already reported its outcome."""
        if not self._reported.is_set():
            self.wait()

    def _run(self, work: list[Callable[[], None]]) -> None:
        try:
            work.pop()()
        except Exception as error:
            self._failure = f"A save to {self._path} in the background failed. {_cause(error)}"
            _logger.error(self._failure)
        finally:
            self._ended.set()
        while self._failure and not self._reported.wait(0.05):
            if not threading.main_thread().is_alive():
                _logger.error(
                    "Exiting with status 1, since the last save to %s failed.", self._path
                )
                _fail_at_exit()
                return


def _cause(error: Exception) -> str:
    if not isinstance(error, RankMismatchError):
        return str(error)
    # The first sentence names the rank, and the rest is advice for a training loop.
    facts = str(error).partition(". ")[0]
    return f"{facts}. See that rank's log, or raise 'timeout' if its disk is only slow."


def _fail_at_exit() -> None:
    """Make the exit status 1, which neither a thread nor an `atexit` handler can do in Python."""
    if multiprocessing.parent_process() is not None:
        # A forked worker is about to end in this way too.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
    # C's exit handlers run after Python has run its own, and has flushed the script's files.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
