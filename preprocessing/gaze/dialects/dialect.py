"""The `Dialect` class, which describes one kind of gaze table."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import polars as pl

from avgaze.config.gaze_declaration import OnsetMode, TimeUnit
from avgaze.preprocessing.gaze.recording import CoordinateSpace, GazeRecording

MIN_CONFIDENCE = 0.6  # The default threshold of Pupil Player.
VIDEO_COLUMN_PATTERNS = (
    "video",
    "(video|movie|clip|film)(_?(name|file|id|file_?name))?",
    "(stimulus|stimuli|stim|media)(_?(name|file|id|file_?name))?",
)
_OTHER_AXIS = {"x": "y", "y": "x"}

# The setting `gaze.columns`. For each role: a column name, an index from 1, or "" for no column.
ColumnOverrides = Mapping[Any, str]


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """The column names and the conventions of one kind of gaze table.

    A role is the meaning of a column, such as `x`, `time` or `observer`. `x2` and `y2` are the
    second eye's position. A dialect may define further roles, which are read as numbers for use in
    its conditions. All column patterns are regular expressions that must match the whole result of
    `normalize_column_name`.
    """

    name: str
    # The column patterns of each role, in order of preference.
    columns: dict[str, str | Sequence[str]]
    required_roles: tuple[str, ...] = ("time", "x", "y")
    # At least one of these sets of roles is required too.
    alternative_roles: tuple[tuple[str, ...], ...] = ()
    # A table with a matching column is not in this dialect.
    excluded_column_pattern: str | None = None
    # Patterns for a trial variable that names the video, if no column holds video file names.
    video_variable_patterns: Sequence[str] = ()
    is_plain: bool = False  # Rows may be in any order, and column names may state units.
    detects_markers: bool = False  # Unassigned columns may hold validity flags or event labels.
    may_restart: bool = False  # The clock restarts when a viewing is repeated.
    space: CoordinateSpace = field(default_factory=CoordinateSpace)
    time_unit: TimeUnit | None = None  # Applies unless the column name states a unit.
    onset: OnsetMode | None = None
    first_frame: int | None = None
    # When an eye has no position, keyed by the suffix of its columns: "" or "2".
    lost_conditions: dict[str, pl.Expr] = field(default_factory=dict)
    # When a row is dropped, keyed by the reason.
    drop_conditions: dict[str, pl.Expr] = field(default_factory=dict)
    adjust_rows: Callable[[pl.DataFrame], pl.DataFrame] = lambda rows: rows
    # Returns new values for fields of this class, inferred from the path and the rows.
    infer_overrides: Callable[[Path, pl.DataFrame], dict[str, Any]] = lambda _path, _rows: {}
    # Completes the recording from the export's other files, which are among the given paths.
    apply_sidecars: Callable[[GazeRecording, Collection[Path]], GazeRecording] = (
        lambda recording, _source_paths: recording
    )
    message_patterns: dict[str, str] = field(default_factory=dict)

    def is_excluded(self, names: Sequence[str]) -> bool:
        """Return whether one of the normalized column `names` rules out this dialect."""
        return any(
            self.excluded_column_pattern and re.fullmatch(self.excluded_column_pattern, name)
            for name in names
        )

    def is_candidate(self, role: str, indices: Sequence[int], names: Sequence[str]) -> bool:
        """Return whether `indices` are exactly the columns that this dialect finds for `role`."""
        return bool(indices) and indices == self.find_candidates(role, names)

    def get_column_name(self, role: str) -> str:
        """Return the usual name of the column for `role`, for use in error messages."""
        patterns = self.columns[role]
        pattern = patterns if isinstance(patterns, str) else patterns[0]
        return re.sub(r"\(.*", "", pattern).upper()

    def find_candidates(self, role: str, names: Sequence[str]) -> list[int]:
        """Return the indices of the `names` that match the best pattern for `role`.

        For x and y, a pattern that matches on both axes is preferred. This keeps a lone `X`, which
        is R's name for its row numbers, from being read as a position.
        """
        ranked_matches = self._list_matches_by_pattern(role, names)
        if role in _OTHER_AXIS:
            other_axis_matches = self._list_matches_by_pattern(_OTHER_AXIS[role], names)
            ranked_matches = [
                matches
                for matches, other_matches in zip(ranked_matches, other_axis_matches, strict=False)
                if other_matches
            ] + ranked_matches
        return list(next(filter(None, ranked_matches), ()))

    def _list_matches_by_pattern(self, role: str, names: Sequence[str]) -> list[tuple[int, ...]]:
        patterns, header = self.columns.get(role, ()), tuple(names)
        return [
            _find_matches(pattern, header)
            for pattern in ([patterns] if isinstance(patterns, str) else patterns)
        ]


@lru_cache(maxsize=4096)  # Thousands of files in a study share one header.
def _find_matches(pattern: str, names: tuple[str, ...]) -> tuple[int, ...]:
    return tuple(index for index, name in enumerate(names) if re.fullmatch(pattern, name))
