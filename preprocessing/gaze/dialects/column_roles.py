"""Detection of a table's dialect from its header, and assignment of columns to roles."""

import re
from collections.abc import Mapping, Sequence

import polars as pl

from avgaze.core.errors import AvgazeError, format_list, make_unknown_name_error
from avgaze.preprocessing.gaze.dialects.dialect import ColumnOverrides, Dialect
from avgaze.preprocessing.gaze.dialects.plain import PLAIN_DIALECT
from avgaze.preprocessing.gaze.dialects.registry import DIALECTS, TRACKER_DIALECTS
from avgaze.preprocessing.gaze.recording import format_option
from avgaze.preprocessing.gaze.tabular.column_names import (
    get_eye,
    has_word,
    normalize_column_name,
    remove_eye_word,
)
from avgaze.preprocessing.gaze.tabular.table import RawTable
from avgaze.preprocessing.media.video_formats import is_video_file

_MAX_LISTED_COLUMNS = 40
_NON_FIXATION_WORDS = (
    "stim.*|video|movie|clip|media|trial|block|session|recording|blink|sacc.*|total"
)


def uses_indices(column_overrides: ColumnOverrides) -> bool:
    """Return whether every override is an index from 1. If one is 0, they are column names."""
    values = [name for name in column_overrides.values() if name]
    return bool(values) and all(re.fullmatch(r"[1-9]\d{0,3}", name) for name in values)


def _find_override_indices(
    header: Sequence[str], column_overrides: ColumnOverrides, role: str
) -> list[int]:
    """Return the indices of the columns that the override for `role` selects."""
    if not (name := column_overrides[role]):
        return []
    exact = [index for index, cell in enumerate(header) if cell.strip() == name]
    matches = exact or [
        index
        for index, cell in enumerate(header)
        if normalize_column_name(cell) == normalize_column_name(name)
    ]
    if uses_indices(column_overrides) or (not matches and re.fullmatch(r"[1-9]\d{0,3}", name)):
        return [int(name) - 1] if int(name) <= len(header) else []
    return matches


def detect_dialect(header: Sequence[str], column_overrides: ColumnOverrides) -> Dialect | None:
    """Return the first dialect whose required roles are all in `header`, or None."""
    names = list(map(normalize_column_name, header))
    override_indices = {
        role: _find_override_indices(header, column_overrides, role) for role in column_overrides
    }
    has_plain_names = {"video", "observer", "x", "y"} <= set(names)
    for dialect in (PLAIN_DIALECT,) if has_plain_names else DIALECTS:
        # A tracker's rules apply only if its own position columns are used.
        if (
            "x" in override_indices
            and dialect is not PLAIN_DIALECT
            and not dialect.is_candidate("x", override_indices["x"], names)
        ):
            continue
        if ("x" not in override_indices or dialect is not PLAIN_DIALECT) and dialect.is_excluded(
            names
        ):
            continue
        if all(
            override_indices[role]
            if role in override_indices
            else dialect.find_candidates(role, names)
            for role in dialect.required_roles
        ):
            return dialect
    return None


def find_columns(
    table: RawTable, head: pl.DataFrame, dialect: Dialect, column_overrides: ColumnOverrides
) -> dict[str, int]:
    """Return the column index of each role. `head` holds the first rows of `table`."""
    header, names = table.header, list(map(normalize_column_name, table.header))
    override_indices = {
        role: _find_override_indices(header, column_overrides, role) for role in column_overrides
    }
    for role, name in column_overrides.items():
        if name and not override_indices[role]:
            raise make_unknown_name_error(f"{table.path}: gaze.columns", "column", name, header)
    assigned_indices = {index for matches in override_indices.values() for index in matches}
    indices: dict[str, int] = {}
    for role in dict.fromkeys([*dialect.columns, *override_indices]):
        if role in override_indices:
            matches = override_indices[role]
        elif (dialect.is_plain and _is_superseded(role, names)) or (
            role in ("x2", "y2") and "x" in override_indices
        ):
            continue
        else:
            matches = [
                index
                for index in dialect.find_candidates(role, names)
                if index not in assigned_indices
            ]
        if len(matches) > 1 and role not in ("trial", "event"):
            fix = "remove all but one of these columns"
            if role in {*PLAIN_DIALECT.columns, *override_indices}:
                fix += f", or choose one with {format_option('columns', f'{role}=NAME')}"
            actual = f"the columns {format_list(header[index] for index in matches)}"
            raise AvgazeError(table.path, f"exactly one column for `{role}`", actual, fix)
        if matches:
            indices[role] = matches[0]
    if dialect.is_plain and "x" not in override_indices:
        indices = _find_right_eye(header, indices) | indices
    if dialect.video_variable_patterns and "video" not in column_overrides:
        indices |= _find_video_variable(table, head, dialect, indices)
    start, end = (names[indices[role]] if role in indices else "" for role in ("time", "end"))
    # `offset` is a time only together with `onset`, and `end` is a sample number if `start` is one.
    is_unpaired = "offset" in end and "onset" not in start
    is_unpaired |= end == "end" and "start" in names and start not in ("start", "")
    if is_unpaired and "end" not in column_overrides:
        del indices["end"]
    _require_columns(table, dialect, column_overrides, indices)
    return indices


def _is_superseded(role: str, names: Sequence[str]) -> bool:
    """Return whether to leave `role` unassigned because a `frame` or `time_ms` column exists.

    In such a table, a column such as `time` may hold the time of day.
    """
    exact = {"frame": "frame", "time": "time_ms", "end": "end_ms"}
    return role in exact and exact[role] not in names and not {"frame", "time_ms"}.isdisjoint(names)


def _find_right_eye(header: Sequence[str], indices: Mapping[str, int]) -> dict[str, int]:
    """Return the indices of `x2` and `y2`: the right-eye columns that match left-eye x and y."""
    return {
        f"{axis}2": index
        for axis in "xy"
        if axis in indices and get_eye(header[indices[axis]]) == "left"
        for index, name in enumerate(header)
        if get_eye(name) == "right"
        and remove_eye_word(name) == remove_eye_word(header[indices[axis]])
    }


def _find_video_variable(
    table: RawTable, head: pl.DataFrame, dialect: Dialect, indices: Mapping[str, int]
) -> dict[str, int]:
    """Find the one unused column that holds video file names, or else is named like a video."""
    unused_indices = [index for index in range(len(table.header)) if index not in indices.values()]
    values = {
        index: head[str(index)].drop_nulls().unique().str.strip_chars()
        for index in unused_indices
        if head[str(index)].dtype == pl.String
    }
    by_values = [
        index
        for index, names in values.items()
        if any(map(is_video_file, names))
        and not has_word(table.header[index], "webcam|next|prev.*")
    ]
    by_name = (
        [
            index
            for index in unused_indices
            if re.fullmatch(pattern, normalize_column_name(table.header[index]))
        ]
        for pattern in dialect.video_variable_patterns
    )
    matches = next((matches for matches in (by_values, *by_name) if len(matches) == 1), [])
    return {"fallback_video": matches[0]} if matches else {}


def _require_columns(
    table: RawTable, dialect: Dialect, column_overrides: ColumnOverrides, indices: Mapping[str, int]
) -> None:
    """Raise an error if a required role has no column, or a duration column is ambiguous."""
    actual = f"the columns {format_list(table.header, _MAX_LISTED_COLUMNS)}"
    unused_names = [
        name for index, name in enumerate(table.header) if index not in indices.values()
    ]
    other_eye = {"x2", "y2"} if indices.keys() & {"x2", "y2"} else set()
    if missing := sorted(other_eye.union(dialect.required_roles) - {"observer", *indices}):
        expected = f"a separate column for `{missing[0]}`"
        fix = "correct the header, or the setting `gaze.columns`"
        raise AvgazeError(table.path, expected, actual, fix)
    alternatives = [
        [role for role in roles if role not in indices] for roles in dialect.alternative_roles
    ]
    if alternatives and all(alternatives):
        min_missing_count = min(map(len, alternatives))
        expected = " or ".join(
            " and ".join(map(dialect.get_column_name, roles))
            for roles in alternatives
            if len(roles) == min_missing_count
        )
        raise AvgazeError(table.path, f"the column {expected}", actual, "add it to the export")
    if not alternatives and indices.keys().isdisjoint({"frame", "time"}):
        fix = "add a column `frame` or `time_ms`"
        if unused_names:
            fix = f"name it with {format_option('columns', 'time=NAME')}, or frame=NAME; or {fix}"
        raise AvgazeError(table.path, "a column of frames or times", actual, fix)
    durations = [
        name
        for name in unused_names
        if re.search(r"(\b|_)dur(\b|_)|duration", normalize_column_name(name))
        and not has_word(name, _NON_FIXATION_WORDS)
    ]
    has_extent = not {*indices, *column_overrides}.isdisjoint({"duration", "end", "last_frame"})
    if dialect.is_plain and "duration" in dialect.columns and durations and not has_extent:
        fix = (
            f"if it holds fixation durations, pass {format_option('columns', 'duration=NAME')}; "
            "if the rows are samples, pass --columns duration="
        )
        raise AvgazeError(
            table.path,
            "fixation durations in a column duration_ms",
            f"the unrecognized duration column {format_list(durations)}",
            fix,
        )


def describe_missing_columns(
    header: Sequence[str], column_overrides: ColumnOverrides
) -> tuple[str, str] | None:
    """Describe what `header` lacks to match the closest dialect, and how to fix it.

    Return None if `header` resembles no dialect.
    """
    names = list(map(normalize_column_name, header))

    def list_roles(dialect: Dialect) -> list[str]:
        return [role for role in dialect.columns if dialect.find_candidates(role, names)]

    columns = format_list((name.strip() for name in header), _MAX_LISTED_COLUMNS)
    override_indices = {
        role: _find_override_indices(header, column_overrides, role) for role in column_overrides
    }
    plain_roles = {*list_roles(PLAIN_DIALECT), *filter(override_indices.get, override_indices)}
    tracker = max(TRACKER_DIALECTS, key=lambda dialect: len(list_roles(dialect)))
    if "x" not in override_indices and len(roles := list_roles(tracker)) > max(len(plain_roles), 1):
        missing = [
            tracker.get_column_name(role) for role in tracker.required_roles if role not in roles
        ]
        if missing:
            actual = f"{tracker.name} with no column {' or '.join(missing)}; it has {columns}"
            return actual, f"export it again with {' and '.join(missing)}"
    if not plain_roles or len(header) < 2:
        return None
    if unknown_names := [
        repr(column_overrides[role])
        for role in "xy"
        if role in override_indices and not override_indices[role]
    ]:
        return f"no column {' or '.join(unknown_names)} among {columns}", "correct --columns"
    missing = [axis for axis in "xy" if axis not in plain_roles] or ["x", "y"]
    fix = f"add the gaze position as {' and '.join(missing)}"
    if len(header) - len(plain_roles - {*missing}) >= len(missing):
        assignments = ",".join(f"{axis}=NAME" for axis in missing)
        fix = f"name your columns with {format_option('columns', assignments)}"
    return f"no column for {' and '.join(missing)} among {columns}", fix
