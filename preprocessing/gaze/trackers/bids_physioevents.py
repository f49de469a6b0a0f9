"""Parser for BIDS `*_physioevents.tsv.gz`: the tracker's blinks, saccades and messages."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from avgaze.core.errors import AvgazeError, format_list
from avgaze.preprocessing.gaze.recording import MS_PER_UNIT
from avgaze.preprocessing.gaze.tabular.column_names import normalize_column_name
from avgaze.preprocessing.gaze.tabular.columns import read_columns
from avgaze.preprocessing.gaze.tabular.delimited import read_lines
from avgaze.preprocessing.gaze.tabular.table import RawTable, build_table_from_lines
from avgaze.preprocessing.gaze.trackers.bids_sidecars import EventsSidecar, load_sidecar
from avgaze.preprocessing.sources.path_patterns import find_inherited_files

_SCHEMA = pl.Schema(
    {"start": pl.Float64, "end": pl.Float64, "kind": pl.String, "message": pl.String}
)
_TEXT, _KIND, _START = pl.col("text"), pl.col("kind"), pl.col("start")
_IS_EYE_EVENT = _KIND.is_in(["fixation", "saccade", "blink"])
_ROW_INDEX = "n/a"
_BLINK_OR_SACCADE_RANGE_MS = (2, 10_000)
_MARGIN_MS = 1000


class SampleClock(NamedTuple):
    """The sample times of a physio file, which locate its events on the run's clock."""

    table: RawTable  # The physio file's table.
    times: pl.DataFrame  # `line` in that table, and `time` in ms since the start of the run.
    period_ms: float
    ms_per_timestamp: float


def read_physioevents(
    path: Path, clock: SampleClock, source_paths: Collection[Path]
) -> pl.DataFrame:
    """Return the events of the physio file `path`: `start` and `end` in ms, `kind`, `message`."""
    files = find_inherited_files(path, "physioevents.tsv", source_paths)
    files += find_inherited_files(path, "physioevents.tsv.gz", source_paths)
    sidecar = load_sidecar(EventsSidecar, path, ["physioevents.json"], source_paths)
    if not files or not clock.times.height:
        return pl.DataFrame(schema=_SCHEMA)
    events = _read_rows(files[-1], sidecar.Columns)
    starts, ms_per_onset = _convert_onsets(files[-1], events, sidecar.OnsetSource, clock)
    events = events.with_columns(start=starts)
    ms_per_unit = _infer_duration_unit(files[-1], events, sidecar, clock, ms_per_onset)
    return events.select(
        "start",
        (_START + pl.col("duration") * ms_per_unit).round(3).alias("end"),
        pl.when(pl.col("blink") == 1).then(pl.lit("blink")).otherwise(_KIND).alias("kind"),
        pl.coalesce("message", pl.when(~_IS_EYE_EVENT).then("trial_type")),
    )


def _read_rows(path: Path, header: list[str]) -> pl.DataFrame:
    # The specification's drafts called the first column `timestamp`.
    header = ["onset", *header[1:]] if header[:1] == ["timestamp"] else header
    if "onset" not in header:
        expected = "a sidecar *_physioevents.json with `onset` in its Columns"
        raise AvgazeError(path, expected, f"Columns {header}", "add the sidecar, or correct it")
    # A message may hold unbalanced quotation marks, or continue on lines without a tab.
    lines = read_lines(path).filter(_TEXT.str.contains("\t") | (pl.col("line") == 1))
    cells = _TEXT.str.split("\t").list.eval(pl.element().str.strip_chars('" \r'))
    texts, numbers = ("trial_type", "message"), ("onset", "duration", "blink")
    events = read_columns(
        build_table_from_lines(path, header, lines, cells),
        texts={name: header.index(name) for name in texts if name in header},
        numbers={name: header.index(name) for name in numbers if name in header},
    )
    types = dict.fromkeys(texts, pl.String) | dict.fromkeys(numbers, pl.Float64)
    events = events.select(
        (pl.col(name) if name in header else pl.lit(None)).cast(dtype).alias(name)
        for name, dtype in types.items()
    ).with_columns(pl.col(texts).replace("n/a", None))
    return events.drop_nulls("onset").with_columns(kind=pl.col("trial_type").str.to_lowercase())


def _convert_onsets(
    path: Path, events: pl.DataFrame, source: str | None, clock: SampleClock
) -> tuple[pl.Series, float]:
    """Return the onsets in ms on the run's clock, and the milliseconds per unit of `onset`.

    `source` is the sidecar's OnsetSource.
    """
    source_names = {normalize_column_name(name): name for name in (*clock.table.header, _ROW_INDEX)}
    source = source_names.get(normalize_column_name(source), source)
    if source == _ROW_INDEX:
        candidates = {"row indices": _interpolate_onsets(events["onset"], clock, None, 0)}
    elif source and source not in clock.table.header:
        expected = f"OnsetSource n/a, or one of {format_list(clock.table.header)}"
        raise AvgazeError(path, expected, repr(source), "correct its JSON sidecar")
    else:
        column = source or "timestamp"
        candidates = {f"values of {column}": _interpolate_onsets(events["onset"], clock, column)}
    if not source and (events["onset"] % 1 == 0).all():
        # Without ForeignIndexColumn, the drafts meant row numbers that count from 1.
        candidates["row numbers"] = _interpolate_onsets(events["onset"], clock, None, 1)

    first, last = clock.times.select(a=pl.min("time"), b=pl.max("time")).row(0)
    counts = {
        name: starts.is_between(first - clock.period_ms, last + clock.period_ms).sum()
        for name, (starts, _) in candidates.items()
    }
    best_candidates = [
        candidates[name] for name, count in counts.items() if count == max(counts.values())
    ]
    if any(counts.values()):
        if ((best_candidates[0][0] - best_candidates[-1][0]).abs() <= 1.5 * clock.period_ms).all():
            return best_candidates[0]
        actual = f"no OnsetSource, and onsets that fit as {' and as '.join(candidates)}"
    elif events.filter(_IS_EYE_EVENT).height:
        actual = (
            f"onsets from {events['onset'][0]:g}, all outside the recording when read as "
            f"{' or '.join(candidates)}"
        )
    else:
        return best_candidates[0]
    fix = 'set OnsetSource in its JSON sidecar to "timestamp", or to "n/a" for row indices'
    expected = "`onset` values that are clearly either timestamps or row indices of the recording"
    raise AvgazeError(path, expected, actual, fix)


def _interpolate_onsets(
    onsets: pl.Series, clock: SampleClock, column: str | None, first_row: int = 0
) -> tuple[pl.Series, float]:
    """Return `onsets` in ms, and the number of ms per unit of `onsets`.

    `onsets` are values of the physio file's `column`. If that is None, they are row indices that
    count from `first_row`.
    """
    samples = clock.times.with_row_index("value", first_row)
    ms_per_unit = clock.period_ms
    if column:
        numbers = {"value": clock.table.header.index(column)}
        samples = clock.times.join(read_columns(clock.table, texts={}, numbers=numbers), on="line")
        step = samples.sort("line").select(pl.col("value").diff().median()).item()
        ms_per_unit = clock.ms_per_timestamp if column == "timestamp" else ms_per_unit / (step or 1)
    samples = samples.drop_nulls().sort("value")
    if not samples.height:
        return onsets.clear(len(onsets)), ms_per_unit
    values, times = (samples[name].cast(pl.Float64).to_numpy() for name in ("value", "time"))
    extrapolated_units = onsets.to_numpy() - onsets.to_numpy().clip(values[0], values[-1])
    return pl.Series(np.interp(onsets, values, times) + extrapolated_units * ms_per_unit).round(
        3
    ), ms_per_unit


def _infer_duration_unit(
    path: Path, events: pl.DataFrame, sidecar: EventsSidecar, clock: SampleClock, onset_ms: float
) -> float:
    """Return the milliseconds per unit of `duration`, as stated or as inferred from `events`.

    The specification requires seconds, but its own example and many converters use ms.
    """
    events = events.filter(_IS_EYE_EVENT, pl.col("duration") > 0).sort("start")
    # An event ends before the next non-blink event. A saccade may enclose a blink.
    next_start = pl.when(_KIND != "blink").then(_START).shift(-1).backward_fill()
    recording_end = clock.times.select(pl.max("time")).item() + _MARGIN_MS
    gap = pl.min_horizontal(next_start, recording_end) - _START
    duration_ratio = (
        events.select(fill=pl.col("duration") / gap).filter(pl.col("fill") > 0).median().item()
    )
    blinks_and_saccades = events.filter((_KIND != "fixation") | (pl.col("blink") == 1))
    duration = blinks_and_saccades.select(pl.median("duration")).item()
    stated_ms = sidecar.duration.ms_per_unit
    if duration is None or duration_ratio is None:
        return stated_ms or MS_PER_UNIT["s"]

    units = (
        [stated_ms] if stated_ms else [MS_PER_UNIT["s"], *sorted({*MS_PER_UNIT.values(), onset_ms})]
    )
    units = [unit for unit in dict.fromkeys(units) if duration_ratio * unit <= 2]
    criteria: list[Callable[[float], bool]] = [
        lambda unit: (
            _BLINK_OR_SACCADE_RANGE_MS[0] <= duration * unit <= _BLINK_OR_SACCADE_RANGE_MS[1]
        ),
        lambda unit: unit == MS_PER_UNIT["s"],
        # Fixations and saccades follow one another without gaps.
        lambda unit: 0.7 <= duration_ratio * unit <= 1.2,
    ]
    for criterion in criteria:
        units = list(filter(criterion, units)) or units
    if len(units) == 1:
        return units[0]
    problem = f"overlap if read in {sidecar.duration.Units}" if stated_ms else "fit no single unit"
    raise AvgazeError(
        path,
        "event durations in a known unit",
        f"blinks and saccades that last about {duration:g}, and events that {problem}",
        'state the unit in its JSON sidecar, as in "duration": {"Units": "ms"}',
    )
