import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from webdataset.tariterators import base_plus_ext

from avgaze.artifacts.manifest import write_manifest
from avgaze.artifacts.schemas import ManifestValidationError
from avgaze.artifacts.task_cache import TaskCache
from avgaze.core.errors import AvgazeError
from avgaze.core.workspace import Workspace
from avgaze.filesystem.atomic import write_atomically
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.preprocessing.shards.writer import (
    iter_sample_ranges,
    make_sample,
    sanitize_name,
    write_shards,
)
from tests.support.media import write_test_video
from tests.support.workspaces import USER_DECLARATION, create_workspace, replace_text, run_ingest


@given(st.text(min_size=1, max_size=150), st.integers(1, 4200), st.binary(max_size=1100))
def test_write_shards_returns_member_offsets_for_any_video_name(video, n_frames, content):
    samples = [
        make_sample(
            "a" * 80, video, frame_range, {"000.jpg": content[: frame_range.start], "wav": content}
        )
        for frame_range in iter_sample_ranges(n_frames)
    ]
    with tempfile.TemporaryDirectory() as directory:
        written = list(write_shards(Path(directory), video, samples))
        shards = {path.name: path.read_bytes() for path in Path(directory).iterdir()}
        with tarfile.open(Path(directory, written[0][0])) as tar:
            assert base_plus_ext(tar.next().name) == (samples[0][0], "json")
    for (_, members), (shard, byte_ranges) in zip(samples, written, strict=True):
        assert {
            name: shards[shard][offset : offset + n] for name, (offset, n) in byte_ranges.items()
        } == members


def test_sanitize_name_keeps_similar_names_distinct():
    assert len({sanitize_name(name) for name in ("a b", "a.b", "a_b", "a/b")}) == 4


@pytest.fixture(scope="module")
def lab_template(tmp_path_factory):
    workspace = create_workspace(tmp_path_factory.mktemp("lab"), "", lab=USER_DECLARATION)
    write_test_video(workspace.get_raw_directory("lab") / "007.mp4", 40, beeps_s=[1.3])
    write_test_video(workspace.get_raw_directory("lab") / "b.mp4", 10)
    rows = [
        ",1,0,1,1",
        "007,01,0,64,16",
        "007,01,40,1,1",
        "007,02,0,128,1",
        "b,01,3,,",
        "c,01,0,1,1",
    ]
    (workspace.get_raw_directory("lab") / "gaze.csv").write_text(
        "\n".join(["video,observer,frame,x,y", *rows])
    )
    run_ingest(workspace, "lab")
    return workspace


@pytest.fixture
def lab(lab_template, tmp_path):
    return Workspace(shutil.copytree(lab_template.root, tmp_path / "workspace"))


def test_tables_have_documented_columns(lab):
    run_ingest(lab, "lab")

    def read_rows(name):
        return pq.read_table(lab.get_shard_directory("lab") / name).to_pylist()

    assert read_rows("fixations.parquet") == [
        {"video": "007", "frame": 0, "observer": "01", "x": 0.5, "y": 0.25}
    ]
    video = {"video": "007", "n_frames": 40, "fps": 25, "width": 128, "height": 64}
    expected = video | {"has_audio": True, "shards": ["007-0000.tar"]}
    assert {name: read_rows("videos.parquet")[0][name] for name in expected} == expected
    assert [list(row) for row in read_rows("splits.parquet")] == [["video", "fold", "role"]] * 6


def test_manifest_counts_dropped_rows(lab):
    manifest = run_ingest(lab, "lab").manifest
    assert manifest["totals"]["gaze_rows"] == {
        "read": 6,
        "kept": 1,
        "dropped_after_last_frame": 1,
        "dropped_off_picture": 1,
        "dropped_no_position": 1,
        "dropped_video_not_ingested": 1,
        "dropped_no_video_named": 1,
    }
    assert manifest["totals"]["frames_without_gaze"] == 49
    assert manifest["videos"]["007"]["sound_samples"]["dropped_after_last_frame"] >= 0.4 * 22_050
    assert manifest["empty_roles"]


def test_read_audio_spans_sample_boundary(lab):
    stored = run_ingest(lab, "lab")
    audio = stored.read_audio("007", range(30, 35))
    assert len(audio) == 5 * 882
    assert np.argmax(np.abs(audio) > 10_000) == pytest.approx(0.1 * 22_050, abs=22)
    assert len(stored.read_audio("b", range(5))) == 0


def test_ingest_rewrites_only_video_with_changed_gaze(lab):
    before = run_ingest(lab, "lab")
    replace_text(lab.get_raw_directory("lab") / "gaze.csv", "b,01,3,,", "b,01,3,5,5")
    inodes = {
        path.name: path.stat().st_ino for path in lab.get_shard_directory("lab").glob("*.tar")
    }
    after = run_ingest(lab, "lab")
    unchanged = [
        name
        for name in inodes
        if (lab.get_shard_directory("lab") / name).stat().st_ino == inodes[name]
    ]
    assert unchanged == ["007-0000.tar"]
    assert after.videos["b"].frames_sha256 == before.videos["b"].frames_sha256


def test_ingest_rejects_fixation_durations_with_frame_numbers(lab):
    rows = "video,observer,frame,duration_ms,x,y\n007,1,0,400,5,5\nb,1,0,400,5,5"
    (lab.get_raw_directory("lab") / "gaze.csv").write_text(rows)
    with pytest.raises(AvgazeError, match="fixations with durations"):
        run_ingest(lab, "lab")


def test_ingest_rejects_directory_symlink(lab, tmp_path):
    replace_text(lab.declaration_directory / "lab.yaml", "*.mp4", "*/*.mp4")
    (lab.get_raw_directory("lab") / "day1").symlink_to(
        write_test_video(tmp_path / "elsewhere" / "b.mp4", 3).parent
    )
    with pytest.raises(AvgazeError, match="a symbolic link to a directory"):
        run_ingest(lab, "lab")


def test_ingest_rejects_video_without_gaze(lab):
    write_test_video(lab.get_raw_directory("lab") / "7.mp4", 3)
    with pytest.raises(AvgazeError, match="gaze for 7\n"):
        run_ingest(lab, "lab")


@pytest.mark.parametrize("file", ["scene001-0000.tar", "index.parquet", "manifest.json"])
@pytest.mark.slow
def test_stored_dataset_names_truncated_file(ingested, file):
    path = ingested.get_shard_directory("tiny") / file
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(AvgazeError, match=rf"(?s){file}.*avgaze ingest tiny"):
        StoredDataset(ingested.get_shard_directory("tiny")).read_frame("scene001", 0, (32, 32))


@pytest.mark.parametrize("key", ["seal", "folds", "fingerprints.parquet"])
@pytest.mark.slow
def test_stored_dataset_rejects_manifest_with_renamed_key(ingested, key):
    replace_text(ingested.get_shard_directory("tiny") / "manifest.json", f'"{key}":', '"renamed":')
    with pytest.raises(AvgazeError, match=r"(?s)manifest.json.*an edited file.*avgaze ingest tiny"):
        StoredDataset(ingested.get_shard_directory("tiny"))


@pytest.mark.slow
def test_stored_dataset_rejects_newer_format_version(ingested):
    replace_text(
        ingested.get_shard_directory("tiny") / "manifest.json",
        '"format_version": 1',
        '"format_version": 99',
    )
    with pytest.raises(AvgazeError, match="upgrade avgaze"):
        StoredDataset(ingested.get_shard_directory("tiny"))


def test_stored_dataset_rejects_manifest_without_required_key(lab):
    directory = lab.get_shard_directory("lab")
    manifest = StoredDataset(directory).manifest
    del manifest["folds"]
    write_manifest(directory / "manifest.json", **manifest)
    with pytest.raises(ManifestValidationError) as raised:
        StoredDataset(directory)
    assert raised.value.key == "folds"
    assert "avgaze ingest lab" in raised.value.fix


def test_write_atomically_keeps_old_output_on_error(tmp_path):
    (tmp_path / "out").write_text("old")
    with (
        pytest.raises(OSError, match="disk full"),
        write_atomically(tmp_path / "out") as temporary_path,
    ):
        temporary_path.write_text("ne")
        raise OSError("disk full")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out": "old"}


def test_task_cache_verifies_digests_before_reuse(tmp_path):
    def write_shard(directory):
        return {"size": (directory / "shard").write_text("whole")}

    cache = TaskCache(tmp_path)
    shard = cache.get_or_compute("key", write_shard).directory / "shard"
    assert cache.get_or_compute("key", write_shard).is_reused
    shard.write_text("wh0le")
    assert not cache.get_or_compute("key", write_shard).is_reused
    assert shard.read_text() == "whole"
