"""The Python that `make` sets up, and the older one that GPU images have."""

import ast
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from braceexpand import braceexpand

from avgaze.artifacts.code_dependencies import list_code_files
from avgaze.core.plugins import load_plugin
from avgaze.core.run_id import RunId
from tests.support.workspaces import run_command

CHECKOUT = Path(__file__).parents[2]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
VERSION = (CHECKOUT / ".python-version").read_text().strip()
GPU_NODE_MODULES = [
    "avgaze.stages.job_array",
    *(f"avgaze.training.{n}" for n in ("batches", "predict", "score")),
]


def test_package_requires_the_python_that_make_sets_up():
    assert PROJECT["project"]["requires-python"] == f">={VERSION}"


def test_ruff_targets_python_312_for_everything_that_training_imports():
    targets = PROJECT["tool"]["ruff"]["per-file-target-version"]
    globs = [g for key, target in targets.items() if target == "py312" for g in braceexpand(key)]
    files = list_code_files(*GPU_NODE_MODULES)
    assert len(files) > 80
    for file in files:
        ast.parse(file.read_text(), file, feature_version=(3, 12))
        assert any(map(file.resolve().relative_to(CHECKOUT.resolve()).full_match, globs)), file


def test_checkout_on_pythonpath_trains_without_the_pipelines_packages(ingested, tmp_path):
    """As on a GPU image: avgaze is not installed, and OpenCV is another distribution."""
    (tmp_path / "sitecustomize.py").write_text(
        "import importlib.metadata as metadata, sys\n"
        "sys.modules.update(dict.fromkeys(['dvc', 'ffmpeg', 'polars', 'prefect']))\n"
        "find = metadata.Distribution.from_name\n"
        "absent = 'avgaze', 'opencv-contrib-python-headless'\n"
        "renamed = {name: name + '-absent' for name in absent}\n"
        "metadata.Distribution.from_name = lambda name: find(renamed.get(name, name))\n"
    )
    path = os.pathsep.join(map(str, [CHECKOUT, tmp_path]))
    for command in ("train", "evaluate"):
        output = run_command(
            ingested.root, sys.executable, "-m", "avgaze", command, "moved", PYTHONPATH=path
        )
    assert "80 frames" in output
    assert (
        PROJECT["project"]["version"]
        in (ingested.get_run_directory(RunId("moved", 1)) / "manifest.json").read_text()
    )


def test_user_module_has_a_spec(tmp_path):
    (tmp_path / "reader.py").write_text("def read(path): ...")
    module = sys.modules[load_plugin(tmp_path / "reader.py", "read").__module__]
    assert module.__spec__.origin == module.__file__ == str(tmp_path / "reader.py")
    assert [path.name for path in tmp_path.iterdir()] == ["reader.py"]


@pytest.mark.parametrize("is_symlink", [False, True])
def test_venv_with_another_python_is_replaced(tmp_path, is_symlink):
    shutil.copytree(CHECKOUT / "scripts", tmp_path / "scripts")
    shutil.copy(CHECKOUT / ".python-version", tmp_path)
    old = tmp_path / ("elsewhere" if is_symlink else ".venv")
    (old / "bin").mkdir(parents=True)
    (old / "bin" / "pip").touch()
    (old / "bin" / "python").write_text("#!/bin/sh\n")  # As another version, it prints no path.
    (old / "bin" / "python").chmod(0o755)
    (old / "marker").touch()
    if is_symlink:
        (tmp_path / ".venv").symlink_to(old)

    def ensure_venv():
        program = "import create_environment; create_environment.ensure_venv()"
        return run_command(tmp_path / "scripts", sys.executable, "-c", program)

    assert ensure_venv().startswith(f"Replacing .venv/ with Python {VERSION}")
    actual = subprocess.check_output([tmp_path / ".venv" / "bin" / "python", "-V"], text=True)
    assert actual.startswith(f"Python {VERSION}.")
    assert (old / "marker").exists() == is_symlink
    assert ensure_venv() == ""
