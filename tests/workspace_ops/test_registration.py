"""Tests of the experiments and tables that `avgaze add` writes to params.yaml."""

from avgaze.config.params import load_params
from avgaze.workspace_ops.registration import (
    register_test_experiments,
    register_training_experiments,
)
from tests.support.workspaces import TINY_DECLARATION, TINY_PARAMS, create_workspace


def test_registration_adds_table_row_for_each_requested_experiment(tmp_path):
    params_text = TINY_PARAMS.replace("datasets:\n", "datasets:\n  demo: {}\n")
    workspace = create_workspace(tmp_path, params_text, tiny=TINY_DECLARATION)
    for base in ("heard", "moved", "heard", "moved"):
        register_training_experiments(
            workspace, "demo", base, 1, has_validation_set=base == "heard"
        )
    params = load_params(workspace)
    assert params.tables["demo"].experiments == ["demo", "demo-centre", "moved-on-demo"]
    assert params.experiments["moved-on-demo"].model == params.experiments["moved"].model
    assert params.experiments["demo"].model == params.experiments["heard"].model
    for base in ("heard", "moved"):
        register_test_experiments(workspace, "demo", base)
    table = load_params(workspace).tables["demo-test-only"]
    assert table.experiments == ["demo-heard", "demo-moved"]
