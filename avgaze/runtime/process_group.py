"""Running one task per device or core in worker processes, supervised by the parent."""

import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from rich.console import Console

from avgaze.core.errors import AvgazeError
from avgaze.runtime.resources import get_cpu_count
from avgaze.runtime.signals import ShutdownHandler, exit_with_parent

_CHECKPOINT_TIMEOUT_S = 60
_EXIT_DETECTION_TIMEOUT_S = 0.5


@dataclass(frozen=True)
class RankInfo:
    """A process's rank in its process group. Rank 0 prints progress and writes the outputs."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        """Whether this process prints progress and writes the outputs."""
        return self.rank == 0

    @property
    def cpu_count(self) -> int:
        """This process's share of the usable cores."""
        return max(1, get_cpu_count() // self.world_size)

    def select_indices[T](self, items: Sequence[T], cost: Callable[[T], int]) -> list[int]:
        """Return the sorted indices of the `items` assigned to this rank, balanced by `cost`."""
        loads, local_indices = [0] * self.world_size, []
        for index in sorted(range(len(items)), key=lambda index: -cost(items[index])):
            rank = loads.index(min(loads))
            loads[rank] += cost(items[index])
            if rank == self.rank:
                local_indices.append(index)
        return sorted(local_indices)


SINGLE_PROCESS = RankInfo()


def launch_workers[T](
    label: str, tasks: Sequence[Callable[[RankInfo], T]], *, memory_setting: str
) -> list[T]:
    """Run each of `tasks` in its own process, and return the results in order.

    A single task runs in this process. The first error or unexpected exit kills all workers and is
    raised here; its message suggests lowering `memory_setting`.
    """
    if len(tasks) == 1:
        return [tasks[0](SINGLE_PROCESS)]
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    workers: dict[Any, BaseProcess] = {}
    make_exit_error = partial(_make_worker_exit_error, label, memory_setting)

    def kill_workers() -> None:
        for process in workers.values():
            process.kill()
        for process in workers.values():
            process.join()

    def stop_after_checkpoint() -> None:
        pipe, process = next(iter(workers.items()))
        process.terminate()
        wait([pipe], _CHECKPOINT_TIMEOUT_S)
        kill_workers()

    try:
        # The workers inherit this signal mask. Starting the resource tracker later would reset it.
        resource_tracker.ensure_running()
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            for rank in range(len(tasks)):
                parent_connection, child_connection = context.Pipe()
                process = context.Process(
                    target=_run_worker, args=(RankInfo(rank, len(tasks)), child_connection)
                )
                with child_connection:
                    process.start()
                workers[parent_connection] = process
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        # With a large task as its argument, `start` would block forever if the worker died.
        for pipe, task in zip(workers, tasks, strict=True):
            with suppress(ConnectionError):  # _collect_results reports the exit.
                pipe.send(task)
        with ShutdownHandler(stop_after_checkpoint):
            return _collect_results(workers, make_exit_error)
    finally:
        kill_workers()
        for pipe in workers:
            pipe.close()
        Console(stderr=True).show_cursor()  # Rank 0's progress bar hid the cursor.


def _collect_results(
    workers: dict[Any, BaseProcess], make_exit_error: Callable[[BaseProcess], Exception]
) -> list[Any]:
    results: dict[Any, Any] = {}
    while len(results) < len(workers):
        pipe: Any = wait([pipe for pipe in workers if pipe not in results])[0]
        try:
            results[pipe] = pipe.recv()
        except (EOFError, OSError):
            raise make_exit_error(workers[pipe]) from None
        if isinstance(results[pipe], Exception):
            # The error may be a lost connection to a worker that exited, which is the real cause.
            processes: dict[Any, BaseProcess] = {
                process.sentinel: process for process in workers.values()
            }
            exited = wait(processes, _EXIT_DETECTION_TIMEOUT_S)
            raise make_exit_error(processes[exited[0]]) if exited else results[pipe]
    return [results[pipe] for pipe in workers]


def _make_worker_exit_error(label: str, memory_setting: str, process: BaseProcess) -> AvgazeError:
    process.join()
    exit_code = process.exitcode or 0
    cause = (
        f"by signal {-exit_code} ({signal.strsignal(-exit_code)})"
        if exit_code < 0
        else f"with exit status {exit_code}"
    )
    fix = f"run the command again; if memory ran out, lower {memory_setting}"
    return AvgazeError(label, "all worker processes to finish", f"a worker ended {cause}", fix)


def _run_worker(rank_info: RankInfo, pipe: Connection) -> None:
    exit_with_parent()
    try:
        pickled_task = pipe.recv_bytes()  # Unpickled below, where errors are caught.
    except (EOFError, OSError):  # The parent was stopped.
        return
    multiprocessing.set_start_method(None, force=True)  # Data loaders use the platform's default.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Hides DDP's developer warnings.
    if not rank_info.is_rank_zero:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Rank 0 needs this rank to checkpoint.
        sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115
    try:
        result = pickle.loads(pickled_task)(rank_info)
    except (AvgazeError, OSError) as error:
        result = error
    except Exception:
        result = RuntimeError(f"in process {rank_info.rank + 1}:\n{traceback.format_exc()}")
    sys.stdout.flush()
    pipe.send(result)
    while True:  # Exiting would break the other ranks' connections.
        signal.pause()
