"""Time and peak memory of commands with ten times the videos of the six published datasets.

`benchmarks.lineage` simulates the workspaces, with about 20 gaze points per frame. Each job is a
separate process, so its figures include Python's imports.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.lineage import FRAME_COUNTS, list_lineage_commands, make_workspace
from benchmarks.rows import AVGAZE, Row, measure_time_and_memory, print_rows

SCALE = 10

_OPEN = f"""
from avgaze.core.workspace import Workspace
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.inputs import Inputs
names, inputs = {list(FRAME_COUNTS)}, Inputs(size=(112, 112), n_frames=0)
"""
_CLIPS = f"""
import os
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # As the command line does.
{_OPEN}
clips = ClipDataset(Workspace.find_current(), names, inputs)
"""
_BATCHES = f"""{_OPEN}
from avgaze.training.batches import load_batches
for _ in zip(range({{}}), load_batches(names, inputs, batch_size=8)):
    pass
"""
PROGRAMS = {
    "`load_batches` to its first batch": _BATCHES.format(1),
    "The same, to 5,000 shuffled targets": _BATCHES.format(625),
    "Training, to its first epoch's draw": f"""{_CLIPS}
from avgaze.training.data.sampling import sample_epoch_clips, split_into_segments
segments = split_into_segments(clips.list_video_clips(1, "train"))
sample_epoch_clips(segments, inputs, clips_per_segment=1, seed=0, epoch=0)
""",
    "Scoring a frame of each test video": f"""{_CLIPS}
from avgaze.config.experiment import TrainingSettings
from avgaze.training.engine.device import DeviceContext
from avgaze.training.scoring.protocols import StandardScorer
DeviceContext.from_settings(TrainingSettings(device="cpu"))
scorers = [
    StandardScorer(dataset, video)
    for dataset in clips.datasets.values()
    for video in dataset.list_split_videos(1, "test")
]
for scorer in scorers:
    scorer.score_frame(scorer.frames[0], scorer.get_ground_truth(scorer.frames[0]))
""",
    "The search for duplicates across roles": f"""{_CLIPS}
from avgaze.preprocessing.splits.duplicates import find_stored_duplicates
stored = clips.datasets.values()
roles = {{
    (dataset.name, video): role
    for dataset in stored
    for role in ("train", "test")
    for video in dataset.list_split_videos(1, role)
}}
find_stored_duplicates(stored, roles)
""",
}
PROGRAMS["The same search, from its cache"] = PROGRAMS["The search for duplicates across roles"]


def measure_jobs(root: Path, scale: int) -> dict[str, tuple[float, float]]:
    workspace = make_workspace(root, byte_count=0, scale=scale)
    commands = {
        "`avgaze datasets`": (*AVGAZE, "datasets"),
        **list_lineage_commands(workspace),
        **{job: (sys.executable, "-c", program) for job, program in PROGRAMS.items()},
    }
    return {job: measure_time_and_memory(root, *command) for job, command in commands.items()}


def measure_rows(directory: Path) -> Iterator[Row]:
    small, large = (measure_jobs(directory / str(scale), scale) for scale in (1, SCALE))
    description = f"Simulated, {SCALE * sum(FRAME_COUNTS.values()) / 1e6:.1f} million frames"
    for job in small:
        for index, unit in enumerate(("s", "MB at the peak")):
            yield Row(
                job=job,
                input=description,
                value=large[job][index],
                unit=unit,
                baseline="A tenth of the videos",
                baseline_value=small[job][index],
            )


if __name__ == "__main__":
    print_rows(measure_rows)
