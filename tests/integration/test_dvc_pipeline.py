"""`dvc repro` with real DVC, Prefect and FFmpeg, in workspaces made by `avgaze init`."""

import compileall
import json
import shutil

import pytest

from avgaze.core.run_id import RunId
from avgaze.core.workspace import Workspace
from avgaze.filesystem.hashing import hash_directory
from avgaze.pipeline.sync import sync_pipeline
from avgaze.training.scoring.metrics import METRICS
from avgaze.workspace_ops.initialization import init_workspace
from tests.support.media import write_test_video
from tests.support.pipelines import list_stale_stages, run_dvc
from tests.support.workspaces import (
    TINY_DECLARATION,
    TINY_PARAMS,
    USER_DECLARATION,
    create_workspace,
    invoke_command,
    replace_text,
    run_command,
)

DATA_STAGES = ["fetch-tiny", "ingest-tiny", "optical-flow-tiny", "quality-tiny"]
AUDIO_VISUAL_STAGES = ["train-heard-fold-1", "evaluate-heard-fold-1"]
TWO_STREAM_STAGES = ["train-moved-fold-1", "evaluate-moved-fold-1"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two-workers")
    run_command(directory, "avgaze", "init", "study")
    workspace = create_workspace(directory / "study", TINY_PARAMS, tiny=TINY_DECLARATION)
    invoke_command(workspace, "sync")
    first, *stages, last = run_dvc(workspace, "repro", AVGAZE_WORKERS="2")
    assert (first, last) == ("check-settings", "report")
    assert set(stages) == {*DATA_STAGES, *AUDIO_VISUAL_STAGES, *TWO_STREAM_STAGES}
    run_command(workspace.root, "git", "add", "--all")
    run_command(workspace.root, "git", "commit", "-m", "First results")
    return workspace


@pytest.fixture
def workspace(finished, tmp_path):
    return Workspace(shutil.copytree(finished.root, tmp_path / "copy", symlinks=True))


def test_repro_runs_nothing_when_up_to_date(finished):
    assert run_dvc(finished, "repro") == []
    assert run_command(finished.root, "git", "status", "--porcelain") == ""
    assert "incomplete" not in finished.get_report_path("index.html").read_text()


def test_outputs_do_not_depend_on_worker_count(finished, tmp_path, monkeypatch):
    monkeypatch.setenv("AVGAZE_WORKERS", "1")
    workspace = create_workspace(tmp_path, TINY_PARAMS, tiny=TINY_DECLARATION)
    for verb in ("fetch", "ingest", "optical-flow"):
        invoke_command(workspace, f"{verb} tiny")
    for command in ("train heard", "evaluate heard", "train moved", "evaluate moved"):
        invoke_command(workspace, command)
    for directory, file_count in (("data/shards", 14), ("data/flow", 7), ("runs", 19)):
        expected = hash_directory(finished.root / directory)
        assert len(expected) == file_count
        assert hash_directory(workspace.root / directory) == expected


def test_status_ignores_bytecode_and_limits_code_edits_to_their_stages(workspace, tmp_path):
    package = tmp_path / "installed"
    for link in (workspace.root / "code").iterdir():
        shutil.copytree(link, package / link.name, ignore=shutil.ignore_patterns("__pycache__"))
        link.unlink()
        link.symlink_to(package / link.name)

    def edit_files(*names):
        for name in names:
            (package / name).write_text((package / name).read_text() + "\n")

    for name in ("core", "training/models"):
        assert compileall.compile_dir(package / name, quiet=True)
    (package / "training" / "models" / ".base.py.swp").write_text("An editor's swap file.")
    assert list_stale_stages(workspace) == set()

    edit_files("cli/app.py", "reports/report.py", "reports/page/templates/page.css")
    assert list_stale_stages(workspace) == {"report"}

    edit_files("training/models/two_stream.py", "config/model.py")
    assert list_stale_stages(workspace) == {*AUDIO_VISUAL_STAGES, *TWO_STREAM_STAGES, "report"}


def test_exp_run_reruns_one_experiment_after_learning_rate_change(workspace):
    setting = "experiments.heard.training.learning_rate=2e-3"
    executed_stages = run_dvc(workspace, "exp", "run", "-S", setting)
    assert executed_stages == ["check-settings", *AUDIO_VISUAL_STAGES, "report"]
    manifest_path = workspace.get_run_directory(RunId("heard")) / "manifest.json"
    assert json.loads(manifest_path.read_text())["training"]["learning_rate"] == 0.002


def test_exp_run_in_temporary_copy_reruns_only_flow_users_after_flow_change(workspace):
    settings = ("-S", "optical_flow.bound_px=6", "-S", "+optical_flow.method=dis")
    executed_stages = run_dvc(workspace, "exp", "run", "--temp", "-C", "code", *settings)
    assert executed_stages == ["check-settings", "optical-flow-tiny", *TWO_STREAM_STAGES, "report"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("  moved:", "  renamed:", "avgaze sync"), ("epochs", "epoch", "did you mean 'epochs'")],
)
def test_repro_stops_first_on_outdated_stages_or_invalid_setting(workspace, old, new, message):
    before = hash_directory(workspace.root / "runs")
    replace_text(workspace.params_path, old, new)
    assert message in run_command(workspace.root, "dvc", "repro", expect_success=False)
    assert hash_directory(workspace.root / "runs") == before


def test_dvc_shows_metrics_and_plots(workspace):
    revisions = json.loads(run_command(workspace.root, "dvc", "metrics", "show", "--json"))
    metrics = revisions[""]["data"]["runs/heard/fold-1/metrics.json"]["data"]
    assert list(metrics) == [*METRICS, "protocol", "simulated", "caveat"]
    plots = json.loads(run_command(workspace.root, "dvc", "plots", "show", "--json"))
    assert not plots.get("errors")
    files = ("history.csv", "videos.csv", "examples.png")
    assert plots["data"].keys() == {
        f"runs/{name}/fold-1/{file}" for name in ("heard", "moved") for file in files
    }


def test_dvc_tracks_user_files_behind_symlink(tmp_path):
    init_workspace(tmp_path / "study", "demo")
    declaration = USER_DECLARATION.replace("*.mp4", "videos/*.mp4")
    workspace = create_workspace(tmp_path / "study", "datasets: {lab: {}}", lab=declaration)
    raw_directory = workspace.get_raw_directory("lab")
    raw_directory.mkdir(parents=True)
    write_test_video(tmp_path / "videos" / "a.mp4", 3)
    (raw_directory / "videos").symlink_to(tmp_path / "videos")
    (raw_directory / "gaze.csv").write_text("video,observer,frame,x,y\na,1,0,5,5\nb,1,1,,")
    sync_pipeline(workspace)
    assert run_dvc(workspace, "repro", "fetch-lab") == ["check-settings", "fetch-lab"]
    assert "fetch-lab" not in list_stale_stages(workspace)

    write_test_video(tmp_path / "videos" / "b.mp4", 3)
    assert "fetch-lab" in list_stale_stages(workspace)
    output = invoke_command(workspace, "ingest lab")
    assert "2 videos, 6 frames" in output
    assert "videos without stored gaze, which training and scoring skip: b" in output


def test_workspace_disables_analytics_and_keeps_provenance_out_of_manifests(finished):
    assert run_command(finished.root, "dvc", "config", "core.analytics").strip() == "false"
    provenance = json.loads(finished.get_provenance_path("ingest-tiny").read_text())
    assert provenance["workspace"]["uncommitted_changes"] is True
    manifest = (finished.get_shard_directory("tiny") / "manifest.json").read_text()
    assert provenance["workspace"]["revision"] not in manifest
    assert provenance["started_at"][:10] not in manifest
