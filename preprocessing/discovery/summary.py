"""The summary of how a study's files were read, which `avgaze add` prints for the user to check."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from os.path import commonpath
from pathlib import Path

import polars as pl

from avgaze.config.gaze_declaration import GazeDeclaration
from avgaze.core.errors import LINE_BREAK, AvgazeError, format_list
from avgaze.preprocessing.gaze.presentations.segmentation import Presentation
from avgaze.preprocessing.gaze.recording import GazeRecording, format_option
from avgaze.preprocessing.gaze.studies.assembly import (
    VideoSizeGetter,
    get_presentation_transform,
    is_lost_at_zero,
)
from avgaze.preprocessing.gaze.studies.inference import HeadersByVideo, iter_presentations
from avgaze.preprocessing.gaze.studies.interpretation import StudyInterpretation
from avgaze.preprocessing.gaze.studies.study import Study
from avgaze.preprocessing.media.probe import VideoHeader

_INTRODUCTION = "avgaze read your files as follows. Check that this matches your experiment."
_HEADING_WIDTH = 16
_CLOCK_ORIGINS = {"picture": "the first frame appears", "container": "playback starts"}
_ONSET_DESCRIPTIONS = {
    "time zero": "time 0",
    "first sample": "the first sample of each trial",
    "frame messages": "the first frame message",
}
_TIME_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


def format_study_summary(
    study: Study,
    interpretation: StudyInterpretation,
    headers: HeadersByVideo,
    get_video_size: VideoSizeGetter,
) -> Iterator[str]:
    """Yield lines that describe the files, columns, timing, coordinates and videos of `study`."""
    declaration = interpretation.declaration
    base_directory = commonpath(
        Path(presentation.file).parent
        for _, presentation in iter_presentations(study.presentations)
    )
    by_video = {
        video: [
            replace(presentation, file=presentation.file.removeprefix(f"{base_directory}/"))
            for presentation in presentations
        ]
        for video, presentations in interpretation.presentations.items()
    }
    files_by_format: dict[str, set[str]] = defaultdict(set)
    used_columns, timings, coordinates = [], [], []
    unused_columns: dict[str, None] = {}
    for video, presentation in iter_presentations(by_video):
        recording = presentation.recording
        files_by_format[_describe_format(recording)].add(presentation.file)
        if columns := recording.columns:
            used_columns.append(", ".join(f"{name!r} as {role}" for role, name in columns.items()))
        unused_columns |= dict.fromkeys(filter(str.strip, recording.unused_columns))
        timings.append(_describe_timing(presentation, declaration))
        transform = get_presentation_transform(video, presentation, declaration, get_video_size)
        coordinates.append(f"x and y are {transform.description}")
        if is_lost_at_zero(presentation, declaration) and presentation.rows.filter(x=0, y=0).height:
            coordinates.append("the position (0, 0) means that the tracker lost the eye")

    yield _INTRODUCTION
    yield from format_section(
        "Gaze files",
        (f"{format_list(sorted(files), 3)} ({name})" for name, files in files_by_format.items()),
    )
    yield from format_section("Columns", used_columns)
    if unused_columns:
        yield from format_section("Unused columns", [format_list(map(repr, unused_columns), 200)])
    yield from format_section("Timing", timings)
    yield from format_section("Coordinates", coordinates)
    video_lines = (
        _describe_video(video, headers.get(video), presentations, interpretation.rows[video])
        for video, presentations in by_video.items()
    )
    yield from format_section("Videos", video_lines, max_line_count=60)
    yield from format_section("Excluded", _describe_excluded_data(study))


def format_section(heading: str, lines: Iterable[str], max_line_count: int = 6) -> Iterator[str]:
    """Yield up to `max_line_count` distinct `lines`, indented, with `heading` beside the first."""
    distinct_lines = list(dict.fromkeys(lines))
    if len(distinct_lines) > max_line_count:
        distinct_lines[max_line_count:] = [f"and {len(distinct_lines) - max_line_count} more"]
    for index, line in enumerate(distinct_lines):
        yield f"{'' if index else heading:<{_HEADING_WIDTH}}{line}"


def describe_sigma(fractions: Collection[float], degrees: float | None) -> str:
    """Describe the blur of the density maps. `fractions` are sigmas relative to the frame width."""
    extremes = dict.fromkeys(f"{fraction:.1%}" for fraction in (min(fractions), max(fractions)))
    sigma = f"{' to '.join(extremes)} of the frame width"
    if degrees:
        sigma = f"{degrees:g} {'degree' if degrees == 1 else 'degrees'} of visual angle ({sigma})"
    return f"each gaze point is blurred by a Gaussian whose sigma is {sigma}"


def _describe_format(recording: GazeRecording) -> str:
    kind = "fixations" if recording.has_fixations else "samples"
    return recording.format if kind in recording.format else f"{recording.format}, {kind}"


def _describe_timing(presentation: Presentation, declaration: GazeDeclaration) -> str:
    source = presentation.timing_source
    if declaration.clock == "frame":
        first_frame = (
            presentation.first_frame if declaration.first_frame is None else declaration.first_frame
        )
        numbers = source if source == "frame messages" else "frame numbers"
        return f"{numbers} locate the gaze; the video's first frame is number {first_frame or 0}"
    unit = _TIME_UNIT_NAMES[presentation.recording.time_unit or declaration.time_unit or "ms"]
    onset = _ONSET_DESCRIPTIONS.get(source, source)
    return f"times are in {unit}; {_CLOCK_ORIGINS[declaration.clock]} at {onset}"


def _describe_video(
    video: str, header: VideoHeader | None, presentations: list[Presentation], rows: pl.DataFrame
) -> str:
    is_counted = ~pl.col("drop_reason").is_in(["duplicate", "unusable_file"]).fill_null(False)
    viewings = set(rows.filter(is_counted)["observer"].unique())
    observers = viewings & {
        name for presentation in presentations for name in presentation.rows["observer"].unique()
    }
    row_count = sum(presentation.rows.height for presentation in presentations)
    sources = format_list(dict.fromkeys(map(str, presentations)), 2)
    observer_text = "1 observer" if len(observers) == 1 else f"{len(observers)} observers"
    if viewings != observers:
        observer_text += f" in {len(viewings)} viewings"
    size = f" ({header.width}x{header.height})" if header else ""
    if not presentations:
        return f"{video}{size}: no usable gaze file"
    return f"{video}{size}: {observer_text}, {row_count:,} rows of gaze, from {sources}"


def _describe_excluded_data(study: Study) -> Iterator[str]:
    if study.unknown_row_counts:
        labels = format_list(
            f"{name!r} ({row_count:,} rows)" for name, row_count in study.unknown_row_counts.items()
        )
        yield f"gaze for stimuli that are not among your videos: {labels}"
    if study.unlabeled_presentations:
        yield f"trials that name no video: {format_list(study.unlabeled_presentations, 4)}"
    if study.unassigned_row_count:
        yield f"{study.unassigned_row_count:,} rows recorded while no named video was playing"
    for reason in dict.fromkeys(study.skipped_files.values()):
        files = [file for file, file_reason in study.skipped_files.items() if file_reason == reason]
        yield f"files that are {reason}: {format_list(files, 4)}"


def make_missing_gaze_error(study: Study, videos: list[str], subject: str) -> AvgazeError:
    """Return the error for `videos` that have no gaze in `study`, with the fixes that may apply."""
    actual, fixes = [], []
    if study.presentations:
        actual.append(f"gaze for {format_list(study.presentations)}")
    if labels := list(study.unknown_row_counts):
        actual.append(f"gaze for names that match no video: {format_list(map(repr, labels))}")
        mapping = repr(f"{labels[0]}={videos[0]}")
        fixes.append(f"map each name to its video with {format_option('names', mapping)}")
    if unlabeled := study.unlabeled_presentations:
        actual.append(f"gaze without a video name in {format_list(unlabeled, 4)}")
        recording, trial = unlabeled[0].recording, unlabeled[0].trial
        if columns := recording.unused_columns:
            option = format_option("columns", "video=NAME")
            fixes.append(f"pass {option}, where NAME is one of {format_list(columns, 20)}")
        if recording.messages.height:
            fixes.append(f"pass {format_option('messages.video', repr('TEXT {video}'))}")
        if trial:
            fixes.append(f"pass {format_option('names', repr(f'trial {trial}={videos[0]}'))}")
        fixes.append("put {video} in the pattern after --gaze, if the files' paths have the name")
    fixes.append("exclude the videos with --without A,B")
    return AvgazeError(
        subject,
        f"gaze for {format_list(videos)}",
        f";{LINE_BREAK}".join(actual) or "no gaze rows",
        f";{LINE_BREAK}or ".join(fixes),
    )
