"""Extraction of an archive's entries, grouped by video so that no task has to search the archive.

The many small files of a video are concatenated into one pack file. A file that FFmpeg or SciPy has
to open is extracted as a separate file.
"""

import shutil
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from avgaze.config.declaration import SourcePart
from avgaze.core.errors import AvgazeError
from avgaze.core.input_limits import MAX_SMALL_FILE_BYTES
from avgaze.core.progress import ProgressCallback
from avgaze.filesystem.atomic import require_free_disk
from avgaze.preprocessing.sources.archives import (
    CHUNK_BYTES,
    ArchiveEntry,
    make_corrupt_file_error,
    open_archive,
)
from avgaze.preprocessing.sources.layout import VISUAL_PARTS, PathMatch, SourceFile, SourceLayout

_BUFFER_BYTES = 2**19


@dataclass
class ExtractedArchive:
    """The files that were extracted from one archive."""

    files: list[SourceFile] = field(default_factory=list)
    # All videos that have a video file or frames in the archive, including unrequested ones.
    videos: set[str] = field(default_factory=set)
    # Extracted paths that are link targets, and may therefore be needed by several videos.
    linked_paths: set[str] = field(default_factory=set)


class _PackWriter:
    """A buffered writer of one pack file.

    The file is open only during a flush, because an archive can hold more videos than a process may
    have open files.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.size, self._buffer = str(path), 0, bytearray()

    def append_bytes(self, content: bytes) -> int:
        """Append `content` and return its offset in the pack file."""
        self._buffer += content
        self.size += len(content)
        if len(self._buffer) >= _BUFFER_BYTES:
            self.flush_buffer()
        return self.size - len(content)

    def flush_buffer(self) -> None:
        with Path(self.path).open("ab") as file:
            file.write(self._buffer)
        self._buffer.clear()


def extract_archive(
    path: Path,
    layout: SourceLayout,
    *,
    parts: Collection[SourcePart],
    is_requested: Callable[[str], bool],
    scratch_directory: Path,
    display_name: str | None = None,
    on_progress: ProgressCallback = lambda _: None,
) -> ExtractedArchive:
    """Extract the entries of `parts` that belong to requested videos into `scratch_directory`.

    `is_requested` receives a video name, or "" for a file that all videos share. `display_name`
    replaces `path` in errors.
    """
    origin = display_name or str(path)
    output_directory = Path(tempfile.mkdtemp(dir=scratch_directory))
    extracted, unreported_bytes = ExtractedArchive(), 0
    packs: dict[str, _PackWriter] = {}
    links: list[tuple[PathMatch, ArchiveEntry]] = []
    with open_archive(path, origin, scratch_directory) as entries:
        for entry in entries:
            unreported_bytes += entry.size
            if unreported_bytes >= 8 * CHUNK_BYTES:
                on_progress(unreported_bytes)
                unreported_bytes = 0
            if not (path_match := layout.match_path(entry.name, parts)):
                continue
            if path_match.part in VISUAL_PARTS:
                extracted.videos.add(path_match.video)
            if not is_requested(path_match.video):
                continue
            if entry.link is not None:
                links.append((path_match, entry))
            elif path_match.label:
                if path_match.video not in packs:
                    packs[path_match.video] = _PackWriter(output_directory / f"{len(packs)}.pack")
                pack = packs[path_match.video]
                offset = pack.append_bytes(_read_small_entry(origin, entry))
                extracted.files.append(
                    SourceFile(*path_match, entry.name, origin, pack.path, offset, entry.size)
                )
            else:
                output_path = output_directory / f"{len(extracted.files)}{Path(entry.name).suffix}"
                require_free_disk(output_directory, entry.size, f"to extract {entry.name}")
                with entry.open() as content, output_path.open("wb") as file:
                    shutil.copyfileobj(content, file, CHUNK_BYTES)
                extracted.files.append(
                    SourceFile(*path_match, entry.name, origin, str(output_path))
                )
    for pack in packs.values():
        pack.flush_buffer()
    link_files = _resolve_links(origin, links, extracted.files) if links else []
    extracted.files += link_files
    extracted.linked_paths = {member.path for member in link_files}
    return extracted


def _read_small_entry(archive_name: str, entry: ArchiveEntry) -> bytes:
    MAX_SMALL_FILE_BYTES.check_value(f"{archive_name}/{entry.name}", entry.size)
    with entry.open() as file:
        content: bytes = file.read(entry.size)
    if len(content) != entry.size:
        raise make_corrupt_file_error(
            archive_name, f"{entry.name} has {len(content):,} of {entry.size:,} bytes"
        )
    return content


def _resolve_links(
    archive_name: str,
    links: list[tuple[PathMatch, ArchiveEntry]],
    extracted_files: list[SourceFile],
) -> list[SourceFile]:
    files_by_name = {file.name: file for file in extracted_files}
    for _, entry in links:
        if entry.link not in files_by_name:
            actual = f"a link to {entry.link}, which is not one of the extracted files"
            fix = (
                "extract the archive where it is, then move the archive file out of that directory"
            )
            raise AvgazeError(f"{archive_name}/{entry.name}", "a regular file", actual, fix)
    return [
        files_by_name[str(entry.link)]._replace(name=entry.name, **path_match._asdict())
        for path_match, entry in links
    ]
