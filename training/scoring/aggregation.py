"""Per-frame scores of each video, and the means and counts that results report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from avgaze.artifacts.schemas import MetricMeans
from avgaze.training.scoring.metrics import METRICS
from avgaze.training.scoring.protocols import VideoScorer


@dataclass
class VideoScores:
    """The scores of one video, with a row for each of `scorer.frames`."""

    scorer: VideoScorer
    values: NDArray[np.float64] = field(init=False)  # (frame, metric), NaN where undefined.
    is_constant: NDArray[np.bool_] = field(init=False)

    def __post_init__(self) -> None:
        self.values = np.full((len(self.scorer.frames), len(METRICS)), np.nan)
        self.is_constant = np.zeros(len(self.scorer.frames), bool)

    @property
    def key_columns(self) -> dict[str, str]:
        """The `dataset` and `video` columns that identify this video in a table."""
        return {"dataset": self.scorer.dataset.name, "video": self.scorer.video}

    @property
    def means(self) -> MetricMeans:
        """Each metric's mean over the frames where it is defined, or None if there are none."""
        return _average_columns(self.values)


def _average_columns(values: NDArray[np.float64]) -> MetricMeans:
    defined = (column[~np.isnan(column)] for column in values.T)
    return {m: float(v.mean()) if len(v) else None for m, v in zip(METRICS, defined, strict=True)}


def average_over_videos(all_scores: Sequence[VideoScores]) -> MetricMeans:
    """Return each metric's mean over the videos' means, so every video has equal weight."""
    return _average_columns(
        np.array([list(video_scores.means.values()) for video_scores in all_scores], np.float64)
    )


def count_frames(all_scores: Sequence[VideoScores]) -> dict[str, Any]:
    """Return the numbers of scored, excluded and constant frames, and of undefined scores."""
    excluded_counts: Counter[str] = Counter()
    for video_scores in all_scores:
        excluded_counts.update(video_scores.scorer.excluded_frame_counts)
    undefined = sum(np.isnan(video_scores.values).sum(axis=0) for video_scores in all_scores)
    return {
        "scored": sum(len(video_scores.values) for video_scores in all_scores),
        **{f"left_out_{reason}": count for reason, count in excluded_counts.items()},
        "constant_prediction": sum(
            int(video_scores.is_constant.sum()) for video_scores in all_scores
        ),
        "undefined": dict(zip(METRICS, np.asarray(undefined).tolist(), strict=True)),
    }


def build_frame_table(all_scores: Sequence[VideoScores]) -> pa.Table:
    """Return a table with one row per scored frame. Undefined scores are null."""
    values = np.concatenate([video_scores.values for video_scores in all_scores])
    videos = np.arange(len(all_scores)).repeat(
        [len(video_scores.values) for video_scores in all_scores]
    )
    frames = np.concatenate([video_scores.scorer.frames for video_scores in all_scores])
    table = pa.Table.from_pylist([video_scores.key_columns for video_scores in all_scores]).take(
        videos
    )
    table = table.append_column("frame", pa.array(frames))
    for metric, column in zip(METRICS, values.T, strict=True):
        table = table.append_column(metric, pa.array(column, from_pandas=True))
    constant = np.concatenate([video_scores.is_constant for video_scores in all_scores])
    return table.append_column("constant_prediction", pa.array(constant))


def format_means(means: MetricMeans) -> str:
    """Return the defined `means` as one line of text."""
    return ", ".join(
        f"{metric} {value:.3f}" for metric, value in means.items() if value is not None
    )
