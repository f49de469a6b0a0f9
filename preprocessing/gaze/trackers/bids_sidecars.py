"""The JSON sidecars of a BIDS recording, merged according to the BIDS inheritance principle."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from pydantic import (
    AliasChoices,
    BaseModel,
    Field,
    FiniteFloat,
    PositiveFloat,
    TypeAdapter,
    ValidationError,
)

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.gaze.recording import MS_PER_UNIT
from avgaze.preprocessing.gaze.tabular.column_names import parse_time_unit
from avgaze.preprocessing.sources.path_patterns import find_inherited_files


class ColumnMetadata(BaseModel):
    """A sidecar's description of one column."""

    Units: str | None = None

    @property
    def ms_per_unit(self) -> float | None:
        """The milliseconds per unit, or None if `Units` is not a time unit."""
        unit = parse_time_unit((self.Units or "").strip().casefold())
        return MS_PER_UNIT[unit] if unit else None


class ScreenMetadata(BaseModel):
    """The StimulusPresentation section of a sidecar. Lengths are in metres."""

    ScreenResolution: tuple[PositiveFloat, PositiveFloat] | str | None = None
    ScreenSize: tuple[PositiveFloat, PositiveFloat] | str | None = None
    ScreenDistance: PositiveFloat | list[float] | str | None = None
    ScreenOrigin: list[str] | None = None


class PhysioSidecar(BaseModel):
    """The fields of `*_physio.json` that avgaze uses."""

    Columns: list[str]
    PhysioType: str | None = None
    SampleCoordinateSystem: str = "gaze-on-screen"
    SamplingFrequency: float = Field(gt=1e-3, lt=1e9)
    StartTime: FiniteFloat | None = None
    timestamp: ColumnMetadata = ColumnMetadata()
    x_coordinate: ColumnMetadata = ColumnMetadata()
    y_coordinate: ColumnMetadata = ColumnMetadata()
    StimulusPresentation: ScreenMetadata = ScreenMetadata()
    # From the drafts of the specification, which converters still follow.
    SampleCoordinateUnits: str | None = None
    EnvironmentCoordinates: str | None = None


class EventsSidecar(BaseModel):
    """The fields of `*_events.json` and `*_physioevents.json` that avgaze uses."""

    Columns: list[str] = []
    OnsetSource: str | None = Field(
        default=None,
        validation_alias=AliasChoices("OnsetSource", "ForeignIndexColumn", "ForeignIndex"),
    )
    onset: ColumnMetadata = ColumnMetadata()
    duration: ColumnMetadata = ColumnMetadata()


def load_sidecar[Model: BaseModel](
    model: type[Model], path: Path, suffixes: Sequence[str], source_paths: Collection[Path]
) -> Model:
    """Merge the sidecars in `source_paths` that apply to `path`, and validate them as `model`.

    Later `suffixes` take precedence.
    """
    values: dict[str, Any] = {}
    for suffix in suffixes:
        for sidecar in find_inherited_files(path, suffix, source_paths):
            values |= _read_json(sidecar)
    try:
        return model.model_validate(values)
    except ValidationError as error:
        violation = error.errors()[0]
        actual = f"{'.'.join(map(str, violation['loc']))}: {violation['msg']}"
        fix = "add the directory that holds the sidecars too, or correct them"
        raise AvgazeError(
            path, f"a valid sidecar *{suffixes[-1]} for this file", actual, fix
        ) from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        values = TypeAdapter(dict[str, Any]).validate_json(path.read_text("utf-8-sig", "replace"))
    except ValidationError as error:
        raise AvgazeError(
            path, "a JSON object", error.errors()[0]["msg"], "correct the sidecar"
        ) from None
    if not isinstance(columns := values.get("Columns", []), list):
        raise AvgazeError(path, "a list under Columns", repr(columns), "correct the sidecar")
    return values
