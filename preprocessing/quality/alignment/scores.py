"""Scores of how well one video's gaze fits its content under each candidate correction."""

from dataclasses import dataclass

import numpy as np
import scipy  # Its slow submodules load on first use, and a cached audit uses none.
from numpy.typing import NDArray

from avgaze.preprocessing.media.timeline import MICROSECONDS
from avgaze.preprocessing.quality.alignment.transforms import (
    DELAY_STEPS,
    FACTORS,
    IDENTITY_INDEX,
    OFFSETS,
    SHRINK_PENALTIES,
)
from avgaze.preprocessing.quality.alignment.visual_features import (
    CELL_X,
    CELL_Y,
    GRID_SIZE,
    STEP_S,
    AlignmentFeatures,
    GridMaps,
)
from avgaze.preprocessing.shards.playback import read_timeline
from avgaze.preprocessing.shards.reader import StoredDataset

MIN_DURATION_S = 3
_REACTION_STEPS = 2
_CUT_WEIGHT = 0.6
_MAX_POINTS = 1200
# A term of the logits in `AlignmentFeatures.saliency`, fitted together with them.
_CENTER_BIAS = -7.7 * (CELL_X - 0.5) ** 2 - 16 * (CELL_Y - 0.46) ** 2
_UNIFORM_FRACTION = 0.1  # Of gaze that is modeled as uniformly distributed.

ScoreArray = NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class GazeTrack:
    """The gaze points of one video, sorted by frame."""

    frames: NDArray[np.int64]
    points: NDArray[np.float64]  # (n, xy)
    bounds_s: NDArray[np.float64]  # The start time of each frame, and the end of the last.

    @classmethod
    def from_dataset(cls, dataset: StoredDataset, video: str) -> GazeTrack:
        """Read the gaze of `video`."""
        frames, points = dataset.read_point_frames(video), dataset.read_points(video)
        bounds_s = read_timeline(dataset, video).bounds_us / MICROSECONDS
        return cls(frames=frames, points=points, bounds_s=bounds_s)


@dataclass(frozen=True, kw_only=True)
class AlignmentScores:
    """One video's scores for each candidate delay and spatial transform."""

    timing: ScoreArray  # For each of `DELAY_STEPS`, in standard deviations of chance.
    # The next three are log-likelihoods per point, relative to the uncorrected gaze.
    spatial: ScoreArray  # For each of `TRANSFORMS`.
    spatial_without_center_bias: ScoreArray
    temporal: ScoreArray  # For each of `DELAY_STEPS`.
    gap_delay_s: float | None  # The delay implied by a gap in the gaze at exactly one end.


def get_skip_reason(features: AlignmentFeatures, gaze: GazeTrack) -> str | None:
    """Return the reason why the video cannot be audited, or None if it can."""
    points_per_step = np.bincount(gaze.frames, minlength=len(gaze.bounds_s))[features.frames]
    if np.count_nonzero(points_per_step) * STEP_S < MIN_DURATION_S:
        return f"less than {MIN_DURATION_S} s of gaze"
    if np.count_nonzero(points_per_step > 1) * STEP_S < MIN_DURATION_S:
        return f"less than {MIN_DURATION_S} s with gaze from two or more observers"
    if features.is_still:
        return "no motion in the video"
    return None if _has_trajectory(gaze) else "the mean gaze position does not move"


def _has_trajectory(gaze: GazeTrack) -> bool:
    """Return whether the mean gaze position moves coherently, and not only by jitter."""
    _, starts, counts = np.unique(gaze.frames, return_index=True, return_counts=True)
    trajectory = np.add.reduceat(gaze.points, starts) / counts[:, None]
    trajectory -= trajectory.mean(axis=0)
    autocovariance = (trajectory[1:] * trajectory[:-1]).sum() / len(trajectory)
    return bool(autocovariance > max(0.003**2, 0.25 * (trajectory**2).sum() / len(trajectory)))


def compute_alignment_scores(features: AlignmentFeatures, gaze: GazeTrack) -> AlignmentScores:
    """Score `gaze` against `features` at each candidate delay and spatial transform."""
    starts = np.searchsorted(gaze.frames, [features.frames, features.frames + 1])
    points_by_step = [gaze.points[start:stop].astype(np.float32) for start, stop in starts.T]
    density = np.zeros((len(features.frames), *GRID_SIZE[::-1]), np.float32)
    for step_density, points in zip(density, points_by_step, strict=True):
        x, y = np.minimum(points * GRID_SIZE, np.subtract(GRID_SIZE, 1)).astype(np.int64).T
        np.add.at(step_density, (y, x), 1 / max(1, len(points)))
    density = scipy.ndimage.gaussian_filter(density, (0, 1.5, 1.5))[:, ::2, ::2]
    has_gaze = starts[1] > starts[0]
    motion_scores = _score_motion_correlation(features, density, has_gaze)
    timing = motion_scores + _score_cut_responses(features, density, has_gaze)

    saliency = features.saliency
    maps = _compute_log_likelihoods(saliency + _CENTER_BIAS), _compute_log_likelihoods(saliency)
    keyframe_indices, points = _sample_keyframe_points(features, points_by_step, 0)
    cells = _compute_cell_indices(
        keyframe_indices, (points - 0.5) * FACTORS[:, None] + 0.5 + OFFSETS[:, None]
    )
    spatial, unbiased = (
        _average_cells(likelihood_maps, cells) + SHRINK_PENALTIES for likelihood_maps in maps
    )
    temporal = [
        _average_cells(
            maps[0],
            _compute_cell_indices(*_sample_keyframe_points(features, points_by_step, delay_steps)),
        )
        for delay_steps in DELAY_STEPS.tolist()
    ]
    return AlignmentScores(
        timing=timing,
        spatial=spatial - spatial[IDENTITY_INDEX],
        spatial_without_center_bias=unbiased - unbiased[IDENTITY_INDEX],
        temporal=np.array(temporal) - spatial[IDENTITY_INDEX],
        gap_delay_s=_estimate_gap_delay_s(gaze),
    )


def _score_motion_correlation(
    features: AlignmentFeatures, density: GridMaps, has_gaze: NDArray[np.bool_]
) -> ScoreArray:
    """Return the temporal correlation of gaze density with local motion at each delay."""

    def remove_trend(maps: GridMaps, is_known: NDArray[np.bool_]) -> GridMaps:
        weights = is_known[:, None].astype(np.float32)
        flat = maps.reshape(len(maps), -1) * weights
        trend = scipy.ndimage.gaussian_filter1d(flat, 15, 0) / (
            scipy.ndimage.gaussian_filter1d(weights, 15, 0) + 1e-6
        )
        return np.asarray((flat - trend) * weights)

    step_count = len(density)
    motion = remove_trend(features.motion, features.has_motion)
    products = motion @ remove_trend(np.sqrt(density), has_gaze).T
    lags = np.arange(step_count) - np.arange(step_count)[:, None]
    # The spread over circular lags estimates the chance level for this video.
    chance_std = np.bincount((lags % step_count).ravel(), products.ravel()).std()
    return np.array(
        [
            products.trace(delay_steps + _REACTION_STEPS) / (chance_std + 1e-9)
            for delay_steps in DELAY_STEPS
        ]
    )


def _score_cut_responses(
    features: AlignmentFeatures, density: GridMaps, has_gaze: NDArray[np.bool_]
) -> ScoreArray:
    """Score each delay by the gaze shifts that follow cuts and the start of the video."""
    is_known = has_gaze[3:] & has_gaze[:-3]
    if not (is_known.any() and len(features.cuts)):
        return np.zeros(len(DELAY_STEPS))
    jump = np.abs(density[3:] - density[:-3]).sum(axis=(1, 2))
    mean_jump, jump_std = jump[is_known].mean(), jump[is_known].std() + 1e-6
    padding = DELAY_STEPS[-1] + 4
    z_scores = np.pad(np.clip((jump - mean_jump) / jump_std, -3, 3) * is_known, padding)
    after_cuts = z_scores[padding + 1 + features.cuts[:, None] + DELAY_STEPS]
    return np.asarray(_CUT_WEIGHT * after_cuts.sum(axis=0) / np.sqrt(len(features.cuts)))


def _estimate_gap_delay_s(gaze: GazeTrack) -> float | None:
    counts = np.bincount(gaze.frames)
    relative_counts = counts / np.median(counts[counts > 0])
    first = np.flatnonzero(relative_counts >= 0.5)[0]
    # Final fixations extend past a recording, so it ends where observers start to drop out.
    last = np.flatnonzero(relative_counts >= 0.85)[-1]
    leading_gap_s = gaze.bounds_s[first]
    trailing_gap_s = gaze.bounds_s[-1] - gaze.bounds_s[last + 1]
    if not min(leading_gap_s, trailing_gap_s) < 0.25 < max(leading_gap_s, trailing_gap_s):
        return None
    return float(leading_gap_s if leading_gap_s > trailing_gap_s else -trailing_gap_s)


def _compute_log_likelihoods(saliency: NDArray[np.floating]) -> GridMaps:
    """Return log-likelihood maps relative to uniform, with a border for points off the frame."""
    odds = scipy.special.softmax(saliency, axis=(1, 2)) * saliency[0].size
    bordered = np.pad(odds, ((0, 0), (1, 1), (1, 1)))
    return np.asarray(np.log((1 - _UNIFORM_FRACTION) * bordered + _UNIFORM_FRACTION), np.float32)


def _sample_keyframe_points(
    features: AlignmentFeatures, points_by_step: list[NDArray[np.float32]], delay_steps: int
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Return the keyframe indices and positions of a sample of points around each keyframe."""
    spans = np.maximum(features.keyframe_steps[:, None] + delay_steps + (-2, 3), 0)
    nearby_points = [
        np.concatenate([np.empty((0, 2), np.float32), *points_by_step[start:stop]])
        for start, stop in spans
    ]
    keyframe_indices = np.repeat(
        np.arange(len(nearby_points)), [len(points) for points in nearby_points]
    )
    selected = np.random.default_rng(0).permutation(len(keyframe_indices))[:_MAX_POINTS]
    return keyframe_indices[selected], np.concatenate(nearby_points)[selected]


def _compute_cell_indices(
    keyframe_indices: NDArray[np.int64], points: NDArray[np.floating]
) -> NDArray[np.int64]:
    """Return the flat index of each point in the maps of `_compute_log_likelihoods`."""
    x, y = (
        np.clip(points[..., axis] * side + 1, 0, side + 1).astype(np.int32)
        for axis, side in enumerate(GRID_SIZE)
    )
    return np.asarray((keyframe_indices * (GRID_SIZE[1] + 2) + y) * (GRID_SIZE[0] + 2) + x)


def _average_cells(maps: GridMaps, cells: NDArray[np.int64]) -> ScoreArray:
    return np.asarray(maps.take(cells).sum(axis=-1, dtype=np.float64) / max(1, cells.shape[-1]))
