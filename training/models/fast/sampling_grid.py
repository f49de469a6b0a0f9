"""The times at which the `fast` model samples a video.

The encoder runs on key frames ("keys"), and differences are taken over short intervals ("ticks").
Both are spaced in seconds, so the features barely depend on the frame rate.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from avgaze.training.data.video_source import VideoSource

_TICKS_PER_SECOND = 12


@dataclass(frozen=True)
class SamplingGrid:
    """The positions of one video's keys and ticks on a uniform time grid.

    Keys are `key_stride` frames apart, and the last frame is also a key. Tick n is the difference
    between frames n * `tick_stride` and (n + 1) * `tick_stride`. For a variable frame rate,
    `grid_indices` holds the grid index of each source frame.
    """

    fps: float
    frame_count: int
    key_stride: int
    tick_stride: int
    grid_indices: NDArray[np.int64] | None = None

    @classmethod
    def from_source(cls, source: VideoSource, keys_per_second: float) -> "SamplingGrid":
        """Return the grid of `source`, with about `keys_per_second` key frames per second."""
        fps, grid_indices = source.uniform_time_grid
        return cls(
            fps,
            source.frame_count if grid_indices is None else int(grid_indices[-1]) + 1,
            key_stride=max(1, round(fps / keys_per_second)),
            tick_stride=max(1, round(fps / _TICKS_PER_SECOND)),
            grid_indices=grid_indices,
        )

    def to_grid_frame(self, source_frame: int) -> int:
        """Return the grid index at which `source_frame` is first displayed."""
        return source_frame if self.grid_indices is None else int(self.grid_indices[source_frame])

    def to_source_frame(self, frame: int) -> int:
        """Return the source frame that is displayed at the grid index `frame`."""
        return (
            frame
            if self.grid_indices is None
            else int(self.grid_indices.searchsorted(frame, "right")) - 1
        )

    @property
    def key_count(self) -> int:
        """The number of key frames."""
        return math.ceil((self.frame_count - 1) / self.key_stride) + 1

    @property
    def tick_count(self) -> int:
        """The number of ticks, which is at least 1."""
        return max(1, (self.frame_count - 1) // self.tick_stride)

    def get_key_frame(self, key: int) -> int:
        """Return the grid index of key number `key`."""
        return min(key * self.key_stride, self.frame_count - 1)

    def get_tick_frame(self, tick: int) -> int:
        """Return the grid index at which tick number `tick` starts."""
        return min(tick * self.tick_stride, self.frame_count - 1)

    def find_surrounding_keys(self, frame: float) -> tuple[int, int, float]:
        """Return the keys before and after `frame`, and the interpolation weight of the second."""
        frame = max(frame, 0)
        before = int(frame // self.key_stride)
        if (fraction := frame - self.get_key_frame(before)) == 0:
            return before, before, 0
        return (
            before,
            before + 1,
            fraction / (self.get_key_frame(before + 1) - self.get_key_frame(before)),
        )

    def find_ticks_in_window(self, frame: int, window_s: tuple[float, float]) -> range:
        """Return the ticks within `window_s` seconds of `frame`, clamped to the video."""
        ends = (int((frame + s * self.fps) / self.tick_stride) for s in window_s)
        first, last = (min(max(tick, 0), self.tick_count - 1) for tick in ends)
        return range(first, last + 1)
