"""Running a callback on SIGINT or SIGTERM, and ending a process with its parent."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

SHUTDOWN_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class ShutdownHandler:
    """A context manager that runs `callback` on SIGINT or SIGTERM, then the previous handler."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback, self._pid = callback, os.getpid()
        self._previous_handlers: dict[int, Any] = {}
        self._is_deferring, self._pending_signal = False, 0

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self
        for signal_number in SHUTDOWN_SIGNALS:
            if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                previous_handler = signal.signal(signal_number, self._handle_signal)
                self._previous_handlers[signal_number] = previous_handler
        return self

    def __exit__(self, *_: object) -> None:
        while self._previous_handlers:
            signal.signal(*self._previous_handlers.popitem())

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Delay signals until the block ends, so that the callback sees consistent state."""
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False
        if self._pending_signal:
            self._handle_signal(self._pending_signal)

    def _handle_signal(self, signal_number: int, _frame: object = None) -> None:
        if os.getpid() != self._pid:  # A forked child that has not yet set its own handlers.
            return
        if self._is_deferring:
            self._pending_signal = signal_number
            return
        self._is_deferring = True
        try:
            self._callback()
        finally:
            self._is_deferring, self._pending_signal = False, 0
        self.__exit__()
        signal.raise_signal(signal_number)


def exit_with_parent() -> None:
    """Make this `multiprocessing` child exit when its parent does, even after SIGKILL."""

    def watch_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()
