"""The scoring protocols: which frames are scored, and how a map is compared with their gaze."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from threading import Condition, Lock
from typing import NamedTuple, Self, override

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from avgaze.core.errors import AvgazeError
from avgaze.filesystem.hashing import hash_json
from avgaze.preprocessing.shards.arrays import Array, get_namespace
from avgaze.preprocessing.shards.density import (
    GazePoints,
    compute_pixel_indices,
    pad_points,
    render_density_map,
    render_density_maps,
)
from avgaze.preprocessing.shards.reader import Size, StoredDataset
from avgaze.preprocessing.splits.duplicates import VideoKey
from avgaze.training.scoring.map_operations import (
    blur_maps,
    find_value_range,
    move_like,
    resize_maps,
    to_numpy,
)
from avgaze.training.scoring.metrics import METRICS, GroundTruth, MapComparison, MapStatistics

SaliencyMap = NDArray[np.float32]

_SCORING_WIDTH = 640
_NEGATIVE_COUNT = 20_000
_VIDEOS_PER_SAMPLING_PASS = 32  # The negatives of this many videos take 10 MB.
_CACHED_VIDEO_COUNT = 4  # Videos are scored in sequence, so few need their large arrays cached.
_PRIOR_GRID, _PRIOR_SIGMA = (64, 48), 0.1
_STAVIS_SIZE, _STAVIS_BLUR_PX = (112, 112), 2
# The most frames and predicted pixels in a batch: what fits a CPU's cache, and keeps a GPU busy.
_HOST_BATCH_LIMITS, _DEVICE_BATCH_LIMITS = (8, 2**20), (32, 2**25)
_HOST = np.empty(0)  # A reference for `move_like`.
# Threads take turns on a device, so that its memory holds the intermediate maps of one batch.
_device_lock = Lock()


class BatchScores(NamedTuple):
    """The results for (..., frame, height, width) predictions, on the host."""

    values: NDArray[np.float64]  # (..., frame, metric), NaN where undefined.
    is_constant: NDArray[np.bool_]  # (..., frame)


class VideoScorer(ABC):
    """Scores the frames of one video under one protocol, at the resolution `size`.

    `frames` lists the frames to score, and `excluded_frame_counts` counts the others by reason.
    """

    skipped_start_frame_count = 0
    _has_own_negatives = False  # Whether shuffled AUC's negatives come from this video's gaze.
    frames: list[int]
    excluded_frame_counts: dict[str, int]

    def __init__(self, dataset: StoredDataset, video: str, size: Size) -> None:
        self.dataset, self.video, self.size = dataset, video, size
        self.stored = dataset.videos[video]
        self.aspect = self.stored.width / self.stored.height

    @property
    def video_key(self) -> VideoKey:
        """The dataset name and the video name."""
        return self.dataset.name, self.video

    def copy_without_frames(self, reason: str) -> Self:
        """Return a copy that scores no frame, and counts `frames` as excluded for `reason`."""
        scorer = copy.copy(self)
        scorer.frames = []
        scorer.excluded_frame_counts = self.excluded_frame_counts | {reason: len(self.frames)}
        return scorer

    def get_batch_size(self, maps_per_frame: int = 1, *, on_device: bool = False) -> int:
        """Return the number of frames to pass to `score_frames` in one call."""
        frame_count, pixel_count = _DEVICE_BATCH_LIMITS if on_device else _HOST_BATCH_LIMITS
        return max(1, min(frame_count, pixel_count // (maps_per_frame * math.prod(self.size))))

    def score_frames(self, frames: Sequence[int], predictions: Array) -> BatchScores:
        """Score (..., frame, height, width) float32 `predictions`, of any size, on `frames`.

        Tensors are scored on their device. The leading axes share the work on the ground truth.
        """
        xp = get_namespace(predictions)
        predictions = self._get_effective_predictions(frames, predictions)
        densities = self._get_densities(frames, predictions)
        fixated = [compute_pixel_indices(self.get_points(frame), self.size) for frame in frames]
        negatives, prior = self.get_negatives_and_prior(predictions)
        with nullcontext() if xp is np else _device_lock, np.errstate(all="ignore"):
            low, high = find_value_range(predictions)
            is_constant, is_finite = low == high, xp.isfinite(low) & xp.isfinite(high)
            # Resizing would add rounding errors to any constant but 0.
            predictions = predictions * ~is_constant[..., None, None]
            truth = GroundTruth(
                densities, fixated, negatives, prior, exclude_fixated=self._has_own_negatives
            )
            values = self._compare_maps(predictions, is_constant, truth).compute_scores()
        if len(invalid_rows := np.nonzero(~to_numpy(is_finite))[-1]):
            raise AvgazeError(
                f"frame {frames[invalid_rows.min()]} of {self.video}",
                "a map of finite values",
                "NaN or infinity",
                "train again with a lower training.learning_rate",
            )
        return BatchScores(to_numpy(values), to_numpy(is_constant))

    def score_frame(self, frame: int, prediction: SaliencyMap) -> dict[str, float]:
        """Return each metric's score of `prediction`, a map of any size, on `frame`."""
        (values,) = self.score_frames([frame], prediction[None]).values.tolist()
        return dict(zip(METRICS, values, strict=True))

    @cached(
        LRUCache(_CACHED_VIDEO_COUNT),
        lambda scorer, reference=_HOST: (scorer, type(reference), reference.device),
        condition=Condition(),
    )
    def get_negatives_and_prior(self, reference: Array = _HOST) -> tuple[Array, MapStatistics]:
        """Return shuffled AUC's negatives, and the density of the gaze in the other videos.

        They are in the library and on the device of `reference`.
        """
        points = _get_negative_points(self.dataset, self.video)
        prior = render_density_map(points, _PRIOR_GRID, sigma=_PRIOR_SIGMA, aspect=self.aspect)
        prior = resize_maps(prior, self.size)
        if self._has_own_negatives:
            own_points = self.dataset.read_points(self.video)
            negatives = np.unique(compute_pixel_indices(own_points, self.size))
        else:  # Sorted, because gathering in order makes better use of the CPU cache.
            negatives = np.sort(compute_pixel_indices(points, self.size))
        return move_like(negatives, reference), MapStatistics(move_like(prior, reference))

    def get_points(self, frame: int) -> GazePoints:
        """Return the gaze points that are the ground truth of `frame`."""
        return self.dataset.read_points(self.video, frame)

    def get_ground_truth(self, frame: int) -> SaliencyMap:
        """Return the gaze density of `frame`."""
        return np.asarray(self._get_densities([frame], _HOST)[0])

    def get_effective_prediction(self, frame: int, prediction: SaliencyMap) -> SaliencyMap:
        """Return the map that is scored for `frame`, given the model's `prediction`."""
        return np.asarray(self._get_effective_predictions([frame], prediction[None])[0])

    def _get_effective_predictions(self, frames: Sequence[int], predictions: Array) -> Array:
        return predictions

    @abstractmethod
    def _get_densities(self, frames: Sequence[int], reference: Array) -> Array:
        """Return the densities of `frames`, in the library and on the device of `reference`."""

    @abstractmethod
    def _compare_maps(
        self, predictions: Array, is_constant: Array, truth: GroundTruth
    ) -> MapComparison:
        """Prepare `predictions` as the protocol requires, and return their comparison."""


class StandardScorer(VideoScorer):
    """The `standard` protocol: each frame with gaze, against the density of its points."""

    def __init__(self, dataset: StoredDataset, video: str) -> None:
        stored = dataset.videos[video]
        super().__init__(
            dataset,
            video,
            (_SCORING_WIDTH, max(1, round(_SCORING_WIDTH * stored.height / stored.width))),
        )
        self.frames = dataset.find_frames_with_gaze(video).tolist()
        self.excluded_frame_counts = {"without_gaze": stored.n_frames - len(self.frames)}

    def _draw_densities(self, point_sets: Sequence[GazePoints], reference: Array) -> Array:
        points, sigma = pad_points(point_sets), self.dataset.get_sigma(self.video)
        return render_density_maps(
            move_like(points, reference), self.size, sigma=sigma, aspect=self.aspect
        )

    @override
    def _get_densities(self, frames: Sequence[int], reference: Array) -> Array:
        return self._draw_densities([self.get_points(frame) for frame in frames], reference)

    @override
    def _compare_maps(
        self, predictions: Array, is_constant: Array, truth: GroundTruth
    ) -> MapComparison:
        # A constant map gets chance scores. Excluding it as NaN would inflate the model's means.
        return MapComparison(resize_maps(predictions, self.size), truth, is_uniform=is_constant)


class ObserverScorer(StandardScorer):
    """The `observers` baseline: half of a video's observers predict the other half."""

    def __init__(self, dataset: StoredDataset, video: str) -> None:
        super().__init__(dataset, video)
        point_frames, halves = self._split_observers()
        if self.frames and (halves < 0).all():
            fix = "use the dataset's original release, which names observers, or another baseline"
            raise AvgazeError(
                f"{dataset.name}: {video}",
                "gaze points with known observers",
                f"{len(halves):,} points without an observer",
                fix,
            )
        frames_with_both_halves = np.intersect1d(*(point_frames[halves == half] for half in (0, 1)))
        self.excluded_frame_counts["without_both_halves"] = len(self.frames) - len(
            frames_with_both_halves
        )
        self.frames = frames_with_both_halves.tolist()

    @cached(LRUCache(_CACHED_VIDEO_COUNT), condition=Condition())
    def _split_observers(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return each point's frame, and its observer's half: 0, 1, or -1 if unknown."""
        observers = self.dataset.read_observers(self.video).tolist()
        names = sorted(set(observers) - {None}, key=hash_json)
        half_by_observer = {name: number % 2 for number, name in enumerate(names)}
        halves = np.array([half_by_observer.get(observer, -1) for observer in observers])
        return self.dataset.read_point_frames(self.video), halves

    @override
    def get_points(self, frame: int, half: int = 1) -> GazePoints:
        point_frames, halves = self._split_observers()
        span = slice(*np.searchsorted(point_frames, [frame, frame + 1]))
        return super().get_points(frame).compress(halves[span] == half, axis=0)

    @override
    def _get_effective_predictions(self, frames: Sequence[int], predictions: Array) -> Array:
        maps = self._draw_densities([self.get_points(frame, 0) for frame in frames], predictions)
        shape = (*predictions.shape[:-2], *maps.shape[-2:])
        return get_namespace(maps).broadcast_to(maps, shape)


class StavisScorer(VideoScorer):
    """The `stavis` protocol, which reproduces the evaluation code behind the published scores.

    It scores a model's output, which STAViS saves at 112x112 in 8 bits before that code runs.
    """

    skipped_start_frame_count = 8
    _has_own_negatives = True

    def __init__(self, dataset: StoredDataset, video: str) -> None:
        dataset.require_maps("use the protocol `standard`")
        frame_count = dataset.videos[video].n_frames
        mapped = np.flatnonzero(dataset.index[video]["map_size"]).tolist()
        height, width = dataset.read_source_map(video, mapped[0]).shape
        super().__init__(dataset, video, (width, height))
        self.frames = [frame for frame in mapped if frame >= self.skipped_start_frame_count]
        at_start = min(self.skipped_start_frame_count, frame_count)
        self.excluded_frame_counts = {
            "at_start": at_start,
            "without_map": frame_count - at_start - len(self.frames),
        }

    @override
    def _get_densities(self, frames: Sequence[int], reference: Array) -> Array:
        maps = [self.dataset.read_source_map(self.video, frame, self.size) for frame in frames]
        return move_like(np.stack(maps), reference)

    def _prepare_maps(self, predictions: Array) -> Array:
        """Return the maps to blur."""
        return _normalize_range(resize_maps(predictions, _STAVIS_SIZE)).round()

    @override
    def _compare_maps(
        self, predictions: Array, is_constant: Array, truth: GroundTruth
    ) -> MapComparison:
        blurred = blur_maps(self._prepare_maps(predictions), _STAVIS_BLUR_PX)
        return MapComparison(resize_maps(blurred, self.size), truth)


class StavisFileScorer(StavisScorer):
    """The `stavis` protocol for a saved map, which STAViS's code blurs at the map's own size."""

    @override
    def _prepare_maps(self, predictions: Array) -> Array:
        """Rescale the values of `predictions`, without resizing or quantizing them."""
        return _normalize_range(predictions)


SCORERS: dict[str, type[StandardScorer | StavisScorer]] = {
    "standard": StandardScorer,
    "stavis": StavisScorer,
}
FILE_SCORERS = SCORERS | {"stavis": StavisFileScorer}


def _normalize_range(maps: Array) -> Array:
    """Scale each of `maps` to run from 0 to 255. A constant map becomes 0."""
    low, high = (bound[..., None, None] for bound in find_value_range(maps))
    return (maps - low) / get_namespace(maps).where(low < high, high - low, 1) * 255


def _get_negative_points(dataset: StoredDataset, video: str) -> GazePoints:
    """Return a fixed sample of the other videos' points.

    Repeated points are kept, because they carry the center bias.
    """
    names = tuple(dataset.videos)
    first_index = names.index(video) // _VIDEOS_PER_SAMPLING_PASS * _VIDEOS_PER_SAMPLING_PASS
    return _sample_negative_points(
        dataset, names[first_index : first_index + _VIDEOS_PER_SAMPLING_PASS]
    )[video]


@cached(LRUCache(1), lambda dataset, videos: (dataset.digest, videos), condition=Condition())
def _sample_negative_points(
    dataset: StoredDataset, videos: tuple[str, ...]
) -> dict[str, GazePoints]:
    """Sample the negatives of each of `videos`, in one pass over the gaze.

    Changing how they are drawn would change stored scores.
    """
    total_count = sum(map(dataset.count_points, dataset.videos))
    fractions = {
        v: _NEGATIVE_COUNT / max(total_count - dataset.count_points(v), _NEGATIVE_COUNT)
        for v in videos
    }
    generators = {video: np.random.default_rng(0) for video in videos}
    samples = {video: [np.empty((0, 2))] for video in videos}
    for other in dataset.videos:
        points = dataset.read_points(other)
        for video in fractions.keys() - {other}:
            sample_count = math.ceil(fractions[video] * len(points))
            samples[video].append(generators[video].choice(points, sample_count, replace=False))
    return {video: np.concatenate(parts) for video, parts in samples.items()}
