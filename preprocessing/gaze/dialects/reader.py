"""Reading of gaze recordings from a delimited text file, a workbook or a Parquet file."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from avgaze.core.errors import AvgazeError, format_list
from avgaze.preprocessing.gaze.dialects.column_mapping import read_table
from avgaze.preprocessing.gaze.dialects.column_roles import (
    describe_missing_columns,
    detect_dialect,
    uses_indices,
)
from avgaze.preprocessing.gaze.dialects.dialect import ColumnOverrides
from avgaze.preprocessing.gaze.recording import GazeRecording, format_option
from avgaze.preprocessing.gaze.tabular.cell_formats import is_missing_value, is_number
from avgaze.preprocessing.gaze.tabular.raw_files import decode_prefix, read_file_prefix
from avgaze.preprocessing.gaze.tabular.reader import find_tables
from avgaze.preprocessing.gaze.tabular.table import RawTable


def read_table_file(
    path: Path, prefix: bytes, column_overrides: ColumnOverrides, source_paths: Collection[Path]
) -> list[GazeRecording]:
    """Return a recording for each gaze table in the file, whose first bytes are `prefix`."""
    if uses_indices(column_overrides) and {"x", "y"} <= column_overrides.keys():
        tables = find_tables(
            path, prefix, partial(_is_first_row, path, column_overrides), by_first_row=True
        )
    else:
        tables = find_tables(
            path, prefix, lambda header: detect_dialect(header, column_overrides) is not None
        )
    recordings = [read_recording(table, column_overrides, source_paths) for table in tables]
    return [replace(recordings[0], sheet="")] if len(recordings) == 1 else recordings


def _is_first_row(path: Path, column_overrides: ColumnOverrides, cells: Sequence[str]) -> bool:
    """Return whether `cells` are a data row, judging by the columns chosen by index."""
    roles = [role for role in ("x", "y", "time", "frame") if column_overrides.get(role)]
    if any(int(column_overrides[role]) > len(cells) for role in roles):
        return False
    if [cell.strip() for cell in cells] == list(map(str, range(len(cells)))):
        expected, actual = "a data row, or a header with names", f"the row {format_list(cells)}"
        fix = "if this row is a header, remove it; if it is data, add a header above it"
        raise AvgazeError(path, expected, actual, fix)
    values = [cells[int(column_overrides[role]) - 1] for role in roles]
    number_count = sum(map(is_number, values))
    return number_count > 1 or (
        number_count == 1 == sum(not is_missing_value(value) for value in values)
    )


def read_recording(
    table: RawTable, column_overrides: ColumnOverrides, source_paths: Collection[Path]
) -> GazeRecording:
    """Convert `table` to a recording. Sidecar files are looked up among `source_paths`."""
    if not (dialect := detect_dialect(table.header, column_overrides)):
        raise make_unknown_format_error(
            table.path, has_other_files=False, column_overrides=column_overrides
        )
    return dialect.apply_sidecars(read_table(table, dialect, column_overrides), source_paths)


def make_unknown_format_error(
    path: Path, *, has_other_files: bool, column_overrides: ColumnOverrides | None = None
) -> AvgazeError:
    """Return the error for a file in no known format, with the fixes that apply to it."""
    actual, fix = _describe_unknown_format(path, read_file_prefix(path), column_overrides or {})
    fixes = [fix] if fix else []
    if has_other_files:
        fixes.append("exclude this file with a pattern such as 'DIR/sub*.csv'")
    fixes.append(f"read it with {format_option('reader', 'FILE.py:FUNCTION')}")
    expected = "a tracker's export, or a header with the columns x, y, and frame or time"
    return AvgazeError(path, expected, actual, "; or ".join(fixes))


def _describe_unknown_format(
    path: Path, prefix: bytes, column_overrides: ColumnOverrides
) -> tuple[str, str]:
    """Return a description of the file's content, and the fix for it if one is known."""

    def is_partial_header(cells: Sequence[str]) -> bool:
        return len(cells) > 2 and describe_missing_columns(cells, column_overrides) is not None

    def is_numeric_row(cells: Sequence[str]) -> bool:
        return sum(map(is_number, cells)) > 2

    if not uses_indices(column_overrides):
        for table in find_tables(path, prefix, is_partial_header):
            if description := describe_missing_columns(table.header, column_overrides):
                return description
    for table in find_tables(path, prefix, is_numeric_row, by_first_row=True):
        if len(table.header) < 3:
            continue
        if table.header[0] == "1":
            fix = f"give their indices from 1, as in {format_option('columns', 'time=1,x=2,y=3')}"
            return f"{len(table.header)} columns with no header", fix
        fix = f"name your columns with {format_option('columns', 'x=NAME,y=NAME,time=NAME')}"
        return f"no column for x and y among {format_list(table.header, 40)}", fix
    if b"\0" in prefix[:1000]:
        actual = f"binary data or UTF-16 text that starts with {prefix[:16]!r}"
        return actual, "if it is text, save it as CSV UTF-8"
    return f"unrecognized text that starts with {decode_prefix(prefix)[:120]!r}", ""
