"""Reader for DIEM's `event_data`: both eyes in screen pixels, per observer and frame."""

import re

import polars as pl

from avgaze.config.gaze_declaration import GazeDeclaration
from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.gaze.releases.observer_files import read_observer_files
from avgaze.preprocessing.gaze.schema import VideoExpectations, VideoGaze
from avgaze.preprocessing.sources.layout import FilesByPart

_EYES = ("left", "right")
_COLUMNS = ["frame", *(f"{eye}_{v}" for eye in _EYES for v in ("x", "y", "pupil", "flag"))]
_FLAGS = {"no_position": -1, "blink": 0, "saccade": 2}  # 1 is a fixation.


def read_video_gaze(video: str, files: FilesByPart, declaration: GazeDeclaration) -> VideoGaze:
    """Read the mean position of both eyes on each frame of `video`.

    Following the dataset's first author, a row is kept only if both eyes fixate inside the frame.
    """
    subject = str(files["gaze"][0])
    if not (size := re.search(r"_([1-9]\d{0,4})x([1-9]\d{0,4})$", video)) or not declaration.screen:
        expected = (
            "`gaze.screen` in the declaration, and a video name that ends in _<width>x<height>"
        )
        actual = f"screen {declaration.screen} and the name {video!r}"
        raise AvgazeError(
            subject, expected, actual, "set `gaze.screen`, and keep the release's file names"
        )
    (width, height), screen = map(int, size.groups()), declaration.screen
    rows = read_observer_files(files["gaze"], dict.fromkeys(_COLUMNS, "f8"))

    flags, xs, ys = (pl.col(f"{eye}_{value}" for eye in _EYES) for value in ("flag", "x", "y"))
    is_invalid = ~pl.all_horizontal(flags.is_in([-1.0, 0.0, 1.0, 2.0])) | (pl.col("frame") % 1 != 0)
    if (invalid_rows := rows.filter(is_invalid.fill_null(True))).height:
        expected = "an integer frame number, then x, y, pupil and a flag from -1 to 2 for each eye"
        actual = f"{invalid_rows.row(0)[:-1]} for observer {invalid_rows['observer'][0]}"
        raise AvgazeError(subject.rpartition("/")[0], expected, actual, "fetch the files again")

    xs, ys = (xs - (screen[0] - width) / 2) / width, (ys - (screen[1] - height) / 2) / height
    reasons = {reason: pl.any_horizontal(flags == flag) for reason, flag in _FLAGS.items()}
    reasons["off_picture"] = pl.any_horizontal(xs < 0, xs >= 1, ys < 0, ys >= 1)
    rows = rows.select(
        "observer",
        pl.col("frame").clip(0, 2**31).cast(pl.Int64) - 1,
        x=pl.mean_horizontal(xs, ignore_nulls=False),
        y=pl.mean_horizontal(ys, ignore_nulls=False),
        drop_reason=pl.coalesce(
            pl.when(condition).then(pl.lit(reason)) for reason, condition in reasons.items()
        ),
    )
    frame_count = rows["frame"].n_unique()
    tolerance_frames = max(5, frame_count // 50)
    return VideoGaze(
        rows, VideoExpectations(frame_count, width, height, tolerance_frames, is_normalized=True)
    )
