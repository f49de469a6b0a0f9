"""Per-video statistics: gaze loss, frames without gaze, audio status and observer agreement."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from avgaze.preprocessing.shards.playback import iter_audio_chunks
from avgaze.preprocessing.shards.reader import StoredDataset

_MISSING_REASONS = ("dropped_no_position", "dropped_no_time", "dropped_blink")
_OUTSIDE_VIDEO_REASONS = ("dropped_before_first_frame", "dropped_after_last_frame")
# These rows count neither as lost nor toward an observer's total.
_EXCLUDED_REASONS = ("dropped_duplicate", "dropped_unusable_file")
_MAX_AGREEMENT_FRAMES, _MAX_AGREEMENT_POINTS = 100, 200
_MAX_SILENT_AMPLITUDE = 10  # Of 32,768 (-70 dB). Encoded silence is not always zero.

QualityMetrics = dict[str, Any]


@dataclass(frozen=True)
class VideoStatistics:
    """The metrics of one video, overall and for each observer."""

    video: QualityMetrics
    observers: dict[str, QualityMetrics]


def compute_video_statistics(dataset: StoredDataset, video: str) -> VideoStatistics:
    """Return the quality metrics of `video`."""
    counts, n_frames = dataset.manifest["videos"][video], dataset.videos[video].n_frames
    observer_indices: dict[str | None, int] = {}
    point_observers = np.array(
        [
            observer_indices.setdefault(observer, len(observer_indices))
            for observer in dataset.read_observers(video)
        ],
        int,
    )
    scored_points, nss = _compute_agreement(dataset, video)
    row_counts = {
        name: outcomes
        for name, outcomes in counts["gaze_rows_by_observer"].items()
        if _count_eligible_rows(outcomes)
    }
    observers = {
        name: {
            **compute_loss_fractions(row_counts.get(name, {})),
            "frame_share": round_metric(
                (point_observers == observer_indices.get(name, -1)).sum() / n_frames
            ),
            "agreement_nss": average_metric(
                nss[point_observers[scored_points] == observer_indices.get(name, -1)]
            ),
        }
        for name in sorted(filter(None, {*observer_indices, *row_counts}))
    }
    frames_with_gaze = dataset.find_frames_with_gaze(video)
    video_metrics = {
        "frames": n_frames,
        "observers": len(observers) or None,
        **compute_loss_fractions(counts["gaze_rows"]),
        "empty_frame_share": round_metric(1 - len(frames_with_gaze) / n_frames),
        "sound": _classify_audio(dataset, video),
        "damage_reports": counts["frames"].get("damage_reports", 0),
        "agreement_nss": average_metric(nss),
    }
    return VideoStatistics(video_metrics, observers)


def _count_eligible_rows(rows: Mapping[str, int]) -> int:
    return rows.get("read", 0) - sum(rows.get(reason, 0) for reason in _EXCLUDED_REASONS)


def compute_loss_fractions(rows: Mapping[str, int]) -> QualityMetrics:
    """Return the fractions of gaze rows that are missing, off the frame or outside the video.

    `rows` has row counts by outcome. Duplicate rows and those of unusable files are excluded from
    the total, and the fractions are None if no rows remain.
    """
    counts, row_count = Counter(rows), _count_eligible_rows(rows)
    reasons_by_metric = {
        "missing_share": _MISSING_REASONS,
        "off_picture_share": ("dropped_off_picture",),
        "outside_video_share": _OUTSIDE_VIDEO_REASONS,
    }
    return {
        metric: round_metric(sum(map(counts.__getitem__, reasons)) / row_count)
        if row_count
        else None
        for metric, reasons in reasons_by_metric.items()
    }


def round_metric(value: Any) -> float:
    """Round `value` to the four decimals that are reported."""
    return round(float(value), 4)


def average_metric(values: Any) -> float | None:
    """Return the rounded mean of the `values` that are not None, or None if there are none."""
    defined_values = [value for value in values if value is not None]
    return round_metric(np.mean(defined_values)) if defined_values else None


def _classify_audio(dataset: StoredDataset, video: str) -> str:
    if not dataset.videos[video].has_audio:
        return "absent"
    chunks = iter_audio_chunks(dataset, video)
    is_audible = any(
        ((chunk > _MAX_SILENT_AMPLITUDE) | (chunk < -_MAX_SILENT_AMPLITUDE)).any()
        for chunk in chunks
    )
    return "present" if is_audible else "silent"


def compute_mean_agreement(dataset: StoredDataset, video: str) -> float | None:
    """Return the mean NSS at which the other observers predict one, or None with one observer."""
    return average_metric(_compute_agreement(dataset, video)[1])


def _compute_agreement(
    dataset: StoredDataset, video: str
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return a sample of point indices, and the leave-one-out NSS of each within its frame.

    The mean and variance of a sum of Gaussians have a closed form, so no map is rendered.
    """
    stored_video, frames = dataset.videos[video], dataset.read_point_frames(video)
    shape = np.array([1, stored_video.height / stored_video.width])
    sigma = dataset.get_sigma(video)
    gaussian_mean = 2 * np.pi * sigma**2 / shape.prod()  # One Gaussian's mean over the frame.
    shared_frames = np.flatnonzero(np.bincount(frames) > 1)
    sampled_frames = shared_frames[:: -(-len(shared_frames) // _MAX_AGREEMENT_FRAMES) or 1]
    starts, stops = np.searchsorted(frames, [sampled_frames, sampled_frames + 1])
    points = dataset.read_points(video)
    scored_points, scores = [np.empty(0, np.int64)], [np.empty(0)]
    # Frames with the same number of points are scored as one batch.
    for point_count in np.unique(stops - starts).tolist():
        offsets = np.arange(0, point_count, -(-point_count // _MAX_AGREEMENT_POINTS))
        rows = starts[stops - starts == point_count, None] + offsets  # (frame, point)
        x, y = np.moveaxis(points[rows] * shape / sigma, 2, 0)
        squared_distances = (x[..., None] - x[:, None]) ** 2 + (y[..., None] - y[:, None]) ** 2
        overlaps = np.exp(-squared_distances / 4)
        map_values, map_mean = (overlaps**2).sum(axis=2) - 1, gaussian_mean * (len(offsets) - 1)
        other_overlaps = overlaps.sum(axis=(1, 2))[:, None] - 2 * overlaps.sum(axis=2) + 1
        variance = gaussian_mean / 2 * other_overlaps - map_mean**2
        is_defined = variance > 0  # False if the Gaussians are as wide as the frame.
        scored_points.append(rows[is_defined])
        scores.append((map_values - map_mean)[is_defined] / np.sqrt(variance[is_defined]))
    order = np.concatenate(scored_points).argsort()
    return np.concatenate(scored_points)[order], np.concatenate(scores)[order]
