"""`dvc push` to a local remote, then a colleague's clone, `avgaze sync` and `dvc pull`."""

import hashlib
import json
import shutil

import pytest

from avgaze.artifacts.dvc_files import read_stages
from avgaze.core.workspace import PACKAGE_DIRECTORY, Workspace
from avgaze.filesystem.atomic import write_text
from avgaze.filesystem.hashing import hash_directory
from avgaze.lineage.builder import load_graph
from avgaze.pipeline.sync import sync_pipeline
from avgaze.verification.verify import verify_workspace
from tests.support.shared_fixtures import get_run_temp_directory
from tests.support.studies import add_default_remote, copy_study
from tests.support.workspaces import (
    USER_DECLARATION,
    create_workspace,
    invoke_command,
    replace_text,
    run_command,
)

RESTRICTED_PATHS = (
    "data/shards/ucf_sports/",
    "data/flow/ucf_sports/",
    "data/checks/ucf_sports.json",
    "runs/abroad/fold-1/examples.png",
    "runs/abroad/fold-1/extremes.parquet",
)


@pytest.fixture(scope="module")
def origin_and_clone(tmp_path_factory, ingested_once):
    directory = tmp_path_factory.mktemp("sharing")
    origin = copy_study(tmp_path_factory, ingested_once, directory / "origin")
    add_default_remote(origin.root, "lab")
    run_command(origin.root, "git", "commit", "--all", "-m", "Add a remote")
    run_command(origin.root, "dvc", "push")
    run_command(directory, "git", "clone", "origin", "clone")
    invoke_command(Workspace(directory / "clone"), "sync")
    run_command(directory / "clone", "dvc", "pull", "--allow-missing")
    return origin, Workspace(directory / "clone")


def hash_results(workspace):
    digests = hash_directory(workspace.root)
    stored = ("data/", "runs/", "reports/", "provenance/")
    skipped = ("data/raw/", "data/checked.txt")
    return {
        name: digest
        for name, digest in digests.items()
        if name.startswith(stored) and not name.startswith(skipped)
    }


def test_clone_pulls_all_results_except_restricted_ones(origin_and_clone):
    origin, clone = map(hash_results, origin_and_clone)
    assert clone == {
        name: digest for name, digest in origin.items() if not name.startswith(RESTRICTED_PATHS)
    }
    assert {"data/flow/tiny/scene001-0000.tar", "runs/abroad/fold-1/metrics.json"} < clone.keys()
    assert not (origin_and_clone[1].root / "data" / "raw").exists()
    assert run_command(origin_and_clone[1].root, "git", "status", "--porcelain") == ""


def test_remote_contains_no_restricted_file(origin_and_clone):
    origin = hash_results(origin_and_clone[0])
    restricted_digests = {
        digest for name, digest in origin.items() if name.startswith(RESTRICTED_PATHS)
    }
    restricted_digests -= {hashlib.sha256(b"").hexdigest()}  # An empty list of shards.
    assert len(restricted_digests) > 8
    assert restricted_digests.isdisjoint(
        hash_directory(origin_and_clone[0].root.parent / "remote").values()
    )


def test_push_excludes_frames_stored_under_earlier_settings(origin_and_clone, tmp_path):
    origin = Workspace(
        shutil.copytree(origin_and_clone[0].root, tmp_path / "origin", symlinks=True)
    )
    replace_text(origin.declaration_directory / "tiny.yaml", "source:", "shareable: false\nsource:")
    replace_text(origin.params_path, "test_whole: [ucf_sports]", "test: [tiny]")
    replace_text(
        origin.params_path, "  centre: {model: {name: centre}, train: [tiny], test: [tiny]}\n", ""
    )
    replace_text(origin.params_path, "Centre: centre, ", "")
    assert "until `dvc repro`" in invoke_command(origin, "sync")
    run_command(origin.root, "dvc", "push", "--run-cache")
    stored, sent = hash_results(origin), set(hash_directory(tmp_path / "remote").values())
    image_suffixes = ("index.html", "examples.png", "extremes.parquet", ".tar")
    assert sent.isdisjoint(
        digest for name, digest in stored.items() if name.endswith(image_suffixes)
    )
    assert stored["runs/moved/fold-1/metrics.json"] in sent


@pytest.mark.parametrize(
    ("old", "new", "unlocked"),
    [
        ("bound_px: 8", "bound_px: 6", set()),
        ("test_whole: [ucf_sports]", "test: [tiny]", {"evaluate-abroad-fold-1"}),
    ],
)
def test_sync_unlocks_only_stages_that_may_contain_restricted_frames(
    origin_and_clone, tmp_path, old, new, unlocked
):
    origin = Workspace(
        shutil.copytree(origin_and_clone[0].root, tmp_path / "origin", symlinks=True)
    )
    before = read_stages(origin.root / "dvc.lock")
    replace_text(origin.params_path, old, new)
    sync_pipeline(origin)
    assert read_stages(origin.root / "dvc.lock") == {n: before[n] for n in before.keys() - unlocked}


def test_repro_suggests_linking_and_deletes_nothing_without_source_files(workspace):
    run_command(workspace.root, "dvc", "init", "--no-scm")
    create_workspace(workspace.root, "datasets: {lab: {}}", lab=USER_DECLARATION)
    pulled = [workspace.get_receipt_path("lab"), workspace.get_provenance_path("fetch-lab")]
    for path in pulled:
        write_text(path, "{}")
    advice = "`avgaze add lab --videos DIR --gaze PATH`"
    assert advice in invoke_command(workspace, "sync")
    printed = run_command(workspace.root, "dvc", "repro", expect_success=False)
    assert advice in printed
    assert all(path.exists() for path in pulled)


def test_clone_has_the_same_lineage_and_passes_verify(origin_and_clone):
    command = "lineage reports/tables/scores.md --format json"
    origin, clone = (
        json.loads(invoke_command(workspace, command)) for workspace in origin_and_clone
    )
    assert clone == origin
    result = verify_workspace(origin_and_clone[1])
    assert result.faults == []
    assert ("not here", "data/shards/ucf_sports") in {(n.code, n.path) for n in result.notes}


def test_lineage_reaches_the_archive_of_absent_restricted_shards(origin_and_clone):
    def list_sources(workspace):
        graph = load_graph(workspace)
        return graph.select_ancestors(graph.find_node("runs/abroad/fold-1")).list_nodes("source")

    assert "UCF-001.zip" in [source.label for source in list_sources(origin_and_clone[1])]
    assert list_sources(origin_and_clone[1]) == list_sources(origin_and_clone[0])


def test_stored_and_committed_files_contain_no_absolute_path(origin_and_clone, tmp_path_factory):
    origin = origin_and_clone[0]
    committed = run_command(origin.root, "git", "ls-files").split()
    assert {"dvc.lock", "pins/ucf_sports.json"} < set(committed)
    for name in (*committed, *hash_results(origin)):
        content = (origin.root / name).read_bytes()
        for directory in (get_run_temp_directory(tmp_path_factory), PACKAGE_DIRECTORY.parent):
            assert str(directory).encode() not in content, name
