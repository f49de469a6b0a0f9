"""Time training, evaluation and `fast`'s features on a GPU: `python -m benchmarks.gpu SHARDS`.

SHARDS is a dataset's directory in a workspace's data/shards/. This needs no FFmpeg, DVC, Prefect or
polars. Weights are random, which does not affect speed. Baselines run in float32, with TF32.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch

from avgaze.config.experiment import TrainingSettings
from avgaze.config.model import AudioVisualSettings, FastSettings, ModelSettings, TwoStreamSettings
from avgaze.core.workspace import Workspace
from avgaze.runtime.resources import get_cpu_count
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.inputs import Batch
from avgaze.training.data.sampling import VideoClips, split_into_batches
from avgaze.training.engine.device import DeviceContext
from avgaze.training.engine.trainer import Trainer
from avgaze.training.evaluation.audio_ablation import AudioPerturbations
from avgaze.training.evaluation.scoring_loop import ScoringLoop
from avgaze.training.model_factory import build_model
from avgaze.training.scoring.protocols import StandardScorer
from benchmarks.fast_features import compare_features
from benchmarks.plain_pytorch import LooseJpegClips, copy_as_baseline, patch_stock_operations
from benchmarks.rows import Row, measure_wall_time, print_rows

# Values: the model at its paper's size, and its paper's batch size.
NETWORKS = {"audio-visual": (AudioVisualSettings(), 128), "two-stream": (TwoStreamSettings(), 2)}
MAX_FRAME_COUNT = 3000  # Of the videos that are used, to bound the duration.
STEP_COUNT = 48  # For warm-up, and again for each timing. Workers prefetch fewer batches.
BASELINE_FRAME_COUNT = 512
MATRIX_SIDE, MATRIX_PRODUCT_COUNT = 8192, 20


def read_clock() -> float:
    """Return the time in seconds, after the device has finished its queued work."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


class TimingFinishedError(Exception):
    """Ends a training early."""


class TimedTrainer(Trainer):
    """A trainer that times `STEP_COUNT` steps with the loader, then as many on one batch."""

    def _run_step(self, batch: Batch, step: int, step_count: int) -> None:
        if step == STEP_COUNT:
            self.start_s = read_clock()
        if step == 2 * STEP_COUNT:
            self.loaded_s = read_clock() - self.start_s
            start_s = read_clock()
            for _ in range(STEP_COUNT):
                super()._run_step(batch, step, step_count)
            self.repeated_s = read_clock() - start_s
            raise TimingFinishedError
        super()._run_step(batch, step, step_count)


@dataclass(frozen=True)
class GpuBenchmark:
    """The measurements on one dataset, with temporary files in `directory`."""

    workspace: Workspace
    dataset: str
    context: DeviceContext
    directory: Path

    def select_videos(self, clips: ClipDataset) -> list[VideoClips]:
        """Return the first video with gaze, and more up to `MAX_FRAME_COUNT` frames in all."""
        roles = ("train", "val", "test")
        videos = [video for role in roles for video in clips.list_video_clips(1, role)]
        count = sum(total <= MAX_FRAME_COUNT for total in accumulate(map(len, videos)))
        return videos[: max(count, 1)]

    def measure_matrix_rate(self) -> Row:
        """Measure the device's rate on large matrix products, which bounds any network's."""
        size, context = (MATRIX_SIDE, MATRIX_SIDE), self.context
        matrix = torch.randn(size, dtype=context.dtype, device=context.device)
        torch.mm(matrix, matrix)  # Warm-up.
        start_s = read_clock()
        for _ in range(MATRIX_PRODUCT_COUNT):
            torch.mm(matrix, matrix)
        rate = 2 * MATRIX_SIDE**3 * MATRIX_PRODUCT_COUNT / (read_clock() - start_s)
        name = torch.cuda.get_device_name() if context.device.type == "cuda" else "no GPU"
        description = f"{name}, {context.to_manifest_entry()['precision']}"
        return Row(job="Matrix product", input=description, value=rate / 1e12, unit="TFLOP/s")

    def measure_training(self, name: str, model: ModelSettings, batch_size: int) -> Iterator[Row]:
        """Time steps with the real loader, after compilation and with the frames cached."""
        network = build_model(model).to(self.context.device)
        baseline = copy_as_baseline(network)
        clips = ClipDataset(self.workspace, [self.dataset], network.inputs)
        videos = self.select_videos(clips)
        settings = TrainingSettings(
            epochs=1, min_steps=3 * STEP_COUNT, batch_size=batch_size, keep="last"
        )
        trainer = TimedTrainer(
            label=name,
            network=network,
            clip_dataset=clips,
            settings=settings,
            device_context=self.context,
            checkpoint_path=self.directory / f"{name}.pt",
        )
        with suppress(TimingFinishedError):
            trainer.fit_network(videos, [])

        all_clips = [clip for video in videos for clip in video]
        warm_up_count = 2 * get_cpu_count()  # Uses up the batches that workers prefetch.
        shape = warm_up_count + STEP_COUNT, batch_size
        indices = np.random.default_rng(0).integers(len(all_clips), size=shape)
        loose = LooseJpegClips(clips, videos, self.directory / "jpegs")
        optimizer = torch.optim.Adam(baseline.parameters(), settings.learning_rate)
        with patch_stock_operations():
            loader = loose.create_loader([[all_clips[n] for n in row] for row in indices])
            for step, batch in enumerate(loader):
                if step == warm_up_count:
                    start_s = read_clock()
                optimizer.zero_grad()
                baseline.compute_loss(self.context.move_batch(batch))[0].backward()
                optimizer.step()
        baseline_s, clip_count = read_clock() - start_s, STEP_COUNT * batch_size
        description = f"{name}, batch of {batch_size}"
        yield Row(
            job="Training",
            input=description,
            value=1000 * trainer.loaded_s / clip_count,
            unit="ms per clip",
            baseline="plain PyTorch",
            baseline_value=1000 * baseline_s / clip_count,
        )
        waiting = max(0, 1 - trainer.repeated_s / trainer.loaded_s)
        yield Row(job="Waiting for data", input=description, value=100 * waiting, unit="%")

    def measure_evaluation(self, model: ModelSettings) -> Row:
        """Time prediction and all ten metrics, under each audio condition."""
        network = build_model(model).eval().to(self.context.device)
        clips = ClipDataset(self.workspace, [self.dataset], network.inputs)
        videos = self.select_videos(clips)
        scorers = [StandardScorer(clips.datasets[self.dataset], video.video) for video in videos]
        loop = ScoringLoop(network, clips, self.context)
        loop.score_local_videos(scorers[:1], "warm-up")
        actual_s = measure_wall_time(partial(loop.score_local_videos, scorers, "evaluate"))

        baseline, scorer = copy_as_baseline(network), scorers[0]
        perturbations = AudioPerturbations(clips, [each.video_key for each in scorers])
        audio_variants = [{}] * (1 + len(perturbations.list_conditions(scorer.video_key)))
        loose = LooseJpegClips(clips, videos[:1], self.directory / "jpegs")
        baseline_clips = list(videos[0][:BASELINE_FRAME_COUNT])
        loader = loose.create_loader(split_into_batches(baseline_clips, 16))

        def evaluate_baseline() -> None:
            for batch in loader:
                with torch.inference_mode(), patch_stock_operations():
                    inputs = self.context.move_batch(batch)
                    predictions = baseline.predict_with_audio_variants(inputs, audio_variants)
                for maps in predictions:
                    for frame, saliency in zip(batch["frame"].tolist(), maps, strict=True):
                        scorer.score_frame(frame, saliency.cpu().numpy())

        evaluate_baseline()  # Warm-up.
        frame_count = sum(len(each.frames) for each in scorers)
        return Row(
            job="Evaluation",
            input=f"audio-visual, {frame_count:,} frames, {len(audio_variants)} audio conditions",
            value=1000 * actual_s / frame_count,
            unit="ms per frame",
            baseline="plain PyTorch",
            baseline_value=1000 * measure_wall_time(evaluate_baseline) / len(baseline_clips),
        )


def measure_rows(shard_directory: Path, directory: Path) -> Iterator[Row]:
    workspace, dataset = Workspace.find_current(shard_directory.absolute()), shard_directory.name
    context = DeviceContext.from_settings(TrainingSettings())
    benchmark = GpuBenchmark(workspace, dataset, context, directory)
    yield benchmark.measure_matrix_rate()
    yield benchmark.measure_evaluation(NETWORKS["audio-visual"][0])
    open_clips = partial(ClipDataset, workspace, [dataset])
    yield from compare_features(FastSettings(), open_clips, context, directory / "features", 3)
    for name, (model, batch_size) in NETWORKS.items():
        if model.needs_flow and not workspace.get_flow_directory(dataset).exists():
            print(f"Skipping {name}, because {dataset} has no optical flow.", file=sys.stderr)
        else:
            yield from benchmark.measure_training(name, model, batch_size)


if __name__ == "__main__":
    if not (any(sys.argv[1:]) and torch.cuda.is_available()):
        sys.exit("This needs a CUDA device, and a dataset: make bench-gpu SHARDS=data/shards/NAME")
    print_rows(partial(measure_rows, Path(sys.argv[1])))
