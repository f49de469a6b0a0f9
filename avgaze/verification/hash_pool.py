"""Concurrent hashing of files, each only once, while the other checks run."""

import hashlib
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from pathlib import Path

from avgaze.core.progress import track_progress

# Large, because a thread must reacquire the GIL after each read.
_CHUNK_BYTES = 2**23


class HashPool:
    """Deduplicates hashing tasks on an executor, and counts their files and bytes."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._submitted: dict[Path, tuple[Future[str], int]] = {}
        self.file_count = self.byte_count = 0

    def submit_task(
        self, key: Path, compute_digest: Callable[[], str], byte_count: int, file_count: int
    ) -> Future[str]:
        """Return the future of the task `key`, submitting `compute_digest` if the key is new."""
        if key not in self._submitted:
            self._submitted[key] = self._executor.submit(compute_digest), byte_count
            self.file_count += file_count
            self.byte_count += byte_count
        return self._submitted[key][0]

    def submit_sha256(self, path: Path) -> Future[str] | None:
        """Return the future SHA-256 of `path`, or None if it is not a file."""
        if not path.is_file():
            return None
        return self.submit_task(
            path, partial(compute_file_digest, path, "sha256"), path.stat().st_size, 1
        )

    def compute_md5s(self, paths: list[Path]) -> list[str]:
        """Return the MD5 of each of `paths`, computed concurrently."""
        return list(self._executor.map(partial(compute_file_digest, algorithm="md5"), paths))

    def wait_for_digests(self) -> None:
        """Wait for all submitted tasks, showing progress."""
        with track_progress("verify", self.byte_count) as advance:
            for future, byte_count in self._submitted.values():
                future.result()
                advance(byte_count)


def compute_file_digest(path: Path, algorithm: str) -> str:
    """Return the hexadecimal digest of `path`, or a text with the error if it is unreadable."""
    digest = hashlib.new(algorithm, usedforsecurity=False)
    try:
        with path.open("rb", buffering=0) as file:
            buffer = memoryview(bytearray(min(_CHUNK_BYTES, path.stat().st_size + 1)))
            while size := file.readinto(buffer):
                digest.update(buffer[:size])
    except OSError as error:
        return f"unknown ({error.strerror})"
    return digest.hexdigest()
