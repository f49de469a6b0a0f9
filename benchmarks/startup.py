"""Time the data stages on one short video whose results are cached, which is their start-up."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.recordings import DATASET, make_workspace, simulate_video
from benchmarks.rows import AVGAZE, Row, compare_wall_times, print_rows, run_command

# Importing `avgaze.flows` first switches off Prefect's analytics.
IMPORT_PREFECT = (sys.executable, "-c", "import avgaze.flows; from prefect import flow")


def measure_rows(directory: Path, rounds: int = 5) -> Iterator[Row]:
    video = simulate_video(directory / "short.mp4", 144, 1)
    run = partial(run_command, make_workspace(directory / "study", [video]).root)
    stages = {
        verb: partial(run, *AVGAZE, verb, DATASET) for verb in ("fetch", "ingest", "optical-flow")
    }
    for run_stage in stages.values():
        run_stage()
    import_s, *times_s = compare_wall_times(
        partial(run, *IMPORT_PREFECT), *stages.values(), rounds=rounds
    )
    for verb, seconds in zip(stages, times_s, strict=True):
        yield Row(
            job=f"Start-up of `{verb}`",
            input="simulated, one cached video",
            value=seconds,
            unit="s",
            baseline="importing Prefect alone",
            baseline_value=import_s,
        )


if __name__ == "__main__":
    print_rows(measure_rows)
