"""Random access to a stored dataset's tables, frames, audio and optical flow."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from avgaze.artifacts.manifest import MANIFEST_NAME, list_alignment_findings, read_manifest
from avgaze.artifacts.schemas import AlignmentFindingRecord, FlowManifest, ShardsManifest
from avgaze.core.errors import LINE_BREAK, AvgazeError, format_list
from avgaze.filesystem.hashing import hash_file
from avgaze.preprocessing.media.fingerprint import FINGERPRINTS_FILE, THUMBNAIL_SIDE, Fingerprint
from avgaze.preprocessing.shards.local_storage import ShardStorage
from avgaze.preprocessing.shards.video_table import VideoTable

_DECODE_FLAGS_BY_REDUCTION = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
    1: cv2.IMREAD_COLOR,
}
# Reading through a gap of up to this size costs less than a second request.
_MAX_COALESCED_GAP_BYTES = 2**18
_POINT_COLUMNS = ("frame", "x", "y")

Size = tuple[int, int]  # Width, height.
# Takes a shard directory and the command that writes it.
StorageFactory = Callable[[Path, str], ShardStorage]
ByteRange = tuple[str, int, int]  # (shard, offset, size)


@dataclass(frozen=True, kw_only=True)
class StoredVideo:
    """One row of videos.parquet."""

    video: str
    n_frames: int
    fps: float
    width: int
    height: int
    has_audio: bool
    shards: list[str]
    duration_s: float
    first_frame_s: float
    stored_width: int
    stored_height: int
    frames_sha256: str


class ShardDirectory[M: (ShardsManifest, FlowManifest)]:
    """Shards with an index and a manifest. Tables are verified by SHA-256 when first opened."""

    def __init__(self, storage: ShardStorage, schema: type[M]) -> None:
        self.storage, self.directory = storage, storage.directory
        with storage.open_local_copy(MANIFEST_NAME) as path:
            self.manifest: M = read_manifest(
                path, schema, producer_command=storage.producer_command
            )
            self.digest = hash_file(path)
        self._verified_versions: set[tuple[str, int, int]] = set()
        self._tables: dict[str, VideoTable] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tables": {}}

    def _open_verified_file(self, name: str) -> pa.NativeFile:
        with self.storage.open_local_copy(name) as path:
            if not path.is_file():
                raise self.storage.make_corrupt_file_error(name, "a missing file")
            version = name, path.stat().st_size, path.stat().st_mtime_ns
            if version not in self._verified_versions:
                actual, expected = hash_file(path), self.manifest["outputs"][name]
                if actual != expected:
                    mismatch = (
                        f"a modified file, with SHA-256 {actual[:8]} instead of {expected[:8]}"
                    )
                    raise self.storage.make_corrupt_file_error(name, mismatch)
            self._verified_versions.add(version)
            return pa.OSFile(str(path))

    def read_table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        """Read the whole Parquet file `name`."""
        with self._open_verified_file(name) as file:
            return pq.ParquetFile(file, read_dictionary=["video"]).read(columns)

    def open_video_table(self, name: str) -> VideoTable:
        """Return the Parquet file `name` as a table that is read one video at a time."""
        if name not in self._tables:
            self._tables[name] = VideoTable(
                self._open_verified_file(name), self.manifest["outputs"][name]
            )
        return self._tables[name]

    @property
    def index(self) -> VideoTable:
        """The shard, offset and size of each frame's data."""
        return self.open_video_table("index.parquet")

    def check_shard_name(self, shard: str) -> None:
        """Raise unless `shard`, a name from the index, is a file that the manifest lists."""
        if shard not in self.manifest["outputs"] or "/" in shard:
            actual = f"a reference to the unknown shard {shard!r}"
            raise self.storage.make_corrupt_file_error("index.parquet", actual)

    def read_range(self, shard: str, offset: int, size: int) -> bytes:
        """Return exactly `size` bytes of `shard` from `offset`."""
        self.check_shard_name(shard)
        if len(content := self.storage.read_range(shard, offset, size)) != size:
            actual = (
                f"a truncated file, with {len(content):,} of {size:,} bytes at offset {offset:,}"
            )
            raise self.storage.make_corrupt_file_error(shard, actual)
        return content

    def _read_ranges(self, byte_ranges: Iterable[ByteRange]) -> Iterator[tuple[str, memoryview]]:
        """Yield (shard, content) for each range, coalescing nearby ranges into one read."""
        groups: list[list[ByteRange]] = []
        last_shard, end = "", 0
        for shard, offset, size in byte_ranges:
            if shard != last_shard or not 0 <= offset - end <= _MAX_COALESCED_GAP_BYTES:
                groups.append([])
            groups[-1].append((shard, offset, size))
            last_shard, end = shard, offset + size
        for group in groups:
            (shard, start, _), (_, last_offset, last_size) = group[0], group[-1]
            content = memoryview(self.read_range(shard, start, last_offset + last_size - start))
            yield from (
                (shard, content[range_offset - start : range_offset - start + size])
                for _, range_offset, size in group
            )

    def _get_byte_ranges(
        self, video: str, frames: Sequence[int], offset_column: str, size_column: str
    ) -> list[ByteRange]:
        index, rows = self.index[video], np.asarray(frames, np.intp)
        columns = (index[column][rows].tolist() for column in ("shard", offset_column, size_column))
        return list(zip(*columns, strict=True))

    def _read_images(
        self, video: str, frames: Sequence[int], column_prefix: str = ""
    ) -> Iterator[tuple[str, memoryview]]:
        """Yield (shard, encoded image). `column_prefix` selects the index's offset and size."""
        return self._read_ranges(
            self._get_byte_ranges(video, frames, f"{column_prefix}offset", f"{column_prefix}size")
        )

    def _decode_image(
        self, shard: str, content: bytes | memoryview, flags: int
    ) -> NDArray[np.uint8]:
        if not content or (image := cv2.imdecode(np.frombuffer(content, np.uint8), flags)) is None:
            raise self.storage.make_corrupt_file_error(shard, "an image that cannot be decoded")
        return np.asarray(image, np.uint8)

    def read_image(
        self, video: str, frame: int, flags: int, column_prefix: str = ""
    ) -> NDArray[np.uint8]:
        """Read the image of `frame`, and decode it with the `cv2.imdecode` `flags`."""
        return self._decode_image(*next(self._read_images(video, [frame], column_prefix)), flags)


def resize_image(image: NDArray[Any], size: Size) -> NDArray[Any]:
    """Resize `image` bilinearly, halving it first while interpolation would skip pixels."""
    while True:
        height, width = image.shape[:2]
        if (width, height) == size:
            return image
        is_too_wide, is_too_tall = width >= 2.5 * size[0], height >= 2.5 * size[1]
        next_size = (
            (width // (1 + is_too_wide), height // (1 + is_too_tall))
            if is_too_wide or is_too_tall
            else size
        )
        image = cv2.resize(image, next_size, interpolation=cv2.INTER_LINEAR)


def select_decode_flags(stored_size: Size, size: Size) -> int:
    """Return the `cv2.imdecode` flags that decode a JPEG at the smallest scale covering `size`."""
    max_reduction = min(stored_size[0] / size[0], stored_size[1] / size[1])
    return next(
        flags
        for reduction, flags in _DECODE_FLAGS_BY_REDUCTION.items()
        if reduction <= max(max_reduction, 1)
    )


def decode_flow_levels(
    levels: NDArray[Any], size: Size, zero_level: int, steps_to_bound: int
) -> NDArray[np.float32]:
    """Convert 8-bit `levels` (u stacked above v) to a (height, width, uv) field in [-1, 1]."""
    field = resize_image(cv2.merge(np.split(levels, 2)).astype(np.float32), size)
    field -= zero_level
    field /= steps_to_bound
    return field


class StoredDataset(ShardDirectory[ShardsManifest]):
    """An ingested dataset: its videos, frames, audio, gaze and splits."""

    def __init__(self, directory: Path, open_storage: StorageFactory = ShardStorage) -> None:
        super().__init__(open_storage(directory, f"avgaze ingest {directory.name}"), ShardsManifest)
        self.name = self.manifest["dataset"]
        rows = self.read_table("videos.parquet").to_pylist()
        self.videos = {row["video"]: StoredVideo(**row) for row in rows}

    def get_sigma(self, video: str) -> float:
        """Return the sigma of the video's density maps, as a fraction of its width."""
        return float(self.manifest["videos"][video].get("sigma") or self.manifest["sigma"])

    @property
    def alignment_findings(self) -> list[AlignmentFindingRecord]:
        """The misalignments that the audit detected with confidence."""
        return list_alignment_findings(self.manifest)

    def require_accepted_alignment(self) -> None:
        """Raise if the audit has a finding that the declaration does not accept."""
        if findings := [finding for finding in self.alignment_findings if not finding["accepted"]]:
            codes = ", ".join(dict.fromkeys(finding["code"] for finding in findings))
            video = shlex.quote(findings[0]["videos"][0])
            fixes = [
                f"inspect the gaze with `avgaze preview {self.name} {video}`",
                findings[0]["fix"],
                f"or, if the gaze is correct, add `accept_findings: [{codes}]` to the declaration",
                "then run `dvc repro`",
            ]
            raise AvgazeError(
                self.name,
                "gaze that passes the alignment audit",
                f";{LINE_BREAK}".join(finding["message"] for finding in findings),
                f";{LINE_BREAK}".join(fixes),
            )

    @property
    def has_published_folds(self) -> bool:
        """Whether the folds come from the dataset's publication."""
        return self.manifest["folds"]["origin"] == "published"

    @property
    def is_as_published(self) -> bool:
        """Whether the dataset has all of its videos, in their published folds."""
        settings, declaration = self.manifest["settings"], self.manifest["declaration"]
        is_subset = settings["videos"] or declaration.get("without")
        return self.has_published_folds and not is_subset

    def read_fingerprint(self, video: str) -> Fingerprint:
        """Return the visual fingerprint of `video`."""
        table = self.open_video_table(FINGERPRINTS_FILE)
        (thumbnails,) = table.read_uncached_rows(video, ("pictures",))["pictures"]
        return np.frombuffer(thumbnails, np.uint8).reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)

    @cached_property
    def _splits(self) -> list[dict[str, Any]]:
        return list(self.read_table("splits.parquet").to_pylist())

    def list_split_videos(self, fold: int, role: str) -> list[str]:
        """Return the videos that have `role` in `fold`."""
        return [row["video"] for row in self._splits if (row["fold"], row["role"]) == (fold, role)]

    def read_frames(
        self, video: str, frames: Sequence[int], size: Size
    ) -> Iterator[NDArray[np.uint8]]:
        """Yield the `frames` of `video` as BGR images resized to `size`."""
        return (
            self.decode_frame(video, *encoded, size) for encoded in self._read_images(video, frames)
        )

    def decode_frame(
        self, video: str, shard: str, jpeg: bytes | memoryview, size: Size
    ) -> NDArray[np.uint8]:
        """Decode a `jpeg` of `video` as a BGR image of `size`. An error names `shard`."""
        stored_video = self.videos[video]
        flags = select_decode_flags((stored_video.stored_width, stored_video.stored_height), size)
        return resize_image(self._decode_image(shard, jpeg, flags), size)

    def read_frame(self, video: str, frame: int, size: Size) -> NDArray[np.uint8]:
        """Return one `frame` of `video` as a BGR image resized to `size`."""
        return next(self.read_frames(video, [frame], size))

    def require_maps(self, fix: str) -> None:
        """Raise an error with `fix` unless the source provided density maps."""
        if "map_size" not in self.index.columns:
            expected = "density maps provided by the source, as in the STAViS releases"
            raise AvgazeError(self.name, expected, "gaze points only", fix)

    def read_source_map(
        self, video: str, frame: int, size: Size | None = None
    ) -> NDArray[np.float32]:
        """Return the source's density map (0 to 255), resized only if `size` is given."""
        levels = self.read_image(video, frame, cv2.IMREAD_GRAYSCALE, "map_")
        return (resize_image(levels, size) if size else levels).astype(np.float32)

    def read_audio(self, video: str, frames: range) -> NDArray[np.int16]:
        """Return the samples that play during `frames`; empty if the video has no audio."""
        sample_ranges = self._get_byte_ranges(video, frames, "sound_offset", "sound_samples")
        chunks = self._read_ranges(
            (shard, offset, 2 * sample_count)
            for shard, offset, sample_count in sample_ranges
            if sample_count
        )
        return np.frombuffer(b"".join(chunk for _, chunk in chunks), "<i2")

    @property
    def _gaze_table(self) -> VideoTable:
        return self.open_video_table("fixations.parquet")

    def read_points(self, video: str, frame: int | None = None) -> NDArray[np.float64]:
        """Return the gaze of `frame`, or of all frames, as (n, xy) fractions of the frame size."""
        columns = self._gaze_table.read_cached_row_groups(video, _POINT_COLUMNS, frame)
        rows = slice(None)
        if frame is not None:
            bounds = np.array([frame, frame + 1], columns["frame"].dtype)
            rows = slice(*np.asarray(columns["frame"].searchsorted(bounds)))
        return np.column_stack([columns["x"][rows], columns["y"][rows]])

    def count_points(self, video: str) -> int:
        """Return the number of gaze points of `video`."""
        return self._gaze_table.count_rows(video)

    def read_observers(self, video: str) -> NDArray[np.object_]:
        """Return the observer of each gaze point of `video`, or None where it is unknown."""
        return self._gaze_table.read_cached_row_groups(video, ("observer",))["observer"]

    def read_point_frames(self, video: str) -> NDArray[np.int64]:
        """Return the frame index of each gaze point of `video`."""
        columns = self._gaze_table.read_uncached_rows(video, ("frame",))
        return columns["frame"].astype(np.int64, copy=False)

    def find_frames_with_gaze(self, video: str) -> NDArray[np.int64]:
        """Return the sorted indices of the frames that have at least one gaze point."""
        return np.flatnonzero(np.bincount(self.read_point_frames(video)))


class StoredFlow(ShardDirectory[FlowManifest]):
    """The optical flow shards of `dataset`, which must have been computed from its frames."""

    def __init__(
        self, directory: Path, dataset: StoredDataset, open_storage: StorageFactory = ShardStorage
    ) -> None:
        storage = open_storage(directory, f"avgaze optical-flow {directory.name}")
        super().__init__(storage, FlowManifest)
        frame_digests = {name: video.frames_sha256 for name, video in dataset.videos.items()}
        if stale := frame_digests.items() - self.manifest["inputs"].items():
            expected = f"optical flow computed from the current frames in {dataset.directory}"
            actual = f"missing or outdated flow for {format_list(sorted(dict(stale)))}"
            raise AvgazeError(directory, expected, actual, f"run `{self.storage.producer_command}`")

    def read_field(self, video: str, frame: int, size: Size) -> NDArray[np.float32]:
        """Return the (height, width, uv) flow of `frame` as a fraction of `bound_px`.

        Values are in [-1, 1] and are not rescaled with `size`.
        """
        return self.decode_field(*next(self._read_images(video, [frame])), size)

    def decode_field(self, shard: str, png: bytes | memoryview, size: Size) -> NDArray[np.float32]:
        """Decode a stored `png` as `read_field` returns it. An error names `shard`."""
        levels = self._decode_image(shard, png, cv2.IMREAD_GRAYSCALE)
        encoding = self.manifest["encoding"]
        return decode_flow_levels(levels, size, encoding["zero"], encoding["steps_to_bound"])
