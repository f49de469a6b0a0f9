"""Credentials in URLs are never stored or printed."""

import pytest

from avgaze.core.errors import AvgazeError
from avgaze.core.redaction import redact_credentials


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:secret@lab.example/a.zip", "https://lab.example/a.zip"),
        ("https://secret@lab.example:8080/a@2x.zip", "https://lab.example:8080/a@2x.zip"),
        ("https://me:se@cr/e#t@lab.example/a.zip", "https://lab.example/a.zip"),
        ("https://lab.example/a.zip?secret", "https://lab.example/a.zip"),
        ("from http://lab.example/a?sig=secret, or not.", "from http://lab.example/a, or not."),
        ("from http://www.mediafire.com/?mpu3ot0m2o384", None),
        ("write to me@lab.example about https://lab.example/@me", None),
    ],
)
def test_redaction_removes_credentials_from_values_and_errors(text, expected):
    assert redact_credentials({"urls": (text,)}) == {"urls": [expected or text]}
    assert AvgazeError("file", "a download", text, "retry").actual == (expected or text)
