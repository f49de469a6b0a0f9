"""The flows' tasks on a real Ray cluster of two nodes on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from avgaze.config.params import load_params
from avgaze.filesystem.hashing import hash_directory
from tests.support.media import write_test_video
from tests.support.replicas import make_fold_lists, make_stavis_files, write_stavis
from tests.support.workspaces import (
    USER_DECLARATION,
    create_workspace,
    run_command,
    run_ingest,
    run_optical_flow,
)

pytestmark = pytest.mark.slow

CLUSTER_SCRIPT = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster(enable_token_auth=True)
for _ in range(2):
    cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture(scope="module")
def cluster():
    """Start two Ray nodes, and yield the process that owns them."""
    # A short path, as Ray's sockets go below it.
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        # Without this file, Ray asks cloud metadata services even when it reports nothing.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        for name, value in {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps it on loopback, on Linux too.
            "RAY_health_check_period_ms": "500",
        }.items():
            patch.setenv(name, value)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", CLUSTER_SCRIPT], cwd=home, **pipes) as owner:
            address = owner.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            patch.setenv("AVGAZE_RAY", address)
            yield psutil.Process(owner.pid)


def iter_busy_workers(cluster, task):
    for process in cluster.children(recursive=True):
        with suppress(psutil.Error, IndexError):
            if process.cmdline()[0].strip() == f"ray::{task}":
                yield process


def run_with_kill(workspace, cluster, verb, kill):
    """Run a stage, and call `kill` with the second node's worker once both nodes are busy."""
    command, workers = ["avgaze", verb, "lab"], []
    with subprocess.Popen(command, cwd=workspace.root, stderr=subprocess.PIPE, text=True) as stage:
        while len(workers) < 2 or not any(
            workspace.state_directory.glob(f"work/{verb}-lab/.*/files")
        ):
            assert stage.poll() is None, stage.stderr.read()
            time.sleep(0.02)
            workers = list(iter_busy_workers(cluster, verb))
        kill(max(workers, key=lambda worker: worker.parent().create_time()))
        output = stage.stderr.read()
    assert stage.returncode == 0, output
    assert "Ray: 2 nodes with 2 cores" in output
    assert "Traceback" not in output


@pytest.fixture
def lab(tmp_path):
    workspace = create_workspace(
        tmp_path / "lab", "optical_flow: {width: 96, height: 64}", lab=USER_DECLARATION
    )
    for name in "abcd":
        write_test_video(
            workspace.get_raw_directory("lab") / f"{name}.mp4", 900, beeps_s=[0.5], scene=name
        )
    rows = [f"{name},007,{frame},5,5" for name in "abcd" for frame in range(40)]
    (workspace.get_raw_directory("lab") / "gaze.csv").write_text(
        "\n".join(["video,observer,frame,x,y", *rows])
    )
    return workspace


def test_ingest_of_archives_matches_local_bytes(cluster, tmp_path, monkeypatch):
    videos = ["a", "b", "c"]
    files, lists = make_stavis_files("avad", videos, 20), make_fold_lists("avad", videos, 20)
    write_stavis(tmp_path / "stavis", "avad", files, lists)
    monkeypatch.setenv("AVGAZE_SOURCES", str(tmp_path))
    local = run_ingest(create_workspace(tmp_path / "here", ""), "avad").directory
    remote = create_workspace(tmp_path / "there", "")
    run_command(remote.root, "avgaze", "ingest", "avad")
    assert hash_directory(remote.get_shard_directory("avad")) == hash_directory(local)


def test_add_rejects_node_with_different_ffmpeg_version(cluster, workspace, tmp_path):
    """`add` submits its tasks from subflows."""
    for name in "ab":
        write_test_video(tmp_path / "videos" / f"{name}.mp4", 5)
    (tmp_path / "gaze.csv").write_text("video,observer,frame,x,y\na,1,0,5,5\nb,1,0,5,5")
    fake_ffmpeg = tmp_path / "bin" / "ffmpeg"
    fake_ffmpeg.parent.mkdir()
    fake_ffmpeg.write_text("#!/bin/sh\necho ffmpeg version 99.0\n")
    fake_ffmpeg.chmod(0o755)
    if shutil.which("ffmpeg", path=Path(sys.executable).parent):
        pytest.skip("the FFmpeg beside Python comes before any on PATH")
    path = f"{fake_ffmpeg.parent}{os.pathsep}{os.environ['PATH']}"
    command = ["avgaze", "add", "lab", "--videos=../videos", "--gaze=../gaze.csv"]
    output = run_command(workspace.root, *command, expect_success=False, PATH=path)
    assert "expected: ffmpeg 99.0" in output
    assert "2 of 2 failed (a, b)" in output
    assert not workspace.get_shard_directory("lab").exists()


def test_outputs_match_local_bytes_after_worker_and_node_are_killed(cluster, lab, tmp_path):
    local = type(lab)(shutil.copytree(lab.root, tmp_path / "here"))
    run_optical_flow(local, run_ingest(local, "lab"), load_params(local).optical_flow)

    run_with_kill(lab, cluster, "ingest", psutil.Process.kill)
    run_with_kill(lab, cluster, "optical-flow", lambda w: [p.kill() for p in (w.parent(), w)])

    for directory in ("data/shards", "data/flow", ".avgaze/work"):
        assert hash_directory(lab.root / directory) == hash_directory(local.root / directory)


def test_ingest_names_unreachable_cluster(workspace):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused_socket.getsockname()[1]}"
        output = run_command(
            workspace.root, "avgaze", "ingest", "demo", expect_success=False, AVGAZE_RAY=address
        )
    assert "unset AVGAZE_RAY" in output
