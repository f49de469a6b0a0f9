"""Optical flow shards, whose samples have the same keys as the frame shards."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TypedDict

import pyarrow as pa

from avgaze.artifacts.code_dependencies import compute_code_digest
from avgaze.artifacts.schemas import FlowRecord
from avgaze.artifacts.task_cache import TaskCache, TaskResult
from avgaze.config.optical_flow import FlowSettings
from avgaze.core.versions import OPENCV_DISTRIBUTION, get_package_versions
from avgaze.filesystem.atomic import remove_path
from avgaze.filesystem.hashing import hash_json
from avgaze.preprocessing.media.flow_estimator import STEPS_TO_BOUND, ZERO_LEVEL
from avgaze.preprocessing.optical_flow.chunks import (
    ChunkResult,
    iter_chunk_pngs,
    split_into_chunks,
    write_chunk,
)
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.preprocessing.shards.writer import (
    INDEX_FILE,
    ShardSample,
    iter_sample_ranges,
    make_sample,
    publish_shards,
    write_shards,
    write_table,
)


class FlowResult(TypedDict):
    """The result of one video's task, which the task cache stores as JSON."""

    video: str
    fields: int
    clipped_values: int


def _get_tool_versions() -> dict[str, str]:
    return get_package_versions(OPENCV_DISTRIBUTION, "pyarrow")


def _make_cache_key(dataset: StoredDataset, video: str, settings: FlowSettings) -> object:
    return {
        "name": [dataset.name, video],
        "frames": dataset.videos[video].frames_sha256,
        "settings": settings.model_dump(),
        "code": compute_code_digest(__name__),
        "tools": _get_tool_versions(),
    }


def list_pending_chunks(
    dataset: StoredDataset, settings: FlowSettings, cache: TaskCache
) -> list[tuple[str, range]]:
    """Return the (video, frames) of each chunk of the videos that have no shards in `cache`."""
    return [
        (name, frames)
        for name, video in dataset.videos.items()
        if not (cache.directory / hash_json(_make_cache_key(dataset, name, settings))).exists()
        for frames in split_into_chunks(video.n_frames)
    ]


def compute_chunk_flow(
    dataset: StoredDataset, video: str, frames: range, settings: FlowSettings, cache: TaskCache
) -> TaskResult[ChunkResult]:
    """Compute the flow fields of `frames`, or reuse them from `cache`."""
    key = [_make_cache_key(dataset, video, settings), frames.start, frames.stop]
    return cache.get_or_compute(key, partial(write_chunk, dataset, video, frames, settings))


def compute_video_flow(
    dataset: StoredDataset, video: str, settings: FlowSettings, cache: TaskCache
) -> TaskResult[FlowResult]:
    """Write the flow shards of `video`, or reuse them from `cache`.

    Chunks that `cache` lacks are computed first. The shards then replace the chunks in `cache`.
    """
    key = _make_cache_key(dataset, video, settings)
    if cached := cache.find_result(key):
        return cached
    chunks = [
        compute_chunk_flow(dataset, video, frames, settings, cache)
        for frames in split_into_chunks(dataset.videos[video].n_frames)
    ]
    shards = cache.get_or_compute(key, partial(_write_video_flow, dataset, video, settings, chunks))
    for chunk in chunks:
        remove_path(chunk.directory.parent)
    return shards


def _write_video_flow(
    dataset: StoredDataset,
    video: str,
    settings: FlowSettings,
    chunks: Sequence[TaskResult[ChunkResult]],
    output_directory: Path,
) -> FlowResult:
    n_frames = dataset.videos[video].n_frames
    pngs = chain.from_iterable(map(iter_chunk_pngs, chunks))

    def iter_samples() -> Iterator[ShardSample]:
        for frame_range in iter_sample_ranges(n_frames):
            members = {f"flow{index:03d}.png": next(pngs) for index in range(len(frame_range))}
            yield make_sample(dataset.name, video, frame_range, members, bound_px=settings.bound_px)

    byte_ranges = [
        (shard, *byte_range)
        for shard, members in write_shards(output_directory, video, iter_samples())
        for extension, byte_range in members.items()
        if extension.endswith(".png")
    ]
    index = dict(zip(("shard", "offset", "size"), zip(*byte_ranges, strict=True), strict=True))
    index_table = pa.table({"video": [video] * n_frames, "frame": range(n_frames), **index})
    write_table(index_table, output_directory / INDEX_FILE)
    clipped_count = sum(chunk.result["clipped_values"] for chunk in chunks)
    return {"video": video, "fields": n_frames, "clipped_values": clipped_count}


def publish_flow(
    dataset: StoredDataset,
    settings: FlowSettings,
    task_results: Sequence[TaskResult[FlowResult]],
    output_directory: Path,
) -> str:
    """Assemble `task_results` in `output_directory`, and return a one-line summary."""

    def compute_totals(task_results: Sequence[TaskResult[FlowResult]]) -> dict[str, float]:
        field_count = sum(task_result.result["fields"] for task_result in task_results)
        clipped_count = sum(task_result.result["clipped_values"] for task_result in task_results)
        clipped_fraction = clipped_count / (field_count * 2 * settings.width * settings.height)
        return {
            "fields": field_count,
            "clipped_values": clipped_count,
            "clipped_share": clipped_fraction,
        }

    totals = compute_totals(task_results)
    manifest = FlowRecord(
        kind="flow",
        dataset=dataset.name,
        simulated=dataset.manifest["simulated"],
        settings=settings.model_dump(),
        encoding={
            "layout": "8-bit grey PNG, u above v",
            "direction": "from the frame before to this one, on this one's pixels; u right, v down",
            "units": f"pixels a frame, in a picture of {settings.width}x{settings.height}",
            "zero": ZERO_LEVEL,
            "steps_to_bound": STEPS_TO_BOUND,
            "pixels_per_step": settings.bound_px / STEPS_TO_BOUND,
            "first_frame": "zero everywhere",
        },
        tools=_get_tool_versions(),
        inputs={name: video.frames_sha256 for name, video in dataset.videos.items()},
        totals=totals,
        videos={
            task_result.result["video"]: compute_totals([task_result])
            for task_result in task_results
        },
    )
    publish_shards(output_directory, task_results, extra_files={}, **manifest)
    return f"{totals['fields']:,} flow fields, {totals['clipped_share']:.3%} of values clipped"
