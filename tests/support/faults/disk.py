"""Rerunning each command that writes, over finished results, on a disk that rejects writes.

The disks are small tmpfs mounts in a private mount namespace, so the cases run in a subprocess:
`run_cases` starts this module as a program.
"""

import importlib
import json
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from avgaze.filesystem.hashing import hash_directory

_DECLARATION = """\
source: tiny
simulation: {videos: 3, frames: 24, observers: 3}
videos: videos/*.mp4
gaze: {file: gaze.csv}
"""
_PARAMS = """\
datasets:
  tiny: {split: {test: [scene003], val: [scene002]}}
optical_flow: {width: 64, height: 48, bound_px: 8}
experiments:
  moved:
    model: {name: two_stream, frame_width: 32, frame_height: 24, width: 0.03125}
    train: [tiny]
    test: [tiny]
    training: {epochs: 1, clips_per_segment: 4, batch_size: 4, device: cpu, cpu_threads: 1}
tables:
  scores: {rows: {Moved: moved}}
"""
# These produce the finished workspace, so a successful rerun must change nothing.
_REPEATED_COMMANDS = (
    "sync",
    "fetch tiny",
    "ingest tiny",
    "optical-flow tiny",
    "check tiny --out data/checks/tiny.json",
    "preview tiny scene001",
    "train moved",
    "evaluate moved",
    "predict data/raw/tiny/videos/scene003.mp4 --run runs/moved/fold-1 --out maps/scene003",
    "score tiny --predictions maps --out scores/maps.json",
    "table scores",
    "report",
)
_NEW_COMMANDS = (
    "add own --videos ../../own/videos --gaze ../../own/gaze.csv",
    "use demo",
    "init inner",
)
COMMANDS = _REPEATED_COMMANDS + _NEW_COMMANDS
_TIMESTAMPED_PATHS = ("provenance/", "reports/index.html", "reports/openlineage.jsonl")
_UNSHARE_COMMAND = ("unshare", "--map-root-user", "--mount")
_PRELOADED_MODULES = (
    "avgaze.flows.add",
    "avgaze.training.predict",
    "torch._dynamo",
)

# "read-only outputs" leaves `.avgaze/` writable, so that a command gets as far as its outputs.
DiskFault = Literal["full disk", "full TMPDIR", "file size limit", "read-only", "read-only outputs"]


class DiskCase(NamedTuple):
    fault: DiskFault
    command: str
    free_kb: int = 0


class DiskResult(NamedTuple):
    succeeded: bool
    output: str
    faulty_directory: str
    unexpected_changes: list[str]


def can_mount() -> bool:
    """Return whether this system allows mounts in a private namespace."""
    command = [*_UNSHARE_COMMAND, "mount", "-t", "tmpfs", "tmpfs", tempfile.gettempdir()]
    if not shutil.which(command[0]):
        return False
    return subprocess.run(command, capture_output=True).returncode == 0


def run_cases(directory: Path, cases: Sequence[DiskCase]) -> list[DiskResult]:
    """Return the result of each case. All faults but "file size limit" need `can_mount`."""
    (directory / "cases.json").write_text(json.dumps(cases))
    prefix = _UNSHARE_COMMAND if _needs_mounts(cases) else ()
    command = [*prefix, sys.executable, "-m", __name__, directory]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True)
    return [DiskResult(*fields) for fields in json.loads((directory / "results.json").read_text())]


def _needs_mounts(cases: Sequence[DiskCase]) -> bool:
    return any(case.fault != "file size limit" for case in cases)


def _run_forked(
    root: Path, command: str, max_file_bytes: int = resource.RLIM_INFINITY
) -> tuple[bool, str]:
    """Return whether `command` succeeded, and its output. A fork avoids repeating the imports."""

    def run_child() -> None:
        from avgaze.cli.app import main

        os.chdir(root)
        os.dup2(write_end, 1)
        os.dup2(write_end, 2)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, resource.RLIM_INFINITY))
        sys.argv[1:] = command.split()
        main()

    read_end, write_end = os.pipe()
    process = multiprocessing.get_context("fork").Process(target=run_child)
    process.start()
    os.close(write_end)
    with os.fdopen(read_end, errors="replace") as pipe:
        output = pipe.read()
    process.join()
    return not process.exitcode, output


@contextmanager
def _mount_directory(directory: Path, *options: object) -> Iterator[None]:
    directory.mkdir(exist_ok=True)
    subprocess.run(["mount", *map(str, options), directory], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


@contextmanager
def _fill_disk(disk: Path, free_bytes: int) -> Iterator[None]:
    with (disk / "filler").open("wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(disk).free - free_bytes)
    yield
    (disk / "filler").unlink()


def _hash_results(root: Path) -> dict[str, str]:
    """Hash the outputs and any temporary files. Caches and checkpoints are allowed to change."""
    return {
        name: "" if name.startswith(_TIMESTAMPED_PATHS) else digest
        for name, digest in hash_directory(root).items()
        if not name.startswith(".avgaze/")
        or any(part in name for part in (".partial", "/scratch/", "/undo/"))
    }


def _create_finished_workspace(root: Path) -> None:
    (root / "flows" / "datasets").mkdir(parents=True)
    (root / "flows" / "datasets" / "tiny.yaml").write_text(_DECLARATION)
    (root / "params.yaml").write_text(_PARAMS)
    for command in _REPEATED_COMMANDS:
        succeeded, output = _run_forked(root, command)
        assert succeeded, output
    shutil.copytree(root / "data" / "raw" / "tiny", root.with_name("own"))
    shutil.rmtree(root / ".avgaze" / "work")  # Makes each command recompute everything.


def _run_case(directory: Path, case: DiskCase) -> DiskResult:
    faulty_directory = root = directory / "disk" / "study"
    shutil.rmtree(root, ignore_errors=True)
    shutil.copytree(directory / "finished", root, symlinks=True)
    before, max_file_bytes = _hash_results(root), resource.RLIM_INFINITY
    with ExitStack() as stack:
        match case.fault:
            case "file size limit":
                max_file_bytes = 1024 * case.free_kb + 4096
            case "full disk":
                stack.enter_context(_fill_disk(root.parent, 1024 * case.free_kb))
            case "full TMPDIR":
                faulty_directory = directory / "temporary"
                stack.enter_context(_fill_disk(faulty_directory, 1024 * case.free_kb))
            case "read-only":
                stack.enter_context(_mount_directory(root, "--bind", "-o", "ro", root))
            case "read-only outputs":
                stack.enter_context(_mount_directory(root / ".avgaze", "--bind", root / ".avgaze"))
                stack.enter_context(_mount_directory(root, "--rbind", "-o", "ro", root))
        succeeded, output = _run_forked(root, case.command, max_file_bytes)
    after = _hash_results(root)
    if succeeded and case.command in _NEW_COMMANDS:
        before = after
    elif succeeded and case.command.startswith("train"):  # A new run has no scores yet.
        before = {name: digest for name, digest in before.items() if name in after}
    changes = sorted({name for name, _ in before.items() ^ after.items()})
    return DiskResult(succeeded, output, str(faulty_directory), changes)


def main(directory: Path) -> None:
    cases = [DiskCase(*fields) for fields in json.loads((directory / "cases.json").read_text())]
    for module in _PRELOADED_MODULES:
        importlib.import_module(module)
    _create_finished_workspace(directory / "finished")
    with ExitStack() as mounts:
        if _needs_mounts(cases):
            options = ("-t", "tmpfs", "-o", "size=64m", "tmpfs")
            for name in ("disk", "temporary"):
                mounts.enter_context(_mount_directory(directory / name, *options))
            os.environ["TMPDIR"] = tempfile.tempdir = str(directory / "temporary")
        results = [_run_case(directory, case) for case in cases]
    (directory / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
