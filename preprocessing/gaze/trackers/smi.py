"""Parser for SMI's sample exports (IDF Converter, BeGaze) and event exports."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from avgaze.core.errors import AvgazeError, format_list
from avgaze.preprocessing.gaze.dialects.column_mapping import read_table
from avgaze.preprocessing.gaze.dialects.dialect import ColumnOverrides, Dialect
from avgaze.preprocessing.gaze.eyes import is_redundant_fixation, merge_eyes
from avgaze.preprocessing.gaze.recording import (
    EMPTY_MESSAGES,
    CoordinateSpace,
    FloatPair,
    GazeRecording,
)
from avgaze.preprocessing.gaze.tabular.column_names import normalize_column_name
from avgaze.preprocessing.gaze.tabular.columns import read_columns
from avgaze.preprocessing.gaze.tabular.delimited import find_header, read_lines
from avgaze.preprocessing.gaze.tabular.table import build_table_from_lines
from avgaze.preprocessing.gaze.trackers.tracker_file import TrackerFile
from avgaze.preprocessing.media.video_formats import is_video_file

_TEXT = pl.col("text")
_FIXATION_HEADER_TITLE = "Table Header for Fixations"
_MIN_SAMPLE_INTERVAL_US = 200  # SMI's fastest tracker samples every 800 microseconds.
# The tracker's filter decays to zero when gaze is lost, and one axis can reach zero first.
_IS_LOST = (pl.col("x") == 0) | (pl.col("y") == 0)
_EVENT_DIALECT = Dialect(
    name="SMI events",
    columns={
        "eye": "event_type",
        "trial": "trial",
        "time": "start",
        "end": "end",
        "x": "location_x",
        "y": "location_y",
    },
    required_roles=("eye", "time", "end", "x", "y"),
    space=CoordinateSpace(on_screen=True, units="pixels"),
    time_unit="us",
    lost_conditions={"": _IS_LOST},
    drop_conditions={"other_eye": pl.col("is_other_eye")},
    adjust_rows=lambda rows: rows.with_columns(
        is_other_eye=is_redundant_fixation(rows.with_columns(pl.when(~_IS_LOST).then("x")), "us")
    ),
    # SMI sends each stimulus's file name as a message.
    message_patterns={"onset": r"^(?P<video>\S.*\.[a-z][a-z0-9]{1,3})$"},
)


def _make_sample_dialect(eye: str) -> Dialect:
    """Return the dialect of one eye's sample columns. `eye` is "l", "r", or "b" for both."""
    event = pl.col("event").cast(pl.String).str.to_lowercase()
    return Dialect(
        name="SMI samples",
        columns={
            "observer": "observer|subject|participant",
            "video": ["video", "stimulus"],
            "trial": "trial",
            "time": "time",
            "x": f"{eye}_por_x(_px)?",
            "y": f"{eye}_por_y(_px)?",
            "event": [f"{eye}_event_info", "b_event_info", "event_info"],
        },
        space=_EVENT_DIALECT.space,
        time_unit="us",
        lost_conditions=_EVENT_DIALECT.lost_conditions,
        drop_conditions={"blink": event == "blink", "saccade": event == "saccade"},
        message_patterns=_EVENT_DIALECT.message_patterns,
    )


def _find_eyes(header: Sequence[str]) -> list[str]:
    """Return the eye prefixes of the position columns, preferring "l" and "r" to "b"."""
    names = [normalize_column_name(name).removesuffix("_px") for name in header]
    eyes = [eye for eye in "lrb" if f"{eye}_por_x" in names and "time" in names]
    return [eye for eye in eyes if eye != "b"] or eyes


def _is_event_header(header: Sequence[str]) -> bool:
    names = list(map(normalize_column_name, header))
    return all(
        _EVENT_DIALECT.find_candidates(role, names) for role in _EVENT_DIALECT.required_roles
    )


def _is_header(header: Sequence[str]) -> bool:
    return bool(_find_eyes(header)) or _is_event_header(header)


def is_smi(file: TrackerFile) -> bool:
    """Return whether `file` is an SMI export.

    A file without SMI's preamble is read as a plain table if `column_overrides` sets `x`.
    """
    prefix = file.prefix_text
    if re.search(rf'(?m)^"?(## \[(iView|BeGaze)\]|{_FIXATION_HEADER_TITLE})', prefix):
        return True
    has_position_column = "x" not in file.column_overrides and re.search(
        r"(?i)[lrb][ _.]por[ _.]x", prefix
    )
    return bool(has_position_column and find_header(prefix.splitlines(), _is_header))


def read_smi(file: TrackerFile) -> GazeRecording:
    """Read an SMI export of samples or events."""
    path, prefix = file.path, file.prefix_text
    if not (header_match := find_header(prefix.splitlines(), _is_header)):
        expected = "columns of time and of gaze on the screen (POR, or a fixation's Location)"
        actual = "an SMI export in which no header has these columns"
        raise AvgazeError(path, expected, actual, "export the recording again with gaze positions")
    _, separator, header = header_match
    lines = read_lines(path).with_columns(_TEXT.str.replace_all('"', "", literal=True))
    read_rows = _read_events if _is_event_header(header) else _read_samples
    recording = read_rows(path, lines, header, separator, file.column_overrides)
    size_mm = _find_stated_size(prefix, r"Stimulus Dimension \[mm\]")
    distance_mm = re.search(r"Head Distance \[mm\]:\W*([1-9]\d{0,8})\b", prefix)
    return replace(
        recording,
        space=replace(
            recording.space,
            screen=_find_stated_size(prefix, "Calibration Area"),
            screen_cm=size_mm and (size_mm[0] / 10, size_mm[1] / 10),
            distance_cm=int(distance_mm[1]) / 10 if distance_mm else None,
        ),
    )


def _read_samples(
    path: Path,
    lines: pl.DataFrame,
    header: list[str],
    separator: str,
    column_overrides: ColumnOverrides,
) -> GazeRecording:
    delimiter, names = re.escape(separator), list(map(normalize_column_name, header))
    header_lines = lines.filter(_TEXT.str.contains(r"(?i)[lrb][ _.]por[ _.]x"))["line"]
    is_below_header = (pl.col("line") > header_lines.first()) & ~_TEXT.str.starts_with("##")
    lines = lines.filter(is_below_header | _TEXT.str.contains(rf"^\d+{delimiter}(SMP|MSG)"))
    is_message = _TEXT.str.contains(rf"(?i)(^|{delimiter}) *MSG *{delimiter}")
    samples = lines.filter(~is_message)
    if "type" in names and samples.height < lines.height:  # A message may continue on more lines.
        samples = samples.filter(_TEXT.str.contains(rf"(?i)\bSMP\b|^\d+{delimiter}"))
    table = build_table_from_lines(path, header, samples, _TEXT.str.split(separator))
    eyes = _find_eyes(header)[: 1 if "x" in column_overrides else None]
    for eye, role in zip(eyes, ("y", "y2"), strict=False):
        if "y" not in column_overrides and not _make_sample_dialect(eye).find_candidates(
            "y", names
        ):
            expected = f"the column {eye.upper()} POR Y [px], for `{role}`"
            actual = f"the columns {format_list(header, 40)}"
            raise AvgazeError(path, expected, actual, "export it again with both coordinates")
    recordings = [read_table(table, _make_sample_dialect(eye), column_overrides) for eye in eyes]
    recording = recordings[0]
    rows = merge_eyes([eye.rows for eye in recordings])
    columns = recording.columns | {
        role: " and ".join(eye.columns[role] for eye in recordings) for role in "xy"
    }
    unused_columns = [
        name for name in header if all(name in eye.unused_columns for eye in recordings)
    ]
    # The Stimulus column may name a screen recording or a background image instead of the video.
    if (
        "video" not in column_overrides
        and normalize_column_name(columns.get("video")) == "stimulus"
    ):
        if any(map(is_video_file, rows["video"].drop_nulls().unique())):
            recording = replace(recording, onset="first_sample")
        else:
            rows = rows.drop("video")
            unused_columns.append(columns.pop("video"))
    # A message's text starts in the first column after the time, the type and the trial.
    leading_columns = ("time", "type", "trial")
    fields = [name if name in leading_columns else "" for name in names]
    fields = fields[: max(index for index, name in enumerate(fields) if name) + 1]
    steps = rows["time"].head(10_000).diff().to_frame().filter(pl.col("time") > 0)
    is_in_us = (steps.median().item() or _MIN_SAMPLE_INTERVAL_US) >= _MIN_SAMPLE_INTERVAL_US
    return replace(
        recording,
        rows=rows,
        columns=columns,
        unused_columns=tuple(
            name for name in unused_columns if normalize_column_name(name) not in ("type", "")
        ),
        time_unit=recording.time_unit if is_in_us else None,
        messages=_read_messages(path, lines.filter(is_message), fields, separator),
    )


def _read_events(
    path: Path,
    lines: pl.DataFrame,
    header: list[str],
    separator: str,
    column_overrides: ColumnOverrides,
) -> GazeRecording:
    cells, fields = _TEXT.str.split(separator), ["", "trial", "", "time"]
    fixations = lines.filter(_TEXT.str.contains(r"(?i)^\s*Fixation [LRB]"))
    recording = read_table(
        build_table_from_lines(path, header, fixations, cells), _EVENT_DIALECT, column_overrides
    )
    eye_events = lines.filter(_TEXT.str.contains(r"(?i)^\s*(Fixation|Saccade|Blink) [LRB]"))
    starts = read_columns(
        build_table_from_lines(path, fields, eye_events, cells),
        texts={"trial": 1},
        numbers={"time": 3},
    )
    user_events = lines.filter(_TEXT.str.contains(r"(?i)^\s*UserEvent"))
    return replace(
        recording,
        messages=_read_messages(path, user_events, fields, separator),
        start_times=tuple(starts.group_by("trial").agg(pl.min("time"))["time"].drop_nulls()),
    )


def _read_messages(
    path: Path, lines: pl.DataFrame, fields: list[str], separator: str
) -> pl.DataFrame:
    """Read message `lines`. `fields` names the cells before the text.

    The text itself may contain `separator`.
    """
    if not lines.height:
        return EMPTY_MESSAGES
    cells = _TEXT.str.split(separator)
    text = cells.list.slice(len(fields)).list.join(separator).str.strip_chars(f"{separator} \t\r")
    header = [*fields, "text"]
    messages = read_columns(
        build_table_from_lines(path, header, lines, cells.list.head(len(fields)).list.concat(text)),
        texts={name: header.index(name) for name in ("trial", "text") if name in header},
        numbers={"time": header.index("time")},
    )
    return messages.with_columns(_TEXT.cast(str).str.replace(r"(?i)^# Message:\s*", ""))


def _find_stated_size(prefix: str, label_pattern: str) -> FloatPair | None:
    """Return the width and height that follow `label_pattern` in the preamble, if any."""
    match = re.search(label_pattern + r":\W*([1-9]\d{0,8})\W+([1-9]\d{0,8})\b", prefix)
    return (int(match[1]), int(match[2])) if match else None
