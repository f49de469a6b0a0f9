"""Optical flow of a range of frames, so that one video can be divided among many workers.

A field depends only on its two frames, so the division does not change any byte.
"""

from collections.abc import Iterator
from itertools import chain, pairwise, starmap
from pathlib import Path
from typing import TypedDict

import cv2

from avgaze.artifacts.task_cache import TaskResult
from avgaze.config.optical_flow import FlowSettings
from avgaze.preprocessing.media.flow_estimator import FlowEstimator
from avgaze.preprocessing.shards.reader import StoredDataset

_FRAMES_PER_CHUNK = 256  # About 2 s of work with the default settings.
_FIELDS_FILE = "fields.bin"  # Concatenated PNG files.
_PNG_OPTIONS = (cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_UP)  # Reduces the size by 25%.


class ChunkResult(TypedDict):
    """The result of one chunk's task, which the task cache stores as JSON."""

    png_sizes: list[int]
    clipped_values: int


def split_into_chunks(frame_count: int) -> list[range]:
    """Return the range of frames in each chunk of a video."""
    starts = range(0, frame_count, _FRAMES_PER_CHUNK)
    return [range(start, min(start + _FRAMES_PER_CHUNK, frame_count)) for start in starts]


def write_chunk(
    dataset: StoredDataset,
    video: str,
    frames: range,
    settings: FlowSettings,
    output_directory: Path,
) -> ChunkResult:
    """Write the flow fields of `frames` to `output_directory`."""
    estimator = FlowEstimator(settings)
    previous = dataset.read_frame(video, frames.start - 1, estimator.size) if frames.start else None
    images = chain([previous], dataset.read_frames(video, frames, estimator.size))
    with (output_directory / _FIELDS_FILE).open("wb") as file:
        png_sizes = [
            file.write(cv2.imencode(".png", levels, _PNG_OPTIONS)[1].tobytes())
            for levels in starmap(estimator.estimate_levels, pairwise(images))
        ]
    return {"png_sizes": png_sizes, "clipped_values": estimator.clipped_count}


def iter_chunk_pngs(chunk: TaskResult[ChunkResult]) -> Iterator[bytes]:
    """Yield the PNG file of each frame in `chunk`."""
    with (chunk.directory / _FIELDS_FILE).open("rb") as file:
        yield from map(file.read, chunk.result["png_sizes"])
