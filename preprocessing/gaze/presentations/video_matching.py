"""Matching of the video labels in gaze files to the names of the dataset's videos."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import NamedTuple

from avgaze.preprocessing.media.video_formats import VIDEO_SUFFIXES, is_video_file

_SUFFIX = rf"\.(?:{'|'.join(VIDEO_SUFFIXES)})(?![^\W_])"
_WORD = r"(?<![^\W_])({})(?![^\W_])"


def normalize_unicode(text: str) -> str:
    """Return `text` in Unicode form NFC, with each whitespace character replaced by a space.

    macOS stores accented letters in file names in decomposed form.
    """
    return re.sub(r"\s", " ", unicodedata.normalize("NFC", text))


def _get_stem(label: str) -> str:
    name = re.split(r"[/\\]", normalize_unicode(label))[-1]
    return name.rpartition(".")[0] if is_video_file(name) else name


def _strip_case_and_separators(label: str) -> str:
    """Return the stem without case or separators, except those between digits and minus signs."""
    signed = re.sub(r"(?<=[ _])-(?=\d)", "minus", _get_stem(label).casefold())
    return re.sub(r"[ _-]+", "", re.sub(r"(?<=\d)[ _-]+(?=\d)", "/", signed))


# From strictest to loosest. The last ignores leading zeros, as a spreadsheet turns 007 into 7.
_NAME_NORMALIZERS: tuple[Callable[[str], str], ...] = (
    _get_stem,
    _strip_case_and_separators,
    lambda label: re.sub(r"(?<![\d.])0+(?=\d)", "", _strip_case_and_separators(label)),
)


class VideoMatch(NamedTuple):
    """The videos whose names equal a label after normalization."""

    videos: tuple[str, ...]
    normalization_level: int  # 0 for an exact or declared name; higher for a looser match.


class VideoNameMatcher:
    """Finds the names of `videos` in labels, messages and paths.

    `declared_names` is `gaze.names`, which maps a label in the gaze files to a video.
    """

    def __init__(self, videos: Collection[str], declared_names: Mapping[str, str]) -> None:
        self.videos = videos
        self.declared_names = {
            normalize_unicode(label): video for label, video in declared_names.items()
        }
        known_names = sorted(
            {*map(normalize_unicode, videos), *self.declared_names},
            key=lambda name: (-len(name), name),
        )
        self.name_expression = "|".join(map(re.escape, known_names))
        self._word_expression = re.compile(_WORD.format(self.name_expression), re.IGNORECASE)
        self._file_expressions = [
            re.compile(rf"(?<![^\s/\\\"'=:,])({name}){_SUFFIX}", re.IGNORECASE)
            for name in (self.name_expression, r"[^\s/\\\"'=:,]+")
        ]

    def find_file_name(self, text: str) -> str | None:
        """Return the stem of a video file name in `text`, preferring a known video's."""
        matches = (
            expression.search(normalize_unicode(text)) for expression in self._file_expressions
        )
        return next((match[1] for match in matches if match), None)

    def find_name_matches(self, text: str) -> list[re.Match[str]]:
        """Return the occurrences of known names in `text`, as whole words."""
        return list(self._word_expression.finditer(normalize_unicode(text)))

    def find_unique_name(self, text: str) -> str | None:
        """Return the only known name in `text`, or None. Numeric names are too ambiguous to use."""
        words = {word[1] for word in self.find_name_matches(text) if not word[1].isdigit()}
        return words.pop() if len(words) == 1 else None

    def match_label(self, label: str) -> VideoMatch | None:
        """Return the videos that match `label` under the strictest normalization, or None."""
        video = (
            self.declared_names.get(normalize_unicode(label))
            or self.declared_names.get(_get_stem(label))
            or label
        )
        if video in self.videos:
            return VideoMatch((video,), 0)
        for level, (normalize, index) in enumerate(self._indexes.items(), 1):
            if videos := index.get(normalize(label)):
                return VideoMatch(tuple(videos), level)
        return None

    @cached_property
    def _indexes(self) -> dict[Callable[[str], str], dict[str, list[str]]]:
        indexes = {normalize: defaultdict[str, list[str]](list) for normalize in _NAME_NORMALIZERS}
        for normalize, index in indexes.items():
            for video in sorted(self.videos):
                index[normalize(f"{video}.mp4")].append(video)
        return dict(indexes)
