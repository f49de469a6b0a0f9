"""Reader for Antoine Coutrot's `coutrot_database*.mat`: a pixel position per frame and observer."""

from pathlib import Path

import polars as pl

from avgaze.config.gaze_declaration import GazeDeclaration
from avgaze.core.errors import AvgazeError, format_list, make_unknown_name_error
from avgaze.preprocessing.gaze.releases.matlab import (
    convert_tracks_to_rows,
    read_matlab_file,
    translate_matlab_errors,
    validate_frame_size,
)
from avgaze.preprocessing.gaze.schema import (
    MIN_ON_FRAME_FRACTION,
    UNKNOWN_FORMAT_FIX,
    GazeFile,
    VideoExpectations,
    compute_on_frame_fraction,
)

_TIE_TOLERANCE = 0.005  # Between the on-frame fractions of two coordinate systems.
_CENTER_TOLERANCE_PX = 50  # About two degrees.
x, y = pl.col("x"), pl.col("y")


def read_gaze_file(path: Path, declaration: GazeDeclaration) -> GazeFile:
    """Read the gaze of the experimental condition that `declaration` selects."""
    with translate_matlab_errors(path, "Coutrot_Database<n>.<condition>.clip_<n>.{data, info}"):
        variables = read_matlab_file(path)
        (database,) = (
            value for name, value in variables.items() if name.startswith("Coutrot_Database")
        )
        conditions = {name: clips for name, clips in database.items() if name != "Header"}
        if declaration.condition not in conditions:
            raise make_unknown_name_error(path, "condition", str(declaration.condition), conditions)
        tables, expectations = [], {}
        for name, clip in conditions[declaration.condition].items():
            if name.startswith("clip") and len(clip) and len(clip["data"]):
                rows = convert_tracks_to_rows(path, name, clip["data"])
                width, height = validate_frame_size(
                    clip["info"]["vidwidth"], clip["info"]["vidheight"]
                )
                tables.append(rows.with_columns(width=width, height=height))
                # `nframe`, the array's length and the video's frame count can all differ.
                frame_count = rows["frame"].n_unique()
                tolerance_frames = max(50, frame_count // 4)
                expectations[name] = VideoExpectations(
                    frame_count, width, height, tolerance_frames, is_normalized=True
                )
        clips = {
            name
            for condition_clips in conditions.values()
            for name in condition_clips
            if name.startswith("clip")
        }
        rows, interpretations = _normalize_positions(path, pl.concat(tables), declaration.screen)
    return GazeFile(
        rows,
        expectations,
        interpretations,
        unpresented_videos=tuple(sorted(clips - expectations.keys())),
    )


def _normalize_positions(
    path: Path, rows: pl.DataFrame, screen: tuple[int, int] | None
) -> tuple[pl.DataFrame, dict[str, str]]:
    """Infer whether positions are in video or screen pixels, and convert them to fractions.

    Return the rows, and a description of the inferred coordinate system.
    """
    width, height = pl.col("width"), pl.col("height")
    if rows.select(pl.max_horizontal(x, y).median() <= 1).item():
        raise AvgazeError(
            path,
            "x and y in pixels",
            "values of at most 1 in half or more of the rows",
            UNKNOWN_FORMAT_FIX,
        )
    candidates = {"the video's": rows}
    if screen:
        candidates["a {}x{} screen's, with the video centred".format(*screen)] = rows.with_columns(
            x - (screen[0] - width) / 2, y - (screen[1] - height) / 2
        )
    on_frame_fractions = {
        name: compute_on_frame_fraction(candidate.select(x / width, y / height))
        for name, candidate in candidates.items()
    }
    best_fraction = max(on_frame_fractions.values())
    if best_fraction < MIN_ON_FRAME_FRACTION:
        raise AvgazeError(
            path,
            f"at least {MIN_ON_FRAME_FRACTION:.0%} of the gaze inside the frame",
            format_list(
                f"{fraction:.0%} if the pixels are {name}"
                for name, fraction in on_frame_fractions.items()
            ),
            UNKNOWN_FORMAT_FIX,
        )
    tied_names = [
        name
        for name, fraction in on_frame_fractions.items()
        if fraction >= best_fraction - _TIE_TOLERANCE
    ]
    # Each trial began with a fixation cross at the center.
    selected_name = next(
        (name for name in tied_names if _is_centered_at_start(candidates[name])), tied_names[0]
    )
    rows = candidates[selected_name]

    # In one-based coordinates, pixel centers are at the integers from 1 to the width.
    reaches_edge = ((x == width) | (y == height)).any()
    is_one_based = rows.select(reaches_edge & ~((x < 1) | (y < 1)).any()).item()
    rows = rows.with_columns((x - is_one_based / 2) / width, (y - is_one_based / 2) / height)
    fraction = on_frame_fractions[selected_name]
    description = (
        f"{selected_name}, counted from {int(is_one_based)} ({fraction:.1%} on the picture)"
    )
    return rows.drop("width", "height"), {"gaze pixels": description}


def _is_centered_at_start(rows: pl.DataFrame) -> bool:
    offsets = rows.filter(frame=0).select(x - pl.col("width") / 2, y - pl.col("height") / 2)
    return all(px is not None and abs(px) < _CENTER_TOLERANCE_PX for px in offsets.median().row(0))
