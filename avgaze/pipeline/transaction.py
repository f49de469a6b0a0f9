"""Rollback of a workspace's files after a command fails.

A killed command is not rolled back. Each of its writes is atomic, so running it again completes it.
"""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from avgaze.artifacts.stage_context import acquire_stage_write_lock, is_holding_lock
from avgaze.core.workspace import Workspace
from avgaze.filesystem.atomic import link_or_copy, remove_path, remove_sidecars
from avgaze.filesystem.disk_errors import translate_disk_errors
from avgaze.filesystem.locks import LockBusyError

_BACKUP_DIRECTORY_NAME = "undo"

# The inode and the change time of each path, or None if it does not exist.
_FileStamps = dict[Path, tuple[int, int] | None]


class FileTransaction:
    """Backup of a set of paths, which is restored if a command raises an exception.

    The backups are hard links, which suffice because avgaze replaces files and never modifies them
    in place. The command must hold the lock `name`.
    """

    def __init__(self, workspace: Workspace, name: str) -> None:
        self._root = workspace.root
        self._backup_directory = workspace.state_directory / _BACKUP_DIRECTORY_NAME / name
        self._user_editable_stamps: _FileStamps = {}

    @contextmanager
    def roll_back_on_error(
        self, paths: Sequence[Path], *, user_editable: Sequence[Path] = ()
    ) -> Iterator[None]:
        """Restore `paths` and `user_editable` if the block raises.

        Nothing is restored if the user has changed one of the `user_editable` paths meanwhile.
        """
        paths = list(dict.fromkeys([*paths, *user_editable]))
        new_directories = {
            parent for path in paths for parent in path.parents if not parent.exists()
        }
        try:
            self._create_backups(paths)
            # Read after the backups, because a new hard link updates a file's change time.
            original_stamps = _read_stamps(paths)
            self._user_editable_stamps = _read_stamps(user_editable)
            try:
                yield
            except BaseException:
                if not self._has_user_edit():
                    self._restore_backups(original_stamps, new_directories)
                raise
        finally:
            with suppress(OSError):
                remove_path(self._backup_directory)

    @contextmanager
    def record_edits(self) -> Iterator[None]:
        """Attribute the block's writes to `user_editable` paths to this transaction."""
        try:
            yield
        finally:
            self._user_editable_stamps = _read_stamps(self._user_editable_stamps)

    def _create_backups(self, paths: Sequence[Path]) -> None:
        with translate_disk_errors(self._backup_directory.parent):
            remove_path(self._backup_directory)
            self._backup_directory.mkdir(parents=True)
            for index, path in enumerate(paths):
                _copy_with_hard_links(path, self._backup_directory / str(index))

    def _has_user_edit(self) -> bool:
        expected = self._user_editable_stamps
        return any(
            stamp and stamp != expected[path] for path, stamp in _read_stamps(expected).items()
        )

    def _restore_backups(self, original_stamps: _FileStamps, new_directories: set[Path]) -> None:
        with translate_disk_errors(self._root):
            for index, (path, original_stamp) in enumerate(original_stamps.items()):
                if _read_stamp(path) != original_stamp:
                    _restore_backup(self._backup_directory / str(index), path)
                remove_sidecars(path)
        for directory in sorted(new_directories, reverse=True):
            with suppress(OSError):
                directory.rmdir()


def delete_abandoned_backups(workspace: Workspace) -> None:
    """Delete the backups of killed commands, which would keep replaced shards on the disk."""
    for directory in list(workspace.state_directory.glob(f"{_BACKUP_DIRECTORY_NAME}/*")):
        name = directory.name
        # A subflow of `add` holds the lock of the transaction that it runs in.
        if os.access(directory, os.W_OK) and not is_holding_lock(workspace, name):
            with suppress(LockBusyError), acquire_stage_write_lock(workspace, name):
                remove_path(directory)


def _read_stamp(path: Path) -> tuple[int, int] | None:
    if not os.path.lexists(path):
        return None
    status = path.lstat()
    return status.st_ino, status.st_ctime_ns


def _read_stamps(paths: Iterable[Path]) -> _FileStamps:
    return {path: _read_stamp(path) for path in paths}


def _restore_backup(backup: Path, path: Path) -> None:
    if backup.is_file() and path.is_file():
        # One rename, so that a kill cannot lose a file that the user wrote.
        with suppress(OSError):  # The backup may be on another file system.
            backup.replace(path)
            return
    remove_path(path)
    _copy_with_hard_links(backup, path)


def _copy_with_hard_links(path: Path, destination: Path) -> None:
    if path.is_symlink():
        destination.symlink_to(path.readlink())
    elif path.is_dir():
        shutil.copytree(
            path,
            destination,
            symlinks=True,
            copy_function=lambda source, target: link_or_copy(Path(source), Path(target)),
        )
    elif path.exists():
        link_or_copy(path, destination)
