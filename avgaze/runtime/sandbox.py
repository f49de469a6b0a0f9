"""Running a third-party parser in a subprocess with limits on memory and CPU time.

On a corrupt file, the parsers of SciPy, HDF5 and calamine can crash, hang or allocate terabytes.
Some decompressors in zipfile and py7zr expand a whole block in memory, whatever size was requested.

loky is not used: one crash fails every pending call, which would blame intact files, its error has
no attribute for the signal, and its workers outlive a killed parent.
"""

import atexit
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any, cast

from avgaze.core.errors import NO_SPACE_REASONS, AvgazeError, InterruptedToolError
from avgaze.core.input_limits import get_expansion_limit

_INTERPRETER_MEMORY_BYTES = 2**30
_MIN_CPU_TIMEOUT_S, _MIN_BYTES_PER_SECOND = 8, 50_000
_EXTERNAL_SIGNALS = (signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
_WORKER_EXIT_ERRORS = (BrokenPipeError, EOFError, pickle.UnpicklingError)
_PARENT_POLL_INTERVAL_S = 0.5
_idle_workers: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()  # Keep their imports loaded.


class ParserError(Exception):
    """The sandboxed parser raised an exception, crashed or timed out."""


def run_in_sandbox[T](
    subject: object,
    file_bytes: int,
    function: Callable[..., T],
    *arguments: Any,
    is_streaming: bool = False,
) -> T:
    """Return `function(*arguments)`, evaluated in a worker process.

    The memory and time limits grow with `file_bytes`, the size of the file that `function` reads.
    With `is_streaming`, the function holds only part of the file at a time, so the memory limit is
    fixed. `subject` names the file in errors.
    """
    worker, limit = _acquire_worker(), get_expansion_limit(file_bytes)
    memory_bytes = get_expansion_limit(0).maximum if is_streaming else limit.maximum
    try:
        _send_object(worker.stdin, (Path.cwd(), memory_bytes, file_bytes, function, arguments))
        result, error = pickle.load(cast(IO[bytes], worker.stdout))
    except _WORKER_EXIT_ERRORS:
        if (signal_number := -_wait_for_exit(worker)) in _EXTERNAL_SIGNALS:
            actual, fix = (
                f"the parser was stopped by signal {signal_number}",
                "run the command again",
            )
            raise InterruptedToolError(str(subject), "the parser to finish", actual, fix) from None
        failure = "timed out" if signal_number == signal.SIGPROF else "crashed or ran out of memory"
        raise ParserError(f"a file on which the parser {failure}") from None
    except BaseException:
        worker.kill()
        _wait_for_exit(worker)
        raise
    _idle_workers.put(worker)
    if isinstance(error, MemoryError):
        raise limit.make_error(subject)
    if error:
        raise error
    return cast(T, result)


def _acquire_worker() -> subprocess.Popen[bytes]:
    with suppress(Empty):
        return _idle_workers.get_nowait()
    command = [sys.executable, "-P", "-c", f"import {__name__} as m; m.serve_requests()"]
    pipe = subprocess.PIPE
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment["OPENBLAS_NUM_THREADS"] = "1"  # Each thread reserves memory.
    return subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment
    )


def _send_object(pipe: Any, value: object) -> None:
    pickle.dump(value, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _wait_for_exit(worker: subprocess.Popen[bytes]) -> int:
    with suppress(BrokenPipeError), worker:
        pass
    return worker.wait()


@atexit.register
def _kill_idle_workers() -> None:
    while not _idle_workers.empty():
        (worker := _idle_workers.get()).kill()
        _wait_for_exit(worker)


def _exit_with_parent(parent_pid: int) -> None:
    """Exit when the parent does, even during an extraction that takes minutes.

    A parent-death signal is unsuitable, because it is sent when the parent's thread ends.
    """
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_INTERVAL_S)
    os._exit(1)


def _convert_error(error: BaseException) -> Exception:
    """Return a picklable exception for the parent to raise in place of `error`."""
    if isinstance(error, AvgazeError):
        return error
    if isinstance(error, MemoryError):
        return MemoryError()
    if isinstance(error, OSError) and error.errno in NO_SPACE_REASONS:
        return OSError(error.errno, error.strerror)
    return ParserError(f"{type(error).__name__}: {error}"[:300])


def serve_requests() -> None:
    """Run the worker's loop until stdin is closed, which also happens if the parent is killed."""
    response_pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Keeps libraries' output out of the response pipe.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()
    default_limits = resource.getrlimit(resource.RLIMIT_DATA)
    while True:
        working_directory, memory_bytes, file_bytes, function, arguments = pickle.load(
            sys.stdin.buffer
        )
        os.chdir(working_directory)
        with suppress(ValueError):  # The user's hard limit is lower.
            resource.setrlimit(
                resource.RLIMIT_DATA, (_INTERPRETER_MEMORY_BYTES + memory_bytes, default_limits[1])
            )
        signal.setitimer(
            signal.ITIMER_PROF, _MIN_CPU_TIMEOUT_S + file_bytes / _MIN_BYTES_PER_SECOND
        )
        response: tuple[object, Exception | None]
        try:
            response = function(*arguments), None
        except BaseException as error:  # A Rust panic is not an Exception.
            response = None, _convert_error(error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, default_limits)
        _send_object(response_pipe, response)
        del response, arguments
