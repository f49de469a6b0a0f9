"""The package as users install it, in clean environments outside the checkout."""

import json
import os
import re
import shutil
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.support.workspaces import (
    TINY_DECLARATION,
    TINY_PARAMS,
    create_workspace,
    replace_text,
    run_command,
)

pytestmark = pytest.mark.install

CHECKOUT = Path(__file__).parents[2]
PARAMS = TINY_PARAMS.replace("device: cpu", "device: cpu, cpu_threads: 1")
PARAMS += "tables:\n  scores: {rows: {Heard: heard, Moved: moved}}\n"
EVALUATIONS = ["evaluate-heard-fold-1", "evaluate-moved-fold-1"]
USER_MODULES = (
    "training/__init__.py",
    "preprocessing.py",
    "flows/__init__.py",
    "reports/__init__.py",
)


class Installation:
    """A release of the working tree, installed by one route, and a finished workspace."""

    def __init__(self, directory, route):
        self.directory, self.route, self.source = directory, route, directory / "source"
        file_list = run_command(
            CHECKOUT, "git", "ls-files", "--cached", "--others", "--exclude-standard"
        )
        for name in filter(lambda name: os.path.lexists(CHECKOUT / name), file_list.splitlines()):
            (self.source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, self.source / name, follow_symlinks=False)
        run_command(self.source, "git", "init", "--quiet")
        run_command(directory, sys.executable, "-m", "venv", "venv")
        # Of the developer's environment, only FFmpeg remains on PATH.
        (directory / "tools").mkdir()
        for tool in ("ffmpeg", "ffprobe"):
            (directory / "tools" / tool).symlink_to(shutil.which(tool))
        other_paths = [p for p in os.get_exec_path() if not shutil.which("avgaze", path=p)]
        self.path = os.pathsep.join(
            [str(directory / "venv" / "bin"), str(directory / "tools"), *other_paths]
        )
        self.release_count = 0
        self.install_release()

        self.run_command(directory, "avgaze", "init", "study")
        self.workspace = create_workspace(directory / "study", PARAMS, tiny=TINY_DECLARATION)
        for name in USER_MODULES:
            (self.workspace.root / name).parent.mkdir(exist_ok=True)
            (self.workspace.root / name).write_text("raise SystemExit('the user wrote this')\n")
        self.run_command(self.workspace.root, "avgaze", "sync")
        self.first_stages = self.run_repro()

    def run_command(self, directory, *command, **options):
        # Many researchers set PYTHONPATH=., which gives their modules precedence.
        return run_command(directory, *command, PATH=self.path, PYTHONPATH=".", **options)

    def install_release(self, *changed):
        """Modify the `changed` files, increment the version and install that release."""
        for name in changed:
            with (self.source / name).open("a") as file:
                file.write("\n")
        self.release_count += 1
        project = self.source / "pyproject.toml"
        version = f'version = "99.{self.release_count}"'
        project.write_text(re.sub(r"(?m)^version = .*", version, project.read_text()))
        run_command(self.source, "git", "add", "--all")
        run_command(self.source, "git", "commit", "--quiet", "-m", version)
        target = f"git+{self.source.as_uri()}"
        if self.route == "wheel":
            wheels = self.directory / f"wheels-{self.release_count}"
            self.run_command(
                self.directory, "pip", "wheel", "--no-deps", "--wheel-dir", wheels, self.source
            )
            (target,) = wheels.iterdir()
        pins = ("--constraint", CHECKOUT / "constraints.txt")
        self.run_command(self.directory, "pip", "install", "--quiet", "--no-compile", *pins, target)

    def run_repro(self):
        output = self.run_command(self.workspace.root, "dvc", "repro")
        return [s for s in re.findall(r"Running stage '(.*)'", output) if s != "check-settings"]

    def list_stale_stages(self):
        status = self.run_command(self.workspace.root, "dvc", "status", "--json")
        return sorted(json.loads(status).keys() - {"check-settings"})


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    """Yield a function that installs once for each route."""
    directory = tmp_path_factory.mktemp("installs")
    yield cache(lambda route: Installation(directory / route, route))
    for environment in directory.glob("*/venv"):
        shutil.rmtree(environment)  # Over a gigabyte, and pytest keeps old runs' directories.


@pytest.fixture
def installed(install):
    return install("git")


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_repro_writes_complete_report_despite_user_modules_of_same_name(install, route):
    installed = install(route)
    assert installed.first_stages[-1] == "report"
    workspace = installed.workspace
    assert (
        (workspace.root / "code" / "training")
        .resolve()
        .is_relative_to(installed.directory / "venv")
    )
    page = workspace.get_report_path("index.html").read_text()
    assert "Heard" in page and "data:image/jpeg" in page
    assert "incomplete" not in page
    assert installed.list_stale_stages() == []
    installed.run_command(workspace.root, "avgaze", "verify")
    for name in ("dvc.yaml", "dvc.lock", "reports/index.html", "reports/openlineage.jsonl"):
        assert str(installed.directory) not in (workspace.root / name).read_text()


@pytest.mark.parametrize(
    ("changed", "stale"),
    [
        ("avgaze/cli/app.py", []),
        ("avgaze/reports/page/templates/page.css", ["report"]),
        ("training/evaluation/audio_ablation.py", EVALUATIONS),
        ("flows/optical_flow.py", []),
        ("preprocessing/optical_flow/stage.py", ["optical-flow-tiny"]),
    ],
)
def test_upgrade_invalidates_only_stages_whose_code_changed(installed, changed, stale):
    installed.install_release(changed)
    assert installed.list_stale_stages() == stale
    # The results are the same bytes, so only the report follows, which shows when each was made.
    assert installed.run_repro() == list(dict.fromkeys([*stale, "report"] if stale else []))


def test_upgrade_requires_sync_when_imports_change(installed):
    """`training/` is no dependency as a whole, so a new module in it changes dvc.yaml."""
    (installed.source / "training" / "added.py").write_text("")
    imports = "from avgaze.training import added\nimport torch\n"
    importer = installed.source / "training" / "evaluation" / "audio_ablation.py"
    replace_text(importer, "import torch\n", imports)
    installed.install_release()
    root = installed.workspace.root
    assert "avgaze sync" in installed.run_command(root, "dvc", "repro", expect_success=False)
    installed.run_command(root, "avgaze", "sync")
    assert installed.run_repro() == [*EVALUATIONS, "report"]
