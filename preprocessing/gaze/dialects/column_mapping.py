"""Conversion of a table to a gaze recording, according to its dialect."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import polars as pl

from avgaze.config.gaze_declaration import PositionUnit, TimeUnit
from avgaze.core.errors import AvgazeError, format_list
from avgaze.preprocessing.gaze.dialects import time_columns
from avgaze.preprocessing.gaze.dialects.column_roles import find_columns
from avgaze.preprocessing.gaze.dialects.dialect import ColumnOverrides, Dialect
from avgaze.preprocessing.gaze.dialects.eye_columns import (
    find_eye_column,
    mask_lost_eye,
    merge_eye_columns,
    merge_eye_rows,
)
from avgaze.preprocessing.gaze.dialects.marker_columns import (
    combine_markers,
    find_markers,
    is_confidence_name,
)
from avgaze.preprocessing.gaze.dialects.viewing_columns import (
    UnclassifiedColumn,
    fill_block_names,
    get_clock_column,
    list_viewing_keys,
    split_at_restarts,
    split_into_viewings,
)
from avgaze.preprocessing.gaze.recording import (
    EMPTY_MESSAGES,
    MS_PER_UNIT,
    RECTANGLE_COLUMNS,
    CoordinateSpace,
    GazeRecording,
    make_drop_reason_column,
)
from avgaze.preprocessing.gaze.tabular.cell_formats import (
    MICROSECONDS_PER_SECOND,
    convert_clock_times,
    has_clock_times,
    read_head,
    reject_thousands_points,
    reject_total_row,
    reuse_head,
    split_pairs,
)
from avgaze.preprocessing.gaze.tabular.column_names import (
    Eye,
    get_eye,
    get_position_unit,
    get_time_unit,
    has_word,
    normalize_column_name,
    remove_eye_word,
)
from avgaze.preprocessing.gaze.tabular.columns import read_columns
from avgaze.preprocessing.gaze.tabular.table import RawTable, reject_invalid_rows

_VIDEO_ROLES = ("video", "last_video", "fallback_video")
_TEXT_ROLES = {
    *_VIDEO_ROLES,
    "observer",
    "trial",
    "event",
    "message",
    "eye",
    "sensor",
    "state",
    "state2",
}
_TIME_ROLES = ("time", "end", "duration")
_KEY_ROLES = ("observer", "trial")
_OUTPUT_COLUMNS = {
    "line",
    "video",
    *_KEY_ROLES,
    "time",
    "end",
    "duration_ms",
    "frame",
    "last_frame",
    "x",
    "y",
}
_REPORTED_ROLES = {*_OUTPUT_COLUMNS, "duration", "x2", "y2"}
_MAX_SMALL_TABLE_VALUES = 16


def read_table(
    table: RawTable, dialect: Dialect, column_overrides: ColumnOverrides
) -> GazeRecording:
    """Convert `table` to a recording. `column_overrides` take precedence over `dialect`."""
    return _TableReader(table, dialect, column_overrides).read()


class _TableReader:
    """Converts one table, tracking the column index of each role to report unused columns."""

    def __init__(
        self, table: RawTable, dialect: Dialect, column_overrides: ColumnOverrides
    ) -> None:
        self.head = read_head(table)
        self.table, self.path, self.dialect = reuse_head(table, self.head), table.path, dialect
        self.column_overrides = column_overrides
        self.indices = find_columns(table, self.head, dialect, column_overrides)
        if dialect.is_plain and "time" not in column_overrides:
            self.indices |= time_columns.replace_sample_numbers(table, self.head, self.indices)
        # The columns whose role was inferred from their values, each with that role.
        self.detected_columns: list[tuple[str, UnclassifiedColumn]] = []
        self.unclassified_columns = self._list_unclassified_columns()
        self.time_units = {
            role: self._get_stated_unit(role) for role in _TIME_ROLES if role in self.indices
        }

    @property
    def names(self) -> dict[str, str]:
        return {role: self.table.header[index].strip() for role, index in self.indices.items()}

    def read(self) -> GazeRecording:
        time_columns.reject_count_columns(self.path, self.names)
        rows = self._choose_video_column(self._read_rows())
        # An export names the observer in every row, unless a user has deleted the repetitions.
        has_omitted_names = "observer" in rows.columns and rows["observer"].has_nulls()
        if self.dialect.is_plain or (has_omitted_names and get_clock_column(rows) in rows.columns):
            rows = fill_block_names(rows, list_viewing_keys(rows))
        rows = self._convert_frames(self.dialect.adjust_rows(rows))
        dialect = replace(self.dialect, **self.dialect.infer_overrides(self.path, rows))
        rows, time_unit = self._convert_durations(rows)
        if dialect.may_restart:
            rows = split_at_restarts(rows)
        rows, messages = _extract_messages(rows)
        rows = self._mark_rows(rows)
        if dialect.is_plain:
            rows = self._split_into_viewings(rows, time_unit)
            # A trial column keeps the messages of different observers separate.
            if messages.height and "trial" not in rows.columns:
                rows = rows.with_columns(trial=pl.lit(None, pl.Categorical))
        columns = {role: name for role, name in self.names.items() if role in _REPORTED_ROLES}
        for role, column in self.detected_columns:
            columns[role] = ", ".join(filter(None, [columns.get(role), column.name.strip()]))
        used_indices = {
            *self.indices.values(),
            *(column.index for _, column in self.detected_columns),
        }
        return GazeRecording(
            path=self.path,
            sheet=self.table.sheet,
            format=dialect.name,
            rows=rows.select(
                name
                for name in rows.columns
                if name in {*_OUTPUT_COLUMNS, *RECTANGLE_COLUMNS, "drop_reason"}
            ),
            columns=columns,
            unused_columns=tuple(
                name
                for index, name in enumerate(self.table.header)
                if index not in used_indices and name.strip()
            ),
            is_plain_table=dialect.is_plain,
            space=self._get_space(dialect),
            time_unit=time_unit,
            onset=dialect.onset if "video" in self.indices or dialect.is_plain else None,
            first_frame=dialect.first_frame,
            messages=messages,
            message_patterns=dialect.message_patterns,
        )

    def _list_unclassified_columns(self) -> list[UnclassifiedColumn]:
        """Return the columns that may mark invalid rows or separate viewings."""
        roles = ["valid", "invalid", *(["event", "eye"] if self.dialect.detects_markers else [])]
        overridden_roles = {
            self.indices.pop(role): role for role in roles if self.column_overrides.get(role)
        }
        # An override for one eye's column also applies to the other eye's column.
        roles_by_eyeless_name = {
            remove_eye_word(self.table.header[index]): role
            for index, role in overridden_roles.items()
        }
        max_value_count = max(_MAX_SMALL_TABLE_VALUES, self.head.height // 2)
        columns = []
        for index, name in enumerate(self.table.header):
            cells = self.head[str(index)]
            role = (
                overridden_roles.get(index)
                or (get_eye(name) and roles_by_eyeless_name.get(remove_eye_word(name)))
                or ""
            )
            if not role and (not self.dialect.detects_markers or index in self.indices.values()):
                continue
            if cells.dtype.is_nested() or cells.dtype in (pl.Binary, pl.Object):
                continue
            if role or is_confidence_name(name) or cells.n_unique() <= max_value_count:
                columns.append(UnclassifiedColumn(f"column {index}", name, index, role))
        return columns

    def _get_stated_unit(self, role: str) -> TimeUnit | None:
        index = self.indices[role]
        if has_clock_times(self.head[str(index)]):
            return "s"
        return get_time_unit(self.table.header[index]) or self.dialect.time_unit

    def _read_rows(self) -> pl.DataFrame:
        table, indices = self.table, dict(self.indices)
        clock_time_roles = [
            role for role in self.time_units if has_clock_times(self.head[str(indices[role])])
        ]
        for index in {indices[role] for role in clock_time_roles}:
            table = convert_clock_times(table, index, self.head[str(index)].dtype)
        for x, y in (("x", "y"), ("x2", "y2")):
            if x in indices and indices[x] == indices[y]:
                table = split_pairs(table, indices[x], self.head[str(indices[x])])
                indices[x], indices[y] = len(table.header) - 2, len(table.header) - 1
        texts = {role: index for role, index in indices.items() if role in _TEXT_ROLES}
        numbers = {role: index for role, index in indices.items() if role not in _TEXT_ROLES}
        for index in {self.indices[role] for role in numbers}:
            reject_thousands_points(table, self.head, index)
        labels: dict[str, int] = {}
        for column in self.unclassified_columns:
            is_number = self.head[str(column.index)].cast(pl.String).str.contains(r"^\s*\d").any()
            is_confidence = is_confidence_name(column.name) and is_number and not column.role
            (numbers if is_confidence else labels)[column.key] = column.index
        rows = read_columns(table, texts=texts, numbers=numbers, labels=labels)
        reject_total_row(table, rows)
        return rows.with_columns(pl.col(clock_time_roles) / MICROSECONDS_PER_SECOND)

    def _choose_video_column(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Drop label columns that are entirely empty, so that another column can name the video."""
        if not self.dialect.is_plain:  # Data Viewer writes a dot for a missing value.
            videos = [role for role in _VIDEO_ROLES if role in rows.columns]
            rows = rows.with_columns(pl.when(pl.col(role) != ".").then(role) for role in videos)
        # In a plain table, an empty observer column means that the observers are unknown.
        for role in (*_VIDEO_ROLES, *(["trial"] if self.dialect.is_plain else _KEY_ROLES)):
            if role in self.indices and rows.height and not rows[role].count():
                rows = rows.drop(role)
                del self.indices[role]
        for role in ("last_video", "fallback_video"):
            if role in self.indices and "video" not in self.indices:
                rows = rows.rename({role: "video"})
                self.indices["video"] = self.indices.pop(role)
        self.indices.pop("fallback_video", None)
        return rows

    def _convert_frames(self, rows: pl.DataFrame) -> pl.DataFrame:
        for role in sorted({"frame", "last_frame"}.intersection(rows.columns)):
            frames = pl.col(role)
            if not rows[role].count() and "time" in rows.columns:
                rows = rows.drop(role)
                self.indices.pop(role, None)
                continue
            fractional = rows.filter(frames != frames.floor())
            reject_invalid_rows(
                self.table, fractional, role, "an integer frame number", self.names[role]
            )
            rows = rows.with_columns(frames.clip(-1, 2**32).cast(pl.Int64))
        return rows

    def _convert_durations(self, rows: pl.DataFrame) -> tuple[pl.DataFrame, TimeUnit | None]:
        """Add `duration_ms`, and return the time unit if it can be inferred from the table."""
        time_unit = self.time_units.get("time") or self.dialect.time_unit
        if "time" in self.time_units and self.time_units.get("end") not in (None, time_unit):
            actual = format_list(
                f"{self.names[role]} in {self.time_units[role]}" for role in ("time", "end")
            )
            fix = "convert the columns to one unit, and state it in their names"
            raise AvgazeError(self.path, "start and end times in one unit", actual, fix)
        if "duration" not in rows.columns:
            return rows, time_unit
        unit, is_plain = self.time_units["duration"], self.dialect.is_plain
        is_ambiguous = (
            is_plain and "duration" not in self.column_overrides and "end" not in rows.columns
        )
        if is_ambiguous and time_columns.has_repeated_durations(self.path, rows, time_unit, unit):
            del self.indices["duration"]
            return rows, time_unit
        ms_per_unit = MS_PER_UNIT[unit or time_columns.infer_duration_unit(self.path, rows)]
        rows = rows.with_columns(duration_ms=pl.col("duration") * ms_per_unit)
        return rows, time_unit or time_columns.infer_time_unit(
            self.path, rows, self.names, has_duration_unit=unit is not None
        )

    def _mark_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Add the column `drop_reason`, and average the two eyes' columns into `x` and `y`."""
        overridden_roles = {
            "valid" if role == "invalid" else role for role in self.column_overrides
        }
        markers = list(find_markers(self.path, rows, self.unclassified_columns, overridden_roles))
        self.detected_columns += [(marker.role, marker.column) for marker in markers]
        self.unclassified_columns = [
            column
            for column in self.unclassified_columns
            if all(column != marker.column for marker in markers)
        ]
        eyes: dict[Eye, str] = {}
        if "x2" in self.indices and self.indices["x2"] != self.indices["x"]:
            eyes = {"left": "", "right": "2"}
        elif eye := get_eye(self.names["x"]):
            eyes = {eye: ""}
        lost_conditions, drop_conditions = combine_markers(markers, eyes) if markers else ({}, {})
        for rules in (self.dialect.lost_conditions, lost_conditions):
            rows = rows.with_columns(
                pl.when(~is_lost.fill_null(False)).then(pl.col(f"x{eye}", f"y{eye}"))
                for eye, is_lost in _select_applicable(rules, rows).items()
                if f"x{eye}" in rows.columns
            )
        rows = merge_eye_columns(mask_lost_eye(rows) if self.dialect.is_plain else rows)
        reasons = _select_applicable(self.dialect.drop_conditions, rows)
        for reason, condition in drop_conditions.items():
            reasons[reason] = condition | reasons.get(reason, False)
        return rows.with_columns(make_drop_reason_column(reasons))

    def _split_into_viewings(self, rows: pl.DataFrame, time_unit: TimeUnit | None) -> pl.DataFrame:
        rows = fill_block_names(rows, [column.key for column in self.unclassified_columns])
        eye = (
            None
            if self.column_overrides.get("eye") == ""
            else find_eye_column(rows, self.unclassified_columns)
        )
        is_anonymous = "observer" in rows.columns and not rows["observer"].count()
        if self.column_overrides.get("trial") != "" and not is_anonymous:
            columns = [column for column in self.unclassified_columns if column != eye]
            rows, columns = split_into_viewings(self.path, rows, columns, eye, time_unit)
            self.detected_columns += [("viewing", column) for column in columns]
        if not eye:
            return rows
        self.detected_columns.append(("eye", eye))
        return merge_eye_rows(rows, eye)

    def _get_space(self, dialect: Dialect) -> CoordinateSpace:
        """Return the coordinate space of `dialect`, with the unit that the table states."""
        if not dialect.is_plain:
            return dialect.space
        names = [self.names[role] for role in ("x", "y", "x2", "y2") if role in self.indices]
        for name in names:
            if has_word(name, "rad|radians?|arcmin|inch|inches|volts?|href"):
                expected = "positions in pixels, fractions, percent, degrees, mm or cm"
                actual = f"the column {name}, whose name states an unsupported unit"
                raise AvgazeError(self.path, expected, actual, "convert it to one of these units")
        units = set(map(get_position_unit, names))
        if len(units) > 1:
            fix = "convert the columns to one unit, and state it in their names"
            actual = format_list(
                f"{name} in {get_position_unit(name) or 'an unstated unit'}" for name in names
            )
            raise AvgazeError(self.path, "x and y in one unit", actual, fix)
        space = replace(dialect.space, units=units.pop() or self._find_unit_in_cells())
        return (
            replace(space, origin="bottom_left")
            if _is_pupil_labs_table(self.table.header, names)
            else space
        )

    def _find_unit_in_cells(self) -> PositionUnit | None:
        """Return percent or degrees if a `unit` column says so. Other units may be the pupil's."""
        for index, name in enumerate(self.table.header):
            if re.fullmatch(
                "((gaze|pos|position|coord|coordinate|xy)_)?units?", normalize_column_name(name)
            ):
                cells = self.head[str(index)].drop_nulls().unique().cast(pl.String)
                units = set(map(get_position_unit, cells))
                if units in ({"percent"}, {"degrees"}):
                    return units.pop()
        return None


def _is_pupil_labs_table(header: Sequence[str], position_names: Sequence[str]) -> bool:
    """Return whether positions are Pupil Labs' normalized ones, whose origin is bottom left."""
    has_surface = not {"on_surf", "on_srf"}.isdisjoint(map(normalize_column_name, header))
    return has_surface or normalize_column_name(position_names[0]) == "norm_pos_x"


def _select_applicable(rules: Mapping[str, pl.Expr], rows: pl.DataFrame) -> dict[str, pl.Expr]:
    """Return the `rules` that refer only to columns that `rows` has."""
    columns = set(rows.columns)
    return {name: rule for name, rule in rules.items() if columns >= set(rule.meta.root_names())}


def _extract_messages(rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the gaze rows and the messages, dropping rows of events or mouse movements."""
    messages = EMPTY_MESSAGES
    if {"message", "time"} <= set(rows.columns):
        has_text = (pl.col("message") != ".").fill_null(False)
        keys = [key for key in _KEY_ROLES if key in rows.columns]
        messages = rows.filter(has_text).select(*keys, "time", text=pl.col("message").cast(str))
        is_blank = pl.all_horizontal(pl.col("^[xy]2?$").is_null())
        rows = rows.filter(~(has_text & is_blank))
    if "sensor" in rows.columns:
        rows = rows.filter(pl.col("sensor").cast(str).str.contains("(?i)eye"))
    return rows, messages
