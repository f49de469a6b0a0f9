"""A repeated ingest decodes only changed videos, and writes the same bytes as a first ingest."""

import os
import shutil
from contextlib import contextmanager

import cv2
import polars as pl
import pytest

from avgaze.config.dataset import FrameSettings
from avgaze.config.declaration import SimulationSettings
from avgaze.filesystem.hashing import hash_directory
from avgaze.preprocessing.fetch import simulation
from avgaze.preprocessing.ingest import dataset as ingest_dataset
from avgaze.preprocessing.media import decoder, probe
from avgaze.preprocessing.quality.alignment import dataset as alignment_dataset
from avgaze.preprocessing.shards import writer
from tests.support.linked_datasets import write_gaze
from tests.support.media import write_test_video
from tests.support.replicas import (
    encode_fixation_map,
    make_fold_lists,
    make_stavis_files,
    write_stavis,
)
from tests.support.workspaces import USER_DECLARATION, create_workspace, run_ingest

SCENE = SimulationSettings(videos=1, frames=90, observers=4)


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """A workspace with one video that has audio, spans two shards and is long enough to audit."""
    monkeypatch.setattr(writer, "SAMPLES_PER_SHARD", 2)
    workspace = create_workspace(tmp_path / "workspace", "", lab=USER_DECLARATION)
    (directory := workspace.get_raw_directory("lab")).mkdir(parents=True)
    simulation.write_video(SCENE, "a", directory / "a.mp4")
    gaze = simulation.simulate_gaze(SCENE, "a")
    gaze.with_columns(pl.col("observer").replace("04", "Marrowgate")).write_csv(
        directory / "gaze.csv"
    )
    return workspace


@contextmanager
def forbid_decoding():
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(decoder, "run_ffmpeg")
        patch.delattr(probe, "_run_ffprobe")
        patch.delattr(cv2, "imdecode")
        yield patch


def assert_equal_to_first_ingest(workspace, dataset, **settings):
    """Compare the shards and the caches with those of an ingest that starts from empty caches."""
    directories = workspace.get_shard_directory(dataset), workspace.state_directory / "work"
    actual = list(map(hash_directory, directories))
    shutil.rmtree(workspace.state_directory)
    run_ingest(workspace, dataset, **settings)
    assert actual == list(map(hash_directory, directories))


def test_ingest_decodes_nothing_after_observer_is_removed(lab):
    stored = run_ingest(lab, "lab")
    assert stored.manifest["alignment"]["not_audited"] == {}
    path = lab.get_raw_directory("lab") / "gaze.csv"
    pl.read_csv(path, infer_schema=False).filter(pl.col("observer") != "Marrowgate").write_csv(path)
    with forbid_decoding():
        updated = run_ingest(lab, "lab")
    assert set(updated.read_observers("a")) == {"01", "02", "03"}
    assert updated.videos == stored.videos  # Includes the digest that optical flow is keyed on.
    assert [shard.stat().st_nlink for shard in updated.directory.glob("*.tar")] == [2, 2]
    assert_equal_to_first_ingest(lab, "lab")


def test_ingest_repeats_no_work_when_nothing_changed(lab):
    expected = hash_directory(run_ingest(lab, "lab").directory)
    with forbid_decoding() as patch:
        patch.delattr(ingest_dataset, "ingest_video")
        patch.delattr(alignment_dataset, "compute_alignment_scores")
        assert hash_directory(run_ingest(lab, "lab").directory) == expected


def test_ingest_copies_image_files_and_maps_after_gaze_changes(workspace):
    directory, videos = workspace.get_raw_directory("stavis"), ["a", "b", "c"]
    write_stavis(directory, "avad", {}, make_fold_lists("avad", videos, 4))
    for archive_directory, members in make_stavis_files("avad", videos, 4).items():
        for name, content in members.items():
            (path := directory / archive_directory / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    next(directory.rglob("a/maps/eyeMap_00002.jpg")).rename(
        next(directory.rglob("a/maps")) / "eyeMap_00009.jpg"
    )
    points = run_ingest(workspace, "avad").read_points("a").tolist()
    next(directory.rglob("a/fixMap_00001.mat")).write_bytes(encode_fixation_map(3))
    with forbid_decoding():
        stored = run_ingest(workspace, "avad")
    assert stored.read_points("a").tolist() != points
    assert stored.manifest["videos"]["a"]["frames"]["without_map"] == 1
    assert_equal_to_first_ingest(workspace, "avad")


@pytest.mark.parametrize("change", ["video", "frame settings", "corrupt cache"])
def test_ingest_decodes_again_when_cached_frames_do_not_apply(tmp_path, change):
    workspace = create_workspace(tmp_path / "workspace", "", lab=USER_DECLARATION)
    directory, settings = workspace.get_raw_directory("lab"), {}
    contents = [write_test_video(directory / "a.mp4", count).read_bytes() for count in (4, 3)]
    contents = [content.ljust(max(map(len, contents)), b"\0") for content in contents]
    (video_path := directory / "a.mp4").write_bytes(contents[0])
    write_gaze(directory / "gaze.csv", "P1", "P2", videos="a")
    (shard,) = run_ingest(workspace, "lab").directory.glob("*.tar")
    write_gaze(directory / "gaze.csv", "P1", videos="a")
    if change == "video":  # With the same size and modification time.
        status = video_path.stat()
        video_path.write_bytes(contents[1])
        os.utime(video_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    elif change == "frame settings":
        settings = {"frames": FrameSettings(jpeg_quality=50)}
    else:  # The shard is a hard link to the cached one.
        shard.write_bytes(bytes(shard.stat().st_size))
    stored = run_ingest(workspace, "lab", **settings)
    assert stored.videos["a"].n_frames == (3 if change == "video" else 4)
    assert_equal_to_first_ingest(workspace, "lab", **settings)
