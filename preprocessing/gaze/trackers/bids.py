"""Parser for BIDS eye tracking: `*_physio.tsv.gz`, its JSON sidecars and the run's events."""

import re
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import polars as pl

from avgaze.config.gaze_declaration import CoordinateOrigin, PositionUnit
from avgaze.core.errors import AvgazeError, format_list
from avgaze.preprocessing.gaze.dialects.column_mapping import read_table
from avgaze.preprocessing.gaze.dialects.dialect import ColumnOverrides, Dialect
from avgaze.preprocessing.gaze.eyes import align_eyes, mark_eye_events, merge_eyes
from avgaze.preprocessing.gaze.recording import (
    EMPTY_MESSAGES,
    MS_PER_UNIT,
    CoordinateSpace,
    GazeRecording,
    format_option,
)
from avgaze.preprocessing.gaze.tabular.column_names import (
    PIXEL_UNIT_PATTERN,
    get_position_unit,
    normalize_column_name,
)
from avgaze.preprocessing.gaze.tabular.columns import read_columns
from avgaze.preprocessing.gaze.tabular.delimited import scan_delimited_table
from avgaze.preprocessing.gaze.tabular.raw_files import decode_prefix, read_file_prefix
from avgaze.preprocessing.gaze.tabular.reader import find_tables
from avgaze.preprocessing.gaze.tabular.table import RawTable
from avgaze.preprocessing.gaze.trackers.bids_physioevents import SampleClock, read_physioevents
from avgaze.preprocessing.gaze.trackers.bids_sidecars import (
    EventsSidecar,
    PhysioSidecar,
    load_sidecar,
)
from avgaze.preprocessing.gaze.trackers.eyelink import (
    EYELINK_MESSAGE_PATTERNS,
    subtract_message_offsets,
)
from avgaze.preprocessing.gaze.trackers.tracker_file import TrackerFile
from avgaze.preprocessing.media.video_formats import is_video_file
from avgaze.preprocessing.sources.path_patterns import find_inherited_files

_DIALECT = Dialect(
    name="BIDS",
    columns={"time": "timestamp", "x": "x_coordinate", "y": "y_coordinate"},
    lost_conditions={"": (pl.col("x") == 0) & (pl.col("y") == 0)},
)
_ORIGINS: dict[str, CoordinateOrigin] = {
    "top_left": "top_left",
    "bottom_left": "bottom_left",
    "center_center": "centre",
    "center": "centre",
}
_MESSAGE_PATTERNS = {"onset": r"^stim_file (?P<video>.+)", "end": r"^stim_file_end (?P<video>.+)"}
_TIME = pl.col("time")
_MAX_SCREEN_DISTANCE_M = 20
_MAX_BACKWARD_STEP_MS = 1000


def read_bids(file: TrackerFile) -> GazeRecording | None:
    """Read one eye's recording, or return None for a different signal, such as the pulse."""
    path, column_overrides, source_paths = file.path, file.column_overrides, file.source_paths
    sidecar = load_sidecar(PhysioSidecar, path, ["_events.json", "_physio.json"], source_paths)
    if "x_coordinate" not in sidecar.Columns and sidecar.PhysioType != "eyetrack":
        return None
    table = _open_samples(path, sidecar, column_overrides)
    recording = read_table(table, _DIALECT, column_overrides)
    recording = replace(recording, space=_get_space(path, sidecar), time_unit="ms")
    timestamps = recording.rows["time"].drop_nulls()
    ms_per_timestamp = _infer_timestamp_unit(path, timestamps, sidecar)
    first_timestamp = timestamps[0] if len(timestamps) else 0
    rows = recording.rows.with_columns(
        time=(_TIME - first_timestamp) * ms_per_timestamp,
        observer=pl.lit(path.name.split("_")[0], pl.Categorical),
    )
    events = _read_run_events(path, source_paths)
    onset_error, start_ms = None, 1000 * (sidecar.StartTime or 0)
    if (videos := events.drop_nulls("video")).height and len(timestamps):
        length_ms = rows.select(_TIME.max()).item()
        # Some converters copy the first timestamp to StartTime, in seconds or in its original unit.
        copied_start_times = (first_timestamp, first_timestamp * ms_per_timestamp / 1000)
        if any(
            abs(start_time - start_ms / 1000) < 0.01 for start_time in copied_start_times
        ) and _is_spanned_by_events(events, length_ms, 1000 / sidecar.SamplingFrequency):
            start_ms = 0
        onset_error = _check_start_time(path, sidecar, videos, start_ms, length_ms)
    rows = rows.with_columns((_TIME + start_ms).round(3))

    times = rows.select("line", "time").drop_nulls()
    clock = SampleClock(table, times, 1000 / sidecar.SamplingFrequency, ms_per_timestamp)
    eye_events = read_physioevents(path, clock, source_paths)
    messages = eye_events.select(time="start", text="message").drop_nulls()
    if _is_eyelink(messages):
        messages = subtract_message_offsets(messages)
    if onset_error:  # The run's events still name the videos, in order.
        events = videos.with_columns(pl.lit(None, pl.Float64).alias("end"), trial_type=None)
    return replace(
        recording,
        rows=mark_eye_events(rows, eye_events),
        messages=pl.concat([_make_event_messages(events), messages]),
        message_patterns=_MESSAGE_PATTERNS if videos.height else EYELINK_MESSAGE_PATTERNS,
        has_specified_onsets=bool(videos.height),
        onset_error=onset_error,
    )


def get_run_name(file: str) -> str:
    """Return the name that the per-eye files of one run share."""
    return re.sub(r"(_recording-[^_/]+)?_physio\.tsv(\.gz)?$", "", file)


def merge_run(eyes: Sequence[GazeRecording]) -> GazeRecording:
    """Merge the per-eye recordings of one run, regardless of their `recording-<label>`."""
    first, messages = eyes[0], eyes[0].messages
    for eye in eyes[1:]:
        if eye.space != first.space:
            first_values, values = asdict(first.space), asdict(eye.space)
            keys = [key for key in values if values[key] != first_values[key]]
            expected = format_list(f"{key} {first_values[key]}" for key in keys)
            raise AvgazeError(
                eye.path,
                f"the same coordinate space as the other eye in {first.path.name}: {expected}",
                format_list(f"{key} {values[key]}" for key in keys),
                "set the same units, origin and screen geometry in both eyes' JSON sidecars",
            )
        messages = pl.concat([messages, eye.messages.join(messages, on="text", how="anti")])
    return replace(
        first,
        rows=merge_eyes(align_eyes([eye.rows for eye in eyes])),
        messages=messages,
        unused_columns=tuple(dict.fromkeys(name for eye in eyes for name in eye.unused_columns)),
        onset_error=next((eye.onset_error for eye in eyes if eye.onset_error), None),
    )


def _open_samples(
    path: Path, sidecar: PhysioSidecar, column_overrides: ColumnOverrides
) -> RawTable:
    table = scan_delimited_table(
        path, decode_prefix(read_file_prefix(path)), sidecar.Columns, "\t", 0
    )
    if "timestamp" in sidecar.Columns or "time" in column_overrides:
        return table
    # Sampling is regular by the specification, so a row's index can serve as its timestamp.
    row_index = (pl.col("line") - 1).alias(str(len(table.header)))
    cells = table.cells.with_columns(row_index)
    return replace(table, header=[*table.header, "timestamp"], cells=cells)


def _get_space(path: Path, sidecar: PhysioSidecar) -> CoordinateSpace:
    screen, system = sidecar.StimulusPresentation, sidecar.SampleCoordinateSystem
    stated_units = (
        sidecar.x_coordinate.Units,
        sidecar.y_coordinate.Units,
        sidecar.SampleCoordinateUnits,
    )
    names = list(dict.fromkeys(name for name in stated_units if name and name != "n/a"))
    units: set[PositionUnit | None] = {
        "pixels"
        if re.fullmatch(PIXEL_UNIT_PATTERN, normalize_column_name(name))
        else get_position_unit(name)
        for name in names
    }
    origin = normalize_column_name(
        screen.ScreenOrigin or sidecar.EnvironmentCoordinates or "top left"
    )
    if (
        normalize_column_name(system) != "gaze_on_screen"
        or None in units
        or len(units) > 1
        or origin not in _ORIGINS
    ):
        raise AvgazeError(
            path,
            "gaze-on-screen in one known unit, from the top left, the bottom left or the centre",
            f"{system} in {' and '.join(names) or 'no stated unit'}, with the origin {origin}",
            "correct its JSON sidecars, or convert the positions to pixels on the screen",
        )
    size, distance = screen.ScreenSize, screen.ScreenDistance
    # An implausibly large distance is not in metres, so it is treated as unknown.
    if not isinstance(distance, float) or distance > _MAX_SCREEN_DISTANCE_M:
        distance = None
    return CoordinateSpace(
        on_screen=True,
        units=next(iter(units), None),
        origin=_ORIGINS[origin],
        screen=screen.ScreenResolution if isinstance(screen.ScreenResolution, tuple) else None,
        screen_cm=(100 * size[0], 100 * size[1]) if isinstance(size, tuple) else None,
        distance_cm=distance and 100 * distance,
    )


def _infer_timestamp_unit(path: Path, timestamps: pl.Series, sidecar: PhysioSidecar) -> float:
    """Return the milliseconds per unit of `timestamps`, checked against SamplingFrequency."""
    period_ms = 1000 / sidecar.SamplingFrequency
    stated_ms = sidecar.timestamp.ms_per_unit if "timestamp" in sidecar.Columns else None
    if len(timestamps) < 2:
        return stated_ms or period_ms
    stride = min(2, len(timestamps) - 1)  # At 2000 Hz, each whole millisecond occurs twice.
    step = timestamps.to_frame().select(_TIME.diff(stride).median()).item() / stride
    if step <= 0 or (stated_ms and not 1 / 30 < step * stated_ms / period_ms < 30):
        raise AvgazeError(
            path,
            f"a timestamp every {period_ms:g} ms, from SamplingFrequency",
            f"steps of {step:g} {sidecar.timestamp.Units or 'units'}",
            "correct SamplingFrequency or the timestamp's Units in its JSON sidecar",
        )
    matching_units = (unit for unit in MS_PER_UNIT.values() if 0.8 < step * unit / period_ms < 1.25)
    ms_per_unit: float = stated_ms or next(matching_units, period_ms / step)
    if (
        restarts := timestamps.filter(timestamps.diff() * ms_per_unit < -_MAX_BACKWARD_STEP_MS)
    ).len():
        actual, fix = f"a jump back to {restarts[0]:g}", "store each run in a separate file"
        raise AvgazeError(path, "increasing timestamps", actual, fix)
    return ms_per_unit


def _is_spanned_by_events(events: pl.DataFrame, length_ms: float, period_ms: float) -> bool:
    """Return whether `events` span exactly the recording, so that both must start together."""
    start, end = events.select(_TIME.min(), pl.max("end")).row(0)
    return bool(end is not None and abs(start) <= period_ms >= abs(end - length_ms - period_ms))


def _check_start_time(
    path: Path, sidecar: PhysioSidecar, videos: pl.DataFrame, start_ms: float, length_ms: float
) -> AvgazeError | None:
    """Return an error if StartTime is missing, or the recording overlaps none of `videos`."""
    first_onset, last_onset = videos.select(a=_TIME.min(), b=_TIME.max()).row(0)
    end = pl.col("end").fill_null(_TIME + length_ms)
    if sidecar.StartTime is None:
        actual = "no StartTime"
    elif not videos.filter(start_ms + length_ms >= _TIME, end > start_ms).height:
        actual = (
            f"StartTime {sidecar.StartTime:g} for {length_ms / 1000:g} s of samples, and videos "
            f"with onsets from {first_onset / 1000:g} to {last_onset / 1000:g} s"
        )
    else:
        return None
    return AvgazeError(
        path,
        "StartTime: the first sample's time in seconds, on the clock of *_events.tsv",
        actual,
        "set StartTime in its JSON sidecar; or, if *_physioevents.tsv.gz marks the video's "
        f"start, pass {format_option('messages.onset', 'TEXT')}",
    )


def _read_run_events(path: Path, source_paths: Collection[Path]) -> pl.DataFrame:
    """Return the rows of `*_events.tsv`: `time` and `end` in ms, `trial_type` and `video`."""
    texts = dict.fromkeys(("trial_type", "video"), pl.String)
    empty = pl.DataFrame(schema={"time": pl.Float64, "end": pl.Float64, **texts})
    if not (files := find_inherited_files(path, "_events.tsv", source_paths)):
        return empty
    prefix = read_file_prefix(files[-1])
    if not (
        tables := find_tables(
            files[-1], prefix, lambda row: "onset" in map(normalize_column_name, row)
        )
    ):
        actual = f"a file that starts with {decode_prefix(prefix)[:60]!r}"
        raise AvgazeError(files[-1], "a header with the column `onset`", actual, "add the header")
    indices = {normalize_column_name(name): index for index, name in enumerate(tables[0].header)}
    numbers = {name: index for name, index in indices.items() if name in ("onset", "duration")}
    text_indices = {
        name: index for name, index in indices.items() if name not in {*numbers, "line"}
    }
    events = read_columns(tables[0], texts=text_indices, numbers=numbers).drop_nulls("onset")
    events = events.with_columns(pl.col(pl.Categorical).cast(pl.String).replace("n/a", None))
    sidecar = load_sidecar(EventsSidecar, path, ["_events.json"], source_paths)
    onset = pl.col("onset") * (sidecar.onset.ms_per_unit or MS_PER_UNIT["s"])
    columns = {"time": onset.round(3)}
    if "duration" in numbers:
        duration = pl.col("duration") * (sidecar.duration.ms_per_unit or MS_PER_UNIT["s"])
        columns["end"] = pl.when(duration > 0).then(onset + duration).round(3)
    if "trial_type" in text_indices:
        columns["trial_type"] = pl.col("trial_type")
    # A dataset that may not distribute its videos names them outside `stim_file`.
    candidates = ["stim_file"] if "stim_file" in text_indices else list(text_indices)
    videos = {
        name: file_names
        for name in candidates
        if (file_names := list(filter(is_video_file, events[name].drop_nulls())))
    }
    if len(videos) == 1:
        ((name, file_names),) = videos.items()
        columns["video"] = pl.when(pl.col(name).is_in(file_names)).then(name)
    return pl.concat([empty, events.select(**columns)], how="diagonal")


def _make_event_messages(events: pl.DataFrame) -> pl.DataFrame:
    """Convert `events` to messages: each trial type, and each video's start and end."""
    messages = [
        events.select("time", text="trial_type"),
        events.select(time="end", text="stim_file_end " + pl.col("video")),
        events.select("time", text="stim_file " + pl.col("video")),
    ]
    return pl.concat(part.cast(EMPTY_MESSAGES.schema) for part in messages).drop_nulls()


def _is_eyelink(messages: pl.DataFrame) -> bool:
    """Return whether `messages` come from an EyeLink tracker."""
    return messages["text"].str.contains(r"^(RECCFG|ELCL|TRIALID|(GAZE|DISPLAY)_COORDS|!)").any()
