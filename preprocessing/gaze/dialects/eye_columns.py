"""Detection and merging of two eyes in a table, stored as columns, as rows or as two files."""

import re
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from avgaze.preprocessing.gaze.dialects.marker_columns import is_lost_position
from avgaze.preprocessing.gaze.dialects.viewing_columns import (
    VIEWING_WORDS,
    UnclassifiedColumn,
    get_clock_column,
    list_viewing_keys,
)
from avgaze.preprocessing.gaze.eyes import merge_eyes
from avgaze.preprocessing.gaze.recording import GazeRecording, make_drop_reason_column
from avgaze.preprocessing.gaze.tabular.column_names import has_word, split_words

_EYE_COLUMN = "(which_|tracked_|recorded_)?eyes?(_(id|index|side|used|tracked|name|label|nr))?"
_EYE_VALUE = r"(left|right|l|r)[ _-]?(eye)?|o[ds]|[lr]e"
# A fraction of the median coordinate, which applies if gaze hardly moves.
_MAX_RELATIVE_EYE_GAP = 0.04


def mask_lost_eye(rows: pl.DataFrame) -> pl.DataFrame:
    """Set an eye to null at a sentinel such as (0, 0) or (-1, -1), if the other eye is tracked."""
    if "x2" not in rows.columns:
        return rows
    return rows.with_columns(
        pl.when(~is_lost_position(eye) | is_lost_position(other)).then(pl.col(f"x{eye}", f"y{eye}"))
        for eye, other in (("", "2"), ("2", ""))
    )


def merge_eye_columns(rows: pl.DataFrame) -> pl.DataFrame:
    """Average `x2` and `y2`, if `rows` has them, into `x` and `y`."""
    if "x2" not in rows.columns:
        return rows
    eyes = [
        rows.select(make_drop_reason_column({}), x=f"x{suffix}", y=f"y{suffix}")
        for suffix in ("", "2")
    ]
    return rows.drop("x2", "y2").with_columns(merge_eyes(eyes).select("x", "y"))


def find_eye_column(
    rows: pl.DataFrame, columns: Sequence[UnclassifiedColumn]
) -> UnclassifiedColumn | None:
    """Return the column that states which eye each row belongs to, or None."""

    def list_values(column: UnclassifiedColumn) -> pl.Series:
        return rows[column.key].unique().drop_nulls().cast(pl.String).str.to_lowercase()

    for column in columns:
        has_eye_name = re.fullmatch(_EYE_COLUMN, "_".join(split_words(column.name)))
        if column.role == "eye" or (
            has_eye_name and not list_values(column).str.contains("open|closed|patch|cover").any()
        ):
            return column
    for column in columns:
        values = list_values(column)
        has_left_right_values = len(values) == 2 and values.str.contains(f"^({_EYE_VALUE})$").all()
        if (
            has_left_right_values
            and not has_word(column.name, VIEWING_WORDS)
            and _has_binocular_agreement(rows, column)
        ):
            return column
    return None


def _has_binocular_agreement(
    rows: pl.DataFrame, column: UnclassifiedColumn, spread_fraction: float = 0.5
) -> bool:
    """Return whether the two values of `column` have nearly equal times and positions.

    This distinguishes two eyes from two conditions named left and right. The positions may differ
    by `spread_fraction` of their standard deviation.
    """
    x, y = pl.col("x"), pl.col("y")
    tracked_rows = rows.filter(~is_lost_position())
    keys, clock = list_viewing_keys(rows), get_clock_column(rows)
    tracked_rows = (
        tracked_rows.select(*keys, clock, column.key, x, y)
        .drop_nulls([clock, column.key])
        .sort(clock)
    )
    if len(eyes := tracked_rows.partition_by(column.key)) != 2:
        return False
    # The fixations of the two eyes start at slightly different times.
    pairs = eyes[0].join_asof(
        eyes[1],
        on=clock,
        by=keys or None,
        strategy="nearest",
        coalesce=False,
        check_sortedness=False,
    )
    span = tracked_rows.select(pl.max(clock) - pl.min(clock)).item()
    pairs = pairs.filter((pl.col(clock) - pl.col(f"{clock}_right")).abs() <= span / 20)
    gap = (x - pl.col("x_right")).abs() + (y - pl.col("y_right")).abs()
    size = (x.abs() + y.abs()).median()
    spread = spread_fraction * (x.std() + y.std())
    max_gap = tracked_rows.select(pl.max_horizontal(spread, _MAX_RELATIVE_EYE_GAP * size))
    return (
        pairs.height > tracked_rows.height / 4
        and pairs.select(gap.median()).item() <= max_gap.item()
    )


def merge_eye_tables(left: GazeRecording, right: GazeRecording) -> GazeRecording | None:
    """Average two plain tables, or return None if they are not two eyes of one recording."""
    left_layout, right_layout = (
        (table.is_plain_table, table.rows.schema, table.space, table.time_unit)
        for table in (left, right)
    )
    if left_layout != right_layout or not left.is_plain_table:
        return None
    rows = pl.concat(
        table.rows.with_columns(eye=index) for index, table in enumerate((left, right))
    )
    column = UnclassifiedColumn("eye", "eye", -1)
    # The files may belong to two observers, whose gaze can agree to within half its spread.
    if not _has_binocular_agreement(rows, column, spread_fraction=0):
        return None
    return replace(left, rows=merge_eye_rows(rows, column).select(left.rows.columns))


def merge_eye_rows(rows: pl.DataFrame, column: UnclassifiedColumn) -> pl.DataFrame:
    """Average the eyes' rows that have the same time. If one eye is lost, use the other."""
    if rows[column.key].n_unique() < 2:
        return rows
    clock = get_clock_column(rows)
    extents = [name for name in ("end", "duration_ms", "last_frame") if name in rows.columns]
    keys = [*list_viewing_keys(rows), clock, *extents]
    # A frame can have several samples of each eye.
    rows = rows.with_columns(repeat=pl.int_range(pl.len()).over(*keys, column.key))
    eye_values = pl.col("x", "y", "drop_reason")
    samples = rows.group_by(*keys, "repeat", maintain_order=True).agg(
        pl.first("line"), eye_values, is_saccade=(pl.col("drop_reason") == "saccade").any()
    )
    eyes = [
        samples.select(eye_values.list.get(index, null_on_oob=True))
        for index in range(samples.select(pl.col("x").list.len().max()).item())
    ]
    tracked_positions = pl.when(~is_lost_position()).then(pl.col("x", "y"))
    average = merge_eyes([eye.with_columns(tracked_positions) for eye in eyes])
    merged = samples.with_columns(
        # If no eye is tracked, keep the sentinel: whether (0, 0) is lost is decided later.
        *(average[axis].fill_null(eyes[0][axis]) for axis in "xy"),
        # A table's saccade label counts even in a row that has no position.
        drop_reason=pl.coalesce(
            average["drop_reason"], make_drop_reason_column({"saccade": pl.col("is_saccade")})
        ),
    )
    return merged.sort(*list_viewing_keys(rows), clock, "line")
