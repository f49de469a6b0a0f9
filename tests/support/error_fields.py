"""Assertions on the attributes of an `AvgazeError`."""

import re
from contextlib import contextmanager

import pytest

from avgaze.core.errors import AvgazeError


@contextmanager
def expect_error(**patterns):
    """Require an `AvgazeError` in whose named attributes the regular expressions are found."""
    with pytest.raises(AvgazeError) as raised:
        yield raised
    for attribute, pattern in patterns.items():
        assert re.search(pattern, getattr(raised.value, attribute)), f"{attribute}: {raised.value}"
