"""File locks that work across nodes on a network file system and end with their process.

They use `flock` directly, because the filelock package implements shared locks only with SQLite or
heartbeats.
"""

import errno
import fcntl
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from avgaze.core.errors import AvgazeError
from avgaze.filesystem.disk_errors import translate_disk_errors

LOCK_TIMEOUT_S = 1.0  # Allows a command that was just interrupted to exit.
_open_descriptors: set[int] = set()


class LockBusyError(AvgazeError):
    """Another command holds the lock."""


@contextmanager
def acquire_lock(
    file: Path,
    name: str,
    *,
    shared: bool = False,
    wait: bool = False,
    delete_on_release: bool = False,
) -> Iterator[None]:
    """Hold a lock on `file` for the duration of the block. `name` identifies it in messages.

    If the lock is still held after `LOCK_TIMEOUT_S`, raise `LockBusyError`, or with `wait` keep
    waiting. A `shared` lock is for readers, and is skipped if the file cannot be opened, as in a
    read-only workspace. With `delete_on_release`, no lock file is left behind.
    """
    descriptor, start_time, has_logged_wait = None, time.monotonic(), False
    while True:
        with translate_disk_errors(file.parent), suppress(BlockingIOError):
            descriptor = _try_lock(file, shared)
            break
        if not has_logged_wait and time.monotonic() - start_time >= LOCK_TIMEOUT_S:
            if not wait:
                raise _make_busy_error(file, name)
            print(f"{name}: waiting for another command", file=sys.stderr, flush=True)
            has_logged_wait = True
        time.sleep(0.02)
    try:
        yield
    finally:
        if delete_on_release:
            with suppress(OSError):
                file.unlink()
        _close_descriptor(descriptor)


def list_lock_descriptors() -> list[int]:
    """Return the descriptors of this process's locks, for a child process to inherit."""
    return list(_open_descriptors)


def _try_lock(file: Path, shared: bool) -> int | None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(file, os.O_CREAT | (os.O_RDONLY if shared else os.O_RDWR), 0o666)
    except OSError:
        if shared:
            return None
        raise
    _open_descriptors.add(descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_NB | (fcntl.LOCK_SH if shared else fcntl.LOCK_EX))
        if not os.path.samestat(os.fstat(descriptor), file.stat()):
            raise BlockingIOError  # The previous holder deleted the file after it was opened.
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            _warn_locks_unsupported()
            return descriptor
        _close_descriptor(descriptor)
        if error.errno in (errno.ENOENT, errno.ESTALE, errno.EACCES):
            raise BlockingIOError from None
        raise
    return descriptor


def _make_busy_error(file: Path, name: str) -> LockBusyError:
    actual = "another command is running it"
    with suppress(BlockingIOError):
        _close_descriptor(_try_lock(file, shared=True))
        actual = "another command is reading its output"
    return LockBusyError(
        name, "no other command using this stage or file", actual, "wait for that command to finish"
    )


@cache
def _warn_locks_unsupported() -> None:
    print(
        "warning: this file system does not support locks; do not run conflicting commands at once",
        file=sys.stderr,
    )


def _close_descriptor(descriptor: int | None) -> None:
    if descriptor in _open_descriptors:
        _open_descriptors.remove(descriptor)
        os.close(descriptor)


def _close_all_descriptors() -> None:
    for descriptor in list(_open_descriptors):
        _close_descriptor(descriptor)


# Forked data loader workers must not keep the locks of a killed training process.
os.register_at_fork(after_in_child=_close_all_descriptors)
