"""Expensive directories that are built once per test run, even across pytest-xdist workers."""

import os
import shutil

from avgaze.filesystem.locks import acquire_lock


def get_run_temp_directory(tmp_path_factory):
    """Return the temporary directory that all workers of this test run share."""
    directory = tmp_path_factory.getbasetemp()
    return directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory


def build_once(tmp_path_factory, name, build):
    """Return the shared directory `name`, calling `build(directory)` if no worker has yet."""
    directory = get_run_temp_directory(tmp_path_factory) / name
    marker = directory.with_suffix(".complete")
    with acquire_lock(directory.with_suffix(".lock"), name, wait=True):
        if not marker.exists():
            shutil.rmtree(directory, ignore_errors=True)  # An earlier attempt may have failed.
            build(directory)
            marker.touch()
    return directory
