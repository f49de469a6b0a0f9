"""Stage names, stage locks, and the provenance record of when and where a stage ran."""

import json
import platform
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from avgaze.artifacts.manifest import write_manifest
from avgaze.artifacts.schemas import GitState, ProvenanceManifest
from avgaze.core.run_id import RunId
from avgaze.core.versions import get_package_versions
from avgaze.core.workspace import PACKAGE_DIRECTORY, Workspace
from avgaze.filesystem.disk_errors import translate_disk_errors
from avgaze.filesystem.locks import acquire_lock

_held_locks: ContextVar[frozenset[Path]] = ContextVar("held_locks", default=frozenset())


def format_stage_name(verb: str, subject: str | RunId = "") -> str:
    """Return a stage's name in `dvc.yaml`, such as `train-fast-fold-1`."""
    if isinstance(subject, RunId):
        return f"{verb}-{subject.experiment}-{subject.name}"
    return f"{verb}-{subject}" if subject else verb


def format_stage_command(verb: str, subject: str | RunId = "") -> str:
    """Return the command that runs a stage, such as `avgaze train fast --fold 1`."""
    if not isinstance(subject, RunId):
        return f"avgaze {verb} {subject}".rstrip()
    seed_option = "" if subject.seed is None else f" --seed {subject.seed}"
    return f"avgaze {verb} {subject.experiment} --fold {subject.fold}{seed_option}"


def is_holding_lock(workspace: Workspace, stage: str) -> bool:
    """Return whether the caller runs inside `acquire_stage_write_lock(workspace, stage)`."""
    return workspace.get_lock_path(stage) in _held_locks.get()


@contextmanager
def acquire_stage_write_lock(
    workspace: Workspace, stage: str, *, wait: bool = False
) -> Iterator[None]:
    """Hold the exclusive lock of `stage`. It is reentrant, because `add` calls `ingest`."""
    lock_path = workspace.get_lock_path(stage)
    with (
        nullcontext()
        if lock_path in _held_locks.get()
        else acquire_lock(lock_path, stage, wait=wait)
    ):
        token = _held_locks.set(_held_locks.get() | {lock_path})
        try:
            yield
        finally:
            _held_locks.reset(token)


@contextmanager
def acquire_stage_read_locks(workspace: Workspace, *stages: str) -> Iterator[None]:
    """Hold shared locks that prevent `stages` from replacing their outputs."""
    with ExitStack() as locks:
        for stage in stages:
            if not is_holding_lock(workspace, stage):
                locks.enter_context(
                    acquire_lock(workspace.get_lock_path(stage), stage, shared=True)
                )
        yield


@contextmanager
def enter_stage(workspace: Workspace, stage: str) -> Iterator[None]:
    """Hold the write lock of `stage`, and write its provenance record if the body succeeds."""
    with acquire_stage_write_lock(workspace, stage), translate_disk_errors(workspace.root):
        started_at, start_time = datetime.now(UTC), time.monotonic()
        yield
        provenance: ProvenanceManifest = {
            "kind": "provenance",
            "stage": stage,
            "started_at": started_at.isoformat(timespec="seconds"),
            "duration_s": round(time.monotonic() - start_time, 1),
            "machine": platform.node(),
            "platform": platform.platform(),
            "python": platform.python_version(),
            "avgaze": get_package_versions("avgaze")["avgaze"],
            "code": _read_git_state(PACKAGE_DIRECTORY) or _read_installed_revision(),
            "workspace": _read_git_state(workspace.params_path),
        }
        write_manifest(workspace.get_provenance_path(stage), **provenance)


def _read_installed_revision() -> GitState | None:
    """Return the revision that pip recorded, if avgaze was installed from a git URL."""
    try:
        origin = json.loads(distribution("avgaze").read_text("direct_url.json") or "{}")
    except PackageNotFoundError:  # A copy of the checkout on PYTHONPATH.
        return None
    revision = origin.get("vcs_info", {}).get("commit_id")
    return {"revision": revision, "uncommitted_changes": False} if revision else None


def _read_git_state(path: Path) -> GitState | None:
    """Return the state of the git repository that tracks `path`, or None if it is untracked."""

    def run_git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(path.parent), *arguments]
        process = subprocess.run(command, capture_output=True, text=True, errors="replace")
        return process.stdout.strip() if process.returncode == 0 else ""

    if not shutil.which("git") or not run_git("ls-files", path.name):
        return None
    # DVC rewrites its lock file as the stages finish.
    changes = run_git("status", "--porcelain", "--", ".", ":(exclude)dvc.lock")
    return {"revision": run_git("rev-parse", "HEAD") or None, "uncommitted_changes": bool(changes)}
