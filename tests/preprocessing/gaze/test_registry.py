"""Every reader name has a reader, and a change to its code reruns the ingest."""

from typing import get_args

import pytest

from avgaze.artifacts.code_dependencies import list_code_files
from avgaze.config.declaration_loader import load_declaration
from avgaze.config.gaze_declaration import PER_VIDEO_READER_NAMES, ReaderName
from avgaze.core.workspace import PACKAGE_DIRECTORY
from avgaze.pipeline.dataset_stages import build_dataset_stages
from avgaze.pipeline.stage_builder import StageBuilder
from avgaze.preprocessing.gaze.registry import PER_VIDEO_READERS, SINGLE_FILE_READERS
from avgaze.preprocessing.ingest.plan import list_task_modules

SHARD_MODULES = [
    "media/decoder.py",
    "ingest/image_sequence.py",
    "gaze/alignment.py",
    "shards/writer.py",
]
READER_MODULES = {
    "avad": "gaze/releases/fixation_maps.py",
    "mufvet": "gaze/releases/video_database.py",
    "demo": "gaze/trackers/eyelink.py",
}


def list_required_files(dataset):
    modules = [*SHARD_MODULES, READER_MODULES[dataset]]
    return [PACKAGE_DIRECTORY / "preprocessing" / module for module in modules]


def test_registry_has_one_reader_for_each_declarable_name():
    names = ["table", *SINGLE_FILE_READERS, *PER_VIDEO_READERS]
    assert sorted(names) == sorted(get_args(ReaderName))
    assert set(PER_VIDEO_READERS) == set(PER_VIDEO_READER_NAMES)


@pytest.mark.parametrize("dataset", READER_MODULES)
def test_cache_key_covers_decoding_alignment_writer_and_only_its_reader(workspace, dataset):
    files = list_code_files(*list_task_modules(load_declaration(workspace, dataset).gaze))
    assert set(list_required_files(dataset)) <= set(files)
    assert not any(file.name == "diem.py" for file in files)


@pytest.mark.parametrize("dataset", READER_MODULES)
def test_dvc_dependencies_cover_decoding_alignment_writer_and_reader(workspace, dataset):
    builder = StageBuilder(workspace)
    dependencies = dict(build_dataset_stages(builder, dataset))[f"ingest-{dataset}"]["deps"]
    for file in list_required_files(dataset):
        path = f"{builder.format_path(file)}/"
        assert any(path.startswith(f"{dependency}/") for dependency in dependencies), path
