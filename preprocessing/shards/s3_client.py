"""Whole and ranged reads of S3 objects, safe in threads and forked workers.

s3fs is not used, because its file systems fail after a fork and its block cache sends one request
per block, which doubles the requests for shuffled clips.
"""

import os
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

from cachetools import LRUCache

from avgaze.core.errors import AvgazeError
from avgaze.core.redaction import strip_userinfo
from avgaze.core.tls_errors import describe_certificate_error, get_certificate_fix

BACKOFF_DELAYS_S = (0.1, 1, 2, 4, 8)
# About ten frames: consecutive clips share a request, and a single clip wastes little.
_BLOCK_BYTES = 2**18
_MAX_CACHED_BLOCKS = 128
_TIMEOUTS_S = {"connect_timeout": 5, "read_timeout": 30}
# botocore's names for the options of a DVC remote.
_CLIENT_OPTIONS = {
    "endpointurl": "endpoint_url",
    "region": "region_name",
    "access_key_id": "aws_access_key_id",
    "secret_access_key": "aws_secret_access_key",
    "session_token": "aws_session_token",
    "use_ssl": "use_ssl",
    "ssl_verify": "verify",
}
_SESSION_OPTIONS = {
    "profile": "profile",
    "credentialpath": "credentials_file",
    "configpath": "config_file",
}
_CREDENTIALS_FIX = (
    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or set the remote's credentials with "
    "`dvc remote modify --local`"
)


class _S3Connection(NamedTuple):
    client: Any
    blocks: LRUCache[tuple[str, int], bytes]
    lock: Lock


class S3Bucket:
    """The objects under `url`, which has the form `s3://bucket/prefix`.

    `options` are those of a DVC remote. `missing_object_fix` tells the user how to upload a missing
    object.
    """

    def __init__(self, url: str, options: Mapping[str, str], missing_object_fix: str) -> None:
        if strip_userinfo(url) != url:
            expected, actual = "s3://bucket/prefix", "credentials in the URL"
            raise AvgazeError(strip_userinfo(url), expected, actual, _CREDENTIALS_FIX)
        self.url = url.rstrip("/")
        self._options = options
        self.missing_object_fix = missing_object_fix
        self._connections: dict[int, _S3Connection] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connections": {}}

    @property
    def _connection(self) -> _S3Connection:
        """This process's connection. A forked child must not use its parent's sockets or lock."""
        if (pid := os.getpid()) not in self._connections:
            client = _create_client(self._options)
            self._connections[pid] = _S3Connection(client, LRUCache(_MAX_CACHED_BLOCKS), Lock())
        return self._connections[pid]

    def download_object(self, key: str, target: Path, subject: Path) -> None:
        """Download the object `key` to `target`. Errors name `subject`."""

        def save_body(body: Any) -> None:
            with target.open("wb") as file:
                shutil.copyfileobj(body, file, 2**20)

        self._get_object(key, subject, save_body)

    def read_range(self, key: str, offset: int, size: int, subject: Path) -> bytes:
        """Return `size` bytes from `offset`, or fewer if the object ends sooner.

        Recently read blocks are cached, and the rest are fetched with one request.
        """
        block_indices = range(offset // _BLOCK_BYTES, (offset + size - 1) // _BLOCK_BYTES + 1)
        blocks: dict[int, bytes] = {}
        if connection := self._connections.get(os.getpid()):
            with connection.lock:
                cached_blocks = connection.blocks
                blocks = {
                    index: cached_blocks[key, index]
                    for index in block_indices
                    if (key, index) in cached_blocks
                }
        if missing := [index for index in block_indices if index not in blocks]:
            range_header = (
                f"bytes={missing[0] * _BLOCK_BYTES}-{(missing[-1] + 1) * _BLOCK_BYTES - 1}"
            )
            content = (
                self._get_object(key, subject, lambda body: body.read(), Range=range_header) or b""
            )
            with self._connection.lock:
                for index in missing:
                    start = (index - missing[0]) * _BLOCK_BYTES
                    blocks[index] = content[start : start + _BLOCK_BYTES]
                    self._connection.blocks[key, index] = blocks[index]
        return b"".join(blocks[index] for index in block_indices)[offset % _BLOCK_BYTES :][:size]

    def _get_object[T](
        self, key: str, subject: Path, consume_body: Callable[[Any], T], **request: str
    ) -> T | None:
        """Return `consume_body` applied to the response, or None for a range past the end.

        Transient errors are retried. Errors never quote the server's message, which may contain an
        access key.
        """
        try:
            import botocore.exceptions as errors
            from urllib3.exceptions import SSLError
        except ImportError:
            fix = "install avgaze's extra `s3`, or run `dvc pull`"
            raise AvgazeError(
                self.url, "the package botocore", "it is not installed", fix
            ) from None
        bucket, _, path = f"{self.url}/{key}".removeprefix("s3://").partition("/")
        location = f"{subject}, read from {self.url}/{key}"
        for delay_s in (0, *BACKOFF_DELAYS_S):
            time.sleep(delay_s)
            try:
                response = self._connection.client.get_object(Bucket=bucket, Key=path, **request)
                with response["Body"]:
                    return consume_body(response["Body"])
            except errors.ClientError as error:
                status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                actual = f"HTTP {status}, {error.response['Error'].get('Code')}"
                if status == 416:
                    return None
                if status == 404:
                    raise AvgazeError(
                        location, "an existing object", actual, self.missing_object_fix
                    ) from None
                if status < 500 and status not in (408, 429):
                    raise AvgazeError(
                        location, "permission to read the object", actual, _CREDENTIALS_FIX
                    ) from None
            except (
                errors.ConnectionError,
                errors.HTTPClientError,
                errors.IncompleteReadError,
                SSLError,  # botocore does not wrap it when it occurs in the response body.
            ) as error:
                if rejection := describe_certificate_error(error):
                    fix = get_certificate_fix("AWS_CA_BUNDLE, or the remote's `ssl_verify`,")
                    raise AvgazeError(location, "a successful download", rejection, fix) from None
                actual = type(error).__name__
            except (errors.BotoCoreError, ValueError) as error:
                expected = "credentials, and a valid bucket, endpoint and profile"
                raise AvgazeError(
                    location, expected, type(error).__name__, _CREDENTIALS_FIX
                ) from None
        raise AvgazeError(
            location,
            f"a response from {self._connection.client.meta.endpoint_url}",
            f"{actual}, after {len(BACKOFF_DELAYS_S) + 1} attempts",
            "check the server and the network, then run the command again",
        )


def _create_client(options: Mapping[str, str]) -> Any:
    import botocore.config
    import botocore.session

    session = botocore.session.Session()
    for option in options.keys() & _SESSION_OPTIONS:
        session.set_config_variable(_SESSION_OPTIONS[option], options[option])
    typed_options: dict[str, Any] = {
        option: {"true": True, "false": False}.get(text.lower(), text)
        for option, text in options.items()
    }
    config = botocore.config.Config(
        **{option: int(options.get(option, default)) for option, default in _TIMEOUTS_S.items()},
        retries={"total_max_attempts": 1},  # `_get_object` also retries truncated bodies.
        # Some servers send the checksum of the whole object with a range.
        response_checksum_validation="when_required",
        signature_version=botocore.UNSIGNED if typed_options.get("allow_anonymous_login") else None,
    )
    client_options = {
        name: typed_options[option]
        for option, name in _CLIENT_OPTIONS.items()
        if option in typed_options
    }
    return session.create_client("s3", config=config, **client_options)
