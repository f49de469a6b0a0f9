"""The links in a workspace's `code/`, through which DVC tracks the installed package."""

import filecmp
from pathlib import Path

from avgaze.core.workspace import CODE_DIRECTORY, PACKAGE_DIRECTORY, Workspace
from avgaze.filesystem.atomic import write_text
from avgaze.pipeline.code_packages import list_subdirectories

# Stages depend on package directories, in which Python and editors leave files of their own.
IGNORED_CODE_PATTERNS = ("__pycache__", "*.py~", ".*.py.sw?", ".DS_Store")


def list_linked_packages() -> list[Path]:
    """Return avgaze's top-level packages, each of which has a link in `code/`."""
    # One link to all of avgaze would shadow Python's `code` module, which torch imports.
    return list_subdirectories(PACKAGE_DIRECTORY)


def update_code_links(workspace: Workspace) -> bool:
    """Link each package into `code/`, and remove obsolete links. Return whether any changed."""
    code_directory = workspace.root / CODE_DIRECTORY
    code_directory.mkdir(exist_ok=True)
    expected = {code_directory / package.name: package for package in list_linked_packages()}
    actual = {path: path.readlink() for path in code_directory.iterdir() if path.is_symlink()}
    # Correct links stay, because a running `dvc repro` may be reading through them.
    stale_links = [
        link
        for link, target in actual.items()
        if target != expected.get(link) and (link in expected or _is_generated_link(link, target))
    ]
    for link in stale_links:
        link.unlink()
    missing_links = [link for link, target in expected.items() if actual.get(link) != target]
    for link in missing_links:
        link.symlink_to(expected[link])
    return bool(stale_links or missing_links)


def _is_generated_link(link: Path, target: Path) -> bool:
    """Return whether a version of `avgaze sync` created `link`, as opposed to the user."""
    return target.parts[-2:] == (PACKAGE_DIRECTORY.name, link.name)


def is_linked_code_current(workspace: Workspace) -> bool:
    """Compare `code/` with the installed package by content: `dvc exp run -C code` copies it."""
    files = [
        file.relative_to(PACKAGE_DIRECTORY)
        for package in list_linked_packages()
        for file in package.rglob("*.py")
    ]
    identical_files = filecmp.cmpfiles(PACKAGE_DIRECTORY, workspace.root / CODE_DIRECTORY, files)[0]
    return len(identical_files) == len(files)


def add_missing_ignore_patterns(workspace: Workspace) -> list[str]:
    """Append the `IGNORED_CODE_PATTERNS` that `.dvcignore` lacks, and return them."""
    path = workspace.root / ".dvcignore"
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    if missing_patterns := [pattern for pattern in IGNORED_CODE_PATTERNS if pattern not in lines]:
        write_text(path, "\n".join([*lines, *missing_patterns, ""]))
    return missing_patterns
