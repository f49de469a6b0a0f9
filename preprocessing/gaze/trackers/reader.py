"""Reading of all of a dataset's gaze files, with one result for each recording."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import polars as pl

from avgaze.config.gaze_declaration import GazeDeclaration
from avgaze.core.errors import AvgazeError
from avgaze.core.plugins import load_plugin, translate_plugin_errors
from avgaze.preprocessing.gaze.dialects.column_roles import detect_dialect
from avgaze.preprocessing.gaze.dialects.eye_columns import merge_eye_tables
from avgaze.preprocessing.gaze.dialects.reader import make_unknown_format_error, read_recording
from avgaze.preprocessing.gaze.recording import GazeRecording
from avgaze.preprocessing.gaze.tabular.table import build_table_from_frame
from avgaze.preprocessing.gaze.trackers.bids import get_run_name, merge_run
from avgaze.preprocessing.gaze.trackers.duplicate_exports import (
    find_duplicate_exports,
    get_recording_name,
)
from avgaze.preprocessing.gaze.trackers.file_selection import (
    NO_RECORDING_REASON,
    find_skipped_files,
    is_similar_to_recordings,
)
from avgaze.preprocessing.gaze.trackers.format_detection import read_gaze_file
from avgaze.preprocessing.sources.path_patterns import is_bids
from avgaze.runtime.resources import get_cpu_count

_EYE_IN_PATH = re.compile(r"(?i)(?<![^\W\d_])(left|right|l|r)(?=(eye)?(?![^\W\d_]))")

NamedRecordings = list[tuple[str, GazeRecording]]


def read_gaze_files(
    files: Mapping[str, Path],
    declaration: GazeDeclaration,
    workspace: Path,
    videos: Collection[str],
) -> tuple[NamedRecordings, dict[str, str]]:
    """Read all of a dataset's gaze `files`, which are keyed by their relative paths.

    Return the recordings with their file names, and the reason for skipping each other file.
    """
    skipped_files = {} if declaration.custom_reader else find_skipped_files(files)

    def read_recordings(name: str) -> list[GazeRecording]:
        if declaration.custom_reader:
            return [_read_with_custom_reader(files[name], declaration, workspace)]
        return read_gaze_file(files[name], declaration.columns, files.values())

    names = [name for name in files if name not in skipped_files]
    # A custom reader may not be thread-safe.
    with ThreadPoolExecutor(1 if declaration.custom_reader else get_cpu_count()) as pool:
        recordings_by_file = dict(zip(names, pool.map(read_recordings, names), strict=True))
    recordings = [(name, recording) for name in names for recording in recordings_by_file[name]]
    for name in names or files:
        if recordings_by_file.get(name):
            continue
        if not recordings or is_similar_to_recordings(
            files[name], [recording for _, recording in recordings]
        ):
            raise make_unknown_format_error(
                files[name], has_other_files=len(files) > 1, column_overrides=declaration.columns
            )
        skipped_files[name] = NO_RECORDING_REASON
    if not declaration.custom_reader:
        recordings = _drop_duplicate_exports(
            _merge_eye_files(recordings, skipped_files, videos), skipped_files
        )
    return recordings, dict(sorted(skipped_files.items()))


def _merge_eye_files(
    recordings: NamedRecordings, skipped_files: dict[str, str], videos: Collection[str]
) -> NamedRecordings:
    """Merge per-eye files into one recording, and add all but the first to `skipped_files`."""
    runs: dict[object, NamedRecordings] = defaultdict(list)
    has_left_right_videos = any(map(_EYE_IN_PATH.search, videos))
    for name, recording in recordings:
        key = name if has_left_right_videos else _EYE_IN_PATH.sub("*", name)
        if is_bids(recording.path):
            key = get_run_name(name)
        runs[key, recording.sheet].append((name, recording))
    merged = []
    for run in runs.values():
        names, eyes = zip(*run, strict=True)
        if len(eyes) > 1 and is_bids(eyes[0].path):
            merged.append((names[0], merge_run(eyes)))
        elif len(eyes) == 2 and (averaged := merge_eye_tables(*eyes)):
            merged.append((names[0], averaged))
        else:
            merged += run
            continue
        skipped_files |= dict.fromkeys(names[1:], "averaged with the other eye's file")
    return merged


def _drop_duplicate_exports(
    recordings: NamedRecordings, skipped_files: dict[str, str]
) -> NamedRecordings:
    """Keep one export of each recording, and add its duplicates to `skipped_files`."""
    by_name = defaultdict(list)
    for name, recording in recordings:
        by_name[get_recording_name(name, recording.sheet)].append(recording)
    duplicate_ids = {
        id(export) for group in by_name.values() for export in find_duplicate_exports(group)
    }
    for name, recording in recordings:
        if id(recording) in duplicate_ids:
            skipped_files[f"{name} {recording.sheet}".strip()] = "duplicate exports of a recording"
    return [pair for pair in recordings if id(pair[1]) not in duplicate_ids]


def _read_with_custom_reader(
    path: Path, declaration: GazeDeclaration, workspace: Path
) -> GazeRecording:
    """Read `path` with the user's function that `gaze.reader` names."""
    file, name = declaration.custom_reader or ("", "")
    function = load_plugin(workspace / file, name)
    with translate_plugin_errors(workspace / file, f"{name}() to return a table for {path}"):
        table = function(path)
        frame = pl.from_pandas(table) if hasattr(table, "iloc") else pl.DataFrame(table)
    if not detect_dialect(frame.columns, declaration.columns):
        expected = f"{name}() to return the columns x, y, and frame or time_ms"
        actual = f"the columns {frame.columns} for {path}"
        raise AvgazeError(workspace / file, expected, actual, "rename the returned columns")
    recording = read_recording(build_table_from_frame(path, frame.lazy()), declaration.columns, ())
    return replace(recording, format=f"read by {declaration.reader}")
