"""Inference of the clock, frame base and time unit that gaze files omit, from the videos' lengths.

The frame base is the number of a video's first frame, 0 or 1. Each file is judged on its own
evidence. A file without evidence follows the others only if they all agree, so adding a file can
cause an error but cannot change how another file is read.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from avgaze.config.gaze_declaration import GazeClock, TimeUnit
from avgaze.core.errors import AvgazeError, format_list
from avgaze.preprocessing.gaze.presentations.segmentation import Presentation
from avgaze.preprocessing.gaze.presentations.video_length import get_duration_ms, get_frame_count
from avgaze.preprocessing.gaze.recording import MS_PER_UNIT, format_option
from avgaze.preprocessing.media.probe import VideoHeader
from avgaze.preprocessing.media.timeline import MICROSECONDS

# Excludes videos that are image sequences or inside an archive.
HeadersByVideo = Mapping[str, VideoHeader]
PresentationsByVideo = Mapping[str, list[Presentation]]

# Ranges of a recording's duration divided by its video's. Sample numbers at 500 Hz or less, if
# mistaken for milliseconds, fall outside the first range.
_DECISIVE_LENGTH_RATIO = (0.7, 1.3)
_PLAUSIBLE_LENGTH_RATIO = (0.002, 30)
_MAX_VIDEO_DELAY_S = 0.1


def iter_presentations(by_video: PresentationsByVideo) -> Iterator[tuple[str, Presentation]]:
    """Yield each presentation with the name of its video."""
    return (
        (video, presentation)
        for video, presentations in by_video.items()
        for presentation in presentations
    )


def infer_clock(by_video: PresentationsByVideo, headers: HeadersByVideo) -> GazeClock:
    """Return `frame` if any presentation is timed by frame numbers, and otherwise `picture`."""
    if any(uses_frames(presentation) for _, presentation in iter_presentations(by_video)):
        return "frame"
    require_simultaneous_start(headers)
    return "picture"


def uses_frames(presentation: Presentation) -> bool:
    """Return whether frame numbers alone determine the timing of `presentation`."""
    columns = set(presentation.rows.columns)
    has_durations = "time" in columns and not columns.isdisjoint({"duration_ms", "end"})
    return "last_frame" in columns or ("frame" in columns and not has_durations)


def require_simultaneous_start(headers: HeadersByVideo) -> None:
    """Raise unless the clocks `picture` and `container` are the same for every video."""
    delays_s = {
        video: header.packet_times_us[0] / MICROSECONDS - header.audio_start_s
        for video, header in headers.items()
        if len(header.packet_times_us) and header.audio_start_s is not None
    }
    if delayed_videos := [
        f"{video} by {delay_s:.2f} s"
        for video, delay_s in delays_s.items()
        if delay_s > _MAX_VIDEO_DELAY_S
    ]:
        raise AvgazeError(
            "the timestamps in the gaze files",
            "videos whose first frame and audio start together, or a declared clock",
            f"a first frame that is later than the audio in {format_list(delayed_videos, 6)}",
            f"pass {format_option('clock', 'container')} if times count from the start of "
            "playback, or --clock picture if they count from the first frame",
        )


def make_frame_base_error(path: Path, *, has_both_ends: bool) -> AvgazeError:
    """Return the error for a file whose frame numbers could count from 0 or from 1."""
    return AvgazeError(
        path,
        "either frame 0 (a count from 0) or frame N of a video with N frames (a count from 1)",
        "both frame 0 and frame N" if has_both_ends else "neither frame 0 nor frame N",
        f"pass the number of the video's first frame as {format_option('first_frame', '0 or 1')}",
    )


def apply_first_frames(
    by_video: PresentationsByVideo,
    declared_first_frame: int | None,
    headers: HeadersByVideo,
    *,
    default: int | None,
) -> PresentationsByVideo:
    """Return `by_video` with `first_frame` set on the presentations from plain tables.

    `default` applies if no file has evidence. If it is None, a lack of evidence is an error.
    """
    if declared_first_frame not in (None, 0, 1):
        return by_video
    boundary_counts = _count_boundary_frames(by_video, headers)
    bases = {key: _get_frame_base(counts) for key, counts in boundary_counts.items()}
    if not bases:
        return by_video
    example_paths = {base: path for (path, _), base in reversed(bases.items()) if base is not None}
    # A recording with both frame 0 and frame N shows that neither is evidence in this study.
    is_ambiguous = any(
        counts["zero"] and _has_one_based_last_frame(counts) for counts in boundary_counts.values()
    )
    if declared_first_frame is not None:
        if len(example_paths) > 1 and not is_ambiguous:
            raise AvgazeError(
                example_paths[1 - declared_first_frame],
                f"frames that count from {declared_first_frame}, as `gaze.first_frame` declares",
                f"frames that count from {1 - declared_first_frame}",
                "remove `gaze.first_frame` from the declaration, so it is inferred for each file",
            )
        return by_video

    if len(example_paths) > 1:
        base_by_path = _get_mixed_frame_bases(bases, example_paths)
    elif (common_base := next(iter(example_paths), default)) is not None:
        base_by_path = {path: common_base for path, _ in bases}
    else:
        raise make_frame_base_error(next(iter(bases))[0], has_both_ends=is_ambiguous)
    return {
        video: [
            replace(
                presentation,
                first_frame=base_by_path.get(presentation.recording.path, presentation.first_frame),
            )
            for presentation in presentations
        ]
        for video, presentations in by_video.items()
    }


def _count_boundary_frames(
    by_video: PresentationsByVideo, headers: HeadersByVideo
) -> dict[tuple[Path, str | None], Counter[str]]:
    """Count the rows at frames 0, N - 1, N and above N, by file and observer.

    N is the frame count of the row's video.
    """
    boundary_counts: dict[tuple[Path, str | None], Counter[str]] = defaultdict(Counter)
    frame = pl.col("frame")
    for video, presentation in iter_presentations(by_video):
        if not presentation.recording.is_plain_table or "frame" not in presentation.rows.columns:
            continue
        last_frame = pl.col("last_frame") if "last_frame" in presentation.rows.columns else frame
        conditions = {"zero": frame == 0}
        if frame_count := video in headers and get_frame_count(headers[video]):
            conditions |= {
                "n_minus_1": last_frame == frame_count - 1,
                "n": last_frame == frame_count,
                "beyond_n": last_frame > frame_count,
            }
        by_observer = presentation.rows.group_by("observer", maintain_order=True).agg(
            condition.sum().alias(name) for name, condition in conditions.items()
        )
        for row in by_observer.iter_rows(named=True):
            boundary_counts[presentation.recording.path, row.pop("observer")].update(row)
    return boundary_counts


def _has_one_based_last_frame(counts: Counter[str]) -> bool:
    """Return whether the rows end at frame N. A stray row past the end is not evidence."""
    return bool(counts["n"]) and 2 * counts["n"] >= counts["n_minus_1"] and not counts["beyond_n"]


def _get_frame_base(counts: Counter[str]) -> int | None:
    """Return the frame base that `counts` indicate, or None.

    Frames 0 and N together indicate nothing, because some programs write 0 until playback starts.
    """
    starts_at_zero, ends_at_count = bool(counts["zero"]), _has_one_based_last_frame(counts)
    return None if starts_at_zero == ends_at_count else int(ends_at_count)


def _get_mixed_frame_bases(
    bases: Mapping[tuple[Path, str | None], int | None], example_paths: Mapping[int, Path]
) -> dict[Path, int]:
    """Return each file's frame base in a study that has both. Every file needs its own evidence."""
    bases_by_path: dict[Path, set[int]] = defaultdict(set)
    for (path, _), base in bases.items():
        bases_by_path[path].update(() if base is None else (base,))
    for path, file_bases in bases_by_path.items():
        if len(file_bases) != 1:
            conflict = f"{example_paths[0].name} counts from 0 and {example_paths[1].name} from 1"
            raise AvgazeError(
                path,
                "frames that count either from 0 or from 1",
                "some observers with a count from 0 and some with a count from 1"
                if file_bases
                else f"no evidence for either in this file, while {conflict}",
                "renumber the frames so that all files and observers agree",
            )
    return {path: min(file_bases) for path, file_bases in bases_by_path.items()}


def apply_time_units(
    by_video: PresentationsByVideo, declared_unit: TimeUnit | None, headers: HeadersByVideo
) -> PresentationsByVideo:
    """Return `by_video` with `time_unit` set on the recordings that state none.

    The unit is `declared_unit`, or else the one in which the recording lasts as long as its video.
    """
    timed_presentations = [
        (video, presentation)
        for video, presentation in iter_presentations(by_video)
        if "time" in presentation.rows.columns
    ]
    ratios: dict[Path, list[float]] = defaultdict(list)
    for video, presentation in timed_presentations:
        if not presentation.recording.time_unit:
            ratios[presentation.recording.path] += _list_length_ratios(
                presentation, headers.get(video)
            )
    _check_stated_units(timed_presentations, headers)
    if declared_unit and not ratios:
        for _, presentation in timed_presentations:
            if (stated_unit := presentation.recording.time_unit) != declared_unit:
                raise AvgazeError(
                    presentation.recording.path,
                    f"times in {declared_unit}, as `gaze.time_unit` declares",
                    f"times in {stated_unit}, according to the file",
                    "remove --time-unit, or rename the column",
                )

    units = {
        path: declared_unit or _find_unit(statistics.median(file_ratios or [0]))
        for path, file_ratios in ratios.items()
    }
    inferred_units = set(filter(None, units.values()))
    for path, file_ratios in ratios.items():
        if not units[path] and len(inferred_units) == 1:
            units[path] = _get_unit_if_plausible(min(inferred_units), max(file_ratios, default=0))
        for fitting_unit in map(_find_unit, file_ratios):
            if units[path] and fitting_unit not in (None, units[path]):
                actual = f"times that fit the video's duration in {fitting_unit}"
                fix = "put the unit in the column's name, as in time_ms, and use one unit per file"
                raise AvgazeError(path, f"times in {units[path]}", actual, fix)

    def apply_unit(presentation: Presentation) -> Presentation:
        unit = presentation.recording.time_unit or units.get(presentation.recording.path)
        return replace(presentation, recording=replace(presentation.recording, time_unit=unit))

    return {
        video: list(map(apply_unit, presentations)) for video, presentations in by_video.items()
    }


def _check_stated_units(
    timed_presentations: Sequence[tuple[str, Presentation]], headers: HeadersByVideo
) -> None:
    """Raise if a table's times are in a larger unit than its column name states.

    Seconds in a column `time_ms`, for example, would put all gaze on the first frames.
    """
    ratios: dict[tuple[Path, TimeUnit], list[float]] = defaultdict(list)
    for video, presentation in timed_presentations:
        recording = presentation.recording
        if recording.is_plain_table and recording.time_unit:
            key = recording.path, recording.time_unit
            ratios[key] += _list_length_ratios(presentation, headers.get(video))
    for (path, stated_unit), file_ratios in ratios.items():
        fitting_unit = _find_unit(max(file_ratios, default=0))
        if fitting_unit and MS_PER_UNIT[fitting_unit] > MS_PER_UNIT[stated_unit]:
            expected = f"times in {stated_unit}, as the column's name states"
            actual = f"times that fit the video's duration in {fitting_unit}"
            fix = "correct the times, or the unit in the column's name"
            raise AvgazeError(path, expected, actual, fix)


def _list_length_ratios(presentation: Presentation, header: VideoHeader | None) -> list[float]:
    """Return each observer's span of times, divided by the video's duration in ms."""
    if not (duration_ms := header and get_duration_ms(header)):
        return []
    last_time = pl.max_horizontal(
        name for name in ("time", "end") if name in presentation.rows.columns
    )
    last_ms = pl.lit(0)
    if "duration_ms" in presentation.rows.columns and "end" not in presentation.rows.columns:
        last_ms = pl.col("duration_ms").sort_by("time").last().fill_null(0)
    spans = presentation.rows.group_by("observer").agg(
        span=last_time.max() - pl.min("time"), last_ms=last_ms
    )
    ratios = []
    for _, span, fixation_ms in spans.drop_nulls("span").rows():
        # The last fixation's onset precedes the video's end by its duration.
        is_short = not _find_unit(span / duration_ms) and fixation_ms < duration_ms
        ratios.append(span / (duration_ms - fixation_ms if is_short else duration_ms))
    # Steps of 1 are sample numbers (at 1200 Hz, for example), unless they span the video exactly.
    if (presentation.rows["time"].diff() == 1).sum() > 0.9 * presentation.rows.height:
        minimum, maximum = _DECISIVE_LENGTH_RATIO
        return [
            ratio for ratio in ratios if not minimum <= ratio <= maximum or abs(ratio - 1) < 0.03
        ]
    return ratios


def _find_unit(ratio: float) -> TimeUnit | None:
    """Return the unit in which a length ratio of `ratio` is close to 1, or None."""
    minimum, maximum = _DECISIVE_LENGTH_RATIO
    for unit, ms_per_unit in MS_PER_UNIT.items():
        if minimum <= ratio * ms_per_unit <= maximum:
            return unit
    return None


def _get_unit_if_plausible(unit: TimeUnit, ratio: float) -> TimeUnit | None:
    minimum, maximum = _PLAUSIBLE_LENGTH_RATIO
    return unit if not ratio or minimum <= ratio * MS_PER_UNIT[unit] <= maximum else None
