"""Scoring batches of NumPy arrays and torch tensors."""

import math

import numpy as np
import pytest
import torch

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.shards.density import render_density_map
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.training.scoring.map_operations import blur_maps, count_below, resize_maps
from avgaze.training.scoring.metrics import METRICS, GroundTruth, MapComparison, MapStatistics
from avgaze.training.scoring.protocols import ObserverScorer, StandardScorer, StavisScorer

CUDA_MARKS = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"),
]
for_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=CUDA_MARKS)])
FRAMES = [10, 11, 12, 13]


def make_maps(size=(56, 40)):
    """Return (2, frame, height, width) maps: smooth, with ties at 0, and constant."""
    maps = np.stack(
        [
            render_density_map(points, size, sigma=0.1, aspect=1)
            for points in np.random.default_rng(0).random((8, 3, 2))
        ]
    )
    maps[2:5] = np.maximum(maps[2:5] - 0.5, 0)
    maps[5], maps[6] = 0, 0.3
    return maps.reshape(2, len(FRAMES), *size[::-1])


@pytest.mark.parametrize("level_count", [1, 3, 10**6])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_count_below_equals_direct_comparison(level_count, convert):
    generator = np.random.default_rng(0)
    values = generator.integers(0, level_count, (2, 40_000)).astype(np.float32) ** 3 - 5
    others = np.broadcast_to(np.float32([-6, 0.5, math.inf]), (2, 3))
    thresholds = np.hstack([values[:, :20], values.max(1, keepdims=True), others])
    below, at_or_below = count_below(convert(values), convert(thresholds))
    assert below.tolist() == (values[:, None] < thresholds[..., None]).sum(-1).tolist()
    assert at_or_below.tolist() == (values[:, None] <= thresholds[..., None]).sum(-1).tolist()


@for_each_device
@pytest.mark.parametrize("size", [(160, 90), (21, 17), (28, 20), (30, 90), (56, 41), (160, 1)])
def test_resize_maps_of_tensors_matches_opencv(device, size):
    maps = make_maps()
    actual = resize_maps(torch.tensor(maps, device=device), size)
    np.testing.assert_allclose(actual.cpu().numpy(), resize_maps(maps, size), atol=5e-6)


@for_each_device
@pytest.mark.parametrize("size", [(56, 40), (5, 3)])
def test_blur_maps_of_tensors_matches_opencv(device, size):
    maps = make_maps(size)
    actual = blur_maps(torch.tensor(maps, device=device), 2)
    np.testing.assert_allclose(actual.cpu().numpy(), blur_maps(maps, 2), atol=1e-6)


def test_metrics_read_no_tensor_value_on_host():
    maps, negatives = torch.empty(3, 2, 6, 8, device="meta"), torch.arange(5, device="meta")
    truth = GroundTruth(maps[0], [np.arange(3), np.arange(1)], negatives, MapStatistics(maps[0, 0]))
    scores = MapComparison(maps, truth).compute_scores()
    assert (scores.shape, scores.dtype) == ((3, 2, len(METRICS)), torch.float64)


class DatasetWithMaps(StoredDataset):
    """A dataset with source maps, whose frame 11 has one gaze point and whose frame 12 has none."""

    @property
    def index(self):
        return {video: {"map_size": np.ones(40)} for video in self.videos}

    def require_maps(self, fix):
        pass

    def read_points(self, video, frame=None):
        return super().read_points(video, frame)[: {11: 1, 12: 0}.get(frame)]

    def read_source_map(self, video, frame, size=None):
        points = self.read_points(video, frame)
        return np.rint(60 * render_density_map(points, (160, 120), sigma=0.05, aspect=4 / 3))


@pytest.fixture(params=[StandardScorer, ObserverScorer, StavisScorer])
def scorer(request, ingested_once, low_resolution_scoring):
    dataset_class = DatasetWithMaps if request.param is StavisScorer else StoredDataset
    return request.param(dataset_class(ingested_once.get_shard_directory("tiny")), "scene004")


def score_each_frame(scorer, maps):
    return [
        [list(scorer.score_frame(*pair).values()) for pair in zip(FRAMES, row, strict=True)]
        for row in maps
    ]


@pytest.mark.slow
def test_score_frames_does_not_depend_on_batch(scorer):
    actual = scorer.score_frames(FRAMES, make_maps())
    np.testing.assert_allclose(actual.values, score_each_frame(scorer, make_maps()), atol=1e-12)
    constant_indices = [] if isinstance(scorer, ObserverScorer) else [5, 6]
    assert np.flatnonzero(actual.is_constant).tolist() == constant_indices


@pytest.mark.slow
@for_each_device
def test_score_frames_of_tensors_matches_numpy_under_autocast(scorer, device):
    # At another size, `stavis` would move the ties from 0 to a level where rounding orders them.
    maps = make_maps((112, 112))
    with torch.autocast(device, torch.bfloat16):
        actual = scorer.score_frames(FRAMES, torch.tensor(maps, device=device))
    np.testing.assert_allclose(actual.values, score_each_frame(scorer, maps), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_score_frames_names_first_frame_that_is_not_finite(ingested_once, convert, value):
    scorer = StandardScorer(StoredDataset(ingested_once.get_shard_directory("tiny")), "scene004")
    maps = make_maps()[:, :3]
    maps[0, 2, 5, 5] = maps[1, 1, 5, 5] = value
    with pytest.raises(AvgazeError, match="frame 11 of scene004"):
        scorer.score_frames(FRAMES[:3], convert(maps))


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_sauc_and_ig_are_undefined_without_other_videos(convert):
    maps = convert(make_maps()[0, :1])
    truth = GroundTruth(maps, [np.arange(3)], convert(np.arange(0)), MapStatistics(0 * maps[0]))
    (scores,) = MapComparison(maps, truth).compute_scores().tolist()
    undefined = [metric for metric, score in zip(METRICS, scores, strict=True) if math.isnan(score)]
    assert undefined == ["sauc", "ig"]
