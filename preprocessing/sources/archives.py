"""Sequential reading of tar.gz, zip and 7z archives.

Entry names are validated, so that no entry can refer to a path outside the archive.
"""

import errno
import hashlib
import io
import lzma
import posixpath
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from isal import igzip, isal_zlib

from avgaze.core.errors import AvgazeError, CorruptFileError, format_list
from avgaze.core.input_limits import MAX_SMALL_FILE_BYTES, get_expansion_limit
from avgaze.filesystem.atomic import require_free_disk
from avgaze.filesystem.hashing import hash_json
from avgaze.runtime.sandbox import ParserError, run_in_sandbox
from avgaze.runtime.sandboxed_parsers import extract_seven_zip, extract_zip, list_seven_zip

CHUNK_BYTES = 2**20
_CORRUPTION_ERRORS: tuple[Any, ...] = (
    EOFError,
    NotImplementedError,
    OverflowError,
    ValueError,
    isal_zlib.error,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)
# Caused by an archive's contents rather than by the disk. Errors of gzip and bzip2 have no errno.
_CORRUPTION_ERRNOS = (
    None,
    errno.EINVAL,
    errno.EEXIST,
    errno.EISDIR,
    errno.ENOTDIR,
    errno.ENAMETOOLONG,
)
# Before its latest patch releases, zipfile expands bzip2, LZMA and Zstandard without a bound.
_BOUNDED_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_SIGNATURES = {".gz": b"\x1f\x8b", ".zip": b"PK", ".7z": b"7z\xbc\xaf", ".mat": b"MATLAB"}


class ArchiveEntry(NamedTuple):
    """A file or link in an archive."""

    name: str
    size: int
    open: Callable[[], Any]  # Returns a binary stream that is valid until the next entry.
    link: str | None = None  # The name of the target entry, if this entry is a link.


def is_archive(name: str) -> bool:
    """Return whether `name` has the extension of a supported archive format."""
    return name.endswith((".tar.gz", ".zip", ".7z"))


def describe_type_mismatch(name: str, header: bytes) -> str | None:
    """Describe how a file's first bytes contradict its extension, or return None if they agree."""
    suffix = posixpath.splitext(name)[1]
    is_html = header.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html"))
    if is_html or not header.startswith(_SIGNATURES.get(suffix, b"")):
        content_type = "a web page" if is_html or b"<html" in header.lower() else "unknown content"
        return f"{content_type} instead of a {suffix} file; it starts with {header[:40]!r}"
    return None


def make_corrupt_file_error(subject: str | Path, reason: object) -> AvgazeError:
    """Return the error for a file that fails its format's integrity checks."""
    actual = f"a corrupt or truncated file ({reason})"
    fix = "replace the file with an intact copy, or delete it and fetch again"
    return CorruptFileError(subject, "an intact file", actual, fix)


@contextmanager
def open_archive(
    path: Path, display_name: str, scratch_directory: Path
) -> Iterator[Iterator[ArchiveEntry]]:
    """Open an archive and yield an iterator over its entries, without macOS metadata files.

    `display_name` names the archive in errors, and its extension selects the format.
    """
    if display_name.endswith(".7z"):
        entries = _iter_seven_zip_entries(path, display_name, scratch_directory)
    elif display_name.endswith(".zip"):
        entries = _iter_zip_entries(path, display_name, scratch_directory)
    else:
        entries = _iter_tar_entries(path, display_name)
    try:
        with closing(entries):
            yield (
                entry
                for raw_entry in entries
                if (entry := _validate_entry(raw_entry, display_name))
            )
    except (*_CORRUPTION_ERRORS, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _CORRUPTION_ERRNOS:
            raise
        raise make_corrupt_file_error(display_name, error) from None


def check_archive(
    path: Path, display_name: str, scratch_directory: Path, is_expected: Callable[[str], object]
) -> str | None:
    """Verify an archive's checksums, and that `is_expected` accepts the name of some entry.

    Return the digest of a zip's or 7z's contents, or None for a tar.gz. Some hosts rebuild a zip or
    7z for each request, so its bytes change while its contents stay the same.
    """
    digests, is_tar = {}, display_name.endswith(".gz")
    with open_archive(path, display_name, scratch_directory) as entries:
        for entry in entries:
            digests[entry.name] = ""
            if not is_tar:
                with entry.open() as file:
                    digests[entry.name] = hashlib.file_digest(file, "sha256").hexdigest()
            elif is_expected(entry.name):  # Decompressing without parsing is much faster.
                with _LimitedGzipFile(path, display_name) as stream:
                    while stream.read(CHUNK_BYTES):
                        pass
                return None
    if not any(map(is_expected, digests)):
        fix = "replace the archive; archives with the same file name may have been mixed up"
        actual = f"the entries {format_list(sorted(digests), 3)}"
        raise AvgazeError(
            display_name, "entries that match the dataset's file patterns", actual, fix
        )
    return hash_json(digests)


def _validate_entry(entry: ArchiveEntry, archive_name: str) -> ArchiveEntry | None:
    name = _normalize_entry_name(archive_name, entry.name)
    link = (
        None
        if entry.link is None
        else _normalize_entry_name(archive_name, entry.link, linked_from=name)
    )
    if "/._" in f"/{name}" or "__MACOSX/" in name:
        return None
    return ArchiveEntry(name, entry.size, entry.open, link)


def _normalize_entry_name(archive_name: str, name: str, linked_from: str | None = None) -> str:
    normalized = posixpath.normpath(name.replace("\\", "/"))
    if normalized.startswith(("/", "../")) or normalized == ".." or normalized[1:3] == ":/":
        actual = f"{linked_from!r}, a link to {name!r}" if linked_from else repr(name)
        fix = "do not extract this archive; get it again from its authors"
        raise AvgazeError(archive_name, "entry paths that stay inside the archive", actual, fix)
    return normalized


def _resolve_link_target(name: str, target: str) -> str:
    return posixpath.join(posixpath.dirname(name), target)


class _BoundedReader(io.RawIOBase):
    """A reader of the next `size` bytes of a stream.

    The overhead of tarfile's own wrapper exceeds the time to read one frame.
    """

    def __init__(self, stream: Any, size: int) -> None:
        self._stream, self._remaining_bytes = stream, size

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= self._remaining_bytes:
            size = self._remaining_bytes
        content: bytes = self._stream.read(size)
        self._remaining_bytes -= size
        return content


class _LimitedGzipFile(igzip.IGzipFile):
    """A gzip reader that limits the decompressed size, which the format does not state up front."""

    def __init__(self, path: Path, display_name: str) -> None:
        super().__init__(path, "rb")  # type: ignore[no-untyped-call]
        self.display_name = display_name
        self.limit = get_expansion_limit(path.stat().st_size)
        self._bytes_read = 0
        self._header_start: int | None = None

    def read_header(self, tar: tarfile.TarFile) -> tarfile.TarInfo | None:
        """Read the next tar header with a size limit, because tarfile buffers long names."""
        self._header_start = self._bytes_read
        member = tar.next()
        self._header_start = None
        return member

    def read(self, size: int | None = -1) -> bytes:
        content = super().read(size)
        self._bytes_read += len(content)
        if self._header_start is not None:
            MAX_SMALL_FILE_BYTES.check_value(
                self.display_name, self._bytes_read - self._header_start
            )
        if self._bytes_read > self.limit.maximum:
            raise self.limit.make_error(self.display_name)
        return content


def _iter_tar_entries(path: Path, display_name: str) -> Generator[ArchiveEntry]:
    byte_count = 0
    with _LimitedGzipFile(path, display_name) as stream, tarfile.TarFile(fileobj=stream) as tar:
        while member := stream.read_header(tar):
            byte_count += member.size + tarfile.BLOCKSIZE
            stream.limit.check_value(display_name, byte_count)
            tar.members.clear()  # type: ignore[attr-defined]
            target = (
                _resolve_link_target(member.name, member.linkname)
                if member.issym()
                else member.linkname
            )
            if member.issparse():
                yield ArchiveEntry(member.name, member.size, partial(tar.extractfile, member))
            elif member.isfile() or target:
                open_member = partial(_BoundedReader, stream, member.size)
                yield ArchiveEntry(member.name, member.size, open_member, target or None)
        # tarfile treats a corrupt header as the end of the archive, and gzip's checksum comes last.
        while trailer := stream.read(CHUNK_BYTES):
            if trailer != bytes(len(trailer)):
                raise tarfile.ReadError("an entry has a corrupt header")


def _iter_zip_entries(
    path: Path, display_name: str, scratch_directory: Path
) -> Generator[ArchiveEntry]:
    with zipfile.ZipFile(path) as archive, ExitStack() as stack:
        members = archive.infolist()
        byte_count = sum(member.file_size for member in members)
        get_expansion_limit(path.stat().st_size).check_value(display_name, byte_count)
        if any(member.flag_bits & 1 for member in members):
            raise NotImplementedError("the archive is password-protected")
        directory = None
        if any(member.compress_type not in _BOUNDED_ZIP_METHODS for member in members):
            extraction = _extract_in_sandbox(
                extract_zip, path, display_name, scratch_directory, byte_count
            )
            directory = stack.enter_context(extraction)
        for index, member in enumerate(members):
            open_member: Callable[[], Any] = partial(archive.open, member)
            if directory:
                open_member = partial((directory / str(index)).open, "rb")
            link = None
            if stat.S_ISLNK(member.external_attr >> 16):
                with open_member() as target:
                    link = _resolve_link_target(
                        member.filename, target.read(4096).decode(errors="replace")
                    )
            if not member.filename.endswith("/"):
                yield ArchiveEntry(member.filename, member.file_size, open_member, link)


def _iter_seven_zip_entries(
    path: Path, display_name: str, scratch_directory: Path
) -> Generator[ArchiveEntry]:
    """Extract a 7z archive to disk and yield its entries.

    py7zr cannot stream. The disk cost is small, because a released 7z holds only one video.
    """
    members = _call_in_sandbox(display_name, list_seven_zip, path)  # The index is compressed too.
    for name, _, is_file in members:
        _normalize_entry_name(display_name, name)
        if not is_file:
            actual, fix = f"the link {name!r}", "get the archive again from its authors"
            raise AvgazeError(display_name, "only regular files and directories", actual, fix)
    byte_count = sum(size for _, size, _ in members)
    get_expansion_limit(path.stat().st_size).check_value(display_name, byte_count)
    with _extract_in_sandbox(
        extract_seven_zip, path, display_name, scratch_directory, byte_count
    ) as directory:
        for name, size, _ in members:
            yield ArchiveEntry(name, size, partial((directory / name).open, "rb"))


@contextmanager
def _extract_in_sandbox(
    extract: Callable[[Path, Path], None],
    path: Path,
    display_name: str,
    scratch_directory: Path,
    byte_count: int,
) -> Iterator[Path]:
    require_free_disk(scratch_directory, byte_count, f"to extract {display_name}")
    with tempfile.TemporaryDirectory(dir=scratch_directory) as directory:
        _call_in_sandbox(display_name, extract, path, Path(directory))
        yield Path(directory)


def _call_in_sandbox[T](
    display_name: str, function: Callable[..., T], path: Path, *arguments: Any
) -> T:
    path.open("rb").close()  # Raises PermissionError, which must not be reported as corruption.
    try:
        return run_in_sandbox(
            display_name, path.stat().st_size, function, path, *arguments, is_streaming=True
        )
    except ParserError as error:
        raise make_corrupt_file_error(display_name, error) from None
