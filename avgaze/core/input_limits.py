"""Upper limits on input sizes, which keep a corrupt file from exhausting memory or time.

docs/reference/limits.md compares them with typical inputs.
"""

from typing import NamedTuple

from avgaze.core.errors import AvgazeError


class InputLimit(NamedTuple):
    """An upper limit, with the unit and the fix that its error message states."""

    maximum: int
    unit: str
    fix: str

    def check_value(self, subject: object, actual: float) -> None:
        """Raise an error about `subject` if `actual` exceeds the maximum."""
        if actual > self.maximum:
            raise self.make_error(subject, f"{round(actual):,}" if actual < 1e18 else "over 10^18")

    def make_error(self, subject: object, actual: str = "") -> AvgazeError:
        """Return the error for exceeding this limit. Omit `actual` if the value is unknown."""
        actual = actual or f"more than {self.maximum:,}; reading stopped at the limit"
        return AvgazeError(str(subject), f"at most {self.maximum:,} {self.unit}", actual, self.fix)


MAX_IMAGE_SIDE = InputLimit(16_384, "pixels in width and height", "reduce the resolution")
MAX_VIDEO_SECONDS = InputLimit(
    24 * 3600, "seconds of video", "split the video, or correct its frame rate"
)
MAX_VIDEO_FRAMES = InputLimit(5_000_000, "frames in one video", "split the video")
MAX_GAZE_ROWS = InputLimit(500_000_000, "rows in one file", "split it into one file per video")
MAX_GAZE_POINTS = InputLimit(
    200_000_000,
    "frames in total across one video's fixations",
    "check the time unit of the fixation durations",
)
MAX_SMALL_FILE_BYTES = InputLimit(
    256_000_000,
    "bytes in the file of one frame, map or observer",
    "download the file again, or reduce its size",
)
MAX_YAML_VALUES = InputLimit(1_000_000, "values after expanding YAML aliases", "use fewer aliases")
MAX_YAML_BYTES = InputLimit(20_000_000, "bytes of YAML", "check that the path names the right file")
# Gaze data compresses about 10:1 and images barely at all. Only constant data reaches 1000:1.
MAX_EXPANSION_RATIO, _MIN_EXPANSION_LIMIT_BYTES = 500, 1_000_000_000


def get_expansion_limit(compressed_bytes: int) -> InputLimit:
    """Return the limit on the uncompressed size of a file of `compressed_bytes` bytes.

    It applies to archives, gzipped tables, workbooks and MATLAB files.
    """
    maximum = max(_MIN_EXPANSION_LIMIT_BYTES, MAX_EXPANSION_RATIO * compressed_bytes)
    fix = (
        "download or copy the file again; if it is intact, extract it manually and use the contents"
    )
    return InputLimit(maximum, f"bytes unpacked from a file of {compressed_bytes:,} bytes", fix)


def check_video_length(subject: object, frame_count: int, duration_s: float) -> None:
    """Raise if a video has too many frames or too long a duration."""
    MAX_VIDEO_FRAMES.check_value(subject, frame_count)
    MAX_VIDEO_SECONDS.check_value(subject, duration_s)
