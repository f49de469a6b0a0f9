"""The HTTP client for downloads and streamed shards."""

import os

import httpx

from avgaze.core.errors import AvgazeError
from avgaze.core.versions import get_package_versions

RETRY_DELAYS_S: tuple[float, ...] = (1, 2, 4, 8)
RETRYABLE_STATUSES = {408, 425, 429, 500, 502, 503, 504}


def create_http_client() -> httpx.Client:
    """Return a client that follows redirects and requests uncompressed responses."""
    user_agent = f"avgaze/{get_package_versions('avgaze')['avgaze']}"
    headers = {"Accept-Encoding": "identity", "User-Agent": user_agent}
    timeout = httpx.Timeout(60, connect=15)
    try:
        return httpx.Client(headers=headers, follow_redirects=True, timeout=timeout)
    except OSError as error:  # The ssl module's message omits the path.
        if not (path := os.environ.get("SSL_CERT_FILE")):
            raise
        expected, actual = "a PEM file of certificate authorities", f"{path}: {error.strerror}"
        raise AvgazeError(
            "SSL_CERT_FILE", expected, actual, "correct or unset this environment variable"
        ) from None
