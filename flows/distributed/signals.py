"""Turning a request to stop into a flag that the training loop reads."""

import atexit
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, Self

EXIT_STOPPED = 75  # EX_TEMPFAIL: the run was saved, and the same command continues it
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_REPEAT_SECONDS = 2.0  # a second SIGINT within this time is a launcher's copy of the first


def keep_exit_code() -> None:
    """Ignore requests to stop once Python exits. That takes seconds, and they would replace the exit code."""
    for number in (signal.SIGTERM, signal.SIGUSR1):
        atexit.register(signal.signal, number, signal.SIG_IGN)


class StopSignals:
    """Within the block, SIGTERM, SIGUSR1 and SIGINT only set `received`, on the rank that gets them.

    The ranks agree to stop by passing `received` to a collective. Pressing Ctrl-C again, two seconds or
    more later, interrupts at once. Outside the main thread, where Python handles no signals, it does nothing.
    `notify` is called with the number of each signal, except those further presses of Ctrl-C.
    """

    def __init__(self, notify: Callable[[int], None] = lambda number: None) -> None:
        self._notify = notify
        self.received = False
        self._interrupted_at: float | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: object) -> None:
        self.received = True
        if number == signal.SIGINT:
            if self._interrupted_at is not None:
                if time.monotonic() - self._interrupted_at > _REPEAT_SECONDS:
                    raise KeyboardInterrupt
                return
            self._interrupted_at = time.monotonic()
        self._notify(number)
