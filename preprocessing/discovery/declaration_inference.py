"""Inference of the declaration keys that a user's files determine, before any video is decoded."""

from dataclasses import dataclass, field
from typing import Any

from avgaze.core.errors import format_list
from avgaze.preprocessing.discovery.summary import (
    describe_sigma,
    format_section,
    format_study_summary,
    make_missing_gaze_error,
)
from avgaze.preprocessing.gaze.schema import SharedGaze
from avgaze.preprocessing.gaze.studies.reader import StudyReader
from avgaze.preprocessing.sources.inventory import SourceInventory

_DEFAULT_SIGMA_DEGREES = 1
_SIGMA_RANGE = (0.002, 0.5)  # In fractions of the frame width.


@dataclass(frozen=True, kw_only=True)
class InferredDeclaration:
    """The keys to add to a declaration, and the summary that explains them to the user."""

    summary_lines: list[str] = field(default_factory=list)
    dataset_keys: dict[str, Any] = field(default_factory=dict)  # Top-level keys.
    gaze_keys: dict[str, Any] = field(default_factory=dict)  # Keys under `gaze`.
    # What ingest would read once the keys are declared. None for a published dataset's reader.
    gaze: SharedGaze | None = None


def infer_declaration(inventory: SourceInventory) -> InferredDeclaration:
    """Read the gaze files of `inventory`, and return the declaration keys that they determine."""
    declaration = inventory.source.declaration
    if not declaration.gaze.uses_recordings:
        return InferredDeclaration()
    reader = StudyReader(inventory)
    study = reader.study
    if missing_videos := [video for video in inventory.videos if video not in study.presentations]:
        gaze_path = inventory.source.raw_directory / declaration.gaze.pattern
        raise make_missing_gaze_error(study, missing_videos, str(gaze_path))
    reader.require_readable_videos()
    interpretation = reader.interpretation

    degrees, sigmas = declaration.sigma_degrees, reader.compute_declared_sigmas()
    dataset_keys = {}
    has_declared_sigma = not declaration.model_fields_set.isdisjoint({"sigma", "sigma_degrees"})
    if not has_declared_sigma and (sigmas := _compute_default_sigmas(reader)):
        degrees = dataset_keys["sigma_degrees"] = _DEFAULT_SIGMA_DEGREES

    lines = list(format_study_summary(study, interpretation, reader.headers, reader.get_video_size))
    if unused_videos := inventory.known_videos.difference(inventory.videos, declaration.without):
        text = f"{format_list(sorted(unused_videos))}, which `videos` in params.yaml does not list"
        lines += format_section("Unused videos", [text])
    fractions = list(sigmas.values()) or [declaration.sigma]
    lines += format_section("Density maps", [describe_sigma(fractions, degrees)])
    return InferredDeclaration(
        summary_lines=lines,
        dataset_keys=dataset_keys,
        gaze_keys=interpretation.inferred_keys,
        gaze=reader.build_shared_gaze(sigmas),
    )


def _compute_default_sigmas(reader: StudyReader) -> dict[str, float]:
    """Return each video's sigma for the default angle; empty if any is unknown or implausible."""
    sigmas = reader.compute_sigmas(_DEFAULT_SIGMA_DEGREES) or {}
    minimum, maximum = _SIGMA_RANGE
    return sigmas if all(minimum <= sigma <= maximum for sigma in sigmas.values()) else {}
