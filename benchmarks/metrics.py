"""Time the metrics against pysaliency's on one core, and `evaluate` against `score` on all."""

import importlib.util
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType

import cv2
import numpy as np
from safetensors.numpy import load_file

from avgaze.config.declaration import SimulationSettings
from avgaze.core.workspace import Workspace
from avgaze.preprocessing.fetch.simulation import list_video_names
from avgaze.preprocessing.shards.density import compute_pixel_indices, render_density_map
from avgaze.runtime.allocator import configure_allocator
from avgaze.training.scoring.metrics import METRICS, GroundTruth, MapComparison, MapStatistics
from benchmarks.recordings import DATASET, declare_dataset, simulate_study
from benchmarks.rows import AVGAZE, Row, compare_wall_times, print_rows, run_command

SIZE, FRAME_COUNT = (640, 480), 200
SHARED_METRICS = ("cc", "nss", "sim", "kld", "auc_judd", "sauc")
STUDY = SimulationSettings(videos=9, frames=1000, observers=20, seed=1)


def load_pysaliency_module(name: str) -> ModuleType:
    """Load one module alone, because the package fails to import with current setuptools."""
    directory = Path(importlib.util.find_spec("pysaliency").origin).parent
    spec = importlib.util.spec_from_file_location(name, directory / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def simulate_gaze(observer_count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield two point sets for each frame: the ground truth, and the prediction's points."""
    rng = np.random.default_rng(0)
    for _ in range(FRAME_COUNT):
        yield rng.normal(rng.uniform(0.3, 0.7, 2), 0.1, (2, observer_count, 2)).clip(0, 0.999)


def measure_metrics(observer_count: int) -> Iterator[Row]:
    np.seterr(divide="ignore")  # pysaliency takes the log of 0.
    cv2.setNumThreads(0)
    configure_allocator()  # Otherwise page faults double the time of pysaliency's copies.
    vars(np).setdefault("trapz", np.trapezoid)  # pysaliency still uses the old name.
    baseline_metrics, roc = (
        load_pysaliency_module("metrics"),
        load_pysaliency_module("numba_utils").general_roc_numba,
    )
    center = render_density_map(np.array([[0.5, 0.5]]), SIZE, sigma=0.25, aspect=4 / 3)
    frames = [
        (
            render_density_map(leading, SIZE, sigma=0.06, aspect=4 / 3) + center,
            render_density_map(points, SIZE, sigma=0.03, aspect=4 / 3),
            np.unique(compute_pixel_indices(points, SIZE)),
        )
        for points, leading in simulate_gaze(observer_count)
    ]
    rng = np.random.default_rng(0)
    negatives = np.sort(rng.choice(np.concatenate([fixated for *_, fixated in frames]), 20_000))
    prior = MapStatistics(center)

    def score_with_avgaze(prediction, density, fixated, metrics) -> np.ndarray:
        truth = GroundTruth(density[None], [fixated], negatives, prior)
        return MapComparison(prediction[None], truth).compute_scores(metrics)[0]

    def score_with_pysaliency(prediction, density, fixated) -> dict[str, float]:
        # As its AUC_Judd does for each map.
        jittered = prediction.ravel() + 1e-7 * legacy_rng.randn(prediction.size)
        return {
            "cc": baseline_metrics.CC(prediction, density),
            "nss": baseline_metrics.NSS(prediction, fixated % SIZE[0], fixated // SIZE[0]).mean(),
            "sim": baseline_metrics.SIM(prediction, density),
            "kld": baseline_metrics.MIT_KLDiv(prediction, density),
            "auc_judd": roc(jittered[fixated], np.delete(jittered, fixated), judd=1)[0],
            "sauc": roc(prediction.ravel()[fixated], prediction.ravel()[negatives])[0],
        }

    legacy_rng = np.random.RandomState(42)
    differences = dict.fromkeys(SHARED_METRICS[:5], 0.0)
    for prediction, density, fixated in frames:
        # The two definitions of SIM agree when the minimum is 0. Those of sAUC do not.
        maps = [values - values.min() for values in (prediction, density)]
        expected = score_with_pysaliency(*(values.astype(np.float64) for values in maps), fixated)
        expected["nss"] *= np.sqrt(1 - 1 / prediction.size)  # It divides by N, and MIT by N - 1.
        scores = score_with_avgaze(*maps, fixated, differences)
        for metric, actual in zip(differences, scores, strict=True):
            differences[metric] = max(differences[metric], abs(actual - expected[metric]))

    assert max(differences.values()) < 1e-5, differences

    score_with_pysaliency(*frames[0])  # Numba compiles.
    baseline_s, *actual_s = compare_wall_times(
        lambda: [score_with_pysaliency(*frame) for frame in frames],
        lambda: [score_with_avgaze(*frame, SHARED_METRICS) for frame in frames],
        lambda: [score_with_avgaze(*frame, METRICS) for frame in frames],
    )
    for job, seconds in zip(("Six metrics", "All ten"), actual_s, strict=True):
        yield Row(
            job=job,
            input=f"640x480, {observer_count} simulated points",
            value=1000 * seconds / FRAME_COUNT,
            unit="ms per frame",
            baseline="pysaliency's six",
            baseline_value=1000 * baseline_s / FRAME_COUNT,
        )


def measure_evaluation(directory: Path, study: SimulationSettings) -> Row:
    """Time both commands on the maps of `centre`, a model that costs almost nothing to run."""
    workspace = Workspace(directory / "study")
    simulate_study(workspace.get_raw_directory(DATASET), study)
    declare_dataset(workspace)
    training_video, *test_videos = list_video_names(study)
    experiment = {"model": {"name": "centre"}, "train": [DATASET], "test": [DATASET]}
    params = {
        "datasets": {DATASET: {"split": {"test": test_videos, "val": []}}},
        "experiments": {"centre": experiment | {"training": {"device": "cpu"}}},
    }
    workspace.params_path.write_text(json.dumps(params))
    run_avgaze = partial(run_command, workspace.root, *AVGAZE)
    run_avgaze("ingest", DATASET)
    run_avgaze("train", "centre")
    maps = directory / "maps"
    (maps / training_video).mkdir(parents=True)
    mean_map = load_file(workspace.root / "runs/centre/fold-1/model.safetensors")["mean_map"]
    for frame in range(study.frames):
        np.save(maps / training_video / f"{frame}.npy", mean_map)
    for video in test_videos:
        (maps / video).symlink_to(training_video)

    def run_score() -> None:
        run_avgaze("score", DATASET, "--predictions", maps, "--fold", 1, "--out", "scores.json")

    evaluate_s, score_s = compare_wall_times(
        partial(run_avgaze, "evaluate", "centre"), run_score, rounds=2
    )
    frame_count = len(test_videos) * study.frames
    return Row(
        job="`evaluate`",
        input=f"`centre`, {frame_count:,} simulated frames",
        value=1000 * evaluate_s / frame_count,
        unit="ms per frame",
        baseline="`score`",
        baseline_value=1000 * score_s / frame_count,
    )


def measure_rows(directory: Path) -> Iterator[Row]:
    yield from measure_metrics(16)
    yield from measure_metrics(200)
    yield measure_evaluation(directory, STUDY)


if __name__ == "__main__":
    print_rows(measure_rows)
