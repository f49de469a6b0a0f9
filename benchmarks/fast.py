"""Time `fast` against the full-size audio-visual network, its features, and `predict`.

Weights are random, which does not affect speed. Times are wall-clock times on all usable cores.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from avgaze.config.dataset import FrameSettings
from avgaze.config.experiment import TrainingSettings
from avgaze.config.model import AudioVisualSettings, FastSettings, ModelSettings
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.video_file_source import VideoFileSource
from avgaze.training.engine.device import DeviceContext
from avgaze.training.model_factory import build_model
from avgaze.training.predict import iter_predicted_maps
from benchmarks.fast_features import compare_features
from benchmarks.recordings import DATASET, make_workspace, simulate_video
from benchmarks.rows import AVGAZE, Row, measure_wall_time, print_rows, run_command

MAP_COUNTS = {"audio_visual": 72, "fast": 500}
PARAMS = f"""\
datasets: {{{DATASET}: {{split: {{test: [], val: []}}}}}}
experiments:
  fast:
    model: {{name: fast, encoder_weights: random}}
    train: [{DATASET}]
    test: [{DATASET}]
    training: {{epochs: 1, keep: last}}
"""


def compare_models(recording: VideoFileSource, precision: str) -> Row:
    """Time both models from stored frames and audio to maps, including the reads."""
    compute = DeviceContext.from_settings(TrainingSettings.model_validate({"precision": precision}))

    def measure_ms_per_map(settings: ModelSettings) -> float:
        model = build_model(settings).eval().to(compute.device)
        iter_maps = partial(iter_predicted_maps, recording, model, compute)
        next(iter_maps())  # A separate pass warms up, because a pass computes features ahead.
        map_count = MAP_COUNTS[settings.name]
        return 1000 * measure_wall_time(lambda: list(islice(iter_maps(), map_count))) / map_count

    return Row(
        job=f"`fast`, {compute.to_manifest_entry()['precision']}",
        input="stored frames and audio",
        value=measure_ms_per_map(FastSettings()),
        unit="ms per map",
        baseline="the audio-visual network",
        baseline_value=measure_ms_per_map(AudioVisualSettings()),
    )


def measure_rows(directory: Path) -> Iterator[Row]:
    videos = {
        seconds: simulate_video(directory / f"{seconds}.mp4", 720, seconds) for seconds in (20, 80)
    }
    workspace = make_workspace(directory / "workspace", [videos[20]])
    workspace.params_path.write_text(PARAMS)
    avgaze = partial(run_command, workspace.root, *AVGAZE)
    avgaze("ingest", DATASET)
    yield from compare_features(
        FastSettings(),
        partial(ClipDataset, workspace, [DATASET]),
        DeviceContext.from_settings(TrainingSettings()),
        directory / "features",
    )
    avgaze("train", "fast")
    for seconds, video in videos.items():
        predict = partial(
            avgaze, "predict", video, "--run", "runs/fast/fold-1", "--out", video.stem
        )
        yield Row(
            job="`predict`",
            input=f"simulated 720p, {seconds} s",
            value=measure_wall_time(predict),
            unit="s",
            baseline="playing it",
            baseline_value=seconds,
        )
    with tempfile.TemporaryFile() as spool:
        recording = VideoFileSource(videos[20], spool, FrameSettings(), None)
        yield from (compare_models(recording, precision) for precision in ("auto", "float32"))


if __name__ == "__main__":
    print_rows(measure_rows)
