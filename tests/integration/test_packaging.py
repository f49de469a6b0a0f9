import shutil
import sys
import zipfile
from pathlib import Path

from tests.support.workspaces import create_workspace, run_command

CHECKOUT = Path(__file__).parents[2]
SOURCE_DIRECTORIES = ("avgaze", "flows", "preprocessing", "training")


def test_wheel_contains_every_source_file_under_avgaze(tmp_path):
    for directory in SOURCE_DIRECTORIES:
        ignored = shutil.ignore_patterns("__pycache__", ".*")
        shutil.copytree(CHECKOUT / directory, tmp_path / directory, symlinks=True, ignore=ignored)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / file, tmp_path)
    files = (
        path
        for directory in SOURCE_DIRECTORIES
        for path in (tmp_path / directory).rglob("*")
        if path.is_file()
    )
    expected = {f"avgaze/{str(f.relative_to(tmp_path)).removeprefix('avgaze/')}" for f in files}

    # The declarations of the checkout's workspace are the user's, and must not be packaged.
    create_workspace(tmp_path, "", lab="source: lab")
    run_command(
        tmp_path, sys.executable, "-c", "import setuptools.build_meta as b; b.build_wheel('dist')"
    )

    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
