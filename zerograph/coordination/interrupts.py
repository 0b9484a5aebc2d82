"""Delays Ctrl-C to a point where the ranks' states belong together, so that a handler can save.

Python raises `KeyboardInterrupt` anywhere: on one rank in the middle of a message, and on another
in the middle of an update. So the first SIGINT is only noted. The ranks learn of it in the barrier
that ends their next forward, and all raise there. A process that is not training raises by itself
after a moment, and a second SIGINT raises at once.
"""

import contextlib
import logging
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

# A rank that has not worked with the others for so long is taken to have left the training loop.
_IDLE_SECONDS = 2.0

_logger = logging.getLogger("zerograph")


class _Interrupts:
    """This process's delayed interrupt."""

    def __init__(self) -> None:
        self.is_pending = False  # whether a SIGINT has come and not been raised yet
        self.raised_alone = False  # whether this rank has raised one, unknown to the others
        self._holds = 0
        self._coordinator: Callable[[], Any] = lambda: None
        self._last_active = self._raised_for_others = -_IDLE_SECONDS
        self._is_overdue = self._is_stepping = False

    def install(self) -> None:
        """Take over SIGINT, unless the script has a handler of its own."""
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._on_signal)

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


interrupts = _Interrupts()
