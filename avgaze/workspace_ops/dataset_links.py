"""Creation of the symbolic links from a dataset's raw directory to a user's files."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from avgaze.artifacts.source_links import (
    LINK_RECORD_NAME,
    LinkRecord,
    list_link_targets,
    list_links,
    repair_links,
    replace_link,
)
from avgaze.config.declaration import LOCAL_GAZE_PATTERN
from avgaze.core.errors import AvgazeError, format_list
from avgaze.core.progress import log_status
from avgaze.filesystem.atomic import remove_path
from avgaze.preprocessing.discovery.user_files import GazePattern, UserFiles
from avgaze.workspace_ops.declaration_file import DeclarationFile


class LinkPlan:
    """The links that `avgaze add` will write for `files`.

    The constructor raises if they would replace a regular file, or a link that is in use.
    `is_in_use` is true if experiments use the dataset. The user's files are never written to.
    """

    def __init__(self, declaration: DeclarationFile, files: UserFiles, *, is_in_use: bool) -> None:
        self._dataset = declaration.dataset
        self._workspace_root = declaration.workspace.root
        self._raw_directory = declaration.workspace.get_raw_directory(declaration.dataset)
        self._files = files
        self.gaze_pattern = files.gaze_pattern
        self._new_links: dict[Path, Path] = {}  # Targets, by link.
        # Links that already resolve to the right files, and only need targets that survive a move.
        self._retained_links: dict[Path, Path] = {}
        self._replaced_paths: list[Path] = []  # Entries of the raw directory.

        repair_links(self._raw_directory)
        self._migrate_unrecorded_paths(declaration.try_read())
        links = {self._raw_directory / name: target for name, target in files.links.items()}
        for name in sorted({Path(name).parts[0] for name in files.links}):
            entry = self._raw_directory / name
            targets = {link: target for link, target in links.items() if link.is_relative_to(entry)}
            if all(link.exists() and link.samefile(target) for link, target in targets.items()):
                self._mark_links_retained(entry, targets)
            else:
                self._require_replaceable(entry, is_in_use=is_in_use)
                self._replaced_paths.append(entry)
                self._new_links |= targets

    @property
    def changed_paths(self) -> list[Path]:
        """The paths that `create_links` writes."""
        record_path = self._raw_directory / LINK_RECORD_NAME
        return [*self._replaced_paths, *self._retained_links, record_path]

    def create_links(self) -> None:
        """Create the links, and update the raw directory's `LinkRecord`."""
        stored_record = LinkRecord.from_directory(self._raw_directory)
        record = stored_record.model_copy(deep=True)
        for entry in self._replaced_paths:
            remove_path(entry)
            record.targets = {
                name: targets
                for name, targets in record.targets.items()
                if Path(name).parts[0] != entry.name
            }
        for link, target in (self._retained_links | self._new_links).items():
            name = link.relative_to(self._raw_directory)
            is_typed_relative = name.parts[0] in self._files.relative_options
            targets = list_link_targets(
                link, target, self._workspace_root, is_typed_relative=is_typed_relative
            )
            record.targets[name.as_posix()] = targets
            replace_link(link, targets[0])
        if self.gaze_pattern:
            record.gaze = self.gaze_pattern.pattern
        if record != stored_record:
            record.write_to(self._raw_directory)

    @contextmanager
    def remap_links_in_errors(self) -> Iterator[None]:
        """Replace the new links in errors with their targets, because a rollback removes them."""
        try:
            yield
        except AvgazeError as error:
            for link, target in self._new_links.items():
                error.subject, error.expected, error.actual, error.fix = (
                    text.replace(str(link), str(target))
                    for text in (error.subject, error.expected, error.actual, error.fix)
                )
            raise

    def _require_replaceable(self, entry: Path, *, is_in_use: bool) -> None:
        is_directory = entry.is_dir() and not entry.is_symlink()
        paths = list(entry.iterdir()) if is_directory else [entry]
        existing_paths = [path for path in paths if path.exists()]
        if self._raw_directory.is_symlink() or not all(map(Path.is_symlink, existing_paths)):
            raise AvgazeError(
                entry,
                "an unused path or symbolic links, which `avgaze add` can replace",
                f"your own files: {format_list(path.name for path in existing_paths)}",
                "give the dataset another name",
            )
        if is_in_use and existing_paths:
            raise AvgazeError(
                "the dataset's name",
                "a name that is not in use",
                f"{self._dataset}, which already has experiments on other files",
                f"choose another name; or delete the link {entry} to replace them",
            )

    def _mark_links_retained(self, entry: Path, targets: Mapping[Path, Path]) -> None:
        if self._raw_directory.is_symlink():  # The links in it then belong to the user.
            return
        for link in targets.keys() & list_links(entry):
            if not targets[link].parent.resolve().is_relative_to(self._raw_directory.resolve()):
                self._retained_links[link] = targets[link]

    def _migrate_unrecorded_paths(self, document: object) -> None:
        """Plan to record the links and the gaze path of a declaration that has no `LinkRecord`."""
        if not isinstance(document, dict) or document.get("source") != self._dataset:
            return
        recorded_targets = LinkRecord.from_directory(self._raw_directory).targets
        given_entries = {Path(name).parts[0] for name in self._files.links}
        for name in {"videos", "gaze"} - given_entries:
            targets = {
                link: link.parent / link.readlink()
                for link in list_links(self._raw_directory / name)
                if link.exists()
                and link.relative_to(self._raw_directory).as_posix() not in recorded_targets
            }
            self._mark_links_retained(self._raw_directory / name, targets)
        gaze_section = document.get("gaze")
        if not isinstance(gaze_section, dict):
            return
        for key in ("file", "files"):
            pattern = str(gaze_section.get(key))
            is_per_video = key == "file" and "{video}" in pattern
            if not pattern.startswith("gaze/") or pattern == LOCAL_GAZE_PATTERN or is_per_video:
                continue
            if self.gaze_pattern or list_links(self._raw_directory / "gaze"):
                self.gaze_pattern = self.gaze_pattern or GazePattern(key, pattern)
                log_status(
                    f"The path {pattern} is removed from the declaration and dvc.yaml now, and "
                    "from dvc.lock at the next `dvc repro`. Earlier commits still contain it."
                )
