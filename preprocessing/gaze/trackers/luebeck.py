"""Parser for the Lübeck lab's `.coord` and ARFF files, each of one observer on one video."""

import re
from dataclasses import replace

import polars as pl

from avgaze.preprocessing.gaze.dialects.column_mapping import read_table
from avgaze.preprocessing.gaze.dialects.dialect import Dialect
from avgaze.preprocessing.gaze.recording import CoordinateSpace, FloatPair, GazeRecording
from avgaze.preprocessing.gaze.tabular.delimited import read_lines
from avgaze.preprocessing.gaze.tabular.table import build_table_from_lines
from avgaze.preprocessing.gaze.trackers.tracker_file import TrackerFile

_TEXT = pl.col("text")
_EVENT = pl.col("event").cast(pl.String).str.to_uppercase()
_DIALECT = Dialect(
    name="Lübeck",
    columns={name: name for name in ("time", "x", "y", "confidence")}
    | {"event": "eye_movement_type"},
    time_unit="us",
    lost_conditions={"": pl.col("confidence") == 0},
    drop_conditions={"blink": _EVENT == "BLINK", "saccade": _EVENT.is_in(["SACCADE", "PSO"])},
)


def is_luebeck(file: TrackerFile) -> bool:
    """Return whether `file` is a `.coord` or ARFF file."""
    return bool(re.search(r"(?im)^(gaze \d+ \d+\s*$|@relation\s)", file.prefix_text))


def read_luebeck(file: TrackerFile) -> GazeRecording:
    """Read a `.coord` or ARFF file."""
    path, prefix = file.path, file.prefix_text

    def find_stated_values(*patterns: str, scale: float = 1) -> list[float]:
        matches = (re.search(rf"(?im){pattern}\s+(\d+\.?\d*)", prefix) for pattern in patterns)
        return [float(match[1]) * scale for match in matches if match and float(match[1])]

    if attributes := re.findall(r"(?im)^@attribute\s+(\S+)", prefix):
        variant, header = "ARFF", attributes
        size_px = find_stated_values("METADATA width_px", "METADATA height_px")
        size_cm = find_stated_values("METADATA width_mm", "METADATA height_mm", scale=0.1)
        distance_cm = find_stated_values("METADATA distance_mm", scale=0.1)
    else:
        variant, header = ".coord", ["time", "x", "y", "confidence"]
        size_px = find_stated_values("^gaze", r"^gaze \d+")
        size_cm = find_stated_values("^geometry.* width", "^geometry.* height", scale=100)
        distance_cm = find_stated_values("^geometry distance", scale=100)
    lines = read_lines(path).filter(_TEXT.str.contains(r"^\s*-?\d"))
    # ARFF writes a missing value as a question mark, and may quote a nominal value.
    cells = _TEXT.str.replace_all("?", "nan", literal=True).str.extract_all(r"""[^\s,'"]+""")
    table = build_table_from_lines(path, header, lines, cells)
    space = CoordinateSpace(
        on_screen=bool(_to_size(size_px)),
        units="pixels",
        screen=_to_size(size_px),
        is_video_area=True,
        screen_cm=_to_size(size_cm),
        distance_cm=next(iter(distance_cm), None),
    )
    recording = read_table(table, _DIALECT, file.column_overrides)
    return replace(recording, format=f"Lübeck {variant}", space=space, onset="time_zero")


def _to_size(values: list[float]) -> FloatPair | None:
    return (values[0], values[1]) if len(values) == 2 else None
