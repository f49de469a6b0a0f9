"""Parsing of Excel and OpenDocument workbooks, which runs in the sandbox."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import polars as pl

from avgaze.core.errors import AvgazeError, format_list
from avgaze.preprocessing.gaze.tabular.column_names import normalize_column_name
from avgaze.preprocessing.gaze.tabular.headers import (
    MAX_HEADER_LINE,
    HeaderPredicate,
    choose_column_names,
    reject_rows_above_header,
)
from avgaze.preprocessing.gaze.tabular.table import RawTable, build_table_from_frame
from avgaze.runtime.sandbox import run_in_sandbox
from avgaze.runtime.sandboxed_parsers import read_sheet_heads, read_sheet_table

# A sheet of notes may share these column names with a sheet of gaze.
_IDENTITY_COLUMNS = {"observer", "subject", "participant", "video"}


def find_workbook_tables(
    path: Path, is_header: HeaderPredicate, *, by_first_row: bool
) -> list[RawTable]:
    """Return a table for each sheet that has a row satisfying `is_header`.

    See `find_tables` for `by_first_row`.
    """
    heads = run_in_sandbox(path, path.stat().st_size, read_sheet_heads, path, MAX_HEADER_LINE)
    tables, headers, unrecognized_heads = [], [], {}
    for sheet, rows in heads.items():
        match_index = next((index for index, cells in enumerate(rows) if is_header(cells)), None)
        if match_index is None:
            unrecognized_heads[sheet] = rows
            continue
        headers.append(_normalize_names(rows[match_index]))
        reject_rows_above_header(path, rows, match_index)
        table = _read_sheet(path, sheet, match_index - 1 if by_first_row else match_index)
        if by_first_row:
            row_above = rows[match_index - 1] if match_index else []
            names = choose_column_names(rows[match_index], row_above)
            table = replace(table, header=names[: len(table.header)])
        tables.append(table)
    for sheet, rows in unrecognized_heads.items():
        _reject_similar_header(f"{path}, sheet {sheet}", rows, headers)
    return tables


def _normalize_names(cells: Sequence[str]) -> set[str]:
    return set(filter(None, map(normalize_column_name, cells)))


def _read_sheet(path: Path, sheet: str, header_index: int) -> RawTable:
    """Read the rows below `header_index`, which is -1 if the sheet has no header."""
    header_row = header_index if header_index >= 0 else None
    cells = run_in_sandbox(path, path.stat().st_size, read_sheet_table, path, sheet, header_row)
    return build_table_from_frame(path, pl.DataFrame(cells).lazy(), sheet, header_index + 2)


def _reject_similar_header(
    subject: str, rows: Sequence[Sequence[str]], headers: Sequence[set[str]]
) -> None:
    """Raise an error if an unrecognized sheet resembles the gaze sheets, instead of skipping it."""
    for names, header in product(map(_normalize_names, rows), headers):
        if len(names) == len(header) and (names & header) - _IDENTITY_COLUMNS:
            raise AvgazeError(
                subject,
                f"the columns {format_list(sorted(header))}",
                f"the columns {format_list(sorted(names))}",
                "correct or remove the sheet",
            )
