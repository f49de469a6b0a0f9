"""The workspace that the tests of the report and its exports share."""

import shutil
from functools import partial

import pytest

from avgaze.core.workspace import Workspace
from tests.support.reports import build_reported_workspace
from tests.support.shared_fixtures import build_once


@pytest.fixture(scope="session")
def reported_workspace(ingested_once, tmp_path_factory):
    build = partial(build_reported_workspace, tiny=ingested_once)
    return Workspace(build_once(tmp_path_factory, "report", build))


@pytest.fixture
def editable_workspace(reported_workspace, tmp_path):
    return Workspace(shutil.copytree(reported_workspace.root, tmp_path / "copy", symlinks=True))
