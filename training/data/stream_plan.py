"""Partitioning of an epoch's clips among ranks and loader workers, keeping frames consecutive."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from avgaze.training.data.sampling import VideoClips


@dataclass(frozen=True)
class ClipPartition:
    """The clips of one rank or worker, and the sizes of the batches that it makes of them."""

    videos: list[VideoClips]
    batch_sizes: list[int]


def partition_for_rank(
    videos: Sequence[VideoClips], rank: int, world_size: int, batch_size: int, *, drop_last: bool
) -> ClipPartition:
    """Return the clips and batch sizes of `rank`.

    All ranks get the same number of batches, because distributed training hangs if one finishes
    early.
    """
    total_count = sum(map(len, videos))
    bounds = _split_evenly(total_count, world_size)
    clip_count = bounds[rank + 1] - bounds[rank]
    if drop_last:
        sizes = [batch_size] * (total_count // world_size // batch_size)
    else:
        batch_count = -(-total_count // (world_size * batch_size))
        # A rank whose clips fill one batch too few moves its last clip into a batch of its own.
        ends = np.minimum(
            batch_size * np.arange(1, batch_count + 1), clip_count - np.arange(batch_count)[::-1]
        )
        sizes = [size for size in np.diff(ends.clip(0), prepend=0).tolist() if size]
    return ClipPartition(_slice_clips(videos, bounds[rank], bounds[rank + 1]), sizes)


def partition_for_worker(partition: ClipPartition, worker: int, worker_count: int) -> ClipPartition:
    """Return the part of a rank's `partition` that loader worker `worker` reads.

    Each worker gets complete batches, so the batch sizes do not depend on `worker_count`.
    """
    sizes = partition.batch_sizes
    start, stop = list(pairwise(_split_evenly(len(sizes), worker_count)))[worker]
    videos = _slice_clips(partition.videos, sum(sizes[:start]), sum(sizes[:stop]))
    return ClipPartition(videos, sizes[start:stop])


def _split_evenly(total: int, part_count: int) -> list[int]:
    return [total * index // part_count for index in range(part_count + 1)]


def _slice_clips(videos: Sequence[VideoClips], start: int, stop: int) -> list[VideoClips]:
    """Return clips `start` to `stop` of the concatenated `videos`."""
    selected, offset = [], 0
    for video in videos:
        selected.append(video[max(0, start - offset) : max(0, stop - offset)])
        offset += len(video)
    return list(filter(None, selected))
