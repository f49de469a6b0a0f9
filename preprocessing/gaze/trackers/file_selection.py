"""Selection of the files to parse in a directory that holds gaze and unrelated files."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from avgaze.preprocessing.gaze.recording import GazeRecording
from avgaze.preprocessing.gaze.tabular.column_names import normalize_column_name
from avgaze.preprocessing.gaze.tabular.delimited import find_header
from avgaze.preprocessing.gaze.tabular.raw_files import decode_prefix, read_file_prefix
from avgaze.preprocessing.gaze.tabular.reader import PARQUET_SIGNATURE, ZIP_SIGNATURE
from avgaze.preprocessing.gaze.trackers.eyelink import is_edf, reject_edf
from avgaze.preprocessing.gaze.trackers.format_detection import detect_format
from avgaze.preprocessing.gaze.trackers.tracker_file import TrackerFile
from avgaze.preprocessing.media.video_formats import is_video_file
from avgaze.preprocessing.sources.path_patterns import find_sidecars

NO_RECORDING_REASON = "not gaze recordings"
GAZE_SUFFIX = re.compile(
    r"(?i)\.(csv|tsv|txt|dat|xlsx?|xlsm|ods|parquet|asc|gazedata|coord|arff|edf)(\.gz)?$"
)
# Documentation may quote a recording's header and rows as an example.
_README = re.compile(r"(?i)(^|/)(readme|licen[cs]e|changes|changelog)(\.\w+)?$")
_DOCUMENTATION_OR_CODE = re.compile(r"(?i)\.(md|rst|html?|tex|json|ya?ml|ipynb|py|m|r|rmd|sh)$")
_BACKUP_SUFFIX = re.compile(r"(?i)(~|\.(bak|backup|old|orig|tmp|part|crdownload))$")
_DATA_LINE = re.compile(r'(^|[,;\t|]) *"?-?\d[\d.]*"? *([,;\t|]|$)|^\s*(\S+ +)*?-?[\d.]+ +-?[\d.]+')
# The export directories of these formats also contain tables that are not gaze.
_FORMATS_WITH_OTHER_TABLES = ("Pupil", "BIDS", "Gazepoint")


def find_skipped_files(files: Mapping[str, Path]) -> dict[str, str]:
    """Return the names of the `files` that need no parsing, each with the reason."""
    skipped = {}
    sidecars = find_sidecars([name for name in files if "_physio.tsv" in name], files)
    paths = set(files.values())
    for name, path in files.items():
        if name.lower().endswith(".edf"):
            if paths.isdisjoint(map(path.with_suffix, (".asc", ".ASC", ".asc.gz"))):
                reject_edf(TrackerFile(path))
            skipped[name] = "already converted to .asc"
        elif len(files) == 1:
            continue
        elif (original := _BACKUP_SUFFIX.sub("", name)) != name and original in files:
            skipped[name] = "backups"
        elif name in sidecars or _README.search(name) or is_video_file(name):
            skipped[name] = NO_RECORDING_REASON
        elif not path.stat().st_size:
            skipped[name] = "empty"
        elif not GAZE_SUFFIX.search(name) and not _can_contain_gaze(path):
            skipped[name] = NO_RECORDING_REASON
    return skipped


def _can_contain_gaze(path: Path) -> bool:
    """Return whether the content of a file with an unknown extension resembles gaze data."""
    file = TrackerFile(path)
    prefix = file.prefix
    if prefix.startswith(ZIP_SIGNATURE):  # A zip file can hold gaze only if it is a workbook.
        return b"xl/" in prefix or b"opendocument.spreadsheet" in prefix
    if prefix.startswith(PARQUET_SIGNATURE) or is_edf(file):
        return True
    text = file.prefix_text
    if _DOCUMENTATION_OR_CODE.search(path.name):  # Accept it only if every line is a data row.
        rows = [line[:1000] for line in text.splitlines()[1:100] if line.strip()]
        return bool(rows) and all(map(_DATA_LINE.search, rows))
    is_export = detect_format(file) is not None
    return "\0" not in text[:1000] and (is_export or _has_data_rows(text))


def _has_data_rows(text: str) -> bool:
    lines = [line[:1000] for line in text.splitlines()[:1000] if line.strip()]
    return 2 * sum(bool(_DATA_LINE.search(line)) for line in lines) >= max(1, len(lines))


def is_similar_to_recordings(path: Path, recordings: Collection[GazeRecording]) -> bool:
    """Return whether an unrecognized file resembles `recordings`, so that its header is faulty."""
    comparable_recordings = [
        recording
        for recording in recordings
        if not recording.format.startswith(_FORMATS_WITH_OTHER_TABLES)
    ]
    text = decode_prefix(read_file_prefix(path))
    if any(
        recording.path.suffix.lower() == path.suffix.lower() for recording in comparable_recordings
    ):
        return "\0" in text or _has_data_rows(text)
    headers = {
        frozenset(
            map(normalize_column_name, [*recording.columns.values(), *recording.unused_columns])
        )
        for recording in comparable_recordings
    }

    def is_similar_header(names: Collection[str]) -> bool:
        normalized_names = set(map(normalize_column_name, names))
        return any(
            len(normalized_names) == len(header) < 2 * len(normalized_names & header)
            for header in headers
        )

    return "\0" not in text and find_header(text.splitlines(), is_similar_header) is not None
