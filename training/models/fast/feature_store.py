"""Computation and storage of the features that no training changes.

A `FeatureExtractor` defines a sequence of rows for each video, such as one for each key frame. Rows
are always computed in the same chunks of one video. Their values therefore depend neither on the
clips that request them nor on what the cache holds.
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, MutableMapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, override

import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray
from torch import Tensor

from avgaze.artifacts.code_dependencies import compute_code_digest
from avgaze.core.errors import AvgazeError
from avgaze.core.progress import track_progress
from avgaze.filesystem.atomic import require_free_disk
from avgaze.preprocessing.splits.duplicates import VideoKey
from avgaze.training.data.frame_cache import CachedVideo, FrameCache
from avgaze.training.data.inputs import InputReader
from avgaze.training.models.layers import disable_autocast

_MAX_THREAD_COUNT = 16
_RECENT_CHUNK_COUNT = 16  # Covers a batch of consecutive clips at any frame rate.

RowId = tuple[VideoKey, bool, int]  # The video, whether it is mirrored, and the row's index.


class FeatureExtractor(ABC):
    """Computes rows of `row_shape` and `row_dtype`, `chunk_length` at a time.

    `orientations` lists the values of `mirrored` for which training needs rows.
    """

    row_shape: tuple[int, ...]
    row_dtype: np.dtype[Any]
    chunk_length: int
    orientations: tuple[bool, ...] = (False,)

    @abstractmethod
    def count_rows(self, video: VideoKey) -> int:
        """Return the number of rows of `video`."""

    @abstractmethod
    def describe_rows(self, video: VideoKey) -> object:
        """Return a JSON value of all that the rows depend on, besides the frames and the code."""

    @abstractmethod
    def decode_inputs(self, video: VideoKey, mirrored: bool, indices: range) -> NDArray[Any]:
        """Return the inputs for the rows at `indices`. Several threads call this at once."""

    def compute_rows(self, inputs: Tensor) -> Tensor:
        """Return the rows for `inputs`, which are on the device, without making the host wait."""
        return inputs

    def transform_rows(self, rows: Tensor) -> Tensor:
        """Return `rows` as clips use them. Unlike `rows`, the result is not cached on disk."""
        return rows


class _Series(NamedTuple):
    """The rows of one video in one orientation, which one cache file holds."""

    extractor: FeatureExtractor
    video: VideoKey
    mirrored: bool

    @property
    def row_count(self) -> int:
        return self.extractor.count_rows(self.video)

    @property
    def byte_count(self) -> int:
        row_bytes = math.prod(self.extractor.row_shape) * self.extractor.row_dtype.itemsize
        return row_bytes * self.row_count

    def list_chunks(self, start: int = 0, max_count: int | None = None) -> list["_Chunk"]:
        """Return at most `max_count` chunks, from the one whose first row is `start`."""
        row_count, length = self.row_count, self.extractor.chunk_length
        starts = range(start, row_count, length)[:max_count]
        return [_Chunk(self, range(first, min(first + length, row_count))) for first in starts]


class _Chunk(NamedTuple):
    series: _Series
    indices: range

    @property
    def key(self) -> "_ChunkKey":
        return self.series, self.indices.start


_ChunkKey = tuple[tuple[FeatureExtractor, VideoKey, bool], int]  # The series and the first row.


class FeatureStore:
    """Provides rows on `device` for consecutive clips, in constant memory.

    A chunk comes from the cache of `reader` if that has it, and is added to the cache otherwise.
    While the device computes, threads read or decode the next chunks and write the finished ones.
    """

    def __init__(self, reader: InputReader, device: torch.device) -> None:
        self.device, self._reader = device, reader
        thread_count = min(torch.get_num_threads(), _MAX_THREAD_COUNT)
        self._pool, self._read_ahead_count = ThreadPoolExecutor(thread_count), 2 * thread_count
        self._files: dict[_Series, CachedVideo | None] = {}
        self._loaded_chunks: MutableMapping[_ChunkKey, Sequence[Tensor]]
        self._loaded_chunks = LRUCache(_RECENT_CHUNK_COUNT)
        # Bounded, because a caller can leave a video before its end.
        self._reads: MutableMapping[_Chunk, Future[tuple[Tensor, bool]]]
        self._reads = LRUCache(4 * (self._read_ahead_count + 1))
        self._writes: deque[Future[None]] = deque()

    def gather_rows(self, extractor: FeatureExtractor, row_ids: Sequence[RowId]) -> Tensor:
        """Return the rows `row_ids` of `extractor`, stacked on the device."""
        rows = []
        for video, mirrored, index in row_ids:
            series, offset = (extractor, video, mirrored), index % extractor.chunk_length
            if (chunk_rows := self._loaded_chunks.get((series, index - offset))) is None:
                chunks = _Series(*series).list_chunks(index - offset, 1 + self._read_ahead_count)
                chunk_rows = self._load_first_chunk(chunks)
            rows.append(chunk_rows[offset])
        return torch.stack(rows)

    def wait_for_writes(self) -> None:
        """Block until the computed chunks are in the cache."""
        while self._writes:
            self._writes.popleft().result()

    def close(self) -> None:
        """Stop the threads, and release the rows and the memory-mapped files."""
        self._pool.shutdown(cancel_futures=True)
        for mapping in (self._files, self._loaded_chunks, self._reads):
            mapping.clear()

    def _load_first_chunk(self, chunks: Sequence[_Chunk]) -> Sequence[Tensor]:
        """Return the rows of the first of `chunks`, and start to read the others."""
        chunk, extractor = chunks[0], chunks[0].series.extractor
        read = self._reads.pop(chunk, None) or self._start_read(chunk)
        for next_chunk in chunks[1:]:
            if next_chunk not in self._reads and next_chunk.key not in self._loaded_chunks:
                self._reads[next_chunk] = self._start_read(next_chunk)
        host_tensor, is_cached = read.result()
        rows = host_tensor.to(self.device, non_blocking=self.device.type == "cuda")
        with disable_autocast(rows):
            if not is_cached:
                rows = extractor.compute_rows(rows)
                self._start_write(chunk, rows)
            chunk_rows = self._loaded_chunks[chunk.key] = extractor.transform_rows(rows).unbind()
        return chunk_rows

    def _start_read(self, chunk: _Chunk) -> Future[tuple[Tensor, bool]]:
        return self._pool.submit(self._read_chunk, chunk, self._get_file(chunk.series))

    def _read_chunk(self, chunk: _Chunk, file: CachedVideo | None) -> tuple[Tensor, bool]:
        """Return the cached rows of `chunk` and True, or else its decoded inputs and False."""
        extractor, video, mirrored = chunk.series
        rows = file.find_arrays(chunk.indices) if file else None
        array = np.stack(rows) if rows else extractor.decode_inputs(video, mirrored, chunk.indices)
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self.device.type == "cuda" else tensor, bool(rows)

    def _start_write(self, chunk: _Chunk, rows: Tensor) -> None:
        def write_rows(file: CachedVideo, rows: Tensor) -> None:
            file.write_arrays(dict(zip(chunk.indices, rows.cpu().numpy(), strict=True)))
            file.find_arrays(chunk.indices)  # Verified records outlive the deletion of their file.

        while self._writes and self._writes[0].done():
            self._writes.popleft().result()
        if file := self._get_file(chunk.series):
            # On CUDA, the thread waits for the rows. MPS cannot be used from another thread.
            rows = rows if rows.is_cuda else rows.cpu()
            self._writes.append(self._pool.submit(write_rows, file, rows))

    def _get_file(self, series: _Series) -> CachedVideo | None:
        if series not in self._files:
            self._files[series] = self._open_file(series)
        return self._files[series]

    def _open_file(self, series: _Series) -> CachedVideo | None:
        """Return the file of `series` in the workspace's cache, if that exists and has space."""
        if series.video not in self._reader.video_caches:
            return None
        file = _open_series(series, *self._reader.video_caches[series.video])
        return file if file.is_usable else None


class TrainingFeatureStore(FeatureStore):
    """Provides the rows of `extractors` for clips in any order, after `store_videos`.

    If the rows of all videos fit on the GPU, they stay there. Otherwise they are read from
    memory-mapped files, which are in `spill_directory` where the cache has no space.
    """

    def __init__(
        self,
        reader: InputReader,
        device: torch.device,
        extractors: Sequence[FeatureExtractor],
        spill_directory: Path,
    ) -> None:
        super().__init__(reader, device)
        self._extractors, self._spill_cache = extractors, _UnlimitedCache(spill_directory, 0)
        self._spilled_bytes = 0
        total_bytes = sum(series.byte_count for series in self._list_series(reader.sources))
        self._is_resident = total_bytes <= _get_max_resident_bytes(device)
        if self._is_resident:
            self._loaded_chunks = {}

    def store_videos(self, videos: Iterable[VideoKey], label: str) -> None:
        """Load or compute all rows of `videos`. `label` names the progress bar."""
        if unstored := self._store_series(self._list_series(videos), label):
            # The cache was deleted in the meantime, or its files cannot be written.
            self._files |= {series: self._open_spill_file(series) for series in unstored}
            self._loaded_chunks.clear()
            if unstored := self._store_series(unstored, label):
                expected = "enough disk space to store the features until training ends"
                actual = f"{len(unstored)} files that could not be written"
                fix = "check the free disk space, the quota and the permissions"
                raise AvgazeError(self._spill_cache.directory, expected, actual, fix)
        # From here on no thread may outlast a call, or it could break the capture of a CUDA graph.
        self._read_ahead_count = 0

    def _store_series(self, all_series: Sequence[_Series], label: str) -> list[_Series]:
        """Load or compute `all_series`, and return those that each clip would compute again."""
        files = list(map(self._get_file, all_series))
        self._spill_cache.require_space(self._spilled_bytes)
        chunks = [chunk for series in all_series for chunk in series.list_chunks()]
        with track_progress(f"{label}, features", len(chunks)) as advance:
            for index in range(len(chunks)):
                self._load_first_chunk(chunks[index : index + 1 + self._read_ahead_count])
                advance(1)
            self.wait_for_writes()
        if self._is_resident:
            return []
        return [
            series
            for series, file in zip(all_series, files, strict=True)
            if not (file and file.find_arrays(range(series.row_count)))
        ]

    @override
    def gather_rows(self, extractor: FeatureExtractor, row_ids: Sequence[RowId]) -> Tensor:
        if not self._is_resident and (arrays := self._find_stored_rows(extractor, row_ids)):
            rows = extractor.transform_rows(torch.from_numpy(np.stack(arrays)).to(self.device))
        else:  # This loads the chunks of other ranks, and computes any that were lost.
            rows = super().gather_rows(extractor, row_ids)
            self.wait_for_writes()
        return rows

    def _find_stored_rows(
        self, extractor: FeatureExtractor, row_ids: Sequence[RowId]
    ) -> list[NDArray[Any]] | None:
        rows = []
        for (video, mirrored), group in groupby(row_ids, lambda row_id: row_id[:2]):
            file = self._get_file(_Series(extractor, video, mirrored))
            if not file or not (arrays := file.find_arrays([index for _, _, index in group])):
                return None
            rows += arrays
        return rows

    def _list_series(self, videos: Iterable[VideoKey]) -> list[_Series]:
        return [
            _Series(extractor, video, mirrored)
            for video in videos
            for extractor in self._extractors
            for mirrored in extractor.orientations
        ]

    @override
    def _open_file(self, series: _Series) -> CachedVideo | None:
        if (file := super()._open_file(series)) or self._is_resident:
            return file
        return self._open_spill_file(series)

    def _open_spill_file(self, series: _Series) -> CachedVideo:
        self._spilled_bytes += series.byte_count
        # The directory belongs to one training, in which a video's name identifies its frames.
        return _open_series(series, self._spill_cache, series.video)


class _UnlimitedCache(FrameCache):
    """A cache that holds every file, for rows that a training cannot do without."""

    @override
    def allocate_file(self, path: Path, byte_count: int) -> bool:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.truncate(byte_count)
        return True

    def require_space(self, byte_count: int) -> None:
        """Raise unless the disk can hold `byte_count` bytes, including those already written."""
        written_bytes = 512 * sum(path.stat().st_blocks for path in self.directory.glob("*"))
        purpose = "for features, until training ends"
        require_free_disk(self.directory, byte_count - written_bytes, purpose)


def _get_max_resident_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else 0


def _open_series(series: _Series, cache: FrameCache, frames_key: object) -> CachedVideo:
    extractor, video, mirrored = series
    code_digest = compute_code_digest(type(extractor).__module__)
    key = [
        frames_key,
        code_digest,
        extractor.describe_rows(video),
        extractor.chunk_length,
        mirrored,
    ]
    return cache.open_video(key, series.row_count, extractor.row_shape, extractor.row_dtype)
