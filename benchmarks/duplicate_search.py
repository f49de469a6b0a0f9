"""Time the search for duplicate videos at two sizes, on correlated simulated fingerprints."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from scipy.fft import idctn
from scipy.signal import lfilter

from avgaze.preprocessing.media.fingerprint import SAMPLES_PER_S, THUMBNAIL_SIDE, Fingerprint
from avgaze.preprocessing.splits.fingerprint_matching import match_fingerprints
from benchmarks.rows import Row, measure_cpu_time, print_rows

FPS, SHOT_S = 25, 5
TOTAL_DURATION_S = 184_000  # Ten times the six benchmarks.


def simulate_fingerprint(random: np.random.Generator, duration_s: int) -> Fingerprint:
    """Return shots with a natural image's spectrum, each with changes that are smooth in time.

    Search keys of white noise would collide far less often than those of real videos.
    """
    shot_count, shot_length = duration_s // SHOT_S, SHOT_S * SAMPLES_PER_S
    frequencies = np.maximum(np.hypot(*np.indices((THUMBNAIL_SIDE, THUMBNAIL_SIDE))), 1)
    scenes = random.standard_normal((shot_count, 1, *frequencies.shape), np.float32)
    steps = random.standard_normal((shot_count, shot_length, *frequencies.shape), np.float32)
    changes = lfilter([1], [1, -0.8], steps, axis=1)
    spectra = 200 * scenes / frequencies**1.2 + 10 * changes / frequencies**0.5
    images = 128 + idctn(spectra, axes=(2, 3), norm="ortho")
    return images.clip(0, 255).astype(np.uint8).reshape(-1, *frequencies.shape)


def measure_rows(_directory: Path) -> Iterator[Row]:
    random = np.random.default_rng(0)
    for duration_s in (20, 600):
        video_count = TOTAL_DURATION_S // duration_s
        videos = [simulate_fingerprint(random, duration_s) for _ in range(video_count)]
        small_s, large_s = (
            measure_cpu_time(partial(match_fingerprints, dict(enumerate(subset))))
            for subset in (videos[: round(video_count / 10)], videos)
        )
        frame_count = video_count * duration_s * FPS
        yield Row(
            job="The search for duplicates",
            input=f"simulated, {frame_count / 1e6:.1f} million frames in videos of {duration_s} s",
            value=large_s,
            unit="CPU s",
            baseline="a tenth of the videos",
            baseline_value=small_s,
        )


if __name__ == "__main__":
    print_rows(measure_rows)
