"""Locating a dataset's archives and loose files on this machine, and listing the missing ones."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from avgaze.artifacts.source_links import (
    format_link_command,
    repair_links,
    require_intact_links,
    resolve_local_gaze,
)
from avgaze.config.declaration import (
    LOCAL_GAZE_PATTERN,
    Declaration,
    DownloadDeclaration,
    SourcePart,
    get_literal_prefix,
)
from avgaze.config.declaration_loader import load_declaration
from avgaze.core.errors import LINE_BREAK, AvgazeError
from avgaze.core.workspace import Workspace, is_offline
from avgaze.preprocessing.sources.archives import is_archive
from avgaze.preprocessing.sources.layout import SourceFile, SourceLayout


def get_shared_directory(workspace: Workspace, source: str) -> Path | None:
    """Return the directory of `source` below AVGAZE_SOURCES, or None if that is not set."""
    shared_root = workspace.shared_source_directory
    return shared_root / source if shared_root else None


def list_download_urls(file: str, upstream_urls: Sequence[str]) -> list[str]:
    """Return the URLs of `file` on each of AVGAZE_MIRRORS, then `upstream_urls` unless offline."""
    mirrors = os.environ.get("AVGAZE_MIRRORS", "").replace(",", " ").split()
    urls = [f"{mirror.rstrip('/')}/{quote(file)}" for mirror in mirrors if "*" not in file]
    return urls if is_offline() else [*urls, *upstream_urls]


class Source:
    """A dataset's declaration and the files for it that are on this machine.

    Files in AVGAZE_SOURCES take precedence over those in the workspace, and an archive takes
    precedence over loose files.
    """

    def __init__(self, workspace: Workspace, dataset: str, declaration: Declaration) -> None:
        self.workspace, self.dataset = workspace, dataset
        self.raw_directory = workspace.get_raw_directory(declaration.source)
        if declaration.has_private_paths:
            repair_links(self.raw_directory)
            require_intact_links(dataset, declaration, self.raw_directory)
        self.declaration = resolve_local_gaze(declaration, self.raw_directory)
        self.layout = SourceLayout(self.declaration)
        self.search_directories = [self.raw_directory]
        self.missing_shared_root: Path | None = None  # AVGAZE_SOURCES, if it does not exist.
        shared_directory = get_shared_directory(workspace, declaration.source)
        if shared_directory and declaration.upstream:
            if shared_directory.is_dir():
                self.search_directories.insert(0, shared_directory)
            elif not shared_directory.parent.is_dir():
                self.missing_shared_root = shared_directory.parent
        self.scan_files()

    @classmethod
    def from_workspace(cls, workspace: Workspace, dataset: str, variant: str | None) -> "Source":
        """Load the declaration of `dataset` and locate its files.

        If `variant` is None and the first variant needs a manual download, the first other variant
        whose files are all present is used instead.
        """
        default = cls(workspace, dataset, load_declaration(workspace, dataset, variant))
        if not variant and any(download.by_hand for download in default.missing_downloads):
            for name in list(default.declaration.variants)[1:]:
                alternative = cls(workspace, dataset, load_declaration(workspace, dataset, name))
                if not alternative.missing_downloads:
                    return alternative
        return default

    def reload_declaration(self) -> None:
        """Load the declaration again after an edit that did not change its file patterns."""
        declaration = load_declaration(self.workspace, self.dataset, self.declaration.variant)
        self.declaration = resolve_local_gaze(declaration, self.raw_directory)
        self.layout = SourceLayout(self.declaration)

    def scan_files(self) -> None:
        """List the archives and loose files that are present, and the missing downloads."""
        self.present_downloads: dict[str, tuple[Path, DownloadDeclaration]] = {}
        for download in self.declaration.downloads:
            for directory in self.search_directories:
                if names := sorted(glob.glob(download.file, root_dir=directory)):
                    self.present_downloads |= {name: (directory / name, download) for name in names}
                    break
        self.archives = {
            name: location for name, location in self.present_downloads.items() if is_archive(name)
        }
        self.archived_parts = {
            part for _, download in self.archives.values() for part in download.holds
        }
        files_by_part = {
            part: self._find_part_files(part)
            for part in self.layout.patterns
            if part not in self.archived_parts
        }
        self.loose_files = [file for files in files_by_part.values() for file in files]
        # An archive is not downloaded if some of its files are present as loose files.
        self.missing_downloads = [
            download
            for download in self.declaration.downloads
            if not any(
                part in self.archived_parts or files_by_part.get(part) for part in download.holds
            )
        ]

    def _find_part_files(self, part: SourcePart) -> list[SourceFile]:
        files: list[SourceFile] = []
        for directory in self.search_directories:
            if files := self.layout.find_files(directory, part):
                break
        if self.declaration.is_user_dataset:
            tracked_directory = self.raw_directory / get_literal_prefix(self.layout.patterns[part])
            for directory in {Path(file.path).parent for file in files}:
                _reject_nested_symlinks(directory, tracked_directory)
        return files

    def get_urls(self, download: DownloadDeclaration) -> list[str]:
        """Return the URLs to try for `download`, in order."""
        return list_download_urls(f"{self.declaration.source}/{download.file}", download.urls)

    def format_download_instructions(self, download: DownloadDeclaration) -> str:
        """Return instructions for getting `download` manually."""
        declaration = self.declaration
        routes = [f"from {url}" for url in download.urls[:1]] + [download.by_hand or ""]
        route = f",{LINE_BREAK}or ".join(filter(None, routes)) or f"from {declaration.upstream}"
        lines = [
            f"get {download.file} {route}",
            f"and put it in {(self.raw_directory / download.file).parent}/, "
            f"or set AVGAZE_SOURCES to a directory that has it in {declaration.source}/.",
            f"Terms: {declaration.terms}",
        ]
        for name in declaration.variants:
            for alternative in load_declaration(self.workspace, self.dataset, name).downloads:
                if alternative.by_hand and alternative not in declaration.downloads:
                    lines.append(
                        f"Or, for the variant {name}, get {alternative.file} {alternative.by_hand}"
                    )
        return LINE_BREAK.join(lines)

    def make_missing_file_error(
        self, part: SourcePart, expected: str, actual: str, fix: str
    ) -> AvgazeError:
        """Return an error about missing files of `part`, which names the searched location."""
        pattern, upstream = self.layout.patterns[part], self.declaration.upstream
        archive_paths = [
            path for path, download in self.archives.values() if part in download.holds
        ]
        origins = [Path(file.origin) for file in self.loose_files if file.part == part]
        location = next(iter(archive_paths + origins + self.search_directories))
        fixes = [fix, "add the missing files"]
        if archive_paths:
            fixes[1] = "extract the archive, move the archive file away, and add the missing files"
        elif download_names := [
            download.file for download in self.declaration.downloads if part in download.holds
        ]:
            fixes[1] += f", from {upstream}"
            fixes.append(
                f"move these files away, so that fetch downloads {' and '.join(download_names)}"
            )
        elif upstream:
            fixes[1] += f", from {upstream}"
            fixes.append(f"set AVGAZE_SOURCES to a directory that has {self.declaration.source}/")
        elif (
            pattern == LOCAL_GAZE_PATTERN
            or not (self.raw_directory / get_literal_prefix(pattern)).exists()
        ):
            fixes.append(f"link the files with `{format_link_command(self.dataset)}`")
        return AvgazeError(
            location / pattern, expected, actual, f";{LINE_BREAK}or ".join(filter(None, fixes))
        )


def _reject_nested_symlinks(parent_directory: Path, tracked_directory: Path) -> None:
    for directory in (parent_directory, *parent_directory.parents):
        if tracked_directory in directory.parents and directory.is_symlink():
            raise AvgazeError(
                directory,
                "a real directory, because DVC does not detect changes behind this link",
                "a symbolic link to a directory",
                f"link each video instead, or make {tracked_directory} itself the link",
            )
