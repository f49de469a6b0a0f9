"""Construction of a `DataLoader` whose workers pass user errors to the main process intact.

`DataLoader` rebuilds a worker's exception from the text of its traceback, which would lose the
fields of an `AvgazeError`. So a worker returns the error in place of a batch, and the loader
raises it.
"""

import errno
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cv2
from torch.utils.data import DataLoader, Dataset, get_worker_info

from avgaze.core.errors import AvgazeError


class LoaderWorkerError(AvgazeError):
    """An error in a worker of a plain `DataLoader`, which rebuilds it from one string."""

    def __init__(self, text: str) -> None:
        super().__init__("a DataLoader worker", "a readable clip", text, "see the error above")


class _ErrorRaisingLoader(DataLoader[Any]):
    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return map(_raise_if_error, super().__iter__())


def create_data_loader(dataset: Dataset[Any], **options: Any) -> DataLoader[Any]:
    """Return a `DataLoader` for a `dataset` whose items may come from `forward_worker_error`.

    On Linux the workers fork, unless the program chose `spawn`. Under forkserver, the default from
    Python 3.14, each worker would import torch and the main script again. A forkserver that was
    set explicitly cannot be distinguished from that default.
    """
    if not options.get("num_workers"):
        return DataLoader(dataset, **options)
    if sys.platform == "linux" and multiprocessing.get_start_method(True) != "spawn":
        options.setdefault("multiprocessing_context", "fork")
    options.setdefault("worker_init_fn", disable_opencv_threads)
    loader = _ErrorRaisingLoader(dataset, **options)
    loader.collate_fn = partial(_collate_unless_error, loader.collate_fn)
    return loader


def forward_worker_error(error: AvgazeError) -> Any:
    """Return `error` as a dataset item if this is a loader worker, and raise it otherwise."""
    if get_worker_info() is None:
        raise error
    return error


def disable_opencv_threads(_worker_id: int) -> None:
    """Make OpenCV single-threaded in a loader worker."""
    cv2.setNumThreads(0)


def _collate_unless_error(collate: Callable[[Any], Any], items: Any) -> Any:
    # With `batch_size=None`, `items` is a single item.
    for item in items if isinstance(items, list) else [items]:
        if isinstance(item, AvgazeError):
            return item
    try:
        return collate(items)
    except RuntimeError as error:  # PyTorch gives the errno of shared memory only as text.
        if os.strerror(errno.ENOSPC) not in str(error):
            raise
        expected = "enough shared memory for the batches of the loader workers"
        fix = "enlarge it (`docker run --shm-size`), or use a smaller batch size"
        return AvgazeError("/dev/shm", expected, "the shared memory is full", fix)


def _raise_if_error(batch: Any) -> Any:
    if isinstance(batch, AvgazeError):
        raise batch
    return batch
