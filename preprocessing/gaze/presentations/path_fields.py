"""Extraction of the video's and the observer's names from a file's path, if its rows lack them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from avgaze.config.declaration import get_literal_prefix
from avgaze.config.gaze_declaration import GazeDeclaration
from avgaze.core.errors import AvgazeError, format_list
from avgaze.preprocessing.gaze.dialects.viewing_columns import get_clock_column
from avgaze.preprocessing.gaze.presentations.segmentation import Presentation
from avgaze.preprocessing.gaze.presentations.video_matching import (
    VideoNameMatcher,
    normalize_unicode,
)
from avgaze.preprocessing.gaze.recording import format_option
from avgaze.preprocessing.gaze.trackers.duplicate_exports import get_recording_name
from avgaze.preprocessing.sources.path_patterns import compile_path_pattern


@dataclass(frozen=True)
class _RecordingPath:
    presentations: list[Presentation]  # All from one recording.
    text: str  # The path relative to the gaze directory, without the extension.
    pattern_fields: dict[str, str]  # The values of `{video}` and `{observer}` in `gaze.files`.
    name_matches: list[re.Match[str]]  # The occurrences of video names in `text`.

    @property
    def needs_video(self) -> bool:
        recording = self.presentations[0].recording
        # A table's observers and repeated viewings share one video, but its trials may not.
        is_one_video = len(self.presentations) == 1 or (
            recording.is_plain_table
            and ("trial" not in recording.columns or bool(self.name_matches))
        )
        is_unnamed = not any(presentation.label for presentation in self.presentations)
        return is_one_video and is_unnamed and "video" not in self.pattern_fields


def apply_path_fields(
    recordings: Sequence[list[Presentation]],
    declaration: GazeDeclaration,
    video_matcher: VideoNameMatcher,
) -> list[Presentation]:
    """Return all presentations, with missing video labels and observers taken from their paths.

    `recordings` holds the presentations of each recording.
    """
    pattern = normalize_unicode(declaration.files or "")
    paths = [
        _parse_recording_path(presentations, pattern, video_matcher) for presentations in recordings
    ]
    unlabeled_paths = [path for path in paths if path.needs_video]
    _require_consistent_layout(unlabeled_paths)
    sole_video_paths = _find_sole_video_paths(paths, video_matcher)
    labeled_presentations = []
    for path in paths:
        recording = path.presentations[0].recording
        label, remainder = path.pattern_fields.get("video"), path.text
        matches = [match for match in path.name_matches if match[1] == label or path.needs_video]
        for match in reversed(matches):
            label = match[1]
            remainder = remainder[: match.start()].rstrip(" _-./") + remainder[match.end() :]
        if id(path) in sole_video_paths:
            label = next(iter(video_matcher.videos))
        observer = path.pattern_fields.get("observer")
        if not observer and "observer" not in recording.rows.columns:
            observer = remainder.strip(" _-./") or Path(path.presentations[0].file).name
            if recording.is_plain_table:
                for presentation in path.presentations:
                    _reject_multiple_observers(presentation)
        observer_columns = [pl.lit(observer, pl.Categorical).alias("observer")] if observer else []
        labeled_presentations += [
            replace(
                presentation,
                label=presentation.label or label,
                rows=presentation.rows.with_columns(observer_columns),
            )
            for presentation in path.presentations
        ]
    return labeled_presentations


def _parse_recording_path(
    presentations: list[Presentation], pattern: str, video_matcher: VideoNameMatcher
) -> _RecordingPath:
    file = normalize_unicode(presentations[0].file)
    # Try known video names first, so that `{observer}_{video}` splits at the right underscore.
    expressions = (
        compile_path_pattern(pattern, video) for video in (video_matcher.name_expression, "[^/]+?")
    )
    pattern_fields = next(
        (
            match.groupdict()
            for expression in expressions
            if pattern and (match := expression.fullmatch(file))
        ),
        {},
    )
    base_directory = (
        get_literal_prefix(pattern) if pattern and pattern != file else str(Path(file).parent)
    )
    text = get_recording_name(
        file.removeprefix(f"{base_directory}/"), presentations[0].recording.sheet
    )
    return _RecordingPath(
        presentations, text, pattern_fields, video_matcher.find_name_matches(text)
    )


def _find_sole_video_paths(
    paths: Sequence[_RecordingPath], video_matcher: VideoNameMatcher
) -> set[int]:
    """Return the `id` of each path that names no video and belongs to the dataset's only video.

    Such a file may instead be for a video that is not in the dataset. It is excluded only if its
    observer has a file for a known video with the same path layout. An ambiguous case is an error.
    """
    unlabeled_paths = [
        path
        for path in paths
        if path.needs_video
        and not path.name_matches
        and f"trial {path.presentations[0].trial}" not in video_matcher.declared_names
    ]
    if not unlabeled_paths:
        return set()
    is_sole_video = len(video_matcher.videos) == 1
    labeled_paths = [
        (path, path.name_matches) for path in paths if path.needs_video and path.name_matches
    ]
    sibling_layouts = {
        _make_layout(other_path.text, name_matches, re.escape)
        for other_path, name_matches in labeled_paths
        if _strip_video_names(other_path, name_matches)
    }
    layouts = {
        _make_layout(path.text, name_matches, _generalize_words): path
        for path, name_matches in labeled_paths
    }
    # In `P01_Trial002`, the video name 002 is not a separate word. It still shows that
    # `P01_Trial003` is for a different video.
    embedded_name = re.compile(rf"(?<!\d)({video_matcher.name_expression})(?!\d)", re.IGNORECASE)
    for path in unlabeled_paths:
        name_matches = list(embedded_name.finditer(path.text))
        if (
            is_sole_video
            and name_matches
            and len(name_matches[0][0]) > 1
            and not path.pattern_fields
        ):
            layouts[_make_layout(path.text, name_matches, _generalize_words)] = path

    match_sibling = re.compile("|".join(sibling_layouts) or "(?!)").fullmatch
    other_videos = {
        match[match.lastindex or 0]
        for path in unlabeled_paths
        if (match := match_sibling(path.text))
    }
    has_labeled_gaze = any(
        presentation.label for path in paths for presentation in path.presentations
    ) or any("video" in path.pattern_fields for path in paths)
    sole_video_paths = set()
    for path in unlabeled_paths:
        matches = {
            match[1]: other_path
            for layout, other_path in layouts.items()
            if (match := re.fullmatch(layout, path.text))
        }
        if match_sibling(path.text) or not other_videos.isdisjoint(matches):
            continue
        presentation = path.presentations[0]
        is_timed = presentation.onset is not None or "frame" in presentation.rows.columns
        if is_sole_video and (not matches or embedded_name.search(path.text)):
            sole_video_paths.add(id(path))
        elif is_sole_video or (is_timed and not matches and (labeled_paths or has_labeled_gaze)):
            example = min(video_matcher.videos)
            raise AvgazeError(
                presentation.recording.path,
                f"a video's name, such as {example!r}, in the file's path or rows",
                f"no video name in {path.text!r} or its rows, although other gaze files have one",
                "mark the name's position in the paths with a pattern such as --gaze "
                "'DIR/{observer}_{video}.csv' (`gaze.files` in the declaration); or add the "
                "video's name to this file's name",
            )
    return sole_video_paths


def _strip_video_names(path: _RecordingPath, name_matches: Sequence[re.Match[str]]) -> str:
    before, after = path.text[: name_matches[0].start()], path.text[name_matches[-1].end() :]
    return (before + after).strip(" _-./")


def _generalize_words(text: str) -> str:
    """Return a regular expression that has the separators of `text` and any words between them."""
    return r"[^\W_]+".join(map(re.escape, re.split(r"[^\W_]+", text)))


def _make_layout(
    text: str, name_matches: Sequence[re.Match[str]], convert: Callable[[str], str]
) -> str:
    """Return a regular expression for `text` with a group for each of `name_matches`.

    `convert` turns the text between the matches into a regular expression.
    """
    boundaries = [0, *(offset for match in name_matches for offset in match.span()), len(text)]
    return "([^/]+)".join(
        convert(text[start:stop])
        for start, stop in zip(boundaries[::2], boundaries[1::2], strict=True)
    )


def _require_consistent_layout(paths: Sequence[_RecordingPath]) -> None:
    """Raise unless every path that has a video's name has exactly one, at the same position."""

    def get_name_position(match: re.Match[str]) -> tuple[int, ...]:
        before, after = match.string[: match.start()], match.string[match.end() :]
        adjacent_texts = before.rpartition("/")[2], after.partition("/")[0]
        return after.count("/"), *(len(re.findall(r"[^\W_]+", text)) for text in adjacent_texts)

    layouts = {
        tuple(map(get_name_position, path.name_matches)): path
        for path in paths
        if path.name_matches
    }
    inconsistent_paths = [
        path for path in paths if len({match[1].casefold() for match in path.name_matches}) > 1
    ]
    # A numeric video name could also be an observer's number.
    if any(match[1].isdigit() for path in layouts.values() for match in path.name_matches):
        inconsistent_paths += [path for path in paths if not path.name_matches]
    if inconsistent_paths or len(layouts) > 1:
        files = dict.fromkeys(
            path.presentations[0].file for path in (*inconsistent_paths[:1], *layouts.values())
        )
        raise AvgazeError(
            "the gaze files' paths",
            "exactly one video name in each path, always at the same position",
            format_list(files, 4),
            "mark the name's position with a pattern such as --gaze 'DIR/{observer}_{video}.csv' "
            "(`gaze.files` in the declaration)",
        )


def _reject_multiple_observers(presentation: Presentation) -> None:
    """Raise if a table without an observer column appears to hold several observers."""
    timestamps = presentation.rows[get_clock_column(presentation.rows)].drop_nulls()
    has_repeats = timestamps.n_unique() < 0.8 * len(timestamps)
    if has_repeats or (timestamps.diff() < 0).sum() > max(1, 0.01 * len(timestamps)):
        actual = "no observer column"
        if unused_columns := presentation.recording.unused_columns:
            actual += f"; the unused columns are {format_list(unused_columns)}"
        raise AvgazeError(
            presentation.recording.path,
            "a column `observer`, because repeated times or frames suggest several observers",
            actual,
            f"name that column with {format_option('columns', 'observer=NAME')}; "
            "or, if each file holds one observer, put {observer} in the pattern after --gaze",
        )
