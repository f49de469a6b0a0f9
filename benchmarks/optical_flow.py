"""Time `avgaze optical-flow` against DeepFlow on the same frames, and against one worker."""

import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from avgaze.config.optical_flow import FlowSettings
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.runtime.resources import get_cpu_count
from benchmarks.recordings import DATASET, make_workspace, simulate_video
from benchmarks.rows import (
    AVGAZE,
    Row,
    compare_wall_times,
    measure_wall_time,
    print_rows,
    run_command,
)

SIZE = FlowSettings().width, FlowSettings().height
SAMPLED_PAIRS = 100  # Per video. DeepFlow's cost does not depend on the content.


def run_deepflow(dataset: StoredDataset) -> None:
    def process_video(video: str) -> None:
        method, n_frames = cv2.optflow.createOptFlow_DeepFlow(), dataset.videos[video].n_frames
        for frame in np.linspace(1, n_frames - 1, SAMPLED_PAIRS).astype(int):
            pair = (dataset.read_frame(video, n, SIZE) for n in (frame - 1, frame))
            method.calc(*(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) for image in pair), None)

    cv2.setNumThreads(1)
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        list(pool.map(process_video, dataset.videos))


def measure_one_video(directory: Path, seconds: int = 120) -> Row:
    video = simulate_video(directory / "one.mp4", 360, seconds)
    workspace = make_workspace(directory / "one", [video])
    run_command(workspace.root, *AVGAZE, "ingest", DATASET)

    def run_stage(workers: int) -> None:
        shutil.rmtree(workspace.state_directory / "work", ignore_errors=True)
        run_command(workspace.root, *AVGAZE, "optical-flow", DATASET, "--workers", workers)

    all_cores_s, one_core_s = compare_wall_times(
        partial(run_stage, get_cpu_count()), partial(run_stage, 1), rounds=1
    )
    return Row(
        job="`optical-flow`",
        input=f"simulated, one video of {seconds} s",
        value=all_cores_s,
        unit="s",
        baseline="one worker",
        baseline_value=one_core_s,
    )


def measure_rows(directory: Path) -> Iterator[Row]:
    yield measure_one_video(directory)
    for seconds in (10, 300):
        names = (directory / f"{seconds}-{n}.mp4" for n in range(get_cpu_count()))
        videos = [simulate_video(name, 360, seconds) for name in names]
        workspace = make_workspace(directory / str(seconds), videos)
        run_command(workspace.root, *AVGAZE, "ingest", DATASET)
        dataset = StoredDataset(workspace.get_shard_directory(DATASET))
        n_frames = dataset.manifest["totals"]["frames"]
        actual_s = measure_wall_time(
            partial(run_command, workspace.root, *AVGAZE, "optical-flow", DATASET)
        )
        yield Row(
            job="`optical-flow`",
            input=f"simulated, {n_frames:,} frames",
            value=1000 * actual_s / n_frames,
            unit="ms per frame",
            baseline="DeepFlow",
            baseline_value=1000
            * measure_wall_time(partial(run_deepflow, dataset))
            / SAMPLED_PAIRS
            / len(videos),
        )


if __name__ == "__main__":
    print_rows(measure_rows)
