"""Rejecting an output path that would replace or add to an input, a setting or a stage's output.

Paths are compared by device and inode, so links, `..` and bind mounts make no difference.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from avgaze.core.errors import AvgazeError
from avgaze.core.input_limits import MAX_SMALL_FILE_BYTES
from avgaze.core.workspace import Workspace
from avgaze.guards.protected_paths import ProtectedPath, list_managed_paths, list_source_paths

_RESERVED_NAME = re.compile(r"(?i)\.(git|dvc)(ignore)?|params\.yaml|dvc\.(yaml|lock)")
_FIX = "name another output path; nothing was written"

_PathKey = tuple[int, int, tuple[str, ...]]


def check_outputs(
    directory: Path,
    file_names: Iterable[str] = (),
    *,
    command: str,
    is_earlier_output: Callable[[Path], bool] = lambda _: False,
    inputs: Sequence[Path] = (),
    reserved_output: Path | None = None,
) -> None:
    """Raise unless `command` may write `file_names` into `directory`, which the user chose.

    Args:
        is_earlier_output: Whether an existing file was written by `command`, and may be replaced.
        inputs: The files and directories that `command` reads.
        reserved_output: The file or directory that the workspace reserves for `command`.
    """
    files = [directory / name for name in file_names]
    sources = [ProtectedPath(path, f"an input of `avgaze {command}`") for path in inputs]
    managed: list[ProtectedPath] = []
    for workspace in _find_workspaces([Path.cwd(), directory, *inputs]):
        sources += list_source_paths(workspace)
        managed += list_managed_paths(workspace)
    _reject_contained([*files, directory], sources)
    # By name and not by inode, because DVC's cache holds a hard link to a stage's output.
    locations = [
        _resolve_path(directory),
        *(_resolve_path(file.parent) / file.name for file in files),
    ]
    if reserved_output and _resolve_path(reserved_output) in locations:
        return

    _reject_contained([*files, directory], managed)
    for path in (*files, directory):
        _reject_reserved_name(path)
    if not (existing := _find_existing_ancestor(directory)).is_dir():
        raise AvgazeError(existing, "a directory to write to", "a file", _FIX)
    for file in files:
        _reject_unrelated_file(file, command, is_earlier_output)


def check_output_file(
    file: Path,
    *,
    command: str,
    has_expected_keys: Callable[[dict[str, Any]], bool],
    inputs: Sequence[Path],
    reserved_output: Path | None = None,
) -> None:
    """Apply `check_outputs` to a JSON file. `has_expected_keys` recognizes an earlier output."""

    def is_earlier_output(path: Path) -> bool:
        with suppress(ValueError, RecursionError):
            if path.stat().st_size <= MAX_SMALL_FILE_BYTES.maximum:
                document = json.loads(path.read_bytes())
                return isinstance(document, dict) and has_expected_keys(document)
        return False

    check_outputs(
        file.parent,
        [file.name],
        command=command,
        is_earlier_output=is_earlier_output,
        inputs=inputs,
        reserved_output=reserved_output,
    )


def check_stage_outputs(workspace: Workspace, outputs: Iterable[Path]) -> None:
    """Raise if a source overlaps one of a stage's fixed `outputs`, which it replaces entirely."""
    by_key = {_get_key(output): output for output in outputs}
    sources = list(list_source_paths(workspace))
    fix = "move the source elsewhere and correct its link or setting; nothing was written"
    _reject_contained(by_key.values(), sources, fix)
    for source in sources:
        for key in _list_keys(source.path):
            if key in by_key:
                actual = f"it contains {os.path.realpath(source.path)}, {source.description}"
                raise AvgazeError(by_key[key], "an output that contains no input file", actual, fix)


def _find_workspaces(paths: Iterable[Path]) -> list[Workspace]:
    """Return the workspaces that contain `paths`, as given or with their links resolved."""
    starts = (start for path in paths for start in (path.absolute(), _resolve_path(path)))
    roots = (workspace.root for start in starts if (workspace := Workspace.find_nearest(start)))
    workspaces = [Workspace(root) for root in dict.fromkeys(map(_resolve_path, roots))]
    return workspaces or [Workspace(Path.cwd())]  # AVGAZE_SOURCES applies without a workspace too.


def _resolve_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises on a link loop in Python 3.12.


def _list_ancestors(path: Path) -> list[Path]:
    resolved = _resolve_path(path)
    return [resolved, *resolved.parents]


def _find_existing_ancestor(path: Path) -> Path:
    return next(filter(os.path.exists, _list_ancestors(path)))


def _get_key(path: Path) -> _PathKey:
    """Return the device and inode of the nearest existing ancestor, and the names below it."""
    existing = _find_existing_ancestor(path)
    status = existing.stat()
    return status.st_dev, status.st_ino, _resolve_path(path).relative_to(existing).parts


def _list_keys(path: Path) -> list[_PathKey]:
    """Return the keys of `path` and its ancestors. A link also lies in its own directory."""
    link_ancestors = _list_ancestors(path.parent) if os.path.islink(path) else []  # noqa: PTH114
    return [_get_key(ancestor) for ancestor in (*_list_ancestors(path), *link_ancestors)]


def _reject_contained(
    outputs: Iterable[Path], protected: Iterable[ProtectedPath], fix: str = _FIX
) -> None:
    by_key = {_get_key(entry.path): entry for entry in protected}
    for output in outputs:
        for depth, key in enumerate(_list_keys(output)):
            if entry := by_key.get(key):
                relation = "inside" if depth else "the same as"
                actual = f"it is {relation} {_resolve_path(entry.path)}, {entry.description}"
                expected = "an output path outside sources, settings and other stages' outputs"
                raise AvgazeError(output, expected, actual, fix)


def _reject_reserved_name(path: Path) -> None:
    """Protect any repository, and keep a new params.yaml from turning into a workspace."""
    ancestors = _list_ancestors(path)
    workspace = Workspace.find_nearest(ancestors[0])
    for ancestor in ancestors:
        if workspace and ancestor == workspace.root:  # `dvc exp run --temp` runs below .dvc/.
            return
        if _RESERVED_NAME.fullmatch(ancestor.name):
            expected = "an output path outside the settings of avgaze, git and DVC"
            raise AvgazeError(path, expected, f"the reserved name {ancestor.name}", _FIX)


def _reject_unrelated_file(
    file: Path, command: str, is_earlier_output: Callable[[Path], bool]
) -> None:
    resolved = _resolve_path(file)
    if resolved.is_dir():
        raise AvgazeError(file, "the path of a file", "a directory", _FIX)
    if not (os.path.lexists(file) or resolved.exists()):
        return
    if not resolved.is_file():
        actual = "a device, a pipe or a broken link"
    elif (byte_count := resolved.stat().st_size) and not is_earlier_output(resolved):
        actual = f"an unrelated file of {byte_count:,} bytes"
    else:
        return
    expected = f"a new file, or an earlier output of `avgaze {command}`"
    raise AvgazeError(file, expected, actual, "name another output path, or delete that file first")
