"""A killed command leaves no process behind, and its rerun gives the same files."""

import os
import random
import signal
import subprocess
import sys

import pytest

from avgaze.filesystem.atomic import write_text
from avgaze.filesystem.hashing import hash_directory
from avgaze.filesystem.locks import acquire_lock
from tests.support.faults.kills import EXIT_TIMEOUT_S, JOBS, KillHarness
from tests.support.file_server import FileServer
from tests.support.workspaces import run_command


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    directory = tmp_path_factory.mktemp("kills")
    with FileServer(directory / "mirror") as server:
        yield KillHarness(directory, server)


def test_fetch_recovers_from_one_kill(harness):
    assert harness.kill_and_rerun("fetch", random.Random(1)) == ([], [])


@pytest.mark.stress
@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize("job", JOBS)
def test_job_recovers_from_kill_at_random_time(harness, job, seed):
    assert harness.kill_and_rerun(job, random.Random(f"{job} {seed}")) == ([], [])


@pytest.mark.stress
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM"])
@pytest.mark.parametrize("job", JOBS)
def test_job_exits_promptly_on_signal(harness, job, signal_name):
    stop_time_s = harness.measure_stop_time(job, signal.Signals[signal_name], random.Random(job))
    assert stop_time_s < EXIT_TIMEOUT_S


def test_init_and_use_can_be_rerun_after_kill(tmp_path):
    # This `git` kills `init`, survives it, and writes until the next `init` has had time to start.
    write_text(
        git := tmp_path / "bin" / "git",
        """#!/bin/sh
(for n in $(seq 100); do mkdir -p "$PWD/orphan-$n"; sleep 0.02; done) >/dev/null 2>&1 &
kill -9 $PPID
""",
    )
    git.chmod(0o755)
    search_path = f"{git.parent}{os.pathsep}{os.environ['PATH']}"
    run_command(tmp_path, "avgaze", "init", "study", expect_success=False, PATH=search_path)
    run_command(tmp_path, "avgaze", "init", "study")
    root = tmp_path / "study"
    assert not list(root.rglob("orphan-*"))
    assert run_command(root, "git", "status", "--porcelain") == ""

    edited = (root / "params.yaml").read_text() + "# Edited.\n"
    for name in ("params.yaml", "presets/demo.yaml"):  # The state after the first write of `use`.
        write_text(root / name, edited)
    run_command(root, "avgaze", "use", "small")
    assert [*hash_directory(root / "presets")] == ["demo.yaml"]


@pytest.mark.parametrize("delay_s", [0, 1])
def test_stage_stops_when_only_dvc_is_killed(workspace, delay_s):
    """The stage blocks on a lock, so only the watchdog can end it. A script stands in for DVC."""
    dvc = "import subprocess, time; subprocess.Popen('avgaze sync', shell=True); "
    dvc += f"time.sleep({delay_s})"
    with acquire_lock(workspace.get_lock_path("settings"), ""):
        process = subprocess.run(
            [sys.executable, "-c", dvc],
            cwd=workspace.root,
            env=os.environ | {"DVC_STAGE": "sync"},
            start_new_session=True,
            capture_output=True,
            timeout=60,
        )
    assert b"Stopped." in process.stderr
