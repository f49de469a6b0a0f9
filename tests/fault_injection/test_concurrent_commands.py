"""Commands that run at the same time either share a resource or report the conflict."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from avgaze.artifacts.stage_context import acquire_stage_read_locks
from avgaze.config.params import load_params
from avgaze.filesystem import locks
from avgaze.filesystem.hashing import hash_directory
from avgaze.filesystem.locks import LockBusyError, acquire_lock
from avgaze.pipeline.sync import edit_settings
from avgaze.preprocessing.fetch.pins import PinStore
from avgaze.workspace_ops.registration import add_params_entries
from tests.support.workspaces import invoke_command


@pytest.fixture(autouse=True)
def disable_lock_timeout(monkeypatch):
    monkeypatch.setattr(locks, "LOCK_TIMEOUT_S", 0)


@pytest.mark.parametrize(
    ("locked_stage", "commands"),
    [
        ("ingest-tiny", "ingest tiny, optical-flow tiny, train heard, evaluate heard, check tiny"),
        ("ingest-tiny", "preview tiny scene001, score tiny --predictions . --out a.json"),
        ("fetch-tiny", "fetch tiny, ingest tiny"),
        ("optical-flow-tiny", "optical-flow tiny, train moved"),
        ("train-heard-fold-1", "train heard, evaluate heard"),
        ("ingest-own", "add own"),
    ],
)
def test_command_is_rejected_while_conflicting_stage_runs(ingested, locked_stage, commands):
    with acquire_lock(ingested.get_lock_path(locked_stage), locked_stage):
        for command in commands.split(", "):
            with pytest.raises(LockBusyError) as caught:
                invoke_command(ingested, command)
            assert caught.value.subject == locked_stage
            assert caught.value.actual == "another command is running it"


def test_read_lock_allows_training_and_blocks_ingest(ingested):
    with (
        acquire_stage_read_locks(ingested, "ingest-tiny"),
        acquire_lock(ingested.get_lock_path("train-heard-fold-2"), ""),
    ):
        invoke_command(ingested, "train heard")
        with pytest.raises(LockBusyError) as caught:
            invoke_command(ingested, "ingest tiny")
    assert caught.value.actual == "another command is reading its output"


def test_concurrent_writers_lose_no_pin_or_setting(workspace, tmp_path):
    names, pins_path = ["demo", "hevc", "mufvet", "avad"], workspace.get_pins_path("lab")

    def write_entries(name):
        PinStore(pins_path, tmp_path, repin_command="").save_pins({name: {"sha256": name}})
        with edit_settings(workspace):
            add_params_entries(workspace, datasets={name: {}})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_entries, names))
    assert load_params(workspace).datasets.keys() == set(names)
    assert json.loads(pins_path.read_text()).keys() == set(names)
    assert [*hash_directory(pins_path.parent)] == ["lab.json"]
