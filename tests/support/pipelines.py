"""Running the stages of a workspace's `dvc.yaml`, through DVC or in this process."""

import json
import re

from avgaze.artifacts.dvc_files import read_stages
from avgaze.pipeline.stage_builder import get_entry_path
from tests.support.workspaces import invoke_command, run_command


def run_dvc(workspace, *arguments, **environment):
    """Run a DVC command, and return the names of the stages that it executed."""
    output = run_command(workspace.root, "dvc", *arguments, **environment)
    return re.findall(r"Running stage '(.*)'", output)


def list_stale_stages(workspace):
    """Return the stages whose own dependencies changed, except the check of the settings."""
    status = json.loads(run_command(workspace.root, "dvc", "status", "--json"))
    return status.keys() - {"check-settings"}


def list_upstream_stages(workspace, target):
    """Return `target` and the stages that it depends on, in execution order."""
    stages = read_stages(workspace.root / "dvc.yaml")
    names, required_paths = [target], set(stages[target]["deps"])
    for name, stage in reversed(stages.items()):
        if not required_paths.isdisjoint(map(get_entry_path, stage["outs"])):
            names.insert(0, name)
            required_paths.update(stage["deps"])
    return names


def commit_stages(workspace, names):
    """Run the commands of the stages `names` in this process, and record them in `dvc.lock`.

    Under `dvc repro`, each stage would spend seconds on importing Prefect or torch.
    """
    stages = read_stages(workspace.root / "dvc.yaml")
    for name in names:
        invoke_command(workspace, stages[name]["cmd"].removeprefix("avgaze "))
    run_dvc(workspace, "commit", "--force", *names)
