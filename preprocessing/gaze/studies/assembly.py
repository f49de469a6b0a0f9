"""Assembly of a video's presentations into one table, in the video's time and pixels."""

import statistics
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path

import polars as pl

from avgaze.config.gaze_declaration import GazeDeclaration
from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.gaze.presentations.geometry import PixelTransform, build_pixel_transform
from avgaze.preprocessing.gaze.presentations.repeated_viewings import label_viewings
from avgaze.preprocessing.gaze.presentations.segmentation import Presentation
from avgaze.preprocessing.gaze.recording import (
    MS_PER_UNIT,
    FloatPair,
    format_option,
    make_drop_reason_column,
)
from avgaze.preprocessing.gaze.studies.inference import uses_frames
from avgaze.preprocessing.gaze.studies.study import format_frequent_messages

VideoSizeGetter = Callable[[str], FloatPair]  # Returns a video's display width and height.


def get_presentation_transform(
    video: str,
    presentation: Presentation,
    declaration: GazeDeclaration,
    get_video_size: VideoSizeGetter,
) -> PixelTransform:
    """Return the transform from the coordinates of `presentation` to the pixels of `video`."""
    subject, space = f"{presentation.recording.path}, on {video}", presentation.recording.space
    return build_pixel_transform(
        subject, space, declaration, presentation.logged_rectangle, partial(get_video_size, video)
    )


def assemble_video_rows(
    video: str,
    presentations: Sequence[Presentation],
    declaration: GazeDeclaration,
    get_video_size: VideoSizeGetter,
    unusable_paths: Collection[Path] = (),
) -> pl.DataFrame:
    """Return `VideoGaze.rows` for `video`.

    The column `presentation` is an index into `presentations`. Rows from `unusable_paths` get the
    drop reason `unusable_file`.
    """
    make_timing_columns = (
        _make_frame_columns if declaration.clock == "frame" else _make_time_columns
    )
    tables = []
    for index, presentation in enumerate(presentations):
        if presentation.recording.path in unusable_paths:
            tables.append(
                _mark_unusable(presentation, declaration).with_columns(_make_index_column(index))
            )
            continue
        transform = get_presentation_transform(video, presentation, declaration, get_video_size)
        is_zero = (pl.col("x") == 0) & (pl.col("y") == 0)
        is_valid = ~is_zero if is_lost_at_zero(presentation, declaration) else pl.lit(True)
        tables.append(
            presentation.rows.select(
                "observer",
                "drop_reason",
                x=pl.when(is_valid).then(transform.x),
                y=pl.when(is_valid).then(transform.y),
                **make_timing_columns(presentation, declaration),
            ).with_columns(_make_index_column(index))
        )
    return pl.concat(label_viewings(tables, presentations), how="diagonal_relaxed")


def is_lost_at_zero(presentation: Presentation, declaration: GazeDeclaration) -> bool:
    """Return whether the position (0, 0) denotes a lost sample in `presentation`.

    Many trackers write it for one, and real gaze is never exactly at a corner.
    """
    if declaration.lost_at_zero is None:
        return presentation.recording.space.origin != "centre"
    return declaration.lost_at_zero


def _make_index_column(index: int) -> pl.Expr:
    return pl.lit(index, pl.UInt32).alias("presentation")


def _mark_unusable(presentation: Presentation, declaration: GazeDeclaration) -> pl.DataFrame:
    """Return the rows with null times and positions, so that they are counted as dropped."""
    null = pl.lit(None, pl.Float64)
    timing_columns = ["frame"] if declaration.clock == "frame" else ["time_ms", "duration_ms"]
    return presentation.rows.select("observer").with_columns(
        make_drop_reason_column({"unusable_file": pl.lit(True)}),
        *(null.alias(name) for name in ("x", "y", *timing_columns)),
    )


def _make_frame_columns(
    presentation: Presentation, declaration: GazeDeclaration
) -> dict[str, pl.Expr]:
    columns, path = presentation.rows.columns, presentation.recording.path
    if "frame" not in columns:
        expected = "a column `frame` or frame messages, because `gaze.clock` is `frame`"
        fix = f"pass {format_option('clock', 'picture')}"
        raise AvgazeError(path, expected, "only timestamps", fix)
    first_frame = (
        presentation.first_frame if declaration.first_frame is None else declaration.first_frame
    )
    frame_columns = {"frame": pl.col("frame") - (first_frame or 0)}
    if "last_frame" in columns:
        frame_columns["last_frame"] = pl.col("last_frame") - (first_frame or 0)
    elif presentation.rows.select((_make_duration_column(presentation, 1) > 0).any()).item():
        raise AvgazeError(
            path,
            "one row for each frame, because `gaze.clock` is `frame`",
            "fixations with durations",
            "put each fixation's start time in a column time_ms and declare `gaze.clock: picture`; "
            "or, if each frame has its own row, remove the column duration_ms",
        )
    return frame_columns


def _make_time_columns(
    presentation: Presentation, declaration: GazeDeclaration
) -> dict[str, pl.Expr]:
    recording = presentation.recording
    if "time" not in presentation.rows.columns:
        expected = f"a column time_ms, because `gaze.clock` is `{declaration.clock}`"
        fix = f"pass {format_option('clock', 'frame')}, or name the times with --columns time=NAME"
        raise AvgazeError(recording.path, expected, "only frame numbers", fix)
    if presentation.onset is None:
        fixes = [
            f"pass {format_option('onset', 'first-sample')} if each trial starts with the video, "
            "or --onset time-zero if time 0 is the start of the video"
        ]
        actual = "no onset message"
        if recording.messages.height:
            actual = f"no unambiguous onset message; {format_frequent_messages(recording)}"
            fixes.insert(0, f"name the message with {format_option('messages.onset', 'TEXT')}")
        if "frame" in presentation.rows.columns and not uses_frames(presentation):
            fixes.insert(0, "add each fixation's last frame, as in VIDEO_FRAME_INDEX_END")
        raise AvgazeError(
            f"{recording.path} {presentation.trial and f'trial {presentation.trial}'}".strip(),
            "the video's onset, which is the time at which playback began",
            actual,
            "; or ".join(fixes),
        )
    if not (unit := recording.time_unit or declaration.time_unit):
        column = recording.columns["time"]
        actual = f"the column {column!r}, whose name and values do not determine a unit"
        fix = f"pass {format_option('time_unit', 's, ms, us or ns')}"
        raise AvgazeError(recording.path, "the unit of the timestamps", actual, fix)
    return {
        "time_ms": (pl.col("time") - presentation.onset) * MS_PER_UNIT[unit],
        "duration_ms": _make_duration_column(presentation, MS_PER_UNIT[unit]),
    }


def _make_duration_column(presentation: Presentation, ms_per_unit: float) -> pl.Expr:
    if "duration_ms" in presentation.rows.columns:
        return pl.col("duration_ms")
    if {"time", "end"} <= set(presentation.rows.columns):
        return (pl.col("end") - pl.col("time")) * ms_per_unit
    return pl.lit(0.0)


def compute_sigma(
    video: str,
    presentations: Sequence[Presentation],
    degrees: float,
    declaration: GazeDeclaration,
    get_video_size: VideoSizeGetter,
) -> float | None:
    """Return `degrees` as a fraction of the video's width, or None if a file has no scale."""
    fractions = [
        get_presentation_transform(
            video, presentation, declaration, get_video_size
        ).convert_degrees_to_width_fraction(degrees)
        for presentation in presentations
    ]
    if None in fractions:
        return None
    return round(statistics.median(filter(None, fractions)), 5)
