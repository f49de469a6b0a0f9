"""Saliency metrics as the MIT benchmark defines them, and the two-stream paper's χ² and NCC.

They take batches of maps, as NumPy arrays or as torch tensors on any device that has float64.
Where MIT's code draws random numbers (noise that breaks ties, samples of negatives), these
functions return the exact expected value. An undefined score is NaN.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from avgaze.config.table import MetricName
from avgaze.preprocessing.shards.arrays import Array, cast_array, get_namespace
from avgaze.training.scoring.map_operations import (
    apply_logarithm,
    count_below,
    find_value_range,
    flatten_maps,
    gather_pixels,
    move_like,
    select_pixels,
    sort_values,
    sum_pixels,
)

METRICS: tuple[MetricName, ...] = get_args(MetricName)
_EPSILON = 2.0**-52  # MATLAB's eps.
_LEVEL_COUNT = 11  # AUC-Borji and shuffled AUC have thresholds at 0, 0.1, ..., 1.

PixelIndices = NDArray[np.int64]


class MapStatistics:
    """(..., height, width) maps, with the float64 statistics of each that several metrics share."""

    def __init__(self, values: Array) -> None:
        xp = get_namespace(values)
        self.values, self.size = values, values.shape[-2] * values.shape[-1]
        self.minimum, self.maximum = (cast_array(v, xp.float64) for v in find_value_range(values))
        self.is_varying = self.minimum < self.maximum
        self.total = sum_pixels(values)
        self.mean = self.total / self.size
        self.sum_above_minimum = self.total - self.minimum * self.size

    def to_operand(self, numbers: Array) -> Array:
        """Return `numbers`, one for each map, in the type and shape to combine with `values`."""
        return cast_array(numbers, self.values.dtype)[..., None, None]

    def subtract_mean(self) -> Array:
        """Return each map minus its mean."""
        return self.values - self.to_operand(self.mean)

    def to_probabilities(self, values: Array) -> Array:
        """Return the (..., n) `values` on the scale where each map starts at 0 and sums to 1."""
        return (values - self.minimum[..., None]) / self.sum_above_minimum[..., None]


class GroundTruth:
    """The gaze on a batch of frames, in the library and on the device of `densities`.

    `densities` is (frame, height, width) and non-negative. `fixated` has the flat indices of each
    frame's pixels with gaze, and `negatives` those of shuffled AUC's negatives. With
    `exclude_fixated`, `negatives` has each fixated pixel once, and a frame's own do not count.
    `prior` is the map that is the baseline of information gain.
    """

    def __init__(
        self,
        densities: Array,
        fixated: Sequence[PixelIndices],
        negatives: Array,
        prior: MapStatistics,
        *,
        exclude_fixated: bool = False,
    ) -> None:
        self.density, self.negatives, self.prior = MapStatistics(densities), negatives, prior
        self.exclude_fixated = exclude_fixated
        padded = np.full((len(fixated), max(1, *map(len, fixated))), -1)
        for row, pixels in zip(padded, map(np.unique, fixated), strict=True):
            row[: len(pixels)] = pixels
        self.fixated = move_like(padded, densities)
        self.is_fixated = self.fixated >= 0
        self.fixated_count = self.is_fixated.sum(-1, dtype=get_namespace(densities).float64)

    def average_over_fixated(self, values: Array) -> Array:
        """Return the means of (..., frame, n) `values` that are padded as `fixated` is."""
        xp = get_namespace(values)
        return xp.where(self.is_fixated, values, 0).sum(-1, dtype=xp.float64) / self.fixated_count

    @cached_property
    def squared_deviations(self) -> Array:
        """Each density's sum of squared deviations from its mean."""
        centered = self.density.subtract_mean()
        return sum_pixels(centered, centered)


class MapComparison:
    """Computes the metrics of (..., frame, height, width) `predictions`, as (..., frame) arrays.

    The predictions have the size of the densities in `truth`. Those that `is_uniform` marks get the
    scores of a uniform map, in place of undefined ones. The methods compute every score, and then
    replace those that are undefined, because a branch would wait for the device.
    """

    def __init__(
        self, predictions: Array, truth: GroundTruth, is_uniform: Array | None = None
    ) -> None:
        self._xp = xp = get_namespace(predictions)
        self._predicted, self._truth = MapStatistics(predictions), truth
        self._density = truth.density
        is_varying = self._predicted.is_varying
        self._is_uniform = xp.zeros_like(is_varying) if is_uniform is None else is_uniform
        self._both_vary = is_varying & truth.density.is_varying
        self._has_ranking = is_varying & (truth.fixated_count > 0)
        self._fixated_values = gather_pixels(predictions, truth.fixated)

    def compute_scores(self, metrics: Iterable[str] = METRICS) -> Array:
        """Return (..., frame, metric) scores, each from the method `compute_<metric>`."""
        with np.errstate(all="ignore"):
            return self._xp.stack([getattr(self, f"compute_{metric}")() for metric in metrics], -1)

    def _select_scores(self, scores: Array, is_defined: Array, uniform_scores: Array) -> Array:
        where = self._xp.where
        return where(self._is_uniform, uniform_scores, where(is_defined, scores, math.nan))

    @cached_property
    def _variance_and_covariance(self) -> tuple[Array, Array]:
        """The prediction's variance, and its covariance with the density, as sums over pixels."""
        centered = self._predicted.subtract_mean()
        return sum_pixels(centered, centered), sum_pixels(centered, self._density.values)

    def compute_cc(self) -> Array:
        """Return CC, Pearson's correlation between the prediction and the density."""
        variance, covariance = self._variance_and_covariance
        scores = covariance / self._xp.sqrt(variance * self._truth.squared_deviations)
        return self._select_scores(scores, self._both_vary, 0)

    def compute_nss(self) -> Array:
        """Return NSS, the mean z-score of the prediction at the fixated pixels."""
        predicted = self._predicted
        deviation = self._xp.sqrt(self._variance_and_covariance[0] / (predicted.size - 1))
        fixated_mean = self._truth.average_over_fixated(self._fixated_values)
        scores = (fixated_mean - predicted.mean) / deviation
        return self._select_scores(scores, self._has_ranking, 0)

    def compute_sim(self) -> Array:
        """Return SIM, the histogram intersection of the two normalized maps."""
        xp, predicted, density = self._xp, self._predicted, self._density
        # Rescale the prediction to the density's scale, which avoids normalizing both.
        scale = density.sum_above_minimum / predicted.sum_above_minimum
        overlap = predicted.values - predicted.to_operand(predicted.minimum)
        overlap *= predicted.to_operand(xp.where(self._is_uniform, 0, scale))
        overlap += predicted.to_operand(xp.where(self._is_uniform, density.mean, density.minimum))
        xp.minimum(overlap, density.values, out=overlap)
        scores = (sum_pixels(overlap) - density.minimum * density.size) / density.sum_above_minimum
        is_defined = self._both_vary | (predicted.maximum == 0) | (density.maximum == 0)
        return self._select_scores(
            xp.where(self._both_vary, scores, 0),
            is_defined,
            xp.where(density.is_varying, scores, 1),
        )

    @cached_property
    def _distribution(self) -> Array:
        """The prediction as a distribution plus `_EPSILON`, scaled to the sum of the density.

        Negative values, which bicubic resizing can produce, count as 0.
        """
        xp, predicted, density = self._xp, self._predicted, self._density
        values = predicted.values.clip(0, math.inf)
        scale = xp.where(self._has_mass & ~self._is_uniform, density.total / sum_pixels(values), 0)
        values *= predicted.to_operand(scale)
        floor = xp.where(self._is_uniform, density.mean, _EPSILON * density.total)
        values += predicted.to_operand(floor)
        return values

    @cached_property
    def _has_mass(self) -> Array:
        """Whether both maps have a positive value."""
        return ((self._predicted.maximum > 0) | self._is_uniform) & (self._density.maximum > 0)

    def compute_kld(self) -> Array:
        """Return KLD, the Kullback-Leibler divergence KL(density ‖ prediction), in nats."""
        density = self._density
        ratios = density.values / self._distribution
        ratios += _EPSILON
        scores = sum_pixels(apply_logarithm(ratios), density.values) / density.total
        return self._xp.where(density.maximum > 0, scores, 0)

    def compute_chi2(self) -> Array:
        """Return the χ² distance, sum((p - q)² / (p + q)) / 2, as 1 - 2 * sum(pq / (p + q))."""
        xp, density = self._xp, self._density
        fractions = self._distribution + density.values
        xp.divide(self._distribution, fractions, out=fractions)
        scores = 1 - 2 * sum_pixels(fractions, density.values) / density.total
        return xp.where(self._has_mass, scores, math.nan)

    def compute_ncc(self) -> Array:
        """Return NCC, the cosine similarity of the two non-negative maps."""
        xp, density, distribution = self._xp, self._density, self._distribution
        density_squares = self._truth.squared_deviations + density.total * density.mean
        norms = xp.sqrt(sum_pixels(distribution, distribution) * density_squares)
        return xp.where(self._has_mass, sum_pixels(distribution, density.values) / norms, math.nan)

    def compute_ig(self) -> Array:
        """Return the information gain over the prior, in bits per fixated pixel."""
        xp, truth, predicted = self._xp, self._truth, self._predicted

        def compute_log_likelihood(statistics: MapStatistics, values: Array) -> Array:
            probabilities = statistics.to_probabilities(values)
            return truth.average_over_fixated(xp.log2(_EPSILON + probabilities))

        prior_values = flatten_maps(truth.prior.values)[truth.fixated]
        baseline = compute_log_likelihood(truth.prior, prior_values)
        baseline = xp.where(truth.prior.is_varying, baseline, math.nan)
        scores = compute_log_likelihood(predicted, self._fixated_values) - baseline
        return self._select_scores(scores, self._has_ranking, -math.log2(predicted.size) - baseline)

    @cached_property
    def _thresholds(self) -> Array:
        """The `_LEVEL_COUNT` levels of each map, and then its sorted values at the fixated pixels.

        The padding is infinite, so it stays where `GroundTruth.fixated` has it.
        """
        xp, predicted = self._xp, self._predicted
        low, high = predicted.minimum[..., None], predicted.maximum[..., None]
        steps = xp.arange(_LEVEL_COUNT, dtype=xp.float64, device=low.device) / (_LEVEL_COUNT - 1)
        exact_levels = (1 - steps) * low + steps * high
        levels = cast_array(exact_levels, predicted.values.dtype)
        # Round up, as one step of float32 can be a large part of a nearly constant map's range.
        is_too_low = exact_levels - levels > (exact_levels - low) * xp.finfo(levels.dtype).eps
        levels = xp.where(is_too_low, xp.nextafter(levels, levels + math.inf), levels)
        fixated = sort_values(xp.where(self._truth.is_fixated, self._fixated_values, math.inf))
        return xp.concat([levels, fixated], -1)

    @cached_property
    def _pixel_counts(self) -> tuple[Array, Array]:
        """The numbers of pixels below each of `_thresholds`, and at or below it."""
        return count_below(flatten_maps(self._predicted.values), self._thresholds)

    @cached_property
    def _fixated_counts(self) -> tuple[Array, Array]:
        """The numbers of fixated pixels below each of `_thresholds`, and at or below it."""
        return count_below(self._thresholds[..., _LEVEL_COUNT:], self._thresholds)

    def compute_auc_judd(self) -> Array:
        """Return AUC-Judd, whose negatives are all pixels that are not fixated."""
        xp, fixated_count = self._xp, self._truth.fixated_count
        below, at_or_below, fixated_below, fixated_at_or_below = (
            counts[..., _LEVEL_COUNT:] for counts in (*self._pixel_counts, *self._fixated_counts)
        )
        tied, fixated_tied = at_or_below - below, fixated_at_or_below - fixated_below
        # MIT's noise would rank the fixated pixels uniformly among those with the same value.
        ranks = xp.arange(below.shape[-1], device=below.device)
        rank_in_tie = (ranks - fixated_below + 1) / (fixated_tied + 1)
        others_below = below - fixated_below + (tied - fixated_tied) * rank_in_tie
        other_count = self._predicted.size - fixated_count
        false_positive_rates = 1 - others_below / other_count[:, None]
        # The true positive rate rises in equal steps, so the trapezoids sum to this.
        mean_rate = self._truth.average_over_fixated(false_positive_rates)
        scores = 1 - mean_rate + false_positive_rates[..., 0] / (2 * fixated_count)
        return self._select_scores(scores, (fixated_count > 0) & (other_count > 0), 0.5)

    def _compute_thresholded_auc(self, negatives_below: Array, negative_count: Array) -> Array:
        """Return the area under the ROC curve. `negatives_below` has a count for each level."""
        fixated_below = self._fixated_counts[0][..., :_LEVEL_COUNT]
        y = 1 - fixated_below / self._truth.fixated_count[:, None]
        x = 1 - negatives_below / negative_count[:, None]
        # The curve starts at (1, 1). After the highest level, it goes to (0, 0).
        trapezoids = (y[..., :-1] + y[..., 1:]) * (x[..., :-1] - x[..., 1:])
        scores = (trapezoids.sum(-1) + y[..., -1] * x[..., -1]) / 2
        return self._select_scores(scores, self._has_ranking, 0.5)

    def compute_auc_borji(self) -> Array:
        """Return AUC-Borji, whose negatives are uniform over all pixels."""
        xp, fixated_count = self._xp, self._truth.fixated_count
        pixel_count = xp.full_like(fixated_count, self._predicted.size)
        below = self._pixel_counts[0][..., :_LEVEL_COUNT]
        return xp.where(
            fixated_count > 1, self._compute_thresholded_auc(below, pixel_count), math.nan
        )

    def compute_sauc(self) -> Array:
        """Return shuffled AUC, whose negatives are the pixels in `GroundTruth.negatives`."""
        xp, truth = self._xp, self._truth
        values = select_pixels(self._predicted.values, truth.negatives)
        below, _ = count_below(values, self._thresholds[..., :_LEVEL_COUNT])
        count = xp.full_like(truth.fixated_count, len(truth.negatives))
        if truth.exclude_fixated:
            below -= self._fixated_counts[0][..., :_LEVEL_COUNT]
            count -= truth.fixated_count
        return xp.where(count > 0, self._compute_thresholded_auc(below, count), math.nan)
