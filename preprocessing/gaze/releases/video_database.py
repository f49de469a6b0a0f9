"""Reader for Beihang University's `video_database.mat`: fixations in milliseconds and pixels."""

from pathlib import Path

import numpy as np
import polars as pl

from avgaze.config.gaze_declaration import GazeDeclaration
from avgaze.preprocessing.gaze.releases.matlab import (
    read_matlab_file,
    to_real_numbers,
    translate_matlab_errors,
    validate_frame_size,
)
from avgaze.preprocessing.gaze.schema import GazeFile, VideoExpectations

_COLUMNS = ["observer", "video", "time_ms", "duration_ms", "x", "y"]


def read_gaze_file(path: Path, _declaration: GazeDeclaration | None = None) -> GazeFile:
    """Read the fixations of all videos, from a MATLAB v5 or v7.3 file."""
    with translate_matlab_errors(path, "the struct `video_database`"):
        database = read_matlab_file(path, ["video_database"])["video_database"]
        names = np.atleast_1d(database["video_names_list"]).tolist()
        info = database["videos_info"]
        sizes, frame_counts = np.reshape(info["size"], (-1, 2)), np.ravel(info["frames"])
        # Convert to floats, because onset plus duration can overflow one release's uint16.
        fixations = np.atleast_2d(to_real_numbers(database["fixdata"]))
        if fixations.shape[1:] != (len(_COLUMNS),):
            raise ValueError(f"fixdata has the shape {fixations.shape}, not (fixations, 6)")
        if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise ValueError(f"the video names are not unique strings: {names}")
        expectations = {
            name: VideoExpectations(int(frame_count), *validate_frame_size(*size))
            for name, frame_count, size in zip(
                names, to_real_numbers(frame_counts), sizes, strict=True
            )
        }

    # Video and observer numbers are one-based. Any other value (0, NaN) is missing.
    video, observer = (pl.col(name).cast(pl.Int64, strict=False) for name in ("video", "observer"))
    video = video.replace_strict(dict(enumerate(names, 1)), default=None, return_dtype=pl.String)
    rows = pl.DataFrame(fixations, schema=_COLUMNS, orient="row").fill_nan(None)
    rows = rows.with_columns(video, pl.when(observer >= 1).then(observer.cast(pl.String)))
    return GazeFile(rows, expectations)
