"""Corrupt task results and shards are detected and recomputed."""

import json
import os
import shutil

import pytest

from avgaze.artifacts.task_cache import TaskCache
from avgaze.config.params import load_params
from avgaze.core.errors import AvgazeError
from avgaze.filesystem.atomic import write_text
from avgaze.filesystem.hashing import hash_directory, hash_file
from avgaze.guards.shard_integrity import guard_shards
from avgaze.workspace_ops.initialization import DVC_CONFIG
from tests.support.workspaces import invoke_command, replace_text, run_command, run_ingest


def flip_bit(path, offset=3000):
    """Flip one bit in place, so that every hard link to the file is corrupted."""
    path.chmod((mode := path.stat().st_mode) | 0o200)
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)
    path.chmod(mode)


@pytest.mark.parametrize(
    "corruption", ["result", "digests", "empty", "list", "bit flip", "missing file", "entry"]
)
def test_task_cache_recomputes_corrupt_result(tmp_path, corruption):
    def write_result(directory):
        (directory / "a.tar").write_bytes(bytes(4000))
        return {"frames": 40}

    cache = TaskCache(tmp_path)
    first = cache.get_or_compute("key", write_result)
    assert cache.get_or_compute("key", write_result).is_reused
    record = first.directory.with_name("record.json")
    match corruption:
        case "result":
            replace_text(record, ": 40", ": 41")
        case "digests":
            record.write_text(json.dumps(json.loads(record.read_text()) | {"digests": {}}))
        case "empty":
            record.write_text("")
        case "list":
            record.write_text("[]")
        case "bit flip":
            flip_bit(first.directory / "a.tar")
        case "missing file":
            (first.directory / "a.tar").unlink()
        case "entry":
            shutil.rmtree(record.parent)
            record.parent.touch()
    assert cache.get_or_compute("key", write_result) == first


def test_corrupt_shard_is_rejected_then_repaired_in_dvc_cache(ingested):
    root, shards = ingested.root, ingested.get_shard_directory("tiny")
    write_text(root / ".dvc" / "config", DVC_CONFIG.replace("[core]", "[core]\n    no_scm = true"))
    run_command(root, "dvc", "add", shards)
    before, cached = hash_directory(shards), hash_directory(root / ".dvc" / "cache")
    with guard_shards(ingested, ["tiny"]):
        flip_bit(shard := shards / "scene001-0000.tar")
    assert hash_directory(root / ".dvc" / "cache") != cached
    for command in ("train heard", "evaluate heard", "optical-flow tiny", "check tiny"):
        with pytest.raises(AvgazeError) as caught:
            invoke_command(ingested, command)
        assert caught.value.subject == str(shard)
        assert before[shard.name][:8] in caught.value.expected
        assert hash_file(shard)[:8] in caught.value.actual
        assert "avgaze ingest tiny" in caught.value.fix
    run_ingest(ingested, "tiny", load_params(ingested).datasets["tiny"])
    run_command(root, "dvc", "add", shards)
    assert (hash_directory(shards), hash_directory(root / ".dvc" / "cache")) == (before, cached)
