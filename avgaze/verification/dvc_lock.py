"""The state of avgaze's stages in `dvc.yaml` and `dvc.lock`, read without DVC.

`dvc status` trusts a file's size and modification time, and takes seconds to start.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

from pydantic import Field

from avgaze.artifacts.dvc_files import (
    get_object_path,
    make_corrupt_dvc_file_error,
    read_directory_listing,
    read_stages,
)
from avgaze.artifacts.schemas import ManifestValidationError, validate_document
from avgaze.core.workspace import CODE_DIRECTORY, PACKAGE_DIRECTORY, Workspace
from avgaze.lineage.relative_paths import is_result_path
from avgaze.pipeline.stage_builder import GENERATED_META, get_entry_path, unescape_interpolation
from avgaze.pipeline.sync import CHECK_STAGE

CODE_PREFIX = f"{CODE_DIRECTORY}/"  # Of the links through which DVC reads the installed package.

_OutputEntry = str | Annotated[dict[str, dict[str, Any]], Field(min_length=1)]


class _StageDefinition(TypedDict):
    cmd: str
    deps: NotRequired[list[str]]
    params: NotRequired[list[str]]
    outs: list[_OutputEntry]
    metrics: NotRequired[list[_OutputEntry]]


class _LockEntry(TypedDict):
    path: str
    md5: str
    nfiles: NotRequired[Annotated[str, Field(pattern=r"^[0-9]+$")]]


class _StageLock(TypedDict):
    cmd: str
    deps: NotRequired[list[_LockEntry]]
    params: NotRequired[dict[str, dict[str, Any]]]
    outs: list[_LockEntry]


@dataclass(frozen=True)
class LockedStage:
    """One stage's entry in `dvc.lock`."""

    outs: dict[str, str]  # MD5 by path. A directory's digest ends in ".dir".
    deps: dict[str, str]
    file_counts: dict[str, int]  # For each directory in `deps`.
    params: dict[str, Any]
    matches_definition: bool  # Whether `dvc.yaml` still has the same command and paths.


class DvcLock:
    """The stages that avgaze generated in `dvc.yaml`, with their entries in `dvc.lock`."""

    def __init__(self, workspace: Workspace) -> None:
        self.root = workspace.root
        definition_path, lock_path = self.root / "dvc.yaml", self.root / "dvc.lock"
        definitions = {
            name: _validate_stage(stage, _StageDefinition, definition_path)
            for name, stage in read_stages(definition_path).items()
            if isinstance(stage, dict)
            and stage.get("meta") == GENERATED_META
            and name != CHECK_STAGE
        }
        locks = read_stages(lock_path)
        self.stages: dict[str, LockedStage] = {}
        self.unlocked_outs: dict[str, list[str]] = {}  # By stage.
        for name, definition in definitions.items():
            if name not in locks:
                self.unlocked_outs[name] = list(map(get_entry_path, definition["outs"]))
                continue
            lock = _validate_stage(locks[name], _StageLock, lock_path)
            self.stages[name] = _parse_locked_stage(definition, lock)
            if not any(map(is_result_path, self.stages[name].outs)):  # Truncated before them.
                raise make_corrupt_dvc_file_error(lock_path)
        self.restricted_outs = {
            get_entry_path(out)
            for definition in definitions.values()
            for out in definition["outs"]
            if isinstance(out, dict) and out[get_entry_path(out)].get("push") == "false"
        }
        self.outs = {
            path: md5 for stage in self.stages.values() for path, md5 in stage.outs.items()
        }

    def list_watched_files(self, directory: Path) -> list[str]:
        """Return the files below `directory`, except those that DVC or `.dvcignore` ignores."""
        from dvc.fs import localfs  # type: ignore[import-untyped]
        from dvc.ignore import DvcIgnoreFilter  # type: ignore[import-untyped]

        if directory.is_relative_to(PACKAGE_DIRECTORY):  # DVC reads the code through a link.
            link = self.root / CODE_PREFIX / directory.relative_to(PACKAGE_DIRECTORY)
            directory = link if link.is_dir() and link.samefile(directory) else directory
        paths = DvcIgnoreFilter(localfs, str(self.root)).find(localfs, str(directory))
        return [Path(path).relative_to(directory).as_posix() for path in paths]

    def is_restricted_and_absent(self, path: str) -> bool:
        """Return whether `path` belongs to an absent output that `dvc push` excludes."""
        outs = self.restricted_outs & {path, path.rpartition("/")[0]}
        return any(not (self.root / out).exists() for out in outs)

    def get_cache_path(self, md5: str) -> Path:
        """Return the path of the object `md5` in DVC's cache."""
        return self.root / ".dvc" / "cache" / get_object_path(md5)

    def get_output_md5s(self, out: str) -> dict[str, str] | None:
        """Return the MD5 of each file of `out`, or None if DVC's cache lacks its listing."""
        if not (md5 := self.outs[out]).endswith(".dir"):
            return {out: md5}
        md5_by_name = read_directory_listing(self.get_cache_path(md5), md5)
        return md5_by_name and {f"{out}/{name}": digest for name, digest in md5_by_name.items()}


def list_files_recursively(directory: Path) -> list[str]:
    """Return the sorted relative paths of all files below `directory`."""
    return sorted(
        Path(subdirectory, name).relative_to(directory).as_posix()
        for subdirectory, _, names in os.walk(directory)
        for name in names
    )


def _validate_stage[T](stage: object, schema: type[T], path: Path) -> T:
    try:
        return validate_document(stage, schema, path, "")
    except ManifestValidationError:
        raise make_corrupt_dvc_file_error(path) from None


def _parse_locked_stage(definition: _StageDefinition, lock: _StageLock) -> LockedStage:
    dep_entries = lock.get("deps", [])
    deps = {entry["path"]: entry["md5"] for entry in dep_entries}
    outs = {entry["path"]: entry["md5"] for entry in lock["outs"]}
    params = lock.get("params", {}).get("params.yaml", {})
    defined_outs = list(map(get_entry_path, definition["outs"]))
    matches_definition = (
        definition["cmd"] == lock["cmd"]
        and set(map(unescape_interpolation, definition.get("deps", []))) == deps.keys()
        and {*defined_outs, *map(get_entry_path, definition.get("metrics", []))} == outs.keys()
        and set(definition.get("params", [])) == params.keys()
    )
    return LockedStage(
        # In the order of dvc.yaml, which lists a stage's main result first.
        outs={path: outs[path] for path in (*defined_outs, *outs) if path in outs},
        deps=deps,
        file_counts={
            entry["path"]: int(entry["nfiles"]) for entry in dep_entries if "nfiles" in entry
        },
        params=params,
        matches_definition=matches_definition,
    )
