"""Conversion of presentations to validated gaze rows, for both `avgaze add` and ingest."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from avgaze.config.gaze_declaration import GazeDeclaration
from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.gaze.studies.assembly import VideoSizeGetter, assemble_video_rows
from avgaze.preprocessing.gaze.studies.frame_numbers import apply_export_frames
from avgaze.preprocessing.gaze.studies.inference import (
    HeadersByVideo,
    PresentationsByVideo,
    apply_first_frames,
    apply_time_units,
    infer_clock,
    iter_presentations,
    require_simultaneous_start,
    uses_frames,
)
from avgaze.preprocessing.gaze.studies.plausibility import check_plausibility


@dataclass(frozen=True, kw_only=True)
class StudyInterpretation:
    """A study's gaze rows for each video, with the settings that were inferred to read them."""

    declaration: GazeDeclaration  # `clock` is the declared or inferred one.
    presentations: PresentationsByVideo  # From usable files, with frame bases and time units set.
    rows: dict[str, pl.DataFrame]  # The column `presentation` is an index into `all_presentations`.
    all_presentations: PresentationsByVideo
    # Keys under `gaze` that a new declaration needs. With them, ingest reads the same `rows`.
    inferred_keys: dict[str, object]
    accepted_mismatch: str | None  # The error that `accept_findings: [outside]` suppressed.


def interpret_presentations(
    by_video: PresentationsByVideo,
    declaration: GazeDeclaration,
    headers: HeadersByVideo,
    get_video_size: VideoSizeGetter,
    *,
    unusable_paths: Collection[Path] = (),
    accepts_outside: bool = False,
    is_new_declaration: bool = False,
) -> StudyInterpretation:
    """Infer the timing of the presentations in `by_video`, and assemble and check their rows.

    `unusable_paths` are gaze files whose rows are dropped. With `accepts_outside`, gaze outside the
    video is recorded in the result instead of raised. `is_new_declaration` is true while `avgaze
    add` writes the declaration, when its defaults must not be taken for the user's choices.
    """
    usable: PresentationsByVideo = {
        video: [
            presentation
            for presentation in presentations
            if presentation.recording.path not in unusable_paths
        ]
        for video, presentations in by_video.items()
    }
    inferred_keys: dict[str, object] = {}
    if "clock" not in declaration.model_fields_set:
        frame_usage = {uses_frames(presentation) for _, presentation in iter_presentations(usable)}
        if is_new_declaration and len(frame_usage) > 1:
            require_simultaneous_start(headers)
            inferred_keys["clock"] = "picture"
        clock = inferred_keys.get("clock") or infer_clock(usable, headers)
        declaration = declaration.model_copy(update={"clock": clock})
    if declaration.clock == "frame":
        default = None if is_new_declaration else 0
        if declaration.first_frame is None:
            usable = apply_export_frames(usable, headers)
        usable = apply_first_frames(usable, declaration.first_frame, headers, default=default)
        # Declare it, so that removing the only file with evidence does not renumber the others.
        if declaration.first_frame is None and _is_one_based_table_study(usable):
            inferred_keys["first_frame"] = 1
    else:
        usable = apply_time_units(usable, declaration.time_unit, headers)

    all_presentations = {
        video: usable[video]
        + [
            presentation
            for presentation in presentations
            if presentation.recording.path in unusable_paths
        ]
        for video, presentations in by_video.items()
    }
    rows = {
        video: assemble_video_rows(
            video, presentations, declaration, get_video_size, unusable_paths
        )
        for video, presentations in all_presentations.items()
    }
    mismatch = None
    try:
        check_plausibility(all_presentations, rows, declaration, headers)
    except AvgazeError as error:
        if not accepts_outside:
            raise
        mismatch = f"expected {error.expected}, and found {error.actual}"
    return StudyInterpretation(
        declaration=declaration,
        presentations=usable,
        rows=rows,
        all_presentations=all_presentations,
        inferred_keys=inferred_keys,
        accepted_mismatch=mismatch,
    )


def _is_one_based_table_study(by_video: PresentationsByVideo) -> bool:
    presentations = [presentation for _, presentation in iter_presentations(by_video)]
    return bool(presentations) and all(
        presentation.recording.is_plain_table and presentation.first_frame == 1
        for presentation in presentations
    )
