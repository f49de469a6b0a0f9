"""Descriptions of misalignments, with the declaration settings that would correct them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from avgaze.artifacts.schemas import AlignmentFindingRecord
from avgaze.config.gaze_declaration import GazeCorrection
from avgaze.core.errors import format_list
from avgaze.preprocessing.quality.alignment.audit import Misalignment
from avgaze.preprocessing.quality.alignment.transforms import SpatialTransform

_MIN_OFFSET = 0.03  # Smaller offsets are within the audit's estimation error.


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A misalignment as it is reported to the user and stored in the manifest."""

    code: str  # A `FindingCode`, or "outside" for accepted gaze that is outside the videos.
    videos: tuple[str, ...]
    message: str
    fix: str
    # Declaration keys with their new values, including any existing correction.
    settings: dict[str, Any]
    accepted: bool  # By the declaration's `accept_findings`.

    @classmethod
    def from_record(cls, record: AlignmentFindingRecord) -> Self:
        """Create a finding from its form in a manifest."""
        return cls(
            code=record["code"],
            videos=tuple(record["videos"]),
            message=record["message"],
            fix=record["fix"],
            settings=record["settings"],
            accepted=record["accepted"],
        )

    def to_record(self) -> AlignmentFindingRecord:
        """Return the finding's form in a manifest."""
        return AlignmentFindingRecord(
            code=self.code,
            videos=list(self.videos),
            message=self.message,
            fix=self.fix,
            settings=self.settings,
            accepted=self.accepted,
        )


def describe_misalignment(
    misalignment: Misalignment, declaration: dict[str, Any]
) -> Iterator[Finding]:
    """Yield a finding for each code of `misalignment`.

    `declaration` comes from the manifest, and has the corrections that were already applied.
    """
    gaze = declaration["gaze"]
    correction = GazeCorrection.model_validate(gaze["correct"])
    for code in misalignment.codes:
        if misalignment.is_clock_mismatch:
            message, settings, cause = _describe_clock_mismatch(misalignment, gaze["clock"])
        elif not misalignment.transform:
            message, settings, cause = _describe_time_shift(misalignment, correction)
        elif code in ("flip_x", "flip_y"):
            message, settings, cause = _describe_flip(
                misalignment.transform, code, correction, gaze["origin"]
            )
        else:
            message, settings, cause = _describe_placement(misalignment.transform, correction)
        values = " and ".join(
            f"`{key}: {_format_yaml_value(value)}`" for key, value in settings.items()
        )
        # Only tables and tracker exports accept `origin` and `placement`.
        has_geometry_settings = gaze["reader"] == "table" or ":" in gaze["reader"]
        fix = f"set {values} in the declaration"
        if has_geometry_settings:
            fix += cause
        if misalignment.is_clock_mismatch and gaze["clock"] == "frame":
            fix, settings = f"provide gaze timestamps instead of frame numbers, then {fix}", {}
        if not misalignment.affects_all_videos:
            message += f" in {format_list(misalignment.videos)}"
            fix = (
                "correct the gaze files of these videos, or exclude the videos; "
                f"setting {values} would also change the other videos"
            )
        yield Finding(
            code=code,
            videos=misalignment.videos,
            message=message,
            fix=fix,
            settings=settings if misalignment.affects_all_videos else {},
            accepted=code in declaration["accept_findings"],
        )


Diagnosis = tuple[str, dict[str, Any], str]  # (message, settings, likely cause)


def _describe_clock_mismatch(misalignment: Misalignment, clock: str) -> Diagnosis:
    direction = "late" if misalignment.delay_s > 0 else "early"
    message = (
        f"gaze is {direction} by the start time of each video stream in its file "
        f"(up to {abs(misalignment.delay_s):.1f} s) in {format_list(misalignment.videos)}"
    )
    return message, {"gaze.clock": "picture" if clock == "container" else "container"}, ""


def _describe_time_shift(misalignment: Misalignment, correction: GazeCorrection) -> Diagnosis:
    direction = "late" if misalignment.delay_s > 0 else "early"
    message = f"gaze is about {abs(misalignment.delay_s):.1f} s {direction}"
    shift_ms = round(correction.shift_ms - round(1000 * misalignment.delay_s, -1))
    cause = "; the likely cause is a wrong stimulus onset or first frame number"
    return message, {"gaze.correct.shift_ms": shift_ms}, cause


def _describe_flip(
    transform: SpatialTransform, code: str, correction: GazeCorrection, origin: str | None
) -> Diagnosis:
    settings: dict[str, Any] = {f"gaze.correct.{code}": not getattr(correction, code)}
    offset = _round_pair(np.multiply(correction.offset, transform.factor))
    if offset != _round_pair(correction.offset):
        settings["gaze.correct.offset"] = offset
    if code == "flip_x":
        return "gaze is flipped horizontally (mirrored left to right)", settings, ""
    opposite_origin = "top_left" if origin == "bottom_left" else "bottom_left"
    cause = (
        "; or, if the tracker measures y from the opposite edge, "
        f"set `gaze.origin: {opposite_origin}`"
    )
    return "gaze is flipped vertically (upside down)", settings, "" if correction.flip_y else cause


def _describe_placement(transform: SpatialTransform, correction: GazeCorrection) -> Diagnosis:
    step = np.where(np.abs(transform.offset) < _MIN_OFFSET, 0, transform.offset)
    settings, offset = {}, _round_pair(np.multiply(correction.offset, transform.factor) + step)
    if transform.codes == ("scale",):
        width, height = (f"{1 / factor:.0%}" for factor in transform.factor)
        message = f"gaze is scaled to about {width} of its correct width and {height} in height"
        settings["gaze.correct.scale"] = _round_pair(
            np.multiply(correction.scale, transform.factor)
        )
    else:
        axes = zip(
            step, (("far right", "far left"), ("low", "high")), ("width", "height"), strict=True
        )
        message = "gaze is about " + " and ".join(
            f"{abs(distance):.0%} of the frame {dimension} too {directions[int(distance > 0)]}"
            for distance, directions, dimension in axes
            if distance
        )
    if offset != _round_pair(correction.offset):
        settings["gaze.correct.offset"] = offset
    return (
        message,
        settings,
        "; or correct `gaze.placement` if the video's screen position is wrong",
    )


def _round_pair(pair: Any) -> list[float]:
    return [round(float(value), 3) + 0.0 for value in pair]


def _format_yaml_value(value: object) -> str:
    return json.dumps(value).strip('"')
