"""The cached search for duplicates in stored datasets."""

import shutil
from unittest.mock import Mock

import pytest

from avgaze.core.errors import AvgazeError
from avgaze.core.workspace import Workspace
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.preprocessing.splits import duplicates
from tests.support.media import write_test_video
from tests.support.workspaces import USER_DECLARATION, create_workspace, run_ingest

A, B, C, D = ("lab", "a"), ("lab", "b"), ("other", "c"), ("other", "d")


def ingest_scenes(workspace, dataset, **scenes):
    source = workspace.get_raw_directory(dataset)
    for video, scene in scenes.items():
        write_test_video(source / f"{video}.mp4", 30, scene=scene)
    rows = [f"{video},1,0,5,5" for video in scenes]
    (source / "gaze.csv").write_text("\n".join(["video,observer,frame,x,y", *rows]))
    run_ingest(workspace, dataset)


@pytest.fixture(scope="module")
def study_template(tmp_path_factory):
    declarations = {name: USER_DECLARATION.replace("lab", name) for name in ("lab", "other")}
    workspace = create_workspace(tmp_path_factory.mktemp("study"), "", **declarations)
    ingest_scenes(workspace, "lab", a="one", b="one")
    ingest_scenes(workspace, "other", c="one", d="two")
    return workspace


@pytest.fixture
def study(study_template, tmp_path):
    return Workspace(shutil.copytree(study_template.root, tmp_path / "study"))


@pytest.fixture
def search(monkeypatch):
    spy = Mock(wraps=duplicates.match_fingerprints)
    monkeypatch.setattr(duplicates, "match_fingerprints", spy)
    return spy


def find_pairs(workspace, partitions=None):
    datasets = [StoredDataset(workspace.get_shard_directory(name)) for name in ("lab", "other")]
    return duplicates.find_stored_duplicates(datasets, partitions)


def test_one_search_serves_all_partitions_and_subsets_of_datasets(study, search):
    assert find_pairs(study, {A: "train", B: "train", C: "test", D: "test"}) == [(A, C), (B, C)]
    assert find_pairs(study, {C: "train", A: "test"}) == [(C, A)]
    assert find_pairs(study, {B: "train", A: "test"}) == [(B, A)]
    assert find_pairs(study) == [(A, B), (A, C), (B, C)]
    assert search.call_count == 1


def test_search_repeats_for_further_or_changed_datasets(study):
    assert find_pairs(study, {A: "train", B: "test"}) == [(A, B)]
    assert find_pairs(study) == [(A, B), (A, C), (B, C)]
    ingest_scenes(study, "other", c="two", d="two")
    assert find_pairs(study) == [(A, B), (C, D)]


def test_search_ignores_corrupt_or_unwritable_cache(study, search):
    expected, directory = find_pairs(study), study.get_task_cache_directory("duplicates")
    (record_path,) = directory.glob("*/record.json")
    record_path.write_text(record_path.read_text().replace('"c"', '"d"'))
    assert find_pairs(study) == expected
    shutil.rmtree(directory)
    directory.write_text("not a directory")
    assert find_pairs(study) == expected
    assert search.call_count == 3


def test_cached_search_rejects_corrupt_fingerprints(study):
    find_pairs(study)
    (study.get_shard_directory("lab") / "fingerprints.parquet").write_bytes(b"corrupt")
    with pytest.raises(AvgazeError, match="modified file"):
        find_pairs(study)
