"""Special cell contents: missing values, clock times, coordinate pairs and totals."""

import re
from dataclasses import replace

import polars as pl

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.gaze.tabular.raw_files import translate_read_errors
from avgaze.preprocessing.gaze.tabular.table import RawTable, reject_invalid_rows

MICROSECONDS_PER_SECOND = 1_000_000
MISSING_VALUES = ["", ".", "-", "na", "n/a", "#n/a", "nan", "null", "none"]
_HEAD_ROW_COUNT = 2000
_CLOCK_TIME_PATTERN = (
    r"^(?P<minus>-)?(?:(?P<date>\d{4}-\d\d-\d\d)[ T]|(?P<days>\d{1,4}) days?,? )?"
    r"(?:(?:(?P<hours>\d{1,4}):)??(?P<minutes>\d{1,6}):)?(?P<seconds>[0-5]?\d)"
    r"(?:[.,](?P<fraction>\d+)|:(?P<milliseconds>\d{3}))?(?:Z|\+00:00)?$"
)
_PAIR_PATTERN = r"^\s*[(\[]?\s*([^\s,;()\[\]]+)(?:\s*[,;]\s*|\s+)([^\s,;()\[\]]+)\s*[)\]]?\s*$"
_THOUSANDS_POINT_PATTERN = r"^-?[1-9]\d{0,2}\.\d{3}$"
_TOTAL_LABEL_PATTERN = r"(?i)((grand )?totals?|sum|mean|average):?"
# A spreadsheet stores a time with no date as a time on this day.
_SPREADSHEET_EPOCH = pl.datetime(1899, 12, 31).dt.epoch("us")


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number, a clock time or a pair of numbers."""
    return bool(re.fullmatch(r"[(\[]?[-+]?\.?\d[-+\d.,:eE ]*[)\]]?", cell.strip()))


def is_missing_value(cell: str) -> bool:
    """Return whether `cell` is empty or a placeholder such as `NA`."""
    return cell.strip().lower() in MISSING_VALUES


def read_head(table: RawTable) -> pl.DataFrame:
    """Return the first rows of `table`, from which the type of each column is inferred."""
    with translate_read_errors(table.path):
        return table.cells.head(_HEAD_ROW_COUNT).collect()


def reuse_head(table: RawTable, head: pl.DataFrame) -> RawTable:
    """Return `table`, backed by its `head` if that has all rows, so that it is parsed once."""
    return replace(table, cells=head.lazy()) if head.height < _HEAD_ROW_COUNT else table


def reject_thousands_points(table: RawTable, head: pl.DataFrame, index: int) -> None:
    """Raise an error if column `index` uses a point as its thousands separator.

    The evidence is a value such as `1.010` among integers such as `990`, because no program formats
    decimals that way. `head` holds the first rows of `table`.
    """
    column = head[str(index)]
    if column.dtype != pl.String or not column.str.contains(r"\.\d{3}\b").any():
        return
    cells = pl.col(str(index)).str.strip_chars()
    is_small = cells.str.contains(r"^-?\d{1,3}$")
    is_grouped = cells.str.contains(_THOUSANDS_POINT_PATTERN)
    is_other_number = cells.str.contains(r"\d") & ~is_small & ~is_grouped
    if head.select(is_small.any() & ~is_other_number.any()).item():
        grouped = head.filter(is_grouped, cells.str.ends_with("0"))
        expected = "a number without a thousands separator"
        reject_invalid_rows(table, grouped, str(index), expected, table.header[index])


def reject_total_row(table: RawTable, rows: pl.DataFrame) -> None:
    """Raise an error if the last row holds sums or means, which would be read as an observer."""
    if rows.height < 2:
        return
    for column in (column for column in rows if column.dtype == pl.Categorical):
        if re.fullmatch(_TOTAL_LABEL_PATTERN, label := column[-1] or "") and label != column[-2]:
            subject = f"{table.path}, line {rows['line'][-1]}"
            actual, fix = f"a summary row named {label!r}", "remove this row from the table"
            raise AvgazeError(subject, "a row of gaze data", actual, fix)


def has_clock_times(cells: pl.Series) -> bool:
    """Return whether `cells` hold dates, durations or text such as `01:23.5`."""
    if cells.dtype == pl.String:
        return bool(cells.str.contains(r"\d:\d").any())
    return cells.dtype.is_temporal()


def convert_clock_times(table: RawTable, index: int, dtype: pl.DataType) -> RawTable:
    """Convert the clock times in column `index` to integer microseconds, keeping other text."""
    cells = pl.col(str(index))
    if dtype == pl.Duration:
        microseconds = cells.dt.total_microseconds()
    elif dtype == pl.Time:
        microseconds = cells.cast(pl.Int64) // 1000
    elif dtype.is_temporal():
        microseconds = _remove_spreadsheet_epoch(cells.dt.epoch("us"))
    else:
        microseconds = cells.map_batches(_parse_clock_times, pl.String, is_elementwise=True)
    return replace(table, cells=table.cells.with_columns(microseconds))


def _remove_spreadsheet_epoch(microseconds: pl.Expr) -> pl.Expr:
    return pl.when(microseconds < 0).then(microseconds - _SPREADSHEET_EPOCH).otherwise(microseconds)


def _parse_clock_times(cells: pl.Series) -> pl.Series:
    def get_part(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Int64, strict=False).fill_null(0)

    parts = cells.str.strip_chars().str.extract_groups(_CLOCK_TIME_PATTERN).struct.unnest()
    minutes = (get_part("days") * 24 + get_part("hours")) * 60 + get_part("minutes")
    seconds = minutes * 60 + pl.col("seconds").cast(pl.Int64, strict=False)
    digits = pl.coalesce("fraction", "milliseconds", pl.lit("0")).str.pad_end(6, "0").str.head(6)
    midnight = pl.col("date").str.to_date("%Y-%m-%d", strict=False).dt.epoch("us")
    microseconds = (
        seconds * MICROSECONDS_PER_SECOND
        + digits.cast(pl.Int64, strict=False)
        + pl.when(pl.col("date").is_null()).then(0).otherwise(_remove_spreadsheet_epoch(midnight))
    )
    signed = pl.when(pl.col("minus").is_null()).then(microseconds).otherwise(-microseconds)
    # In a column of clock times, a plain number means seconds.
    plain_seconds = pl.lit(cells).str.strip_chars().cast(pl.Float64, strict=False)
    scaled = (plain_seconds * MICROSECONDS_PER_SECOND).round().cast(pl.Int64, strict=False)
    text = pl.coalesce(pl.coalesce(signed, scaled).cast(pl.String), pl.lit(cells))
    return parts.select(text.alias(cells.name)).to_series()


def split_pairs(table: RawTable, index: int, head: pl.Series) -> RawTable:
    """Append one x and one y column, parsed from the coordinate pairs in column `index`.

    `head` holds the first values of that column.
    """
    cells, name = pl.col(str(index)), table.header[index]
    if head.dtype in (pl.List, pl.Array):
        axes = [
            cells.cast(pl.List(pl.Float64)).list.get(position, null_on_oob=True)
            for position in (0, 1)
        ]
    else:
        text = head.cast(pl.String).drop_nulls()
        if len(scalars := text.filter(text.cast(pl.Float64, strict=False).is_finite())):
            expected = "coordinate pairs such as (0.2, 0.7), because x and y share this column"
            fix = "use separate columns for x and y"
            raise AvgazeError(f"{table.path}, column {name}", expected, repr(scalars[0]), fix)
        cells = cells.cast(pl.String)
        axes = [pl.coalesce(cells.str.extract(_PAIR_PATTERN, group), cells) for group in (1, 2)]
    columns = (axis.alias(str(position)) for position, axis in enumerate(axes, len(table.header)))
    return replace(
        table, header=[*table.header, name, name], cells=table.cells.with_columns(columns)
    )
