"""Progress reporting with a time estimate: a bar on a terminal, periodic lines in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    Task,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)

_LOG_INTERVAL_S = 15

ProgressCallback = Callable[[int], None]  # Receives the number of newly completed units.


def log_status(message: str) -> None:
    """Write a status line to stderr."""
    print(f"{message}\n", end="", file=sys.stderr, flush=True)  # One write is thread-safe.


_display_lock = threading.Lock()
_display: Progress | None = None


def _create_display() -> Progress:
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        refresh_per_second=2,
        speed_estimate_period=600,
        disable=not console.is_terminal,
    )


@contextmanager
def _show_bar(label: str, total: int, completed: int) -> Iterator[tuple[Progress, Task]]:
    """Add a bar to the shared display. Separate displays would overwrite each other."""
    global _display
    with _display_lock:
        display = _display = _display or _create_display()
        display.add_task(label, total=total, completed=completed)
        task = display.tasks[-1]
        display.start()
    try:
        yield display, task
    finally:
        with _display_lock:
            if len(display.tasks) > 1:
                display.remove_task(task.id)
            else:
                _display = None
                display.stop()


@contextmanager
def track_progress(label: str, total: int, *, completed: int = 0) -> Iterator[ProgressCallback]:
    """Report progress toward `total` units, and yield the callback that advances it."""
    last_log_time = time.monotonic()

    def advance_progress(count: int) -> None:
        nonlocal last_log_time
        display.advance(task.id, count)
        if display.disable and time.monotonic() - last_log_time >= _LOG_INTERVAL_S:
            last_log_time = time.monotonic()
            remaining_s = task.time_remaining
            estimate = f", about {timedelta(seconds=remaining_s)} left" if remaining_s else ""
            log_status(f"{label}: {task.percentage:.0f}%{estimate}")

    with _show_bar(label, total, completed) as (display, task):
        advance_progress(0)  # The estimate needs a starting point.
        yield advance_progress
