"""No command writes over a source, a setting or another stage's output."""

import json
import os
import shutil
from pathlib import Path

import pytest

from avgaze.core.errors import AvgazeError
from avgaze.core.run_id import RunId
from avgaze.filesystem.hashing import hash_directory
from avgaze.guards.output_paths import check_output_file
from tests.support.workspaces import create_workspace, invoke_command

PARAMS = """\
weights: {soundnet: ../checkpoints/soundnet8.pth}
experiments:
  mine: {model: {name: own, network: networks/mine.py:Net}, train: [lab], test: [lab]}
"""
DECLARATION = "source: lab\nvideos: videos\ngaze: {file: gaze/all.csv, reader: read.py:read}\n"


def check_json_output(path, inputs=()):
    check_output_file(
        Path(path), command="test", has_expected_keys=lambda keys: "own" in keys, inputs=inputs
    )


@pytest.fixture
def study(tmp_path, monkeypatch):
    """The current workspace, with sources linked as `avgaze add` links them.

    Every existing file looks like an earlier output, so only its location protects it.
    """
    workspace = create_workspace(tmp_path / "study", PARAMS, lab=DECLARATION)
    for name in ("films/a.mp4", "export/all.csv", "shared/hevc/a.mat", "disk/b.mp4", "disk/in/c"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text('{"own": 1}')
    (workspace.get_raw_directory("lab") / "gaze").mkdir(parents=True)
    for link, target in {
        workspace.get_raw_directory("lab") / "videos": "films",
        workspace.get_raw_directory("lab") / "gaze" / "all.csv": "export/all.csv",
        workspace.get_raw_directory("mufvet"): "disk/in",
        tmp_path / "films" / "b.mp4": "disk/b.mp4",
        tmp_path / "alias": "films",
        tmp_path / "settings.json": "study/params.yaml",
        workspace.root / "data" / "shards": "large-disk",
    }.items():
        link.symlink_to(tmp_path / target)
    (tmp_path / "hard.json").hardlink_to(tmp_path / "export" / "all.csv")
    monkeypatch.setenv("AVGAZE_SOURCES", "../shared")
    monkeypatch.chdir(workspace.root)
    return workspace


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("../films/a.mp4", "a source of lab"),
        ("../films/new/below.json", "a source of lab"),
        ("../alias/new.json", "a source of lab"),
        ("absent/../../films/new.json", "a source of lab"),
        ("data/raw/lab/videos/../export/all.csv", "a source of lab"),
        ("../disk/b.mp4", "a source of lab"),
        ("../hard.json", "a source of lab"),
        ("../disk/in/new.json", "the source mufvet"),
        ("data/raw/new.json", "source"),
        ("../shared/hevc/a.mat", "the source hevc"),
        ("../shared/new.json", "AVGAZE_SOURCES"),
        ("../checkpoints/soundnet8.pth", "weights.soundnet"),
        ("networks/mine.py", "the model of mine"),
        ("read.py", "the reader of lab"),
        ("../settings.json", "settings"),
        ("dvc.lock", "settings"),
        ("flows/datasets/new.yaml", "settings"),
        ("pins/hevc.json", "settings"),
        (".dvc/config", "settings"),
        (".gitignore", "reserved name"),
        ("../other/.git/HEAD", "reserved name"),
        ("notes/Params.YAML", "reserved name"),
        (".avgaze/jobs/train", "state"),
        ("../large-disk/lab/new.json", "a stage writes"),
        ("data/checks/lab.json", "a stage writes"),
        ("runs/mine/fold-1/metrics.json", "a stage writes"),
        ("reports/tables/main.json", "a stage writes"),
        ("reports/croissant/lab.json", "a stage writes"),
        ("provenance/report.json", "a stage writes"),
    ],
)
def test_guard_rejects_protected_path(study, path, reason):
    with pytest.raises(AvgazeError, match=reason):
        check_json_output(path)


@pytest.mark.parametrize(
    "path",
    ["a.json", "reports/quality/lab.json", "data/a.json", "../export/a.json", "../films2/a.json"],
)
def test_guard_accepts_free_path(study, path):
    check_json_output(path)
    assert not Path(path).exists()


def test_guard_finds_workspace_from_output_or_input(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AvgazeError, match="a stage writes"):
        check_json_output("study/data/flow/lab/a.json")
    with pytest.raises(AvgazeError, match="a source of lab"):
        check_json_output("films/new.json", inputs=[study.get_run_directory(RunId("mine", 1))])
    monkeypatch.setenv("AVGAZE_SOURCES", "shared")
    with pytest.raises(AvgazeError, match="the source hevc"):
        check_json_output("shared/hevc/new.json")


def test_guard_accepts_workspace_below_sources_or_dvc_directory(tmp_path, monkeypatch):
    workspace = create_workspace(tmp_path / ".dvc" / "tmp" / "exp", "settings: of another project")
    monkeypatch.setenv("AVGAZE_SOURCES", str(tmp_path))
    monkeypatch.chdir(workspace.root)
    check_json_output(workspace.root / "a.json")
    with pytest.raises(AvgazeError, match="the source stavis"):
        check_json_output(tmp_path / "stavis" / "a.json")


def test_guard_replaces_only_own_or_empty_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "a.json"
    for content in (b"", b'{"own": 1}'):
        path.write_bytes(content)
        check_json_output(path)
    for content in (b"x,y\n1,2\n", b'["own"]', b'{"other": 1}', b"\xff\xfe\x00"):
        path.write_bytes(content)
        with pytest.raises(AvgazeError, match="an earlier output"):
            check_json_output(path)
    with pytest.raises(AvgazeError, match="a directory to write to"):
        check_json_output(path / "b.json")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(AvgazeError, match="a pipe"):
        check_json_output(tmp_path / "pipe")


@pytest.mark.slow
def test_commands_reject_output_and_change_nothing(ingested, monkeypatch):
    monkeypatch.chdir(ingested.root)
    shutil.copytree("data/raw/tiny/videos", "copies")
    Path("sheets/scene001.png").mkdir(parents=True)
    Path("maps/scene001").mkdir(parents=True)
    digests_before = hash_directory(ingested.root)
    for command in (
        "check tiny --out data/raw/tiny/gaze.csv",
        "check tiny --out flows",
        "check tiny --out data/checks/other.json",
        "check tiny --out data/shards/tiny/manifest.json",
        "preview tiny scene001 --out data/raw/tiny/videos",
        "preview tiny scene001 --out copies",
        "preview tiny scene001 --out sheets",
        "score tiny --predictions maps --out data/raw/tiny/gaze.csv",
        "score tiny --predictions maps --out maps/scene001/000040.png",
        "predict copies/scene001.mp4 --run run --out data/raw/tiny/videos/maps",
        "predict copies/scene001.mp4 --run run --out data/shards/tiny",
        "predict copies/scene001.mp4 --run run --out run",
        "init data/raw/tiny/videos/new",
    ):
        with pytest.raises(AvgazeError, match="name another output path"):
            invoke_command(ingested, command)
    assert digests_before.items() <= hash_directory(ingested.root).items()
    assert not Path("data/raw/tiny/videos/new").exists()


@pytest.mark.slow
def test_commands_replace_their_earlier_output(ingested, monkeypatch):
    monkeypatch.chdir(ingested.root)
    preview = ingested.get_preview_directory("tiny") / "scene001.mp4"
    for path in (ingested.get_quality_path("tiny"), preview):
        path.parent.mkdir(parents=True)
        path.write_text("truncated")
    invoke_command(ingested, "check tiny --out data/checks/tiny.json")
    invoke_command(ingested, "preview tiny scene001")
    shutil.copy(ingested.get_quality_path("tiny"), "a.json")
    shutil.copytree(preview.parent, "mine")
    invoke_command(ingested, "check tiny --out a.json")
    assert "Wrote mine" in invoke_command(ingested, "preview tiny scene001 --out mine")
    assert json.loads(Path("a.json").read_text())["dataset"] == "tiny"


@pytest.mark.parametrize(
    ("command", "source"),
    [
        ("weights soundnet", "data/weights/soundnet/soundnet8.pth"),
        ("train centre", "runs/centre/fold-1/model.safetensors"),
        ("evaluate centre", "runs/centre/fold-1/videos.csv"),
        ("table main", "reports/tables/main.csv"),
        pytest.param("fetch demo", "data/shards/demo/a.pth", marks=pytest.mark.slow),
        pytest.param("optical-flow demo", "data/flow/demo/a.pth", marks=pytest.mark.slow),
        ("report", "reports/croissant/a.pth"),
        ("sync", "data/shards/demo/a.pth"),
        ("sync --check", "data/shards/demo/a.pth"),
    ],
)
def test_stage_rejects_output_that_contains_source(tmp_path, command, source):
    params = f"datasets: {{demo: }}\nweights: {{soundnet: {source}}}\n"
    params += "experiments: {centre: {model: {name: centre}, train: [demo], test: [demo]}}\n"
    workspace = create_workspace(tmp_path, params + "tables: {main: {rows: {Centre: centre}}}")
    (tmp_path / source).parent.mkdir(parents=True)
    (tmp_path / source).write_text("the user's file")
    with pytest.raises(AvgazeError, match="move the source elsewhere"):
        invoke_command(workspace, command)
    assert (tmp_path / source).read_text() == "the user's file"
