"""The ingest stage reuses the inventory and gaze that its caller already has."""

from collections import Counter
from functools import partial

import pytest

from avgaze.config.dataset import DatasetSettings
from avgaze.core.executor import run_sequentially
from avgaze.filesystem.hashing import hash_directory
from avgaze.preprocessing.fetch.stage import run_fetch_stage
from avgaze.preprocessing.gaze.registry import read_shared_gaze
from avgaze.preprocessing.ingest import plan
from avgaze.preprocessing.ingest.stage import run_ingest_stage
from avgaze.preprocessing.sources import receipts
from avgaze.preprocessing.sources.inventory import build_inventory
from avgaze.preprocessing.sources.layout import SourceLayout
from avgaze.preprocessing.sources.source import Source
from tests.support.error_fields import expect_error
from tests.support.linked_datasets import write_gaze
from tests.support.replicas import encode_video
from tests.support.workspaces import USER_DECLARATION, create_workspace, run_ingest


@pytest.fixture
def inventory(tmp_path):
    workspace = create_workspace(tmp_path / "workspace", "", lab=USER_DECLARATION)
    directory = workspace.get_raw_directory("lab")
    write_gaze(directory / "gaze.csv", "ann", videos="a")
    (directory / "a.mp4").write_bytes(encode_video(".mp4", 3, (128, 64)))
    return build_inventory(Source.from_workspace(workspace, "lab", None), None, tmp_path)


def ingest_inventory(inventory, gaze):
    source = inventory.source
    run_ingest_stage(
        source,
        DatasetSettings(),
        run_sequentially,
        workers=1,
        fetch=partial(run_fetch_stage, source, None, run_sequentially, inventory=inventory),
        fetch_executor=run_sequentially,
        inventory=inventory,
        gaze=gaze,
    )
    return hash_directory(source.workspace.get_shard_directory("lab"))


def test_ingest_hashes_once_and_does_not_list_or_parse_given_inventory(inventory):
    hash_counts, hash_file = Counter(), receipts.hash_file

    def count_and_hash(path):
        hash_counts[path.name] += 1
        return hash_file(path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(receipts, "hash_file", count_and_hash)
        gaze = read_shared_gaze(inventory)
        patch.delattr(plan, "read_shared_gaze")
        patch.delattr(SourceLayout, "find_files")
        digests = ingest_inventory(inventory, gaze)
        assert hash_counts == {"a.mp4": 1, "gaze.csv": 1}
        ingest_inventory(inventory, gaze)  # This time the receipt is current.
        assert hash_counts == {"a.mp4": 1, "gaze.csv": 1}
    assert hash_directory(run_ingest(inventory.source.workspace, "lab").directory) == digests


@pytest.mark.parametrize("name", ["gaze.csv", "a.mp4"])
def test_ingest_rejects_file_changed_between_parsing_and_hashing(inventory, name):
    gaze, path = read_shared_gaze(inventory), inventory.source.raw_directory / name
    path.write_bytes(path.read_bytes() + b"\n")
    with expect_error(subject=f"{name}$", actual="changed during this run"):
        ingest_inventory(inventory, gaze)
    assert not inventory.source.workspace.get_shard_directory("lab").exists()
