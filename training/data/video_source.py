"""The interface through which models read one video, and its implementation over shards."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import override

import numpy as np
from numpy.typing import NDArray

from avgaze.preprocessing.shards.reader import Size, StoredDataset, StoredFlow

_MAX_GRID_RATE_HZ = 240


class VideoSource(ABC):
    """Random access to the frames, audio and optical flow of one video."""

    frame_count: int
    fps: float
    aspect: float  # Width over height, as displayed.
    audio_sample_counts: NDArray[np.int64] | None  # Per frame. None without an audio track.
    times_s: NDArray[np.float64] | None = None  # Frame timestamps. None if evenly spaced.

    @cached_property
    def uniform_time_grid(self) -> tuple[float, NDArray[np.int64] | None]:
        """The rate in Hz of a uniform time grid, and each frame's index on that grid.

        The indices are None for a constant frame rate.
        """
        times_s = self.times_s
        if times_s is None or np.abs(times_s * self.fps - np.arange(len(times_s))).max() < 0.5:
            return self.fps, None
        rate = 1 / max(float(np.median(np.diff(times_s))), 1 / _MAX_GRID_RATE_HZ)
        return rate, np.rint(times_s * rate).astype(np.int64)

    @abstractmethod
    def read_frame(self, frame: int, size: Size) -> NDArray[np.uint8]:
        """Return `frame` as a BGR image, resized to `size` regardless of its aspect ratio."""

    def read_frames(self, frames: Sequence[int], size: Size) -> Iterator[NDArray[np.uint8]]:
        """Yield each of `frames` as `read_frame` returns it."""
        return (self.read_frame(frame, size) for frame in frames)

    @abstractmethod
    def read_audio(self, frames: range) -> NDArray[np.int16]:
        """Return the audio samples that play while `frames` are displayed."""

    @abstractmethod
    def read_flow(self, frame: int, size: Size) -> NDArray[np.float32]:
        """Return the optical flow into `frame`, as (height, width, uv) in [-1, 1]."""


class ShardVideoSource(VideoSource):
    """A video source over one video of an ingested dataset."""

    def __init__(self, dataset: StoredDataset, video: str, flow: StoredFlow | None) -> None:
        self._dataset, self._video, self._flow = dataset, video, flow
        stored = dataset.videos[video]
        self.frame_count, self.fps = stored.n_frames, stored.fps
        self.aspect, self._has_audio = stored.width / stored.height, stored.has_audio

    @property
    def times_s(self) -> NDArray[np.float64]:  # type: ignore[override]
        """The timestamp of each frame, in seconds."""
        return self._dataset.index[self._video]["time_s"]

    @property
    def audio_sample_counts(self) -> NDArray[np.int64] | None:  # type: ignore[override]
        """The number of audio samples of each frame, or None without an audio track."""
        return self._dataset.index[self._video]["sound_samples"] if self._has_audio else None

    @override
    def read_frames(self, frames: Sequence[int], size: Size) -> Iterator[NDArray[np.uint8]]:
        return self._dataset.read_frames(self._video, frames, size)

    @override
    def read_frame(self, frame: int, size: Size) -> NDArray[np.uint8]:
        return self._dataset.read_frame(self._video, frame, size)

    @override
    def read_audio(self, frames: range) -> NDArray[np.int16]:
        return self._dataset.read_audio(self._video, frames)

    @override
    def read_flow(self, frame: int, size: Size) -> NDArray[np.float32]:
        assert self._flow
        return self._flow.read_field(self._video, frame, size)
