"""The interface through which a stage runs its tasks, with or without Prefect."""

from collections.abc import Callable, Mapping
from typing import Protocol

from avgaze.core.progress import ProgressCallback


class TaskExecutor(Protocol):
    """A callable that runs `task` for each name in `sizes` and returns the results in that order.

    `sizes` gives each task's amount of work. A task may report progress through its callback, and
    the unreported remainder is counted when it returns.
    """

    def __call__[R](
        self, label: str, task: Callable[[str, ProgressCallback], R], sizes: Mapping[str, int], /
    ) -> list[R]:
        """Run the tasks under a progress bar named `label`."""
        ...


def run_sequentially[R](
    _label: str, task: Callable[[str, ProgressCallback], R], sizes: Mapping[str, int]
) -> list[R]:
    """Run the tasks one at a time. This is a `TaskExecutor` that does not need Prefect."""
    return [task(name, lambda _amount: None) for name in sizes]
