"""Reader for SumMe's and ETMD's `all_videos.mat`: a normalized position per frame and observer."""

from pathlib import Path

import polars as pl

from avgaze.config.gaze_declaration import GazeDeclaration
from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.gaze.releases.matlab import (
    convert_tracks_to_rows,
    read_matlab_file,
    translate_matlab_errors,
)
from avgaze.preprocessing.gaze.schema import (
    MIN_ON_FRAME_FRACTION,
    UNKNOWN_FORMAT_FIX,
    GazeFile,
    VideoExpectations,
    compute_on_frame_fraction,
)


def read_gaze_file(path: Path, _declaration: GazeDeclaration) -> GazeFile:
    """Read the gaze of all videos. The position (0, 0) marks a missing value."""
    with translate_matlab_errors(path, "the struct `eye_data_all`, of an array for each video"):
        videos = read_matlab_file(path, ["eye_data_all"])["eye_data_all"]
        tables = {
            video: convert_tracks_to_rows(path, video, tracks) for video, tracks in videos.items()
        }
        rows = pl.concat(tables.values())
    is_lost = (pl.col("x") == 0) & (pl.col("y") == 0)
    rows = rows.with_columns(pl.when(~is_lost).then(pl.col("x", "y")))
    if (on_frame_fraction := compute_on_frame_fraction(rows)) < MIN_ON_FRAME_FRACTION:
        raise AvgazeError(
            path,
            "positions as fractions of the frame size, between 0 and 1",
            f"{on_frame_fraction:.0%} of them in that range; the largest x is {rows['x'].max()!s}",
            UNKNOWN_FORMAT_FIX,
        )
    frame_counts = {video: table["frame"].n_unique() for video, table in tables.items()}
    expectations = {
        video: VideoExpectations(
            frame_count, tolerance_frames=max(5, frame_count // 50), is_normalized=True
        )
        for video, frame_count in frame_counts.items()
    }
    return GazeFile(rows, expectations)
