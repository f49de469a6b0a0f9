"""Glob-like path patterns, which may contain the placeholders `{video}` and `{observer}`."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from itertools import batched
from pathlib import Path

from avgaze.config.declaration import get_literal_prefix
from avgaze.core.errors import AvgazeError

PUPIL_FRAMES = "world_timestamps.csv"
PUPIL_EXPORT_INFO = "export_info.csv"
_GLOB_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*?", "?": "[^/]"}


def translate_pattern(
    pattern: str,
    wildcards: Mapping[str, str],
    *,
    allows_alternatives: bool = False,
    allows_character_classes: bool = False,
) -> str:
    """Translate `pattern` to a regular expression.

    `wildcards` maps each special token to its regular expression. If that is a named group, a
    repetition of the token must match the same text. The flags enable the shell's `{a,b}` and
    `[a-z]`. All other text is literal.
    """
    token_regexes = [re.escape(token) for token in sorted(wildcards, key=len, reverse=True)]
    if allows_alternatives:
        token_regexes.append(r"\{[^{}]*,[^{}]*\}")
    if allows_character_classes:
        token_regexes.append(r"\[[^\]]+\]")
    first_literal, *rest = re.split(f"({'|'.join(token_regexes)})", pattern)
    regex, wildcards = re.escape(first_literal), dict(wildcards)
    for token, literal in batched(rest, 2):
        if token in wildcards:
            regex += wildcards[token]
            if group := re.match(r"\(\?P<(\w+)>", wildcards[token]):
                wildcards[token] = f"(?P={group[1]})"
        elif token.startswith("{"):
            regex += f"(?:{'|'.join(map(re.escape, token[1:-1].split(',')))})"
        else:
            characters = re.escape(token[1:-1]).replace(r"\-", "-")
            regex += f"[^{characters[1:]}]" if characters.startswith("!") else f"[{characters}]"
        regex += re.escape(literal)
    return regex


def compile_path_pattern(pattern: str, video_regex: str = "[^/]+?") -> re.Pattern[str]:
    """Compile a glob for a user's files, with a named group for `{video}` and for `{observer}`.

    `video_regex` is the regular expression that `{video}` matches.
    """
    wildcards = _GLOB_WILDCARDS | {
        "{video}": f"(?P<video>{video_regex})",
        "{observer}": "(?P<observer>[^/]+?)",
    }
    regex = translate_pattern(
        pattern, wildcards, allows_alternatives=True, allows_character_classes=True
    )
    try:
        return re.compile(regex)
    except re.error as error:
        raise AvgazeError(
            pattern, "a valid file pattern", error.msg, "correct the pattern"
        ) from None


def walk_files(root: Path, directory: str) -> Iterator[str]:
    """Yield the files below `root / directory` as paths relative to `root`.

    Hidden files and the lock files of spreadsheet programs are skipped.
    """
    for parent, subdirectories, files in os.walk(root / directory, followlinks=True):
        subdirectories[:] = sorted(
            name for name in subdirectories if not name.startswith((".", "__"))
        )
        for name in sorted(files):
            if not name.startswith((".", "~$")):
                yield Path(parent, name).relative_to(root).as_posix()


def find_matching_files(root: Path, pattern: str) -> list[str]:
    """Return the files below `root` that match `pattern`, and their sidecar files.

    A pattern that names a directory matches every file in it.
    """
    prefix = get_literal_prefix(pattern)
    files = [prefix] if (root / prefix).is_file() else list(walk_files(root, prefix))
    if prefix == str(Path(pattern)):
        return files
    matched = list(filter(compile_path_pattern(pattern).fullmatch, files))
    return sorted({*matched, *find_sidecars(matched, files)})


def find_sidecars(files: Collection[str], candidates: Collection[str]) -> list[str]:
    """Return the `candidates` that are BIDS or Pupil Labs sidecar files of `files`."""
    paths = list(map(Path, files))
    sidecars = [name for name in candidates if re.search(r"_(physio|\w*events)\.(json|tsv)", name)]
    sidecars = [name for name in sidecars if not is_bids(Path(name))]
    matches = {
        str(sidecar)
        for path in filter(is_bids, paths)
        for sidecar in find_inherited_files(path, "", list(map(Path, sidecars)))
    }
    matches |= {str(path.with_name(PUPIL_FRAMES)) for path in paths}.intersection(candidates)
    pupil_tables = (path for path in paths if re.search("gaze_pos|fixations", path.name))
    export_info_files = {str(path.with_name(PUPIL_EXPORT_INFO)) for path in pupil_tables}
    matches |= export_info_files.intersection(candidates)
    return sorted(matches.difference(files))


def is_bids(path: Path) -> bool:
    """Return whether `path` is named like a BIDS physiological recording."""
    return bool(re.fullmatch(r"sub-.*_physio\.tsv(\.gz)?", path.name))


def _parse_bids_entities(path: Path) -> set[str]:
    return set(path.name.split("_")[:-1])


def find_inherited_files(path: Path, suffix: str, candidates: Collection[Path]) -> list[Path]:
    """Return the `candidates` that end in `suffix` and apply to `path` by BIDS inheritance.

    The most general file comes first.
    """
    parents = set(path.parents)
    files = (
        file
        for file in candidates
        if file.name.endswith(suffix)
        and file.parent in parents
        and _parse_bids_entities(file) <= _parse_bids_entities(path)
    )
    return sorted(files, key=lambda file: (len(file.parts), len(_parse_bids_entities(file))))
