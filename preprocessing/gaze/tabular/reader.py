"""Detection of a table file's type, and dispatch to its parser."""

from pathlib import Path

import polars as pl

from avgaze.core.input_limits import MAX_GAZE_ROWS
from avgaze.preprocessing.gaze.tabular.delimited import find_delimited_tables
from avgaze.preprocessing.gaze.tabular.headers import HeaderPredicate
from avgaze.preprocessing.gaze.tabular.raw_files import decode_prefix, translate_read_errors
from avgaze.preprocessing.gaze.tabular.table import RawTable, build_table_from_frame
from avgaze.preprocessing.gaze.tabular.workbook import find_workbook_tables

PARQUET_SIGNATURE = b"PAR1"
ZIP_SIGNATURE = b"PK\x03\x04"  # Also that of .xlsx and .ods files.
_XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"


def find_tables(
    path: Path, prefix: bytes, is_header: HeaderPredicate, *, by_first_row: bool = False
) -> list[RawTable]:
    """Return the tables in the file whose header satisfies `is_header`.

    The file type is detected from `prefix`, the file's first bytes, because Data Viewer gives text
    files the extension .xls. With `by_first_row`, `is_header` tests the first data row instead, and
    a header is optional.
    """
    with translate_read_errors(path):
        if prefix.startswith(PARQUET_SIGNATURE):
            table = build_table_from_frame(path, pl.scan_parquet(path, glob=False))
            MAX_GAZE_ROWS.check_value(path, table.cells.select(pl.len()).collect().item())
            return [table] if by_first_row or is_header(table.header) else []
        if prefix.startswith((ZIP_SIGNATURE, _XLS_SIGNATURE)):
            return find_workbook_tables(path, is_header, by_first_row=by_first_row)
    return find_delimited_tables(path, decode_prefix(prefix), is_header, by_first_row=by_first_row)
