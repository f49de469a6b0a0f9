"""Matching of file paths against a declaration's patterns, to find each file's part and video."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

from avgaze.config.declaration import Declaration, SourcePart
from avgaze.core.errors import AvgazeError
from avgaze.core.input_limits import MAX_SMALL_FILE_BYTES
from avgaze.preprocessing.media.video_formats import is_video_file
from avgaze.preprocessing.sources.path_patterns import (
    find_matching_files,
    translate_pattern,
    walk_files,
)

VISUAL_PARTS: tuple[SourcePart, ...] = ("videos", "frames", "video_archives")
_MAX_PREFIX_DEPTH = 6
_MAX_SCANNED_ENTRIES = 500
_WILDCARD = re.compile(r"(\{[^{}]*\}|\*)")
_WILDCARD_REGEXES = {
    "*": "[^/]*?",
    "{video}": "(?P<video>[^/]+?)",
    "{number}": r"(?P<number>\d+)",
    "{frame}": r"(?P<label>\d{1,9})",
    "{observer}": "(?P<label>[^/]+?)",
}


class PathMatch(NamedTuple):
    """The fields that a declaration's pattern extracts from a path."""

    part: SourcePart
    video: str  # Empty for a file that all videos share.
    label: str  # The frame number or observer in the path; empty if the pattern has neither.


class SourceFile(NamedTuple):
    """A file of a source, stored either as a separate file or as a byte range of a pack file."""

    part: SourcePart
    video: str
    label: str
    name: str  # The path relative to `origin`.
    origin: str  # The source directory or the archive.
    path: str  # The file on disk that holds the bytes.
    offset: int = 0
    size: int = -1  # -1 means the entire file at `path`.

    def __str__(self) -> str:
        return f"{self.origin}/{self.name}"


FilesByPart = dict[SourcePart, list[SourceFile]]  # The files of one video.


def read_files(files: Iterable[SourceFile]) -> Iterator[tuple[SourceFile, bytes]]:
    """Yield each of the small `files` with its content, opening each pack file once per run."""
    for path, group in groupby(files, lambda file: file.path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            for file in group:
                size = file.size if file.size >= 0 else os.fstat(descriptor).st_size
                MAX_SMALL_FILE_BYTES.check_value(file, size)
                yield file, os.pread(descriptor, size, file.offset)
        finally:
            os.close(descriptor)


def estimate_total_bytes(files: Sequence[SourceFile]) -> int:
    """Estimate the total size of `files`, for scheduling.

    Loose files are assumed to have the size of the first one, which avoids a stat call for each.
    """
    if files and files[0].size < 0:
        return Path(files[0].path).stat().st_size * len(files)
    return sum(file.size for file in files)


class SourceLayout:
    """The path patterns of a declaration, one for each part such as `videos` or `gaze`."""

    def __init__(self, declaration: Declaration) -> None:
        self.declaration = declaration
        self.patterns = declaration.patterns
        self.shared_parts = {
            part
            for part, pattern in self.patterns.items()
            if ("{video}" not in pattern and part != "videos") or self._is_recording_set(part)
        }
        self._regexes = {part: self._compile_part_pattern(part) for part in self.patterns}
        published = declaration.folds.videos if declaration.folds else ()
        self._published_names = {normalize_video_name(video): video for video in published}

    def resolve_video_name(self, name: str) -> str:
        """Return the spelling of `name` in the published folds, or `name` if they lack it."""
        return self._published_names.get(normalize_video_name(name), name)

    def _is_literal(self, part: SourcePart) -> bool:
        return part == "gaze" and part in self.shared_parts

    def _is_recording_set(self, part: SourcePart) -> bool:
        """Return whether `part` is a set of recordings, whose paths need not name their videos."""
        return part == "gaze" and bool(self.declaration.gaze.files)

    def _compile_part_pattern(self, part: SourcePart) -> re.Pattern[str]:
        pattern = self.patterns[part]
        if self._is_literal(part):
            return re.compile(re.escape(pattern))
        label_count = pattern.count("{frame}") + pattern.count("{observer}")
        if max(pattern.count("{video}"), pattern.count("{number}"), label_count) > 1:
            expected = "at most one {video}, one {number}, and one {frame} or {observer}"
            raise self._make_pattern_error(part, expected, "replace each extra placeholder with *")
        # Unlike in a shell, `{mp4}` is a choice with one alternative.
        tokens = re.findall(r"\{[^{},]*\}", pattern)
        wildcards = {token: re.escape(token[1:-1]) for token in tokens} | _WILDCARD_REGEXES
        return re.compile(translate_pattern(pattern, wildcards, allows_alternatives=True))

    def _make_pattern_error(self, part: SourcePart, expected: str, fix: str) -> AvgazeError:
        subject = f"`{part}` in the declaration of {self.declaration.source}"
        return AvgazeError(subject, expected, repr(self.patterns[part]), fix)

    def match_path(self, name: str, parts: Collection[SourcePart]) -> PathMatch | None:
        """Match `name` against the patterns of `parts`, ignoring extra leading directories."""
        for part, regex in self._regexes.items():
            if part not in parts:
                continue
            components = name.rsplit("/", self.patterns[part].count("/") + 1)
            has_prefix = len(components) > self.patterns[part].count("/") + 1
            if match := regex.fullmatch(name, len(components[0]) + 1 if has_prefix else 0):
                groups = match.groupdict()
                video = self._map_video_name(groups.get("video", "") + groups.get("number", ""))
                return PathMatch(part, video, groups.get("label", ""))
        return None

    def select_preferred_videos(self, videos: list[SourceFile]) -> list[SourceFile]:
        """Return the `videos` whose extension comes first in a pattern such as `*.{mp4,avi}`."""
        alternatives = re.search(r"\.\{([^{}]*,[^{}]*)\}$", self.patterns["videos"])
        if not alternatives:
            return videos
        for extension in alternatives[1].split(","):
            if matching := [video for video in videos if video.name.endswith(f".{extension}")]:
                return matching
        return videos

    def _map_video_name(self, name: str) -> str:
        return self.resolve_video_name(self.declaration.video_names.get(name, name))

    def find_files(self, directory: Path, part: SourcePart) -> list[SourceFile]:
        """Return the loose files of `part` in `directory`.

        The files of a published release may be below extra leading directories. For each video,
        only the least deeply nested files are used.
        """
        pattern, origin = self.patterns[part], str(directory)
        if self._is_recording_set(part):
            names = (
                name for name in find_matching_files(directory, pattern) if not is_video_file(name)
            )
            return [SourceFile(part, "", "", name, origin, f"{origin}/{name}") for name in names]
        if part == "videos" and "{video}" not in pattern:
            return self._find_videos_by_stem(directory, pattern)
        tokens = [pattern] if self._is_literal(part) else _WILDCARD.split(pattern)
        glob_pattern = re.sub(r"\*+", "*", "*".join(map(glob.escape, tokens[::2])))
        # A release's fold lists override the videos in the declared folds.
        known_videos = () if self.declaration.fold_lists else {"", *self._published_names.values()}
        files_by_video: dict[str, list[SourceFile]] = {}
        max_depth = _MAX_PREFIX_DEPTH if self.declaration.upstream else 0
        for prefix in _iter_prefixes(directory, max_depth):
            prefix_files: dict[str, list[SourceFile]] = {}
            for name in sorted(glob.glob(glob.escape(prefix) + glob_pattern, root_dir=directory)):
                path_match = self.match_path(name, [part])
                if path_match and path_match.video not in files_by_video:
                    file = SourceFile(*path_match, name, origin, f"{origin}/{name}")
                    prefix_files.setdefault(path_match.video, []).append(file)
            files_by_video |= prefix_files
        if len(known_videos) > 1 and files_by_video.keys().isdisjoint(known_videos):
            return []
        return [file for files in files_by_video.values() for file in files]

    def _find_videos_by_stem(self, directory: Path, pattern: str) -> list[SourceFile]:
        """Return the files that match `pattern`, each as the video named by its stem.

        If `pattern` is a directory, it matches all files in it that have a video extension.
        """
        gaze_path = directory / self.declaration.gaze.pattern
        if (directory / pattern).is_dir() or not Path(pattern).parts:
            paths = [
                directory / name for name in walk_files(directory, pattern) if is_video_file(name)
            ]
        elif any("**" in part and part != "**" for part in pattern.split("/")):
            raise self._make_pattern_error(
                "videos", "** only as an entire path component", "replace ** with *"
            )
        else:
            paths = sorted(directory.glob(pattern))
        return [
            SourceFile(
                "videos", self._map_video_name(path.stem), "", name, str(directory), str(path)
            )
            for path in paths
            if path.is_file() and not path.name.startswith(".") and path != gaze_path
            for name in [path.relative_to(directory).as_posix()]
        ]


def _iter_prefixes(directory: Path, max_depth: int) -> Iterator[str]:
    """Yield "" and then the subdirectories of `directory`, breadth first.

    Only the first entries of each directory are scanned, because a directory with more entries
    holds frames rather than subdirectories.
    """
    prefixes = [""]
    for _ in range(max_depth):
        yield from prefixes
        child_prefixes = []
        for prefix in prefixes:
            with suppress(OSError), os.scandir(directory / prefix) as entries:
                scanned = islice(entries, _MAX_SCANNED_ENTRIES)
                child_prefixes += [
                    f"{prefix}{entry.name}/"
                    for entry in scanned
                    if entry.is_dir() and entry.name[0] not in "._"
                ]
        prefixes = sorted(child_prefixes)
    yield from prefixes


@cache
def normalize_video_name(name: str) -> str:
    """Remove the case, spaces, hyphens and underscores of `name`, in which releases differ."""
    return re.sub(r"[ _-]", "", name).casefold()
