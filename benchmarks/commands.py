"""Time each command on `demo` and on larger simulated recordings."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from avgaze.config.declaration import SimulationSettings
from benchmarks.recordings import simulate_study
from benchmarks.rows import AVGAZE, Row, compare_wall_times, print_rows, run_command

DVC = (sys.executable, "-m", "dvc")
STUDIES = {
    "few": SimulationSettings(videos=6, frames=100, observers=20, seed=1),
    "many": SimulationSettings(videos=20, frames=1000, observers=20, seed=2),
}


def measure_rows(directory: Path) -> Iterator[Row]:
    root = directory / "study"

    def time_command(job: str, description: str, *command: object, rounds: int = 1) -> Row:
        (seconds,) = compare_wall_times(partial(run_command, root, *command), rounds=rounds)
        return Row(job=f"`{job}`", input=description, value=seconds, unit="s")

    def time_avgaze(verb: str, description: str, *arguments: object) -> Row:
        return time_command(verb, description, *AVGAZE, verb, *arguments)

    run_command(directory, *AVGAZE, "init", root)
    yield time_command("avgaze --help", "", *AVGAZE, "--help", rounds=5)
    yield time_command("dvc repro", "`demo`, from nothing", *DVC, "repro")
    yield time_command("dvc repro", "`demo`, up to date", *DVC, "repro", rounds=3)
    yield time_avgaze("lineage", "a table of `demo`", "reports/tables/scores.md")
    yield time_avgaze("verify", "`demo`")
    yield time_avgaze("report", "`demo`")
    for name, study in STUDIES.items():
        source, maps = simulate_study(directory / name, study), directory / f"{name}-maps"
        study_description, video_description = (
            f"{study.videos} videos of {study.frames:,} frames",
            f"{study.frames:,} frames",
        )
        first, *others = sorted((source / "videos").iterdir())
        yield time_avgaze(
            "add", study_description, name, "--videos", first.parent, "--gaze", source / "gaze.csv"
        )
        yield time_avgaze("check", study_description, name)
        yield time_avgaze("preview", video_description, name, first.stem)
        yield time_avgaze(
            "predict",
            video_description,
            first,
            "--run",
            "runs/fast/fold-1",
            "--out",
            maps / first.stem,
        )
        for other in others:
            (maps / other.stem).symlink_to(first.stem)
        yield time_avgaze(
            "score",
            study_description,
            name,
            "--predictions",
            maps,
            "--out",
            directory / "scores.json",
        )


if __name__ == "__main__":
    print_rows(measure_rows)
