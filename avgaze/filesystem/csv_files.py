"""Writing and reading CSV, with text escaped so that spreadsheets do not run it as a formula."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "'")


def format_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    """Return `rows` as CSV text, with a quote before text that could start a formula."""
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _escape_cell(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def read_csv(path: Path) -> list[dict[str, str]]:
    """Return the rows of a file written with `format_csv`, with the escaping removed."""
    with path.open(encoding="utf-8", newline="") as file:
        return [
            {key: _unescape_cell(cell) for key, cell in row.items()}
            for row in csv.DictReader(file, restval="")
        ]


def _unescape_cell(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and cell.startswith(_FORMULA_PREFIXES, 1) else cell


def _escape_cell(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES) else value
