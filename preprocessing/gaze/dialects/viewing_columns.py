"""Separation of the viewings in one table. A viewing is one observer watching one video once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from avgaze.config.gaze_declaration import TimeUnit
from avgaze.core.errors import LINE_BREAK, AvgazeError, format_list
from avgaze.preprocessing.gaze.recording import MS_PER_UNIT, format_option
from avgaze.preprocessing.gaze.tabular.column_names import has_word

# In a column with one of these words, each value is a viewing, even if the clock is continuous.
_REPEAT_WORDS = "session|sess|ses|run|rep|repeat|repetition|viewing|presentation|visit"
VIEWING_WORDS = f"{_REPEAT_WORDS}|block|condition|cond|task|day"
_MAX_TESTED_ROWS = 200_000
_MIN_RESTART_FRACTION = 0.25  # Of a viewing's duration. Shorter backward steps are clock jitter.
_MIN_ORDERED_RUN_ROWS = 8  # Shuffled rows form shorter runs.
_MIN_INTERLEAVED_ROWS = 4
_MAX_INTERLEAVED_VIEWINGS = 16  # A column with more values is a measurement, such as pupil size.
_MAX_REPEATED_FRACTION = 0.25
_MIN_DURATION = 1e-6
_PLACEHOLDERS = ["NA", "N/A", "n/a", "NaN", "nan", "None", "null", "NULL", "-", '"']

c = pl.col


@dataclass(frozen=True)
class UnclassifiedColumn:
    """A column whose role has to be inferred from its values."""

    key: str  # The column name in the converted rows.
    name: str  # The column name in the file's header.
    index: int
    role: str = ""  # Set if `gaze.columns` assigns a role to the column.


def list_viewing_keys(rows: pl.DataFrame) -> list[str]:
    """Return the columns of `rows` that identify a viewing."""
    return [key for key in ("observer", "video", "trial") if key in rows.columns]


def get_clock_column(rows: pl.DataFrame) -> str:
    """Return the name of the column that orders `rows` in time: "time" or "frame"."""
    return "time" if "time" in rows.columns else "frame"


def _has_previous_keys(keys: Sequence[str]) -> pl.Expr:
    """Match the rows whose `keys` equal those of the previous row."""
    return pl.all_horizontal(
        pl.int_range(pl.len()) > 0, *(c(key).eq_missing(c(key).shift()) for key in keys)
    )


def is_viewing_continued(rows: pl.DataFrame) -> pl.Expr:
    """Match the rows that have the previous row's viewing keys and are not earlier than it."""
    return _has_previous_keys(list_viewing_keys(rows)) & (
        c(get_clock_column(rows)).diff() >= 0
    ).fill_null(False)


def has_variation_within_viewing(rows: pl.DataFrame, key: str) -> bool:
    """Return whether the column `key` changes during any one viewing."""
    if rows[key].n_unique() < 2:
        return False
    keys = list_viewing_keys(rows)
    changes = (c(key).ne_missing(c(key).shift()) & is_viewing_continued(rows)).any()
    if rows.select(changes).item():
        return True
    # The observers' rows may be interleaved.
    selected_columns = rows.select(*keys, get_clock_column(rows), key)
    return bool(keys and selected_columns.sort(keys, maintain_order=True).select(changes).item())


def fill_block_names(rows: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """Forward-fill the columns in `keys` that have a value only in the first row of a block.

    In a column that labels every row of its blocks, an empty cell stays empty.
    """
    filled_columns = []
    for key in keys:
        is_empty = c(key).is_null()
        if rows[key].dtype == pl.Categorical:
            is_empty |= c(key).is_in(_PLACEHOLDERS)
        if not 0 < rows.select(is_empty.sum()).item() < rows.height:
            continue
        is_first = ~is_viewing_continued(rows) | c(key).ne_missing(c(key).shift())
        precedes_gap = ~is_empty & is_empty.shift(-1)
        if (rows.select(is_first.filter(precedes_gap).mean()).item() or 0) > 0.5:
            filled_columns.append(pl.when(~is_empty).then(key).forward_fill())
    return rows.with_columns(filled_columns)


def _mark_restarts(clock: pl.Expr, group: pl.Expr) -> pl.Expr:
    """Match the rows at which `clock` restarts within their `group`."""
    step = clock.forward_fill().diff().over(group)
    span = (clock.max() - clock.min()).over(group)
    return (step < -_MIN_RESTART_FRACTION * span).fill_null(False)


def _extend_trial(rows: pl.DataFrame, part: pl.Expr) -> pl.DataFrame:
    """Append `part` to the `trial` label of each row."""
    parts = [c("trial"), part] if "trial" in rows.columns else [part]
    label = pl.concat_str(
        [expression.cast(pl.String) for expression in parts], separator=", ", ignore_nulls=True
    )
    return rows.with_columns(trial=label.cast(pl.Categorical))


def split_at_restarts(rows: pl.DataFrame) -> pl.DataFrame:
    """Start a new trial wherever the clock restarts. `rows` must be in recorded order."""
    clock, has_previous_keys = (
        c(get_clock_column(rows)),
        _has_previous_keys(list_viewing_keys(rows)),
    )
    if not rows.select((has_previous_keys & (clock.diff() < 0)).any()).item():
        return rows
    grouped = rows.with_columns(group=(~has_previous_keys).cum_sum())
    grouped = grouped.with_columns(restarts=_mark_restarts(clock, c("group")))
    run = c("restarts").cum_sum().over("group") + 1
    later_run = grouped.select(pl.when(run > 1).then(pl.format("viewing {}", run))).to_series()
    return _extend_trial(rows, pl.lit(later_run)) if later_run.count() else rows


def split_into_viewings(
    path: Path,
    rows: pl.DataFrame,
    columns: Sequence[UnclassifiedColumn],
    eye: UnclassifiedColumn | None,
    time_unit: TimeUnit | None,
) -> tuple[pl.DataFrame, list[UnclassifiedColumn]]:
    """Give each viewing in a plain table a distinct `trial`.

    Return the rows, and those of `columns` that separate viewings. `eye` is the column that names
    each row's eye, if there is one.
    """
    separating_columns: list[UnclassifiedColumn] = []
    columns = [column for column in columns if rows[column.key].n_unique() > 1]
    columns.sort(
        key=lambda column: (not has_word(column.name, VIEWING_WORDS), rows[column.key].n_unique())
    )
    while True:
        timed_rows = _select_timed_rows(rows, columns, eye, time_unit)
        column = next(
            (column for column in columns if _can_separate_viewings(timed_rows, column)), None
        )
        if column is None:
            break
        rows = _extend_trial(rows, c(column.key))
        separating_columns.append(column)
        columns.remove(column)
    if not timed_rows.select(
        (c("continues") & _has_conflict_with_previous(timed_rows)).any()
    ).item():
        return rows, separating_columns
    timed_rows = timed_rows.unique(["group", "start", "x", "y"], keep="first", maintain_order=True)
    runs = _find_runs(timed_rows)
    if runs.height and "observer" not in rows.columns:
        line = runs.filter(c("run") > 1)["line"][0]
        raise _make_repeat_error(path, rows, columns, f"a clock restart at line {line}")
    if runs.height:
        later_run = pl.when(c("run") > 1).then(pl.format("viewing {}", "run"))
        keys = list_viewing_keys(rows)
        rows = rows.join(runs.select("line", "run"), on="line", how="left", maintain_order="left")
        rows = rows.with_columns(c("run").forward_fill().over(keys))
        rows = _extend_trial(rows, later_run).drop("run")
        timed_rows = timed_rows.join(runs.select("line", "run"), on="line", how="left")
        timed_rows = timed_rows.with_columns(group=pl.struct("group", "run").rank("dense"))
    if line := _find_repeated_line(timed_rows, get_clock_column(rows)):
        raise _make_repeat_error(
            path, rows, columns, f"overlapping rows, for example at line {line}"
        )
    return rows, separating_columns


def _select_timed_rows(
    rows: pl.DataFrame,
    columns: Sequence[UnclassifiedColumn],
    eye: UnclassifiedColumn | None,
    time_unit: TimeUnit | None,
) -> pl.DataFrame:
    """Return the valid rows with `group`, `start` and, for fixations, `length`.

    The rows of each group are contiguous.
    """
    clock, keys = get_clock_column(rows), list_viewing_keys(rows) + ([eye.key] if eye else [])
    length = _get_length(rows, time_unit)
    timed_rows = rows.select(
        "line",
        "x",
        "y",
        *keys,
        *(column.key for column in columns),
        *([] if length is None else [length.clip(_MIN_DURATION).alias("length")]),
        start=c(clock),
        is_frame=pl.lit(clock == "frame"),
        is_kept=c("drop_reason").is_null() & c(clock).is_not_null(),
    )
    if not timed_rows["is_kept"].all():
        timed_rows = timed_rows.filter("is_kept")
    timed_rows = timed_rows.with_columns(continues=_has_previous_keys(keys))
    if keys and timed_rows.filter(~c("continues")).select(keys).is_duplicated().any():
        timed_rows = timed_rows.sort(c("line").min().over(keys), "line")
        timed_rows = timed_rows.with_columns(continues=_has_previous_keys(keys))
    return timed_rows.with_columns(group=(~c("continues")).cum_sum())


def _get_length(rows: pl.DataFrame, time_unit: TimeUnit | None) -> pl.Expr | None:
    """Return a fixation's length on the rows' clock, or None for samples."""
    if get_clock_column(rows) == "frame":
        return c("last_frame") - c("frame") if "last_frame" in rows.columns else None
    if "end" in rows.columns:
        return c("end") - c("time")
    if "duration_ms" not in rows.columns:
        return None
    if time_unit:
        return c("duration_ms") / MS_PER_UNIT[time_unit]
    step = c("time").diff()
    ratio = rows.select(step.filter(step > 0).quantile(0.9) / c("duration_ms").median()).item()
    if not ratio or not 0 < ratio < math.inf:
        return None
    return c("duration_ms") * 1000.0 ** round(math.log(ratio, 1000))


def _has_conflict_with_previous(timed_rows: pl.DataFrame) -> pl.Expr:
    """Match the rows that start too early to follow the previous row within one viewing."""
    step = c("start").diff()
    if "length" in timed_rows.columns:
        return step < c("length").shift() / 2
    return (step < 0) | ((step == 0) & ~c("is_frame"))


def _measure_overlap(timed_rows: pl.DataFrame, key: str) -> pl.DataFrame:
    """Return statistics for each group on how the values of `key` overlap in time."""
    part, start = ["group", key], c("start")
    changes = c(key).ne_missing(c(key).shift()) & (c("group") == c("group").shift())
    jump = c("x").diff().abs() + c("y").diff().abs()
    timed_rows = timed_rows.with_columns(changes=changes, step=start.diff().over("group"))
    timed_rows = timed_rows.sort("group", "start", maintain_order=True).with_columns(
        gap=(start.shift(-1) - start).over(part),
        merged_gap=start.diff().over("group"),
        jump=jump.over(part),
        merged_jump=jump.over("group"),
    )
    period = c("gap").filter(c("gap") > 0).median().over(part).fill_null(_MIN_DURATION)
    timed_rows = timed_rows.with_columns(period=period)
    length = c("length") if "length" in timed_rows.columns else c("period")
    timed_rows = timed_rows.with_columns(cover=pl.min_horizontal("gap", length))
    stop = start + c("cover")
    is_regular = ((c("gap") / c("period") - 1).abs() < 0.3).filter(c("gap") > 0).mean()
    timed_rows = timed_rows.with_columns(
        overlap=(pl.min_horizontal(stop, stop.cum_max().shift().over("group")) - start).clip(0)
        * (c("merged_gap").is_not_null()),
        part_cover=c("cover").sum().over(part),
        part_start=start.min().over(part),
        part_rows=pl.len().over(part),
        regularity=is_regular.over(part).fill_null(1),
    )
    merged_gap = c("merged_gap")
    merged_jump = c("merged_jump").filter(merged_gap == 0).mean().fill_null(c("merged_jump").mean())
    return timed_rows.group_by("group").agg(
        value_count=c(key).n_unique(),
        row_count=pl.len(),
        # The fraction of time covered by several values, relative to all values but the longest.
        overlap=c("overlap").sum() / (c("cover").sum() - c("part_cover").max()),
        delay=((c("part_start").max() - start.min()) / (stop.max() - start.min())),
        is_in_blocks=((c("step") < 0).filter("changes").mean() >= 0.8)
        & ((c("step") < 0).mean() < 0.5)
        & ((c("step") < 0).filter(~c("changes")).mean().fill_null(0) <= 0.1),
        min_part_rows=c("part_rows").min(),
        regularity=c("regularity").min(),
        repeats_times=((merged_gap == 0) & ~c("is_frame")).mean() > 0.1,
        has_one_rate=((merged_gap / merged_gap.median() - 1).abs() < 0.1).mean() > 0.9,
        jump_ratio=(merged_jump / c("jump").mean()).fill_nan(1).fill_null(1),
    )


def _can_separate_viewings(timed_rows: pl.DataFrame, column: UnclassifiedColumn) -> bool:
    """Return whether the values of `column` cover the same times, as sessions do.

    Labels of areas of interest, in contrast, divide up the times of one viewing.
    """
    changes = c(column.key).ne_missing(c(column.key).shift()) & c("continues")
    counts = timed_rows.group_by("group", maintain_order=True).agg(
        pl.len(),
        changes=changes.sum(),
        value_count=c(column.key).n_unique(),
        conflicts=(_has_conflict_with_previous(timed_rows) & c("continues")).sum(),
        min_pause=c("start").diff().filter(changes).min(),
        period=c("start").diff().filter(~changes).mean(),
    )
    counts = counts.filter(c("changes") > 0)
    if not counts.height or has_word(column.name, _REPEAT_WORDS):
        return bool(counts.height)
    # On a continuous clock, the value changes only during the pauses between viewings.
    is_paused = (c("min_pause") > 3 * c("period")).fill_null(False).all()
    if has_word(column.name, VIEWING_WORDS) and counts.select(is_paused).item():
        return True
    alternates = (c("changes") > c("len") / 10) & (c("value_count") <= _MAX_INTERLEAVED_VIEWINGS)
    if not counts.select(((c("conflicts") > 0) | alternates).any()).item():
        return False
    tested_groups = counts.sort("conflicts", descending=True, maintain_order=True)
    tested_groups = tested_groups.filter(c("len").cum_sum() - c("len") < _MAX_TESTED_ROWS)
    groups = _measure_overlap(
        timed_rows.join(tested_groups, on="group", how="semi", maintain_order="left"), column.key
    )
    is_interleaved = c("delay") <= _MIN_RESTART_FRACTION
    if "length" not in timed_rows.columns:
        # If the column is a cyclic counter within one viewing, the merged gaze is smoother.
        is_less_smooth = c("jump_ratio") >= pl.when("has_one_rate").then(2).otherwise(0.9)
        has_samples = (c("min_part_rows") >= _MIN_INTERLEAVED_ROWS) & (c("regularity") >= 0.7)
        is_interleaved &= c("repeats_times") | (has_samples & is_less_smooth)
    is_explained = c("is_in_blocks") | is_interleaved | has_word(column.name, VIEWING_WORDS)
    is_split = ((c("overlap").fill_nan(0) >= 0.4) & is_explained).fill_null(False)
    return bool(groups.select(is_split.mean() >= 0.5).item())


def _find_runs(timed_rows: pl.DataFrame) -> pl.DataFrame:
    """Return `line` and `run` for the groups whose clock restarts and repeats its times."""
    timed_rows = timed_rows.with_columns(restarts=_mark_restarts(c("start"), c("group")))
    timed_rows = timed_rows.filter(c("restarts").any().over("group"))
    timed_rows = timed_rows.with_columns(run=c("restarts").cum_sum().over("group") + 1)
    is_ordered = (c("row_count") >= _MIN_ORDERED_RUN_ROWS * c("value_count")) | (c("delay") <= 0.1)
    groups = _measure_overlap(timed_rows, "run").filter(c("overlap").fill_nan(0) >= 0.4, is_ordered)
    return timed_rows.join(groups, on="group", how="semi", maintain_order="left").select(
        "line", "run"
    )


def _find_repeated_line(timed_rows: pl.DataFrame, clock: str) -> int | None:
    """Return a line that repeats a time, in a group where this is frequent, or None.

    Several samples in one frame do not count as a repetition.
    """
    if clock == "frame" and "length" not in timed_rows.columns:
        return None
    timed_rows = timed_rows.sort("group", "start", maintain_order=True).with_columns(
        repeats=(_has_conflict_with_previous(timed_rows) & (c("group").diff() == 0)).fill_null(
            False
        )
    )
    is_frequent = c("repeats").mean().over("group") > _MAX_REPEATED_FRACTION
    return next(iter(timed_rows.filter("repeats", is_frequent)["line"]), None)


def _make_repeat_error(
    path: Path, rows: pl.DataFrame, columns: Sequence[UnclassifiedColumn], actual: str
) -> AvgazeError:
    roles = [role for role in ("observer", "video", "trial") if role not in rows.columns]
    fixes = [f"add a column that identifies each viewing, such as `{(roles or ['session'])[0]}`"]
    if columns and roles:
        names = format_list(column.name for column in columns)
        choices = " or ".join(f"{role}=NAME" for role in roles)
        fixes.append(
            f"or, if one of the columns {names} does so, pass {format_option('columns', choices)}"
        )
    if "trial" in roles:
        fixes.append("if the rows are all one viewing, pass --columns trial=")
    expected = f"one sequence of {get_clock_column(rows)}s for each observer, video and trial"
    return AvgazeError(path, expected, actual, f";{LINE_BREAK}".join(fixes))
