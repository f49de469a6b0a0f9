"""Time and peak memory of each stage with ten times the videos and ten times the duration."""

from collections.abc import Iterator
from pathlib import Path

from avgaze.config.declaration import SimulationSettings
from avgaze.core.workspace import Workspace
from avgaze.filesystem.atomic import remove_path
from benchmarks.recordings import DATASET, FPS, declare_dataset, simulate_study
from benchmarks.rows import AVGAZE, Row, measure_time_and_memory, print_rows

OBSERVERS = 20

PARAMS = f"""\
datasets: {{{DATASET}: {{split: SPLIT}}}}
optical_flow: {{width: 64, height: 48}}
experiments:
  tiny:
    model: {{name: two_stream, frame_width: 32, frame_height: 24, width: 0.03125}}
    train: [{DATASET}]
    test: [{DATASET}]
    training: {{epochs: 1, clips_per_segment: 4, batch_size: 8, keep: last}}
"""
COMMANDS = (
    *(("ingest", DATASET), ("optical-flow", DATASET), ("check", DATASET)),
    *(("train", "tiny"), ("evaluate", "tiny")),
)


def measure_stages(root: Path, video_count: int, seconds: int) -> dict[str, tuple[float, float]]:
    # Skips validation, because a declaration does not allow this many frames.
    study = SimulationSettings.model_construct(
        videos=video_count, frames=seconds * FPS, observers=OBSERVERS
    )
    workspace = Workspace(root)
    simulate_study(workspace.get_raw_directory(DATASET), study)
    declare_dataset(workspace)
    split = "{}" if video_count > 2 else "{test: [scene002], val: []}"
    workspace.params_path.write_text(PARAMS.replace("SPLIT", split))
    return {command[0]: measure_time_and_memory(root, *AVGAZE, *command) for command in COMMANDS}


def measure_rows(directory: Path) -> Iterator[Row]:
    for baseline, description, *sizes in (
        ("25 videos", "250 videos of 4 s", (25, 4), (250, 4)),
        ("3 min", "2 videos of 30 min", (2, 180), (2, 1800)),
    ):
        small, large = (measure_stages(directory / baseline / str(size), *size) for size in sizes)
        remove_path(directory / baseline)
        for command in small:
            for index, unit in enumerate(("s", "MB")):
                yield Row(
                    job=f"`{command}`",
                    input=description,
                    value=large[command][index],
                    unit=unit,
                    baseline=baseline,
                    baseline_value=small[command][index],
                )


if __name__ == "__main__":
    print_rows(measure_rows)
