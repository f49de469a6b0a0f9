"""The symbolic links from `data/raw/<source>/` to a user's files, and their local record.

Neither git nor DVC stores the record, so it can hold paths with participants' names.
"""

import os
from pathlib import Path

from pydantic import BaseModel, ValidationError

from avgaze.config.declaration import LOCAL_GAZE_PATTERN, Declaration
from avgaze.core.errors import AvgazeError
from avgaze.filesystem.atomic import write_json

LINK_RECORD_NAME = ".avgaze-links.json"


class LinkRecord(BaseModel):
    """The contents of `.avgaze-links.json` in a source directory."""

    gaze: str | None = None  # The path or pattern that replaces LOCAL_GAZE_PATTERN.
    targets: dict[str, list[str]] = {}  # Each link's relative and absolute target.

    @classmethod
    def from_directory(cls, source_directory: Path) -> "LinkRecord":
        """Return an empty record if the file is absent or corrupt; `avgaze add` rewrites it."""
        try:
            return cls.model_validate_json((source_directory / LINK_RECORD_NAME).read_bytes())
        except (OSError, ValidationError):
            return cls()

    def write_to(self, source_directory: Path) -> None:
        """Write this record into `source_directory`."""
        write_json(source_directory / LINK_RECORD_NAME, self.model_dump())


def format_link_command(dataset: str) -> str:
    """Return the command that links a user's files to `dataset` again."""
    return f"avgaze add {dataset} --videos DIR --gaze PATH"


def resolve_local_gaze(declaration: Declaration, source_directory: Path) -> Declaration:
    """Replace LOCAL_GAZE_PATTERN with this machine's gaze path or pattern, if one is recorded."""
    if declaration.gaze.pattern != LOCAL_GAZE_PATTERN:
        return declaration
    pattern = LinkRecord.from_directory(source_directory).gaze or LOCAL_GAZE_PATTERN
    gaze = declaration.gaze.model_copy(
        update={"file" if declaration.gaze.file else "files": pattern}
    )
    return declaration.model_copy(update={"gaze": gaze})


def list_link_targets(
    link: Path, path: Path, workspace_root: Path, *, is_typed_relative: bool
) -> list[str]:
    """Return the relative and the absolute target from `link` to `path`, the preferred first."""
    target = path.resolve() if path.name == ".." else path.parent.resolve() / path.name
    targets = [os.path.relpath(target, link.parent.resolve()), str(target)]
    is_relative = _is_in_same_project(target, workspace_root.resolve(), is_typed_relative)
    return targets if is_relative else targets[::-1]


def _is_in_same_project(target: Path, root: Path, is_typed_relative: bool) -> bool:
    """Return whether `target` is likely to be moved together with the workspace at `root`."""
    ancestor = Path(os.path.commonpath([target, root]))
    if ancestor == root:
        return True
    if Path.home().resolve().is_relative_to(ancestor) or ancestor.is_mount():
        return False
    is_same_disk = target.parent.stat().st_dev == root.stat().st_dev and not target.is_mount()
    return is_same_disk and (is_typed_relative or ancestor == root.parent)


def replace_link(link: Path, target: str) -> None:
    """Create or replace the symbolic link `link`, pointing to `target`."""
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(target)


def repair_links(source_directory: Path) -> None:
    """Point each link that a move has broken to its other recorded target, if that exists."""
    for name, targets in LinkRecord.from_directory(source_directory).targets.items():
        link = source_directory / name
        if link.exists() or not link.is_symlink() or str(link.readlink()) not in targets:
            continue
        if existing_targets := [target for target in targets if (link.parent / target).exists()]:
            replace_link(link, existing_targets[0])


def list_links(path: Path) -> list[Path]:
    """Return `path` if it is a link, or else the links directly inside it."""
    if path.is_symlink():
        return [path]
    return [entry for entry in sorted(path.glob("[!.]*")) if entry.is_symlink()]


def require_intact_links(dataset: str, declaration: Declaration, source_directory: Path) -> None:
    """Raise if a link to one of the source paths in `declaration` is broken."""
    for name in declaration.source_paths:
        for link in list_links(source_directory / name):
            if not link.exists():
                raise AvgazeError(
                    link,
                    "a link to an existing file or directory",
                    f"a link to {link.readlink()}, which does not exist",
                    f"link the files again with `{format_link_command(dataset)}`",
                )
