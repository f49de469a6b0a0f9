"""Killing commands at random times, and comparing each rerun with an uninterrupted run."""

import hashlib
import os
import random
import re
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars as pl
import psutil

from avgaze.config.declaration import SimulationSettings
from avgaze.filesystem.hashing import hash_file
from avgaze.preprocessing.fetch import simulation as simulate
from tests.support.file_server import FileServer
from tests.support.workspaces import create_workspace

_SIMULATION = SimulationSettings(videos=6, frames=100, observers=4)
_DECLARATION = """\
source: lab
upstream: simulated, on loopback
downloads: [{file: all.zip, holds: [videos, gaze], urls: [URL/lab/all.zip]}]
videos: videos/{video}.mp4
gaze: {file: gaze.csv}
"""
_PARAMS = """\
datasets:
  lab: {split: {test: [scene005, scene006], val: [scene004]}}
optical_flow: {width: 128, height: 96, bound_px: 8}
experiments:
  moved:
    model: {name: two_stream, frame_width: 32, frame_height: 24, width: 0.03125}
    train: [lab]
    test: [lab]
    training: {epochs: 6, clips_per_segment: 6, batch_size: 4, device: cpu, cpu_threads: 1}
"""
_STARTUP_KILL_FRACTION = 0.1
EXIT_TIMEOUT_S = 5
# These contain timestamps, so only their names are compared.
_NONDETERMINISTIC_PATHS = ("provenance/", ".avgaze/verified/")
_IGNORED_PATHS = (".git/", ".dvc/tmp/", ".dvc/cache/")
_LOCKED_PROVENANCE = re.compile(r"path: provenance/.*\n(      .*\n)*")


@dataclass(frozen=True)
class KillJob:
    command: str
    started_glob: str  # Matches a file once start-up is over.
    previous_job: str  # The job whose workspace it starts from.


JOBS = {
    "fetch": KillJob("avgaze fetch lab", "data/raw/lab/.downloads/*", "init"),
    "ingest": KillJob("avgaze ingest lab", ".avgaze/scratch/ingest-lab/*", "fetch"),
    "flow": KillJob("avgaze optical-flow lab", ".avgaze/work/optical-flow-lab/*", "ingest"),
    "training": KillJob("avgaze train moved", ".avgaze/locks/train-*", "flow"),
    "add": KillJob(
        "avgaze add own --videos ../own/videos --gaze ../own/gaze.csv", ".avgaze/undo/*", "init"
    ),
    "dvc repro": KillJob("dvc repro optical-flow-lab", "data/raw/lab/.downloads/*", "init"),
}


@dataclass(frozen=True)
class ReferenceRun:
    snapshot: dict[str, str]
    startup_s: float
    work_s: float


class KillHarness:
    """A workspace that is reset to a job's starting state before each run."""

    def __init__(self, directory: Path, server: FileServer) -> None:
        self.directory = directory
        self.root = directory / "study"
        self.temporary = directory / "tmp"
        self.log_path = directory / "log"
        self.reference_runs: dict[str, ReferenceRun] = {}
        self.environment = os.environ | {
            "AVGAZE_MIRRORS": server.url,
            "DVC_SITE_CACHE_DIR": str(directory / "dvc"),
            "PREFECT_HOME": str(directory / "prefect"),
            "TMPDIR": str(self.temporary),
        }
        source, videos = directory / "own", simulate.list_video_names(_SIMULATION)
        for path in (source / "videos", self.root, self.temporary):
            path.mkdir(parents=True)
        for video in videos:
            simulate.write_video(_SIMULATION, video, source / "videos" / f"{video}.mp4")
        gaze = pl.concat(simulate.simulate_gaze(_SIMULATION, video) for video in videos)
        gaze.write_csv(source / "gaze.csv")
        archive = Path(shutil.make_archive(str(server.directory / "lab" / "all"), "zip", source))
        server.pause_s = 0.5 * 2**16 / archive.stat().st_size  # The download takes 0.5 s.
        self.wait_for_success(self.start_command("avgaze init ."))
        create_workspace(self.root, _PARAMS, lab=_DECLARATION.replace("URL", server.url))
        self.wait_for_success(self.start_command("avgaze sync"))
        self.root.rename(directory / "after init")

    def start_command(self, command: str) -> subprocess.Popen[bytes]:
        self.log_path.unlink(missing_ok=True)
        with self.log_path.open("ab") as log:
            return subprocess.Popen(
                command.split(),
                cwd=self.root,
                env=self.environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
                # A background job inherits SIGINT as ignored.
                preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
            )

    def wait_for_success(self, process: subprocess.Popen[bytes]) -> None:
        assert process.wait() == 0, f"{process.args} failed:\n{self.log_path.read_text()[-3000:]}"

    def start_job(self, job: KillJob) -> subprocess.Popen[bytes]:
        for path in (self.root, self.temporary, self.directory / "dvc"):
            shutil.rmtree(path, ignore_errors=True)
        shutil.copytree(self.directory / f"after {job.previous_job}", self.root, symlinks=True)
        self.temporary.mkdir()
        return self.start_command(job.command)

    def wait_for_startup(self, job: KillJob, process: subprocess.Popen[bytes]) -> None:
        while process.poll() is None:
            with suppress(FileNotFoundError):
                if any(self.root.glob(job.started_glob)):
                    return
            time.sleep(0.005)

    def take_snapshot(self) -> dict[str, str]:
        """Return a digest for each path in the workspace and in TMPDIR."""
        paths = {path.relative_to(self.root).as_posix(): path for path in self.root.rglob("*")}
        paths |= {f"TMPDIR/{path.name}": path for path in self.temporary.iterdir()}

        def hash_entry(name: str, path: Path) -> str:
            if path.is_symlink():
                return str(path.readlink())
            if name == "dvc.lock":
                return _LOCKED_PROVENANCE.sub("", path.read_text())
            return (
                "" if path.is_dir() or name.startswith(_NONDETERMINISTIC_PATHS) else hash_file(path)
            )

        snapshot = {
            name: hash_entry(name, path)
            for name, path in paths.items()
            if not name.startswith(_IGNORED_PATHS)
        }
        # DVC's cache contains provenance, so list only entries whose content mismatches their name.
        for file in filter(Path.is_file, self.root.glob(".dvc/cache/files/**/*")):
            if hashlib.md5(file.read_bytes()).hexdigest() != file.parent.name + file.stem:
                snapshot[str(file)] = ""
        return snapshot

    def run_reference(self, name: str) -> ReferenceRun:
        job = JOBS[name]
        if name not in self.reference_runs:
            if job.previous_job in JOBS:
                self.run_reference(job.previous_job)
            process, start_time = self.start_job(job), time.monotonic()
            self.wait_for_startup(job, process)
            work_start_time = time.monotonic()
            self.wait_for_success(process)
            work_s = time.monotonic() - work_start_time
            self.reference_runs[name] = ReferenceRun(
                self.take_snapshot(), work_start_time - start_time, work_s
            )
            self.root.rename(self.directory / f"after {name}")
        return self.reference_runs[name]

    def interrupt_job(
        self, name: str, signal_number: int, rng: random.Random, *, group: bool, early: bool = False
    ) -> tuple[subprocess.Popen[bytes], float]:
        """Return the process and the time of the signal. Retry if the job finishes before it."""
        job, reference, delay_factor = JOBS[name], self.run_reference(name), 1.0
        while True:
            process = self.start_job(job)
            if not early:
                self.wait_for_startup(job, process)
            span_s = reference.startup_s if early else reference.work_s
            try:
                process.wait(rng.random() * span_s * delay_factor)
            except subprocess.TimeoutExpired:
                (os.killpg if group else os.kill)(process.pid, signal_number)
                return process, time.monotonic()
            self.wait_for_success(process)
            delay_factor *= 0.8

    def kill_and_rerun(self, name: str, rng: random.Random) -> tuple[list[str], list[str]]:
        """Return the files that differ from the reference run's, and any orphaned processes."""
        group, early = rng.random() < 0.5, rng.random() < _STARTUP_KILL_FRACTION
        process, _ = self.interrupt_job(name, signal.SIGKILL, rng, group=group, early=early)
        process.wait()
        # Rerun immediately, so that an orphan could interfere.
        rerun = self.start_command(JOBS[name].command)
        orphans = _wait_for_session(process)
        if rerun.wait() and "dvc.lock" in self.log_path.read_text().partition("\n")[0]:
            # DVC writes dvc.lock in place, so a kill can truncate it. This is the documented fix.
            (self.root / "dvc.lock").unlink()
            rerun = self.start_command(JOBS[name].command)
        self.wait_for_success(rerun)
        orphans += _wait_for_session(rerun)
        differences = self.take_snapshot().items() ^ self.reference_runs[name].snapshot.items()
        return sorted({file for file, _ in differences}), orphans

    def measure_stop_time(self, name: str, signal_number: int, rng: random.Random) -> float:
        """Return the seconds until all processes exit. SIGINT goes to the group, as Ctrl-C does."""
        process, signal_time = self.interrupt_job(
            name, signal_number, rng, group=signal_number == signal.SIGINT
        )
        process.wait()
        _wait_for_session(process)
        return time.monotonic() - signal_time


def _wait_for_session(leader: subprocess.Popen[bytes]) -> list[str]:
    """Wait for the processes in `leader`'s session. Kill and return those that time out."""

    def is_alive(process: psutil.Process) -> bool:
        with suppress(OSError, psutil.Error):
            return os.getsid(process.pid) == leader.pid and process.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + EXIT_TIMEOUT_S
    while (
        survivors := [*filter(is_alive, psutil.process_iter(["name"]))]
    ) and time.monotonic() < deadline:
        time.sleep(0.02)
    for process in survivors:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return [process.info["name"] for process in survivors]
