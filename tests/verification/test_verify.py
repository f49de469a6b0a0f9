"""`avgaze verify` reports each injected problem, and nothing else."""

import json
import re
import shutil

import pytest

from avgaze.artifacts.manifest import write_manifest
from avgaze.artifacts.stage_context import enter_stage
from avgaze.config.dataset import DatasetSettings
from avgaze.config.params import load_params
from avgaze.filesystem.atomic import write_json
from avgaze.lineage.builder import load_graph
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.preprocessing.sources.source import Source
from avgaze.reports.tables.stage import write_table
from avgaze.verification.verify import verify_workspace
from tests.support import replicas
from tests.support.media import run_ffmpeg_command, write_test_video
from tests.support.studies import UCF_ARCHIVE, copy_study, edit_json, flip_bit, list_problems
from tests.support.workspaces import (
    TINY_DECLARATION,
    USER_DECLARATION,
    add_experiments,
    create_workspace,
    evaluate_experiment,
    invoke_command,
    replace_text,
    run_command,
    run_fetch,
    run_ingest,
    train_experiment,
)

pytestmark = pytest.mark.slow

SHARDS, FLOW = "data/shards/tiny/manifest.json", "data/flow/tiny/manifest.json"
CENTRE, MOVED = "runs/centre/fold-1/manifest.json", "runs/moved/fold-1/manifest.json"
SCORED = {name: f"runs/{name}/fold-1/evaluation.json" for name in ("centre", "moved", "abroad")}
TABLE = "reports/tables/scores.json"
REPORT = "reports/index.html"
FROM_FLOW = {MOVED, SCORED["moved"], SCORED["abroad"], TABLE, REPORT}
FROM_SHARDS = {FLOW, CENTRE, SCORED["centre"], *FROM_FLOW}


@pytest.fixture
def study(tmp_path_factory, ingested_once, tmp_path):
    return copy_study(tmp_path_factory, ingested_once, tmp_path / "study")


def remove_dvc_files(study):
    for name in ("dvc.lock", "dvc.yaml"):
        (study.root / name).unlink()
    return study


def test_verify_command_fails_only_on_a_problem(study):
    assert invoke_command(study, "verify").strip().endswith("no problems.")
    assert verify_workspace(study).notes == []
    flip_bit(study.get_shard_directory("tiny") / "scene001-0000.tar")
    output = run_command(study.root, "avgaze", "verify", expect_success=False)
    assert "CHANGED data/shards/tiny/scene001-0000.tar" in output
    assert TABLE in output


@pytest.mark.parametrize(
    ("path", "affected"),
    [
        ("data/raw/tiny/videos/scene002.mp4", {SHARDS, *FROM_SHARDS}),
        ("data/shards/tiny/scene001-0000.tar", FROM_SHARDS),
        ("data/shards/tiny/videos.parquet", FROM_SHARDS),
        ("data/flow/tiny/scene004-0000.tar", FROM_FLOW),
        ("runs/centre/fold-1/model.safetensors", {SCORED["centre"], TABLE, REPORT}),
        ("runs/centre/fold-1/videos.csv", {TABLE, REPORT}),
        ("reports/tables/scores.md", {REPORT}),
        ("reports/index.html", set()),
        ("reports/croissant/tiny.json", set()),
    ],
)
def test_verify_reports_a_flipped_bit_and_the_affected_results(study, path, affected):
    flip_bit(study.root / path)
    (problem,) = verify_workspace(study).faults
    assert (problem.code, problem.path, set(problem.affects)) == ("changed", path, affected)


@pytest.mark.parametrize("with_dvc", [True, False])
@pytest.mark.parametrize(
    ("path", "change"),
    [
        (SHARDS, lambda manifest: manifest.update(sigma=0.05)),
        (SHARDS, lambda manifest: manifest["outputs"].update({"scene001-0000.tar": "0" * 64})),
        (SHARDS, lambda manifest: manifest["outputs"].pop("scene001-0000.tar")),
        (SHARDS, lambda manifest: manifest["inputs"].update({"gaze.csv": "0" * 64})),
        (SHARDS, lambda manifest: manifest.pop("declaration")),
        (SHARDS, lambda manifest: manifest.pop("seal")),
        (FLOW, lambda manifest: manifest.update(outputs={"../../../params.yaml": "0" * 64})),
        (CENTRE, lambda manifest: manifest["training"].update(epochs=1)),
        (CENTRE, lambda manifest: manifest["inputs"]["shards"].update(other="0" * 64)),
        (SCORED["abroad"], lambda manifest: manifest["datasets"]["ucf_sports"].update(cc=0.99)),
        (
            "data/receipts/tiny.json",
            lambda manifest: manifest["files"].update({"gaze.csv": "0" * 64}),
        ),
        (
            "provenance/train-centre-fold-1.json",
            lambda manifest: manifest.update(code=None, machine="other"),
        ),
        ("provenance/train-centre-fold-1.json", lambda manifest: manifest.pop("seal")),
        (SCORED["abroad"], lambda manifest: manifest.pop("run")),
    ],
)
def test_verify_reports_an_edited_manifest(study, path, change, with_dvc):
    edit_json(study.root / path, change)
    assert list_problems(study if with_dvc else remove_dvc_files(study)) == [("edited", path)]


def test_verify_reports_a_resealed_manifest_as_unlocked(study):
    edit_json(study.root / SHARDS, lambda manifest: manifest.update(sigma=0.05))
    write_manifest(study.root / SHARDS, **json.loads((study.root / SHARDS).read_text()))
    assert list_problems(study) == [("unlocked", SHARDS)]


def test_verify_reports_a_check_rewritten_with_its_shards_as_unlocked(study):
    check_path = "data/checks/tiny.json"
    write_json(study.root / check_path, {"findings": []})
    assert list_problems(study) == [("changed", check_path)]
    manifest = json.loads((study.root / SHARDS).read_text())
    write_manifest(study.root / SHARDS, **manifest | {"sigma": 0.05})
    assert sorted(list_problems(study)) == [("unlocked", check_path), ("unlocked", SHARDS)]


def test_verify_reports_a_changed_shard_despite_a_corrupt_manifest(study):
    shard = "data/shards/tiny/scene001-0000.tar"
    (study.root / SHARDS).write_text("{")
    flip_bit(study.root / shard)
    assert list_problems(study) == [("edited", SHARDS), ("changed", shard)]


def test_verify_reports_an_edited_lock_as_unlocked(study):
    lock = study.root / "dvc.lock"
    path = "runs/centre/fold-1/model.safetensors"
    before, separator, after = lock.read_text().partition(
        f"path: {path}\n      hash: md5\n      md5: "
    )
    lock.write_text(f"{before}{separator}{'a' * 32}{after[32:]}")
    assert list_problems(study) == [("unlocked", path)]


@pytest.mark.parametrize(
    "path",
    [
        "data/shards/tiny/scene002-0000.tar",
        "data/shards/ucf_sports/Lifting-001-0000.tar",
        "data/flow/tiny",
        "runs/moved/fold-1/model.safetensors",
        SHARDS,
        CENTRE,
        SCORED["centre"],
    ],
)
@pytest.mark.parametrize("with_dvc", [True, False])
def test_verify_reports_a_deleted_file(study, path, with_dvc):
    deleted_path = study.root / path
    shutil.rmtree(deleted_path) if deleted_path.is_dir() else deleted_path.unlink()
    assert list_problems(study if with_dvc else remove_dvc_files(study)) == [("missing", path)]


def test_verify_reports_a_table_whose_manifest_was_deleted(study):
    (study.root / TABLE).unlink()
    assert list_problems(study) == [("missing", TABLE)]
    expected = [("stray", f"reports/tables/scores.{suffix}") for suffix in ("csv", "md", "tex")]
    assert list_problems(remove_dvc_files(study)) == expected


def test_verify_accepts_identical_reruns_outside_dvc(study):
    params = load_params(study)
    write_table(study, "scores", params.tables["scores"], params.experiments)
    invoke_command(study, "report")
    result = verify_workspace(study)
    assert (result.faults, {note.path for note in result.notes}) == ([], {"table-scores", "report"})


def test_verify_reports_stray_files(study):
    paths = ["data/shards/tiny/extra.tar", "runs/centre/fold-1/old/best.pt", "reports/tables/a.md"]
    replicas.write_files(study.root, dict.fromkeys(paths, b"x"))
    assert sorted(list_problems(study)) == sorted(("stray", path) for path in paths)


def test_verify_checks_the_lock_without_the_dvc_cache(study):
    shutil.rmtree(study.root / ".dvc" / "cache")
    assert list_problems(study) == []
    manifest = json.loads((study.root / FLOW).read_text())
    write_manifest(study.root / FLOW, **manifest | {"simulated": False})
    assert list_problems(study) == [("unlocked", "data/flow/tiny")]


@pytest.mark.parametrize("with_dvc", [True, False])
@pytest.mark.parametrize(
    ("old", "new", "stale"),
    [
        ("learning_rate: 0.005", "learning_rate: 0.004", [MOVED]),
        ("learning_rate: 0.005", "learning_rate: 5e-3", []),
        ("val: [scene003]", "val: [scene002]", [SHARDS]),
        ("bound_px: 8", "bound_px: 6", [FLOW, "data/flow/ucf_sports/manifest.json"]),
        ("Centre: centre, ", "", [TABLE]),
    ],
)
def test_verify_reports_stale_results_after_a_settings_change(study, old, new, stale, with_dvc):
    replace_text(study.params_path, old, new)
    actual = list_problems(study if with_dvc else remove_dvc_files(study))
    assert actual == [("stale", path) for path in stale]


@pytest.mark.parametrize("with_dvc", [True, False])
@pytest.mark.parametrize(
    ("old", "new", "stale"),
    [
        ("runs_of: moved", "runs_of: centre", SCORED["abroad"]),
        ("{name: centre},", "{name: centre}, seeds: [1, 2],", TABLE),
    ],
)
def test_verify_reports_changed_run_selection_before_sync(study, old, new, stale, with_dvc):
    replace_text(study.params_path, old, new)
    assert list_problems(study if with_dvc else remove_dvc_files(study)) == [("stale", stale)]


def test_verify_skips_source_files_that_dvc_ignores(workspace):
    run_command(workspace.root, "dvc", "init", "--no-scm")
    create_workspace(
        workspace.root, "datasets: {lab: {}}", lab=USER_DECLARATION.replace("*", "videos/*")
    )
    write_test_video(workspace.get_raw_directory("lab") / "videos" / "a.mp4", 3)
    (workspace.get_raw_directory("lab") / "gaze.csv").write_text(
        "video,observer,frame,x,y\na,b,0,5,5\n"
    )
    (workspace.root / ".dvcignore").write_text("__pycache__\n*.bak\n")
    replicas.write_files(
        workspace.get_raw_directory("lab") / "videos", {".git/HEAD": b"x", "a.bak": b"x"}
    )
    invoke_command(workspace, "sync")
    with enter_stage(workspace, "fetch-lab"):
        run_fetch(Source.from_workspace(workspace, "lab", None)).write(
            workspace.get_receipt_path("lab")
        )
    invoke_command(workspace, "sync --check")
    run_command(workspace.root, "dvc", "commit", "--force", "fetch-lab")
    assert list_problems(workspace) == []
    write_test_video(workspace.get_raw_directory("lab") / "videos" / "b.mp4", 3)
    assert list_problems(workspace) == [("stale", "data/receipts/lab.json")]


def test_verify_suggests_deleting_runs_removed_from_params(study):
    replace_text(remove_dvc_files(study).params_path, "  ucf_sports: {videos: [Lifting-001]}\n", "")
    replace_text(study.params_path, "  abroad: {runs_of: moved, test_whole: [ucf_sports]}\n", "")
    shutil.rmtree(study.get_shard_directory("ucf_sports"))
    (problem,) = verify_workspace(study).faults
    assert set(problem.affects) == {"data/flow/ucf_sports/manifest.json", SCORED["abroad"]}
    assert problem.fix.startswith("delete the leftover runs")


def test_verify_reports_stale_stages_after_a_code_change(study):
    lock, dep = (
        study.root / "dvc.lock",
        "path: code/training/train.py\n      hash: md5\n      md5: ",
    )
    lock.write_text(re.sub(f"{dep}\\w{{32}}", dep + "a" * 32, lock.read_text()))
    assert list_problems(study) == [("stale", CENTRE), ("stale", MOVED)]


def test_verify_reports_a_changed_package_directory_as_changed_code(study):
    lock, dep = study.root / "dvc.lock", "path: code/training/models\n      hash: md5\n      md5: "
    lock.write_text(re.sub(f"{dep}\\w{{32}}", dep + "a" * 32, lock.read_text()))
    problems = {problem.path: problem.message for problem in verify_workspace(study).faults}
    assert problems == dict.fromkeys([CENTRE, MOVED, *SCORED.values()], "its code has changed")


def test_verify_names_the_invalid_key_of_a_sealed_manifest(study):
    manifest = json.loads((study.root / FLOW).read_text())
    write_manifest(study.root / FLOW, **manifest | {"settings": "dis"})
    (problem,) = verify_workspace(study).faults
    assert (problem.code, problem.path) == ("edited", FLOW)
    assert "`settings`" in problem.message


def test_verify_gives_the_stored_and_current_value_of_a_changed_setting(study):
    replace_text(study.params_path, "learning_rate: 0.005", "learning_rate: 0.004")
    (problem,) = verify_workspace(study).faults
    assert problem.message.startswith("experiments.moved.training.learning_rate in params.yaml")
    assert problem.message.endswith("from 0.005 to 0.004")


@pytest.mark.parametrize(
    ("old", "new"), [("val: [scene003]", "val: [scene002]"), ("test: [", "test: [scene001, ")]
)
def test_verify_reports_staleness_but_no_leak_after_reingest(study, old, new):
    replace_text(remove_dvc_files(study).params_path, old, new)
    run_ingest(study, "tiny", load_params(study).datasets["tiny"])
    assert list_problems(study) == [
        ("stale", path) for path in (CENTRE, MOVED, SCORED["centre"], SCORED["moved"])
    ]


def test_verify_notes_absent_sources_pending_stages_and_tool_versions(study, monkeypatch):
    shutil.rmtree(study.root / "data" / "raw")
    add = "experiments:\n  flat: {model: {name: uniform}, test: [tiny]}\n"
    replace_text(study.params_path, "experiments:\n", add)
    monkeypatch.setattr(
        "avgaze.preprocessing.media.ffmpeg_process.get_ffmpeg_version", lambda: "99.0"
    )
    result = verify_workspace(study)
    assert result.faults == []
    assert {(note.code, note.path) for note in result.notes} == {
        ("not here", "data/raw/tiny"),
        ("not here", "data/raw/ucf_sports"),
        ("not run", "train-flat-fold-1"),
        ("not run", "evaluate-flat-fold-1"),
        ("outdated", "reports/index.html"),
        ("tools", "ffmpeg"),
    }


def test_verify_finds_sources_under_avgaze_sources(study, tmp_path, monkeypatch):
    (tmp_path / "sources").mkdir()
    moved = study.get_raw_directory("ucf_sports").rename(tmp_path / "sources" / "ucf_sports")
    monkeypatch.setenv("AVGAZE_SOURCES", str(moved.parent))
    assert (list_problems(study), verify_workspace(study).notes) == ([], [])
    flip_bit(moved / "UCF-001.zip")
    assert list_problems(study) == [("changed", UCF_ARCHIVE)]


def test_verify_reports_a_changed_file_in_a_file_group(workspace):
    replicas.write_files(
        workspace.get_raw_directory("ucf_sports"),
        replicas.make_dhf1k_files("testing", "Lifting", "001", 3),
    )
    run_ingest(workspace, "ucf_sports", videos=["Lifting-001"])
    assert (list_problems(workspace), verify_workspace(workspace).notes[1:]) == ([], [])
    directory = "data/raw/ucf_sports/UCF/testing/Lifting-001/maps"
    flip_bit(workspace.root / directory / "Lifting_001_002.png")
    assert list_problems(workspace) == [("changed", f"{directory}/*_{{frame}}.png")]


def test_verify_reports_training_on_a_test_video(ingested, monkeypatch):
    add_experiments(ingested, "centre: {model: {name: centre}, train: [tiny], test: [tiny]}")
    split = StoredDataset.list_split_videos
    with monkeypatch.context() as patch:
        patch.setattr(
            StoredDataset,
            "list_split_videos",
            lambda self, fold, role: (
                split(self, fold, role) + (["scene005"] if role == "train" else [])
            ),
        )
        train_experiment(ingested, "centre")
    (problem,) = verify_workspace(ingested).faults
    assert (problem.code, problem.path) == ("leak", "runs/centre/fold-1/manifest.json")
    assert problem.message == "it trained on the test video tiny/scene005"


def test_verify_reports_a_leak_in_an_edited_manifest(study):
    edit_json(
        study.root / CENTRE, lambda manifest: manifest["videos"]["train"]["tiny"].append("scene004")
    )
    assert list_problems(study) == [("edited", CENTRE), ("leak", CENTRE)]


@pytest.fixture
def workspace_with_duplicate(ingested, monkeypatch):
    """A second dataset trains on a smaller, re-encoded copy of a test video of `tiny`."""
    source, raw = ingested.get_raw_directory("tiny"), ingested.get_raw_directory("lab")
    (raw / "videos").mkdir(parents=True)
    run_ffmpeg_command(
        "-i", source / "videos/scene004.mp4", "-vf", "scale=iw/2:-2", raw / "videos/holiday.mp4"
    )
    (raw / "gaze.csv").write_text("video,observer,frame,x,y\nholiday,a,0,5,5\n")
    lab = TINY_DECLARATION.replace("tiny", "lab").replace("simulation", "# simulation")
    create_workspace(ingested.root, ingested.params_path.read_text(), lab=lab)
    replace_text(
        ingested.params_path, "datasets:\n", "datasets:\n  lab: {split: {test: [], val: []}}\n"
    )
    add_experiments(ingested, "centre: {model: {name: centre}, train: [lab, tiny], test: [tiny]}")
    run_ingest(ingested, "lab", DatasetSettings(split={"test": [], "val": []}))
    with monkeypatch.context() as patch:  # Training would exclude the duplicate.
        patch.setattr("avgaze.training.data.leakage.find_stored_duplicates", lambda *_, **__: [])
        train_experiment(ingested, "centre")
    return ingested


def test_verify_reports_training_on_a_duplicate_of_a_test_video(workspace_with_duplicate):
    (problem,) = verify_workspace(workspace_with_duplicate).faults
    assert (problem.code, problem.path) == ("leak", "runs/centre/fold-1/manifest.json")
    assert (
        problem.message == "it trained on lab/holiday, a duplicate of the test video tiny/scene004"
    )


def test_verify_notes_a_duplicate_that_scores_exclude(workspace_with_duplicate):
    evaluate_experiment(workspace_with_duplicate, "centre")
    result = verify_workspace(workspace_with_duplicate)
    (note,) = (note for note in result.notes if note.code == "overlap")
    assert result.faults == []
    assert note.message.endswith("test video tiny/scene004, which its scores exclude")


def test_verify_reports_a_scored_duplicate(workspace_with_duplicate, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("avgaze.training.scoring.leakage.find_stored_duplicates", lambda *_, **__: [])
        evaluate_experiment(workspace_with_duplicate, "centre")
    assert list_problems(workspace_with_duplicate) == [("leak", CENTRE)]


@pytest.mark.parametrize(
    ("is_accepted", "has_run", "expected_problems", "expected_notes"),
    [(False, True, 1, 0), (False, False, 0, 1), (True, True, 0, 0)],
)
def test_verify_fails_on_an_alignment_finding_only_if_a_run_used_it(
    ingested, monkeypatch, is_accepted, has_run, expected_problems, expected_notes
):
    manifest = json.loads((ingested.root / SHARDS).read_text())
    finding = {
        "code": "flip_y",
        "videos": ["scene001"],
        "message": "upside down",
        "fix": "flip it",
        "settings": {},
    }
    manifest["alignment"]["findings"] = [finding | {"accepted": is_accepted}]
    manifest["videos"]["scene002"]["sigma"] = 0.05
    write_manifest(ingested.root / SHARDS, **manifest)
    if has_run:
        monkeypatch.setattr(StoredDataset, "require_accepted_alignment", lambda _: None)
        add_experiments(ingested, "centre: {model: {name: centre}, train: [tiny], test: [tiny]}")
        train_experiment(ingested, "centre")

    result = verify_workspace(ingested)
    assert [(problem.code, CENTRE in problem.affects) for problem in result.faults] == [
        ("misaligned", True)
    ] * expected_problems
    assert [note.code for note in result.notes].count("misaligned") == expected_notes
    attributes = load_graph(ingested).find_node(SHARDS).facts
    key = "accepted_findings" if is_accepted else "unaccepted_findings"
    assert attributes[key] == [{"code": "flip_y", "message": "upside down"}]
    assert (
        attributes["sigma_by_video"]["scene002"] == 0.05 != attributes["sigma_by_video"]["scene001"]
    )
