"""A download or an ingest that is killed and run again gives the same bytes."""

import os
import signal
import subprocess
import sys
import time

from avgaze.filesystem.hashing import hash_directory
from tests.support.replicas import make_fold_lists, make_stavis_files, write_stavis
from tests.support.workspaces import create_workspace, run_command, run_ingest

# Prefect takes seconds to start, so the earlier steps are killed in the stage function alone.
STAGE_PROGRAM = """
from pathlib import Path
from avgaze.config.dataset import DatasetSettings
from avgaze.core.executor import run_sequentially
from avgaze.core.workspace import Workspace
from avgaze.preprocessing.fetch.stage import run_fetch_stage
from avgaze.preprocessing.ingest.stage import run_ingest_stage
from avgaze.preprocessing.sources.source import Source

source = Source.from_workspace(Workspace(Path.cwd()), "avad", None)
run_ingest_stage(
    source, DatasetSettings(), run_sequentially, workers=1, fetch_executor=run_sequentially,
    fetch=lambda: run_fetch_stage(source, None, run_sequentially),
)
"""


def test_ingest_writes_same_bytes_after_kill_at_each_step(tmp_path, server):
    videos = [f"v{n}" for n in range(8)]
    files = make_stavis_files("avad", videos, 40)
    write_stavis(server.directory / "stavis", "avad", files, make_fold_lists("avad", videos, 40))
    reference_directory = run_ingest(create_workspace(tmp_path / "reference", ""), "avad").directory
    workspace = create_workspace(tmp_path / "killed", "")
    server.faults["AVAD.tar.gz"] = [("stall", 20_000)]

    def make_glob_check(pattern):
        return lambda: any(workspace.root.glob(pattern))

    stage_command, cli_command = [sys.executable, "-c", STAGE_PROGRAM], ["avgaze", "ingest", "avad"]
    for command, has_step_started in (
        (stage_command, server.stalled.is_set),
        (stage_command, make_glob_check(".avgaze/scratch/ingest-avad/*/*.pack")),
        (cli_command, make_glob_check(".avgaze/work/ingest-avad/[!.]*/record.json")),
    ):
        options = {"cwd": workspace.root, "start_new_session": True, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, **options) as process:
            while process.poll() is None and not has_step_started():
                time.sleep(0.01)
            assert process.poll() is None
            os.killpg(process.pid, signal.SIGKILL)
        assert not workspace.get_shard_directory("avad").exists()

    assert "reused the cached results" in run_command(workspace.root, *cli_command)
    assert hash_directory(workspace.get_shard_directory("avad")) == hash_directory(
        reference_directory
    )
    assert (
        workspace.get_pins_path("avad").read_text()
        == (tmp_path / "reference/pins/avad.json").read_text()
    )
    assert not [*workspace.root.rglob("*partial"), *workspace.root.rglob("*.pack")]
