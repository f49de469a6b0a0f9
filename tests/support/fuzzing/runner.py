"""Feeding mutated files to a reader and classifying the outcome.

A reader may accept an input or reject it with an `AvgazeError`. Anything else is a defect.
"""

import multiprocessing
import os
import resource
import signal
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random
from typing import NamedTuple

import psutil
from polars.exceptions import PanicException

from avgaze.core.errors import AvgazeError
from tests.support.fuzzing.mutations import mutate_value, pack_value
from tests.support.fuzzing.samples import LINE_MARKER
from tests.support.fuzzing.targets import FUZZ_TARGETS

# Limits for one input, which is a few kilobytes.
_CPU_TIMEOUT_S, _WALL_TIMEOUT_S, _MAX_EXTRA_MEMORY_KB = 15, 1200, 500_000
_MAX_DATA_BYTES = 8 * 2**30
_PACKING_ERRORS = (Exception, PanicException)
ACCEPTED, REJECTED = "accepted", "rejected"


class FuzzResult(NamedTuple):
    seed: int
    outcome: str  # ACCEPTED, REJECTED, or a description of the defect.
    cpu_s: float


def write_input(reader: str, seed: int, directory: Path, *, corrupt: bool = True) -> int:
    """Write the input for `seed`, and return the number of gaze lines that are still intact."""
    rng = Random(f"{reader} {seed}")
    sample = FUZZ_TARGETS[reader].make_sample(rng)
    mutation_count = rng.choice([1, 1, 2, 3, 6]) if corrupt else 0
    for _ in range(mutation_count):
        with suppress(*_PACKING_ERRORS), warnings.catch_warnings(action="ignore"):
            files = pack_value(changed := mutate_value(sample, rng))
            if files and all(map(partial(_can_be_written, files), files)):
                sample = changed
    original_files = FUZZ_TARGETS[reader].make_sample(Random(f"{reader} {seed}")).values()
    lines = {
        line for text in original_files if isinstance(text, bytes) for line in text.split(b"\n")
    }
    intact_line_count = 0
    with warnings.catch_warnings(action="ignore"):
        for name, content in pack_value(sample).items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)
            if name.startswith(("gaze/", "event_data/", "samples/")) and "/." not in name:
                intact_line_count += sum(
                    LINE_MARKER.encode() in line and line in lines for line in content.split(b"\n")
                )
    return intact_line_count


def _can_be_written(files: dict[str, object], name: str) -> bool:
    parts = name.encode().split(b"/")
    is_inside = all(0 < len(part) < 200 and part.strip(b".") and 0 not in part for part in parts)
    is_directory = any(other.startswith(f"{name}/") for other in files)
    return is_inside and not is_directory and isinstance(files[name], bytes)


def read_input(reader: str, seed: int, directory: Path, *, corrupt: bool = True) -> None:
    """Write the input for `seed` and read it. Raise on a warning or on uncounted gaze."""
    intact_line_count = write_input(reader, seed, directory, corrupt=corrupt)
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        counted_line_count = FUZZ_TARGETS[reader].read(directory)
    assert counted_line_count is None or counted_line_count >= intact_line_count, (
        "intact gaze lines were not counted"
    )
    if caught_warnings:
        raise caught_warnings[0].message


def get_outcome(reader: str, seed: int) -> str:
    with tempfile.TemporaryDirectory() as directory:
        try:
            read_input(reader, seed, Path(directory))
        except AvgazeError as error:
            return REJECTED if len(str(error)) < 5000 else "overlong error message"
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A Rust panic is not an Exception.
            frames = traceback.extract_tb(error.__traceback__)
            last = [frame for frame in frames if "/lib/" not in frame.filename][-1]
            detail = f": {str(error)[:40]}" if isinstance(error, AssertionError | Warning) else ""
            return f"{type(error).__name__} in {Path(last.filename).name}, {last.name}{detail}"
    return ACCEPTED


def _run_worker(reader: str, seeds: Sequence[int], results: Connection, scratch: str) -> None:
    """Send the result of each seed. Timer signals kill the process, even in native code."""

    def measure_usage() -> tuple[float, int]:
        """Return CPU seconds, including the sandbox's, and this process's peak memory in kB."""
        seconds = time.process_time() + sum(os.times()[2:4])
        for child in children:
            with suppress(psutil.NoSuchProcess):
                seconds += sum(child.cpu_times()[:2])
        return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    tempfile.tempdir = scratch
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Libraries log every corrupt file.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_DATA_BYTES, _MAX_DATA_BYTES))
    # Warm up, so that imports are not charged to the first input.
    with tempfile.TemporaryDirectory() as directory, suppress(AvgazeError):
        read_input(reader, 0, Path(directory), corrupt=False)
    results.send(None)
    children = psutil.Process().children()
    before_s, baseline_kb = measure_usage()
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, _CPU_TIMEOUT_S)
        signal.alarm(_WALL_TIMEOUT_S)
        outcome = get_outcome(reader, seed)
        if seed % 100 == 0:  # Listing them costs as much as an input.
            children = psutil.Process().children()
        after_s, peak_kb = measure_usage()
        exceeds_memory = peak_kb > baseline_kb + _MAX_EXTRA_MEMORY_KB
        outcome = "too slow" if after_s - before_s > _CPU_TIMEOUT_S else outcome
        results.send(
            FuzzResult(seed, "too much memory" if exceeds_memory else outcome, after_s - before_s)
        )
        before_s = after_s
        if exceeds_memory:  # The peak cannot be reset, so a new worker is needed.
            return


def iter_results(reader: str, seeds: Sequence[int]) -> Iterator[FuzzResult]:
    """Yield the result of each seed from a worker process, which is restarted after a crash."""
    context = multiprocessing.get_context("spawn")
    while len(seeds):
        results, sender = context.Pipe(duplex=False)
        with tempfile.TemporaryDirectory() as scratch, results:
            worker = context.Process(target=_run_worker, args=(reader, seeds, sender, scratch))
            worker.start()
            sender.close()
            try:
                results.recv()
                with suppress(EOFError):
                    while True:
                        yield results.recv()
                        seeds = seeds[1:]
                worker.join()
            finally:
                worker.kill()
                worker.join()
        if code := worker.exitcode:
            is_hang = -code in (signal.SIGPROF, signal.SIGALRM)
            yield FuzzResult(seeds[0], "too slow" if is_hang else f"a crash ({code})", 0)
            seeds = seeds[1:]
