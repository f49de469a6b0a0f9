"""`avgaze lineage`, from results back to source files and forward again."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
import tarfile

import polars as pl
import pytest
from safetensors import safe_open
from typer.testing import CliRunner

from avgaze.artifacts.checkpoint_metadata import read_embedded_lineage
from avgaze.cli.app import app
from avgaze.config.params import load_params
from avgaze.core.errors import AvgazeError
from avgaze.core.run_id import RunId
from avgaze.core.workspace import PACKAGE_DIRECTORY, Workspace
from avgaze.lineage.builder import load_graph
from avgaze.reports.tables.stage import write_table
from avgaze.training.score import score_predictions
from avgaze.verification.verify import verify_workspace
from tests.support import replicas
from tests.support.media import write_test_video
from tests.support.studies import UCF_ARCHIVE, copy_study, edit_json, flip_bit
from tests.support.workspaces import (
    create_workspace,
    evaluate_experiment,
    replace_text,
    run_ingest,
    train_experiment,
)

pytestmark = pytest.mark.slow
CHECKPOINT = "runs/moved/fold-1/model.safetensors"
TINY_FILES = ["gaze.csv", *(f"videos/scene00{n}.mp4" for n in range(1, 6))]


@pytest.fixture
def study(tmp_path_factory, ingested_once, tmp_path, monkeypatch):
    workspace = copy_study(tmp_path_factory, ingested_once, tmp_path / "study")
    monkeypatch.chdir(workspace.root)
    return workspace


def run_lineage(*arguments):
    result = CliRunner().invoke(app, ["lineage", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def get_nodes(*arguments):
    """Return the nodes of the JSON output, by kind and label."""
    nodes_by_kind = {}
    for node in json.loads(run_lineage(*arguments, "--format", "json"))["nodes"]:
        nodes_by_kind.setdefault(node["kind"], {})[node["label"]] = node
    return nodes_by_kind


def compute_sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def get_source_digests(nodes_by_kind):
    return {label: node["digest"] for label, node in nodes_by_kind["source"].items()}


@pytest.mark.parametrize(
    "path",
    [
        "reports/tables/scores.tex",
        "runs/moved/fold-1",
        "runs/moved/fold-1/metrics.json",
        CHECKPOINT,
        "data/flow/tiny",
        "data/shards/tiny/fixations.parquet",
    ],
)
def test_lineage_shows_source_digests_for_each_result(study, path):
    digests = {name: compute_sha256(study.get_raw_directory("tiny") / name) for name in TINY_FILES}
    assert get_source_digests(get_nodes(path)) == digests
    text = run_lineage(path)
    assert all(f"{name} (simulated)  sha256 {digest}" in text for name, digest in digests.items())


def test_lineage_shows_terms_folds_settings_weights_revision_and_tools(study):
    nodes_by_kind = get_nodes("runs/abroad/fold-1/metrics.json")
    assert nodes_by_kind["source"]["UCF-001.zip"]["digest"] == compute_sha256(
        study.root / UCF_ARCHIVE
    )
    ucf, run = nodes_by_kind["shards"]["ucf_sports"]["facts"], nodes_by_kind["run"]["moved, fold-1"]
    assert "Do not pass it on" in ucf["terms"]
    assert ucf["upstream"].startswith("http://vision.imar.ro/")
    assert (ucf["folds"], ucf["shareable"]) == ("published", False)
    assert run["facts"]["train"] == {"tiny": ["scene001", "scene002"]}
    assert run["facts"]["training"]["learning_rate"] == 0.005
    assert run["facts"]["starting_weights"]["streams"]["name"] == "random"
    assert "torch" in run["facts"]["tools"]
    assert f"workspace at {run['provenance']['workspace']['revision']}" in run_lineage(CHECKPOINT)


def test_lineage_selects_one_table_row(study):
    nodes_by_kind = get_nodes("reports/tables/scores.md", "--row", "Centre")
    assert (list(nodes_by_kind["run"]), "flow" in nodes_by_kind) == (["centre, fold-1"], False)
    metrics = json.loads((study.get_run_directory(RunId("centre", 1)) / "metrics.json").read_text())
    assert nodes_by_kind["table"]["scores"]["facts"]["cells"][0]["cc"] == pytest.approx(
        metrics["cc"]
    )
    with pytest.raises(AvgazeError, match="did you mean 'Centre'"):
        run_lineage("reports/tables/scores.md", "--row", "Center")


def test_lineage_rejects_a_table_whose_manifest_was_deleted(study):
    study.get_table_path("scores", ".json").unlink()
    with pytest.raises(AvgazeError, match="that a manifest records"):
        run_lineage("reports/tables/scores.md")


def test_lineage_shows_bytes_gaze_and_score_of_one_frame(study):
    nodes_by_kind = get_nodes("runs/moved/fold-1", "--video", "scene004", "--frame", 33)
    assert list(nodes_by_kind["source"]) == ["gaze.csv", "videos/scene004.mp4"]
    attributes = nodes_by_kind["shards"]["tiny"]["facts"]
    assert attributes["roles"] == {"fold 1": "test"}
    shard, location = (
        study.get_shard_directory("tiny") / attributes["frame"]["shard"],
        attributes["frame"],
    )
    with tarfile.open(shard) as tar:
        jpeg = tar.extractfile("tiny/scene004_0000032.001.jpg").read()
    assert shard.read_bytes()[location["offset"] :][: location["size"]] == jpeg

    lines = (study.get_raw_directory("tiny") / "gaze.csv").read_text().splitlines()
    rows = [dict(zip(lines[0].split(","), line.split(","), strict=True)) for line in lines]
    rows = [r for r in rows if (r["video"], r["frame"]) == ("scene004", "33") and r["x"]]
    width = pl.read_parquet(study.get_shard_directory("tiny") / "videos.parquet")["width"][0]
    assert [p["x"] * width for p in attributes["gaze_points"]] == pytest.approx(
        [float(row["x"]) for row in rows]
    )
    scores = pl.read_parquet(study.get_run_directory(RunId("moved", 1)) / "scores.parquet")
    (cc,) = scores.filter(video="scene004", frame=33)["cc"]
    assert nodes_by_kind["evaluation"]["moved, fold-1"]["facts"]["frame_scores"]["cc"] == cc
    assert "was not trained" in nodes_by_kind["run"]["moved, fold-1"]["facts"]["video"]


@pytest.mark.parametrize("kind", ["shards", "flow"])
def test_lineage_traces_only_the_video_of_a_shard(study, tmp_path, kind):
    copy = shutil.copyfile(f"data/{kind}/tiny/scene002-0000.tar", tmp_path / "renamed.tar")
    assert list(get_nodes(copy)["source"]) == ["gaze.csv", "videos/scene002.mp4"]


def test_lineage_omits_unpacked_files_of_other_videos(workspace, monkeypatch):
    videos = ["V32_Dancers", "V40_Guitar5", "V41_Violin1"]
    files = replicas.make_stavis_files("avad", videos, frame_count=3)
    for members in (*files.values(), replicas.make_fold_lists("avad", videos, frame_count=3)):
        replicas.write_files(workspace.get_raw_directory("stavis"), members)
    run_ingest(workspace, "avad")
    monkeypatch.chdir(workspace.root)
    names = get_nodes("data/shards/avad", "--video", videos[1])["source"]
    assert [name.split("/")[1] for name in names if "list" not in name] == [videos[1]] * 4


def test_lineage_traces_forward_from_a_source_file(study, tmp_path, monkeypatch):
    expected_kinds = {"source", "shards", "flow", "evaluation"}
    assert (
        get_nodes(UCF_ARCHIVE).keys() == get_nodes("data/raw/ucf_sports").keys() == expected_kinds
    )
    moved = study.get_raw_directory("ucf_sports").rename(tmp_path / "ucf_sports")
    monkeypatch.setenv("AVGAZE_SOURCES", str(tmp_path))
    for path in (UCF_ARCHIVE, moved, moved / "UCF-001.zip"):
        assert list(get_nodes(path)["evaluation"]) == ["abroad, fold-1"]
    text = run_lineage("data/raw/tiny/videos/scene003.mp4")
    assert "scene003 was validated on" in text
    assert "table scores" in text
    assert list(get_nodes("data/flow/tiny/scene001-0000.tar", "--forward")["run"]) == [
        "moved, fold-1"
    ]


def test_lineage_reads_a_checkpoint_outside_a_workspace(study, tmp_path, monkeypatch):
    in_workspace = get_nodes(CHECKPOINT)
    detached_path = shutil.copyfile(CHECKPOINT, tmp_path / "sent.safetensors")
    monkeypatch.chdir(tmp_path)
    detached = get_nodes(detached_path)
    assert detached["source"] == in_workspace["source"]
    for kind in ("shards", "flow"):
        assert detached[kind]["tiny"]["files"] == in_workspace[kind]["tiny"]["files"]
    attributes = detached["run"]["moved, fold-1"]["facts"]
    blob = subprocess.check_output(
        ["git", "hash-object", PACKAGE_DIRECTORY / "training/engine/trainer.py"], text=True
    )
    assert attributes["code"].pop("git_blobs")["training/engine/trainer.py"] == blob.strip()
    assert attributes.items() < in_workspace["run"]["moved, fold-1"]["facts"].items()
    assert attributes["train"] == {"tiny": ["scene001", "scene002"]}
    assert "scene001 was trained on" in run_lineage(detached_path, "--video", "scene001")
    with safe_open(detached_path, "numpy") as file:
        assert list(file.metadata()) == ["avgaze.lineage"]


def test_lineage_shows_the_training_data_version_after_reingest(study):
    before = compute_sha256(study.get_raw_directory("tiny") / "gaze.csv")
    with (study.get_raw_directory("tiny") / "gaze.csv").open("a") as table:
        table.write("\n")
    run_ingest(study, "tiny", load_params(study).datasets["tiny"])
    nodes_by_kind = get_nodes("reports/tables/scores.md")
    assert get_source_digests(nodes_by_kind)["gaze.csv"] == before
    assert nodes_by_kind["shards"]["tiny"]["facts"]["note"].startswith(
        "replaced by a newer version"
    )
    assert get_source_digests(get_nodes("data/flow/tiny"))["gaze.csv"] != before


def test_lineage_warns_about_a_changed_file_or_manifest(study):
    flip_bit(study.root / CHECKPOINT, relative_offset=0.99)
    assert "this file has changed" in run_lineage(CHECKPOINT)
    edit_json(
        study.get_run_directory(RunId("centre", 1)) / "evaluation.json",
        lambda manifest: manifest.update(protocol="stavis"),
    )
    assert "its manifest was edited" in run_lineage("runs/centre/fold-1/metrics.json")
    edit_json(
        study.get_shard_directory("tiny") / "manifest.json", lambda manifest: manifest.pop("seal")
    )
    assert "its manifest was edited" in run_lineage("data/shards/tiny")


def test_lineage_traces_the_output_of_score(study, tmp_path):
    maps = {
        f"scene001/{n:03d}.png": replicas.encode_density_map(0, image_format="PNG")
        for n in range(40)
    }
    replicas.write_files(tmp_path / "maps", maps)
    out = tmp_path / "mine.json"
    score_predictions(
        study.get_shard_directory("tiny"),
        tmp_path / "maps",
        out,
        fold=None,
        protocol="standard",
        workers=1,
        first=0,
    )
    assert list(get_nodes(out)["source"]) == TINY_FILES


@pytest.mark.parametrize(
    ("arguments", "field", "text"),
    [
        (["runs/moved/fold-2"], "actual", "no such file"),
        (["runs/moved"], "actual", "a directory that contains fold-1"),
        (["params.yaml"], "actual", "which no manifest records"),
        ([CHECKPOINT, "--video", "scene01"], "fix", "did you mean"),
        ([CHECKPOINT, "--frame", "3"], "fix", "add --video"),
        ([CHECKPOINT, "--video", "scene001", "--frame", "40"], "expected", "from 0 to 39"),
        ([CHECKPOINT, "--row", "Moved"], "expected", "a table"),
    ],
)
def test_lineage_rejects_invalid_arguments(study, arguments, field, text):
    with pytest.raises(AvgazeError) as caught:
        run_lineage(*arguments)
    assert text in getattr(caught.value, field)


def test_lineage_imports_no_slow_library(study):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "avgaze",
        "lineage",
        "reports/tables/scores.md",
    ]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = set(re.findall(r"\| +(\w+)", log))
    assert "typer" in modules
    assert modules.isdisjoint({"torch", "prefect", "dvc", "polars", "numpy"})


MARKUP_NAME = 'a"]; click x "<b>`$$1$$` _b_'
LAB = """\
source: lab
videos: videos
gaze: {files: "gaze/*/*.csv"}
terms: "See https://me:hunter2@lab.example/terms?token=hunter2"
"""
LAB_PARAMS = """\
datasets: {lab: {split: {test: [b], val: []}}}
experiments: {centre: {model: {name: centre}, train: [lab], test: [lab]}}
tables: {scores: {rows: {Centre: centre}}}
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A workspace in which each observer has a directory with their name."""
    workspace = create_workspace(tmp_path_factory.mktemp("lab"), LAB_PARAMS, lab=LAB)
    write_test_video(workspace.get_raw_directory("lab") / "videos" / f"{MARKUP_NAME}.mp4", 3)
    write_test_video(
        workspace.get_raw_directory("lab") / "videos" / "Cy Larch" / "b.mp4",
        4,
        flashes=[0, 1, 2, 3],
    )
    for n, observer in enumerate(["Ada Quill", "Bo Wren"]):
        for file, video in {"one": MARKUP_NAME, "two": "b"}.items():
            path = workspace.get_raw_directory("lab") / "gaze" / observer / f"{file}.csv"
            path.parent.mkdir(parents=True, exist_ok=True)
            rows = {"video": video, "observer": observer, "frame": [0, 1], "x": 9 + n, "y": 9}
            pl.DataFrame(rows).write_csv(path)
    params = load_params(workspace)
    run_ingest(workspace, "lab", params.datasets["lab"])
    train_experiment(workspace, "centre")
    evaluate_experiment(workspace, "centre")
    write_table(workspace, "scores", params.tables["scores"], params.experiments)
    return workspace


def test_lineage_shows_observer_names_only_as_text(lab):
    arguments = (lab.get_table_path("scores", ".md"), "--video", "b", "--frame", 1)
    text = run_lineage(*arguments)
    assert "gaze/Ada Quill/two.csv, first_row" in text
    assert "observer Bo Wren" in text
    assert "videos/Cy Larch/b.mp4" in text
    assert "one.csv" not in text
    checkpoint = lab.get_run_directory(RunId("centre", 1)) / "model.safetensors"
    exports = [run_lineage(*arguments, "--format", form) for form in ("json", "mermaid")]
    exports += [
        run_lineage(lab.get_raw_directory("lab") / "gaze/Ada Quill/two.csv", "--format", "json")
    ]
    exports += [run_lineage(lab.get_raw_directory("lab") / "gaze/Ada Quill", "--format", "json")]
    exports += [
        run_lineage(lab.get_raw_directory("lab") / "videos/Cy Larch/b.mp4", "--format", "json")
    ]
    digest = compute_sha256(lab.get_raw_directory("lab") / "gaze/Ada Quill/two.csv")
    for export in (*exports, repr(load_graph(lab)), json.dumps(read_embedded_lineage(checkpoint))):
        assert not re.search("Quill|Wren|Larch", export)
    assert all(digest[:16] in export for export in exports[:3])


def test_verify_names_an_observers_file_in_text_and_by_digest_in_json(lab, tmp_path, monkeypatch):
    copy = Workspace(shutil.copytree(lab.root, tmp_path / "copy"))
    replace_text(copy.get_raw_directory("lab") / "gaze/Bo Wren/one.csv", ",10,", ",11,")
    result = verify_workspace(copy)
    assert "CHANGED data/raw/lab/gaze/Bo Wren/one.csv" in result.to_text()
    assert "Wren" not in result.to_json()
    (problem,) = result.faults
    monkeypatch.chdir(copy.root)
    assert "gaze/Bo Wren/one.csv" in run_lineage(problem.path.rpartition("/")[2])


def test_lineage_resolves_a_file_of_two_datasets_by_path_or_digest(lab, tmp_path, monkeypatch):
    root = shutil.copytree(lab.root, tmp_path / "copy")
    both = create_workspace(root, LAB_PARAMS, lab2=LAB.replace("source: lab", "source: lab2"))
    shutil.copytree(both.get_raw_directory("lab"), both.get_raw_directory("lab2"))
    run_ingest(both, "lab2")
    monkeypatch.chdir(root)
    assert list(get_nodes("data/raw/lab2")["source"]) == ["6 files of lab2"]
    for path in ("", "gaze/Bo Wren", "gaze/Bo Wren/one.csv", "videos/Cy Larch/b.mp4"):
        assert list(get_nodes(both.get_raw_directory("lab2") / path)["shards"]) == ["lab2"]
    for file in (
        both.get_raw_directory("lab") / "gaze/Bo Wren/one.csv",
        both.get_shard_directory("lab") / "fixations.parquet",
    ):
        for path in (shutil.copy(file, tmp_path), f"sha256:{compute_sha256(file)[:8]}"):
            assert get_nodes(path)["shards"].keys() >= {"lab", "lab2"}
            assert "2 files with this digest" in run_lineage(path)
            assert "table scores" in run_lineage(path, "--forward")
            assert "Wren" not in run_lineage(path, "--format", "json")


def test_render_mermaid_escapes_markup(lab):
    _, *lines = run_lineage(lab.get_shard_directory("lab"), "--format", "mermaid").splitlines()
    statement = re.compile(r'  \w+(?:\["((?:[a-zA-Z0-9 ,./-]|#\d+;)*)"\]| --> \w+)')
    labels = [statement.fullmatch(line)[1] or "" for line in lines]
    decoded = [re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label) for label in labels]
    assert f"source videos/{MARKUP_NAME}.mp4" in decoded


def test_stored_files_contain_no_url_credentials(lab):
    stored = [
        p for p in lab.root.rglob("*") if p.is_file() and p.parent != lab.declaration_directory
    ]
    assert not [path for path in stored if b"hunter2" in path.read_bytes()]
    assert "See https://lab.example/terms" in run_lineage(lab.get_shard_directory("lab"))


def test_lineage_reaches_gaze_file_and_video_of_real_data(workspace, real_data, monkeypatch):
    monkeypatch.setenv("AVGAZE_SOURCES", str(real_data))
    run_ingest(workspace, "hevc", videos=["BQSquare"])
    assert get_source_digests(
        get_nodes(workspace.get_shard_directory("hevc") / "BQSquare-0000.tar")
    ) == {
        name: compute_sha256(real_data / "hevc" / name)
        for name in ("video_database.mat", "videos/BQSquare.avi")
    }
