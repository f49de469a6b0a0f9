"""Creation of a new workspace."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from avgaze.core.errors import AvgazeError, format_list, remap_error_paths
from avgaze.core.workspace import Workspace
from avgaze.filesystem.atomic import write_group_atomically, write_text
from avgaze.filesystem.disk_errors import raise_if_nearly_full, raise_if_no_space
from avgaze.filesystem.locks import list_lock_descriptors
from avgaze.pipeline.code_links import IGNORED_CODE_PATTERNS
from avgaze.pipeline.sync import sync_pipeline
from avgaze.runtime.subprocesses import add_parent_death_signal
from avgaze.workspace_ops.presets import get_preset_file

_GIT_IGNORED = (
    "/.avgaze/",
    "/code/",
    "/data/",
    "/dvc_plots/",
    "/jobs.txt",
    "/provenance/",
    "/reports/",
    "/runs/",
    "/slurm-*.out",
)
_DVC_IGNORED = (*IGNORED_CODE_PATTERNS, "/.avgaze")
DVC_CONFIG = """\
[core]
    analytics = false
    check_update = false
[cache]
    type = "hardlink,copy"
"""


def init_workspace(directory: Path, preset: str) -> bool:
    """Create a git and DVC repository in an empty `directory`. Return whether git committed."""
    params_text = get_preset_file(preset).read_text(encoding="utf-8")
    if not shutil.which("git"):
        actual = f"no git program in PATH={os.environ.get('PATH', '')}"
        raise AvgazeError("git", "git on PATH, because DVC needs it", actual, "install git")
    _require_empty_directory(directory)
    with write_group_atomically(directory / "params.yaml") as temporary_directory:
        _require_empty_directory(directory)  # Another `init` may have held the lock first.
        with remap_error_paths({str(temporary_directory): str(directory)}):
            return _populate_workspace(temporary_directory, params_text)


def _require_empty_directory(directory: Path) -> None:
    """Raise if `directory` contains anything but the temporary files of a killed `init`."""
    entries = directory.iterdir() if directory.exists() else ()
    if names := sorted(e.name for e in entries if not e.name.startswith(".params.yaml.")):
        actual = f"a directory that contains {format_list(names, 3)}"
        fix = "pass another directory; nothing was changed"
        raise AvgazeError(directory, "a new or empty directory", actual, fix)


def _populate_workspace(directory: Path, params_text: str) -> bool:
    workspace = Workspace(directory.resolve())

    def run_command(*command: str, must_succeed: bool = True) -> bool:
        environment = os.environ | {"DVC_NO_ANALYTICS": "1"}
        result = subprocess.run(
            add_parent_death_signal(*command),
            cwd=directory,
            env=environment,
            capture_output=True,
            text=True,
            # A child survives a kill that precedes its parent-death signal's setup. It inherits
            # the lock, so that the next `init` waits for it.
            pass_fds=list_lock_descriptors(),
        )
        if result.returncode:
            raise_if_no_space(result.stderr)
            raise_if_nearly_full(directory)
        if result.returncode and must_succeed:
            expected = f"`{' '.join(command)}` to succeed"
            fix = "fix that error, then run `avgaze init` again"
            raise AvgazeError(directory, expected, result.stderr.strip(), fix)
        return result.returncode == 0

    run_command("git", "init", "--quiet")
    run_command(sys.executable, "-m", "dvc", "init")
    write_text(directory / ".dvc" / "config", DVC_CONFIG)
    write_text(directory / ".gitignore", "\n".join(_GIT_IGNORED) + "\n")
    write_text(directory / ".dvcignore", "\n".join(_DVC_IGNORED) + "\n")
    write_text(workspace.params_path, params_text)
    sync_pipeline(workspace)
    run_command("git", "add", "--all")
    # `dvc exp run` needs a commit, but git cannot commit until `user.name` is configured.
    return run_command(
        "git", "commit", "--quiet", "-m", "Start an avgaze workspace", must_succeed=False
    )
