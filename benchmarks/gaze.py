"""Time the conversion of ten million samples to fixations.parquet, and reading small files."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl

from avgaze.artifacts.task_cache import TaskCache
from avgaze.config.declaration import SimulationSettings
from avgaze.config.gaze_declaration import GazeDeclaration
from avgaze.preprocessing.fetch import simulation
from avgaze.preprocessing.gaze.alignment import align_gaze
from avgaze.preprocessing.gaze.studies.interpretation import interpret_presentations
from avgaze.preprocessing.gaze.studies.study import read_study
from avgaze.preprocessing.ingest.plan import hash_rows
from avgaze.preprocessing.ingest.video import write_video_table
from avgaze.preprocessing.media.timeline import Timeline
from avgaze.preprocessing.shards.writer import publish_shards
from avgaze.runtime.resources import get_cpu_count
from benchmarks.rows import Row, compare_wall_times, print_rows

VIDEOS = [f"clip{n:02d}" for n in range(25)]
OBSERVERS, SAMPLES, WIDTH, HEIGHT = 40, 10_000, 1280, 720
SMALL_FILE_COUNT = 300
# For each clock: the row description, the time column, and a video's frame count at 25 fps.
SHAPES = {
    "picture": ("500 Hz samples", "time_ms", 500),
    "frame": ("a row a frame", "frame", SAMPLES),
}


def write_csv(path: Path, clock: str) -> None:
    random = np.random.default_rng(0)
    observer, sample = np.divmod(np.arange(OBSERVERS * SAMPLES), SAMPLES)
    with path.open("wb") as file:
        for video in VIDEOS:
            x, y = random.normal(0.5, 0.2, (2, len(sample))) * [[WIDTH], [HEIGHT]]
            is_lost = pl.Series(random.random(len(sample)) < 0.03)
            pl.select(
                video=pl.lit(video),
                observer=pl.format("p{}", pl.Series(observer)),
                **{SHAPES[clock][1]: pl.Series(sample * (1 + (clock != "frame")))},
                x=pl.when(~is_lost).then(pl.Series(x)),
                y=pl.when(~is_lost).then(pl.Series(y)),
            ).write_csv(file, include_header=video == VIDEOS[0], float_precision=1)


def ingest_gaze(path: Path, clock: str) -> None:
    """Run the gaze steps of ingest, with one task for each video on all cores."""
    declared = GazeDeclaration(file=path.name, clock=clock)
    study = read_study({path.name: path}, declared, VIDEOS, path.parent)
    timeline = Timeline(0, np.arange(SHAPES[clock][2] + 1) * 40_000)
    header = SimpleNamespace(width=WIDTH, height=HEIGHT, packet_times_us=timeline.bounds_us[:-1])
    headers = dict.fromkeys(VIDEOS, header)
    rows = interpret_presentations(
        study.presentations, declared, headers, lambda _: (WIDTH, HEIGHT)
    ).rows
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(get_cpu_count()) as pool:

        def process_video(video: str):
            def write_fixations(output_directory: Path) -> dict:
                aligned = align_gaze(rows[video], clock, timeline, width=WIDTH, height=HEIGHT)
                write_video_table(video, aligned.points, output_directory / "fixations.parquet")
                return aligned.by_observer

            return TaskCache(Path(directory)).get_or_compute(
                hash_rows(rows[video]), write_fixations
            )

        publish_shards(
            Path(directory, "out"),
            list(pool.map(process_video, VIDEOS)),
            extra_files={},
            kind="shards",
        )


def measure_small_files(directory: Path) -> Row:
    study = SimulationSettings(videos=SMALL_FILE_COUNT, frames=100, observers=5)
    videos = simulation.list_video_names(study)
    paths = {f"{video}.csv": directory / f"{video}.csv" for video in videos}
    for video, path in zip(videos, paths.values(), strict=True):
        simulation.simulate_gaze(study, video).write_csv(path)
    actual_s, baseline_s = compare_wall_times(
        partial(read_study, paths, GazeDeclaration(files="*.csv"), videos, directory),
        lambda: list(map(pl.read_csv, paths.values())),
    )
    return Row(
        job="Reading gaze",
        input=f"{len(paths)} simulated files of 500 rows",
        value=actual_s,
        unit="s",
        baseline="polars' read",
        baseline_value=baseline_s,
    )


def measure_rows(directory: Path) -> Iterator[Row]:
    path = directory / "gaze.csv"
    for clock, (shape, *_) in SHAPES.items():
        write_csv(path, clock)
        actual_s, baseline_s = compare_wall_times(
            partial(ingest_gaze, path, clock), partial(pl.read_csv, path)
        )
        description = f"ten million simulated rows, {shape}"
        yield Row(
            job="Gaze",
            input=description,
            value=actual_s,
            unit="s",
            baseline="polars' read",
            baseline_value=baseline_s,
        )
    yield measure_small_files(directory)


if __name__ == "__main__":
    print_rows(measure_rows)
