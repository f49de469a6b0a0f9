"""The package directories that a stage depends on in `dvc.yaml`."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from avgaze.artifacts.code_dependencies import list_code_files
from avgaze.core.workspace import PACKAGE_DIRECTORY


@cache
def list_code_dependencies(
    modules: tuple[str, ...], package_data: tuple[Path, ...] = ()
) -> Sequence[Path]:
    """Return the directories and files that cover `package_data` and all imports of `modules`.

    A package is listed as one directory, unless it has a subdirectory that the stage does not use.
    Then only its imported files are listed. So ingest depends on `config/dataset.py` and not on
    `config/model.py`, and training on `training/models/` and not on `training/scoring/`.
    """
    return tuple(_cover_paths(PACKAGE_DIRECTORY, {*list_code_files(*modules), *package_data}))


def is_code_path(path: Path) -> bool:
    """Return whether a stage's dependency is a Python module or package, as opposed to data."""
    return path.suffix == ".py" or (path / "__init__.py").is_file()


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the subdirectories with source or data files, ignoring caches and leftovers."""
    return sorted(
        path
        for path in directory.glob("[!._]*/")
        if any(child.is_file() for child in path.glob("[!.]*"))
    )


def _cover_paths(directory: Path, used_paths: set[Path]) -> list[Path]:
    if directory in used_paths:
        return [directory]
    if not (used_paths := {path for path in used_paths if path.is_relative_to(directory)}):
        return []
    subdirectories = list_subdirectories(directory)
    nested_paths = [path for child in subdirectories for path in _cover_paths(child, used_paths)]
    if nested_paths == subdirectories:
        return [directory]
    files = (path for path in used_paths if not any(map(path.is_relative_to, subdirectories)))
    return [*sorted(files), *nested_paths]
