"""The registry of tracker formats, and detection of a file's format."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from avgaze.preprocessing.gaze.dialects.dialect import ColumnOverrides
from avgaze.preprocessing.gaze.dialects.reader import read_table_file
from avgaze.preprocessing.gaze.recording import GazeRecording
from avgaze.preprocessing.gaze.trackers.bids import read_bids
from avgaze.preprocessing.gaze.trackers.eyelink import is_asc, is_edf, read_asc, reject_edf
from avgaze.preprocessing.gaze.trackers.luebeck import is_luebeck, read_luebeck
from avgaze.preprocessing.gaze.trackers.smi import is_smi, read_smi
from avgaze.preprocessing.gaze.trackers.tracker_file import TrackerFile
from avgaze.preprocessing.sources.path_patterns import is_bids


class TrackerFormat(NamedTuple):
    """An export format that needs a dedicated parser."""

    name: str
    matches: Callable[[TrackerFile], bool]
    parse: Callable[[TrackerFile], GazeRecording | None]  # None if the file holds no gaze.


# Add a new format here. The first format that matches a file is used.
TRACKER_FORMATS = (
    TrackerFormat("BIDS", lambda file: is_bids(file.path), read_bids),
    TrackerFormat("EyeLink EDF", is_edf, reject_edf),
    TrackerFormat("EyeLink ASC", is_asc, read_asc),
    TrackerFormat("SMI", is_smi, read_smi),
    TrackerFormat("Lübeck", is_luebeck, read_luebeck),
)


def detect_format(file: TrackerFile) -> TrackerFormat | None:
    """Return the first of `TRACKER_FORMATS` that matches `file`, or None."""
    return next((candidate for candidate in TRACKER_FORMATS if candidate.matches(file)), None)


def read_gaze_file(
    path: Path, column_overrides: ColumnOverrides, source_paths: Collection[Path] = ()
) -> list[GazeRecording]:
    """Return the recordings in the file at `path`, or an empty list if it holds no known gaze.

    A file that matches no tracker format is read as a table. Sidecar files are looked up among
    `source_paths`.
    """
    file = TrackerFile(path, column_overrides, source_paths)
    if tracker_format := detect_format(file):
        recording = tracker_format.parse(file)
        return [recording] if recording else []
    return read_table_file(path, file.prefix, column_overrides, source_paths)
