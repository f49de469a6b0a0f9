"""The report stage: its inputs, its warnings and what it must not disclose."""

import base64
import os

import pyarrow.parquet as pq
import pytest

from avgaze.config.yaml_files import read_yaml
from avgaze.core.run_id import RunId
from avgaze.core.workspace import PACKAGE_DIRECTORY, Workspace
from avgaze.filesystem.hashing import hash_file
from avgaze.pipeline import sync as pipeline
from tests.support.reports import OBSERVERS, build_report
from tests.support.workspaces import (
    replace_text,
)

pytestmark = pytest.mark.slow


def test_report_omits_observer_names_and_machine_details(reported_workspace):
    files = [path for path in reported_workspace.get_report_path("").rglob("*") if path.is_file()]
    everything = "".join(path.read_text() for path in files).lower()
    for private in (*OBSERVERS, str(reported_workspace.root), str(PACKAGE_DIRECTORY), '"machine"'):
        assert private.lower() not in everything
    digest = hash_file(reported_workspace.get_raw_directory("lab") / f"{OBSERVERS[0]}.csv")
    for name in ("index.html", "openlineage.jsonl", "croissant/lab.json"):
        assert digest in reported_workspace.get_report_path(name).read_text()


def test_report_omits_frames_of_restricted_datasets(editable_workspace):
    def list_displayed_datasets():
        page = editable_workspace.get_report_path("index.html").read_text()
        rows = pq.read_table(
            editable_workspace.get_run_directory(RunId("sr", 1)) / "extremes.parquet"
        ).to_pylist()
        assert {row["dataset"] for row in rows} == {"tiny", "lab", "ucf_sports"}
        return {row["dataset"] for row in rows if base64.b64encode(row["truth"]).decode() in page}

    assert list_displayed_datasets() == {"tiny", "lab"}
    assert "No frames of ucf_sports" in editable_workspace.get_report_path("index.html").read_text()
    replace_text(
        editable_workspace.declaration_directory / "lab.yaml",
        "source:",
        "shareable: false\nsource:",
    )
    build_report(editable_workspace)
    assert list_displayed_datasets() == {"tiny"}


def test_report_warns_about_changed_dataset_settings(editable_workspace):
    replace_text(editable_workspace.params_path, "test: [scene004, ", "test: [scene001, scene004, ")
    replace_text(
        editable_workspace.declaration_directory / "lab.yaml", "source:", "sigma: 0.05\nsource:"
    )
    tiny, lab = sorted(build_report(editable_workspace), key=lambda warning: "lab" in warning)
    assert "datasets.tiny.split.test in params.yaml has changed" in tiny
    assert "ingest-lab is outdated, because its declaration has changed in sigma" in lab


@pytest.mark.parametrize(
    ("path", "warning"),
    [
        ("data/checks/lab.json", "dvc repro quality-lab"),
        ("provenance/ingest-lab.json", "ingest-lab has no valid provenance"),
        ("data/shards/lab/fixations.parquet", "shards of lab are corrupt"),
        ("data/shards/lab/manifest.json", "shards of lab are corrupt"),
        ("runs/heard/fold-1/history.csv", "history.csv of heard"),
        ("runs/heard/fold-1/manifest.json", "heard has no current scores"),
    ],
)
def test_report_warns_about_a_truncated_file(editable_workspace, path, warning):
    os.truncate(editable_workspace.root / path, 60)
    assert warning in " ".join(build_report(editable_workspace))


@pytest.mark.parametrize(
    ("path", "key", "warning"),
    [
        ("data/shards/lab/manifest.json", "downloads", "shards of lab are corrupt"),
        ("runs/heard/fold-1/manifest.json", "is_the_papers", "heard has no current scores"),
        ("runs/heard/fold-1/evaluation.json", "seen_in_training", "heard has no current scores"),
    ],
)
def test_report_names_a_manifest_with_a_renamed_key(editable_workspace, path, key, warning):
    replace_text(editable_workspace.root / path, f'"{key}":', '"renamed":')
    assert warning in " ".join(build_report(editable_workspace))


def test_report_marks_a_table_whose_manifest_is_truncated(editable_workspace):
    (manifest_path, *_) = sorted(editable_workspace.root.glob("reports/tables/*.json"))
    os.truncate(manifest_path, 60)
    build_report(editable_workspace)
    assert "its manifest is corrupt" in editable_workspace.get_report_path("index.html").read_text()


def test_report_warns_about_provenance_without_a_duration(editable_workspace):
    replace_text(editable_workspace.get_provenance_path("ingest-lab"), "duration_s", "took")
    assert "ingest-lab has no valid provenance" in " ".join(build_report(editable_workspace))


def test_report_redacts_a_password_in_a_quirk(editable_workspace):
    quirk = "quirks: ['See https://me:hunter2@lab.example/notes']"
    replace_text(
        editable_workspace.declaration_directory / "lab.yaml", "source:", f"{quirk}\nsource:"
    )
    assert build_report(editable_workspace) == []
    assert (
        "See https://lab.example/notes"
        in editable_workspace.get_report_path("index.html").read_text()
    )


def test_page_shows_a_formula_like_name_without_csv_escaping(reported_workspace):
    page = reported_workspace.get_report_path("index.html").read_text()
    assert "lab / =&lt;img" in page
    assert "&#39;=" not in page


def test_report_reads_only_its_stage_dependencies(reported_workspace, editable_workspace, tmp_path):
    pipeline.sync_pipeline(editable_workspace)
    pipeline.check_pipeline(editable_workspace)
    stages = read_yaml(editable_workspace.root / "dvc.yaml")["stages"]
    assert list(stages)[-1] == "report"
    assert all(isinstance(out, str) for out in stages["report"]["outs"])  # No `push: false`.
    bare = Workspace(tmp_path / "bare")
    for name in (name for name in stages["report"]["deps"] if not name.startswith("code/")):
        (bare.root / name).parent.mkdir(parents=True, exist_ok=True)
        (editable_workspace.root / name).rename(bare.root / name)
    assert build_report(bare) == []
    for name in ("index.html", "citations.bib", "openlineage.jsonl", "croissant/lab.json"):
        assert (
            bare.get_report_path(name).read_text()
            == reported_workspace.get_report_path(name).read_text()
        )
    files = [path for path in (PACKAGE_DIRECTORY / "reports").rglob("*.*") if path.suffix != ".pyc"]
    files = [path for path in files if path.parent.name != "catalog"]  # For `avgaze datasets`.
    watched = [PACKAGE_DIRECTORY / name.removeprefix("code/") for name in stages["report"]["deps"]]
    unwatched = [file.name for file in files if not any(map(file.is_relative_to, watched))]
    assert set(unwatched) <= {"__init__.py"}
