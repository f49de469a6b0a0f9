import json

import polars as pl
import pytest
import torch
from safetensors.torch import load_file, save

from avgaze.config.params import load_params
from avgaze.core.errors import AvgazeError
from avgaze.training.scoring.metrics import METRICS
from tests.support.workspaces import (
    evaluate_experiment,
    replace_text,
    run_ingest,
    run_optical_flow,
    train_experiment,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("low_resolution_scoring")]

MODELS = ["heard", "moved"]


def read_json_file(path):
    return json.loads(path.read_text())


def test_evaluate_scores_each_frame_once_and_averages_by_video(ingested):
    gaze = pl.read_csv(ingested.get_raw_directory("tiny") / "gaze.csv", infer_schema=False)
    first_ten = (pl.col("video") == "scene005") & (pl.col("frame").str.len_chars() == 1)
    gaze.filter(~first_ten).write_csv(ingested.get_raw_directory("tiny") / "gaze.csv")
    run_ingest(ingested, "tiny", load_params(ingested).datasets["tiny"])
    run_directory = train_experiment(ingested, "heard")
    evaluate_experiment(ingested, "heard")

    scores = pl.read_parquet(run_directory / "scores.parquet")
    frames = [("scene004", n) for n in range(40)] + [("scene005", n) for n in range(10, 40)]
    assert scores.select("video", "frame").rows() == frames
    assert (
        read_json_file(run_directory / "evaluation.json")["frames"]["left_out_without_gaze"] == 10
    )
    by_video = scores.group_by("video").agg(pl.col(METRICS).mean())
    expected = by_video.drop("video").mean().to_dicts()[0]
    expected |= {"protocol": "standard", "simulated": True}
    expected["caveat"] = "not the paper's starting weights (visual random, audio random)"
    assert read_json_file(run_directory / "metrics.json") == pytest.approx(expected)
    assert read_json_file(run_directory / "manifest.json")["videos"] == {
        "train": {"tiny": ["scene001", "scene002"]},
        "val": {"tiny": ["scene003"]},
    }


def test_center_baseline_is_mean_map_of_training_videos(ingested):

    with ingested.params_path.open("a") as params:
        params.write("  centre: {model: {name: centre}, train: [tiny], test: [tiny]}\n")
    mean_map = load_file(train_experiment(ingested, "centre") / "model.safetensors")["mean_map"]
    gaze = pl.read_csv(ingested.get_raw_directory("tiny") / "gaze.csv", ignore_errors=True)
    by_frame = gaze.filter(pl.col("video") < "scene003").group_by("video", "frame").mean()
    x_coordinates = (torch.arange(160) + 0.5) / 160 * 256
    assert mean_map.sum(dim=0) @ x_coordinates == pytest.approx(by_frame["x"].mean(), abs=0.5)


def test_train_gives_different_weights_for_different_seed(ingested):
    weights = save(load_file(train_experiment(ingested, "moved") / "model.safetensors"))
    replace_text(ingested.params_path, "learning_rate: 0.001", "learning_rate: 0.001, seed: 1")
    assert save(load_file(train_experiment(ingested, "moved") / "model.safetensors")) != weights


def test_evaluate_rejects_test_video_used_in_training(ingested):
    train_experiment(ingested, "heard")
    replace_text(ingested.params_path, "scene005", "scene001")
    run_ingest(ingested, "tiny", load_params(ingested).datasets["tiny"])
    with pytest.raises(AvgazeError, match="trained or validated on scene001"):
        evaluate_experiment(ingested, "heard")


def test_evaluate_rejects_changed_flow_settings(ingested):
    train_experiment(ingested, "moved")
    replace_text(ingested.params_path, "bound_px: 8", "bound_px: 4")
    params = load_params(ingested)
    stored = run_ingest(ingested, "tiny", params.datasets["tiny"])
    run_optical_flow(ingested, stored, params.optical_flow)
    with pytest.raises(AvgazeError, match="optical flow settings used in training"):
        evaluate_experiment(ingested, "moved")


def test_train_rejects_empty_role(ingested):
    replace_text(ingested.params_path, "val: [scene003]", "val: []")
    run_ingest(ingested, "tiny", load_params(ingested).datasets["tiny"])
    with pytest.raises(AvgazeError, match="role `val`"):
        train_experiment(ingested, "heard")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("name", MODELS)
def test_cuda_trains_and_scores_in_mixed_precision(ingested, name):
    ingested.params_path.write_text(
        ingested.params_path.read_text().replace("device: cpu", "device: auto")
    )
    run_directory = train_experiment(ingested, name)
    evaluate_experiment(ingested, name)
    compute = read_json_file(run_directory / "manifest.json")["compute"]
    assert compute["device"] == "cuda"
    assert compute["precision"] in ("bfloat16", "float16")
    assert read_json_file(run_directory / "evaluation.json")["frames"]["scored"] == 80
