"""The dataset behind `stream_batches`: sequential reads, interleaved and shuffled in a buffer."""

import random
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
import webdataset
from torch.utils.data import IterableDataset, get_worker_info

from avgaze.core.errors import AvgazeError
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.inputs import Clip, assemble_inputs, get_clip_frames
from avgaze.training.data.loader import forward_worker_error
from avgaze.training.data.sampling import VideoClips, sample_mirroring
from avgaze.training.data.shard_stream import BufferedVideoSource, stream_video
from avgaze.training.data.stream_plan import ClipPartition, partition_for_worker

# Without interleaving, a batch would hold one or two videos, which biases batch normalization.
_INTERLEAVED_VIDEO_COUNT = 8

ClipItem = dict[str, Any]


class ClipStream(IterableDataset[Any]):
    """Yields the batches of one rank's `partition`. Each loader worker reads a part of it.

    A `shuffle_buffer` of 0 keeps the clips in order.
    """

    def __init__(
        self,
        clip_dataset: ClipDataset,
        partition: ClipPartition,
        *,
        shuffle_buffer: int,
        mirror: bool,
        collate: Callable[[list[ClipItem]], Any],
        generator: torch.Generator | None,
    ) -> None:
        self._clip_dataset, self._partition, self._collate = clip_dataset, partition, collate
        self._shuffle_buffer, self._mirror = shuffle_buffer, mirror
        self._generator, self._epoch = generator, 0

    def __len__(self) -> int:
        return len(self._partition.batch_sizes)

    @property
    def dropped_clip_count(self) -> int:
        """The number of this rank's clips that `drop_last` drops from each epoch."""
        return sum(map(len, self._partition.videos)) - sum(self._partition.batch_sizes)

    def __iter__(self) -> Iterator[Any]:
        partition, worker = self._partition, get_worker_info()
        # Persistent workers keep their seed, so only this counter tells their epochs apart.
        self._epoch += 1
        if self._shuffle_buffer:
            # All workers must agree on the order of the videos, so it comes from their base seed.
            seed = f"{worker.seed - worker.id}-{self._epoch}" if worker else self._draw_seed()
            videos = random.Random(seed).sample(partition.videos, len(partition.videos))
            partition = replace(partition, videos=videos)
        index, count = (worker.id, worker.num_workers) if worker else (0, 1)
        return self._iter_batches(partition_for_worker(partition, index, count))

    def _iter_batches(self, partition: ClipPartition) -> Iterator[Any]:
        buffer_size = self._shuffle_buffer
        generator = random.Random(self._draw_seed() if buffer_size else 0)
        open_count = _INTERLEAVED_VIDEO_COUNT if buffer_size else 1
        interleaved = self._interleave_videos(partition.videos, open_count, generator)
        # The buffer holds references to shared frames, and a clip is stacked as it leaves.
        shuffle = webdataset.shuffle(buffer_size, initial=buffer_size, rng=generator)
        clips = shuffle(interleaved) if buffer_size else interleaved
        with closing(interleaved):
            try:
                for batch_size in partition.batch_sizes:
                    items = [self._build_item(*entry) for entry in islice(clips, batch_size)]
                    yield self._collate(items)
            except AvgazeError as error:
                yield forward_worker_error(error)

    def _interleave_videos(
        self, videos: Sequence[VideoClips], open_count: int, generator: random.Random
    ) -> Generator[tuple[Clip, BufferedVideoSource]]:
        pending = (stream_video(self._clip_dataset, video) for video in videos)
        streams = list(islice(pending, open_count))
        try:
            while streams:
                index = generator.randrange(len(streams))
                if item := next(streams[index], None):
                    yield item
                else:
                    streams[index : index + 1] = islice(pending, 1)
        finally:
            for stream in streams:
                stream.close()

    def _build_item(self, clip: Clip, source: BufferedVideoSource) -> ClipItem:
        inputs = self._clip_dataset.inputs
        clip = sample_mirroring(clip) if self._mirror else clip
        frames = get_clip_frames(inputs, source, clip.frame)
        images = [source.get_rgb_frame(frame, inputs.size) for frame in frames]
        flow = source.read_flow(clip.frame, inputs.size) if inputs.flow else None
        item = assemble_inputs(inputs, source, clip, images, flow)
        return item | self._clip_dataset.get_density(clip) | self._clip_dataset.get_labels(clip)

    def _draw_seed(self) -> int:
        """Draw from PyTorch, so that `torch.manual_seed` or `generator` fixes the order."""
        # A worker's default generator is already seeded from the loader's.
        generator = None if get_worker_info() else self._generator
        return int(torch.randint(2**62, (), generator=generator))
