"""Tracker-specific rules that depend on a table's rows or on the export's other files."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from avgaze.core.errors import AvgazeError, format_list
from avgaze.preprocessing.gaze.recording import RECTANGLE_COLUMNS, CoordinateSpace, GazeRecording
from avgaze.preprocessing.gaze.tabular.column_names import normalize_column_name
from avgaze.preprocessing.gaze.tabular.columns import read_columns
from avgaze.preprocessing.gaze.tabular.raw_files import decode_prefix, read_file_prefix
from avgaze.preprocessing.gaze.tabular.reader import find_tables
from avgaze.preprocessing.sources.path_patterns import PUPIL_EXPORT_INFO, PUPIL_FRAMES

# Frames outside any video, for a fixation that starts before playback or ends after it.
_BEFORE_FIRST_FRAME, _AFTER_LAST_FRAME = -1, 2**31
_MAX_GAZEPOINT_START_S = 5

c = pl.col


def adjust_data_viewer_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Complete the start times, trials, frames and videos of a Data Viewer report.

    Without TRIAL_INDEX, a new trial starts wherever the clock restarts.
    """
    if "time" not in rows.columns and {"end", "duration"} <= set(rows.columns):
        rows = rows.with_columns(time=c("end") - c("duration"))
    if "duration" in rows.columns:
        rows = rows.drop("end", strict=False)
    if "trial" not in rows.columns:
        clock = c("time") if "time" in rows.columns else pl.coalesce(c("^(last_)?frame$"))
        trial_number = (clock.forward_fill().diff() < 0).fill_null(False).cum_sum() + 1
        by_observer = trial_number.over("observer") if "observer" in rows.columns else trial_number
        rows = rows.with_columns(trial=by_observer.cast(pl.String))
    if {"video", "last_video"} <= set(rows.columns):
        rows = _split_at_video_change(rows)
    if {"frame", "last_frame"} <= set(rows.columns):
        is_on_video = c("frame").is_not_null() | c("last_frame").is_not_null()
        rows = rows.with_columns(
            pl.when(is_on_video).then(c("frame").fill_null(_BEFORE_FIRST_FRAME)),
            pl.when(is_on_video).then(c("last_frame").fill_null(_AFTER_LAST_FRAME)),
        )
        if "video" in rows.columns:  # A report may have VIDEO_NAME_START alone.
            next_video = c("video").shift(-1).over(c("^(observer|trial)$"))
            at_onset = pl.when(c("frame") == _BEFORE_FIRST_FRAME).then(next_video)
            rows = rows.with_columns(pl.coalesce("video", at_onset))
    return rows


def _split_at_video_change(rows: pl.DataFrame) -> pl.DataFrame:
    """Split each fixation that starts in one video and ends in the next into two rows."""
    rows = rows.with_columns(pl.coalesce("video", "last_video"))
    is_split = (c("video") != c("last_video")).fill_null(False)
    if not ({"frame", "last_frame"} <= set(rows.columns) and rows.select(is_split.any()).item()):
        return rows
    first = rows.with_columns(pl.when(~is_split).then("last_frame"))
    second = rows.filter(is_split).with_columns(video="last_video", frame=None)
    return pl.concat([first, second], how="vertical_relaxed").sort("line", maintain_order=True)


def infer_first_frame(_path: Path, rows: pl.DataFrame) -> dict[str, Any]:
    """Infer whether Data Viewer's frame numbers, which the experiment sets, start at 0 or 1."""
    for first_frame in (0, 1):
        if rows.select(pl.any_horizontal(c("^(last_)?frame$") == first_frame, False).any()).item():
            return {"first_frame": first_frame}
    return {}


def adjust_gazepoint_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Use the fixation columns if `rows` come from Gazepoint's fixation export.

    The sample export has the same columns, but repeats each fixation in many rows.
    """
    if not {"fix_x", "fix_y", "fix_start", "fix_duration"} <= set(rows.columns):
        return rows
    fixation = pl.struct(c("^(video|fix_id|fix_start)$"))
    if "time" in rows.columns and len(rows.select(fixation.rle())) < rows.height:
        return rows
    ends = c("fix_start") + c("fix_duration")
    return rows.with_columns(
        x="fix_x", y="fix_y", time="fix_start", end=ends, has_position=1, blink=0
    )


def infer_gazepoint_onset(_path: Path, rows: pl.DataFrame) -> dict[str, Any]:
    """Infer from Gazepoint's clock how video onsets are located.

    Gazepoint Analysis restarts the clock for each media item, whereas the API's clock is
    continuous.
    """
    if "video" not in rows.columns or not rows["time"].count():
        return {}
    intervals = rows.group_by(c("video").rle_id(), maintain_order=True).agg(
        start=c("time").min(), stop=c("time").max()
    )
    restarts = (c("start") <= c("stop").shift()).any() | (pl.len() == 1)
    if intervals.select(restarts & (c("start").min() <= _MAX_GAZEPOINT_START_S)).item():
        return {"onset": "time_zero"}
    # On a continuous clock the first sample marks the onset, but the first fixation does not.
    return {"onset": None} if "end" in rows.columns else {}


def infer_tobii_screen(path: Path, rows: pl.DataFrame) -> dict[str, Any]:
    """Take the screen size from the Recording resolution columns of a Pro Lab export."""
    if not {"screen_width", "screen_height"} <= set(rows.columns):
        return {}
    sizes = rows.select("screen_width", "screen_height").drop_nulls().unique().sort(pl.all()).rows()
    if len(sizes) == 1:
        return {"space": CoordinateSpace(on_screen=True, units="pixels", screen=sizes[0])}
    if sizes and not set(RECTANGLE_COLUMNS) <= set(rows.columns):
        actual = format_list(f"{width:g}x{height:g}" for width, height in sizes)
        fix = "export each recording to a separate file"
        raise AvgazeError(path, "the same Recording resolution in all rows", actual, fix)
    return {}


def apply_export_range(recording: GazeRecording, source_paths: Collection[Path]) -> GazeRecording:
    """Record which frames a Pupil Player export covers.

    Pupil Player trims the exported video, but keeps the frame indices of the whole recording.
    """
    path = recording.path.with_name(PUPIL_EXPORT_INFO)
    if path not in source_paths:
        indices = recording.rows.select("^(last_)?frame$").unpivot()["value"].drop_nulls().sort()
        bounds = (indices[0], indices[-1]) if len(indices) else None
        return replace(recording, frame_range=bounds)
    text = decode_prefix(read_file_prefix(path))
    if not (match := re.search(r"(?i)Frame Index Range\W+(\d{1,9})\s*-\s*(\d{1,9})", text)):
        expected = "a row such as 'Frame Index Range:,0 - 749'"
        actual = f"a file without this row, which starts with {text[:60]!r}"
        raise AvgazeError(path, expected, actual, "export the recording again")
    first, last = map(int, match.groups())
    return replace(recording, first_frame=first, frame_range=(first, last))


def add_scene_frames(recording: GazeRecording, source_paths: Collection[Path]) -> GazeRecording:
    """Add a frame message for each timestamp in Pupil Cloud's file of scene video frames."""
    path = recording.path.with_name(PUPIL_FRAMES)
    if path not in source_paths:
        return recording
    prefix = read_file_prefix(path)
    tables = find_tables(
        path, prefix, lambda header: "timestamp_ns" in map(normalize_column_name, header)
    )
    if not tables:
        actual = f"a file that starts with {decode_prefix(prefix)[:60]!r}"
        raise AvgazeError(path, "a column `timestamp [ns]`", actual, "export the recording again")
    index = list(map(normalize_column_name, tables[0].header)).index("timestamp_ns")
    frames = read_columns(tables[0], texts={}, numbers={"time": index})
    messages = frames.select("time", text=pl.int_range(pl.len()).cast(pl.String))
    return replace(recording, messages=messages, message_patterns={"frame": r"(?P<frame>\d+)"})
