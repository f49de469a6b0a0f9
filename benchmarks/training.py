"""Time a training step against the same network in plain float32, and the wait for data.

It runs on a CPU; `benchmarks.gpu` measures a GPU. Frames are uncached, as beyond the cache's limit.
"""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from avgaze.config.experiment import TrainingSettings
from avgaze.config.model import AudioVisualSettings, TwoStreamSettings
from avgaze.core.workspace import Workspace
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.engine.device import DeviceContext
from avgaze.training.engine.trainer import Trainer
from avgaze.training.model_factory import build_model
from benchmarks.plain_pytorch import copy_as_baseline, patch_stock_operations
from benchmarks.recordings import DATASET, make_workspace, simulate_video
from benchmarks.rows import AVGAZE, Row, compare_wall_times, print_rows, run_command

# Values: the model, the batch size and the step count.
CASES = {
    "audio-visual, as in `demo`": (
        AudioVisualSettings(frame_size=96, width=0.125, audio_width=0.25, blocks=(1, 1, 1)),
        *(8, 16),
    ),
    "audio-visual, the paper's size": (AudioVisualSettings(), 4, 4),
    "two-stream, as in `small`": (
        TwoStreamSettings(frame_width=128, frame_height=96, width=0.125),
        *(8, 16),
    ),
    "two-stream, the paper's size": (TwoStreamSettings(), 1, 4),
}
FROZEN_BACKBONE = AudioVisualSettings(
    visual_weights="imagenet", freeze_visual=True, frame_size=224, map_size=56
)


class TimedTrainer(Trainer):
    """A trainer that records each step's start and end. The gaps are waits for the loader."""

    def _run_step(self, batch, step, step_count):
        began = time.perf_counter()
        super()._run_step(batch, step, step_count)
        self.spans.append((began, time.perf_counter()))
        self.batch = batch


def measure_training(
    workspace: Workspace, name: str, model, batch_size, step_count
) -> Iterator[Row]:
    compute = DeviceContext.from_settings(TrainingSettings(device="cpu"))
    settings = TrainingSettings(epochs=1, min_steps=step_count, batch_size=batch_size, keep="last")
    network = build_model(model).to(compute.device)
    baseline, clips = (
        copy_as_baseline(network),
        ClipDataset(workspace, [DATASET], network.inputs, use_frame_cache=False),
    )
    clips.reset_frame_cache(0)
    trainer = TimedTrainer(
        label=name,
        network=network,
        clip_dataset=clips,
        settings=settings,
        device_context=compute,
        checkpoint_path=workspace.state_directory / f"{name}.pt",
    )
    trainer.spans = []
    trainer.fit_network(
        [video for r in ("train", "val", "test") for video in clips.list_video_clips(1, r)], []
    )
    stepping_s = sum(end - start for start, end in trainer.spans[1:])
    waiting = 1 - stepping_s / (trainer.spans[-1][1] - trainer.spans[0][1])

    optimizer = torch.optim.Adam(baseline.parameters(), settings.learning_rate)

    def run_baseline_step() -> None:
        optimizer.zero_grad()
        with patch_stock_operations():
            baseline.compute_loss(trainer.batch)[0].backward()
        optimizer.step()

    run_baseline_step()  # Warm-up.
    steps = (lambda: trainer._run_step(trainer.batch, 0, 1)), run_baseline_step
    actual_s, baseline_s = compare_wall_times(*steps, rounds=step_count - 1)
    description = f"{name}, batch of {batch_size}"
    yield Row(
        job="Training step",
        input=description,
        value=1000 * actual_s / batch_size,
        unit="ms per clip",
        baseline="plain float32",
        baseline_value=1000 * baseline_s / batch_size,
    )
    yield Row(
        job="Waiting for the loader",
        input=description,
        value=100 * waiting,
        unit="% of training",
    )


@torch.inference_mode()
def measure_frozen_backbone(settings: AudioVisualSettings, clip_count: int = 32) -> Row:
    """Time the prediction of consecutive clips on a CPU, against that of unrelated clips."""
    network, size = build_model(settings).eval(), settings.frame_size

    def predict_clips(stride: int) -> None:
        frame_count = settings.clip_frames + stride * (clip_count - 1)
        video = torch.randint(256, (frame_count, size, size, 3), dtype=torch.uint8)
        for frames in video.unfold(0, settings.clip_frames, stride).movedim(-1, 1).split(8):
            network.encode_visual_features(frames)

    actual_s, baseline_s = compare_wall_times(
        partial(predict_clips, 1), partial(predict_clips, settings.clip_frames), rounds=1
    )
    return Row(
        job="Frozen ResNet, consecutive clips",
        input=f"audio-visual, as in `small`, {clip_count} clips",
        value=1000 * actual_s / clip_count,
        unit="ms per clip",
        baseline="unrelated clips",
        baseline_value=1000 * baseline_s / clip_count,
    )


def measure_rows(directory: Path) -> Iterator[Row]:
    workspace = make_workspace(directory / "study", [simulate_video(directory / "a.mp4", 360, 2.8)])
    for command in ("ingest", "optical-flow"):
        run_command(workspace.root, *AVGAZE, command, DATASET)
    for name, case in CASES.items():
        yield from measure_training(workspace, name, *case)
    yield measure_frozen_backbone(FROZEN_BACKBONE)


if __name__ == "__main__":
    print_rows(measure_rows)
