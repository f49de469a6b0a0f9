"""Helpers for the readers of MATLAB files (v5 or v7.3)."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from avgaze.core.errors import AvgazeError
from avgaze.core.input_limits import MAX_GAZE_ROWS, MAX_IMAGE_SIDE
from avgaze.preprocessing.gaze.schema import MAX_VALID_MAGNITUDE
from avgaze.runtime.sandbox import ParserError, run_in_sandbox
from avgaze.runtime.sandboxed_parsers import read_matlab_variables


@contextmanager
def translate_matlab_errors(path: str | Path, expected_content: str) -> Iterator[None]:
    """Convert any exception from parsing or indexing the file `path` to an AvgazeError."""
    try:
        yield
    except AvgazeError:
        raise
    except Exception as error:  # A malformed file can hold any type in any field.
        actual = str(error) if isinstance(error, ParserError) else repr(error)[:300]
        raise AvgazeError(
            path, f"a MATLAB file with {expected_content}", actual, "fetch the file again"
        ) from None


def read_matlab_file(path: Path, names: list[str] | None = None) -> Any:
    """Read the variables `names` (None for all) from `path`, in a sandboxed process."""
    return run_in_sandbox(path, path.stat().st_size, read_matlab_variables, path, names)


def to_real_numbers(values: Any) -> Any:
    """Convert `values` to floats, with NaN for those too large to be a position or a time."""
    numbers = np.asarray(values).astype(np.float64, casting="same_kind")
    return np.where(np.abs(numbers) < MAX_VALID_MAGNITUDE, numbers, np.nan)


def validate_frame_size(width: Any, height: Any) -> tuple[int, int]:
    """Return `width` and `height` as integers, or raise ValueError if they are out of range."""
    sides = to_real_numbers([width, height])
    if not ((sides >= 1) & (sides <= MAX_IMAGE_SIDE.maximum)).all():
        raise ValueError(f"the video size {width}x{height} is out of range")
    return int(width), int(height)


def convert_tracks_to_rows(path: Path, video: str, tracks: Any) -> pl.DataFrame:
    """Convert `tracks` of shape (coordinate, frame, observer), with x before y, to gaze rows."""
    if not isinstance(video, str):
        raise ValueError(f"the video name {video!r} is not a string")
    MAX_GAZE_ROWS.check_value(path, np.size(tracks) / 2)
    tracks = np.atleast_3d(to_real_numbers(tracks))
    if tracks.ndim != 3 or not 2 <= len(tracks) <= 4:
        raise ValueError(f"{video} has the shape {tracks.shape}, not (2, frames, observers)")
    frame, observer = np.indices(tracks.shape[1:]).reshape(2, -1)
    columns = {
        "frame": frame,
        "observer": observer + 1,
        "x": tracks[0].ravel(),
        "y": tracks[1].ravel(),
    }
    rows = pl.DataFrame(columns, nan_to_null=True)
    return rows.with_columns(pl.col("observer").cast(pl.String), video=pl.lit(video))
