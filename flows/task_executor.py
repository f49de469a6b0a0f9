"""Execution of one Prefect task per video, file or dataset, in threads or on a Ray cluster."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import prefect
from prefect.cache_policies import NO_CACHE
from prefect.futures import as_completed
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner
from prefect.tasks import exponential_backoff

from avgaze.core.errors import AvgazeError, InterruptedToolError, format_list
from avgaze.core.progress import ProgressCallback, track_progress
from avgaze.flows.ray_cluster import RayCluster


class _SharedPool(NamedTuple):
    runner: TaskRunner[Any]
    interrupted: threading.Event  # Passes Ctrl-C from the main thread to the others.


_shared_pool: ContextVar[_SharedPool | None] = ContextVar("shared_pool", default=None)


class _LocalOnlyCallable:
    """A function that is not pickled with a task. In another process it does nothing."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._function = function

    def __call__(self, *arguments: object) -> Any:
        return self._function(*arguments) if self._function else None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _LocalOnlyCallable, ()


@contextmanager
def share_thread_pool(workers: int) -> Iterator[None]:
    """Limit the CPU-bound tasks of all flows that run inside this block to `workers` in total."""
    pool = _SharedPool(ThreadPoolTaskRunner(max_workers=workers), threading.Event())
    with pool.runner:
        token = _shared_pool.set(pool)
        try:
            yield
        finally:
            _shared_pool.reset(token)


@contextmanager
def _broadcast_interruption() -> Iterator[None]:
    try:
        yield
    except BaseException:
        if pool := _shared_pool.get():
            pool.interrupted.set()
        raise


def _raise_if_interrupted(label: str) -> None:
    if (pool := _shared_pool.get()) and pool.interrupted.is_set():
        raise AvgazeError(label, "a complete run", "an interrupted run", "run the flow again")


@dataclass(frozen=True)
class PrefectExecutor:
    """A `TaskExecutor` that runs each item as a task of the current flow run."""

    workers: int
    cluster: RayCluster | None = None
    is_cpu_bound: bool = True
    retries: int = 2

    def __call__[R](
        self, label: str, task: Callable[[str, ProgressCallback], R], sizes: Mapping[str, int]
    ) -> list[R]:
        """Return the result of `task` for each name in `sizes`, in that order.

        If some tasks fail, the others still finish, so that a rerun can reuse their results.
        """
        if not sizes:
            return []
        outcomes = self._run_tasks(
            label, self.cluster.put_function(task) if self.cluster else task, sizes
        )
        failed = {name: each for name, each in outcomes.items() if isinstance(each, BaseException)}
        if failed:
            error = next(iter(failed.values()))
            error = self.cluster.translate_error(error) if self.cluster else error
            if len(sizes) > 1:
                error.add_note(
                    f"{label}: {len(failed)} of {len(sizes)} failed ({format_list(failed)}). "
                    "The results of the other tasks are kept."
                )
            raise error
        return [each for each in outcomes.values() if not isinstance(each, BaseException)]

    def _open_task_runner(self) -> AbstractContextManager[TaskRunner[Any]]:
        if self.cluster:
            runner: TaskRunner[Any] = self.cluster.create_task_runner()
            return runner
        if self.is_cpu_bound and (pool := _shared_pool.get()):
            return nullcontext(pool.runner)
        # Threads suffice, because FFmpeg and OpenCV do the work.
        return ThreadPoolTaskRunner(max_workers=self.workers)

    def _run_tasks[R](
        self, label: str, task: Callable[[str, ProgressCallback], R], sizes: Mapping[str, int]
    ) -> dict[str, R | BaseException]:
        """Return the result or the exception for each name in `sizes`."""
        lock, remaining = threading.Lock(), dict(sizes)
        with (
            track_progress(label, sum(sizes.values())) as advance,
            self._open_task_runner() as runner,
            _broadcast_interruption(),  # Before the runner waits for its threads.
        ):

            @_LocalOnlyCallable
            def report_progress(name: str, amount: int) -> None:
                _raise_if_interrupted(label)
                with lock:
                    amount = min(amount, remaining[name])
                    remaining[name] -= amount
                    advance(amount)

            @prefect.task(
                name=label.split()[0],
                task_run_name="{name}",
                retries=self.retries,
                retry_delay_seconds=exponential_backoff(1) if self.retries else None,
                retry_condition_fn=_is_retryable,
                cache_policy=NO_CACHE,
                persist_result=False,
            )
            def run_item(name: str) -> R:
                report_progress(name, 0)
                return task(name, partial(report_progress, name))

            # Largest first, so that no worker starts a large item when the others are finishing.
            ordered = sorted(sizes, key=lambda name: -sizes[name])
            names = {runner.submit(run_item, {"name": name}): name for name in ordered}
            outcomes: dict[str, R | BaseException] = {}
            for future in as_completed(list(names)):
                future.wait()  # Converts the loss of a worker to a failed state.
                outcomes[names[future]] = future.result(raise_on_failure=False)
                report_progress(names[future], sizes[names[future]])
        return {name: outcomes[name] for name in sizes}


def _is_retryable(_task: object, _run: object, state: prefect.State[Any]) -> bool:
    """Return whether a failure may be transient. An error in the user's files would recur."""
    error = state.data
    return isinstance(error, InterruptedToolError) or not isinstance(error, AvgazeError)
