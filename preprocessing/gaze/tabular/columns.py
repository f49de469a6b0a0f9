"""Conversion of a table's cells to numbers and labels."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import polars as pl

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.gaze.schema import MAX_VALID_MAGNITUDE
from avgaze.preprocessing.gaze.tabular.cell_formats import MISSING_VALUES
from avgaze.preprocessing.gaze.tabular.raw_files import iter_chunks, translate_read_errors
from avgaze.preprocessing.gaze.tabular.table import OVERFLOW_COLUMN, RawTable, reject_invalid_rows

_BATCH_ROW_COUNT = 250_000


def read_columns(
    table: RawTable,
    *,
    texts: Mapping[str, int],
    numbers: Mapping[str, int],
    labels: Mapping[str, int] | None = None,
) -> pl.DataFrame:
    """Read and convert columns of `table`, skipping empty rows and repeated headers.

    `texts`, `numbers` and `labels` map output names to column indices. The result also has the
    column `line`. `labels` are text columns that are ignored in deciding whether a row is empty.
    """
    parsers = {name: _NumericColumnParser(table, column) for name, column in numbers.items()}
    used_columns = [str(column) for column in dict.fromkeys([*texts.values(), *numbers.values()])]
    texts, batches = {**texts, **(labels or {})}, []
    with translate_read_errors(table.path):
        has_quotes = table.separator and _has_quotes(table.path)
        for cells in table.cells.collect_batches(chunk_size=_BATCH_ROW_COUNT):
            if has_quotes:
                _check_quotes(table, cells, len(used_columns))
            if table.separator and cells[OVERFLOW_COLUMN].count():
                overflowing_rows = cells.filter(pl.col(OVERFLOW_COLUMN).str.strip_chars() != "")
                reject_invalid_rows(
                    table, overflowing_rows, OVERFLOW_COLUMN, f"at most {len(table.header)} cells"
                )
            batches.append(_convert_batch(table, cells, texts, parsers, used_columns))
        if not batches:
            return _convert_batch(
                table, table.cells.clear().collect(), texts, parsers, used_columns
            )
    has_points = any(parser.has_points for parser in parsers.values())
    # If three digits follow every comma, decimal marks and thousands separators look alike.
    if has_points or all(parser.could_be_thousands for parser in parsers.values()):
        for parser in parsers.values():
            parser.reject_commas()
    return pl.concat(batches)


def _convert_batch(
    table: RawTable,
    cells: pl.DataFrame,
    texts: Mapping[str, int],
    parsers: Mapping[str, _NumericColumnParser],
    used_columns: Sequence[str],
) -> pl.DataFrame:
    values = {name: parser.cast_values(cells) for name, parser in parsers.items()}
    if all(column.has_nulls() for column in values.values()):
        text = {
            key: pl.col(key).cast(pl.String).fill_null("").str.strip_chars() for key in used_columns
        }
        is_empty = pl.all_horizontal(cell == "" for cell in text.values())
        is_header = pl.all_horizontal(
            text[str(parser.index)].str.to_lowercase() == parser.name.lower()
            for parser in parsers.values()
        )
        if (should_skip := cells.select(is_empty | is_header).to_series()).any():
            cells = cells.filter(~should_skip)
            values = {name: column.filter(~should_skip) for name, column in values.items()}
    values = {
        name: _mask_sentinel_values(parsers[name].parse_remaining_cells(cells, column))
        for name, column in values.items()
    }
    labels = {name: _convert_labels(cells[str(column)]) for name, column in texts.items()}
    return pl.DataFrame({"line": cells["line"], **labels, **values}).rechunk()


def _mask_sentinel_values(values: pl.Series) -> pl.Series:
    """Replace by null the huge values, such as 3.4e38, that trackers write for lost samples."""
    if all(
        abs(cast(float, extreme) or 0) < MAX_VALID_MAGNITUDE
        for extreme in (values.min(), values.max())
    ):
        return values
    return values.set((values.abs() >= MAX_VALID_MAGNITUDE).fill_null(False), None)


def _convert_labels(cells: pl.Series) -> pl.Series:
    if cells.dtype.is_float():  # A spreadsheet stores the label 7 as 7.0.
        cells = cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    labels = cells.cast(pl.String).cast(pl.Categorical)
    if all(label and label == label.strip() for label in labels.unique() if label is not None):
        return labels
    return cells.cast(pl.String).str.strip_chars().replace("", None).cast(pl.Categorical)


def _has_quotes(path: Path) -> bool:
    """Return whether the file has a quotation mark, which is cheaper than `_check_quotes`."""
    return any(b'"' in chunk for chunk in iter_chunks(path))


def _check_quotes(table: RawTable, cells: pl.DataFrame, used_column_count: int) -> None:
    """Raise an error if an unbalanced quotation mark has joined several rows into one cell."""
    text = pl.col(pl.String).str
    embedded_row_pattern = rf"\n([^\n]*{re.escape(table.separator)}){{{used_column_count - 1}}}"
    multiline_rows = cells.filter(pl.any_horizontal(text.contains("\n", literal=True)))
    joined_rows = multiline_rows.filter(pl.any_horizontal(text.contains(embedded_row_pattern)))
    if joined_rows.height:
        subject = f"{table.path}, line {joined_rows['line'][0]}"
        actual = "several rows inside one quoted cell"
        fix = "remove the unbalanced quotation mark from the file"
        raise AvgazeError(subject, "one row in each line", actual, fix)


class _NumericColumnParser:
    """Converts one column to floats, batch by batch.

    Whether a comma is a decimal mark or a thousands separator is decided after the last batch.
    """

    _EXPECTED = "a number without a unit or a thousands separator"

    def __init__(self, table: RawTable, index: int) -> None:
        self.table, self.index, self.name = table, index, table.header[index].strip()
        self.first_comma_row = pl.DataFrame()
        self.has_points, self.could_be_thousands = False, True

    def cast_values(self, cells: pl.DataFrame) -> pl.Series:
        """Cast the column to floats. Cells that need further parsing become null."""
        column = cells[str(self.index)]
        if not (column.dtype.is_numeric() or column.dtype in (pl.String, pl.Null, pl.Boolean)):
            expected, fix = "a numeric column", "store the column as plain numbers"
            raise AvgazeError(
                f"{self.table.path}, column {self.name}", expected, f"the type {column.dtype}", fix
            )
        values = column.cast(pl.Float64, strict=False)
        if values.is_nan().any():
            values = values.fill_nan(None)
        if column.dtype == pl.String:
            self.has_points = self.has_points or bool((values != values.floor()).any())
        return values

    def parse_remaining_cells(self, cells: pl.DataFrame, values: pl.Series) -> pl.Series:
        """Parse the cells that are null in `values`, allowing spaces and decimal commas."""
        column = str(self.index)
        if cells[column].dtype != pl.String or values.null_count() == cells[column].null_count():
            return values
        null_indices = values.is_null().arg_true()
        unparsed_rows = pl.DataFrame(
            {"line": cells["line"][null_indices], column: cells[column][null_indices]}
        )
        unparsed_rows = unparsed_rows.with_columns(pl.col(column).fill_null("").str.strip_chars())
        text = unparsed_rows[column]
        self.has_points = self.has_points or text.str.contains(r"\.\d").any()
        comma_rows = unparsed_rows.filter(text.str.contains(",", literal=True))
        if not self.first_comma_row.height:
            self.first_comma_row = comma_rows.head(1)
        self.could_be_thousands &= (
            comma_rows[column].str.contains(r"^-?[1-9]\d{0,2}(,\d{3})+$").all()
        )
        parsed_values = (
            text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False).fill_nan(None)
        )
        invalid_rows = unparsed_rows.filter(parsed_values.is_null()).filter(
            ~pl.col(column).str.to_lowercase().is_in(MISSING_VALUES)
        )
        reject_invalid_rows(self.table, invalid_rows, column, self._EXPECTED, self.name)
        return values.scatter(null_indices, parsed_values)

    def reject_commas(self) -> None:
        """Raise an error if any cell of the column had a comma."""
        reject_invalid_rows(
            self.table, self.first_comma_row, str(self.index), self._EXPECTED, self.name
        )
