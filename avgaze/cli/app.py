"""The command line's entry point."""

import atexit
import gc
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import typer

from avgaze.cli import add, audit, data, jobs, models, quality, reports, workspaces
from avgaze.core.errors import AvgazeError
from avgaze.filesystem.disk_errors import translate_disk_errors
from avgaze.runtime.subprocesses import start_dvc_watchdog

app = typer.Typer(
    help="Turn eye-tracking recordings on video into shards, saliency models and scores.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command_module in (workspaces, data, add, quality, models, jobs, reports, audit):
    app.add_typer(_command_module.commands)


def _handle_stop_signal(signal_number: int, _frame: object) -> None:
    """Exit immediately: outputs are written atomically, and Prefect takes a minute to unwind."""
    show_cursor = "\x1b[?25h" if sys.stderr.isatty() else ""
    with suppress(OSError):  # The reader of stderr may have exited.
        os.write(2, f"{show_cursor}\nStopped. Finished work is kept for the next run.\n".encode())
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
    os._exit(128 + signal_number)  # PID 1 in a container ignores the signal.


def _set_thread_defaults() -> None:
    """Set the variables that NumPy and PyTorch read on import, unless the user has set them."""
    # OpenBLAS threads would compete with the workers and nearly double the cost of scoring.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # By default an OpenMP thread spins for milliseconds, even on a core that the awaited thread
    # needs. Even 0.1 ms of spinning gained nothing over that beside a busy process.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "0")


def main() -> None:
    """Run the command line, and print expected errors without a traceback."""
    gc.set_threshold(100_000)  # With the default, collection is a third of the import time.
    atexit.register(gc.freeze)  # Skips the collection of the imported objects at exit.
    _set_thread_defaults()
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _handle_stop_signal)
    signal.signal(signal.SIGTERM, _handle_stop_signal)
    start_dvc_watchdog()
    try:
        with translate_disk_errors(Path()):
            app(prog_name="avgaze")
    except (AvgazeError, OSError) as error:
        sys.exit("\n".join([f"error: {error}", *getattr(error, "__notes__", [])]))
