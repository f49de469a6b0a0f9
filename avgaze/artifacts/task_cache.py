"""A cache of task results in `.avgaze/`, so that a rerun repeats only missing or changed tasks."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from avgaze.artifacts.manifest import read_json_if_valid
from avgaze.core.workspace import Workspace
from avgaze.filesystem.atomic import detect_corruption, remove_path, write_atomically
from avgaze.filesystem.hashing import hash_directory, hash_json

_RECORD_NAME = "record.json"


class _EntryRecord(TypedDict):
    digests: dict[str, str]
    result: Any
    seal: str


@dataclass(frozen=True)
class TaskResult[R]:
    """A task's output files in `directory`, their SHA-256 `digests`, and its JSON `result`."""

    directory: Path
    digests: dict[str, str]
    result: R
    is_reused: bool


@dataclass(frozen=True)
class TaskCache:
    """The task results of one stage, each in a subdirectory named by the digest of its key."""

    directory: Path

    @classmethod
    def from_stage(cls, workspace: Workspace, stage: str) -> "TaskCache":
        """Return the cache of `stage` in `workspace`."""
        return cls(workspace.get_task_cache_directory(stage))

    def find_result(self, key: object) -> TaskResult[Any] | None:
        """Return the cached result for `key`, or None if it is absent or corrupt."""
        return self.read_entry(hash_json(key))

    def get_or_compute[R](self, key: object, compute: Callable[[Path], R]) -> TaskResult[R]:
        """Return the cached result for `key`, or call `compute` to fill an empty directory."""
        if cached := self.find_result(key):
            return cached
        entry = self.directory / hash_json(key)
        # No fsync is needed, because an entry is hashed before it is reused.
        with write_atomically(entry, durable=False) as temporary_directory:
            (temporary_directory / "files").mkdir(parents=True)
            result = compute(temporary_directory / "files")
            record: Any = {
                "digests": hash_directory(temporary_directory / "files"),
                "result": result,
            }
            # The round trip gives new and reused results the same Python types.
            record = json.loads(json.dumps(record, allow_nan=False))
            (temporary_directory / _RECORD_NAME).write_text(
                json.dumps(record | {"seal": _compute_checksum(entry, record)})
            )
        return TaskResult(entry / "files", **record, is_reused=False)

    def index_entries(self, field: str) -> dict[str, str]:
        """Return the name of an entry for each value that the results have for the key `field`.

        No file is hashed, so an entry may be corrupt.
        """
        names = {}
        for path in self.directory.glob(f"[!.]*/{_RECORD_NAME}"):
            record = read_json_if_valid(path, _EntryRecord)
            if record and isinstance(record["result"], dict):
                names[str(record["result"].get(field))] = path.parent.name
        return names

    def read_entry(self, name: str) -> TaskResult[Any] | None:
        """Return the result in the entry `name`, or None if it is absent or corrupt."""
        return _read_intact_entry(self.directory / name)

    def read_results(self) -> list[Any]:
        """Return the result of each intact entry."""
        task_results = (
            _read_intact_entry(record.parent) for record in self.directory.glob(f"*/{_RECORD_NAME}")
        )
        return [task_result.result for task_result in task_results if task_result]

    def remove_all_except(self, task_results: Iterable[TaskResult[Any]]) -> None:
        """Delete every entry other than those of `task_results`."""
        retained_entries = {task_result.directory.parent for task_result in task_results}
        for entry in set(self.directory.iterdir()) - retained_entries:
            remove_path(entry)


def describe_reuse(task_results: Iterable[TaskResult[Any]]) -> list[str]:
    """Return a status line with the number of reused `task_results`, or [] if none is reused."""
    reused_count = sum(task_result.is_reused for task_result in task_results)
    return [f"reused the cached results of {reused_count} videos"] if reused_count else []


def _compute_checksum(entry: Path, record: object) -> str:
    return hash_json([entry.name, record])


def _read_intact_entry(entry: Path) -> TaskResult[Any] | None:
    if not (record := read_json_if_valid(entry / _RECORD_NAME, _EntryRecord)):
        return None
    digests, result = record["digests"], record["result"]
    if record["seal"] != _compute_checksum(entry, {"digests": digests, "result": result}):
        return None
    directory = entry / "files"
    try:
        # Check every file, so that DVC rechecks its hard link to each corrupt one.
        is_corrupt = [detect_corruption(directory / name, digests[name]) for name in digests]
    except OSError:
        return None
    return None if any(is_corrupt) else TaskResult(directory, digests, result, is_reused=True)
