"""A cache on disk of decoded frames and optical flow, which all processes of a workspace share.

Each video has one sparse, memory-mapped file with a record for each frame. A record is written when
its frame is first decoded, and ends with a checksum, which each process verifies before it uses the
record. A kill, a power loss or a full disk can therefore only cause a frame to be decoded again.
Writers need no lock, because all of them write the same bytes. The features of `fast` are stored in
the same way, with a record for each sampled frame.
"""

import math
import os
import platform
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from avgaze.core.errors import AvgazeError
from avgaze.core.workspace import Workspace
from avgaze.filesystem.hashing import hash_json
from avgaze.filesystem.locks import acquire_lock

LIMIT_VARIABLE = "AVGAZE_FRAME_CACHE_GB"
_DEFAULT_LIMIT_GB = 32
_MIN_FREE_DISK_BYTES = 2 * 10**9
# Evicting recently used files would make two experiments evict each other's frames.
_MIN_EVICTION_AGE_S = 7 * 24 * 3600
# Records share no page, so an NFS client never writes back a stale copy of another record.
_PAGE_BYTES = 4096
_CHECKSUM_BYTES = 4
_FILE_SUFFIX = ".frames"

# Takes frame indices in ascending order, and returns the array of each.
FrameDecoder = Callable[[Sequence[int]], Iterable[NDArray[Any]]]


def get_limit_bytes() -> int:
    """Return the size limit of the frame cache, from `LIMIT_VARIABLE` or the default."""
    text = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_LIMIT_GB)
    with suppress(ValueError, OverflowError):
        if float(text) >= 0:
            return int(float(text) * 1e9)
    expected, fix = "a number of gigabytes, at least 0", "correct the variable, or unset it"
    raise AvgazeError(LIMIT_VARIABLE, expected, repr(text), fix)


class FrameCache:
    """The cache files in `directory`, whose total size stays within `limit_bytes`."""

    def __init__(self, directory: Path, limit_bytes: int) -> None:
        self.directory, self._limit_bytes = directory, limit_bytes

    @classmethod
    def from_workspace(cls, workspace: Workspace) -> "FrameCache | None":
        """Return the cache of `workspace`, or None if it is disabled or cannot be written."""
        if not (limit_bytes := get_limit_bytes()):
            return None
        directory = workspace.frame_cache_directory.absolute()
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
        return cls(directory, limit_bytes) if os.access(directory, os.W_OK) else None

    def open_video(
        self, key: object, frame_count: int, shape: tuple[int, ...], dtype: DTypeLike
    ) -> "CachedVideo":
        """Return the cached arrays of one video, without accessing the disk yet.

        `key` is a JSON value that identifies the encoded data and the code that decodes it.
        """
        # OpenCV selects its resizing code by the instruction set, which can change the rounding.
        decoder = cv2.__version__, platform.machine(), cv2.getCPUFeaturesLine()
        digest = hash_json([key, decoder, frame_count, shape, np.dtype(dtype).str])
        return CachedVideo(self, f"{digest[:32]}{_FILE_SUFFIX}", frame_count, shape, dtype)

    def allocate_file(self, path: Path, byte_count: int) -> bool:
        """Ensure that `path` has `byte_count` bytes, and return False if they exceed the limit."""
        if _has_size(path, byte_count):
            with suppress(OSError):  # Only the file's owner may be permitted to.
                os.utime(path)
            return True
        with acquire_lock(self.directory / "lock", "the frame cache", wait=True):
            if _has_size(path, byte_count):
                return True
            path.unlink(missing_ok=True)
            if not self._ensure_space(byte_count):
                return False
            with path.open("ab") as file:
                file.truncate(byte_count)
        return True

    def _ensure_space(self, byte_count: int) -> bool:
        """Return whether `byte_count` more bytes fit, after evicting old files as necessary."""
        files = [
            (entry.stat(), Path(entry.path))
            for entry in os.scandir(self.directory)
            if entry.name.endswith(_FILE_SUFFIX)
        ]
        # A sparse file counts with its full size, because it can be filled without another check.
        total_bytes = byte_count + sum(status.st_size for status, _ in files)
        written_bytes = 512 * sum(status.st_blocks for status, _ in files)
        available_bytes = shutil.disk_usage(self.directory).free + written_bytes
        limit_bytes = min(self._limit_bytes, (available_bytes - _MIN_FREE_DISK_BYTES) // 2)
        for status, path in sorted(files, key=lambda file: file[0].st_mtime):
            if total_bytes <= limit_bytes or time.time() - status.st_mtime < _MIN_EVICTION_AGE_S:
                break
            path.unlink(missing_ok=True)
            total_bytes -= status.st_size
        return total_bytes <= limit_bytes


def _has_size(path: Path, byte_count: int) -> bool:
    return path.is_file() and path.stat().st_size == byte_count


class CachedVideo:
    """One array of `shape` and `dtype` for each frame of a video, in the cache file `name`."""

    def __init__(
        self,
        cache: FrameCache,
        name: str,
        frame_count: int,
        shape: tuple[int, ...],
        dtype: DTypeLike,
    ) -> None:
        self._cache, self._path, self._frame_count = cache, cache.directory / name, frame_count
        array_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        self._record_bytes = _PAGE_BYTES * math.ceil((array_bytes + _CHECKSUM_BYTES) / _PAGE_BYTES)
        self._record_dtype = np.dtype(
            {"names": ["array"], "formats": [(dtype, shape)], "itemsize": self._record_bytes}
        )
        self._padding = bytes(self._record_bytes - array_bytes - _CHECKSUM_BYTES)
        self._is_usable = True
        self._arrays: NDArray[Any] | None = None
        self._is_verified = bytearray(frame_count)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_arrays": None, "_is_verified": bytearray(self._frame_count)}

    def read_arrays(self, frames: Sequence[int], decode: FrameDecoder) -> list[NDArray[Any]]:
        """Return the arrays of `frames`, possibly read-only. Uncached ones come from `decode`."""
        arrays = self._map_file()
        if arrays is None:
            missing = sorted(set(frames))
        else:
            self._verify_records(arrays, {n for n in frames if not self._is_verified[n]})
            missing = sorted({n for n in frames if not self._is_verified[n]})
        decoded = dict(zip(missing, decode(missing), strict=True)) if missing else {}
        if arrays is None:
            return [decoded[n] for n in frames]
        self.write_arrays(decoded)
        return [decoded[n] if n in decoded else arrays[n] for n in frames]

    @property
    def is_usable(self) -> bool:
        """Whether the file is within the limit and could be created."""
        return self._map_file() is not None

    def find_arrays(self, frames: Sequence[int]) -> list[NDArray[Any]] | None:
        """Return the read-only arrays of `frames`, or None unless all of them are cached."""
        if (arrays := self._map_file()) is None:
            return None
        self._verify_records(arrays, {n for n in frames if not self._is_verified[n]})
        return [arrays[n] for n in frames] if all(self._is_verified[n] for n in frames) else None

    def _map_file(self) -> NDArray[Any] | None:
        """Return the arrays in the file, or None if it exceeds the limit or cannot be created."""
        if self._arrays is None and self._is_usable:
            byte_count = self._frame_count * self._record_bytes
            with suppress(OSError, ValueError, AvgazeError):
                if self._cache.allocate_file(self._path, byte_count):
                    # Unlike Python 3.12's `mmap`, Arrow keeps no descriptor open for each video.
                    with pa.memory_map(str(self._path)) as file:
                        content = memoryview(file.read_buffer()).toreadonly()
                    records = np.frombuffer(content, self._record_dtype, self._frame_count)
                    self._arrays = records["array"]
            self._is_usable = self._arrays is not None
        return self._arrays

    def _verify_records(self, arrays: NDArray[Any], frames: set[int]) -> None:
        if not frames:
            return
        with suppress(OSError), self._path.open("rb", buffering=0) as file:
            for frame in frames:
                offset = (frame + 1) * self._record_bytes - _CHECKSUM_BYTES
                checksum = os.pread(file.fileno(), _CHECKSUM_BYTES, offset)
                # An unwritten record is not accessed: on a full tmpfs, that would raise SIGBUS.
                if any(checksum) and checksum == self._compute_checksum(frame, arrays[frame]):
                    self._is_verified[frame] = True

    def write_arrays(self, arrays: dict[int, NDArray[Any]]) -> None:
        """Write with `pwrite`, because a full disk raises SIGBUS in a writable memory map."""
        if not arrays:
            return
        with suppress(OSError), self._path.open("r+b", buffering=0) as file:
            for frame, array in arrays.items():
                record = b"".join([array.data, self._padding, self._compute_checksum(frame, array)])
                os.pwrite(file.fileno(), record, frame * self._record_bytes)

    def _compute_checksum(self, frame: int, array: NDArray[Any]) -> bytes:
        seed = zlib.crc32(f"{self._path.name} {frame}".encode())
        return zlib.crc32(array.data, seed).to_bytes(_CHECKSUM_BYTES)
