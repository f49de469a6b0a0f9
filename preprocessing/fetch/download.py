"""Downloading of one file, with mirrors, resumption, and retries with back-off."""

import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import IO

import httpx

from avgaze.core.errors import LINE_BREAK, AvgazeError, CorruptFileError
from avgaze.core.http_client import RETRY_DELAYS_S, RETRYABLE_STATUSES, create_http_client
from avgaze.core.progress import ProgressCallback, log_status
from avgaze.core.redaction import redact_url
from avgaze.core.tls_errors import describe_certificate_error, get_certificate_fix
from avgaze.filesystem.atomic import flush_to_disk, remove_path, require_free_disk
from avgaze.filesystem.disk_errors import translate_disk_errors
from avgaze.filesystem.locks import acquire_lock
from avgaze.preprocessing.sources.archives import describe_type_mismatch

_MAX_RETRY_DELAY_S = 60
# A resumed transfer requests this many bytes again, to detect that the file changed on the server.
_OVERLAP_BYTES = 2**16
_HEADER_BYTES = 512


class _TransferError(Exception):
    def __init__(self, reason: str, *, is_retryable: bool, retry_after_s: float = 0) -> None:
        super().__init__(reason)
        self.is_retryable, self.retry_after_s = is_retryable, retry_after_s


class _CertificateError(_TransferError):
    pass


def _get_sidecar_path(target: Path, suffix: str) -> Path:
    return target.parent / ".downloads" / f"{target.name}.{suffix}"


def _get_file_size(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def fetch_remaining_byte_count(urls: Sequence[str], target: Path) -> int:
    """Return the number of bytes of `target` left to download, or 0 if no server reports a size."""
    with create_http_client() as client:
        for url in urls:
            with suppress(httpx.HTTPError, httpx.InvalidURL, KeyError, ValueError):
                size = int(client.head(url).raise_for_status().headers["Content-Length"])
                return max(0, size - _get_file_size(_get_sidecar_path(target, "partial")))
    return 0


def download_with_retries(
    urls: Sequence[str],
    target: Path,
    *,
    check_file: Callable[[Path], object],
    fix: str,
    on_progress: ProgressCallback,
    retry_rejected: bool = False,
) -> None:
    """Download `target` from the first of `urls` that serves a valid file.

    The file is moved to `target` only if `check_file` raises no AvgazeError. After a failure, the
    received bytes stay on disk so that the next call can resume. `fix` tells the user how to get
    the file manually. With `retry_rejected`, a previously rejected download is checked again before
    any transfer.
    """
    partial_path = _get_sidecar_path(target, "partial")
    rejected_path = _get_sidecar_path(target, "rejected")
    failures: dict[str, Exception] = {}

    def accept_file(path: Path) -> None:
        check_file(path)
        flush_to_disk(path)
        remove_path(rejected_path if path == partial_path else partial_path)
        path.replace(target)

    # Several datasets of one source may download the same file concurrently.
    lock = acquire_lock(_get_sidecar_path(target, "lock"), target.name, wait=True)
    with lock, translate_disk_errors(target.parent), create_http_client() as client:
        if target.exists():
            return
        if retry_rejected and rejected_path.exists():
            with suppress(AvgazeError):
                return accept_file(rejected_path)
        for url in _iter_attempts(urls, failures, partial_path):
            is_resumed = bool(_get_file_size(partial_path))
            try:
                has_known_size = _stream_to_file(
                    client, url, target.name, partial_path, on_progress
                )
            except _TransferError as error:
                failures[url] = error
                continue
            try:
                return accept_file(partial_path)
            except AvgazeError as error:
                if isinstance(error, CorruptFileError) and not has_known_size:
                    reason = f"corrupt, or truncated after {_get_file_size(partial_path):,} bytes"
                    failures[url] = _TransferError(reason, is_retryable=True)
                    continue
                partial_path.replace(rejected_path)
                if is_resumed:  # The earlier bytes may be corrupt rather than the server's file.
                    failures[url] = _TransferError("corrupt after resuming", is_retryable=True)
                    continue
                error.add_note(f"The download from {redact_url(url)} is kept as {rejected_path}.")
                failures[url] = error
    for failure in failures.values():
        if isinstance(failure, AvgazeError):
            raise failure
    actual = LINE_BREAK.join(f"{redact_url(url)}: {error}" for url, error in failures.items())
    partial_size = _get_file_size(partial_path)
    resume_note = f"; the {partial_size:,} bytes received so far are kept" if partial_size else ""
    fixes = {
        get_certificate_fix() if isinstance(error, _CertificateError) else "try again later"
        for error in failures.values()
    }
    raise AvgazeError(
        target,
        "a successful download",
        actual,
        f"{'; or '.join(sorted(fixes))}{resume_note}. Or {fix}",
    )


def _iter_attempts(
    urls: Sequence[str], failures: dict[str, Exception], partial_path: Path
) -> Iterator[str]:
    """Yield `urls`, then repeatedly those whose entry in `failures` is retryable.

    The back-off delays start again after each round that made progress.
    """
    max_size, delays = _get_file_size(partial_path), iter(RETRY_DELAYS_S)
    while True:
        yield from urls
        retryable = {
            url: error
            for url, error in failures.items()
            if isinstance(error, _TransferError) and error.is_retryable
        }
        if _get_file_size(partial_path) > max_size:
            max_size, delays = _get_file_size(partial_path), iter(RETRY_DELAYS_S)
        if not retryable or (delay_s := next(delays, None)) is None:
            return
        urls = list(retryable)
        delay_s = max(delay_s, min(error.retry_after_s for error in retryable.values()))
        log_status(f"{redact_url(urls[0])}: {retryable[urls[0]]}; trying again in {delay_s:g} s")
        time.sleep(delay_s)


def _stream_to_file(
    client: httpx.Client, url: str, name: str, partial_path: Path, on_progress: ProgressCallback
) -> bool:
    """Append the rest of `url` to `partial_path`, and return whether the server sent a size.

    Without a size, truncation cannot be detected here.
    """
    start = max(0, _get_file_size(partial_path) - _OVERLAP_BYTES)
    try:
        with client.stream(
            "GET", url, headers={"Range": f"bytes={start}-"} if start else {}
        ) as response:
            start, size = _parse_response_range(response, start, partial_path)
            require_free_disk(
                partial_path.parent,
                (size or 0) - _get_file_size(partial_path),
                f"to download {name}",
            )
            chunks = response.iter_raw() if start else _check_file_type(name, response.iter_raw())
            partial_path.touch()
            with partial_path.open("r+b") as file:
                _write_chunks(file, start, chunks, on_progress)
    except httpx.InvalidURL:  # Its message can quote part of a password.
        raise _TransferError("not a valid URL", is_retryable=False) from None
    except (httpx.UnsupportedProtocol, httpx.TooManyRedirects) as error:
        raise _TransferError(str(error), is_retryable=False) from None
    except httpx.HTTPError as error:
        if rejection := describe_certificate_error(error):
            raise _CertificateError(rejection, is_retryable=False) from None
        is_interrupted = isinstance(
            error, httpx.RemoteProtocolError | httpx.ReadError | httpx.ReadTimeout
        )
        reason = (
            f"interrupted after {_get_file_size(partial_path):,} bytes"
            if is_interrupted
            else "no connection"
        )
        raise _TransferError(
            f"{reason} ({error or type(error).__name__})", is_retryable=True
        ) from None
    if size is not None and _get_file_size(partial_path) != size:
        raise _TransferError(
            f"interrupted after {_get_file_size(partial_path):,} of {size:,} bytes",
            is_retryable=True,
        )
    return size is not None


def _parse_response_range(
    response: httpx.Response, requested_start: int, partial_path: Path
) -> tuple[int, int | None]:
    """Return the file offset at which `response` starts, and the file's size if it is given."""
    if response.status_code == httpx.codes.OK:  # Also from a server that ignores Range.
        length = response.headers.get("Content-Length", "")
        return 0, int(length) if length.isdigit() else None
    content_range = re.fullmatch(
        r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("Content-Range", "")
    )
    if (
        response.status_code == httpx.codes.PARTIAL_CONTENT
        and content_range
        and int(content_range[1]) <= requested_start
    ):
        return int(content_range[1]), int(content_range[2]) if content_range[2].isdigit() else None
    if response.status_code == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE and requested_start:
        remove_path(partial_path)
        raise _TransferError("the file has changed on the server", is_retryable=True)
    retry_after = response.headers.get("Retry-After", "")
    raise _TransferError(
        f"HTTP {response.status_code} {response.reason_phrase}",
        is_retryable=response.status_code in RETRYABLE_STATUSES,
        retry_after_s=min(int(retry_after), _MAX_RETRY_DELAY_S) if retry_after.isdigit() else 0,
    )


def _check_file_type(name: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
    header = b""
    while len(header) < _HEADER_BYTES and (chunk := next(chunks, None)) is not None:
        header += chunk
    if mismatch := describe_type_mismatch(name, header[:_HEADER_BYTES]):
        raise _TransferError(mismatch, is_retryable=False)
    return chain([header], chunks)


def _write_chunks(
    file: IO[bytes], start: int, chunks: Iterator[bytes], on_progress: ProgressCallback
) -> None:
    """Write `chunks` from offset `start`, keeping the existing bytes as long as they match."""
    existing_size, offset = os.fstat(file.fileno()).st_size, start
    for chunk in chunks:
        existing = (
            os.pread(file.fileno(), min(len(chunk), existing_size - offset), offset)
            if offset < existing_size
            else b""
        )
        if not chunk.startswith(existing):
            existing_size = 0 if start else offset
            file.truncate(existing_size)
            if start:
                raise _TransferError("the file has changed on the server", is_retryable=True)
            existing = b""
        file.seek(offset + len(existing))
        on_progress(file.write(chunk[len(existing) :]))
        offset += len(chunk)
    file.truncate(offset)
