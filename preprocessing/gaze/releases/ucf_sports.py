"""Reader for Actions in the Eye (UCF-Sports): 500 Hz samples in screen pixels, per observer."""

import polars as pl

from avgaze.config.gaze_declaration import GazeDeclaration
from avgaze.core.errors import AvgazeError, format_list
from avgaze.preprocessing.gaze.releases.observer_files import read_columns, read_observer_files
from avgaze.preprocessing.gaze.schema import (
    MIN_ON_FRAME_FRACTION,
    UNKNOWN_FORMAT_FIX,
    VideoExpectations,
    VideoGaze,
    compute_on_frame_fraction,
)
from avgaze.preprocessing.sources.layout import FilesByPart, normalize_video_name, read_files

_SAMPLE_COLUMNS = dict.fromkeys(("time_us", "pupil", "pupil_area", "x", "y"), "f8") | {
    "event": "U8"
}
_METADATA_COLUMNS = {
    "geometry.txt": {"distance": "f8", "across": "f8", "down": "f8", "width": "i8", "height": "i8"},
    "resolution.txt": {"video": "U200", "width": "i8", "height": "i8", "fps": "f8"},
}
_DROP_REASONS_BY_EVENT = {"F": None, "B": "blink", "S": "saccade"}


def read_video_gaze(video: str, files: FilesByPart, _declaration: GazeDeclaration) -> VideoGaze:
    """Read the samples of `video`, and mark blinks and saccades to be dropped."""
    (screen_width, screen_height), (width, height, fps) = _read_metadata(video, files)
    samples = read_observer_files(files["gaze"], _SAMPLE_COLUMNS)
    # The video was scaled to fit the screen, and centered.
    scale = min(screen_width / width, screen_height / height)
    rows = samples.select(
        "observer",
        time_ms=pl.col("time_us") / 1000,
        duration_ms=0.0,
        x=(pl.col("x") - screen_width / 2) / (scale * width) + 0.5,
        y=(pl.col("y") - screen_height / 2) / (scale * height) + 0.5,
        drop_reason=pl.col("event").replace_strict(_DROP_REASONS_BY_EVENT, default="unknown_event"),
    )
    subject = str(files["gaze"][0])
    unknown_count = (rows["drop_reason"] == "unknown_event").sum()
    if 2 * unknown_count > rows.height:
        codes = sorted(set(samples["event"]).difference(_DROP_REASONS_BY_EVENT))
        actual = f"{format_list(codes)} in {unknown_count:,} of {rows.height:,} rows"
        raise AvgazeError(subject, "the event codes F, S and B", actual, UNKNOWN_FORMAT_FIX)
    fixations = rows.filter(pl.col("drop_reason").is_null())
    if (
        fixations.height
        and (on_frame_fraction := compute_on_frame_fraction(fixations)) < MIN_ON_FRAME_FRACTION
    ):
        expected = f"pixels of a {screen_width}x{screen_height} screen that the video was fitted to"
        raise AvgazeError(
            subject,
            expected,
            f"{on_frame_fraction:.0%} of the gaze inside the frame",
            UNKNOWN_FORMAT_FIX,
        )
    # Use the median, because one observer's recording may continue after the video.
    recorded_ms = rows.group_by("observer").agg(pl.col("time_ms").max()).median()["time_ms"].item()
    recorded_s = recorded_ms and recorded_ms / 1000
    expectations = VideoExpectations(
        None, width, height, recorded_s=recorded_s, fps=fps, is_normalized=True
    )
    return VideoGaze(rows, expectations)


def _read_metadata(
    video: str, files: FilesByPart
) -> tuple[tuple[int, int], tuple[int, int, float]]:
    """Return the screen's (width, height), and the (width, height, fps) of `video`."""
    metadata_files = {
        file.name.rpartition("/")[2]: (file, content)
        for file, content in read_files(files.get("gaze_notes", []))
    }
    if not metadata_files.keys() >= _METADATA_COLUMNS.keys():
        raise AvgazeError(
            files["gaze"][0].origin,
            f"the files {format_list(_METADATA_COLUMNS)}",
            f"only {format_list(metadata_files)}" if metadata_files else "no metadata files",
            UNKNOWN_FORMAT_FIX,
        )
    file, content = metadata_files["geometry.txt"]
    # The five numbers may be on one line or on several.
    geometry = read_columns(file, b" ".join(content.split()), _METADATA_COLUMNS["geometry.txt"])
    screens = geometry.filter(pl.min_horizontal("width", "height") > 0).select("width", "height")
    if not screens.height:
        expected = "a positive screen width and height in pixels, as the last two numbers"
        actual = repr(content[:80].decode(errors="replace"))
        raise AvgazeError(str(file), expected, actual, UNKNOWN_FORMAT_FIX)
    file, content = metadata_files["resolution.txt"]
    resolutions = read_columns(file, content, _METADATA_COLUMNS["resolution.txt"])
    for name, width, height, fps in resolutions.rows():
        if (
            normalize_video_name(name.removesuffix(".avi")) == normalize_video_name(video)
            and min(width, height) > 0
        ):
            return screens.row(0), (width, height, fps if 1 <= (fps or 0) <= 1000 else 0)
    expected = f"a line with a positive width and height for {video}"
    actual = f"no such line among its {resolutions.height} lines"
    raise AvgazeError(str(file), expected, actual, UNKNOWN_FORMAT_FIX)
