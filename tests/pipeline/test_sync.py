"""The `dvc.yaml` and the links in `code/` that `avgaze sync` generates."""

from pathlib import Path

import pytest

from avgaze.artifacts.code_dependencies import list_code_files
from avgaze.artifacts.dvc_files import read_stages
from avgaze.config.yaml_files import read_yaml
from avgaze.core.errors import AvgazeError
from avgaze.core.workspace import PACKAGE_DIRECTORY, Workspace
from avgaze.pipeline.code_packages import list_subdirectories
from avgaze.pipeline.sync import check_pipeline, sync_pipeline
from avgaze.workspace_ops.presets import PRESETS
from tests.support.workspaces import create_workspace, replace_text

CHECKOUT = Workspace(Path(__file__).parents[2])
PARAMS = """\
datasets:
  demo: {}
experiments:
  two-stream: {model: {name: two_stream, weights: deepnet}, train: [demo], test: [demo]}
tables:
  scores: {rows: {Network: two-stream}}
"""
STAGES = {
    "fetch": ("fetch-demo", "avgaze.preprocessing.fetch.stage"),
    "ingest": ("ingest-demo", "avgaze.preprocessing.ingest.stage"),
    "flow": ("optical-flow-demo", "avgaze.preprocessing.optical_flow.stage"),
    "quality": ("quality-demo", "avgaze.preprocessing.quality"),
    "weights": ("weights-deepnet", "avgaze.stages.weights"),
    "train": ("train-two-stream-fold-1", "avgaze.training.train"),
    "evaluate": ("evaluate-two-stream-fold-1", "avgaze.training.evaluate"),
    "table": ("table-scores", "avgaze.reports.tables.stage"),
    "report": ("report", "avgaze.reports.report"),
}
DATA_STAGES = {"fetch", "ingest", "flow", "quality"}


@pytest.fixture
def workspace(tmp_path):
    return create_workspace(tmp_path, PARAMS)


def sync_stages(workspace):
    sync_pipeline(workspace)
    return read_stages(workspace.root / "dvc.yaml")


@pytest.fixture(scope="module")
def code_dependencies(tmp_path_factory):
    """The paths inside the package that each of `STAGES` depends on, resolved through `code/`."""
    workspace = create_workspace(tmp_path_factory.mktemp("synced"), PARAMS)
    stages = sync_stages(workspace)
    return {
        kind: [
            (workspace.root / dep).resolve(strict=True)
            for dep in stages[name]["deps"]
            if dep.startswith("code/")
        ]
        for kind, (name, _) in STAGES.items()
    }


def find_dependent_stages(code_dependencies, pattern):
    files = [path.resolve() for path in PACKAGE_DIRECTORY.glob(pattern)]
    assert files
    return {
        kind
        for kind, paths in code_dependencies.items()
        if any(file.is_relative_to(path) for file in files for path in paths)
    }


def test_checkout_has_demo_params_and_short_current_dvc_yaml():
    assert CHECKOUT.params_path.read_text() == PRESETS["demo"].read_text()
    check_pipeline(CHECKOUT)
    assert len((CHECKOUT.root / "dvc.yaml").read_text().splitlines()) <= 620


@pytest.mark.parametrize("kind", STAGES)
def test_stage_depends_on_every_module_that_it_imports(code_dependencies, kind):
    for file in list_code_files(STAGES[kind][1]):
        assert any(map(file.resolve().is_relative_to, code_dependencies[kind])), file


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("preprocessing/gaze/**/*.py", {"ingest"}),
        ("preprocessing/optical_flow/*.py", {"flow"}),
        ("training/engine/trainer.py", {"train", "evaluate"}),
        ("training/scoring/metrics.py", {"evaluate", "table", "report"}),
        ("reports/tables/published.csv", {"table", "report"}),
        ("reports/**/*.*", {"table", "report"}),
        ("lineage/*.py", {"report"}),
        ("cli/*.py", set()),
        ("flows/*.py", set()),
        ("config/presets/*.yaml", set()),
        ("config/datasets/hevc.yaml", set()),
    ],
)
def test_code_edit_invalidates_only_stages_that_use_it(code_dependencies, pattern, expected):
    assert find_dependent_stages(code_dependencies, pattern) == expected


@pytest.mark.parametrize("pattern", ["training/models/**/*.py", "config/model.py"])
def test_model_edit_invalidates_training_and_no_data_stage(code_dependencies, pattern):
    stages = find_dependent_stages(code_dependencies, pattern)
    assert "train" in stages
    assert stages.isdisjoint(DATA_STAGES)


def test_list_subdirectories_ignores_caches_and_leftovers_of_removed_packages(tmp_path):
    for name in ("kept/a.py", "__pycache__/a.pyc", "removed/__pycache__/a.pyc", ".cache/a.py"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    assert list_subdirectories(tmp_path) == [tmp_path / "kept"]


def test_sync_replaces_links_to_older_install_and_keeps_user_links(workspace):
    code_directory = workspace.root / "code"
    code_directory.mkdir()
    for name in ("core", "starting_weights.py"):
        (code_directory / name).symlink_to(workspace.root / "old" / "avgaze" / name)
    (code_directory / "analysis").symlink_to(workspace.root / "lab" / "analysis")
    assert "Linked code/ to the installed package." in sync_pipeline(workspace)
    names = {path.name for path in code_directory.iterdir()}
    assert "analysis" in names
    assert "starting_weights.py" not in names
    assert (code_directory / "core").readlink() == PACKAGE_DIRECTORY / "core"
    assert sync_pipeline(workspace) == []


def test_check_rejects_code_directory_of_another_install(workspace):
    sync_pipeline(workspace)
    (workspace.root / "code" / "core").unlink()
    with pytest.raises(AvgazeError) as raised:
        check_pipeline(workspace)
    assert "differs from the installed package" in raised.value.actual


def test_sync_adds_code_patterns_to_dvcignore_and_keeps_user_patterns(workspace):
    (workspace.root / ".dvcignore").write_text("*.bak")
    sync_pipeline(workspace)
    expected = ["*.bak", "__pycache__", "*.py~", ".*.py.sw?", ".DS_Store"]
    assert (workspace.root / ".dvcignore").read_text().splitlines() == expected


def test_sync_changes_no_experiment_when_dataset_is_added(workspace):
    before = sync_stages(workspace)
    replace_text(workspace.params_path, "datasets:\n", "datasets:\n  hevc: {}\n")
    with pytest.raises(AvgazeError) as raised:
        check_pipeline(workspace)
    assert "ingest-hevc" in raised.value.actual
    assert "avgaze sync" in raised.value.fix
    after = sync_stages(workspace)
    changed = {name for name in after if before.get(name) != after[name]}
    assert changed == {"check-settings", "fetch-hevc", "ingest-hevc", "quality-hevc", "report"}


def test_sync_keeps_user_stages_and_removes_obsolete_generated_stages(workspace):
    sync_pipeline(workspace)
    path = workspace.root / "dvc.yaml"
    user_stage = "  figure:  # For the thesis.\n    cmd: python figure.py\n"
    replace_text(path, "stages:\n", f"stages:\n{user_stage}")
    replace_text(path, "plots:\n", "plots:\n  - figure.png\n")
    workspace.params_path.write_text(PARAMS.replace("two-stream", "renamed"))
    assert sync_stages(workspace)["figure"] == {"cmd": "python figure.py"}
    assert "# For the thesis." in path.read_text()
    assert "figure.png" in read_yaml(path)["plots"]
    assert "two-stream" not in path.read_text()


def test_sync_accepts_sections_without_entries(tmp_path):
    workspace = create_workspace(tmp_path, "datasets:\nexperiments:\n")
    assert list(sync_stages(workspace)) == ["check-settings", "report"]
