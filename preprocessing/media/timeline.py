"""The common clock of frames, audio and gaze: integer microseconds since the first frame."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE = 22_050
MICROSECONDS = 1_000_000

# Containers round packet timestamps, and single Vorbis packets are off by up to 10 ms. Following
# that jitter would cause clicks, so only an offset that persists counts as a gap.
_MAX_JITTER_SAMPLES = round(0.003 * SAMPLE_RATE)
_MIN_GAP_PACKETS = 5


@dataclass(frozen=True)
class Timeline:
    """Frame timestamps: frame n is displayed from `bounds_us[n]` until `bounds_us[n + 1]`."""

    first_frame_us: int  # On the container's clock.
    bounds_us: NDArray[np.int64]

    @classmethod
    def from_seconds(cls, first_frame_s: float, bounds_s: NDArray[np.float64]) -> "Timeline":
        """Return the timeline whose times are stored in seconds."""
        bounds_us = np.rint(bounds_s * MICROSECONDS).astype(np.int64)
        return cls(round(first_frame_s * MICROSECONDS), bounds_us)

    @property
    def n_frames(self) -> int:
        """The number of frames."""
        return len(self.bounds_us) - 1

    @property
    def duration_s(self) -> float:
        """The time from the start of the first frame to the end of the last."""
        return float(self.bounds_us[-1] / MICROSECONDS)

    @property
    def sample_bounds(self) -> NDArray[np.int64]:
        """`bounds_us` in audio samples, each rounded separately so that no error accumulates."""
        return to_samples(self.bounds_us)


def to_samples(time_us: NDArray[np.int64]) -> NDArray[np.int64]:
    """Convert microseconds to the nearest sample index at `SAMPLE_RATE`."""
    return (time_us * SAMPLE_RATE + MICROSECONDS // 2) // MICROSECONDS


class SampleBuffer(Protocol):
    """A sliceable sequence of 16-bit audio samples."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> NDArray[np.int16]: ...


@dataclass(frozen=True)
class AudioTrack:
    """Decoded audio aligned to a `Timeline`. `counts` has the samples dropped or padded."""

    decoded: SampleBuffer
    segments: list[tuple[int, int, int]]  # (start on the timeline, start in `decoded`, length)
    counts: Counter[str]

    @property
    def has_signal(self) -> bool:
        """Whether any sample is non-zero."""
        chunk_starts = range(0, len(self.decoded), SAMPLE_RATE)
        return any(self.decoded[start : start + SAMPLE_RATE].any() for start in chunk_starts)

    def read_samples(self, start: int, stop: int) -> NDArray[np.int16]:
        """Return samples `start` to `stop` of the timeline, with zeros where there is no audio."""
        samples = np.zeros(stop - start, np.int16)
        for segment_start, source_start, length in self.segments:
            first, last = max(segment_start, start), min(segment_start + length, stop)
            if first < last:
                shift = source_start - segment_start
                samples[first - start : last - start] = self.decoded[first + shift : last + shift]
        return samples


def align_audio(
    decoded: SampleBuffer,
    packet_times: NDArray[np.int64],
    packet_lengths: NDArray[np.int64],
    timeline: Timeline,
) -> AudioTrack:
    """Position each packet of `decoded` on `timeline` by its timestamp.

    `packet_times` and `packet_lengths` are in samples, and the times are on the container's clock.
    """
    source_offsets = np.concatenate([[0], np.cumsum(packet_lengths)])
    shifts = packet_times - to_samples(np.array(timeline.first_frame_us)) - source_offsets[:-1]
    sample_count = int(timeline.sample_bounds[-1])

    run_starts = [0] if len(shifts) else []
    for packet in range(1, len(shifts)):
        shift = shifts[run_starts[-1]]
        if abs(shifts[packet] - shift) > _MAX_JITTER_SAMPLES:
            next_shifts = shifts[packet : packet + _MIN_GAP_PACKETS]
            if (np.abs(next_shifts - shift) > _MAX_JITTER_SAMPLES).all():
                run_starts.append(packet)

    segments: list[tuple[int, int, int]] = []
    counts: Counter[str] = Counter()
    filled_end = 0
    for first, stop in pairwise([*run_starts, len(shifts)]):
        shift = int(shifts[first])
        start, end = int(source_offsets[first]) + shift, int(source_offsets[stop]) + shift
        counts["dropped_before_first_frame"] += max(0, min(end, 0) - start)
        counts["dropped_after_last_frame"] += max(0, end - max(start, sample_count))
        start, end = max(start, 0), min(end, sample_count)
        counts["dropped_overlapping"] += max(0, min(end, filled_end) - start)
        start = max(start, filled_end)
        if start < end:
            counts["padded_in_gaps" if segments else "padded_at_start"] += start - filled_end
            segments.append((start, start - shift, end - start))
            filled_end = end
    counts["padded_at_end"] += sample_count - filled_end
    return AudioTrack(decoded, segments, +counts)
