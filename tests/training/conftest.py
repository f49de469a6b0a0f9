import pytest

from tests.support.models import lower_scoring_resolution


@pytest.fixture
def low_resolution_scoring(monkeypatch):
    lower_scoring_resolution(monkeypatch)
