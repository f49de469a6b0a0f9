import errno
import os
import pickle
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.shards.reader import ShardDirectory
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.frame_cache import LIMIT_VARIABLE, FrameCache, get_limit_bytes
from avgaze.training.data.inputs import Clip, Inputs

FRAME_COUNT, SHAPE, RECORD_BYTES = 10, (40, 40, 3), 8192
FILE_BYTES = FRAME_COUNT * RECORD_BYTES
IMAGES = np.random.default_rng(0).integers(0, 256, (FRAME_COUNT, *SHAPE), np.uint8)
INPUTS = Inputs(size=(32, 24), n_frames=4, sound=True, flow=True)
CLIPS = [Clip("tiny", "scene001", 0), Clip("tiny", "scene002", 39, mirrored=True, shrink=2)]


def open_video(directory, key="a", limit_bytes=10**6):
    return FrameCache(directory, limit_bytes).open_video(key, FRAME_COUNT, SHAPE, np.uint8)


def list_decoded_frames(video, frames=range(FRAME_COUNT)):
    """Read `frames`, check their pixels, and return those that had to be decoded."""
    decoded = []
    arrays = video.read_arrays(frames, lambda missing: decoded.extend(missing) or IMAGES[missing])
    np.testing.assert_array_equal(arrays, IMAGES[list(frames)])
    return decoded


def test_read_arrays_decodes_only_requested_frames_once_across_readers(tmp_path):
    first, second = open_video(tmp_path), open_video(tmp_path)
    assert list_decoded_frames(first, [3, 3, 1]) == [1, 3]
    assert list_decoded_frames(second, [1, 2, 3]) == [2]
    assert list_decoded_frames(first, [3, 2, 1]) == []
    assert list_decoded_frames(pickle.loads(pickle.dumps(first)), range(5)) == [0, 4]
    assert list_decoded_frames(open_video(tmp_path, "other key"), [1]) == [1]
    assert not first.read_arrays([1], None)[0].flags.writeable


@pytest.mark.parametrize(
    ("corruption", "expected"),
    [
        ("lost page", [2]),
        ("lost checksum", [2]),
        ("flipped bit", [2]),
        ("misplaced record", [2]),
        ("truncation", [*range(FRAME_COUNT)]),
    ],
)
def test_read_arrays_repairs_corrupt_records(tmp_path, corruption, expected):
    list_decoded_frames(open_video(tmp_path))
    (path,) = tmp_path.glob("*.frames")
    records = np.fromfile(path, np.uint8).reshape(FRAME_COUNT, RECORD_BYTES)
    match corruption:
        case "lost page":
            records[2, :4096] = 0
        case "lost checksum":
            records[2, 4096:] = 0
        case "flipped bit":
            records[2, 99] ^= 1
        case "misplaced record":
            records[2] = records[3]
        case "truncation":
            records = records[:5]
    records.tofile(path)
    assert list_decoded_frames(open_video(tmp_path)) == expected
    assert list_decoded_frames(open_video(tmp_path)) == []


def test_read_arrays_survives_deletion_and_replacement_of_its_file(tmp_path):
    video = open_video(tmp_path / "cache")
    assert [list_decoded_frames(video, [0]) for _ in range(2)] == [[0], []]
    shutil.rmtree(tmp_path / "cache")
    assert list_decoded_frames(video, [0, 1]) == [1]
    assert len(list_decoded_frames(open_video(tmp_path / "cache"))) == FRAME_COUNT
    assert list_decoded_frames(video, [0, 1]) == [1]


def test_read_arrays_decodes_when_disk_rejects_writes(tmp_path, monkeypatch):
    def write_partially(descriptor, content, offset, write=os.pwrite):
        write(descriptor, content[:5000], offset)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", write_partially)
    (tmp_path / "file").touch()
    for video in (open_video(tmp_path), open_video(tmp_path / "file" / "cache")):
        assert [list_decoded_frames(video, [4]) for _ in range(2)] == [[4], [4]]


def test_cache_stays_within_limit_and_evicts_only_unused_files(tmp_path):
    def is_cached(key):
        video = open_video(tmp_path, key, limit_bytes=2 * FILE_BYTES)
        list_decoded_frames(video)
        return not list_decoded_frames(video)

    assert list(map(is_cached, "abc")) == [True, True, False]
    for path in tmp_path.glob("*.frames"):
        os.utime(path, (0, 0))
    assert list_decoded_frames(open_video(tmp_path, "a")) == []
    assert list(map(is_cached, "cba")) == [True, False, True]
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) == 2 * FILE_BYTES


def test_cache_takes_at_most_half_of_free_disk_space(tmp_path, monkeypatch):
    usage = SimpleNamespace(free=2 * 10**9 + 3 * FILE_BYTES)
    monkeypatch.setattr(shutil, "disk_usage", lambda _path: usage)
    for key in "ab":
        list_decoded_frames(open_video(tmp_path, key), [0])
    assert len(list(tmp_path.glob("*.frames"))) == 1


@pytest.mark.parametrize("text", ["-1", "8 GB", "nan", "inf"])
def test_get_limit_bytes_rejects_invalid_value(monkeypatch, text):
    monkeypatch.setenv(LIMIT_VARIABLE, "0.5")
    assert get_limit_bytes() == 500_000_000
    monkeypatch.setenv(LIMIT_VARIABLE, text)
    with pytest.raises(AvgazeError) as raised:
        get_limit_bytes()
    assert (raised.value.subject, raised.value.actual) == (LIMIT_VARIABLE, repr(text))


def read_clips(workspace, inputs=INPUTS, **options):
    return list(map(ClipDataset(workspace, ["tiny"], inputs, **options).__getitem__, CLIPS))


@pytest.fixture
def uncached(ingested):
    """A workspace without a frame cache, which other tests may have filled."""
    shutil.rmtree(ingested.frame_cache_directory, ignore_errors=True)
    return ingested


def test_clip_dataset_reads_identical_clips_without_decoding_again(uncached, monkeypatch):
    sizes = [replace(INPUTS, size=size) for size in ((32, 24), (24, 32))]
    expected = [read_clips(uncached, inputs, use_frame_cache=False) for inputs in sizes]
    assert not uncached.frame_cache_directory.exists()
    filling = [read_clips(uncached, inputs) for inputs in sizes]
    monkeypatch.delattr(ShardDirectory, "_decode_image")
    cached = [read_clips(uncached, inputs) for inputs in sizes]
    torch.testing.assert_close([filling, cached], [expected, expected], rtol=0, atol=0)


def test_clip_dataset_writes_no_cache_with_limit_of_zero(uncached, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "0")
    read_clips(uncached)
    assert not uncached.frame_cache_directory.exists()


def test_clip_dataset_does_not_cache_frames_of_corrupt_shard(uncached):
    expected = read_clips(uncached, use_frame_cache=False)
    index = ClipDataset(uncached, ["tiny"], INPUTS).datasets["tiny"].index["scene001"]
    shard = uncached.get_shard_directory("tiny") / index["shard"][0]
    content, offset = shard.read_bytes(), index["offset"][0] + index["size"][0] // 2
    shard.chmod(0o644)
    shard.write_bytes(content[:offset] + bytes(8) + content[offset + 8 :])
    assert not torch.equal(read_clips(uncached)[0]["frames"], expected[0]["frames"])
    shard.write_bytes(content)
    torch.testing.assert_close(read_clips(uncached), expected, rtol=0, atol=0)
