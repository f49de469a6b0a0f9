"""Visual fingerprints: a 16x16 grayscale thumbnail for every 0.2 s of a video."""

from collections.abc import Callable

import cv2
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

FINGERPRINTS_FILE = "fingerprints.parquet"
THUMBNAIL_SIDE = 16
SAMPLES_PER_S = 5
_FRAMES_PER_SAMPLE = 2  # With a single frame, fast motion differs in a trimmed duplicate.
_BAR_DETECTION_FRAMES = 5
_MAX_BLACK_LEVEL = 32  # Allows for black bars in a brightened video.
_MIN_CONTENT_FRACTION = 0.3  # Of a pixel row or column. A logo on a black bar covers less.
_MAX_BAR_FRACTION = 0.36  # A portrait phone video in a 16:9 frame has bars of 0.34.

Fingerprint = NDArray[np.uint8]  # (sample, THUMBNAIL_SIDE, THUMBNAIL_SIDE)
FrameReader = Callable[[int, int], NDArray[np.uint8]]  # Takes a frame index and `imdecode` flags.


def compute_fingerprint(times_s: NDArray[np.float64], read_frame: FrameReader) -> Fingerprint:
    """Return the fingerprint of a video whose frames start at `times_s`."""
    tick_count = _FRAMES_PER_SAMPLE * (int(times_s[-1] * SAMPLES_PER_S) + 1)
    # The 2 ms offset keeps timestamp rounding from changing which frame is selected.
    ticks_s = np.arange(tick_count) / (_FRAMES_PER_SAMPLE * SAMPLES_PER_S) + 0.002
    displayed_frames = np.searchsorted(times_s, ticks_s, side="right") - 1
    frames, unique_indices = np.unique(displayed_frames, return_inverse=True)
    flags = cv2.IMREAD_REDUCED_GRAYSCALE_2 | cv2.IMREAD_IGNORE_ORIENTATION
    probe_indices = np.linspace(0, len(frames), 2 * _BAR_DETECTION_FRAMES + 1)[1::2].astype(int)
    probed_images = {frame: read_frame(frame, flags) for frame in frames[probe_indices].tolist()}
    is_bright = np.array(list(probed_images.values())) > _MAX_BLACK_LEVEL
    content_region = (
        _find_content_range(is_bright.mean(axis=2)),
        _find_content_range(is_bright.mean(axis=1)),
    )
    images = (
        probed_images[frame] if frame in probed_images else read_frame(frame, flags)
        for frame in frames.tolist()
    )
    size = THUMBNAIL_SIDE, THUMBNAIL_SIDE
    thumbnails = np.array(
        [cv2.resize(image[content_region], size, interpolation=cv2.INTER_AREA) for image in images]
    )
    sums = thumbnails[unique_indices.reshape(-1, _FRAMES_PER_SAMPLE)].sum(axis=1, dtype=np.uint16)
    return np.asarray(sums // _FRAMES_PER_SAMPLE, np.uint8)


def _find_content_range(bright_fractions: NDArray[np.float64]) -> slice:
    """Return the rows or columns between the black bars, from a (frame, line) array.

    Bars are assumed to be symmetric, which distinguishes them from a dark sky or floor.
    """
    is_content = bright_fractions.max(axis=0) > _MIN_CONTENT_FRACTION * bright_fractions.max()
    bar_width = int((is_content | is_content[::-1]).argmax())
    if bar_width > _MAX_BAR_FRACTION * len(is_content):
        return slice(None)
    return slice(bar_width, len(is_content) - bar_width)


def build_fingerprint_table(video: str, fingerprint: Fingerprint) -> pa.Table:
    """Return the row of `FINGERPRINTS_FILE` for `video`."""
    return pa.table({"video": [video], "pictures": [fingerprint.tobytes()]})


def read_fingerprints(table: pa.Table) -> dict[str, Fingerprint]:
    """Return the fingerprint of each video in a table of `FINGERPRINTS_FILE`."""
    shape = -1, THUMBNAIL_SIDE, THUMBNAIL_SIDE
    return {
        row["video"]: np.frombuffer(row["pictures"], np.uint8).reshape(shape)
        for row in table.to_pylist()
    }
