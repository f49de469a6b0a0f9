"""Reading of all of a dataset's recordings, with a video and an observer for each presentation."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import polars as pl

from avgaze.config.gaze_declaration import GazeDeclaration
from avgaze.core.errors import AvgazeError, format_list, make_unknown_name_error
from avgaze.preprocessing.gaze.presentations.geometry import resolve_coordinate_space
from avgaze.preprocessing.gaze.presentations.path_fields import apply_path_fields
from avgaze.preprocessing.gaze.presentations.segmentation import Presentation, RecordingSegmenter
from avgaze.preprocessing.gaze.presentations.video_matching import VideoMatch, VideoNameMatcher
from avgaze.preprocessing.gaze.recording import GazeRecording, format_option
from avgaze.preprocessing.gaze.trackers.reader import read_gaze_files

_TRACKER_MESSAGE = re.compile(
    r"!(CAL|CMD|MODE|V (DRAW|IAREA|CLEAR))|[A-Z]+_(COORDS|INTERVAL|TIME|DATA_TYPE)|UE-"
    r"|ELCL|RECCFG|THRESHOLDS|VALIDATE|DRIFTCORRECT|[-\d\s.]+$"
)


@dataclass(frozen=True, kw_only=True)
class Study:
    """The presentations in a dataset's gaze files, and counts of the rows that match no video."""

    presentations: dict[str, list[Presentation]]  # By video. Their rows have a column `observer`.
    unknown_row_counts: dict[str, int]  # By label, for labels that match no video of the dataset.
    unlabeled_presentations: list[Presentation]  # Nothing states which video they presented.
    unassigned_row_count: int  # The rows of unlabeled presentations, and between presentations.
    skipped_files: dict[str, str]  # The reason for skipping each file.


def read_study(
    files: Mapping[str, Path],
    declaration: GazeDeclaration,
    videos: Collection[str],
    workspace_root: Path,
) -> Study:
    """Parse `files`, segment them into presentations, and match each one to one of `videos`."""
    if unknown_videos := set(declaration.names.values()).difference(videos):
        raise make_unknown_name_error("gaze.names", "video", min(unknown_videos), sorted(videos))
    video_matcher = VideoNameMatcher(videos, declaration.names)
    recordings, skipped_files = read_gaze_files(files, declaration, workspace_root, videos)
    by_recording: list[list[Presentation]] = []
    between_row_count = 0
    while recordings:  # Release each recording, because its presentations hold the same rows.
        file, recording = recordings.pop(0)
        recording = replace(recording, space=resolve_coordinate_space(recording, declaration))
        segmenter = RecordingSegmenter(file, recording, declaration, video_matcher)
        segments = list(segmenter.iter_presentations())
        _require_messages(recording, declaration, segments)
        between_row_count += recording.rows.height - _count_distinct_rows(segments, recording)
        empty_recording = replace(recording, rows=recording.rows.clear())
        if segments:
            by_recording.append(
                [replace(segment, recording=empty_recording) for segment in segments]
            )
    presentations = apply_path_fields(by_recording, declaration, video_matcher)

    by_video, unknown_row_counts, unlabeled = defaultdict(list), Counter[str](), []
    for presentation, matched_video in zip(
        presentations, _match_videos(presentations, video_matcher), strict=True
    ):
        if matched_video:
            by_video[matched_video].append(presentation)
        elif presentation.label:
            unknown_row_counts[presentation.label] += presentation.rows.height
        else:
            unlabeled.append(presentation)
    unlabeled_row_count = sum(presentation.rows.height for presentation in unlabeled)
    return Study(
        presentations=dict(sorted(by_video.items())),
        unknown_row_counts=dict(sorted(unknown_row_counts.items())),
        unlabeled_presentations=unlabeled,
        unassigned_row_count=between_row_count + unlabeled_row_count,
        skipped_files=skipped_files,
    )


def _match_videos(
    presentations: Sequence[Presentation], video_matcher: VideoNameMatcher
) -> list[str | None]:
    """Return each presentation's video, or None. One file's labels never affect another's.

    If one observer has two labels that match the same video, they are two different stimuli, and
    only the closer match is that video.
    """
    match_label, matches = cache(video_matcher.match_label), []
    # By file and video: the observers of the presentations at each normalization level.
    observers_by_level: dict[tuple[str, str], dict[int, set[str]]] = defaultdict(
        lambda: defaultdict(set)
    )
    for presentation in presentations:
        label = presentation.label or f"trial {presentation.trial}"
        match = (
            match_label(label)
            if presentation.label or label in video_matcher.declared_names
            else None
        )
        if match and len(match.videos) > 1:
            raise AvgazeError(
                presentation.recording.path,
                "a video label that matches exactly one video",
                f"{label!r}, which matches {format_list(match.videos)}",
                f"pass {format_option('names', repr(f'{label}={match.videos[0]}'))}",
            )
        observers = set(presentation.rows["observer"].unique())
        matches.append((match, observers))
        if match:
            observers_by_level[presentation.file, match.videos[0]][match.normalization_level] |= (
                observers
            )

    def get_video(presentation: Presentation, match: VideoMatch, observers: set[str]) -> str | None:
        levels = observers_by_level[presentation.file, match.videos[0]].items()
        has_closer_match = any(
            level < match.normalization_level and observers & level_observers
            for level, level_observers in levels
        )
        return None if has_closer_match else match.videos[0]

    return [
        get_video(presentation, match, observers) if match else None
        for presentation, (match, observers) in zip(presentations, matches, strict=True)
    ]


def _count_distinct_rows(presentations: list[Presentation], recording: GazeRecording) -> int:
    """Count the rows of `presentations`. A fixation that spans two of them counts once."""
    if recording.has_fixations and presentations:
        return pl.concat(presentation.rows["line"] for presentation in presentations).n_unique()
    return sum(presentation.rows.height for presentation in presentations)


def format_frequent_messages(recording: GazeRecording) -> str:
    """Describe the most frequent messages for an error, without the tracker's status messages."""
    texts = recording.messages["text"].drop_nulls()
    kinds = Counter(re.sub(r"\d+", "N", text) for text in texts if not _TRACKER_MESSAGE.match(text))
    if not kinds:
        return "the file has no messages from the experiment"
    examples = format_list((repr(kind[:40]) for kind, _ in kinds.most_common()), 16)
    return f"the file's most frequent messages are {examples}"


def _require_messages(
    recording: GazeRecording, declaration: GazeDeclaration, presentations: list[Presentation]
) -> None:
    """Raise if a declared frame or onset pattern produced no presentation in `recording`."""
    pattern = declaration.messages.frame or declaration.messages.onset
    if pattern and not presentations:
        expected = f"a message that matches {pattern!r}"
        actual = f"no match; {format_frequent_messages(recording)}"
        raise AvgazeError(recording.path, expected, actual, "correct the pattern")
