"""Access to the files of a shard directory on the local disk."""

import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

from avgaze.core.errors import AvgazeError

EXPECTED_FILE = "the file that the manifest records"
MODIFIED_FILE = "a modified or truncated file"
_CHUNK_BYTES = 2**22  # Large, because each chunk of an object in S3 is one request.


class ShardStorage:
    """The files in `directory`. Subclasses read them from remote storage.

    `producer_command` is the command that writes the files, which errors suggest as the fix.
    """

    def __init__(self, directory: Path, producer_command: str) -> None:
        self.directory, self.producer_command = directory, producer_command

    @contextmanager
    def open_local_copy(self, name: str) -> Iterator[Path]:
        """Yield a local path of the file. A handle opened in the block stays valid after it."""
        yield self.directory / name

    def read_range(self, name: str, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`, or fewer if the file ends sooner."""
        try:
            descriptor = os.open(f"{self.directory}/{name}", os.O_RDONLY)
        except FileNotFoundError:
            raise self.make_corrupt_file_error(name, "a missing file") from None
        try:
            return os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)

    def iter_chunks(self, name: str) -> Generator[bytes]:
        """Yield the file's bytes in order, in non-empty chunks."""
        offset = 0
        while chunk := self.read_range(name, offset, _CHUNK_BYTES):
            yield chunk
            if len(chunk) < _CHUNK_BYTES:
                return
            offset += len(chunk)

    def make_corrupt_file_error(self, name: str, actual: str = MODIFIED_FILE) -> AvgazeError:
        """Return the error for a file that does not match the manifest."""
        fix = f"run `{self.producer_command}`"
        return AvgazeError(self.directory / name, EXPECTED_FILE, actual, fix)
