"""Byte-level access to gaze files: decompression, size limits and read errors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from isal import igzip, isal_zlib

from avgaze.core.errors import AvgazeError
from avgaze.core.input_limits import MAX_GAZE_ROWS, get_expansion_limit
from avgaze.runtime.sandbox import ParserError

_PREFIX_BYTES = 2**18
# Keyed by the first two bytes of a file, which is how polars detects compression.
_DECOMPRESSORS: dict[bytes, Callable[[Path, str], Any]] = {
    b"\x1f\x8b": igzip.open,
    b"\x28\xb5": lambda path, _mode: pa.input_stream(str(path), "zstd"),
}
_READ_ERRORS: tuple[Any, ...] = (
    EOFError,
    OSError,
    ParserError,
    isal_zlib.error,
    pl.exceptions.PanicException,
    pl.exceptions.PolarsError,
)


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert the errors of the parsing and decompression libraries to an `AvgazeError`."""
    try:
        yield
    except _READ_ERRORS as error:
        message = str(error).strip().partition("\n")[0][:200]
        fix = (
            "if the file is text, save it as CSV UTF-8 and look for an unbalanced quotation mark; "
            "if it is incomplete, copy or export it again"
        )
        raise AvgazeError(path, "a complete, readable table", message, fix) from None


def iter_chunks(path: Path) -> Iterator[bytes]:
    """Yield the file's decompressed content in chunks."""
    with translate_read_errors(path), (_find_decompressor(path) or open)(path, "rb") as stream:
        yield from iter(partial(stream.read, _PREFIX_BYTES), b"")


def _find_decompressor(path: Path) -> Callable[[Path, str], Any] | None:
    with path.open("rb") as file:
        return _DECOMPRESSORS.get(file.read(2))


def read_file_prefix(path: Path) -> bytes:
    """Return the first 256 KiB of the file, decompressed, for format detection."""
    return next(iter_chunks(path), b"")


def decode_prefix(prefix: bytes) -> str:
    """Decode `prefix` as UTF-8, replacing invalid bytes and a truncated last character."""
    return prefix.decode("utf-8-sig", "replace")


def check_size_limits(path: Path) -> None:
    """Enforce the limits on rows and decompressed size before polars allocates memory."""
    size = path.stat().st_size
    if not _find_decompressor(path) and size <= MAX_GAZE_ROWS.maximum:
        return  # An uncompressed file cannot have more lines than bytes.
    byte_limit, byte_count, line_ending_counts = get_expansion_limit(size), 0, np.zeros(2, np.int64)
    for chunk in iter_chunks(path):
        line_ending_counts += [
            np.count_nonzero(np.frombuffer(chunk, np.uint8) == line_ending)
            for line_ending in b"\n\r"
        ]
        if (byte_count := byte_count + len(chunk)) > byte_limit.maximum:
            raise byte_limit.make_error(path)
        if max(line_ending_counts) > MAX_GAZE_ROWS.maximum:
            raise MAX_GAZE_ROWS.make_error(path)
