"""Parsing of delimited text: the search for its header, separator and line ending."""

import csv
from collections.abc import Iterable, Sequence
from itertools import islice, pairwise
from pathlib import Path

import polars as pl

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.gaze.tabular.cell_formats import is_number
from avgaze.preprocessing.gaze.tabular.headers import (
    MAX_HEADER_LINE,
    HeaderPredicate,
    choose_column_names,
    reject_rows_above_header,
)
from avgaze.preprocessing.gaze.tabular.raw_files import (
    check_size_limits,
    decode_prefix,
    read_file_prefix,
    translate_read_errors,
)
from avgaze.preprocessing.gaze.tabular.table import (
    OVERFLOW_COLUMN,
    RawTable,
    build_table_from_lines,
    reject_invalid_rows,
)


def find_delimited_tables(
    path: Path, text: str, is_header: HeaderPredicate, *, by_first_row: bool
) -> list[RawTable]:
    """Return the file's table, or an empty list if no line of `text` satisfies `is_header`.

    `text` is the start of the file. See `find_tables` for `by_first_row`.
    """
    if "\0" in text[:100]:
        return []
    # Split lines as polars does. A line that contains a further CR cannot be the header.
    line_count = 2 * MAX_HEADER_LINE
    lines = [line.strip("\r") for line in text.split(_detect_line_ending(text), line_count)]
    lines = ["" if "\r" in line else line for line in lines[:line_count]]
    if not (header_match := find_header(lines, is_header) or _find_spaced_header(lines, is_header)):
        if "\r" in text and find_header(text.splitlines(), is_header):
            fix = "save the file again, so that all lines end in the same way"
            raise AvgazeError(path, "one kind of line ending", "both CR and LF", fix)
        return []
    line_number, separator, names = header_match
    reject_rows_above_header(path, [line.split(separator) for line in lines], line_number - 1)
    if by_first_row:
        line_number -= 1
        row_above = _split_line(lines[line_number - 1], separator) if line_number else []
        names = choose_column_names(names, row_above)
    if separator == " ":
        return [_read_spaced_table(path, names, line_number)]
    return [scan_delimited_table(path, text, names, separator, line_number)]


def find_header(
    lines: Iterable[str], is_header: HeaderPredicate
) -> tuple[int, str, list[str]] | None:
    """Return the line number, separator and column names of the first header in `lines`."""
    for line_number, line in enumerate(islice(lines, MAX_HEADER_LINE), 1):
        for separator in ",;\t|":
            if is_header(names := _split_line(line, separator)):
                return line_number, separator, names
    return None


def _split_line(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line[:100_000].split()
    return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])


def _find_spaced_header(
    lines: Sequence[str], is_header: HeaderPredicate
) -> tuple[int, str, list[str]] | None:
    """Find a header whose names are separated by spaces.

    Prose contains spaces too, so the next line must have as many cells, including numbers.
    """
    rows = [_split_line(line, " ") for line in lines[:MAX_HEADER_LINE]]
    for line_number, (names, cells) in enumerate(pairwise(rows), 1):
        is_data_row = len(cells) == len(names) and sum(map(is_number, cells)) > 1
        if is_data_row and is_header(names):
            return line_number, " ", names
    return None


def _read_spaced_table(path: Path, header: Sequence[str], skipped_line_count: int) -> RawTable:
    cells = pl.col("text").str.extract_all(r"\S+")
    lines = read_lines(path).filter(pl.col("line") > skipped_line_count)
    table = build_table_from_lines(path, header, lines, cells)
    # An empty cell is invisible between spaces, and would shift the cells after it.
    ragged = lines.filter(~cells.list.len().is_in([0, len(header)]))
    reject_invalid_rows(table, ragged, "text", f"{len(header)} space-separated cells")
    return table


def read_lines(path: Path) -> pl.DataFrame:
    """Return the columns `line` and `text`, for formats that mix several kinds of lines."""
    with translate_read_errors(path):
        lines = _scan_text(
            path, decode_prefix(read_file_prefix(path)), "\0", ["text"], 0, has_quoting=False
        )
        return lines.with_columns(pl.col("text").str.strip_chars_start("\ufeff")).collect()


def scan_delimited_table(
    path: Path, prefix: str, header: Sequence[str], separator: str, skipped_line_count: int
) -> RawTable:
    """Open a delimited text file lazily. `prefix` is the start of its text."""
    columns = [*map(str, range(len(header))), OVERFLOW_COLUMN]
    return RawTable(
        path,
        header,
        _scan_text(path, prefix, separator, columns, skipped_line_count),
        separator=separator,
    )


def _detect_line_ending(prefix: str) -> str:
    return "\r" if "\r" in prefix and "\n" not in prefix else "\n"


def _scan_text(
    path: Path,
    prefix: str,
    separator: str,
    columns: list[str],
    skipped_line_count: int,
    has_quoting: bool = True,
) -> pl.LazyFrame:
    check_size_limits(path)
    return pl.scan_csv(
        path,
        glob=False,
        has_header=False,
        skip_lines=skipped_line_count,
        separator=separator,
        eol_char=_detect_line_ending(prefix),
        quote_char='"' if has_quoting else None,
        encoding="utf8" if has_quoting else "utf8-lossy",
        schema=dict.fromkeys(columns, pl.String),
        missing_columns="insert",
        extra_columns="ignore",
        truncate_ragged_lines=True,
        raise_if_empty=False,
    ).with_row_index("line", skipped_line_count + 1)
