"""Helpers that write gaze files and read them as `avgaze add` does, without decoding or Prefect."""

from types import SimpleNamespace

import polars as pl

from avgaze.config.gaze_declaration import GazeDeclaration
from avgaze.preprocessing.gaze.studies.interpretation import interpret_presentations
from avgaze.preprocessing.gaze.studies.study import read_study
from avgaze.preprocessing.sources.path_patterns import find_matching_files

VIDEO_SIZE = (640, 360)


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def make_video_header(frame_count=50, size=VIDEO_SIZE, first_frame_s=0.0, audio_start_s=None):
    """Return a stand-in for the `VideoHeader` of a video at 25 frames per second."""
    times_us = (
        pl.int_range(frame_count, eager=True) * 40_000 + round(first_frame_s * 1e6)
    ).to_numpy()
    return SimpleNamespace(
        width=size[0], height=size[1], packet_times_us=times_us, audio_start_s=audio_start_s
    )


def read_lab_gaze(root, videos=("a",), pattern="gaze", **gaze_keys):
    """Read the gaze files under `root`, and return the `StudyInterpretation` fields and `study`.

    `videos` holds names, or headers by name.
    """
    headers = videos if isinstance(videos, dict) else dict.fromkeys(videos, make_video_header())
    declaration = GazeDeclaration(files=pattern, **gaze_keys)
    files = {name: root / name for name in find_matching_files(root, pattern)}
    study = read_study(files, declaration, set(headers), root)

    def get_video_size(video):
        return headers[video].width, headers[video].height

    result = interpret_presentations(
        study.presentations, declaration, headers, get_video_size, is_new_declaration=True
    )
    return SimpleNamespace(study=study, get_video_size=get_video_size, **vars(result))


def list_rows(rows, *columns):
    """Return `columns` as a list of tuples, with floats rounded to 6 decimals."""
    return rows.select(pl.col(columns)).with_columns(pl.col(float).round(6)).rows()
