import copy
import shutil
from contextlib import closing, contextmanager
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

from avgaze.config.model import FastSettings
from avgaze.core.errors import AvgazeError
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.frame_cache import LIMIT_VARIABLE, CachedVideo
from avgaze.training.data.inputs import Clip
from avgaze.training.models.fast import feature_store
from avgaze.training.models.fast.dinov2 import Dinov2
from avgaze.training.models.fast.extractors import MotionExtractor
from avgaze.training.models.fast.features import LAGS_S, WINDOWS_S
from avgaze.training.models.fast.network import FastNetwork
from tests.support.models import TINY_FAST_SETTINGS

VIDEO = "tiny", "scene001"
CLIPS = [Clip(*VIDEO, frame, frame % 2 == 0) for frame in (0, 7, 24, 38, 39)]
KEY_COUNT = 11  # Of the 40 frames, every fourth and the last.
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_cuda])])
def network(request, monkeypatch):
    monkeypatch.setattr(MotionExtractor, "chunk_length", 7)
    torch.manual_seed(0)
    settings = FastSettings(**TINY_FAST_SETTINGS, keys_per_second=6)
    return FastNetwork(settings).eval().to(request.param)


@pytest.fixture
def batch_sizes(monkeypatch):
    """The number of images in each call of the encoder."""
    sizes, forward = [], Dinov2.forward
    monkeypatch.setattr(
        Dinov2, "forward", lambda self, images: sizes.append(len(images)) or forward(self, images)
    )
    return sizes


@pytest.fixture(params=[False, True], ids=["mapped", "resident"])
def is_resident(request, monkeypatch):
    monkeypatch.setattr(feature_store, "_get_max_resident_bytes", lambda _: request.param * 10**9)
    return request.param


def store_features(network, workspace, videos=(VIDEO,), dtype=torch.float32):
    reader = ClipDataset(workspace, ["tiny"], network.inputs)
    return network.store_features(reader, dtype, videos, workspace.root / "spill", "")


def read_training_features(network, workspace, **options):
    with store_features(network, workspace, **options) as read_features:
        return read_features(CLIPS)


@contextmanager
def open_feature_reader(network, workspace, **options):
    reader = ClipDataset(workspace, ["tiny"], network.inputs, **options)
    read_features = network.create_feature_reader(reader, torch.float32)
    with closing(read_features.store):
        yield read_features
        read_features.store.wait_for_writes()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_training_features_equal_frame_by_frame_computation(network, ingested, is_resident):
    with store_features(network, ingested) as read_features:
        actual, grid = read_features(CLIPS), read_features.grids[VIDEO]
    reader = ClipDataset(ingested, ["tiny"], network.inputs, use_frame_cache=False)

    def encode_key(key, mirrored):
        size = read_features.keys._get_image_size(VIDEO)
        bgr = reader.sources[VIDEO].read_frame(grid.get_key_frame(key), size)
        image = torch.from_numpy(bgr).flip([1, 2] if mirrored else [2])
        features = network.encoder(image[None].to(actual["keys"].device)).movedim(3, 1)
        return torch.nn.functional.interpolate(features, (9, 12), mode="bilinear")[0].movedim(0, 2)

    def compute_difference(tick):
        images = reader.read_frames(VIDEO, [2 * tick, 2 * tick + 2])
        first, second = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(float) for image in images)
        return np.abs(second - first).reshape(18, 4, 24, 4).mean(axis=(1, 3))

    for index, clip in enumerate(CLIPS):
        for lag_s, keys in zip(LAGS_S, actual["keys"][index], strict=True):
            before, after, weight = grid.find_surrounding_keys(clip.frame - lag_s * grid.fps)
            first, second = (encode_key(key, clip.mirrored) for key in (before, after))
            torch.testing.assert_close(keys.float(), first.lerp(second, weight), atol=0.02, rtol=0)
        for window_s, change in zip(WINDOWS_S, actual["change"][index].cpu(), strict=True):
            ticks = grid.find_ticks_in_window(clip.frame, window_s)
            expected = np.mean(list(map(compute_difference, ticks)), axis=0)
            np.testing.assert_allclose(change, expected[:, :: -1 if clip.mirrored else 1], 1e-6)
    assert actual["time_s"].tolist() == pytest.approx([clip.frame / grid.fps for clip in CLIPS])


def test_projected_features_match_training_features(network, ingested):
    with open_feature_reader(network, ingested) as read_features:
        projected = read_features(CLIPS)
    stored = read_training_features(network, ingested)
    frames = {"frames": stored["change"].new_zeros(len(CLIPS), 1, 72, 96, 3)}
    actual, expected = (network.encode_visual_features(b | frames) for b in (projected, stored))
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3)


def test_features_depend_on_neither_batches_nor_cache(network, ingested, batch_sizes):
    clips = [Clip(*VIDEO, frame) for frame in range(40)]
    with open_feature_reader(network, ingested, use_frame_cache=False) as read_features:
        expected = read_features(clips)
    assert sum(batch_sizes) == KEY_COUNT and max(batch_sizes) > 1
    for _state in ("cold", "warm"):
        with open_feature_reader(network, ingested) as read_features:
            batches = [read_features([clip]) for clip in reversed(clips)][::-1]
        assert_identical({n: torch.cat([b[n] for b in batches]) for n in expected}, expected)
        assert sum(batch_sizes) == 2 * KEY_COUNT


def test_evaluation_and_trainings_share_features(network, ingested, batch_sizes, is_resident):
    with open_feature_reader(network, ingested) as read_features:
        read_features([Clip(*VIDEO, frame) for frame in range(40)])
    expected = read_training_features(network, ingested)
    assert sum(batch_sizes) == 2 * KEY_COUNT
    other_network = FastNetwork(network.settings.model_copy(update={"readouts": 1}))
    other_network.encoder = copy.deepcopy(network.encoder)
    other_network.to(expected["keys"].device)
    assert_identical(read_training_features(other_network, ingested), expected)
    assert sum(batch_sizes) == 2 * KEY_COUNT and not (ingested.root / "spill").exists()


def test_features_are_not_shared_across_weights_or_precisions(network, ingested, batch_sizes):
    read_training_features(network, ingested)
    read_training_features(network, ingested, dtype=torch.bfloat16)
    network.encoder.blocks[0].narrow.bias[0] += 1
    read_training_features(network, ingested)
    assert sum(batch_sizes) == 3 * 2 * KEY_COUNT


def test_corrupt_features_are_computed_again(network, ingested, batch_sizes):
    expected, first_size = read_training_features(network, ingested), batch_sizes[0]
    for path in ingested.frame_cache_directory.glob("*.frames"):
        with path.open("r+b") as file:
            file.write(b"corrupt")
    assert_identical(read_training_features(network, ingested), expected)
    assert sum(batch_sizes) == 2 * KEY_COUNT + 2 * first_size


@pytest.mark.parametrize("limit_gb", ["0", "0.0003"])
def test_training_encodes_once_beyond_cache_limit(
    network, ingested, batch_sizes, monkeypatch, is_resident, limit_gb
):
    with monkeypatch.context() as patch:
        patch.setenv(LIMIT_VARIABLE, limit_gb)
        actual = read_training_features(network, ingested)
    assert sum(batch_sizes) == 2 * KEY_COUNT
    assert sum(p.stat().st_size for p in ingested.frame_cache_directory.glob("*")) <= 300_000
    assert (ingested.root / "spill").exists() != is_resident
    assert_identical(actual, read_training_features(network, ingested))


def test_training_reads_features_of_other_rank(network, ingested, batch_sizes, is_resident):
    with store_features(network, ingested, videos=[]) as read_features:
        expected = read_training_features(network, ingested)
        assert_identical(read_features(CLIPS), expected)
    assert sum(batch_sizes) == 2 * KEY_COUNT


def test_training_survives_deletion_of_cache(network, ingested, batch_sizes, monkeypatch):
    monkeypatch.setattr(feature_store, "_RECENT_CHUNK_COUNT", 1)
    with store_features(network, ingested) as read_features:
        shutil.rmtree(ingested.frame_cache_directory)
        actual = read_features(CLIPS)
    assert sum(batch_sizes) == 2 * KEY_COUNT
    assert_identical(actual, read_training_features(network, ingested))


@pytest.mark.parametrize("is_spill_writable", [True, False])
def test_training_spills_features_if_cache_writes_fail(
    network, ingested, monkeypatch, is_spill_writable
):
    monkeypatch.setattr(feature_store, "_get_max_resident_bytes", lambda _: 0)
    write_arrays = CachedVideo.write_arrays

    def write_only_spill_files(self, arrays):
        if is_spill_writable and self._path.parent.name == "spill":
            write_arrays(self, arrays)

    monkeypatch.setattr(CachedVideo, "write_arrays", write_only_spill_files)
    if not is_spill_writable:
        with pytest.raises(AvgazeError, match="3 files that could not be written"):
            read_training_features(network, ingested)
        return
    with store_features(network, ingested) as read_features:
        monkeypatch.setattr(Dinov2, "forward", None)
        assert read_features(CLIPS)["keys"].shape == (len(CLIPS), 2, 9, 12, 65)


def test_store_features_reports_insufficient_disk_space(network, ingested, monkeypatch):
    monkeypatch.setattr(feature_store, "_get_max_resident_bytes", lambda _: 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(AvgazeError, match="free disk space for features"):
        read_training_features(network, ingested)


@pytest.mark.gpu
@needs_cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_features_do_not_wait_for_device(ingested):
    network = FastNetwork(FastSettings(**TINY_FAST_SETTINGS)).cuda()
    with (
        store_features(network, ingested) as read_stored,
        open_feature_reader(network, ingested, use_frame_cache=False) as read_computed,
    ):
        torch.cuda.set_sync_debug_mode("error")
        try:
            batch = read_stored(CLIPS) | read_computed(CLIPS)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(tensor.is_cuda and tensor.isfinite().all() for tensor in batch.values())
