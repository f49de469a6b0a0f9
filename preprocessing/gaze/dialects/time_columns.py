"""Inference of the units of time and duration columns, and rejection of sample counters."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

import polars as pl

from avgaze.config.gaze_declaration import TimeUnit
from avgaze.core.errors import AvgazeError, format_list
from avgaze.preprocessing.gaze.dialects.viewing_columns import (
    get_clock_column,
    is_viewing_continued,
)
from avgaze.preprocessing.gaze.recording import MS_PER_UNIT, format_option
from avgaze.preprocessing.gaze.tabular.column_names import (
    get_time_unit,
    has_word,
    normalize_column_name,
    split_words,
)
from avgaze.preprocessing.gaze.tabular.table import RawTable

# Units differ by a factor of 1000, so only one puts the median fixation duration in this range.
_FIXATION_RANGE_MS = (20, 15_000)
_COUNT_WORDS = {"sample", "samples", "index", "idx", "row", "count", "frame", "frames", "ticks"}
_OTHER_TIME_UNITS = {"min", "mins", "minutes", "h", "hours"}
_SAMPLING_RATE = "(sampl(e|ing)_?(rate|freq|frequency)|s_?rate|sfreq|fs|hz)(_hz)?"
_MIN_SAMPLE_ROWS = 20

c = pl.col


def _is_unit_ratio(ratio: float | None, tolerance: float) -> bool:
    """Return whether `ratio` is a power of 1000, to within `tolerance` on a log scale."""
    if not ratio or not 0 < ratio < math.inf:
        return False
    return abs(math.log(ratio / 1000.0 ** round(math.log(ratio, 1000)))) <= tolerance


def reject_count_columns(path: Path, names: Mapping[str, str]) -> None:
    """Raise an error if the name of a time column says that it holds counts, minutes or hours."""
    for role in ("time", "end", "duration"):
        words = split_words(names.get(role, ""))
        if words[-1] in ("nr", "no", "num", "number", "id", "n") and len(words) > 1:
            words.pop()
        if words[-1] in _COUNT_WORDS | _OTHER_TIME_UNITS:
            raise AvgazeError(
                f"{path}, column {names[role]}",
                f"`{role}` in s, ms, us or ns",
                f"a column whose name says that it counts {words[-1].removesuffix('s')}s",
                "convert it to milliseconds and end its name with _ms; "
                "divide sample numbers by the sampling rate",
            )


def replace_sample_numbers(
    table: RawTable, head: pl.DataFrame, indices: Mapping[str, int]
) -> dict[str, int]:
    """Return the index of the real time column, if the `time` role holds sample numbers.

    The result is an update for `indices`, and is empty if nothing has to change.
    """
    if "time" not in indices or get_time_unit(name := table.header[indices["time"]]):
        return {}
    time = _parse_numbers(head[str(indices["time"])])
    if time.n_unique() < 2 or (time != time.floor()).any():
        return {}
    ratios = {}
    for index, other_name in enumerate(table.header):
        is_timing = get_time_unit(other_name) or has_word(other_name, r"time|timestamp|t\d?")
        if is_timing and index not in indices.values():
            steps = pl.DataFrame({"a": time, "b": _parse_numbers(head[str(index)])})
            steps = steps.select(pl.all().diff()).filter(c("a") > 0)
            ratio = c("b") / c("a")
            is_linear = ((ratio / ratio.median() - 1).abs() < 0.25).mean() > 0.8
            if steps.height > 1 and steps.select(is_linear & (ratio.median() > 0)).item():
                ratios[index] = steps.select(ratio.median()).item()
    is_counter = time.diff().median() == 1
    clock_indices = [
        index for index, ratio in ratios.items() if is_counter or not _is_unit_ratio(ratio, 0.05)
    ]
    if len(clock_indices) == 1 and "end" not in indices:
        return {"time": clock_indices[0]}
    if clock_indices:
        clock_names = format_list(table.header[index] for index in clock_indices)
        roles = "time=NAME,end=NAME" if "end" in indices else "time=NAME"
        actual = f"sample numbers, which advance at a different rate from {clock_names}"
        fix = f"name the times with {format_option('columns', roles)}"
        raise AvgazeError(f"{table.path}, column {name}", "times in s, ms, us or ns", actual, fix)
    rate_names = [
        other_name
        for other_name in table.header
        if re.fullmatch(_SAMPLING_RATE, normalize_column_name(other_name))
    ]
    if rate_names and (is_counter or "end" in indices):
        actual = f"integers with no unit, which may count samples at the rate in {rate_names[0]}"
        fix = "divide sample numbers by the rate, and end the name with the unit, as in time_s"
        raise AvgazeError(f"{table.path}, column {name}", "times in s, ms, us or ns", actual, fix)
    return {}


def _parse_numbers(cells: pl.Series) -> pl.Series:
    if cells.dtype == pl.String:
        cells = cells.str.strip_chars().str.replace(",", ".", literal=True)
    elif not cells.dtype.is_numeric():
        cells = pl.Series([None] * len(cells))
    return cells.cast(pl.Float64, strict=False).fill_nan(None)


def infer_duration_unit(path: Path, rows: pl.DataFrame) -> TimeUnit:
    """Return the unit in which the median of `duration` is a plausible fixation duration."""
    median = rows.select(c("duration").filter(c("duration") > 0).median()).item()
    for unit, ms in MS_PER_UNIT.items():
        if median is None or _FIXATION_RANGE_MS[0] <= median * ms <= _FIXATION_RANGE_MS[1]:
            return unit
    fix = "put the unit in the column's name, as in duration_ms"
    expected = "a median fixation duration of 20 ms to 15 s, in s, ms, us or ns"
    raise AvgazeError(path, expected, f"a median of {median:g}", fix)


def has_repeated_durations(
    path: Path, rows: pl.DataFrame, time_unit: TimeUnit | None, duration_unit: TimeUnit | None
) -> bool:
    """Return whether `rows` are samples that repeat the duration of a fixation or stimulus."""
    clock, duration = c(get_clock_column(rows)), c("duration")
    steps = rows.select(duration, step=clock.diff(), same=duration == duration.shift())
    steps = steps.filter(rows.select(is_viewing_continued(rows)).to_series(), c("step") > 0)
    step, median, repeated_fraction = steps.select(
        c("step").quantile(0.9), duration.filter(duration > 0).median(), c("same").mean()
    ).row(0)
    if steps.height < 3 or not (step and median and repeated_fraction) or repeated_fraction < 0.6:
        return False
    if get_clock_column(rows) == "frame":
        return bool(step == 1) and "last_frame" not in rows.columns
    if not (time_unit and duration_unit) and steps["duration"].n_unique() == 1:
        span = rows.select(clock.max() - clock.min()).item()
        if _is_unit_ratio(median / span, 0.35) and not _is_unit_ratio(median / step, 0.35):
            return True
    duration_ms = median * MS_PER_UNIT[duration_unit or infer_duration_unit(path, rows)]
    if time_unit:
        return bool(step * MS_PER_UNIT[time_unit] < duration_ms / 2)
    if steps.height >= _MIN_SAMPLE_ROWS and step in (1, 2, 4):  # Usual sampling periods in ms.
        return True
    return not any(0.5 <= step * ms / duration_ms <= 5 for ms in MS_PER_UNIT.values())


def infer_time_unit(
    path: Path, rows: pl.DataFrame, names: Mapping[str, str], *, has_duration_unit: bool
) -> TimeUnit | None:
    """Infer the unit of `time` and `end` by comparing their difference with `duration_ms`.

    Return None if the unit of the durations was itself inferred (`has_duration_unit` is false).
    Raise an error if no unit fits.
    """
    if not {"time", "end", "duration_ms"} <= set(rows.columns):
        return None
    ratios = (c("duration_ms") / (c("end") - c("time"))).filter(c("end") > c("time"))
    if not (ratio := rows.select(ratios.median()).item()):
        return None
    # A duration may include one sample more than end minus start.
    for unit, ms in MS_PER_UNIT.items():
        if 0.88 <= ratio / ms <= 1.15:
            return unit if has_duration_unit else None
    raise AvgazeError(
        f"{path}, columns {names['time']} and {names['end']}",
        f"start and end times that differ by the column {names['duration']}",
        f"steps of {ratio:.3g} ms, as in sample numbers",
        f"add the times in columns start_ms and end_ms, or name them with "
        f"{format_option('columns', 'time=NAME,end=NAME')}",
    )
