"""The source files that a module imports, for DVC dependencies and cache keys."""

import ast
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from avgaze.core.workspace import PACKAGE_DIRECTORY
from avgaze.filesystem.hashing import hash_file, hash_json

# Parsing whole files would add 0.3 s to the start-up of a stage.
_IMPORT_PATTERN = re.compile(
    r"^ *(from avgaze[\w.]* import (?:\((?:[^#)]|#.*\n)*\)|.+)|import avgaze.*)", re.MULTILINE
)


@cache
def _find_source_file(module: str) -> Path | None:
    top_level_package, *parts = module.split(".")
    path = PACKAGE_DIRECTORY.joinpath(*parts)
    candidates = (
        (path / "__init__.py", path.with_suffix(".py")) if top_level_package == "avgaze" else ()
    )
    return next((file for file in candidates if file.is_file()), None)


@cache
def _find_imported_files(file: Path) -> frozenset[Path]:
    def iter_module_names() -> Iterator[str]:
        for statement in _IMPORT_PATTERN.findall(file.read_text("utf-8")):
            for node in ast.parse(statement).body:
                if isinstance(node, ast.Import):
                    yield from (alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and node.module:
                    yield node.module
                    yield from (f"{node.module}.{alias.name}" for alias in node.names)

    return frozenset(filter(None, map(_find_source_file, iter_module_names())))


def list_code_files(*modules: str) -> list[Path]:
    """Return the source files of `modules` and of all avgaze modules that they import."""
    if unknown_modules := [module for module in modules if _find_source_file(module) is None]:
        raise ModuleNotFoundError(
            f"no source file in {PACKAGE_DIRECTORY} for the modules {unknown_modules}"
        )
    visited: set[Path] = set()
    pending = set(filter(None, map(_find_source_file, modules)))
    while pending:
        visited |= pending
        pending = {
            imported for file in pending for imported in _find_imported_files(file)
        } - visited
    return sorted(visited)


@cache
def compute_code_digest(*modules: str) -> str:
    """Return one SHA-256 over the paths and contents of `list_code_files(*modules)`."""
    files = list_code_files(*modules)
    return hash_json(
        {file.relative_to(PACKAGE_DIRECTORY).as_posix(): hash_file(file) for file in files}
    )
