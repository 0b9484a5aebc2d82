"""Delays signals to a point where the ranks' states belong together, so that a script can save.

A signal comes anywhere: on one rank in the middle of a message, and on another in the middle of an
update. So its handler only notes it, and it travels to the other ranks in a negotiation's status.

- Ctrl-C is reported in the barrier that ends the next forward, and all ranks raise there. A process
  that is not training raises by itself after a moment, and a second SIGINT raises at once.
- SIGTERM and SIGUSR1 are reported in the barrier of `zerograph.should_stop`, once that was called.
"""

import contextlib
import logging
import multiprocessing
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

# A rank that has not worked with the others for so long is taken to have left the training loop.
_IDLE_SECONDS = 2.0
# What Kubernetes and Slurm send before they end a job.
_STOP_SIGNALS = signal.SIGTERM, signal.SIGUSR1

_logger = logging.getLogger("zerograph")


class _Interrupts:
    """This process's delayed signals."""

    def __init__(self) -> None:
        self.is_pending = False  # whether a SIGINT has come and not been raised yet
        self.raised_alone = False  # whether this rank has raised one, unknown to the others
        self.wants_stop = False  # whether a signal has come that `should_stop` has yet to report
        self._holds = 0
        self._coordinator: Callable[[], Any] = lambda: None
        self._last_active = self._raised_for_others = -_IDLE_SECONDS
        self._is_overdue = self._is_stepping = False

    def install(self) -> None:
        """Take over SIGINT, unless the script has a handler of its own."""
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._on_signal)

    def listen_for_stops(self) -> None:
        """Keep SIGTERM and SIGUSR1 from ending this process, or its data loaders' workers."""
        if threading.current_thread() is threading.main_thread():
            for number in _STOP_SIGNALS:
                if not isinstance(before := signal.getsignal(number), _StopHandler):
                    signal.signal(number, _StopHandler(before))
        for child in multiprocessing.active_children():
            # torchrun signals a rank's whole process group, which the workers leave here.
            with contextlib.suppress(OSError):
                if Path(f"/proc/{child.pid}/comm").read_text() == "pt_data_worker\n":
                    os.setpgid(child.pid or -1, 0)

    def stop_listening(self) -> None:
        """Give those signals back to the handlers that they had before."""
        if threading.current_thread() is threading.main_thread():
            for number in _STOP_SIGNALS:
                if isinstance(handler := signal.getsignal(number), _StopHandler):
                    signal.signal(number, handler.before)

    def note_activity(self, coordinator: Any = None) -> None:
        """Record that this rank is training, and does so while the coordinator is busy."""
        self._last_active = time.monotonic()
        if coordinator is not None:
            self._coordinator = weakref.ref(coordinator)

    @property
    def is_due(self) -> bool:
        """Whether an interrupt is to be raised at the end of the running forward."""
        return self.is_pending and not self._holds

    def hold(self, is_stepping: bool) -> None:
        """Say whether an optimizer's step is running, whose hooks cannot use `held`."""
        self._is_stepping = is_stepping
        self.note_activity()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Let only a second SIGINT interrupt the block."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            self.note_activity()

    def raise_together(self) -> NoReturn:
        """Raise the interrupt that all ranks have just learnt of."""
        if not self.is_pending:
            self._raised_for_others = time.monotonic()
        self.is_pending = self.raised_alone = False
        raise KeyboardInterrupt

    def _is_idle(self) -> bool:
        is_busy = getattr(self._coordinator(), "phase", None) is not None
        if self._holds or self._is_stepping or is_busy:
            self.note_activity()
        return time.monotonic() - self._last_active > _IDLE_SECONDS

    def _on_signal(self, *_: Any) -> None:
        is_overdue, self._is_overdue = self._is_overdue, False
        if is_overdue and not (self.is_pending and self._is_idle()):
            return
        if self.is_pending or self._is_idle():
            self.is_pending, self.raised_alone = False, True
            raise KeyboardInterrupt
        # A launcher sends the signal to one rank after the other, so it may be the one just raised.
        raised, self._raised_for_others = self._raised_for_others, -_IDLE_SECONDS
        if time.monotonic() - raised > _IDLE_SECONDS:
            self.is_pending = True
            _logger.warning("Stopping after the next forward. Interrupt again to stop at once.")
            threading.Thread(target=self._watch, name="zerograph-interrupt", daemon=True).start()

    def _watch(self) -> None:
        while self.is_pending:
            if self._is_idle():
                self._is_overdue = True
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            time.sleep(0.1)


class _StopHandler:
    """Notes a signal to stop, and calls the script's own handler."""

    def __init__(self, before: Any) -> None:
        self.before = signal.SIG_DFL if before is None else before

    def __call__(self, number: int, frame: Any) -> None:
        interrupts.wants_stop = True
        # Slurm signals the workers too. torch would raise at their end, in the middle of the step.
        if getattr(signal.getsignal(signal.SIGCHLD), "__module__", "").startswith("torch."):
            signal.signal(signal.SIGCHLD, lambda *_: None)
        if callable(self.before):
            self.before(number, frame)


interrupts = _Interrupts()
# `Process.terminate` must go on ending a forked child.
os.register_at_fork(after_in_child=interrupts.stop_listening)
