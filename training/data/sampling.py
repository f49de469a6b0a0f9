"""Selection of the clips of a training epoch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import overload

import numpy as np
import torch
from numpy.typing import NDArray

from avgaze.training.data.inputs import Clip, Inputs

SEGMENT_FRAME_COUNT = 74


@dataclass(frozen=True, eq=False)
class VideoClips(Sequence[Clip]):
    """A lazy sequence with one `Clip` for each of the `frames` of one video."""

    dataset: str
    video: str
    frames: NDArray[np.integer]  # In ascending order.

    def __len__(self) -> int:
        return len(self.frames)

    @overload
    def __getitem__(self, index: int) -> Clip: ...
    @overload
    def __getitem__(self, index: slice) -> "VideoClips": ...
    def __getitem__(self, index: int | slice) -> "Clip | VideoClips":
        if isinstance(index, slice):
            return replace(self, frames=self.frames[index])
        return Clip(self.dataset, self.video, int(self.frames[index]))


def sample_mirroring(clip: Clip) -> Clip:
    """Return `clip` with `mirrored` set with probability 0.5, from PyTorch's generator."""
    return clip._replace(mirrored=bool(torch.rand(()) < 0.5))


def split_into_segments(videos: Iterable[VideoClips]) -> list[VideoClips]:
    """Split each video's clips at multiples of `SEGMENT_FRAME_COUNT` frames."""
    return [
        VideoClips(clips.dataset, clips.video, frames)
        for clips in videos
        for frames in np.split(
            clips.frames, np.flatnonzero(np.diff(clips.frames // SEGMENT_FRAME_COUNT)) + 1
        )
    ]


def sample_epoch_clips(
    segments: Sequence[Sequence[Clip]],
    inputs: Inputs,
    *,
    clips_per_segment: int,
    seed: int,
    epoch: int,
) -> list[Clip]:
    """Return `clips_per_segment` random, augmented clips of each segment, in random order.

    The result depends only on the arguments, so a resumed run gets the same clips.
    """
    generator = np.random.default_rng([seed, epoch])
    clips = [
        segment[int(generator.integers(len(segment)))]._replace(
            mirrored=inputs.mirror and generator.random() < 0.5,
            shrink=inputs.shrinks[generator.integers(len(inputs.shrinks))],
        )
        for segment in segments
        for _ in range(clips_per_segment)
    ]
    return [clips[index] for index in generator.permutation(len(clips))]


def split_into_batches[T](items: Sequence[T], batch_size: int) -> list[Sequence[T]]:
    """Split `items` into consecutive slices of `batch_size`. The last may be shorter."""
    return [items[start : start + batch_size] for start in range(0, len(items), batch_size)]
