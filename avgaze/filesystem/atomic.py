"""Atomic writes that never leave a partial output under its final name."""

import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from avgaze.core.errors import AvgazeError
from avgaze.filesystem.disk_errors import find_existing_directory, translate_disk_errors
from avgaze.filesystem.hashing import hash_file
from avgaze.filesystem.locks import acquire_lock


def remove_path(path: Path) -> None:
    """Remove a file, symbolic link or directory tree if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    """Call `fsync` so that `path` survives a power loss. A directory's files are not flushed."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # fsync is unsupported.
            raise
    finally:
        os.close(descriptor)


def _flush_tree(path: Path) -> None:
    for entry in (*path.rglob("*"), path):
        if not entry.is_symlink():
            flush_to_disk(entry)


def _get_sidecar_path(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def remove_sidecars(path: Path) -> None:
    """Remove the temporary files that a killed writer left next to `path`.

    This is needed only if no later write to `path` will remove them.
    """
    for suffix in ("partial", "replaced", "lock"):
        if os.path.lexists(_get_sidecar_path(path, suffix)):
            remove_path(_get_sidecar_path(path, suffix))


@contextmanager
def _reserve_partial_path(path: Path) -> Iterator[Path]:
    """Yield the temporary path for `path`, under a lock that serializes its writers.

    The name is fixed so that the next run removes what a killed run left.
    """
    partial = _get_sidecar_path(path, "partial")
    with acquire_lock(
        _get_sidecar_path(path, "lock"), str(path), wait=True, delete_on_release=True
    ):
        try:
            with translate_disk_errors(path.parent):
                remove_path(partial)
                yield partial
        finally:
            with suppress(OSError):
                remove_path(partial)


@contextmanager
def write_atomically(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds.

    The block may create a file or a directory there. With `durable`, it is flushed to disk before
    the rename. Renaming also protects DVC's cache, to which the old file may be hard-linked.
    """
    backup = _get_sidecar_path(path, "replaced")

    def resolve_backup() -> None:
        """Restore the backup if a directory swap stopped between its renames, else delete it."""
        if backup.exists() and not os.path.lexists(path):
            backup.rename(path)
        remove_path(backup)

    with _reserve_partial_path(path) as partial:
        resolve_backup()
        yield partial
        if durable:
            _flush_tree(partial)
        if partial.is_dir() and os.path.lexists(path):
            path.rename(backup)
        elif path.is_dir():
            raise AvgazeError(path, "the path of a file", "a directory", "pass a file path")
        try:
            partial.replace(path)
        finally:
            resolve_backup()
    if durable:
        flush_to_disk(path.parent)


@contextmanager
def write_group_atomically(
    manifest_path: Path, *, stale_names: Iterable[str] = ()
) -> Iterator[Path]:
    """Yield an empty directory whose entries move next to `manifest_path` if the block succeeds.

    Existing entries in `stale_names` are removed. The old manifest is removed first and the new one
    is moved last, so that a mix of old and new files never looks complete.
    """
    directory = manifest_path.parent
    with _reserve_partial_path(manifest_path) as partial:
        partial.mkdir()
        yield partial
        _flush_tree(partial)
        new_paths = sorted(partial.iterdir(), key=lambda path: path.name == manifest_path.name)
        directory_names = [path.name for path in new_paths if path.is_dir()]
        for name in (manifest_path.name, *stale_names, *directory_names):
            remove_path(directory / name)
        for path in new_paths:
            path.replace(directory / path.name)
    flush_to_disk(directory)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with write_atomically(path) as partial:
        partial.write_text(text, encoding="utf-8")


def format_json(value: object) -> str:
    """Return `value` as indented JSON. NaN and infinity raise `ValueError`."""
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def write_json(path: Path, value: object) -> None:
    """Write `value` to `path` atomically, as indented JSON."""
    write_text(path, format_json(value))


def read_json(path: Path) -> Any:
    """Parse the JSON file at `path`."""
    return json.loads(path.read_bytes())


@contextmanager
def create_scratch_directory(path: Path) -> Iterator[Path]:
    """Yield `path` as an empty directory, and remove it afterward.

    The name is fixed so that the next run removes what a killed run left.
    """
    try:
        with translate_disk_errors(path.parent):
            remove_path(path)
            path.mkdir(parents=True)
            yield path
    finally:
        with suppress(OSError):
            remove_path(path)


def require_free_disk(directory: Path, byte_count: int, purpose: str) -> None:
    """Raise unless `byte_count` bytes are free. `purpose` is a phrase such as "to download X"."""
    if (free_bytes := shutil.disk_usage(find_existing_directory(directory)).free) < byte_count:
        raise AvgazeError(
            directory,
            f"{byte_count / 1e9:,.2f} GB of free disk space {purpose}",
            f"{free_bytes / 1e9:,.2f} GB",
            "free up disk space, or replace this directory with a symbolic link to a larger disk",
        )


def detect_corruption(path: Path, sha256: str) -> bool:
    """Return whether the file's digest differs from `sha256`, and if so make it writable.

    DVC trusts read-only cache files. Write permission makes it check its hard link to this file.
    """
    if hash_file(path) == sha256:
        return False
    with suppress(OSError):
        path.chmod(path.stat().st_mode | 0o200)
        path.touch()
    return True


def link_or_copy(source: Path, target: Path) -> None:
    """Create `target` as a hard link to `source`, or as a copy where linking fails."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:  # Another file system, or one without hard links.
        with translate_disk_errors(target.parent):  # `shutil.copytree` would drop the errno.
            shutil.copyfile(source, target)
