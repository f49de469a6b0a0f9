"""Time `avgaze train` alone and beside a busy process, against OpenMP's default spinning."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

from avgaze.config.declaration import SimulationSettings
from avgaze.core.workspace import Workspace
from benchmarks.recordings import DATASET, declare_dataset, simulate_study
from benchmarks.rows import AVGAZE, Row, compare_wall_times, print_rows, run_command

STEP_COUNT = 60
LIBGOMP_SPIN_COUNT = "300000"  # Its default.
PARAMS = """\
datasets: {{{dataset}: {{}}}}
experiments:
  narrow:
    model: {{name: audio_visual, frame_size: 96, width: 0.125, audio_width: 0.25,
      blocks: [1, 1, 1]}}
    train: [{dataset}]
    test: [{dataset}]
    training: {{epochs: 1, min_steps: {step_count}, batch_size: 8, keep: last, device: cpu}}
"""


@contextmanager
def run_busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def run_training(root: Path, **variables: str) -> None:
    """Run `avgaze train` with no OpenMP variables other than `variables`."""
    inherited = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    with mock.patch.dict(os.environ, inherited | variables, clear=True):
        run_command(root, *AVGAZE, "train", "narrow")


def measure_rows(directory: Path, step_count: int = STEP_COUNT) -> Iterator[Row]:
    workspace, study = Workspace(directory), SimulationSettings(videos=4, frames=50, observers=12)
    simulate_study(workspace.get_raw_directory(DATASET), study)
    declare_dataset(workspace)
    workspace.params_path.write_text(PARAMS.format(dataset=DATASET, step_count=step_count))
    run_command(directory, *AVGAZE, "ingest", DATASET)
    train = partial(run_training, directory)
    for job, load in (("alone", nullcontext()), ("beside a busy process", run_busy_process())):
        with load:
            actual_s, baseline_s = compare_wall_times(
                train, partial(train, GOMP_SPINCOUNT=LIBGOMP_SPIN_COUNT), rounds=1
            )
        yield Row(
            job=f"`train`, {job}",
            input=f"audio-visual, as in `demo`, {step_count} steps",
            value=actual_s,
            unit="s",
            baseline="OpenMP's default spinning",
            baseline_value=baseline_s,
        )


if __name__ == "__main__":
    print_rows(measure_rows)
