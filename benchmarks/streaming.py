"""Time shuffled epochs of `stream_batches` and `load_batches`, and a worker's start-up.

Each epoch starts with an empty frame cache, which `load_batches` fills.
"""

import multiprocessing
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil
import torch

from avgaze.core.workspace import Workspace
from avgaze.filesystem.atomic import remove_path
from avgaze.training.batches import load_batches, stream_batches
from benchmarks.loader import BATCH_SIZE, INPUTS, ingest_as_training_videos
from benchmarks.recordings import DATASET, list_real_videos, simulate_video
from benchmarks.rows import Row, compare_wall_times, print_rows


def measure_epochs(root: Path, description: str) -> Iterator[Row]:
    def read_epoch(create_loader, worker_count: int) -> None:
        remove_path(Workspace(root).frame_cache_directory)
        options = {"workspace": root, "batch_size": BATCH_SIZE, "num_workers": worker_count}
        actual = sum(len(batch["frame"]) for batch in create_loader(DATASET, INPUTS, **options))
        assert actual == clip_count

    clip_count = len(load_batches(DATASET, INPUTS, workspace=root).dataset)
    for worker_count in (0, 2):
        jobs = (
            partial(read_epoch, create_loader, worker_count)
            for create_loader in (stream_batches, load_batches)
        )
        stream_s, load_s = compare_wall_times(*jobs, rounds=1)
        yield Row(
            job=f"`stream_batches`, {worker_count} workers",
            input=f"{description}, {clip_count:,} clips",
            value=1000 * stream_s / clip_count,
            unit="ms per clip",
            baseline="`load_batches`",
            baseline_value=1000 * load_s / clip_count,
        )


def measure_worker_start(root: Path) -> Iterator[Row]:
    """Measure the CPU time and private memory of a worker that has delivered its first clip."""

    def measure_worker(**options) -> tuple[float, float]:
        batches = iter(load_batches(DATASET, INPUTS, workspace=root, num_workers=1, **options))
        next(batches)
        (child,) = multiprocessing.active_children()
        worker = psutil.Process(child.pid)
        return sum(worker.cpu_times()[:2]), worker.memory_full_info().uss / 1e6

    costs = measure_worker(), measure_worker(multiprocessing_context="forkserver")
    for unit, actual, baseline in zip(("CPU s", "MB"), *costs, strict=True):
        yield Row(
            job="Starting a loader worker",
            input="simulated",
            value=actual,
            unit=unit,
            baseline="Python's default, forkserver",
            baseline_value=baseline,
        )


def measure_rows(directory: Path) -> Iterator[Row]:
    torch.set_num_threads(1)
    root = directory / "simulated"
    ingest_as_training_videos(root, [simulate_video(directory / "a.mp4", 360, 20)])
    yield from measure_worker_start(root)
    yield from measure_epochs(root, "simulated")
    if videos := list_real_videos():
        ingest_as_training_videos(directory / "real", videos)
        yield from measure_epochs(directory / "real", f"{len(videos)} real videos")


if __name__ == "__main__":
    print_rows(measure_rows)
