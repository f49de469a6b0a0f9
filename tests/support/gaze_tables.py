"""Helpers that write one gaze table for the video `a` and read it back."""

import re
from contextlib import contextmanager

import polars as pl
import pytest

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.gaze.trackers.format_detection import read_gaze_file
from tests.support.labs import list_rows, read_lab_gaze, write_files

GAZE_FILE = "gaze/p.csv"


@contextmanager
def expect_error(**patterns):
    """Expect an `AvgazeError` whose attributes each contain a match of the given pattern."""
    with pytest.raises(AvgazeError) as raised:
        yield raised
    for attribute, pattern in patterns.items():
        assert re.search(pattern, getattr(raised.value, attribute), re.DOTALL), str(raised.value)


def format_csv(header, rows):
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n"


def read_valid_rows(directory, content, *column_names, **options):
    """Return `column_names` of the rows that have a position and are not dropped."""
    rows = read_lab_gaze(write_files(directory, {GAZE_FILE: content}), **options).rows["a"]
    valid_rows = rows.filter(pl.col("drop_reason").is_null()).drop_nulls(["x", "y"])
    values = list_rows(valid_rows, *column_names)
    return [value for (value,) in values] if len(column_names) == 1 else values


def read_only_recording(directory):
    (recording,) = read_gaze_file(directory / GAZE_FILE, {})
    return recording
