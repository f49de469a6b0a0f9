"""Listing the paths of a workspace that the output guard protects.

Invalid settings raise no error here, because `predict` also runs in directories of other projects.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from avgaze.config.base import load_settings
from avgaze.config.declaration import Declaration
from avgaze.config.declaration_loader import (
    BUILT_IN_DIRECTORY,
    find_declaration_files,
    load_declaration,
)
from avgaze.config.model import CustomModelSettings
from avgaze.config.params import Params
from avgaze.core.errors import AvgazeError
from avgaze.core.workspace import (
    CODE_DIRECTORY,
    FLOW_DIRECTORY,
    PACKAGE_DIRECTORY,
    PINS_DIRECTORY,
    PRESET_DIRECTORY,
    PROVENANCE_DIRECTORY,
    QUALITY_DIRECTORY,
    RAW_DIRECTORY,
    RECEIPT_DIRECTORY,
    REPORT_OUTPUTS,
    RUN_DIRECTORY,
    SHARD_DIRECTORY,
    TABLE_DIRECTORY,
    WEIGHTS_DIRECTORY,
    Workspace,
    is_url,
)

_SETTINGS_PATHS = ("dvc.yaml", "dvc.lock", ".git", ".dvc", PINS_DIRECTORY, PRESET_DIRECTORY)
# The entries of these are often symbolic links to a larger disk.
_LARGE_OUTPUTS = (SHARD_DIRECTORY, FLOW_DIRECTORY, WEIGHTS_DIRECTORY)
_SMALL_OUTPUTS = (RECEIPT_DIRECTORY, QUALITY_DIRECTORY, PROVENANCE_DIRECTORY, TABLE_DIRECTORY)
# A source can hold millions of frames. The guard replaces no unrelated file in any case, so these
# limits only bound the search for linked directories in which a new file would become a source.
_MAX_LINK_DEPTH, _MAX_DIRECTORY_ENTRIES = 2, 10_000


class ProtectedPath(NamedTuple):
    """A path that commands must not write to, and its description for error messages."""

    path: Path  # A directory stands for everything below it, including files yet to be written.
    description: str


def list_source_paths(workspace: Workspace) -> Iterator[ProtectedPath]:
    """Yield the user's files that stages read: sources, readers, starting weights and models."""
    declarations = dict(_load_declarations(workspace))
    user_datasets = {
        dataset: variants
        for dataset, variants in declarations.items()
        if variants[0].is_user_dataset
    }
    source_paths: dict[Path, str] = {}
    if workspace.params_path.is_file():
        user_sources = {variants[0].source for variants in user_datasets.values()}
        for path in (workspace.root / RAW_DIRECTORY).glob("*"):
            if path.name not in user_sources:
                source_paths[path] = f"the source {path.name}"
    if shared := workspace.shared_source_directory:
        published = [first for first, *_ in declarations.values() if not first.is_user_dataset]
        for name in ("weights", *(declaration.source for declaration in published)):
            source_paths[shared / name] = f"the source {name}"
    for dataset, variants in user_datasets.items():
        for variant in variants:
            for name in variant.source_paths:
                source_paths[workspace.get_raw_directory(variant.source) / name] = (
                    f"a source of {dataset}"
                )
            if reader := variant.gaze.custom_reader:
                yield ProtectedPath(workspace.root / reader[0], f"the reader of {dataset}")

    root = workspace.root.resolve()
    for source_path, description in source_paths.items():
        for path in (source_path, *_find_links(source_path, _MAX_LINK_DEPTH)):
            # Protecting an ancestor of the workspace would reject every output.
            if not root.is_relative_to(os.path.realpath(path)):
                yield ProtectedPath(path, description)
    yield from _list_files_in_params(workspace)


def list_managed_paths(workspace: Workspace) -> Iterator[ProtectedPath]:
    """Yield the settings, the code, the stages' outputs and the directories that hold sources."""
    root, shared = workspace.root, workspace.shared_source_directory
    yield ProtectedPath(PACKAGE_DIRECTORY, "avgaze's code")
    if shared and not root.resolve().is_relative_to(shared.resolve()):
        yield ProtectedPath(shared, "the directory in AVGAZE_SOURCES")
    if not workspace.params_path.is_file():
        return
    settings = [workspace.params_path, workspace.declaration_directory]
    for description, paths in {
        "the directory of sources": [root / RAW_DIRECTORY],
        "part of the settings": [*settings, *map(root.joinpath, _SETTINGS_PATHS)],
        "part of avgaze's own state": [workspace.state_directory, root / CODE_DIRECTORY],
        "which a stage writes": _list_stage_outputs(workspace),
    }.items():
        yield from (ProtectedPath(path, description) for path in paths)


def _list_stage_outputs(workspace: Workspace) -> list[Path]:
    root = workspace.root
    outputs = [
        workspace.settings_check_path,
        *map(root.joinpath, _LARGE_OUTPUTS + _SMALL_OUTPUTS),
        *map(workspace.get_report_path, REPORT_OUTPUTS),
        *root.glob(f"{RUN_DIRECTORY}/*/fold-*"),
    ]
    if params := _load_params(workspace):
        for name in params.experiments:
            outputs += map(workspace.get_run_directory, params.list_runs(name))
    for directory in _LARGE_OUTPUTS:
        outputs += _find_links(root / directory, 1)
    return outputs


def _load_declarations(workspace: Workspace) -> Iterator[tuple[str, list[Declaration]]]:
    """Yield each dataset's variants. Built-in ones take 0.2 s, so they load only if needed."""
    for dataset, file in find_declaration_files(workspace).items():
        if file.is_relative_to(BUILT_IN_DIRECTORY) and not workspace.shared_source_directory:
            continue
        with suppress(AvgazeError, OSError):
            first = load_declaration(workspace, dataset)
            others = (load_declaration(workspace, dataset, name) for name in [*first.variants][1:])
            yield dataset, [first, *others]


def _load_params(workspace: Workspace) -> Params | None:
    with suppress(AvgazeError, OSError):
        return load_settings(Params, workspace.params_path)
    return None


def _list_files_in_params(workspace: Workspace) -> Iterator[ProtectedPath]:
    if not (params := _load_params(workspace)):
        return
    for weights, location in params.weights.items():
        if not is_url(location):
            path = workspace.root / Path(location).expanduser()
            yield ProtectedPath(path, f"the file in weights.{weights}")
    for name, experiment in params.experiments.items():
        if isinstance(experiment.model, CustomModelSettings):
            yield ProtectedPath(workspace.root / experiment.model.file, f"the model of {name}")


def _find_links(directory: Path, max_depth: int) -> Iterator[Path]:
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in islice(entries, _MAX_DIRECTORY_ENTRIES):
            if entry.is_symlink():
                yield Path(entry)
            if max_depth > 1 and entry.is_dir():
                yield from _find_links(Path(entry), max_depth - 1)
