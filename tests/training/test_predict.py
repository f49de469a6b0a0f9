import json
import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from avgaze.config.dataset import FrameSettings
from avgaze.config.params import load_params
from avgaze.core.errors import AvgazeError
from avgaze.core.run_id import RunId
from avgaze.preprocessing.media.probe import probe_video
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.inputs import Clip, InputReader, Inputs
from avgaze.training.data.video_file_source import VideoFileSource
from avgaze.training.model_factory import load_run
from avgaze.training.predict import predict, predict_maps
from avgaze.training.prediction_writer import open_prediction_writer
from avgaze.training.score import score_predictions
from tests.support.media import ingest_video_file, write_test_video
from tests.support.workspaces import (
    add_experiments,
    evaluate_experiment,
    run_command,
    run_ingest,
    train_experiment,
)

FAST = (
    "fast: {model: {name: fast, encoder: tiny, encoder_weights: random, frame_width: 112,"
    " frame_height: 84, readouts: 1}, train: [tiny], test: [tiny],"
    " training: {epochs: 2, clips_per_segment: 24, batch_size: 4, learning_rate: 0.02,"
    " cpu_threads: 1}}"
)
BASELINES = (
    f"{n}: {{model: {{name: {n}}}, test: [tiny]}}" for n in ("pqft", "uniform", "observers")
)
LOSSLESS = ("-c:v", "libx264", "-qp", 0, "-pix_fmt", "yuv420p")
MODELS = ["fast", "heard", "moved", "centre", "pqft", "uniform"]


@pytest.fixture(scope="module")
def study(ingested_once, tmp_path_factory):
    root = shutil.copytree(ingested_once.root, tmp_path_factory.mktemp("study") / "workspace")
    workspace = type(ingested_once)(root)
    centre = "centre: {model: {name: centre}, train: [tiny], test: [tiny]}"
    add_experiments(workspace, FAST, centre, *BASELINES)
    for name in (*MODELS, "observers"):
        train_experiment(workspace, name)
    torch.set_flush_denormal(False)
    return workspace


def get_scene_path(workspace, name="scene004"):
    return workspace.get_raw_directory("tiny") / "videos" / f"{name}.mp4"


@pytest.mark.slow
def test_video_file_source_gives_same_tensors_as_shards(study, tmp_path):
    inputs = Inputs(size=(80, 40), n_frames=16, sound=True, flow=True)
    stored = ClipDataset(study, ["tiny"], inputs)
    with (tmp_path / "spool").open("w+b") as spool:
        flow = load_params(study).optical_flow
        source = VideoFileSource(get_scene_path(study), spool, FrameSettings(), flow)
        reader = InputReader({("tiny", "scene004"): source}, inputs)
        for frame in (0, 1, 20, 39):
            clip = Clip("tiny", "scene004", frame)
            torch.testing.assert_close(
                reader.read_inputs(clip), stored.read_inputs(clip), rtol=0, atol=0
            )


@pytest.mark.slow
def test_predict_maps_uses_frame_settings_of_run(ingested):
    add_experiments(ingested, FAST)
    run_ingest(ingested, "tiny", frames={"max_height": 24, "jpeg_quality": 30})
    run_directory = train_experiment(ingested, "fast")
    model, _ = load_run(run_directory, producer_command="")
    clips = ClipDataset(ingested, ["tiny"], model.inputs)
    features = model.create_feature_reader(clips, torch.float32)
    first_clips = [Clip("tiny", "scene004", 0)]
    (batch,) = clips.create_loader([first_clips])
    expected = model.predict(batch | features(first_clips))[0].detach().numpy()
    actual = next(predict_maps(get_scene_path(ingested), run_directory))
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.9999


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fast", "heard", "moved"])
def test_scores_of_predicted_maps_match_evaluate(study, tmp_path, low_resolution_scoring, name):
    for video in ("scene004", "scene005"):
        predict(
            get_scene_path(study, video),
            study.get_run_directory(RunId(name, 1)),
            tmp_path / "maps" / video,
        )
    output_path = tmp_path / "scores.json"
    options = {"fold": 1, "protocol": "standard", "workers": 1, "first": None}
    score_predictions(study.get_shard_directory("tiny"), tmp_path / "maps", output_path, **options)
    expected = evaluate_experiment(study, name)["datasets"]["tiny"]
    actual = json.loads(output_path.read_text())
    assert {metric: actual[metric] for metric in expected} == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_predict_maps_accepts_one_silent_frame(study, tmp_path, name):
    (saliency,) = predict_maps(
        write_test_video(tmp_path / "still.mp4", 1), study.get_run_directory(RunId(name, 1))
    )
    assert saliency.min() >= 0
    assert saliency.sum() == pytest.approx(1, abs=1e-4)


@pytest.mark.slow
def test_overlay_preserves_frame_times_and_audio(study, tmp_path):
    video = write_test_video(
        tmp_path / "uneven.mkv", 30, frame_time="N/25+0.3*gt(N,9)", beeps_s=[0.5, 1.2]
    )
    prediction = predict(
        video, study.get_run_directory(RunId("fast", 1)), tmp_path / "out", bits=16
    )
    original, overlay = ingest_video_file(video), ingest_video_file(prediction.overlay)
    assert [path.name for path in prediction.maps] == [f"{n:06d}.png" for n in range(30)]
    assert overlay.times_s == pytest.approx(original.times_s, abs=1e-3)
    assert overlay.beep_times_s == pytest.approx(original.beep_times_s, abs=5e-3)
    last = cv2.imread(str(prediction.maps[-1]), cv2.IMREAD_UNCHANGED)
    assert (last.shape, last.max()) == (original.images[0].shape[:2], 65_535)


@pytest.mark.slow
def test_overlay_is_brightest_at_map_peak(study, tmp_path):
    prediction = predict(
        get_scene_path(study),
        study.get_run_directory(RunId("fast", 1)),
        tmp_path / "out",
        max_height=96,
    )
    _, frame = cv2.VideoCapture(str(prediction.overlay)).read()
    saliency = cv2.imread(str(prediction.maps[0]), cv2.IMREAD_GRAYSCALE)
    assert frame.shape == (96, 128, 3)
    assert frame[saliency > 230].mean() > 3 * frame[saliency < 10].mean()


@pytest.mark.slow
def test_predict_replaces_only_earlier_prediction(study, tmp_path):
    run_directory, output_path = study.get_run_directory(RunId("uniform", 1)), tmp_path / "out"
    predict(write_test_video(tmp_path / "long.mp4", 5), run_directory, output_path)
    (output_path / "notes.txt").write_text("mine")
    with pytest.raises(AvgazeError):
        predict(output_path / "notes.txt", run_directory, output_path)
    assert len(list(output_path.glob("*.png"))) == 5
    predict(write_test_video(tmp_path / "short.mp4", 1), run_directory, output_path)
    names = {"000000.png", "overlay.mp4", "frames.csv", "prediction.json", "notes.txt"}
    assert {path.name for path in output_path.iterdir()} == names
    (output_path / "holiday1.jpg").write_text("mine")
    with pytest.raises(AvgazeError, match=r"holiday1\.jpg"):
        predict(tmp_path / "short.mp4", run_directory, output_path)


@pytest.mark.slow
def test_predict_rejects_invalid_arguments_and_writes_nothing(study, tmp_path):
    (text := tmp_path / "notes.mp4").write_text("no video")
    (prose := tmp_path / "notes.txt").write_text("No video.\n" * 500)
    for video, run_directory, message in [
        (text, study.get_run_directory(RunId("fast", 1)), "a video file"),
        (prose, study.get_run_directory(RunId("fast", 1)), "a video stream"),
        (tmp_path / "absent.mp4", study.get_run_directory(RunId("fast", 1)), "no such file"),
        (get_scene_path(study), study.root / "runs" / "fast", "pass one of .*fold-1"),
        (get_scene_path(study), study.get_shard_directory("tiny"), "a trained run"),
        (
            get_scene_path(study),
            study.get_run_directory(RunId("observers", 1)),
            "needs recorded gaze",
        ),
    ]:
        with pytest.raises(AvgazeError, match=message):
            predict(video, run_directory, tmp_path / "out")
        assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_documented_examples_need_only_run_directory(study, tmp_path, monkeypatch):
    shutil.copytree(
        study.get_run_directory(RunId("fast", 1)), tmp_path / "runs" / "fast" / "fold-1"
    )
    shutil.copy(get_scene_path(study), tmp_path / "talk.mp4")
    page = (Path(__file__).parents[2] / "docs" / "guides" / "predict-and-score.md").read_text()
    command, call = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:2]
    assert "40 maps" in run_command(tmp_path, *command.split())
    monkeypatch.chdir(tmp_path)
    exec(call, names := {})
    assert len(names["done"].maps) == 40


@pytest.mark.slow
def test_predict_warns_and_skips_corrupt_end_of_video(study, real_data, tmp_path, capsys):
    (video,) = (real_data / "videos").rglob("weird_aspect.small.mpg")
    prediction = predict(
        video, study.get_run_directory(RunId("fast", 1)), tmp_path / "out", max_height=64
    )
    assert "warning: weird_aspect.small.mpg is corrupt" in capsys.readouterr().err
    assert len(prediction.maps) == len(probe_video(prediction.overlay).packet_times_us) == 36


@pytest.mark.slow
def test_delayed_frame_does_not_change_earlier_maps(study, tmp_path):
    constant_rate = write_test_video(tmp_path / "constant_rate.mp4", 60, options=LOSSLESS)
    delayed = write_test_video(
        tmp_path / "delayed.mp4", 60, frame_time="N/25+60*gte(N,58)", options=LOSSLESS
    )
    maps = [
        list(predict_maps(video, study.get_run_directory(RunId("fast", 1))))
        for video in (constant_rate, delayed)
    ]
    assert len(maps[1]) == 60
    np.testing.assert_allclose(maps[1][:34], maps[0][:34], rtol=1e-3)


@pytest.mark.slow
def test_predict_rejects_locked_directory_and_foreign_files(study, tmp_path):
    output_path, centre = tmp_path / "maps", study.get_run_directory(RunId("centre", 1))
    with (
        open_prediction_writer(output_path, 8, get_scene_path(study)),
        pytest.raises(AvgazeError, match="no other command using"),
    ):
        predict(get_scene_path(study), centre, output_path)
    prediction = predict(get_scene_path(study), centre, output_path)
    assert 5e-324 * np.float64(1) > 0  # The caller's denormal handling is restored.
    with pytest.raises(AvgazeError, match="an input of `avgaze predict`"):
        predict(prediction.overlay, centre, output_path)
    with pytest.raises(AvgazeError, match="an input of `avgaze predict`"):
        predict(prediction.maps[0], centre, output_path)
    (output_path / "prediction.json").write_text('{"format_version": 1}')
    with pytest.raises(AvgazeError, match="a file that it did not write"):
        predict(get_scene_path(study), centre, output_path)


def test_inputs_normalizes_and_validates_size():
    assert Inputs(size=[64, 48], n_frames=1) == Inputs(size=(64, 48), n_frames=1)
    for size in (112, (64.5, 48), (0, 48)):
        with pytest.raises(AvgazeError, match="a width and a height"):
            Inputs(size=size, n_frames=1)
