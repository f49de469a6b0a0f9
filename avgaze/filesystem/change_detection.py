"""Detecting that a file changed between being hashed and being read."""

import os
from collections.abc import Iterable
from pathlib import Path

from avgaze.core.errors import AvgazeError


class FileChangeGuard:
    """A context manager that raises on exit if a file has changed since the guard was created.

    Create it before hashing the files. Its error replaces any error from the block, which would
    misreport the changed file as corrupt.
    """

    def __init__(self, paths: Iterable[str | Path]) -> None:
        self._signatures = {path: get_file_signature(path) for path in paths}

    def check_unchanged(self) -> None:
        """Raise if a file was modified or removed since the guard was created."""
        for path, expected in self._signatures.items():
            if (actual := get_file_signature(path)) != expected:
                raise AvgazeError(
                    path,
                    "a file that is not modified while it is read",
                    f"the file was {'changed' if actual else 'removed'} during this run",
                    "wait until the file is completely written, then run the command again",
                ) from None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.check_unchanged()


def get_file_signature(path: str | Path) -> tuple[int, ...] | None:
    """Return the file's size, mtime and ctime, or None if it does not exist.

    No program can reset ctime. The inode is omitted because it differs between nodes on some
    network file systems.
    """
    try:
        status = os.stat(path)  # noqa: PTH116 - Twice as fast as Path.stat.
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
