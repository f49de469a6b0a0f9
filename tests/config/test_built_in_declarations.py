"""The built-in declarations are separate from those of the checkout's workspace."""

import shutil
import sys

import pytest

from avgaze.core.workspace import PACKAGE_DIRECTORY
from tests.support.workspaces import USER_DECLARATION, create_workspace, run_command


@pytest.mark.slow
def test_dataset_added_in_checkout_is_not_built_in_for_other_workspaces(tmp_path):
    checkout = tmp_path / "checkout"
    for name in ("avgaze", "flows", "preprocessing", "training"):
        shutil.copytree(PACKAGE_DIRECTORY.parent / name, checkout / name, symlinks=True)
    create_workspace(checkout, "", lab=USER_DECLARATION)
    workspace = create_workspace(tmp_path / "study", "")

    def run_add(name):
        command = sys.executable, "-m", "avgaze", "add", name
        return run_command(workspace.root, *command, expect_success=False, PYTHONPATH=str(checkout))

    assert "lab has no declaration yet" in run_add("lab")
    assert "hevc, which is built in" in run_add("hevc")
