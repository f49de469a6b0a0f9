import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.device_loader import load_device_batches
from avgaze.training.data.inputs import Clip, Inputs
from avgaze.training.engine.device import DeviceContext

INPUTS = Inputs(size=(16, 12), map_size=(10, 8), n_frames=4, sound=True, flow=True, shrinks=(1, 2))
FRAME_BYTES = 16 * 12 * 3
CPU = torch.device("cpu")
DEVICES = [
    "cpu",
    pytest.param(
        "cuda",
        marks=[
            pytest.mark.gpu,
            pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
        ],
    ),
]
ignore_fork_warnings = pytest.mark.filterwarnings(
    "ignore:This (DataLoader will create|process .* is multi-threaded)"
)


def sample_batches(batch_sizes):
    generator = np.random.default_rng(0)

    def sample_clip():
        video, frame, is_mirrored, shrink = generator.integers([1, 0, 0, 1], [3, 40, 2, 3]).tolist()
        return Clip("tiny", f"scene00{video}", frame, bool(is_mirrored), shrink)

    return [[sample_clip() for _ in range(batch_size)] for batch_size in batch_sizes]


def read_features(clips):
    return {"feature": torch.tensor([[clip.frame / 2, clip.mirrored] for clip in clips])}


def select_audio(clip):
    return {"start.": clip._replace(frame=0), "other.": clip._replace(video="scene003")}


def assert_equal_to_collated_clips(actual_batches, clips, batches, feature_reader=None, **options):
    expected_batches = [
        batch | feature_reader(batch_clips) if feature_reader else batch
        for batch, batch_clips in zip(clips.create_loader(batches, **options), batches, strict=True)
    ]
    for actual, expected in zip(list(actual_batches), expected_batches, strict=True):
        assert all(tensor.is_contiguous() for tensor in actual.values())
        densities = actual.pop("density").cpu(), expected.pop("density")
        torch.testing.assert_close(*densities, rtol=1e-5, atol=1e-12)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@pytest.fixture
def clips(ingested_once):
    return ClipDataset(ingested_once, ["tiny"], INPUTS, use_frame_cache=False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("capacity", [0, 5, 50, 10**6])
def test_batches_equal_collated_clips_at_any_capacity(clips, device, capacity):
    batches = sample_batches([3] * 20 + [1, 12, 3])
    actual = load_device_batches(
        clips, batches, torch.device(device), get_resident_bytes=lambda: capacity * FRAME_BYTES
    )
    assert_equal_to_collated_clips(actual, clips, batches)


def test_assembly_reads_no_value_from_device(clips):
    meta = torch.device("meta")  # Reading a value of its tensors raises an error.
    *_, batch = load_device_batches(
        clips, sample_batches([3] * 12), meta, get_resident_bytes=lambda: 10**6
    )
    assert {tensor.device for tensor in batch.values()} == {meta}
    assert (batch["frames"].shape, batch["density"].shape) == ((3, 4, 12, 16, 3), (3, 8, 10))


def test_resident_frames_are_not_read_again(clips, monkeypatch):
    frame_counts, read_frames = [], clips.read_frames
    monkeypatch.setattr(
        clips,
        "read_frames",
        lambda video, frames: frame_counts.append(len(frames)) or read_frames(video, frames),
    )
    batches = [[Clip("tiny", "scene001", 10), Clip("tiny", "scene001", 11, mirrored=True)]] * 30
    list(load_device_batches(clips, batches, CPU, get_resident_bytes=lambda: 10**6))
    assert frame_counts == [4, 1] * 10  # Until the batch after the warm-up.


@pytest.mark.parametrize("silent_videos", [["scene001"], ["scene001", "scene002"]])
def test_batches_equal_collated_clips_without_audio_or_gaze(clips, monkeypatch, silent_videos):
    read_points = StoredDataset.read_points
    monkeypatch.setattr(
        StoredDataset,
        "read_points",
        lambda self, video, frame: read_points(self, video, frame)[
            : 0 if video in silent_videos else None
        ],
    )
    for video in silent_videos:
        monkeypatch.setattr(clips.sources["tiny", video], "_has_audio", False)
    batches = sample_batches([8])
    (batch,) = load_device_batches(clips, batches, CPU)
    expected = [clip.video not in silent_videos for clip in batches[0]]
    assert batch["has_sound"].tolist() == batch["density"].flatten(1).any(1).tolist() == expected
    assert_equal_to_collated_clips([batch], clips, batches)


def test_batches_equal_collated_clips_with_shipped_maps_and_no_frames(ingested_once, monkeypatch):
    clips = ClipDataset(ingested_once, ["tiny"], Inputs(size=(4, 3), n_frames=0))
    clips.shipped_maps, batches = True, sample_batches([4] * 10)
    monkeypatch.setattr(
        StoredDataset,
        "read_source_map",
        lambda _self, _video, frame, _size: np.arange(12, dtype=np.float32).reshape(3, 4) + frame,
    )
    actual = load_device_batches(clips, batches, CPU, get_resident_bytes=lambda: 10**6)
    assert_equal_to_collated_clips(actual, clips, batches)


@pytest.fixture(params=DEVICES)
def device_context(request, monkeypatch):
    """A context that loads as on CUDA, with two workers."""
    monkeypatch.setattr(DeviceContext, "loader_worker_count", 2)
    if request.param == "cpu":
        monkeypatch.setattr("avgaze.training.engine.device._ASSEMBLING_DEVICE_TYPES", ["cpu"])
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _device: (10**6, 10**7))
        for name in ("max_memory_reserved", "memory_reserved"):
            monkeypatch.setattr(torch.cuda, name, lambda _device: 0)
    return DeviceContext(torch.device(request.param), torch.float32)


@pytest.mark.slow
@ignore_fork_warnings
@pytest.mark.parametrize("sequential", [False, True])
def test_load_batches_reads_ahead_in_workers(ingested, device_context, sequential):
    clips, batches = ClipDataset(ingested, ["tiny"], INPUTS), sample_batches([3] * 30)
    feature_clips = []
    actual = device_context.load_batches(
        clips,
        batches if sequential else iter(batches),
        lambda batch_clips: feature_clips.append(batch_clips) or read_features(batch_clips),
        select_audio=select_audio,
        sequential=sequential,
    )
    uncached = ClipDataset(ingested, ["tiny"], INPUTS, use_frame_cache=False)
    assert_equal_to_collated_clips(
        actual, uncached, batches, read_features, select_audio=select_audio
    )
    assert feature_clips == batches


@pytest.mark.slow
@ignore_fork_warnings
def test_load_batches_raises_error_of_worker(ingested, device_context):
    shard = ingested.get_shard_directory("tiny") / "scene002-0000.tar"
    shard.chmod(0o644)
    os.truncate(shard, 0)
    clips = ClipDataset(ingested, ["tiny"], replace(INPUTS, flow=False))
    with pytest.raises(AvgazeError) as raised:
        list(device_context.load_batches(clips, iter(sample_batches([8])), None))
    assert raised.value.subject == str(shard)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_assembly_does_not_wait_for_device(clips):
    options = {"get_resident_bytes": lambda: 10**6, "pin_memory": True}
    torch.cuda.set_sync_debug_mode("error")
    try:
        loaded = load_device_batches(
            clips, sample_batches([3] * 12), torch.device("cuda"), **options
        )
        assert [batch["frames"].shape for batch in loaded] == [(3, 4, 12, 16, 3)] * 12
    finally:
        torch.cuda.set_sync_debug_mode("default")
