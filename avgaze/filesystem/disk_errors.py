"""Translating a full disk or a missing permission into an `AvgazeError`.

The translation needs an `OSError` with an errno. polars, `torch.save` and OpenCV do not raise one,
so serialize their output in memory and write it with Python. For a subprocess such as FFmpeg, the
`raise_if_*` functions recover the errno.
"""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from avgaze.core.errors import NO_SPACE_REASONS, AvgazeError

_BLOCK_BYTES, _PROBE_BYTES = 2**12, 2**20


@contextmanager
def translate_disk_errors(directory: Path) -> Iterator[None]:
    """Convert a disk space or permission error in the block to an `AvgazeError`.

    The error names `directory` unless the `OSError` has a path. Enter this inside any cleanup
    block, because free space decides which disk is named, and cleanup changes it.
    """
    try:
        yield
    except OSError as error:
        name = error.filename2 or error.filename
        file = Path(name) if isinstance(name, str | Path) else None
        if error.errno in NO_SPACE_REASONS:
            disk_error = _make_no_space_error(error.errno, file, directory)
        elif error.errno == errno.EROFS or (isinstance(error, PermissionError) and file):
            disk_error = _make_permission_error(error, file, directory)
        else:
            raise
        for note in getattr(error, "__notes__", ()):
            disk_error.add_note(note)
        raise disk_error from None


def _make_no_space_error(error_code: int, file: Path | None, directory: Path) -> AvgazeError:
    directory, fix = (
        find_existing_directory(file.parent if file else directory),
        "free up disk space",
    )
    if not file and error_code == errno.ENOSPC:  # A failed write has no path.
        temporary_directory = Path(tempfile.gettempdir())
        if _has_less_free_space(temporary_directory, directory):
            directory = temporary_directory
            fix += " or set TMPDIR to a directory on a larger disk"
    fix += ", then run the command again; finished work is kept"
    return AvgazeError(directory, "enough disk space to write", NO_SPACE_REASONS[error_code], fix)


def _has_less_free_space(first: Path, second: Path) -> bool:
    is_other_device = first.stat().st_dev != second.stat().st_dev
    return is_other_device and shutil.disk_usage(first).free < shutil.disk_usage(second).free


def _make_permission_error(error: OSError, file: Path | None, directory: Path) -> AvgazeError:
    directory = find_existing_directory(file.parent if file else directory)
    path = file if file and os.path.lexists(file) else directory
    if isinstance(error, PermissionError):
        is_unreadable = path == file and not os.access(path, os.R_OK)
        if is_unreadable or not os.access(directory, os.X_OK):
            actual = f"you have no read permission ({error.strerror})"
            return AvgazeError(path, "permission to read", actual, "ask the owner for permission")
    return AvgazeError(
        path if os.access(directory, os.W_OK) else directory,
        "permission to write",
        f"the path is read-only for you ({error.strerror})",
        "get write permission, or work in another directory",
    )


def find_existing_directory(path: Path) -> Path:
    """Return the nearest existing directory at or above `path`, outside any `.partial` one."""
    path = path.absolute()
    candidates = (
        candidate
        for candidate in (path, *path.parents)
        if not any(part.endswith(".partial") for part in candidate.parts)
    )
    return next(filter(os.path.isdir, candidates))  # Path.is_dir can raise PermissionError.


def raise_if_no_space(stderr: str) -> None:
    """Raise `OSError` if a subprocess reported a lack of disk space in `stderr`."""
    for error_code in NO_SPACE_REASONS:
        if os.strerror(error_code) in stderr:
            raise OSError(error_code, os.strerror(error_code))


def raise_if_cannot_grow(descriptor: int) -> None:
    """Raise `OSError` if a file that a subprocess wrote cannot be extended.

    FFmpeg's filters ignore failed writes. The file's content is left unchanged.
    """
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode):
        try:
            os.pwrite(descriptor, bytes(_BLOCK_BYTES), status.st_size)
            os.ftruncate(descriptor, status.st_size)
        except OSError as error:
            if error.errno in NO_SPACE_REASONS:
                raise


def raise_if_nearly_full(directory: Path) -> None:
    """Raise `OSError` if a test write fails, to explain a subprocess that failed silently."""
    with tempfile.TemporaryFile(dir=find_existing_directory(directory)) as probe_file:
        probe_file.write(bytes(_PROBE_BYTES))
