"""A row of the tables in docs/benchmarks.md, and the functions that measure it."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

AVGAZE = (sys.executable, "-m", "avgaze")


@dataclass(frozen=True, kw_only=True)
class Row:
    """One measurement and its optional baseline, in the same unit. Lower values are better."""

    job: str
    input: str
    value: float
    unit: str
    baseline: str = ""
    baseline_value: float | None = None

    def to_cells(self) -> list[str]:
        """Return the row's five table cells."""
        cells = [self.job, self.input, f"{_format_number(self.value)} {self.unit}"]
        if self.baseline_value is None:
            return [*cells, "", ""]
        ratio = self.value / self.baseline_value
        comparison = f"{ratio:.3g} times the baseline"
        if ratio < 1:
            comparison = f"{1 / ratio:.3g} times better"
        return [*cells, f"{self.baseline}: {_format_number(self.baseline_value)}", comparison]


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_table_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def print_rows(measure: Callable[[Path], Iterable[Row]]) -> list[Row]:
    """Run `measure` in a temporary directory, and print each row as it is measured."""
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for row in measure(Path(directory).resolve()):
            print(format_table_row(row.to_cells()), flush=True)
            rows.append(row)
    return rows


def measure_wall_time(job: Callable[[], object]) -> float:
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def measure_cpu_time(job: Callable[[], object]) -> float:
    """Return the CPU seconds that `job` uses in this process and its children."""
    before = sum(os.times()[:4])
    job()
    return sum(os.times()[:4]) - before


def compare_wall_times(*jobs: Callable[[], object], rounds: int = 3) -> list[float]:
    """Return each job's median seconds. Jobs alternate, so other load affects them equally."""
    times = [[measure_wall_time(job) for job in jobs] for _ in range(rounds)]
    return [statistics.median(job_times) for job_times in zip(*times, strict=True)]


def measure_disk_mb(*directories: Path) -> float:
    """Return the disk use in MB as `du` counts it: whole blocks, and hard links once."""
    files = (file.lstat() for directory in directories for file in directory.rglob("*"))
    return 512 * sum({file.st_ino: file.st_blocks for file in files}.values()) / 1e6


def run_command(directory: Path, *command: object) -> str:
    """Run `command` in `directory`, and return its stdout and stderr."""
    # DVC's stages call `avgaze` by name.
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    options = {"cwd": directory, "env": os.environ | {"PATH": path}, "text": True}
    process = subprocess.run(list(map(str, command)), capture_output=True, **options)
    if process.returncode:
        sys.exit(f"{command} failed:\n{process.stdout}{process.stderr}")
    return process.stdout + process.stderr


def measure_time_and_memory(directory: Path, *command: object) -> tuple[float, float]:
    """Return the wall-clock seconds and the peak memory in MB of the largest process."""
    # A child inherits its parent's peak memory, so a small process starts the command.
    parent_program = (
        "import resource, subprocess, sys, time; started = time.perf_counter();"
        "code = subprocess.run(sys.argv[1:], stdout=sys.stderr).returncode;"
        "print(time.perf_counter() - started, resource.getrusage(-1).ru_maxrss); sys.exit(code)"
    )
    seconds, peak = run_command(directory, sys.executable, "-c", parent_program, *command).split()[
        :2
    ]
    return float(seconds), int(peak) / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
