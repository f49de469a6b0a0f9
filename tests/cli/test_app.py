"""The command line. A user error prints a few lines and no traceback, and exits non-zero."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest

from avgaze.cli.app import _set_thread_defaults
from avgaze.core.errors import AvgazeError
from avgaze.reports.catalog.dataset_pages import render_builtin_pages
from tests.support.workspaces import (
    TINY_DECLARATION,
    TINY_PARAMS,
    create_workspace,
    invoke_command,
    replace_text,
    run_command,
)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ingest tinny", "did you mean 'tiny'"),
        pytest.param("fetch tiny --videos scene009", "'scene009'", marks=pytest.mark.slow),
        pytest.param("fetch mufvet", "AVGAZE_SOURCES", marks=pytest.mark.slow),
        pytest.param("optical-flow hevc", "avgaze ingest hevc", marks=pytest.mark.slow),
        ("train herd", "did you mean 'heard'"),
        ("train heard --fold 2", "one of the folds 1"),
        pytest.param("evaluate heard", "avgaze train heard --fold 1", marks=pytest.mark.slow),
        ("use smal", "did you mean 'small'"),
        ("init .", "a new or empty directory"),
    ],
)
def test_command_raises_user_error_on_invalid_argument(request, tmp_path, command, message):
    if command.startswith("evaluate"):
        workspace = request.getfixturevalue("ingested")
    else:
        workspace = create_workspace(tmp_path, TINY_PARAMS, tiny=TINY_DECLARATION)
    with pytest.raises(AvgazeError, match=message):
        invoke_command(workspace, command)


def test_train_fails_on_misspelled_setting(tmp_path):
    params = TINY_PARAMS.replace("epochs", "epoch")
    with pytest.raises(AvgazeError, match="did you mean 'epochs'"):
        invoke_command(create_workspace(tmp_path, params, tiny=TINY_DECLARATION), "train heard")


@pytest.mark.slow
def test_main_prints_four_line_error_outside_workspace(tmp_path):
    output = run_command(tmp_path, "avgaze", "sync", expect_success=False)
    assert "avgaze init" in output
    labels = [line.split(":")[0].strip() for line in output.splitlines() if line[3] != " "]
    assert labels == ["error", "expected", "found", "to fix"]


@pytest.mark.slow
def test_ingest_suggests_install_when_ffmpeg_is_missing(tmp_path):
    # A separate environment, because avgaze also searches the interpreter's directory for FFmpeg.
    venv.create(tmp_path / "bare")
    create_workspace(tmp_path, "")
    packages = ":".join([str(Path(__file__).parents[2]), *sys.path])
    command = (tmp_path / "bare" / "bin" / "python", "-m", "avgaze", "ingest", "demo")
    assert "make install" in run_command(
        tmp_path, *command, expect_success=False, PATH="", PYTHONPATH=packages
    )


@pytest.mark.slow
def test_datasets_lists_state_size_terms_and_citation(ingested):
    paragraphs = invoke_command(ingested, "datasets").split("\n\n")
    entries = {entry.split()[0]: entry for entry in paragraphs}
    assert len(entries) == 16
    for name, expected_texts in {
        "hevc": ("not fetched", "33 videos", "Free use", "IEEE TIP"),
        "tiny": ("simulated", "optical flow", "200 frames"),
        "summe": ("17/8, 17/7, 16/8", "never tested: Scuba", "Replicas"),
    }.items():
        assert all(text in entries[name] for text in expected_texts)
    assert "## Quirks" in invoke_command(ingested, "datasets summe")


def test_dataset_pages_match_declarations():
    directory = Path(__file__).parents[2] / "docs" / "datasets"
    actual_pages = {page.name: page.read_text() for page in directory.iterdir()}
    assert actual_pages == render_builtin_pages(), "run `make docs`"


@pytest.mark.parametrize(
    ("module", "forbidden_modules"),
    [
        ("avgaze.cli.app", {"torch", "prefect", "polars", "cv2", "pydantic"}),
        ("avgaze.training.train, avgaze.training.evaluate", {"prefect", "dvc", "polars"}),
    ],
)
@pytest.mark.slow
def test_import_does_not_load_slow_packages(module, forbidden_modules):
    program = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert forbidden_modules.isdisjoint(loaded)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, "0"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, None)],
)
def test_thread_defaults_limit_spinning_unless_user_configures_it(monkeypatch, variables, expected):
    with monkeypatch.context() as patch:
        patch.setattr("os.environ", environment := dict(variables))
        _set_thread_defaults()
    assert environment.get("GOMP_SPINCOUNT") == expected


def test_sync_reports_each_kind_of_change(workspace):
    assert "Linked code/" in invoke_command(workspace, "sync")
    assert invoke_command(workspace, "sync") == "dvc.yaml is up to date.\n"
    workspace.params_path.write_text("datasets: {demo: {}}")
    assert invoke_command(workspace, "sync").splitlines() == [
        "Added to dvc.yaml: fetch-demo, ingest-demo, quality-demo.",
        "Changed in dvc.yaml: check-settings, report.",
    ]
    replace_text(workspace.root / "dvc.yaml", "plots: []", "")
    assert invoke_command(workspace, "sync").startswith("Rewrote")
    workspace.params_path.write_text("")
    assert "Removed from dvc.yaml: fetch-demo" in invoke_command(workspace, "sync")
