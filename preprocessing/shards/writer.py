"""Writing of byte-reproducible WebDataset shards, with the offset of each member."""

import hashlib
import json
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from avgaze.artifacts.manifest import MANIFEST_NAME, write_manifest
from avgaze.artifacts.task_cache import TaskResult
from avgaze.filesystem.atomic import link_or_copy, write_atomically
from avgaze.filesystem.hashing import hash_file

FRAMES_PER_SAMPLE = 32
SAMPLES_PER_SHARD = 64
_ROWS_PER_GROUP = 2**14  # The loader reads a whole group for one frame's gaze.
INDEX_FILE = "index.parquet"

ShardSample = tuple[str, dict[str, bytes]]


def sanitize_name(video: str) -> str:
    """Return a unique name for keys and shard files, without WebDataset's special characters."""
    sanitized = re.sub(r"[^A-Za-z0-9_-]", "_", video)[:64]
    if sanitized == video:
        return video
    return f"{sanitized}-{hashlib.sha256(video.encode()).hexdigest()[:8]}"


def iter_sample_ranges(n_frames: int) -> Iterator[range]:
    """Yield the range of frames in each sample of a video."""
    for first in range(0, n_frames, FRAMES_PER_SAMPLE):
        yield range(first, min(first + FRAMES_PER_SAMPLE, n_frames))


def make_sample(
    dataset: str,
    video: str,
    frame_range: range,
    members: dict[str, bytes],
    **extra_metadata: object,
) -> ShardSample:
    """Return a sample's key and its members by extension, including its JSON metadata."""
    metadata = {
        "dataset": dataset,
        "video": video,
        "first_frame": frame_range.start,
        **extra_metadata,
    }
    key = f"{dataset}/{sanitize_name(video)}_{frame_range.start:07d}"
    return key, {"json": json.dumps(metadata).encode(), **members}


def write_shards(
    output_directory: Path, video: str, samples: Iterable[ShardSample]
) -> Iterator[tuple[str, dict[str, tuple[int, int]]]]:
    """Write `samples`, and yield each one's shard name and (offset, size) by extension."""
    samples = iter(samples)
    for shard_index, first_sample in enumerate(samples):
        shard = f"{sanitize_name(video)}-{shard_index:04d}.tar"
        with tarfile.open(output_directory / shard, "w", format=tarfile.GNU_FORMAT) as tar:
            yield shard, _add_sample(tar, first_sample)
            for sample in islice(samples, SAMPLES_PER_SHARD - 1):
                yield shard, _add_sample(tar, sample)


def _add_sample(tar: tarfile.TarFile, sample: ShardSample) -> dict[str, tuple[int, int]]:
    key, members = sample
    byte_ranges = {}
    for extension, content in members.items():
        member = tarfile.TarInfo(f"{key}.{extension}")  # uid and mtime default to 0.
        member.size = len(content)
        tar.addfile(member, pa.BufferReader(content))
        padded_size = member.size + -member.size % tarfile.BLOCKSIZE
        byte_ranges[extension] = (tar.offset - padded_size, member.size)
    return byte_ranges


def write_table(table: pa.Table, path: Path) -> None:
    """Write `table` as a compressed Parquet file."""
    pq.write_table(table, path, compression="zstd")


def publish_shards(
    output_directory: Path,
    task_results: Sequence[TaskResult[Any]],
    *,
    extra_files: dict[str, pa.Table | str],
    kind: str,
    inspect: Callable[[Path], Mapping[str, Any]] | None = None,
    **manifest: Any,
) -> None:
    """Assemble `task_results` into a shard directory that atomically replaces `output_directory`.

    Shards are linked. Tables with the same name are concatenated, with one video per row group.
    `inspect` reads the complete directory before the replacement, and returns additional manifest
    keys.
    """
    with write_atomically(output_directory) as temporary_directory:
        temporary_directory.mkdir()
        digests = {}
        for task_result in task_results:
            for name in filter(lambda name: name.endswith(".tar"), task_result.digests):
                link_or_copy(task_result.directory / name, temporary_directory / name)
                digests[name] = task_result.digests[name]
        for name in task_results[0].digests.keys() - digests.keys():
            schema = pq.read_schema(task_results[0].directory / name)
            with pq.ParquetWriter(temporary_directory / name, schema, compression="zstd") as writer:
                for task_result in task_results:
                    table_file = pq.ParquetFile(task_result.directory / name)
                    for rows in table_file.iter_batches(_ROWS_PER_GROUP):
                        writer.write_batch(rows)
        for name, content in extra_files.items():
            if isinstance(content, str):
                (temporary_directory / name).write_text(content, encoding="utf-8")
            else:
                write_table(content, temporary_directory / name)
        outputs = {
            file.name: digests.get(file.name) or hash_file(file)
            for file in sorted(temporary_directory.iterdir())
        }
        write_manifest(temporary_directory / MANIFEST_NAME, kind, **manifest, outputs=outputs)
        if inspect:
            write_manifest(
                temporary_directory / MANIFEST_NAME,
                kind,
                **manifest,
                **inspect(temporary_directory),
                outputs=outputs,
            )
