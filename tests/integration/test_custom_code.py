"""The examples of docs/guides/custom-models.md, and the errors for invalid variations of them."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from torch.utils.data import DataLoader

from avgaze.core.errors import AvgazeError
from avgaze.core.run_id import RunId
from avgaze.filesystem.hashing import hash_file
from avgaze.lineage.builder import load_graph
from avgaze.pipeline.experiment_stages import build_run_stages
from avgaze.pipeline.stage_builder import StageBuilder
from avgaze.training.batches import GazeClips, Inputs, load_batches
from avgaze.training.predict import predict_maps
from tests.support.models import lower_scoring_resolution
from tests.support.workspaces import (
    evaluate_experiment,
    replace_text,
    run_command,
    train_experiment,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:This (DataLoader will create|process .* is multi-threaded)"
)

PAGE = (
    (Path(__file__).parents[2] / "docs" / "guides" / "custom-models.md")
    .read_text()
    .replace("demo", "tiny")
)
LOADER, STREAM, MODEL, EXPERIMENT = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def model_workspace(ingested):
    (ingested.root / "my_model.py").write_text(MODEL)
    ingested.params_path.write_text(ingested.params_path.read_text() + EXPERIMENT)
    return ingested


def test_load_batches_example_yields_documented_shapes(ingested_once, monkeypatch):
    monkeypatch.chdir(ingested_once.root)
    exec(LOADER, names := {})
    batch = names["batch"]
    assert {*batch.pop("video")} <= {"scene001", "scene002"}
    assert batch.pop("dataset") == ["tiny"] * 8
    assert {name: tensor.shape[1:] for name, tensor in batch.items()} == {
        "frames": (16, 112, 112, 3),
        "sound": (35_280,),
        "has_sound": (),
        "flow": (112, 112, 2),
        "density": (112, 112),
        "points": (4, 2),
        "frame": (),
    }


def test_loader_examples_run_as_script_with_workers(ingested_once, tmp_path):
    for example in (LOADER, STREAM):
        assert "num_workers=2" in example and "__main__" not in example
    (tmp_path / "example.py").write_text(LOADER + STREAM)
    output = run_command(ingested_once.root, sys.executable, tmp_path / "example.py")
    assert output.count("torch.Size([8, 16, 112, 112, 3])") == 2


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_gaze_clips_raise_avgaze_error_in_worker_of_plain_loader(ingested):
    clips = GazeClips("tiny", Inputs(size=(8, 8), n_frames=1), workspace=ingested.root)
    for shard in ingested.get_shard_directory("tiny").glob("*.tar"):
        shard.unlink()
        shard.write_bytes(b"")
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    with pytest.raises(AvgazeError, match=r"scene00\d-0000\.tar"):
        next(iter(DataLoader(clips, collate_fn=GazeClips.collate, **options)))


def test_load_batches_yields_each_point_of_role_once(ingested_once):
    inputs = Inputs(size=(8, 8), n_frames=1)
    options = {"workspace": ingested_once.root, "batch_size": 7, "num_workers": 1}
    actual = [
        (video, frame, x * 256, y * 192)
        for batch in load_batches("tiny", inputs, role="test", **options)
        for video, frame, points in zip(
            batch["video"], batch["frame"].tolist(), batch["points"].tolist(), strict=True
        )
        for x, y in points
        if not np.isnan(x)
    ]
    gaze = pl.read_csv(
        ingested_once.get_raw_directory("tiny") / "gaze.csv", ignore_errors=True
    ).drop_nulls()
    recorded = gaze.filter(pl.col("video") > "scene003").select("video", "frame", "x", "y").rows()
    assert sorted((v, f, round(x, 1), round(y, 1)) for v, f, x, y in actual) == sorted(recorded)


def test_gaze_clips_mirrors_points_with_density(ingested_once):
    inputs = Inputs(size=(128, 96), n_frames=1, mirror=True)
    clips = GazeClips("tiny", inputs, workspace=ingested_once.root)
    torch.manual_seed(0)
    items = [clips[0] for _ in range(10)]
    assert len({item["points"][0, 0].item() for item in items}) == 2
    for item in items:
        centroid = item["density"].sum(dim=0) @ ((torch.arange(128) + 0.5) / 128)
        assert centroid.item() == pytest.approx(item["points"][:, 0].mean().item(), abs=0.01)


@pytest.mark.parametrize(
    ("invalid_options", "message"),
    [({"role": "validation"}, "train, val, test"), ({"fold": 9}, "fold 9 of tiny")],
)
def test_gaze_clips_rejects_invalid_options(ingested_once, invalid_options, message):
    with pytest.raises(AvgazeError, match=message):
        GazeClips(
            "tiny", Inputs(size=(8, 8), n_frames=1), workspace=ingested_once.root, **invalid_options
        )


def test_custom_model_example_trains_evaluates_and_predicts(model_workspace, tmp_path, monkeypatch):
    lower_scoring_resolution(monkeypatch)
    run, file = train_experiment(model_workspace, "mine"), model_workspace.root / "my_model.py"
    evaluation = evaluate_experiment(model_workspace, "mine")
    assert evaluation["datasets"]["tiny"]["nss"] > 1
    assert "own model" in evaluation["caveat"]
    assert json.loads((run / "manifest.json").read_text())["model"]["arguments"] == {"channels": 16}
    attributes = load_graph(model_workspace).find_node("runs/mine/fold-1/manifest.json").facts
    assert attributes["model_file"] == {"file": "my_model.py", "sha256": hash_file(file)}
    for _, stage in build_run_stages(StageBuilder(model_workspace), RunId("mine")):
        assert "my_model.py" in stage["deps"]

    video = model_workspace.get_raw_directory("tiny") / "videos" / "scene004.mp4"
    monkeypatch.chdir(tmp_path)
    assert len(list(predict_maps(video, run))) == 40
    with pytest.raises(AvgazeError, match="no such file in the current workspace"):
        list(predict_maps(video, shutil.copytree(run, tmp_path / "received")))
    replace_text(file, "0.5", "0.4")
    with pytest.raises(AvgazeError, match="a changed file, with SHA-256"):
        evaluate_experiment(model_workspace, "mine")


def test_custom_model_uses_its_loss_method(model_workspace):
    with (model_workspace.root / "my_model.py").open("a") as file:
        file.write("\n    def loss(self, logits, batch):\n")
        file.write("        return 0 * logits.sum() + 7 * batch['density'].sum(dim=(1, 2))\n")
    history = pl.read_csv(train_experiment(model_workspace, "mine") / "history.csv")
    assert history["train_loss"].to_list() == pytest.approx([7] * 3)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("params.yaml", "py:MyNetwork", "py:MyNet", "did you mean 'MyNetwork'"),
        ("params.yaml", "my_model.py", "absent.py", "no such file"),
        ("params.yaml", "my_model.py", "../my_model.py", "in the workspace"),
        ("params.yaml", "channels: 16", "depth: 2", "unexpected keyword argument 'depth'"),
        ("my_model.py", "n_frames=1", "n_frames=1, flow=True", "`flow: true` under `model`"),
        ("my_model.py", "inputs = ", "takes = ", r"MyNetwork\.inputs"),
        ("my_model.py", "(image - 0.5)", "(image).sum()", r"\(8, height, width\)"),
        ("my_model.py", "(image - 0.5)", "(image).sigmoid().mul_(2)", "backward pass.*\n.*inplace"),
        ("my_model.py", '"frames"', '"density"', "(?s)line 16.*KeyError: 'density'"),
    ],
)
def test_train_reports_error_in_invalid_custom_model(model_workspace, file, old, new, message):
    replace_text(model_workspace.root / file, old, new)
    with pytest.raises(AvgazeError, match=message):
        train_experiment(model_workspace, "mine")
