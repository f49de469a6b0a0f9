"""Switching params.yaml between presets."""

import pytest

from avgaze.config.params import load_params
from avgaze.config.yaml_files import read_yaml
from avgaze.pipeline import sync as pipeline
from avgaze.workspace_ops.presets import PRESETS, apply_preset
from tests.support.workspaces import create_workspace, replace_text

USER_EXPERIMENT = "  mine: {model: {name: centre}, train: [demo], test: [demo]}\n"


@pytest.fixture
def workspace(tmp_path):
    return create_workspace(tmp_path, PRESETS["demo"].read_text())


def sync_stages(workspace):
    pipeline.sync_pipeline(workspace)
    return read_yaml(workspace.root / "dvc.yaml")["stages"]


def append_text(path, text):
    path.write_text(path.read_text() + text)


@pytest.mark.parametrize("preset", ["demo", "small"])
def test_preset_defines_both_models_and_baseline(workspace, preset):
    assert apply_preset(workspace, preset) == []
    assert workspace.params_path.read_text() == PRESETS[preset].read_text()
    names = ("audio-visual", "two-stream", "centre")
    assert sync_stages(workspace).keys() > {f"evaluate-{name}-fold-1" for name in names}


def test_apply_preset_preserves_edits_on_round_trip(workspace):
    replace_text(workspace.params_path, "learning_rate: 0.005", "learning_rate: 0.007  # Mine.")
    append_text(workspace.params_path, USER_EXPERIMENT)
    edited = load_params(workspace)

    apply_preset(workspace, "small")
    small = load_params(workspace)
    assert list(small.datasets) == ["mufvet", "hevc", "demo"]
    assert small.datasets["mufvet"].split.test == ("025", "053")
    assert small.experiments["mine"] == edited.experiments["mine"]

    apply_preset(workspace, "demo")
    assert load_params(workspace) == edited
    assert "# Mine." in workspace.params_path.read_text()


@pytest.mark.parametrize("experiment", ["", USER_EXPERIMENT.replace("demo", "mufvet")])
def test_apply_preset_keeps_user_dataset_when_preset_also_defines_it(workspace, experiment):
    replace_text(workspace.params_path, "datasets:\n", "datasets:\n  mufvet: {videos: ['011']}\n")
    append_text(workspace.params_path, experiment)
    edited = load_params(workspace)
    assert "replaces that of small" in " ".join(apply_preset(workspace, "small"))
    assert load_params(workspace).datasets["mufvet"] == edited.datasets["mufvet"]
    apply_preset(workspace, "demo")
    assert load_params(workspace) == edited


def test_apply_preset_saves_both_edits_when_they_conflict(workspace):
    apply_preset(workspace, "small")
    append_text(workspace.params_path, USER_EXPERIMENT.replace("demo", "hevc"))
    replace_text(workspace.params_path, "val: [BasketballDrive, ", "val: [Traffic, ")
    apply_preset(workspace, "demo")
    replace_text(workspace.params_path, "val: [Traffic, ", "val: [ChinaSpeed, ")
    for preset in ("small", "demo"):
        apply_preset(workspace, preset)
        assert load_params(workspace).datasets["hevc"].split.val[0] == "ChinaSpeed"
    assert "val: [Traffic" in (workspace.root / "presets" / "small-replaced.yaml").read_text()


def test_apply_preset_copies_values_without_anchors(workspace):
    append_text(
        workspace.params_path, USER_EXPERIMENT.replace("}\n", ", training: &brief {epochs: 3}}\n")
    )
    append_text(
        workspace.params_path,
        USER_EXPERIMENT.replace("mine", "same").replace("}\n", ", training: *brief}\n"),
    )
    merged = ", training: {<<: *brief, seed: 2}}\n"
    append_text(
        workspace.params_path, USER_EXPERIMENT.replace("mine", "merged").replace("}\n", merged)
    )
    before = load_params(workspace).experiments
    apply_preset(workspace, "small")
    after = load_params(workspace).experiments
    assert all(after[name] == before[name] for name in ("mine", "same", "merged"))
    assert "brief" not in workspace.params_path.read_text()


def test_presets_have_no_yaml_anchors():
    """`dvc exp run` would lose a change to an anchored value."""
    assert [name for name, path in PRESETS.items() if "&" in path.read_text()] == []
