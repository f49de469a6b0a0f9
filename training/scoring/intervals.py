"""Means over videos, with a 95% confidence interval for the mean over similar videos."""

import math
from collections.abc import Hashable, Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

INTERVAL_NOTE = (
    "95% intervals are Student's t intervals over videos, widened for small samples; "
    "one video gives none."
)
METRIC_BOUNDS = {
    **dict.fromkeys(("sim", "auc_judd", "auc_borji", "sauc", "chi2", "ncc"), (0.0, 1.0)),
    **dict.fromkeys(("nss", "ig"), (-math.inf, math.inf)),
    "cc": (-1.0, 1.0),
    "kld": (0.0, math.inf),
}
_TAIL_PROBABILITY = 0.025
_INTEGRATION_STEP_COUNT = 100_000


class Estimate(NamedTuple):
    """A mean over `videos` videos, with its 95% confidence interval from `low` to `high`."""

    mean: float | None
    low: float | None  # None for fewer than two videos.
    high: float | None
    videos: int


def estimate_mean(
    scores: Iterable[tuple[Hashable, float | None]],
    bounds: tuple[float, float] = (-math.inf, math.inf),
) -> Estimate:
    """Return the mean of (video, score) pairs, with its interval clipped to `bounds`.

    A video that is tested twice has twice the weight in the mean, but is one observation.
    """
    by_video: dict[Hashable, list[float]] = {}
    for video, score in scores:
        if score is not None:
            by_video.setdefault(video, []).append(score)
    if not by_video:
        return Estimate(None, None, None, 0)
    sums, counts = np.array([(sum(values), len(values)) for values in by_video.values()]).T
    mean, video_count = float(sums.sum() / counts.sum()), len(sums)
    if video_count == 1:
        return Estimate(mean, None, None, 1)
    weights = counts / counts.sum()
    standard_error = math.sqrt((sums / counts).var(ddof=1) * (weights**2).sum())
    margin = _get_critical_value(video_count) * standard_error
    return Estimate(mean, max(mean - margin, bounds[0]), min(mean + margin, bounds[1]), video_count)


@cache
def _get_critical_value(video_count: int) -> float:
    """Return Student's t quantile, with each tail reduced by a fraction of 1 / `video_count`.

    Scores are skewed. On 3 to 5 samples of Beta(5, 2), the plain quantile covers only 93.5%.
    """
    # GPU nodes have no SciPy. With t = sqrt(df) * tan(angle), the density is cos(angle)^(df - 1).
    degrees_of_freedom = video_count - 1
    angles = np.linspace(0, np.pi / 2, _INTEGRATION_STEP_COUNT + 1)
    masses = np.cos((angles[:-1] + angles[1:]) / 2) ** (degrees_of_freedom - 1)
    coverages = np.append(0, masses.cumsum()) / masses.sum()
    angle = np.interp(1 - 2 * _TAIL_PROBABILITY * (1 - 1 / video_count), coverages, angles)
    # Rounded, because the last digits depend on the CPU's vector instructions.
    return round(math.sqrt(degrees_of_freedom) * math.tan(angle), 6)


def subtract_scores(first: float | None, second: float | None) -> float | None:
    """Return `first` - `second`, or None if either is None."""
    return None if first is None or second is None else first - second


def get_difference_bounds(metric: str) -> tuple[float, float]:
    """Return the minimum and maximum possible difference between two scores of `metric`."""
    minimum, maximum = METRIC_BOUNDS[metric]
    return minimum - maximum, maximum - minimum


def format_difference(estimate: Estimate) -> str:
    """Return the signed mean, followed by its interval if it has one."""
    interval = "" if estimate.low is None else f" ({estimate.low:+z.3f}, {estimate.high:+z.3f})"
    return f"{estimate.mean:+z.3f}{interval}"
