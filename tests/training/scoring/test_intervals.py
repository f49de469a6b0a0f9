"""The coverage of 95% intervals, by seeded simulation."""

import numpy as np
import pytest
from scipy import stats

from avgaze.training.scoring.intervals import Estimate, estimate_mean, format_difference

TRIAL_COUNT = 40_000  # A coverage then has a standard error of 0.1%.
DISTRIBUTIONS = {  # A sampler, and its true mean.
    "normal": (lambda rng, shape: rng.normal(0.5, 0.1, shape), 0.5),
    "beta": (lambda rng, shape: rng.beta(5, 2, shape), 5 / 7),
    "paired": (lambda rng, shape: rng.beta(5, 2, shape) - rng.normal(0.5, 0.05, shape), 3 / 14),
}


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("has_repeated_videos", [False, True])
def test_interval_covers_the_true_mean_at_every_video_count(distribution, has_repeated_videos):
    sample, true_mean = DISTRIBUTIONS[distribution]
    for video_count in (*range(2, 11), 20, 50):
        scores = sample(np.random.default_rng(video_count), (TRIAL_COUNT, video_count))
        test_counts = np.ones(video_count, int)
        if has_repeated_videos:  # Published folds can test a video twice.
            test_counts[::3] = 2
        videos = np.arange(video_count).repeat(test_counts)
        # The margin is a fixed multiple of the deviation, so two calls stand for all trials.
        estimates = [estimate_mean(zip(videos, row[videos], strict=True)) for row in scores[:2]]
        means, deviations = scores[:, videos].mean(axis=1), scores.std(axis=1, ddof=1)
        margins = deviations * (estimates[0].high - means[0]) / deviations[0]
        assert estimates[1] == pytest.approx(
            (means[1], means[1] - margins[1], means[1] + margins[1], video_count)
        )
        assert 0.94 < np.mean(np.abs(means - true_mean) <= margins) < 0.98, video_count


@pytest.mark.parametrize("video_count", [2, 3, 7, 30, 20_000])
def test_interval_matches_scipy(video_count):
    scores = np.random.default_rng(1).gamma(2, size=video_count)
    confidence = 0.95 + 0.05 / video_count
    expected = stats.t.interval(confidence, video_count - 1, scores.mean(), stats.sem(scores))
    actual = estimate_mean([*enumerate(scores), ("undefined", None)])
    assert actual == pytest.approx((scores.mean(), *expected, video_count), rel=1e-5)


def test_estimate_mean_has_no_interval_for_one_repeated_video():
    assert estimate_mean([("a", 0.25), ("a", 0.75)]) == (0.5, None, None, 1)


def test_interval_is_clipped_to_the_bounds():
    assert estimate_mean(enumerate([0.5, 1.0]), (0, 1)) == (0.75, 0, 1, 2)


def test_format_difference_has_no_negative_zero():
    assert format_difference(Estimate(-1e-5, -0.25, 0.25, 3)) == "+0.000 (-0.250, +0.250)"
