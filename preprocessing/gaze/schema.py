"""The data types that gaze readers return, before gaze is aligned to video frames."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import polars as pl

from avgaze.config.gaze_declaration import GazeClock
from avgaze.preprocessing.media.probe import VideoHeader

# An interpretation of the coordinates is accepted if at least this fraction is inside the frame.
MIN_ON_FRAME_FRACTION = 0.75
# Larger than any real position or time. Trackers write 3.4e38 or inf for a missing value.
MAX_VALID_MAGNITUDE = 1e30
UNKNOWN_FORMAT_FIX = (
    "fetch the file again; if the error persists, this version of the format is not supported"
)


@dataclass(frozen=True)
class VideoExpectations:
    """The properties that a gaze file states for a video. Ingest checks the video against them."""

    frame_count: int | None = None
    width: int | None = None
    height: int | None = None
    tolerance_frames: int = 2
    recorded_s: float | None = None  # The duration of the gaze recordings.
    fps: float | None = None
    # Positions are fractions of the frame size, so a rescaled video is acceptable.
    is_normalized: bool = False


@dataclass(frozen=True)
class GazeFile:
    """The contents of one file that holds the gaze of all videos.

    `rows` has the string columns `video` and `observer`, and `x` and `y` in video pixels (or in
    fractions, see `VideoExpectations.is_normalized`). It also has either `frame` and optionally
    `last_frame`, or `time_ms` and `duration_ms` (0 for a raw sample). Missing values are null. The
    optional column `drop_reason` gives the reason to drop a row.
    """

    rows: pl.DataFrame
    expectations: dict[str, VideoExpectations] = field(default_factory=dict)
    # Properties of the format that were inferred from the data, for the manifest and the summary.
    interpretations: dict[str, str] = field(default_factory=dict)
    unpresented_videos: tuple[str, ...] = ()  # Videos that these observers did not see.


@dataclass(frozen=True)
class VideoGaze:
    """The gaze of one video. `rows` is as in `GazeFile`, without the column `video`."""

    rows: pl.DataFrame
    expectations: VideoExpectations
    clock: GazeClock | None = None  # Set by a reader that infers it.
    video_header: VideoHeader | None = None  # Set by a reader that probes the video.


class GazeSource(NamedTuple):
    """The row range of a gaze file that holds one presentation of a video."""

    file: str  # The input name in the receipt.
    path: Path
    first_row: int | None
    last_row: int | None


@dataclass(frozen=True, kw_only=True)
class SharedGaze:
    """The contents of the gaze files that all videos share, grouped by video.

    It is empty for a source that has separate gaze files for each video.
    """

    videos: dict[str, VideoGaze] = field(default_factory=dict)  # Only the videos to ingest.
    skipped_row_counts: dict[str, int] = field(default_factory=dict)  # By video not ingested.
    unnamed_row_count: int = 0  # Rows that name no video.
    interpretations: dict[str, str] = field(default_factory=dict)
    unpresented_videos: tuple[str, ...] = ()
    sigmas: dict[str, float] = field(default_factory=dict)  # By video, if declared in degrees.
    # By video. The column `presentation` of its rows is an index into the list.
    sources: dict[str, list[GazeSource]] = field(default_factory=dict)
    skipped_file_count: int = 0
    # The description of gaze outside the frame that `accept_findings: [outside]` accepted.
    accepted_outside_message: str | None = None


def compute_on_frame_fraction(rows: pl.DataFrame) -> float:
    """Return the fraction of the non-null normalized positions in `rows` that are in the frame."""
    positions = rows.select("x", "y").drop_nulls()
    return float(positions.select(pl.all_horizontal(pl.all().is_between(0, 1)).mean()).item() or 0)
