"""Sequential reads of a stored dataset's files from an HTTP server."""

import tempfile
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import override
from urllib.parse import quote

import httpx

from avgaze.artifacts.manifest import MANIFEST_NAME, has_valid_checksum
from avgaze.core.errors import AvgazeError
from avgaze.core.http_client import RETRY_DELAYS_S, RETRYABLE_STATUSES, create_http_client
from avgaze.core.redaction import redact_url
from avgaze.core.tls_errors import describe_certificate_error, get_certificate_fix
from avgaze.preprocessing.shards.local_storage import EXPECTED_FILE, MODIFIED_FILE, ShardStorage


class HttpStorage(ShardStorage):
    """The files of `directory` in the copy of a workspace's `data/` at `base_url`."""

    def __init__(self, base_url: str, directory: Path, producer_command: str) -> None:
        super().__init__(directory, producer_command)
        self._base_url = base_url

    def _get_url(self, name: str) -> str:
        base, separator, query = self._base_url.partition("?")
        path = quote("/".join([*self.directory.parts[-2:], name]))
        return f"{base.rstrip('/')}/{path}{separator}{query}"

    @override
    @contextmanager
    def open_local_copy(self, name: str) -> Iterator[Path]:
        with tempfile.NamedTemporaryFile() as file:
            file.writelines(self.iter_chunks(name))
            file.flush()
            path = Path(file.name)
            if name == MANIFEST_NAME and not has_valid_checksum(path.read_bytes()):
                raise self.make_corrupt_file_error(name, "a manifest with an invalid checksum")
            yield path

    @override
    def read_range(self, name: str, offset: int, size: int) -> bytes:
        raise NotImplementedError("many servers ignore Range, so files are only read sequentially")

    @override
    def iter_chunks(self, name: str) -> Generator[bytes]:
        """Yield the file's bytes, resuming after the disconnects that slow readers often cause."""
        url, offset, delays = self._get_url(name), 0, iter(RETRY_DELAYS_S)
        with create_http_client() as client:
            while True:
                try:
                    for chunk in _stream_from_offset(client, url, offset):
                        offset, delays = offset + len(chunk), iter(RETRY_DELAYS_S)
                        yield chunk
                    return
                except httpx.HTTPStatusError as error:
                    status = error.response.status_code
                    actual, is_retryable = f"HTTP {status}", status in RETRYABLE_STATUSES
                except httpx.HTTPError as error:
                    if rejection := describe_certificate_error(error):
                        fix = get_certificate_fix()
                        raise AvgazeError(
                            redact_url(url), "a successful download", rejection, fix
                        ) from None
                    actual, is_retryable = f"{type(error).__name__}: {error}", True
                except httpx.InvalidURL:  # Its message can quote part of a password.
                    actual, is_retryable = "an invalid URL", False
                if not is_retryable or (delay_s := next(delays, None)) is None:
                    fix = "check that `source` is the URL of a copy of the workspace's data/"
                    raise AvgazeError(redact_url(url), "a successful download", actual, fix)
                time.sleep(delay_s)

    @override
    def make_corrupt_file_error(self, name: str, actual: str = MODIFIED_FILE) -> AvgazeError:
        url = redact_url(self._get_url(name))
        return AvgazeError(url, EXPECTED_FILE, actual, "copy the file to the server again")


def _stream_from_offset(client: httpx.Client, url: str, offset: int) -> Iterator[bytes]:
    headers = {"Range": f"bytes={offset}-"} if offset else {}
    with client.stream("GET", url, headers=headers) as response:
        response.raise_for_status()
        # A server that ignores Range starts again at byte 0.
        skip_count = 0 if response.status_code == httpx.codes.PARTIAL_CONTENT else offset
        for chunk in response.iter_raw():
            if len(chunk) > skip_count:
                yield chunk[skip_count:]
            skip_count = max(0, skip_count - len(chunk))
