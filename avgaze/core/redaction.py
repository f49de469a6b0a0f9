"""Removing credentials from URLs before they are stored or printed."""

import re
from typing import Any

_URL_PATTERN = re.compile(r"[a-z][a-z0-9+]{1,9}://\S*[^\s.,:;)'\"`]", re.IGNORECASE)
# The first alternative matches a password that contains a slash.
_USERINFO_PATTERN = re.compile(r"(?<=://)(?:[^/:]*:(?!\d+/).*|[^/]*)@")


def strip_userinfo(url: str) -> str:
    """Return `url` without its user name and password."""
    return _USERINFO_PATTERN.sub("", url)


def redact_url(url: str) -> str:
    """Return `url` without its user, password, fragment or query, which may hold a signed token."""
    return re.sub(r"[?#].*", "", strip_userinfo(url))


def redact_credentials(value: Any) -> Any:
    """Redact every URL in a string or in nested dicts, lists and tuples.

    Within longer text, a query without `=` is kept, because share links have the form `host/?name`.
    """
    if isinstance(value, dict):
        return {key: redact_credentials(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(redact_credentials, value))
    if not isinstance(value, str) or "://" not in value:
        return value
    return _URL_PATTERN.sub(
        lambda url: (redact_url if url[0] == value or "=" in url[0] else strip_userinfo)(url[0]),
        value,
    )
