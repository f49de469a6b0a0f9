"""Loading and validating params.yaml."""

import pytest

from avgaze.config.params import load_params
from avgaze.core.errors import AvgazeError
from avgaze.workspace_ops.presets import PRESETS
from tests.support.workspaces import create_workspace, replace_text


@pytest.fixture
def workspace(tmp_path):
    return create_workspace(tmp_path, PRESETS["demo"].read_text())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "learning_rate",
            "learning_rte",
            "(?s)fast.training.*did you mean 'learning_rate'",
        ),
        ("learning_rate: 0.005", "learning_rate: fast", "(?s)training.learning_rate.*'fast'"),
        ("learning_rate: 0.005", "learning_rate: -1", "greater than 0"),
        ("learning_rate: 0.005", "learning_rate: .nan", "training.learning_rate"),
        ("name: audio_visual", "name: audiovisual", "did you mean 'audio_visual'"),
        ("frame_size: 96", "frame_width: 96", "(?s)audio-visual.model.*frame_size"),
        ("method: dis", "method: raft", "'dis' or 'deepflow'"),
        ("train: [demo]", "train: [dmeo]", "did you mean 'demo'"),
        ("train: [demo]", "train: [hevc]", "add `hevc: {}`"),
        ("train: [demo]", "train: []", "a non-empty list"),
        ("train: [demo]", "train: demo", "a list in brackets"),
        ("model: {name: centre}", "model: centre", "such as {name: centre}"),
        ("folds: [1]", "folds: [4]", "folds up to 3"),
        ("  centre:", "  centre; rm x:", "a name of letters"),
        ("  centre:", "  two-stream:", "duplicate key"),
        ("  method: dis", "\tmethod: dis", r"params.yaml, line \d+"),
    ],
)
def test_load_params_names_invalid_setting(workspace, old, new, message):
    replace_text(workspace.params_path, old, new)
    with pytest.raises(AvgazeError, match=message):
        load_params(workspace)


def test_load_params_accepts_exponents_uppercase_bom_and_crlf(workspace):
    expected = load_params(workspace)
    replace_text(workspace.params_path, "learning_rate: 0.005", "learning_rate: 5e-3")
    replace_text(workspace.params_path, "method: dis", "method: DIS")
    workspace.params_path.write_text(workspace.params_path.read_text(), "utf-8-sig", newline="\r\n")
    assert load_params(workspace) == expected


def test_load_params_keeps_leading_zeros_in_video_names(tmp_path):
    workspace = create_workspace(tmp_path, "datasets: {mufvet: {videos: [011, 025]}}")
    assert load_params(workspace).datasets["mufvet"].videos == ("011", "025")


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ("datasets: {demo: {vidoes: [a]}}", "datasets.demo\n  expected: one of the settings"),
        ("experiments: {a: {runs_of: b}}", "experiments.a.runs_of\n  expected: an existing exp"),
        (
            "experiments: {a: {runs_of: b, folds: [2]}, b: {model: {name: uniform}}}",
            "experiments.a\n  expected: no training settings",
        ),
    ],
)
def test_load_params_reports_nested_error_once(tmp_path, params, message):
    with pytest.raises(AvgazeError, match=message) as raised:
        load_params(create_workspace(tmp_path, params))
    assert str(raised.value).count("expected:") == 1


def test_load_params_parses_each_version_of_a_file_once(workspace, monkeypatch):
    expected = load_params(workspace)
    with monkeypatch.context() as patch:
        patch.delattr("ruamel.yaml.YAML.load")
        assert load_params(workspace) == expected
    replace_text(workspace.params_path, "bound_px: 8", "bound_px: 6")
    assert load_params(workspace).optical_flow.bound_px == 6
