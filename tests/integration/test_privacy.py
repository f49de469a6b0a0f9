"""A participant's name in paths and rows never leaves the machine that has the source files."""

import json
import re
import shutil

import polars as pl
import pytest
from typer.testing import CliRunner

from avgaze.cli.app import app
from avgaze.config.declaration_loader import load_declaration
from avgaze.config.params import load_params
from avgaze.core.executor import run_sequentially
from avgaze.core.workspace import Workspace
from avgaze.filesystem.atomic import write_json
from avgaze.pipeline.sync import sync_pipeline
from avgaze.preprocessing.fetch.stage import fetch_files
from avgaze.preprocessing.ingest.removed_observers import count_previous_rows
from avgaze.preprocessing.quality import check_dataset
from avgaze.preprocessing.sources.source import Source
from avgaze.reports.report import write_report
from avgaze.verification.verify import verify_workspace
from avgaze.workspace_ops.initialization import init_workspace
from tests.support.linked_datasets import PARAMS, ingest_linked_dataset, link_dataset, write_gaze
from tests.support.media import write_test_video
from tests.support.studies import add_default_remote
from tests.support.workspaces import (
    create_workspace,
    evaluate_experiment,
    replace_text,
    run_command,
    train_experiment,
)

NAME = "Thistlewood"


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    write_test_video(directory / "a.mp4", 3, scene="a")
    write_test_video(directory / f"day of {NAME}" / "b.mp4", 3, scene="b")
    return directory


@pytest.fixture(scope="module")
def empty_repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    init_workspace(root, "demo")
    add_default_remote(root, "store")
    return create_workspace(root, PARAMS)


@pytest.fixture
def repository(empty_repository, tmp_path):
    return Workspace(shutil.copytree(empty_repository.root, tmp_path / "study", symlinks=True))


def find_name(*directories, name=NAME):
    """Return the files that hold `name`, as bytes or in a Parquet table's rows."""

    def has_name(content):
        if content.startswith(b"PAR1"):
            columns = pl.selectors.string(include_categorical=True)
            content += pl.read_parquet(content).select(columns).write_csv().encode()
        return name.encode() in content

    paths = (path for directory in directories for path in [directory, *directory.rglob("*")])
    return [path for path in paths if path.is_file() and has_name(path.read_bytes())]


def commit_stages(workspace, *stages):
    sync_pipeline(workspace)
    workspace.settings_check_path.write_text("dvc.yaml matched params.yaml\n")
    run_command(workspace.root, "dvc", "commit", "--force", "check-settings", "fetch-lab", *stages)


def run_lineage(*arguments):
    return CliRunner().invoke(app, ["lineage", *map(str, arguments)], catch_exceptions=False).stdout


@pytest.mark.parametrize(
    ("file", "argument", "observers", "expected_observers"),
    [
        (f"{NAME}.csv", f"{NAME}.csv", [], {NAME}),
        (NAME, ".", [], {NAME}),
        (f"gaze.{NAME}", f"gaze.{NAME}", ["P1"], {"P1"}),
        (f"{NAME}/gaze.csv", "*/gaze.csv", ["P1", "P2"], {"P1", "P2"}),
        (f"1/{NAME}_P7.csv", f"*/{NAME}_{{observer}}.csv", [], {"P7"}),
    ],
)
def test_gaze_path_reaches_no_setting_checkpoint_or_report(
    tmp_path, videos, file, argument, observers, expected_observers
):
    workspace, directory = create_workspace(tmp_path / "study", PARAMS), tmp_path / f"{NAME}s"
    write_gaze(directory / file, *observers)
    link_dataset(workspace, videos, directory / argument)
    assert set(ingest_linked_dataset(workspace).read_observers("a")) == expected_observers
    sync_pipeline(workspace)
    train_experiment(workspace, "centre")
    evaluate_experiment(workspace, "centre")
    warnings = write_report(workspace, load_params(workspace))
    assert not [warning for warning in warnings if "outdated" in warning]
    shared = ("dvc.yaml", "params.yaml", "flows", "provenance", "runs", "reports")
    assert find_name(*(workspace.root / name for name in shared)) == []


def test_unshareable_dataset_sends_no_name_to_git_or_the_remote(repository, videos, tmp_path):
    table = write_gaze(tmp_path / NAME / "table.csv", NAME, f"{NAME} junior")
    workbook = table.with_name(f"{NAME} ${{x}}.xlsx")
    pl.read_csv(table).write_excel(workbook, worksheet=NAME)
    link_dataset(repository, videos, workbook, shareable=False)
    check = check_dataset(ingest_linked_dataset(repository).directory, workers=1)
    write_json(repository.get_quality_path("lab"), check.as_json())
    train_experiment(repository, "centre")
    evaluate_experiment(repository, "centre")
    write_report(repository, load_params(repository))
    results = ("train-centre-fold-1", "evaluate-centre-fold-1", "report")
    commit_stages(repository, "ingest-lab", "quality-lab", *results)
    run_command(repository.root, "dvc", "push", "--run-cache")
    run_command(repository.root, "git", "add", "--all")

    assert find_name(tmp_path / "remote", name="avgaze.lineage")  # The checkpoint was pushed.
    assert find_name(tmp_path / "remote") == []
    assert run_command(repository.root, "git", "grep", "--cached", NAME, expect_success=False) == ""
    assert verify_workspace(repository).faults == []


def test_printed_commands_erase_a_removed_observer(repository, videos, tmp_path, capsys):
    observer = "Marrowgate"  # NAME is also in a video's path.
    write_gaze(tmp_path / "gaze" / "other.csv")
    withdrawn = write_gaze(tmp_path / "gaze" / f"{observer}.csv", x=20)
    link_dataset(repository, videos, tmp_path / "gaze")
    ingest_linked_dataset(repository)
    commit_stages(repository, "ingest-lab")
    run_command(repository.root, "dvc", "push")
    assert "erase" not in capsys.readouterr().err

    withdrawn.unlink()
    shutil.rmtree(repository.get_shard_directory("lab"))  # As `dvc repro` does before a stage.
    # The previous rows are found in the task cache or in DVC's cache, whichever remains.
    for hidden in (repository.state_directory, repository.root / ".dvc" / "cache"):
        hidden.rename(tmp_path / "hidden")
        assert count_previous_rows(repository, "lab")["a", observer] == 2
        (tmp_path / "hidden").rename(hidden)
    ingest_linked_dataset(repository)
    notice = capsys.readouterr().err
    assert "Rows of 1 observer are no longer in data/shards/lab/" in notice
    assert find_name(repository.state_directory, name=observer) == []
    assert find_name(repository.root / ".dvc", name=observer)
    assert find_name(tmp_path / "remote", name=observer)

    for command in re.findall(r"(?m)^  (dvc .*)$", notice):
        if command == "dvc repro":  # The stages have run in this process.
            commit_stages(repository, "ingest-lab")
        else:
            confirmation = ["--force"] if "gc" in command else []
            run_command(repository.root, *command.replace("NAME", "store").split(), *confirmation)
    assert find_name(repository.root, tmp_path / "remote", name=observer) == []
    assert find_name(tmp_path / "remote", name="other")


@pytest.mark.parametrize(
    ("old", "new", "is_removal"),
    [(r"b,.*,P2\n", "", True), (r"a,1,.*,P1\n", "", True), (r",9,9,", ",8,8,", False)],
)
def test_ingest_reports_only_removed_rows(tmp_path, videos, capsys, old, new, is_removal):
    workspace = create_workspace(tmp_path / "study", PARAMS)
    table = write_gaze(tmp_path / "all.csv", "P1", "P2")
    link_dataset(workspace, videos, table)
    ingest_linked_dataset(workspace)
    table.write_text(re.sub(old, new, table.read_text()))
    ingest_linked_dataset(workspace)
    assert ("Rows of 1 observer" in capsys.readouterr().err) == is_removal


def test_lineage_and_verify_show_the_real_path_only_as_text(tmp_path, videos, monkeypatch):
    workspace = create_workspace(tmp_path / "study", PARAMS)
    table = write_gaze(tmp_path / "et" / f"{NAME}.csv")
    link_dataset(workspace, videos, table)
    ingest_linked_dataset(workspace)
    run_directory = train_experiment(workspace, "centre")
    monkeypatch.chdir(workspace.root)
    for path in (table, table.parent, f"../et/{NAME}.csv", videos):
        assert "run centre" in run_lineage(path)
    assert f"linked to: {table}" in run_lineage(run_directory)
    assert "has changed" not in run_lineage(run_directory)

    replace_text(table, ",9,9", ",8,9")
    for path in (table, run_directory):
        assert run_lineage(path).count("has changed") == 1
        exported = run_lineage(path, "--format", "json")
        assert "has changed" in exported
        assert NAME not in exported
    result = verify_workspace(workspace)
    assert f"CHANGED data/raw/lab/gaze/{NAME}.csv -> {table}\n" in result.to_text()
    assert NAME not in result.to_json()


def test_detached_checkpoint_labels_sources_as_its_workspace_does(tmp_path, videos, monkeypatch):
    def list_labels(path):
        nodes = json.loads(run_lineage(path, "--format", "json"))["nodes"]
        return {node["label"] for node in nodes if node["kind"] == "source"}

    workspace = create_workspace(tmp_path / "study", PARAMS)
    link_dataset(workspace, videos, write_gaze(tmp_path / "all.csv", "P1", "P2"))
    ingest_linked_dataset(workspace)
    checkpoint = train_experiment(workspace, "centre") / "model.safetensors"
    monkeypatch.chdir(tmp_path)
    labels = list_labels(shutil.copy(checkpoint, tmp_path))
    assert labels == list_labels(checkpoint)
    assert {"videos/a.mp4", "videos/.../b.mp4"} < labels


def test_prefect_gets_no_path_in_parameters_or_task_names(tmp_path, videos):
    from avgaze.flows.add import add  # Prefect reads its settings when it is imported.

    workspace, table = (
        create_workspace(tmp_path / "study", PARAMS),
        write_gaze(tmp_path / f"{NAME}.csv"),
    )
    parameters = add.serialize_parameters({"name": "lab", "gaze": table, "videos": f"{NAME}/v"})
    assert parameters["name"] == "lab"
    assert NAME not in str(parameters)

    task_names = []

    def record_tasks(label, task, sizes):
        task_names.extend(sizes)
        return run_sequentially(label, task, sizes)

    link_dataset(workspace, videos, table)
    fetch_files(Source.from_workspace(workspace, "lab", None), None, record_tasks)
    assert task_names == ["file 1", "file 2", "file 3"]


@pytest.mark.parametrize(
    ("key", "pattern", "link"),
    [("file", f"gaze/{NAME}.csv", f"gaze/{NAME}.csv"), ("files", f"gaze/*{NAME}.csv", "gaze")],
)
def test_add_rewrites_a_declaration_that_names_the_gaze_file(tmp_path, videos, key, pattern, link):
    text = f"source: lab\nvideos: videos\ngaze:\n  {key}: {pattern}\n"
    workspace = create_workspace(tmp_path / "study", PARAMS, lab=text)
    write_gaze(tmp_path / "gaze" / f"{NAME}.csv")
    (workspace.get_raw_directory("lab") / link).parent.mkdir(parents=True)
    (workspace.get_raw_directory("lab") / link).symlink_to(tmp_path / link)
    (workspace.get_raw_directory("lab") / "videos").symlink_to(videos)
    expected = ingest_linked_dataset(workspace).manifest["outputs"]

    link_dataset(workspace)
    sync_pipeline(workspace)
    assert getattr(load_declaration(workspace, "lab").gaze, key) == "gaze/{local}"
    assert find_name(workspace.declaration_directory, workspace.root / "dvc.yaml") == []
    assert not (workspace.get_raw_directory("lab") / link).readlink().is_absolute()
    assert ingest_linked_dataset(workspace).manifest["outputs"] == expected
