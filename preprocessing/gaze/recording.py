"""The format-independent representation of one gaze file."""

from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from avgaze.config.gaze_declaration import CoordinateOrigin, OnsetMode, PositionUnit, TimeUnit
from avgaze.core.errors import AvgazeError

MS_PER_UNIT: dict[TimeUnit, float] = {"s": 1000, "ms": 1, "us": 1e-3, "ns": 1e-6}
# The optional columns that give the video's rectangle on the screen.
RECTANGLE_COLUMNS = ("left", "top", "width", "height")
EMPTY_MESSAGES = pl.DataFrame(schema={"time": pl.Float64, "text": pl.String})

FloatPair = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class CoordinateSpace:
    """The unit, origin and screen geometry of a recording's positions, as its file states them."""

    on_screen: bool = False  # False if positions are relative to the video frame.
    units: PositionUnit | None = None
    origin: CoordinateOrigin = "top_left"
    screen: FloatPair | None = None
    is_video_area: bool = False  # True if `screen` is only the area that the video filled.
    screen_cm: FloatPair | None = None
    distance_cm: float | None = None


@dataclass(frozen=True, kw_only=True)
class GazeRecording:
    """The gaze in one file or workbook sheet, before it is assigned to videos.

    `rows` always has the columns `line` (in the file), `x`, `y` and `drop_reason` (null for a
    row that is kept). If the file provides them, it also has `video`, `observer` and `trial`;
    `time` and `end` in `time_unit`; `duration_ms`; `frame` and `last_frame`; and
    `RECTANGLE_COLUMNS`.

    `messages` has the columns `time` and `text`, and may have `video`, `observer` and `trial`.
    """

    path: Path
    format: str
    rows: pl.DataFrame
    space: CoordinateSpace
    sheet: str = ""  # Set only if the workbook has gaze on several sheets.
    columns: dict[str, str] = field(default_factory=dict)  # The header name for each role.
    unused_columns: tuple[str, ...] = ()
    is_plain_table: bool = False  # The rows of a plain table may be in any order.
    time_unit: TimeUnit | None = None
    onset: OnsetMode | None = None  # Applies if no message marks the onset.
    first_frame: int | None = None
    # The first and last frame, if the export may be a trimmed part of a longer recording.
    frame_range: tuple[int, int] | None = None
    messages: pl.DataFrame = field(default_factory=EMPTY_MESSAGES.clone)
    # The format's default regular expressions for the keys of `gaze.messages`.
    message_patterns: dict[str, str] = field(default_factory=dict)
    # True if `message_patterns` take precedence over generic messages such as VIDEO_ONSET.
    has_specified_onsets: bool = False
    onset_error: AvgazeError | None = None  # Raised unless the declaration locates the onsets.
    # The times at which sampling started, which a table of fixations does not show.
    start_times: tuple[float, ...] = ()

    @property
    def has_fixations(self) -> bool:
        """Whether the rows are fixations, which have a duration, instead of samples."""
        return not {"end", "duration_ms", "last_frame"}.isdisjoint(self.rows.columns)


def format_option(key: str, value: str) -> str:
    """Format the setting `gaze.<key>` as an option of `avgaze add` and as a declaration key."""
    group, _, kind = key.partition(".")
    flag = f"{kind}-message" if kind else group.replace("_", "-")
    return f"--{flag} {value} (`gaze.{key}` in the declaration)"


def make_drop_reason_column(conditions: dict[str, pl.Expr]) -> pl.Expr:
    """Return the column `drop_reason`: for each row, the first key whose condition is true."""
    reason_columns = (
        pl.when(condition).then(pl.lit(reason, pl.Categorical))
        for reason, condition in conditions.items()
    )
    return pl.coalesce(*reason_columns, pl.lit(None, pl.Categorical)).alias("drop_reason")
