"""Parsing of STAViS's fold lists.

There is one list for each fold and role, with one line `<video> <frames> <fps>` for each video.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from avgaze.core.errors import AvgazeError, format_list
from avgaze.preprocessing.sources.layout import SourceFile, read_files
from avgaze.preprocessing.splits.assignment import Folds

_FIX = "delete the fold lists and fetch again"


class FoldListEntry(NamedTuple):
    """The frame count and frame rate that a fold list gives for a video."""

    frame_count: int
    fps: float


def read_fold_lists(
    files: Sequence[SourceFile], fold_count: int, resolve_video_name: Callable[[str], str]
) -> tuple[Folds, dict[str, FoldListEntry]]:
    """Return the folds that the list `files` define, and each video's entry.

    A list whose name has no fold number applies to every fold.
    """
    folds: Folds = {fold: {} for fold in range(1, fold_count + 1)}
    entries: dict[str, FoldListEntry] = {}
    for file, content in read_files(files):
        if not (name_match := re.search(r"_(train|test)(?:_(\d+))?_fps\.txt$", file.name)):
            continue
        lines = [(resolve_video_name(name), entry) for name, entry in _parse_lines(file, content)]
        for video, entry in lines:
            if entries.setdefault(video, entry) != entry:
                previous = entries[video]
                expected = f"{previous.frame_count} frames at {previous.fps} fps for {video}"
                actual = f"{entry.frame_count} frames at {entry.fps} fps"
                raise AvgazeError(str(file), f"{expected}, as in another list", actual, _FIX)
        role, fold_number = name_match.groups()
        for fold, roles in folds.items():
            if not fold_number or int(fold_number) == fold:
                roles[role] = sorted(dict(lines))
    for fold, roles in folds.items():
        if not (roles.get("train") and roles.get("test")):
            expected = f"a train and a test list for fold {fold}, each with at least one video"
            actual = f"the lists {format_list(file.name for file in files)}"
            raise AvgazeError(files[0].origin, expected, actual, _FIX)
        if overlap := set(roles["train"]) & set(roles["test"]):
            actual = f"{format_list(sorted(overlap))} in both lists of fold {fold}"
            raise AvgazeError(files[0].origin, "disjoint train and test lists", actual, _FIX)
    return folds, entries


def _parse_lines(file: SourceFile, content: bytes) -> Iterator[tuple[str, FoldListEntry]]:
    for line_number, line in enumerate(content.decode("utf-8-sig", "replace").splitlines(), 1):
        if fields := re.fullmatch(r"\s*(\S+)\s+([1-9]\d{0,8})\s+([1-9]\d{0,3}(?:\.\d*)?)\s*", line):
            yield fields[1], FoldListEntry(int(fields[2]), float(fields[3]))
        elif line.strip():
            expected = "a video name, a frame count and a frame rate, separated by spaces"
            raise AvgazeError(f"{file}, line {line_number}", expected, repr(line[:80]), _FIX)


def recover_exact_rate(fps: float) -> Fraction:
    """Return the integer or NTSC frame rate that `fps` approximates, or else `fps` itself.

    The lists round 30000/1001 to 29.97003, and give integer rates one part in 100,000 too low.
    """
    for rate in (Fraction(round(fps)), Fraction(round(fps * 1.001) * 1000, 1001)):
        if abs(rate - fps) < 5e-5 * fps:
            return rate
    return Fraction(str(fps))
