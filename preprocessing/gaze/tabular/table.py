"""The table type that all file formats are parsed into."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from avgaze.core.errors import AvgazeError

# One column more than the header has, which reveals a number that was split at its decimal comma.
OVERFLOW_COLUMN = "overflow"


@dataclass(frozen=True)
class RawTable:
    """A table whose header has been located, and whose cells are not yet converted."""

    path: Path
    header: Sequence[str]
    cells: pl.LazyFrame  # The column `line`, and one column for each header index: "0", "1", ...
    sheet: str = ""
    separator: str = ""


def build_table_from_lines(
    path: Path, header: Sequence[str], lines: pl.DataFrame, cells: pl.Expr
) -> RawTable:
    """Build a table from `lines`. The expression `cells` splits each `text` into a list."""
    columns = (
        pl.col("text").list.get(index, null_on_oob=True).alias(str(index))
        for index in range(len(header))
    )
    return RawTable(path, header, lines.lazy().with_columns(text=cells).select("line", *columns))


def build_table_from_frame(
    path: Path, frame: pl.LazyFrame, sheet: str = "", first_line: int = 1
) -> RawTable:
    """Build a table from `frame`, whose first row has the line number `first_line`."""
    header = frame.collect_schema().names()
    indexed_frame = frame.rename({name: str(index) for index, name in enumerate(header)})
    return RawTable(path, header, indexed_frame.with_row_index("line", first_line), sheet)


def reject_invalid_rows(
    table: RawTable, invalid_rows: pl.DataFrame, column: str, expected: str, column_name: str = ""
) -> None:
    """Raise an error that quotes `column` in the first of `invalid_rows`, if there is one.

    `column_name` is the name of that column in the file's header.
    """
    if invalid_rows.height:
        subject = f"{table.path}, line {invalid_rows['line'][0]}"
        if column_name:
            subject += f", column {column_name}"
        fix = "correct the table, or save it with a point as the decimal mark"
        raise AvgazeError(subject, expected, repr(invalid_rows[column][0]), fix)
