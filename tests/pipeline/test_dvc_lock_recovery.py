"""A `dvc.lock` that a kill has truncated, compared with DVC's own parser."""

import pytest
import yaml
from dvc.schema import COMPILED_LOCKFILE_SCHEMA
from typer.testing import CliRunner
from voluptuous import Invalid

from avgaze.artifacts.dvc_files import check_lock_file, read_stages
from avgaze.cli.app import app
from avgaze.core.errors import AvgazeError
from avgaze.pipeline.sync import sync_pipeline
from avgaze.verification.dvc_lock import DvcLock
from tests.support.workspaces import create_workspace, invoke_command, run_command

PIPELINE = """\
stages:
  first:
    cmd: echo ran >> log.txt && mkdir made && echo 1 > made/a.txt
    deps: [params.yaml]
    outs: [made]
  second:
    cmd: echo ran >> log.txt && cp made/a.txt b.txt
    deps: [made]
    params: [optical_flow]
    outs: [b.txt]
"""


@pytest.fixture(scope="module")
def finished_lock(tmp_path_factory):
    workspace = create_workspace(
        tmp_path_factory.mktemp("lock"), "optical_flow: {width: 64, method: dis}"
    )
    (workspace.root / "dvc.yaml").write_text(PIPELINE)
    run_command(workspace.root, "dvc", "init", "--no-scm")
    run_command(workspace.root, "dvc", "repro")
    return workspace.root / "dvc.lock"


def is_accepted_by_dvc(content):
    try:
        COMPILED_LOCKFILE_SCHEMA(yaml.load(content, yaml.CSafeLoader))
    except yaml.YAMLError, Invalid:
        return False
    return True


@pytest.mark.slow
def test_truncation_at_any_byte_is_reported_or_harmless(finished_lock, tmp_path):
    content, path = finished_lock.read_bytes(), tmp_path / "dvc.lock"
    complete, reported_count = read_stages(finished_lock), 0
    for size in range(len(content)):
        path.write_bytes(content[:size])
        try:
            check_lock_file(path)
        except AvgazeError as error:
            assert "delete dvc.lock and run `dvc repro`" in str(error)
            reported_count += 1
            continue
        assert is_accepted_by_dvc(content[:size]), content[:size]
        for name, stage in read_stages(path).items():
            for key in stage.keys() & {"deps", "outs"}:
                assert stage[key][0]["md5"] == complete[name][key][0]["md5"]
    assert reported_count > len(content) / 2


@pytest.mark.slow
def test_complete_lock_with_a_remote_input_is_accepted(finished_lock, tmp_path):
    extra = "  own:\n    cmd: [a, b]\n    deps:\n    - {path: 's3://b/k', etag: abc}\n"
    extra += "datasets:\n- name: own\n  type: url\n"
    (tmp_path / "dvc.lock").write_text(finished_lock.read_text() + extra)
    check_lock_file(tmp_path / "dvc.lock")
    assert list(read_stages(tmp_path / "dvc.lock")) == ["first", "second", "own"]


@pytest.mark.slow
def test_deleting_the_lock_restores_it_without_rerunning_a_stage(finished_lock):
    content = finished_lock.read_bytes()
    finished_lock.unlink()
    run_command(finished_lock.parent, "dvc", "repro")
    assert finished_lock.read_bytes() == content
    assert finished_lock.with_name("log.txt").read_text() == "ran\nran\n"


@pytest.mark.parametrize("command", ["sync", "sync --check", "use small", "jobs record", "verify"])
def test_command_that_needs_the_lock_says_how_to_recover(workspace, command):
    (workspace.root / "dvc.lock").write_text("schema: '2.0'\nstages:\n  report:\n    cm")
    with pytest.raises(AvgazeError, match=r"delete dvc\.lock"):
        invoke_command(workspace, command)


def test_other_command_warns_and_continues(workspace, monkeypatch):
    (workspace.root / "dvc.lock").write_text("schema: '2.0'\nstages:")
    monkeypatch.chdir(workspace.root)
    result = CliRunner().invoke(app, ["report"], catch_exceptions=False)
    assert "delete dvc.lock" in result.stderr
    assert "Wrote" in result.stdout


@pytest.mark.parametrize(
    "outs", ["", f"    outs: [{{path: provenance/a.json, md5: {'a' * 32}}}]\n"]
)
def test_lock_that_ends_before_a_stages_results_is_reported(workspace, outs):
    sync_pipeline(workspace)
    content = f"schema: '2.0'\nstages:\n  report:\n    cmd: avgaze report\n{outs}"
    (workspace.root / "dvc.lock").write_text(content)
    with pytest.raises(AvgazeError, match=r"delete dvc\.lock"):
        DvcLock(workspace)
