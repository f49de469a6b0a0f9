"""Validation of the frame numbers in a tracker's export against the video's frame count."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import polars as pl

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.gaze.presentations.segmentation import Presentation
from avgaze.preprocessing.gaze.presentations.video_length import get_frame_count
from avgaze.preprocessing.gaze.recording import format_option
from avgaze.preprocessing.gaze.studies.inference import (
    HeadersByVideo,
    PresentationsByVideo,
    iter_presentations,
    make_frame_base_error,
)

_MIN_ROWS_AT_FRAME_ONE = 3


def apply_export_frames(
    by_video: PresentationsByVideo, headers: HeadersByVideo
) -> PresentationsByVideo:
    """Return `by_video` with `first_frame` set for trimmed exports.

    Raise if it is ambiguous whether an export counts frames from 0 or from 1.
    """
    frame_counts = {video: get_frame_count(header) for video, header in headers.items()}
    _check_data_viewer(by_video, frame_counts)
    for video, presentation in iter_presentations(by_video):
        _check_frame_messages(presentation, frame_counts.get(video, 0))
    return {
        video: [
            _apply_frame_range(presentation, frame_counts.get(video, 0))
            for presentation in presentations
        ]
        for video, presentations in by_video.items()
    }


def _check_frame_messages(presentation: Presentation, frame_count: int) -> None:
    """Raise if the frame messages include both 0 and `frame_count`.

    Some scripts send frame 0 until playback starts, and then count from 1.
    """
    is_zero_based = presentation.timing_source == "frame messages" and presentation.first_frame == 0
    if is_zero_based and frame_count and presentation.rows["frame"].max() == frame_count:
        raise AvgazeError(
            presentation.recording.path,
            f"frame messages from 0 to {frame_count - 1:,}, or from 1 to {frame_count:,}",
            f"messages for both 0 and {frame_count:,}",
            f"pass {format_option('first_frame', '0 or 1')}",
        )


def _apply_frame_range(presentation: Presentation, frame_count: int) -> Presentation:
    """Set `first_frame` by whether the video covers the whole recording or the exported range."""
    if not (frame_count and presentation.recording.frame_range):
        return presentation
    first, last = presentation.recording.frame_range
    if frame_count == last - first + 1:
        return replace(presentation, first_frame=first)
    if frame_count > last or not first:
        return replace(presentation, first_frame=0)
    if presentation.first_frame and abs(frame_count - (last - first + 1)) == 1:
        return presentation
    raise AvgazeError(
        presentation.recording.path,
        f"the whole world video, or the exported video with {last - first + 1:,} frames",
        f"gaze for frames {first:,} to {last:,}, and a video of {frame_count:,} frames",
        f"pass the index of the video's first frame as {format_option('first_frame', 'N')}",
    )


def _check_data_viewer(by_video: PresentationsByVideo, frame_counts: dict[str, int]) -> None:
    """Raise if the videos or other reports contradict that a report without frame 0 is 1-based."""
    counts: dict[Path, list[pl.DataFrame]] = defaultdict(list)
    has_zero_based_report = False
    for video, presentation in iter_presentations(by_video):
        rows, frame_count = presentation.rows, frame_counts.get(video) or -1
        if (
            not presentation.recording.format.startswith("Data Viewer")
            or "frame" not in rows.columns
        ):
            continue
        has_zero_based_report |= presentation.first_frame == 0
        last_frame = pl.col("last_frame" if "last_frame" in rows.columns else "frame")
        if presentation.first_frame == 1:
            counts[presentation.recording.path].append(
                rows.select(
                    at_one=(pl.col("frame") == 1).sum(),
                    before_count=(last_frame == frame_count - 1).sum(),
                    at_count=(last_frame == frame_count).sum(),
                )
            )
    for path, parts in counts.items():
        first_frame_rows, penultimate_frame_rows, last_frame_rows = pl.concat(parts).sum().row(0)
        is_contradicted = penultimate_frame_rows or has_zero_based_report
        if is_contradicted and not last_frame_rows and first_frame_rows < _MIN_ROWS_AT_FRAME_ONE:
            raise make_frame_base_error(path, has_both_ends=False)
