"""Reading one video's rows of a stored table, so that memory does not grow with the dataset."""

import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from cachetools import LRUCache, cached
from numpy.typing import NDArray

_CACHE_BYTES = 128 * 2**20  # For all tables together.

Columns = dict[str, NDArray[Any]]
ColumnNames = tuple[str, ...] | None

_lock = threading.Lock()
# A forked loader worker must not inherit the lock while another thread holds it.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def _estimate_size_bytes(columns: Columns) -> int:
    return 1024 + sum(column.nbytes for column in columns.values())


class _RowGroup(NamedTuple):
    position: int
    frames: range | None


class VideoTable(Mapping[str, Columns]):
    """A mapping from video to columns, over a Parquet file with one video per row group."""

    def __init__(self, file: pa.NativeFile, digest: str) -> None:
        self._file, self._digest, self._metadata = file, digest, pq.read_metadata(file)
        self.columns: list[str] = self._metadata.schema.names
        self._row_groups: dict[str, list[_RowGroup]] = defaultdict(list)
        for position in range(self._metadata.num_row_groups):
            if (group := self._metadata.row_group(position)).num_rows:
                frames = None
                if "frame" in self.columns:
                    bounds = group.column(self.columns.index("frame")).statistics
                    frames = range(bounds.min, bounds.max + 1)
                video_bounds = group.column(self.columns.index("video")).statistics
                assert video_bounds.min == video_bounds.max
                self._row_groups[video_bounds.min].append(_RowGroup(position, frames))

    def __getitem__(self, video: str) -> Columns:
        if video not in self._row_groups:
            raise KeyError(video)
        return self.read_cached_row_groups(video, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._row_groups)

    def __len__(self) -> int:
        return len(self._row_groups)

    def read_cached_row_groups(
        self, video: str, column_names: ColumnNames, frame: int | None = None
    ) -> Columns:
        """Return the row groups of `video` that contain `frame` (default: all), through a cache."""
        columns: Columns = self._read_with_cache(self._find_row_groups(video, frame), column_names)
        return columns

    def read_uncached_rows(self, video: str, column_names: ColumnNames) -> Columns:
        """Return all rows of `video`, bypassing the cache, which a full scan would only evict."""
        return self._read_row_groups(self._find_row_groups(video, None), column_names)

    def count_rows(self, video: str) -> int:
        """Return the number of rows of `video`, from the metadata."""
        return sum(
            self._metadata.row_group(position).num_rows
            for position in self._find_row_groups(video, None)
        )

    def _find_row_groups(self, video: str, frame: int | None) -> tuple[int, ...]:
        groups = self._row_groups.get(video, ())
        return tuple(
            position
            for position, frames in groups
            if frame is None or not frames or frames[0] <= frame <= frames[-1]
        )

    @cached(
        LRUCache(_CACHE_BYTES, _estimate_size_bytes),
        lambda self, groups, column_names: (self._digest, groups, column_names),
        _lock,
    )
    def _read_with_cache(self, groups: tuple[int, ...], column_names: ColumnNames) -> Columns:
        return self._read_row_groups(groups, column_names)

    def _read_row_groups(self, groups: tuple[int, ...], column_names: ColumnNames) -> Columns:
        requested_names = list(column_names or (name for name in self.columns if name != "video"))
        # A separate reader without Arrow's thread pool is safe in any thread or forked worker.
        reader = pq.ParquetFile(self._file, metadata=self._metadata, pre_buffer=False)
        table = reader.read_row_groups(groups, requested_names, use_threads=False)
        return {name: _to_array(table[name]) for name in requested_names}


def _to_array(column: pa.ChunkedArray) -> NDArray[Any]:
    if not (pa.types.is_large_string(column.type) or pa.types.is_string(column.type)):
        return column.to_numpy()  # type: ignore[no-any-return]
    # Create one Python object per distinct string, not per row.
    encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
    return encoded.dictionary.to_numpy(False)[encoded.indices.to_numpy()]  # type: ignore[no-any-return]
