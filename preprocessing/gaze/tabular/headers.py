"""Rules for header rows that delimited text files and workbooks share."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from avgaze.core.errors import AvgazeError

MAX_HEADER_LINE = 100
_NUMBER_PATTERN = re.compile(r'\s*"?-?\d[\d.,]*"?\s*')

HeaderPredicate = Callable[[Sequence[str]], bool]


def choose_column_names(first_row: Sequence[str], row_above: Sequence[str]) -> list[str]:
    """Return `row_above` if it is a header for `first_row`, or else column indices from 1."""
    if len(row_above) == len(first_row) and all(cell.strip() for cell in row_above):
        return list(row_above)
    return [str(index + 1) for index in range(len(first_row))]


def reject_rows_above_header(path: Path, rows: Sequence[Sequence[str]], header_index: int) -> None:
    """Raise an error if a row above the header looks like data. Titles are allowed there."""
    if not header_index:
        return
    numeric_masks = [tuple(bool(_NUMBER_PATTERN.fullmatch(cell)) for cell in row) for row in rows]
    # Sorting a sheet together with its header moves the header to the end.
    is_header_last = not any(map(any, numeric_masks[header_index + 1 :]))
    for line_number, numeric_mask in enumerate(numeric_masks[:header_index], 1):
        if sum(numeric_mask) > 2 and (
            is_header_last or numeric_mask in numeric_masks[header_index:]
        ):
            actual = f"data in line {line_number}, above the header in line {header_index + 1}"
            fix = "move the header to the top of the table"
            raise AvgazeError(
                f"{path}, line {line_number}", "the header first, then the data", actual, fix
            )
