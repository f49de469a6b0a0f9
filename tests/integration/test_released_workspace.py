"""A workspace that the first release wrote, in stored format 1, opens with the current code.

The archive has six synthetic videos with gaze, a run of each kind of model, and those runs' maps.
"""

import json
import shutil
import tarfile
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

from avgaze.artifacts.checkpoint_metadata import read_embedded_lineage
from avgaze.artifacts.manifest import read_manifest
from avgaze.cli.app import app
from avgaze.config.params import load_params
from avgaze.config.yaml_files import read_yaml
from avgaze.core.run_id import RunId
from avgaze.core.workspace import Workspace
from avgaze.filesystem.hashing import hash_file
from avgaze.preprocessing.media.flow_estimator import STEPS_TO_BOUND, ZERO_LEVEL, FlowEstimator
from avgaze.preprocessing.media.timeline import SAMPLE_RATE
from avgaze.preprocessing.shards.reader import StoredDataset, StoredFlow, decode_flow_levels
from avgaze.reports.report import write_report
from avgaze.reports.tables.stage import write_table
from avgaze.training.predict import predict_maps
from avgaze.training.scoring.intervals import estimate_mean
from avgaze.verification.verify import verify_workspace
from tests.support.media import run_ffmpeg_command
from tests.support.workspaces import evaluate_experiment, invoke_command, run_command

ARCHIVE_PATH = Path(__file__).parents[3] / "shared" / "released" / "format-1.tar.gz"
EXPERIMENTS = ["fast", "audio-visual", "two-stream", "mine", "centre"]
VIDEOS = [f"clip{index}" for index in range(6)]
FRAME_COUNT = 24
EXPECTED_MAP_STRIDE = 8  # expected_maps.npz has every eighth frame of clip0.
MAX_MAP_ERROR = 1e-3  # Of the peak. A network's maps for two frames differ by 0.07 or more.
MAX_JPEG_ERROR = 6  # A frame's mean absolute error, in gray levels.

pytestmark = pytest.mark.skipif(
    not ARCHIVE_PATH.is_file(), reason="the released workspace is not in ../shared/released"
)


@pytest.fixture
def released(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / "study")
    return Workspace(tmp_path / "study")


def read_source_frames(path):
    capture = cv2.VideoCapture(str(path))
    frames = [capture.read()[1] for _ in range(FRAME_COUNT)]
    capture.release()
    return frames


def to_grayscale(frames):
    return np.array([cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY) for frame in frames], float)


def read_scores(workspace, experiment):
    return json.loads(
        (workspace.get_run_directory(RunId(experiment, 1)) / "metrics.json").read_text()
    )


def hash_source_files(workspace):
    return {hash_file(path) for path in workspace.root.glob("lab/**/*.*")}


def remove_other_experiments(workspace, experiment):
    """Remove the settings, table rows and runs of every experiment except `experiment`."""
    params = read_yaml(workspace.params_path)
    for name in set(EXPERIMENTS) - {experiment}:
        del params["experiments"][name], params["tables"]["scores"]["rows"][name]
        shutil.rmtree(workspace.root / "runs" / name)
    workspace.params_path.write_text(json.dumps(params))


def test_every_released_manifest_matches_its_schema(released):
    paths = [path for path in released.root.glob("[!.]*/**/*.json") if '"seal"' in path.read_text()]
    kinds = {read_manifest(path, producer_command="dvc repro")["kind"] for path in paths}
    assert kinds == {"receipt", "shards", "flow", "run", "evaluation", "table", "provenance"}
    checkpoints = released.root.glob("runs/*/*/model.safetensors")
    assert {read_embedded_lineage(path)["run"]["experiment"] for path in checkpoints} == set(
        EXPERIMENTS
    )


def test_shards_match_the_source_gaze(released):
    dataset = StoredDataset(released.get_shard_directory("lab"))
    source_gaze = pl.read_csv(released.root / "lab" / "gaze.csv").sort("frame", "observer")
    assert list(dataset.videos) == VIDEOS
    for video, stored in dataset.videos.items():
        expected = source_gaze.filter(video=video)
        assert dataset.read_point_frames(video).tolist() == expected["frame"].to_list()
        assert dataset.read_observers(video).tolist() == expected["observer"].to_list()
        pixels = dataset.read_points(video) * (stored.width, stored.height)
        np.testing.assert_allclose(pixels, expected.select("x", "y").to_numpy(), atol=1e-9)


def test_shards_match_the_source_frames_and_audio(released, tmp_path):
    dataset = StoredDataset(released.get_shard_directory("lab"))
    for video, stored in dataset.videos.items():
        source_path = released.root / "lab" / "videos" / f"{video}.mp4"
        frames = dataset.read_frames(video, range(FRAME_COUNT), (stored.width, stored.height))
        errors = np.abs(to_grayscale(frames) - to_grayscale(read_source_frames(source_path)))
        assert errors.mean(axis=(1, 2)).max() < MAX_JPEG_ERROR
        samples = dataset.read_audio(video, range(FRAME_COUNT))
        if video == "clip5":  # It has no audio track.
            assert len(samples) == 0
            continue
        audio_path = tmp_path / f"{video}.raw"
        run_ffmpeg_command(
            "-i", source_path, "-ac", 1, "-ar", SAMPLE_RATE, "-f", "s16le", audio_path
        )
        expected = np.fromfile(audio_path, "<i2")[: round(stored.duration_s * SAMPLE_RATE)]
        assert samples.any()
        assert len(samples) == len(expected)
        # FFmpeg's versions flush the resampler differently, which changes the last samples.
        np.testing.assert_allclose(samples[:-32], expected[:-32], atol=2)


def test_flow_matches_the_flow_of_the_stored_frames(released):
    dataset = StoredDataset(released.get_shard_directory("lab"))
    flow = StoredFlow(released.get_flow_directory("lab"), dataset)
    estimator = FlowEstimator(load_params(released).optical_flow)
    for video in VIDEOS:
        frames = [None, *dataset.read_frames(video, range(FRAME_COUNT), estimator.size)]
        levels = [
            estimator.estimate_levels(previous, frame) for previous, frame in pairwise(frames)
        ]
        expected = [
            decode_flow_levels(level, estimator.size, ZERO_LEVEL, STEPS_TO_BOUND)
            for level in levels
        ]
        actual = [flow.read_field(video, index, estimator.size) for index in range(FRAME_COUNT)]
        assert np.abs(np.subtract(actual, expected)).mean() < 0.1 / STEPS_TO_BOUND


@pytest.mark.parametrize("is_detached", [False, True])
def test_lineage_reaches_the_source_files(released, tmp_path, monkeypatch, is_detached):
    """From the table in the workspace, and from a checkpoint outside any workspace."""
    expected_digests, target = hash_source_files(released), released.get_table_path("scores", ".md")
    expected_runs = EXPERIMENTS
    if is_detached:
        target = shutil.copy(
            released.get_run_directory(RunId("two-stream", 1)) / "model.safetensors", tmp_path
        )
        expected_runs = ["two-stream"]
        monkeypatch.chdir(tmp_path)
    arguments = ["lineage", str(target), "--format", "json"]
    nodes = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)["nodes"]
    assert {n["digest"] for n in nodes if n["kind"] == "source"} == expected_digests
    assert {n["facts"]["experiment"] for n in nodes if n["kind"] == "run"} == set(expected_runs)
    assert {n["label"] for n in nodes if n["kind"] == "flow"} == {"lab"}
    if not is_detached:
        assert [node["label"] for node in nodes if "note" in node["facts"]] == []


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_predict_matches_the_released_maps(released, experiment):
    with np.load(released.root / "expected_maps.npz") as expected_maps:
        expected = expected_maps[experiment]
    maps = list(
        predict_maps(
            "lab/videos/clip0.mp4", released.get_run_directory(RunId(experiment, 1)), device="cpu"
        )
    )
    tolerance = MAX_MAP_ERROR * expected.max()
    np.testing.assert_allclose(maps[::EXPECTED_MAP_STRIDE], expected, rtol=0, atol=tolerance)


def test_evaluate_matches_the_released_scores(released):
    expected = read_scores(released, "two-stream")
    evaluate_experiment(released, "two-stream")
    assert read_scores(released, "two-stream") == pytest.approx(expected, abs=0.01)


def test_report_includes_every_released_result(released):
    assert write_report(released, load_params(released)) == []


def test_table_recomputes_the_released_intervals_and_counts_the_videos(released):
    params = load_params(released)
    markdown = write_table(released, "scores", params.tables["scores"], params.experiments)
    assert f" of {len(VIDEOS)} videos of lab" in markdown
    run_directory = released.get_run_directory(RunId("audio-visual", 1))
    by_video = pl.read_csv(run_directory / "sound.csv").pivot("sound", index="video", values="cc")
    expected = estimate_mean(enumerate(by_video["muted"] - by_video["true"]), (-2, 2))
    rows = pl.read_csv(released.get_table_path("scores", ".csv"))
    row = rows.filter(kind="muted less true sound", experiment="audio-visual", metric="cc")
    assert row.select(expected._fields).row(0) == pytest.approx(expected)


def test_verify_passes_after_sync_and_repro(released):
    run_command(released.root, "git", "init")
    invoke_command(released, "sync")
    # Stages depend on the installed code, which has changed since the release.
    assert {(problem.code, problem.fix) for problem in verify_workspace(released).faults} == {
        ("stale", "run `dvc repro`")
    }
    # Each experiment adds two processes that import torch. This one also needs optical flow.
    remove_other_experiments(released, "two-stream")
    invoke_command(released, "sync")
    run_command(released.root, "dvc", "repro")
    assert invoke_command(released, "verify").strip().endswith("no problems.")
