"""Plausibility checks that reject gaze of which much lies outside the video in space or time."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import polars as pl

from avgaze.config.gaze_declaration import GazeDeclaration
from avgaze.core.errors import LINE_BREAK, AvgazeError, format_list
from avgaze.preprocessing.gaze.presentations.geometry import PLACEMENT_CHOICES
from avgaze.preprocessing.gaze.presentations.segmentation import Presentation
from avgaze.preprocessing.gaze.presentations.video_length import get_duration_ms, get_frame_count
from avgaze.preprocessing.gaze.recording import format_option
from avgaze.preprocessing.gaze.schema import MIN_ON_FRAME_FRACTION, compute_on_frame_fraction
from avgaze.preprocessing.gaze.studies.inference import HeadersByVideo, PresentationsByVideo
from avgaze.preprocessing.gaze.studies.unusable_files import format_accept_unusable_fix
from avgaze.preprocessing.media.probe import VideoHeader

_MAX_SAMPLED_ROWS = 100_000
_MAX_OUTSIDE_OVERALL, _MAX_OUTSIDE_IN_ONE_FILE = 0.25, 0.5
# Screen coordinates mistaken for video pixels can be mostly inside the frame, in its lower right.
_MIN_OUTSIDE_IF_SHIFTED, _MIN_MEDIAN_IF_SHIFTED = 0.03, 0.62
_MAX_AUDITED_SHIFT_MS = 3000
_MAX_STRAY_ROWS = 2  # Up to this many are counted as dropped, and do not indicate a misread file.
_MIN_PAUSE_MS = 1000
_ACCEPT_FIX = "if the gaze is correct as it is, pass --accept-findings outside"
_EXPECTED_POSITIONS = "gaze positions inside the video frame"


def check_plausibility(
    by_video: PresentationsByVideo,
    rows: Mapping[str, pl.DataFrame],
    declaration: GazeDeclaration,
    headers: HeadersByVideo,
) -> None:
    """Raise if much of the gaze in `rows` lies outside its video's frame or duration.

    Files are checked both together and individually, so that correct files cannot hide a misread
    one.
    """
    positions: dict[Path, list[pl.DataFrame]] = defaultdict(list)
    # Files whose positions are only assumed to be video pixels.
    assumed_paths: set[Path] = set()
    for video in (video for video in by_video if video in headers):
        header, presentations = headers[video], by_video[video]
        sample = rows[video][:: 1 + rows[video].height // _MAX_SAMPLED_ROWS]
        valid_rows = sample.filter(
            pl.col("drop_reason").is_null() & pl.col("x").is_not_null() & pl.col("y").is_not_null()
        )
        table_indices = [
            index
            for index, presentation in enumerate(presentations)
            if presentation.recording.is_plain_table
        ]
        is_from_table = pl.col("presentation").is_in(table_indices)
        if declaration.clock == "frame":
            _check_frames(video, valid_rows, header, presentations)
        elif declaration.onset == "first_sample":
            _check_single_presentation(video, sample.filter(is_from_table), header, presentations)
        elif not declaration.onset:
            _check_times(
                video, valid_rows.filter(is_from_table), header, declaration, presentations
            )
        fractions = valid_rows.select(
            "presentation", pl.col("x") / header.width, pl.col("y") / header.height
        )
        for (index,), part in fractions.partition_by("presentation", as_dict=True).items():
            recording = presentations[index].recording
            # The coordinates that a tracker's export states are trusted.
            if recording.is_plain_table or declaration.placement:
                positions[recording.path].append(part.select("x", "y", video=pl.lit(video)))
            if not (recording.space.on_screen or recording.space.units):
                assumed_paths.add(recording.path)

    positions_by_path = {path: pl.concat(parts) for path, parts in positions.items()}
    problems = {}
    for path, part in positions_by_path.items():
        # On a single video, an observer may look away, or the action may be in the lower right.
        has_several_videos = part["video"].n_unique() > 1
        is_assumed = path in assumed_paths
        problem = _describe_misplacement(part, is_assumed=is_assumed and has_several_videos)
        if problem and (is_assumed or has_several_videos) and part.height > _MAX_STRAY_ROWS:
            problems[path] = problem
    overall_problem = positions_by_path and _describe_misplacement(
        pl.concat(positions_by_path.values()), is_assumed=bool(assumed_paths)
    )
    fixes = [
        f"if x and y are screen pixels, pass {format_option('screen', 'WIDTHxHEIGHT')} and "
        f"--placement {PLACEMENT_CHOICES}",
        "if they are measured from the centre, pass --origin centre",
    ]
    if overall_problem and len(problems) in (0, len(positions_by_path)):
        subject = (
            next(iter(positions_by_path))
            if len(positions_by_path) == 1
            else "x and y of all gaze files"
        )
        raise AvgazeError(
            subject, _EXPECTED_POSITIONS, overall_problem, _join_fixes(*fixes, _ACCEPT_FIX)
        )
    if problems:
        path, problem = next(iter(problems.items()))
        fix = _join_fixes(*fixes, format_accept_unusable_fix(problems), _ACCEPT_FIX)
        raise AvgazeError(path, _EXPECTED_POSITIONS, problem, fix)


def _join_fixes(*fixes: str) -> str:
    return f";{LINE_BREAK}".join(fixes)


def _describe_misplacement(fractions: pl.DataFrame, *, is_assumed: bool) -> str | None:
    """Describe how the positions in `fractions` miss the frame, or return None if they fit.

    The limits are stricter if `is_assumed`, when nothing states the coordinate space.
    """
    outside_fraction = 1 - compute_on_frame_fraction(fractions)
    if outside_fraction <= _MIN_OUTSIDE_IF_SHIFTED:
        return None
    x, y = fractions.select("x", "y").median().row(0)
    is_shifted = min(x, y) > _MIN_MEDIAN_IF_SHIFTED
    is_suspect = is_assumed and (outside_fraction > 1 - MIN_ON_FRAME_FRACTION or is_shifted)
    if outside_fraction > _MAX_OUTSIDE_IN_ONE_FILE or is_suspect:
        return (
            f"{outside_fraction:.0%} of the gaze outside the frame, with the median position at "
            f"({x:.2f}, {y:.2f}) in fractions of its width and height"
        )
    return None


def _check_frames(
    video: str, rows: pl.DataFrame, header: VideoHeader, presentations: list[Presentation]
) -> None:
    frame_count = get_frame_count(header)
    if not frame_count or not (rows["frame"] > frame_count).any():
        return
    is_outside = pl.col("frame") > frame_count
    viewings = rows.group_by("presentation", "observer").agg(
        outside=is_outside.mean(), outside_count=is_outside.sum(), last=pl.max("frame")
    )
    outside_fraction = rows.select(is_outside.mean()).item() or 0
    worst = viewings.drop_nulls("outside").sort("outside", "presentation", descending=[True, False])
    is_misread = (pl.col("outside") > _MAX_OUTSIDE_IN_ONE_FILE) & (
        pl.col("outside_count") > _MAX_STRAY_ROWS
    )
    if outside_fraction > _MAX_OUTSIDE_OVERALL or (worst := worst.filter(is_misread)).height:
        path = presentations[worst["presentation"][0]].recording.path
        raise AvgazeError(
            path,
            f"frame numbers within the {frame_count:,} frames of {video}",
            f"frame numbers up to {worst['last'][0]:,}",
            _join_fixes(
                "if the video was cut from a longer one, pass the number of its first frame as "
                + format_option("first_frame", "N"),
                "if the numbers count screen refreshes, give timestamps instead",
                format_accept_unusable_fix([path]),
                _ACCEPT_FIX,
            ),
        )


def _check_times(
    video: str,
    rows: pl.DataFrame,
    header: VideoHeader,
    declaration: GazeDeclaration,
    presentations: list[Presentation],
) -> None:
    start_ms = header.packet_times_us[:1].sum() / 1000 if declaration.clock == "container" else 0
    end_ms, time, outside = get_duration_ms(header) + start_ms, pl.col("time_ms"), pl.col("outside")
    viewings = rows.group_by("presentation", "observer").agg(
        outside=(~time.is_between(0, end_ms)).mean(), first=time.min(), last=time.max()
    )
    is_late = (pl.col("first") > start_ms + _MAX_AUDITED_SHIFT_MS) & (
        pl.col("last") > end_ms + _MAX_AUDITED_SHIFT_MS
    )
    is_common = (outside.median() > _MAX_OUTSIDE_OVERALL) & (outside > _MAX_OUTSIDE_OVERALL)
    mismatches = viewings.filter(is_common | is_late | (outside > _MAX_OUTSIDE_IN_ONE_FILE))
    if end_ms and mismatches.height:
        worst = mismatches.sort("outside", "presentation", descending=[True, False]).row(
            0, named=True
        )
        path = presentations[worst["presentation"]].recording.path
        raise AvgazeError(
            path,
            f"times within the {end_ms / 1000:.1f} s of {video}",
            f"times from {worst['first'] / 1000:,.1f} to {worst['last'] / 1000:,.1f} s",
            _join_fixes(
                f"pass {format_option('onset', 'first-sample')} if each recording starts with its "
                "video",
                "pass --onset time-zero if the times count from the video's start",
                format_accept_unusable_fix([path]),
            ),
        )


def _check_single_presentation(
    video: str, rows: pl.DataFrame, header: VideoHeader, presentations: list[Presentation]
) -> None:
    """Raise if rows resume after the video's end: a second viewing on a clock that kept running."""
    duration_ms, time = get_duration_ms(header), pl.col("time_ms")
    viewing_keys = ("presentation", "observer")
    pause_ms = time - (time + pl.col("duration_ms").fill_null(0)).shift().over(viewing_keys)
    resumed_rows = rows.sort(time).filter(
        pause_ms >= _MIN_PAUSE_MS,
        time >= duration_ms,
        time.max().over(viewing_keys) - time >= duration_ms / 2,
    )
    if duration_ms and resumed_rows.height:
        recording = presentations[resumed_rows["presentation"][0]].recording
        fix = "add a column `trial` that distinguishes the viewings"
        if unused_columns := recording.unused_columns:
            option = format_option("columns", "trial=NAME")
            fix += f", or if one of {format_list(unused_columns)} does, pass {option}"
        raise AvgazeError(
            recording.path,
            f"one viewing of the {duration_ms / 1000:.1f} s of {video} for each observer and trial",
            f"rows that resume after a pause, at {resumed_rows['time_ms'][0] / 1000:,.1f} s",
            _join_fixes(fix, _ACCEPT_FIX),
        )
