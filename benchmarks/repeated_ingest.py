"""Time `avgaze ingest` after one observer's gaze changes, and `avgaze add` with nothing changed."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import polars as pl

from avgaze.config.declaration import SimulationSettings
from avgaze.runtime.resources import get_cpu_count
from avgaze.workspace_ops.initialization import init_workspace
from benchmarks.recordings import (
    DATASET,
    list_real_videos,
    make_workspace,
    simulate_study,
    simulate_video,
)
from benchmarks.rows import (
    AVGAZE,
    Row,
    measure_cpu_time,
    measure_wall_time,
    print_rows,
    run_command,
)

CLIPS = SimulationSettings(videos=300, frames=80, observers=5)


def measure_changed_gaze(root: Path, videos: list[Path], description: str) -> Row:
    """Change the gaze of an observer who saw every video, so that every shard is rewritten."""
    gaze_path = make_workspace(root, videos).get_raw_directory(DATASET) / "gaze.csv"
    # The audit scores a video only if the mean gaze position moves.
    gaze = pl.read_csv(gaze_path).with_columns(
        x=pl.col("x") * (1 + (pl.col("frame") / 20).sin() / 5)
    )
    gaze.write_csv(gaze_path, float_precision=1)
    run_ingest = partial(run_command, root, *AVGAZE, "ingest", DATASET)
    first_s = measure_wall_time(run_ingest)
    gaze = gaze.with_columns(x=pl.col("x") + (pl.col("observer") == 0))
    gaze.write_csv(gaze_path, float_precision=1)
    return Row(
        job="`ingest` after one observer's gaze changes",
        input=description,
        value=measure_wall_time(run_ingest),
        unit="s",
        baseline="the first `ingest`",
        baseline_value=first_s,
    )


def measure_unchanged_add(directory: Path, clips: SimulationSettings) -> Row:
    source, root = simulate_study(directory / "clips", clips), directory / "study"
    init_workspace(root, "demo")
    options = ("--videos", source / "videos", "--gaze", source / "gaze.csv")
    # The simulated gaze follows sound, which the alignment audit does not model.
    options += ("--accept-findings", "time_shift,offset,flip_x,flip_y,scale")
    run_add = partial(run_command, root, *AVGAZE, "add", DATASET, *options)
    first_s = measure_cpu_time(run_add)
    return Row(
        job="`add` with nothing changed",
        input=f"{clips.videos} simulated videos of {clips.frames} frames",
        value=measure_cpu_time(run_add),
        unit="CPU s",
        baseline="the first `add`",
        baseline_value=first_s,
    )


def measure_rows(directory: Path) -> Iterator[Row]:
    if videos := list_real_videos():
        description = f"{len(videos)} real videos"
    else:
        paths = [directory / f"{index}.mp4" for index in range(get_cpu_count())]
        videos = [simulate_video(path, 720, 160) for path in paths]
        description = f"{len(videos)} simulated 720p videos of 160 s"
    yield measure_changed_gaze(directory / "workspace", videos, description)
    yield measure_unchanged_add(directory, CLIPS)


if __name__ == "__main__":
    print_rows(measure_rows)
