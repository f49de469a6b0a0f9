"""Detection of duplicate exports among recordings with similar file names."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import polars as pl

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.gaze.recording import MS_PER_UNIT, GazeRecording
from avgaze.preprocessing.gaze.trackers.file_selection import GAZE_SUFFIX

# Trackers export one recording as several files, whose names differ in this suffix.
_EXPORT_KIND_SUFFIX = re.compile(
    r"(?i)([ _-]|^)(all_gaze|gaze_positions|gaze|fixations|samples|events|recording-[^_]+_physio)$"
)
_MAX_PROBE_ROWS = 2000
_MIN_MATCHING_FRACTION = 0.6  # A fixation's mean position differs from some of its samples.
_MIN_COVERED_FRACTION = 0.9


class _ExportOverlap(NamedTuple):
    has_same_gaze: bool  # The positions agree at the times that both recordings cover.
    covered_fraction: float


def get_recording_name(file: str, sheet: str) -> str:
    """Return the name that all exports of one recording share.

    This is `file` and `sheet` without the extension and without a suffix such as `_fixations`.
    """
    directory, _, name = file.rpartition("/")
    stem = GAZE_SUFFIX.sub("", name) if GAZE_SUFFIX.search(name) else Path(name).stem
    return "/".join(
        filter(None, [directory, *(_EXPORT_KIND_SUFFIX.sub("", part) for part in (stem, sheet))])
    )


def find_duplicate_exports(recordings: Sequence[GazeRecording]) -> list[GazeRecording]:
    """Return the `recordings` whose gaze is contained in another. Samples outrank fixations."""
    unique_recordings: list[GazeRecording] = []
    duplicates = []
    for recording in sorted(
        recordings, key=lambda export: (export.has_fixations, -export.rows.height)
    ):
        if any(_is_contained(recording, other) for other in unique_recordings):
            duplicates.append(recording)
        else:
            unique_recordings.append(recording)
    return duplicates


def _is_contained(recording: GazeRecording, other: GazeRecording) -> bool:
    """Return whether `other` contains the gaze of `recording`. Raise if this is undecidable."""
    tables = recording.rows, other.rows
    keys = [key for key in ("observer", "video") if all(key in table.columns for table in tables)]
    if any(set(tables[0][key].unique()).isdisjoint(tables[1][key].unique()) for key in keys):
        return False
    clocks = [name for name in ("time", "frame") if all(name in table.columns for table in tables)]
    overlaps = [
        _measure_overlap(recording, other, keys, clock, scale)
        for clock in clocks
        for scale in _list_scales(recording, other, clock)
    ]
    best_overlap = max(overlaps, default=_ExportOverlap(False, 0))
    if best_overlap.has_same_gaze and best_overlap.covered_fraction >= _MIN_COVERED_FRACTION:
        return True
    if best_overlap.has_same_gaze:
        actual = (
            f"matching gaze, but {1 - best_overlap.covered_fraction:.0%} of its rows "
            f"are missing from {other.path.name}"
        )
    elif not clocks or recording.format.split()[0] != other.format.split()[0]:
        actual = (
            f"no common clock on which to compare this file ({recording.format}) "
            f"with {other.path.name} ({other.format})"
        )
    else:
        return False
    raise AvgazeError(
        f"{recording.path} {recording.sheet}".strip(),
        f"either a duplicate export of {other.path.name} {other.sheet}".strip()
        + ", or a different recording",
        actual,
        "if they are one recording, exclude one file with a pattern such as 'DIR/*.asc'; "
        "if they are two, give them different names",
    )


def _list_scales(recording: GazeRecording, other: GazeRecording, clock: str) -> set[float]:
    """Return the factors that may convert the `clock` of `recording` to that of `other`."""
    if clock == "frame" or recording.time_unit == other.time_unit:
        return {1}
    source_units_ms, target_units_ms = (
        [MS_PER_UNIT[export.time_unit]] if export.time_unit else MS_PER_UNIT.values()
        for export in (recording, other)
    )
    return {source / target for source in source_units_ms for target in target_units_ms}


def _get_end(recording: GazeRecording, clock: str) -> pl.Expr:
    """Return an expression for the end of each row on `clock`, which is "time" or "frame"."""
    columns = recording.rows.columns
    if (end := "end" if clock == "time" else "last_frame") in columns:
        return pl.coalesce(end, clock)
    if clock == "time" and "duration_ms" in columns:
        duration = pl.col("duration_ms").fill_null(0) / MS_PER_UNIT[recording.time_unit or "ms"]
        return pl.col(clock) + duration
    return pl.col(clock)


def _measure_overlap(
    recording: GazeRecording, other: GazeRecording, keys: list[str], clock: str, scale: float
) -> _ExportOverlap:
    """Compare a subset of the rows of `recording` with the rows of `other` at the same times.

    `scale` converts the `clock` column of `recording` to the unit of `other`.
    """
    intervals = [
        export.rows.select(
            *keys, "x", "y", start=pl.col(clock) * factor, end=_get_end(export, clock) * factor
        )
        .drop_nulls("start")
        .with_columns(middle=(pl.col("start") + pl.col("end")) / 2)
        for export, factor in ((recording, float(scale)), (other, 1.0))
    ]
    probes = intervals[0].drop_nulls(["x", "y"])
    if not probes.height:
        return _ExportOverlap(True, 1)
    probes = probes.gather_every(1 + probes.height // _MAX_PROBE_ROWS).with_row_index("probe")
    # The clock restarts in each trial, and two exports may number their trials differently.
    restarts = (pl.col("start").diff() < 0).fill_null(False).cum_sum()
    segments = intervals[1].with_columns(segment=restarts)
    if segments["segment"].n_unique() > _MAX_PROBE_ROWS:  # The rows are not in temporal order.
        segments = segments.with_columns(segment=0)
    join_keys = [*keys, "segment"]
    probes = (
        probes.join(segments.select(join_keys).unique(), on=keys, how="left")
        if keys
        else probes.join(segments.select(join_keys).unique(), how="cross")
    )
    pairs = probes.sort("middle").join_asof(
        segments.sort("middle"),
        on="middle",
        by=join_keys,
        strategy="nearest",
        check_sortedness=False,
    )
    margin = (intervals[1].select(pl.col("start").diff().abs().median()).item() or 0) / 2
    is_covered = (pl.col("start_right") <= pl.col("end") + margin) & (
        pl.col("end_right") >= pl.col("start") - margin
    )
    distance = pl.max_horizontal((pl.col(axis) - pl.col(f"{axis}_right")).abs() for axis in "xy")
    covered = pairs.filter(is_covered).group_by("probe").agg(distance=distance.min())
    size, spread = probes.select(
        size=pl.max_horizontal(pl.col("x", "y").abs().median()),
        spread=pl.max_horizontal(pl.col("x", "y").std()).fill_null(0),
    ).row(0)
    # Exports of the same kind differ only by rounding. Fixations differ from samples by noise.
    tolerance = 0.002 * size
    if recording.has_fixations != other.has_fixations:
        step = pl.max_horizontal(pl.col("x", "y").diff().abs()).median()
        tolerance = max(
            0.02 * size, min(0.4 * spread, 10 * (intervals[1].select(step).item() or 0))
        )
    distances = covered["distance"].drop_nulls()
    matching_count = (distances <= tolerance).sum()
    return _ExportOverlap(
        bool(matching_count) and matching_count >= _MIN_MATCHING_FRACTION * len(distances),
        covered.height / probes["probe"].n_unique(),
    )
