"""Detection of changed code, whether `dvc.lock` lists package directories or `.py` files."""

import hashlib

import pytest

from avgaze.artifacts.dvc_files import compute_directory_md5
from avgaze.verification import dependencies
from avgaze.verification.dependencies import DependencyCheck
from avgaze.verification.dvc_lock import DvcLock

SOURCE = b"RATE = 1\n"
FILE_MD5 = hashlib.md5(SOURCE).hexdigest()
LOCKED_DEPS = {
    "code/models": compute_directory_md5({"layers.py": FILE_MD5}),
    "code/models/layers.py": FILE_MD5,
}


@pytest.fixture
def package(tmp_path, monkeypatch):
    directory = tmp_path / "installed" / "models"
    (directory / "__pycache__").mkdir(parents=True)
    (directory / "__pycache__" / "layers.pyc").write_bytes(b"bytecode")
    (directory / "layers.py").write_bytes(SOURCE)
    monkeypatch.setattr(dependencies, "PACKAGE_DIRECTORY", directory.parent)
    return directory


def list_changed_deps(workspace):
    check = DependencyCheck(workspace, DvcLock(workspace))
    assert all(check.is_code(dep, md5) for dep, md5 in LOCKED_DEPS.items())
    return [dep for dep, md5 in LOCKED_DEPS.items() if check.is_changed(dep, md5, 1)]


def test_dependency_check_ignores_bytecode_without_importing_dvc(workspace, package, monkeypatch):
    monkeypatch.delattr(DvcLock, "list_watched_files")
    assert list_changed_deps(workspace) == []


def test_dependency_check_detects_an_edited_module(workspace, package):
    (package / "layers.py").write_text("RATE = 2\n")
    assert list_changed_deps(workspace) == list(LOCKED_DEPS)


def test_dependency_check_detects_a_moved_package(workspace, package):
    package.rename(package.with_name("networks"))
    assert list_changed_deps(workspace) == list(LOCKED_DEPS)
