"""Identifiers for `accept_unusable_files`, the gaze files whose rows a declaration drops."""

from collections.abc import Iterable
from pathlib import Path

from avgaze.filesystem.hashing import hash_file


def compute_file_id(path: Path) -> str:
    """Return the file's ID for `accept_unusable_files`: a digest, which hides observers' names."""
    return f"sha256:{hash_file(path)[:16]}"


def format_accept_unusable_fix(paths: Iterable[Path]) -> str:
    """Return the text of an error's fix that tells how to accept `paths` as unusable."""
    file_ids = ",".join(dict.fromkeys(map(compute_file_id, paths)))
    return (
        f"to continue without that gaze, pass --accept-unusable-files {file_ids} "
        "(`accept_unusable_files` in the declaration)"
    )
