"""Reading a video's frames, audio and maps back from shards that hold different gaze."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import IO

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from avgaze.artifacts.task_cache import TaskResult
from avgaze.preprocessing.ingest.video_result import VideoResult
from avgaze.preprocessing.media.decoder import SpooledSamples
from avgaze.preprocessing.media.frames import FrameSequence
from avgaze.preprocessing.media.images import read_image_header
from avgaze.preprocessing.media.timeline import AudioTrack, Timeline
from avgaze.preprocessing.shards.writer import INDEX_FILE


def load_cached_frames(cached: TaskResult[VideoResult], spool: IO[bytes]) -> FrameSequence:
    """Return the sequence that `cached` was written from. Its audio is buffered in `spool`."""
    row, counts, directory = cached.result["row"], cached.result["counts"], cached.directory
    index = pl.DataFrame(pq.ParquetFile(directory / INDEX_FILE).read())
    timeline = Timeline.from_seconds(
        row["first_frame_s"], np.append(index["time_s"].to_numpy(), row["duration_s"])
    )
    audio = None
    if row["has_audio"]:
        audio_ranges = index.select("shard", "sound_offset", 2 * pl.col("sound_samples"))
        spool.writelines(_read_ranges(directory, audio_ranges))
        spool.flush()
        samples = SpooledSamples(spool)
        audio = AudioTrack(samples, [(0, 0, len(samples))], Counter(counts["sound_samples"]))
    maps = None
    if "map_size" in index.columns:
        maps = (
            (read_image_header(directory, content).extension, content) if content else None
            for content in _read_ranges(directory, index.select("shard", "map_offset", "map_size"))
        )
    return FrameSequence(
        size=(row["width"], row["height"]),
        stored_size=(row["stored_width"], row["stored_height"]),
        fps=row["fps"],
        timeline=timeline,
        audio=audio,
        jpegs=_read_ranges(directory, index.select("shard", "offset", "size")),
        maps=maps,
        counts=counts["frames"],
    )


def _read_ranges(directory: Path, byte_ranges: pl.DataFrame) -> Iterator[bytes]:
    """Yield the content of each (shard, offset, size) row of `byte_ranges`."""
    for shard, shard_ranges in groupby(byte_ranges.iter_rows(), itemgetter(0)):
        with (directory / shard).open("rb", buffering=0) as file:
            for _, offset, size in shard_ranges:
                file.seek(offset)
                yield file.read(size)
