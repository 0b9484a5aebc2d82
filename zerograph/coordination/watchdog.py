"""A thread that enforces the timeout, and tells the other ranks what this rank is doing.

It writes to the process group's store, which works when collectives do not. As long as negotiations
keep completing, it writes nothing.
"""

import gc
import json
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType
from typing import TypeVar

import torch
import torch.distributed as dist

from zerograph import _torch
from zerograph.coordination import desync
from zerograph.coordination.desync import Heartbeat
from zerograph.coordination.tree import Tree, departed_among, hang_up

T = TypeVar("T")

# The timeout pauses while a rank compiles, but for at most so many seconds: a compiler can hang.
LONGEST_COMPILE = 3600
# For so long after its last exchange, a rank looks at its connections whenever its watchdog wakes.
_ALERT_SECONDS = 60
_LONGEST_PAUSE = 1


class Watchdog:
    """Watches the waits on one control channel, and closes its `tree` to end them.

    Unless it `follows_script`, the main thread is not the channel's user, and nothing is posted
    between waits.
    """

    def __init__(
        self, store: dist.Store, ranks: list[int], tree: Tree, timeout: float, follows_script: bool
    ) -> None:
        self.timeout = timeout
        self.exchanges = 0  # how many this rank has completed. An older heartbeat is out of date.
        self.wait: tuple[str, float] | None = None  # what this rank waits for, and since when
        self.interrupt: Callable[[], None] | None = None  # ends a wait on another group
        self.latest = "zerograph.compile"  # what this rank last began to do with a model
        self.failure: str | None = None  # the error message, once the channel is closed
        self._store: dist.Store | None = store
        self._unanswered: threading.Thread | None = None
        self._rank, self._ranks = tree.gloo.rank(), ranks
        self._tree, self._follows_script = tree, follows_script
        self._seen_gone: list[int] = []
        self._closing = threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="zerograph watchdog", daemon=True)
        self._thread.start()

    def is_closed(self) -> bool:
        """Whether any rank has given up. If so, this rank closes its connections too."""
        if self.failure is None and (failure := self._read("failure")) is not None:
            self.close(failure)
        return self.failure is not None

    def departed(self) -> list[int]:
        """The ranks that are gone, as the first of their neighbours to notice has seen it."""
        return json.loads(self._read("departed") or "[]") or self._neighbours_gone()

    def work_of(self, position: int) -> str | None:
        """Return a count that grows while that rank runs its script and waits for no other."""
        return self._read(f"work/{position}")

    def host_of(self, position: int) -> str | None:
        return self._read(f"here/{position}")

    def give_up(self, what: str, departed: Sequence[int] = ()) -> str:
        """Find out why the wait cannot end, close the channel, and return the error message."""
        return self.close(self.failure or self._read("failure") or self._judge(what, departed))

    def close(self, failure: str) -> str:
        """End all waits on the channel, and return the message of the first rank that did so."""
        with self._closing:
            if self.failure is None:
                first = self._ask(lambda store: store.compare_set("failure", "", failure))
                self.failure = first.decode() if first else failure
                hang_up(self._tree.gloo, self._tree.peers)
                if (interrupt := self.interrupt) is not None:
                    interrupt()
        return self.failure

    def stop(self) -> None:
        """End the thread. If an exception is ending the process, post that for the other ranks."""
        self._stopped.set()
        is_exiting = not threading.main_thread().is_alive()
        if is_exiting and self.failure is not None and self._rank == 0 and len(self._ranks) > 2:
            # This process may host the store, where the other watchdogs are about to look.
            time.sleep(1.5 * _LONGEST_PAUSE)
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=5)
        error = getattr(sys, "last_value", None)
        if error is not None and self.failure is None and is_exiting:
            self._post(Heartbeat(self.exchanges, "exited", desync.summary(error)))

    def _watch(self) -> None:
        exchanges, exchanged, posted, pause = -1, 0.0, 0.0, 0.0
        # A count that ranks raise while they compile, and when it was last seen to change.
        compiles, excused = None, 0.0
        while not self._stopped.wait(pause) and self.failure is None:
            now, wait = time.monotonic(), self.wait
            pause = min(self.timeout / 8, _LONGEST_PAUSE)
            if exchanges != self.exchanges or not (wait or self._follows_script):
                exchanges, exchanged, posted, compiles = self.exchanges, now, now, None
                continue
            is_due = now - posted >= min(self.timeout / 5, 10)
            if (is_due or now - exchanged < _ALERT_SECONDS) and self._follow_neighbours():
                return
            if is_due:
                posted = now
                self._report(wait)
                if wait and (count := self._read(f"compiles/{exchanges}")) != compiles:
                    compiles, excused = count, now
                # An absent rank in the middle of the tree passes no hang-up on.
                if wait and self.is_closed():
                    return
            if wait is not None:
                what, since = wait
                left = min(max(since, excused), since + LONGEST_COMPILE) + self.timeout - now
                if left <= 0 and self.wait is wait:
                    self.give_up(what)
                pause = max(0, min(pause, left))

    def _follow_neighbours(self) -> bool:
        """Close the channel after a neighbour that has given up, and post one that is gone.

        A rank that is gone may have finished its work, so only a failed wait makes that an error.
        """
        if not (gone := self._neighbours_gone()):
            return False
        if self.is_closed():
            return True
        if not self._seen_gone:
            self._seen_gone = gone
            self._ask(lambda store: store.compare_set("departed", "", json.dumps(gone)))
        return False

    def _neighbours_gone(self) -> list[int]:
        return self._seen_gone or departed_among(self._tree.gloo, self._tree.peers)

    def _report(self, wait: tuple[str, float] | None) -> None:
        if wait is not None:
            self._post(Heartbeat(self.exchanges, "waiting", wait[0]))
            return
        place = stack_summary(threading.main_thread())
        if is_compiling():
            place = "compiling"
            self._ask(lambda store: store.add(f"compiles/{self.exchanges}", 1))
        self._post(Heartbeat(self.exchanges, "elsewhere", f"{place}, and last began {self.latest}"))
        if not _waits_for_ranks(threading.main_thread()):
            self._ask(lambda store: store.add(f"work/{self._rank}", 1))

    def _judge(self, what: str, departed: Sequence[int]) -> str:
        heartbeats: dict[int, Heartbeat | None] = {}
        for position, rank in enumerate(self._ranks):
            text = self._read(f"notice/{position}")
            last = None if text is None else Heartbeat(*json.loads(text))
            is_current = last and (last.exchanges >= self.exchanges or last.state == "exited")
            heartbeats[rank] = last if is_current else None
        own = self._ranks[self._rank]
        heartbeats[own] = Heartbeat(self.exchanges, "waiting", what)
        if departed:
            gone = {rank: heartbeats[rank] for rank in (self._ranks[at] for at in departed)}
            return desync.departed(own, what, gone, self._store is None and departed != [0])
        if self._store_is_silent():
            return (
                f"Rank {own} waited for {self.timeout:g} s in {what}, and the process group's "
                "store does not answer. Its host, which is rank 0 or the launcher, is stopped or "
                "cut off. Look at that node."
            )
        return desync.timed_out(heartbeats, self.timeout)

    def _post(self, heartbeat: Heartbeat) -> None:
        self._ask(lambda store: store.set(f"notice/{self._rank}", json.dumps(heartbeat)))

    def _read(self, key: str) -> str | None:
        return self._ask(lambda store: store.get(key).decode() if store.check([key]) else None)

    def _ask(self, request: Callable[[dist.Store], T]) -> T | None:
        """Return the store's answer, unless the process that hosts it has died or stopped."""
        if (store := self._store) is None or self._store_is_silent():
            return None
        answers: list[T] = []

        def ask() -> None:
            try:
                answers.append(request(store))
            except RuntimeError:
                self._store = None

        # A call to a stopped process never returns, whatever the store's timeout.
        thread = threading.Thread(target=ask, name="zerograph store", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            # From Python 3.12 on, no thread starts while the process exits.
            ask()
        else:
            thread.join(min(max(2, self.timeout / 4), 30))
            self._unanswered = thread
        return answers[0] if answers else None

    def _store_is_silent(self) -> bool:
        return self._unanswered is not None and self._unanswered.is_alive()


_TORCH, _ZEROGRAPH = Path(torch.__file__).parent, Path(__file__).parent.parent
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def stack_summary(thread: threading.Thread) -> str:
    """Name the thread's innermost line outside torch and zerograph, and what that line calls."""
    called = ""
    for code, line in _stacks().get(thread.ident, ()):
        path, name = Path(code.co_filename), code.co_name
        standard = path.is_relative_to(_STANDARD_LIBRARY) and "-packages" not in str(path)
        if path.is_relative_to(_ZEROGRAPH):
            called = ""
        elif not (standard or path.is_relative_to(_TORCH) or path.name.startswith("<frozen")):
            return f"at {path.name}:{line}{called}"
        # The outermost frame of a library is often a decorator's.
        elif name.isidentifier() and not name.startswith("_") and "wrap" not in name:
            called = f" in {name}()"
    return "outside the script"


def is_compiling() -> bool:
    """Whether any thread is tracing or building kernels."""
    return any(_torch.is_compiler_code(code) for stack in _stacks().values() for code, _ in stack)


def _waits_for_ranks(thread: threading.Thread) -> bool:
    """Whether the thread has ended, or is inside a collective or another wait for ranks."""
    stack = _stacks().get(thread.ident)
    if not (stack and thread.is_alive()):
        return True
    folder = Path(stack[0][0].co_filename).parent
    return folder in (_TORCH / "distributed", Path(__file__).parent)


def _stacks() -> dict[int | None, list[tuple[CodeType, int]]]:
    # In Python 3.11, making a frame object can start a collection, whose finalizers let the
    # other thread run on and free that frame.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return {
            thread: [(frame.f_code, line) for frame, line in traceback.walk_stack(top)]
            for thread, top in sys._current_frames().items()
        }
    finally:
        if collecting:
            gc.enable()
