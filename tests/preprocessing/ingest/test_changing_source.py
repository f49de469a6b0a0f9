"""A source file that changes after it was hashed is rejected, and no result from it is cached."""

import os
import shutil

import pytest

from avgaze.filesystem.hashing import hash_directory
from avgaze.preprocessing.ingest import dataset as ingest_dataset
from avgaze.preprocessing.ingest import plan as ingest_plan
from avgaze.training import predict
from tests.support.error_fields import expect_error
from tests.support.replicas import make_fold_lists, make_stavis_files, write_stavis
from tests.support.workspaces import add_experiments, run_ingest, train_experiment


def patch_with_pre_hook(patch, module, function, change):
    original = getattr(module, function)
    patch.setattr(
        module, function, lambda *args, **kwargs: (change(), original(*args, **kwargs))[1]
    )


def rewrite_keeping_mtime(path, content):
    """Overwrite `path` and restore its modification time, as `cp -p` would."""
    status = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.slow
@pytest.mark.parametrize("change", ["another video", "truncated", "gaze"])
def test_ingest_rejects_loose_file_changed_after_hashing(ingested, change):
    raw, shards = ingested.get_raw_directory("tiny"), ingested.get_shard_directory("tiny")
    path = raw / ("gaze.csv" if change == "gaze" else "videos/scene001.mp4")
    original, before = path.read_bytes(), hash_directory(shards)
    other = {
        "another video": (raw / "videos/scene002.mp4").read_bytes(),
        "truncated": original[:900],
        "gaze": original.replace(b".1", b".2"),
    }[change]
    step = (ingest_plan, "read_shared_gaze") if change == "gaze" else (ingest_dataset, "make_job")
    shutil.rmtree(ingested.state_directory / "work")
    with pytest.MonkeyPatch.context() as patch:
        patch_with_pre_hook(patch, *step, lambda: rewrite_keeping_mtime(path, other))
        with expect_error(subject=f"{path.name}$", actual="changed during this run"):
            run_ingest(ingested, "tiny")
    assert hash_directory(shards) == before
    assert not any(ingested.state_directory.glob("work/ingest-*/*"))


def test_ingest_rejects_archive_changed_after_hashing(workspace, monkeypatch):
    raw, videos = workspace.get_raw_directory("stavis"), ["a", "b", "c"]
    release = make_stavis_files("avad", videos, 4), make_fold_lists("avad", videos, 4)
    write_stavis(raw, "avad", *release)
    repack = lambda: write_stavis(raw, "avad", *release, seed=1)  # noqa: E731
    patch_with_pre_hook(monkeypatch, ingest_dataset, "extract_archive", repack)
    with expect_error(subject=r"\.tar\.gz$", actual="changed during this run"):
        run_ingest(workspace, "avad")


@pytest.mark.slow
def test_predict_rejects_video_changed_after_hashing(ingested, tmp_path, monkeypatch):
    add_experiments(ingested, "centre: {model: {name: centre}, train: [tiny], test: [tiny]}")
    run, out = train_experiment(ingested, "centre"), tmp_path / "maps"
    video, other = sorted(ingested.get_raw_directory("tiny").glob("videos/*"))[:2]
    predict.predict(video, run, out)
    before = hash_directory(out)
    patch_with_pre_hook(
        monkeypatch,
        predict,
        "_write_maps_and_overlay",
        lambda: rewrite_keeping_mtime(video, other.read_bytes()),
    )
    with expect_error(actual="changed during this run"):
        predict.predict(video, run, out)
    assert hash_directory(out) == before
