"""How the ranks begin a save, a load or an export together, fail together, and save on a thread."""

import contextlib
import ctypes
import functools
import logging
import multiprocessing
import os
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from zerograph.coordination.control_channel import ControlChannel
from zerograph.coordination.coordinator import Coordinator, raise_on_all_ranks
from zerograph.coordination.group_state import GroupState
from zerograph.errors import CheckpointError, RankMismatchError, UnsupportedError
from zerograph.state import ZeroState

_logger = logging.getLogger("zerograph")


class BackgroundSave:
    """What `zerograph.save(..., background=True)` returns. The process lives until it has ended.

    If it fails and no call raises that, the process exits with status 1.
    """

    def __init__(self, zero_state: ZeroState, path: Path, write: Callable[[Coordinator], None]):
        """Start the thread, for which the next `begin` waits. It is collective."""
        self._path, self._failure = path, ""
        self._ended, self.was_reported = threading.Event(), threading.Event()
        # The work is in a list, so that the thread can free the host copy once that is written.
        work = [functools.partial(write, _background_coordinator(zero_state))]
        threading.Thread(target=self._run, args=(work,), name="zerograph save").start()
        _latest[zero_state.group_state] = self

    def done(self) -> bool:
        """Whether the save has ended on all ranks, with or without an error."""
        return self._ended.is_set()

    def wait(self) -> None:
        """Return once the checkpoint is on the disk, or raise. Any rank may call this alone."""
        self._ended.wait()
        self.was_reported.set()
        if self._failure:
            raise CheckpointError(self._failure)

    def _run(self, work: list[Any]) -> None:
        try:
            work.pop()()
        except Exception as error:
            cause = str(error)
            if isinstance(error, RankMismatchError):
                # The first sentence names the rank, and the rest is advice for a training loop.
                remedy = "See that rank's log, or raise 'timeout' if its disk is only slow."
                cause = f"{cause.partition('. ')[0]}. {remedy}"
            self._failure = f"A save to {self._path} in the background failed. {cause}"
            _logger.error(self._failure)
        finally:
            self._ended.set()
        while self._failure and not self.was_reported.wait(0.05):
            if not threading.main_thread().is_alive():
                _logger.error(f"Exiting with status 1, since the last save to {self._path} failed.")
                _fail_at_exit()
                return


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


_latest: weakref.WeakKeyDictionary[GroupState, BackgroundSave] = weakref.WeakKeyDictionary()
_beside: weakref.WeakKeyDictionary[GroupState, Coordinator] = weakref.WeakKeyDictionary()


def begin(
    zero_state: ZeroState, doing: str, path: Path, *arguments: Any, uses_values: bool = True
) -> None:
    """Wait for all ranks, and for a save that is still running in the background.

    Without `uses_values`, the ranks may have edited the model differently, which a load mends.
    """
    if uses_values:
        zero_state.require_consistent()
    if zero_state.unsharded or zero_state.group_state.busy:
        raise UnsupportedError(
            f"{doing} cannot run inside a forward, a backward, GatheredParameters or "
            "unwrap_model_for_generation. Call it outside."
        )
    plain = [a if isinstance(a, int | str | None) else type(a).__name__ for a in arguments]
    facts = {"The model": f"number {zero_state.communicator.model}", "The path": str(path)}
    facts["The other arguments"] = str(plain)
    zero_state.assert_same_across_ranks(doing, facts, uses_values=uses_values)
    if (running := _latest.pop(zero_state.group_state, None)) is not None:
        with failing_on_all_ranks(zero_state, f"This {doing} has done nothing."):
            if not running.was_reported.is_set():
                running.wait()


def _background_coordinator(zero_state: ZeroState) -> Coordinator:
    """Return the coordinator of the threads that save in the background. It is collective.

    Its control channel is a second one, so the threads' messages never cross training's, and a
    save goes on after training has failed.
    """
    main, timeout = zero_state.all_ranks.coordinator, zero_state.config.timeout
    if main.channel is None:
        return Coordinator(main.ranks, None)
    known = _beside.get(zero_state.group_state)
    is_usable = known is not None and not known.has_failed and known.ranks == main.ranks
    if not all(main.all_gather_object(is_usable)) or known is None:
        group = zero_state.all_ranks.group
        channel = ControlChannel(group, timeout, follows_script=False)
        known = _beside[zero_state.group_state] = Coordinator(main.ranks, channel)
    known.name_activity("the save", timeout)
    return known


def failing_on_all_ranks(
    zero_state: ZeroState, consequence: str
) -> contextlib.AbstractContextManager[None]:
    """A block that raises `CheckpointError` on all ranks if it fails on one."""
    return raise_on_all_ranks(zero_state.all_ranks.coordinator, consequence, CheckpointError)
