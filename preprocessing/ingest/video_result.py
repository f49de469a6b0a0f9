"""The result of ingesting one video, as the task cache stores it."""

from typing import NotRequired, TypedDict

from avgaze.artifacts.schemas import VideoRecord


class VideoRow(TypedDict):
    """A video's row of videos.parquet, which `StoredVideo` reads."""

    video: str
    n_frames: int
    fps: float
    width: int
    height: int
    has_audio: bool
    shards: list[str]
    duration_s: float
    first_frame_s: float
    stored_width: int
    stored_height: int
    frames_sha256: str


class VideoResult(TypedDict):
    """The result of one video's task, which the task cache stores as JSON."""

    row: VideoRow
    counts: VideoRecord
    # Row counts by outcome, for each index into the video's `SharedGaze.sources`.
    gaze_rows_by_presentation: dict[str, dict[str, int]]
    # The digest of what the frames, audio and maps depend on, which excludes the gaze.
    media_digest: NotRequired[str]
