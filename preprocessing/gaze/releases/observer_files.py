"""Parsing of headerless, whitespace-separated text files that hold one observer each."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import polars as pl

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.gaze.schema import MAX_VALID_MAGNITUDE
from avgaze.preprocessing.sources.layout import SourceFile, read_files


def read_observer_files(files: Sequence[SourceFile], columns: dict[str, str]) -> pl.DataFrame:
    """Read `files` into one table with the additional column `observer`.

    `columns` maps each column name to a NumPy dtype. An observer's second file is labeled
    `<observer>#2`.
    """
    tables, viewing_counts = [], Counter[str]()
    for file, content in read_files(files):
        viewing_counts[file.label] += 1
        observer = file.label + (
            f"#{viewing_counts[file.label]}" if viewing_counts[file.label] > 1 else ""
        )
        table = read_columns(file, content, columns)
        tables.append(table.with_columns(observer=pl.lit(observer)))
    return pl.concat(tables)


def read_columns(file: SourceFile, content: bytes, columns: dict[str, str]) -> pl.DataFrame:
    """Parse `content` into a table. `columns` maps each column name to a NumPy dtype."""
    text, row_dtype = content.decode("utf-8-sig", "replace"), np.dtype(list(columns.items()))
    try:
        rows = np.empty(0, row_dtype)
        if text.strip():  # Comments are disabled, because NumPy would drop such lines uncounted.
            rows = np.loadtxt(text.splitlines(), row_dtype, comments=None, ndmin=1)
    except ValueError as error:
        expected = f"{len(columns)} columns separated by whitespace: {', '.join(columns)}"
        raise AvgazeError(str(file), expected, str(error)[:200], "fetch the file again") from None
    numbers = pl.col(pl.Float64)
    table = pl.DataFrame({name: rows[name] for name in columns})
    return table.with_columns(pl.when(numbers.abs() < MAX_VALID_MAGNITUDE).then(numbers))
