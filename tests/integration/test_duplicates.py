"""Handling of duplicate videos in splits, training and evaluation."""

import json
import shutil

import polars as pl
import pytest

from avgaze.config.params import load_params
from avgaze.config.yaml_files import read_yaml
from avgaze.core.errors import AvgazeError
from avgaze.core.run_id import RunId
from avgaze.core.workspace import Workspace
from avgaze.pipeline import sync as pipeline
from avgaze.preprocessing.splits.duplicates import find_stored_duplicates
from tests.support.media import H264, run_ffmpeg_command, write_test_video
from tests.support.workspaces import (
    create_workspace,
    evaluate_experiment,
    replace_text,
    run_ingest,
    train_experiment,
)

FOLDS = "folds: {test: [[a], [b], [c]]}\n"


def add_videos(workspace, dataset, scenes, n_frames=30, declared=""):
    """Add videos to `dataset`. `scenes` maps each video's name to its content."""
    declaration = f"source: {dataset}\nvideos: '*.mp4'\ngaze: {{file: gaze.csv}}\n{declared}"
    (workspace.declaration_directory / f"{dataset}.yaml").write_text(declaration)
    source = workspace.get_raw_directory(dataset)
    for video, scene in scenes.items():
        write_test_video(source / f"{video}.mp4", n_frames, scene=scene)
    rows = [f"{path.stem},1,{n},{50 + n},30" for path in source.glob("*.mp4") for n in range(4)]
    (source / "gaze.csv").write_text("\n".join(["video,observer,frame,x,y", *sorted(rows)]))


def get_roles(stored):
    rows = stored.read_table("splits.parquet").to_pylist()
    return {video: [r["role"] for r in rows if r["video"] == video] for video in stored.videos}


@pytest.fixture(scope="module")
def lab_template(tmp_path_factory):
    """A dataset in which `clip1` hashes to a different test fold than `a`, `clip2` and `z`."""
    workspace = create_workspace(tmp_path_factory.mktemp("lab"), "")
    add_videos(workspace, "lab", {"clip1": "one", "clip2": "two"}, 60)
    run_ingest(workspace, "lab")
    return workspace


@pytest.fixture
def lab(lab_template, tmp_path):
    return Workspace(shutil.copytree(lab_template.root, tmp_path / "workspace"))


@pytest.mark.parametrize(
    ("name", "scene", "n_frames"),
    [("a", "new", 60), ("a", "one", 30), ("z", "one", 30), ("a copy", "one", 60)],
    ids=["distinct", "trimmed, sorts first", "trimmed, sorts last", "identical"],
)
def test_ingest_of_added_video_reuses_others_and_keeps_their_roles(lab, name, scene, n_frames):
    before = get_roles(run_ingest(lab, "lab"))
    add_videos(lab, "lab", {name: scene}, n_frames)
    stored = run_ingest(lab, "lab")
    assert "reused the cached results of 2 videos" in stored.summary
    assert "moved" not in stored.summary
    assert before.items() < get_roles(stored).items()
    assert (get_roles(stored)[name] == before["clip1"]) == (scene == "one")
    assert ("duplicate videos" in stored.summary) == (scene == "one")


def test_ingest_reports_moved_video_and_look_alikes_restores_it(lab):
    before = get_roles(run_ingest(lab, "lab"))
    add_videos(lab, "lab", {"a": "one"}, 100)
    stored = run_ingest(lab, "lab")
    assert get_roles(stored)["clip1"] == get_roles(stored)["a"] != before["clip1"]
    assert "newly ingested duplicate: clip1; " in stored.summary
    assert "add ['clip1', 'a'] to `look_alikes`" in stored.summary

    add_videos(lab, "lab", {}, declared="look_alikes: [['clip1', 'a']]")
    stored = run_ingest(lab, "lab")
    assert get_roles(stored) == before | {"a": before["clip1"]}
    assert "reused the cached results of 3 videos" in stored.summary


def test_duplicate_follows_listed_role_and_conflicting_lists_are_rejected(lab):
    add_videos(lab, "lab", {"a": "one"})
    stored = run_ingest(lab, "lab", split={"test": ["a"], "val": []})
    assert get_roles(stored) == {"a": ["test"], "clip1": ["test"], "clip2": ["train"]}

    lists = {"test": ["a"], "val": ["clip1"]}
    with pytest.raises(AvgazeError, match=r"(?s)detected duplicates: a = clip1.*not_copies"):
        run_ingest(lab, "lab", split=lists)
    with pytest.raises(AvgazeError, match="did you mean 'clip1'"):
        run_ingest(lab, "lab", split=lists | {"not_copies": [["a", "clip 1"]]})
    stored = run_ingest(lab, "lab", split=lists | {"not_copies": [["a", "clip1"]]})
    assert (get_roles(stored)["clip1"], find_stored_duplicates([stored])) == (["val"], [])


@pytest.mark.parametrize(
    ("video_filter", "is_remuxed_copy_grouped"),
    [
        ("color=gray:s=320x240:d=1,drawbox=150:100:4:4:white:fill", True),
        ("color=s=64x48:d=1", False),
    ],
    ids=["dot", "blank"],
)
def test_identical_files_share_role_regardless_of_content(
    lab, video_filter, is_remuxed_copy_grouped
):
    original = lab.get_raw_directory("lab") / "a.mp4"
    run_ffmpeg_command("-f", "lavfi", "-i", video_filter, *H264, original)
    original.with_stem("b").write_bytes(original.read_bytes())
    run_ffmpeg_command(
        "-i", original, "-c", "copy", "-metadata", "title=c", original.with_stem("c")
    )
    add_videos(lab, "lab", {})
    stored = run_ingest(lab, "lab", split={"test": ["b"], "val": []})
    assert get_roles(stored)["a"] == ["test"]
    assert (get_roles(stored)["c"] == ["test"]) == is_remuxed_copy_grouped
    assert (("lab", "a"), ("lab", "b")) in find_stored_duplicates([stored])

    add_videos(lab, "lab", {}, declared="folds: {test: [[a, clip1], [b, c, clip2]]}")
    stored = run_ingest(lab, "lab", split={"val_share": 0})
    assert "different roles of fold 1: a (test) = b (train)" in stored.summary


PARAMS = """\
datasets:
  old: {split: {test: [c], val: [b]}}
  new: {split: {test: [x, y], val: [w]}}
experiments:
  first: {model: {name: centre}, train: [old], test: [old]}
  onto: {runs_of: first, test_whole: [new]}
  both: {model: {name: centre}, train: [old, new], test: [old, new]}
"""


def ingest_all(workspace):
    datasets = load_params(workspace).datasets
    return {name: run_ingest(workspace, name, datasets[name]) for name in datasets}


def list_scored_videos(workspace, experiment):
    table = pl.read_parquet(workspace.get_run_directory(RunId(experiment, 1)) / "scores.parquet")
    return table["video"].unique().sort().to_list()


@pytest.fixture(scope="module")
def two_datasets_template(tmp_path_factory):
    """Two datasets: `x`, `w` and `z` duplicate a train, a val and a test video of `old`."""
    workspace = create_workspace(tmp_path_factory.mktemp("two"), PARAMS)
    add_videos(workspace, "old", {"a": "one", "b": "two", "c": "three", "d": "four"})
    add_videos(workspace, "new", {"x": "one", "w": "two", "z": "three", "y": "five"})
    ingest_all(workspace)
    return workspace


@pytest.fixture
def two_datasets(two_datasets_template, tmp_path):
    return Workspace(shutil.copytree(two_datasets_template.root, tmp_path / "workspace"))


def test_evaluation_excludes_and_reports_training_duplicates(two_datasets, capsys):
    train_experiment(two_datasets, "first")
    metrics = evaluate_experiment(two_datasets, "onto")
    assert list_scored_videos(two_datasets, "onto") == ["y", "z"]
    assert (metrics["frames"]["scored"], metrics["frames"]["left_out_seen_in_training"]) == (8, 8)
    assert metrics["seen_in_training"] == [
        {"dataset": "new", "video": "w", "copy_of": ["old/b"], "scored": False},
        {"dataset": "new", "video": "x", "copy_of": ["old/a"], "scored": False},
    ]
    assert "new/w = old/b, new/x = old/a" in capsys.readouterr().err

    replace_text(two_datasets.params_path, "val: [w]", "val: [w], not_copies: [[x, old/a]]")
    ingest_all(two_datasets)
    evaluate_experiment(two_datasets, "onto")
    assert list_scored_videos(two_datasets, "onto") == ["x", "y", "z"]


def test_evaluate_stage_depends_on_compared_shards(two_datasets):
    pipeline.sync_pipeline(two_datasets)
    stage = read_yaml(two_datasets.root / "dvc.yaml")["stages"]["evaluate-onto-fold-1"]
    assert {"data/shards/old", "data/shards/new"} <= set(stage["deps"])


def test_training_excludes_duplicates_of_test_videos(two_datasets):
    manifest = json.loads((train_experiment(two_datasets, "both") / "manifest.json").read_text())
    assert manifest["videos"] == {"train": {"old": ["d"]}, "val": {"old": ["b"], "new": ["w"]}}
    assert [(r["video"], r["copy_of"]) for r in manifest["withheld_copies"]] == [
        ("z", ["old/c"]),
        ("a", ["new/x"]),
    ]
    assert evaluate_experiment(two_datasets, "both")["seen_in_training"] == []
    assert list_scored_videos(two_datasets, "both") == ["c", "x", "y"]


def test_evaluation_rejects_test_set_of_only_duplicates(two_datasets):
    train_experiment(two_datasets, "first")
    run_ingest(two_datasets, "new", videos=["x"])
    with pytest.raises(AvgazeError, match=r"no training or validation video\n.*new/x = old/a"):
        evaluate_experiment(two_datasets, "onto")
    run_ingest(two_datasets, "old", videos=["c"])
    with pytest.raises(AvgazeError, match="lack old/a, old/d, old/b"):
        evaluate_experiment(two_datasets, "onto")


def test_published_folds_are_kept_and_overlap_is_reported(tmp_path):
    params = PARAMS.replace("{test: [c], val: [b]}", "{val_share: 0}")
    workspace = create_workspace(tmp_path, params.replace(", val: [w]", ", val: []"))
    add_videos(workspace, "old", {"a": "one", "b": "one", "c": "two"}, declared=FOLDS)
    add_videos(workspace, "new", {"x": "two", "y": "three", "z": "one"})
    old = ingest_all(workspace)["old"]
    assert [old.list_split_videos(fold, "test") for fold in (1, 2, 3)] == [["a"], ["b"], ["c"]]
    assert "duplicate videos in different roles of fold 1: a (test) = b (train)" in old.summary
    assert "fold 3" not in old.summary

    train_experiment(workspace, "first")
    metrics = evaluate_experiment(workspace, "first")
    assert (list_scored_videos(workspace, "first"), metrics["whole_and_as_published"]) == (
        ["a"],
        ["old"],
    )
    assert [(r["copy_of"], r["scored"]) for r in metrics["seen_in_training"]] == [(["old/b"], True)]

    manifest = json.loads((train_experiment(workspace, "both") / "manifest.json").read_text())
    assert manifest["videos"]["train"] == {"old": ["b", "c"]}
    assert evaluate_experiment(workspace, "both")["whole_and_as_published"] == ["old"]
    assert list_scored_videos(workspace, "both") == ["a", "y"]
