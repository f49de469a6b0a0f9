"""The `gaze` section of a declaration, which says how to read the gaze files."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from avgaze.config.base import CaseInsensitive, Settings

GazeClock = Literal["frame", "picture", "container"]
# `avgaze.preprocessing.gaze.registry` maps each name to its reader.
ReaderName = Literal[
    "table", "video_database", "coutrot", "summe_etmd", "fixation_maps", "diem", "ucf_sports"
]
ColumnRole = Literal[
    "video",
    "observer",
    "trial",
    "frame",
    "last_frame",
    "time",
    "end",
    "duration",
    "x",
    "y",
    "x2",
    "y2",
    "eye",
    "event",
    "valid",
    "invalid",
]
TimeUnit = Literal["s", "ms", "us", "ns"]
PositionUnit = Literal["pixels", "fractions", "percent", "degrees", "mm", "cm"]
CoordinateOrigin = Literal["top_left", "bottom_left", "centre"]
OnsetMode = Literal["time_zero", "first_sample"]
Rectangle = tuple[float, float, float, float]  # Left, top, width, height, in screen pixels.
Placement = Literal["centre", "fit", "stretch"] | Rectangle

PER_VIDEO_READER_NAMES = ("fixation_maps", "diem", "ucf_sports")
_SYNONYMS = {
    "center": "centre",
    "centred": "centre",
    "centered": "centre",
    "fitted": "fit",
    "stretched": "stretch",
    "μs": "us",
    "%": "percent",
    "deg": "degrees",
    "dva": "degrees",
    "px": "pixels",
}


def _validate_source_path(path: str) -> str:
    if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts or not path:
        raise ValueError("a relative path inside the source directory, without `..`")
    if re.search(rb"\0|[^/]{256}|.{1024}", path.encode(errors="replace")):
        raise ValueError("a valid file path: no NUL, under 1,024 bytes, and under 256 per name")
    return path


def _normalize_keyword(value: object) -> object:
    if not isinstance(value, str):
        return value
    keyword = re.sub(r"[ -]", "_", value.strip().casefold())
    return _SYNONYMS.get(keyword, keyword)


def _validate_reader(reader: str) -> str:
    if reader.lower() in get_args(ReaderName):
        return reader.lower()
    if not re.fullmatch(r"[^/].*\.py:\w+", reader) or ".." in PurePosixPath(reader).parts:
        names = ", ".join(get_args(ReaderName))
        raise ValueError(f"one of {names}; or FILE.py:FUNCTION, with the file in the workspace")
    return reader


def _validate_placement(value: object) -> object:
    if isinstance(value, list | tuple):
        if len(value) == 4 and all(1e-3 < float(str(side)) < 1e6 for side in value[2:]):
            return value
    elif value in (None, "centre", "fit", "stretch"):
        return value
    raise ValueError("centre, fit, stretch, or the rectangle [left, top, width, height]")


def _format_column(value: object) -> object:
    """Convert a column to text. YAML reads a column index as a number and no column as null."""
    return str(value or "") if value is None or (type(value) is int and value > 0) else value


NormalizedKeyword = BeforeValidator(_normalize_keyword)
SourcePath = Annotated[str, AfterValidator(_validate_source_path)]


class MessagePatterns(Settings):
    """Patterns for the messages in a recording. They may contain `*`, `{video}` and `{frame}`."""

    trial: str | None = None
    video: Annotated[str, Field(pattern=r"\{video\}")] | None = None
    onset: str | None = None
    end: str | None = None
    frame: Annotated[str, Field(pattern=r"\{frame\}")] | None = None

    @field_validator("*")
    @classmethod
    def _check_placeholders(cls, pattern: str | None) -> str | None:
        if pattern and max(pattern.count("{video}"), pattern.count("{frame}")) > 1:
            raise ValueError("a pattern with {video} and {frame} at most once; use * for repeats")
        return pattern


class GazeCorrection(Settings):
    """Corrections applied after all conversions, in field order. Offsets are frame fractions."""

    shift_ms: float = Field(default=0, ge=-1e9, le=1e9)
    flip_x: bool = False
    flip_y: bool = False
    scale: tuple[PositiveFloat, PositiveFloat] = (1, 1)  # About the center of the frame.
    offset: tuple[float, float] = (0, 0)


class GazeDeclaration(Settings):
    """The location, reader, clock and coordinate system of a dataset's gaze files."""

    file: SourcePath | None = None
    files: SourcePath | None = None
    reader: Annotated[str, AfterValidator(_validate_reader)] = "table"
    clock: Annotated[GazeClock, CaseInsensitive] = "frame"
    notes: SourcePath | None = None
    condition: str | None = None
    screen: tuple[PositiveInt, PositiveInt] | None = None
    correct: GazeCorrection = GazeCorrection()

    # For gaze tables and tracker exports. Each setting overrides the value in the file.
    columns: dict[
        Annotated[ColumnRole, NormalizedKeyword], Annotated[str, BeforeValidator(_format_column)]
    ] = {}
    names: dict[str, str] = {}  # Maps a name in the gaze files to a video name.
    first_frame: int | None = Field(default=None, ge=0, le=2**31)
    time_unit: Annotated[TimeUnit | None, NormalizedKeyword] = None
    onset: Annotated[OnsetMode | None, NormalizedKeyword] = None
    messages: MessagePatterns = MessagePatterns()
    units: Annotated[PositionUnit | None, NormalizedKeyword] = None
    origin: Annotated[CoordinateOrigin | None, NormalizedKeyword] = None
    placement: Annotated[
        Placement | None, BeforeValidator(_validate_placement), NormalizedKeyword
    ] = None
    screen_cm: tuple[PositiveFloat, PositiveFloat] | None = None
    distance_cm: PositiveFloat | None = None
    lost_at_zero: bool | None = None

    @model_validator(mode="after")
    def _check_reader_settings(self) -> Self:
        if bool(self.file) == bool(self.files):
            raise ValueError("exactly one of `file` and `files`")
        if self.has_file_per_video != (self.reader in PER_VIDEO_READER_NAMES):
            files = "one file" if self.has_file_per_video else "files with {video} in their pattern"
            hint = ", or a pattern under `files`" if self.uses_recordings else ""
            raise ValueError(f"{files} for the reader {self.reader}{hint}")
        common_fields = {"file", "reader", "clock", "notes", "condition", "screen", "correct"}
        if not self.uses_recordings and (unused := sorted(self.model_fields_set - common_fields)):
            raise ValueError(f"no `{unused[0]}` for the reader {self.reader}; use `correct`")
        return self

    @property
    def pattern(self) -> str:
        """The value of `file` or `files`, whichever is set."""
        return self.file or self.files or ""

    @property
    def has_file_per_video(self) -> bool:
        """Whether `file` contains the placeholder `{video}`."""
        return "{video}" in (self.file or "")

    @property
    def custom_reader(self) -> tuple[str, str] | None:
        """The (workspace-relative file, function name) of a user's reader, if there is one."""
        file, _, function = self.reader.rpartition(":")
        return (file, function) if file else None

    @property
    def uses_recordings(self) -> bool:
        """Whether the files are gaze tables, tracker exports or the input of a custom reader."""
        return self.reader == "table" or self.custom_reader is not None
