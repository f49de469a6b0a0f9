import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.support.file_server import FileServer
from tests.support.workspaces import create_workspace, make_tiny_workspace

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """Disable analytics, and isolate tests from the developer's servers, sources and settings."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        cleared_prefixes = ("PREFECT_", "AVGAZE_", "AWS_", "GIT_", "HF_")
        for name in [name for name in os.environ if name.startswith(cleared_prefixes)]:
            patch.delenv(name)
        for name, value in {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "AVGAZE_OFFLINE": "1",
            "AWS_CONFIG_FILE": home / "aws",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_SHARED_CREDENTIALS_FILE": home / "aws",
            "DO_NOT_TRACK": "1",
            "DVC_GLOBAL_CONFIG_DIR": home / "dvc-settings",
            "DVC_NO_ANALYTICS": "1",
            "DVC_SITE_CACHE_DIR": home / "dvc",
            "HF_HUB_OFFLINE": "1",
            "HF_HOME": home / "huggingface",
            "PREFECT_HOME": home / "prefect",
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "GIT_CONFIG_GLOBAL": home / "gitconfig",
        }.items():
            patch.setenv(name, str(value))
        (home / "gitconfig").write_text("[user]\nname = test\nemail = test@example.invalid\n")
        yield


@pytest.fixture(autouse=True)
def restore_denormals():
    """Undo training's flush-to-zero mode, under which Hypothesis does not run."""
    yield
    torch.set_flush_denormal(False)


@pytest.fixture(scope="session")
def ingested_once(tmp_path_factory):
    return make_tiny_workspace(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def ingested(ingested_once, tmp_path):
    """A private copy of a workspace with the shards and optical flow of `TINY_PARAMS`."""
    ignore = shutil.ignore_patterns("*.frames")  # Other tests fill the frame cache.
    shutil.copytree(ingested_once.root, tmp_path / "workspace", ignore=ignore)
    return type(ingested_once)(tmp_path / "workspace")


@pytest.fixture
def workspace(tmp_path):
    return create_workspace(tmp_path / "workspace", "")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback mirror that serves `server.directory`. Retries in this process have no delay."""
    monkeypatch.setattr("avgaze.preprocessing.fetch.download.RETRY_DELAYS_S", (0, 0))
    with FileServer(tmp_path / "mirror") as server:
        monkeypatch.setenv("AVGAZE_MIRRORS", server.url)
        yield server


@pytest.fixture(scope="session")
def real_data():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not (directory / "mufvet").is_dir():
        pytest.skip("the real recordings are not in ../shared/data")
    return directory


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in ("integration", "fault_injection"):
            item.add_marker(pytest.mark.slow)
