"""Atomic writes never lose the old output or expose a partial one."""

import os

import pytest

from avgaze.core.errors import AvgazeError
from avgaze.filesystem.atomic import write_atomically, write_group_atomically, write_text
from avgaze.filesystem.hashing import hash_directory


def test_atomic_write_restores_directory_after_kill_between_renames(tmp_path):
    write_text(tmp_path / ".shards.replaced" / "a", "old")
    write_text(tmp_path / ".shards.partial" / "a", "new")
    with pytest.raises(KeyError), write_atomically(tmp_path / "shards"):
        raise KeyError
    assert [*hash_directory(tmp_path)] == ["shards/a"]
    assert (tmp_path / "shards" / "a").read_text() == "old"


def test_atomic_write_does_not_replace_directory_with_file(tmp_path):
    write_text(tmp_path / "flows" / "a", "old")
    with pytest.raises(AvgazeError) as caught:
        write_text(tmp_path / "flows", "new")
    assert caught.value.actual == "a directory"
    assert [*hash_directory(tmp_path)] == ["flows/a"]


def test_group_write_flushes_files_before_renaming(tmp_path, monkeypatch):
    flushed, fsync = set(), os.fsync

    def record_fsync(descriptor):
        flushed.add((os.fstat(descriptor).st_ino, (tmp_path / "out").exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_fsync)
    with write_group_atomically(tmp_path / "out") as partial:
        (partial / "out").write_text("a")
    assert flushed >= {((tmp_path / "out").stat().st_ino, False), (tmp_path.stat().st_ino, True)}
