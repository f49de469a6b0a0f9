"""The operations on batches of maps that NumPy and torch need different calls for.

Maps have the shape (..., height, width). With tensors, nothing here waits for the device, and no
result depends on autocast or TF32.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from avgaze.preprocessing.shards.arrays import Array, cast_array, get_namespace
from avgaze.preprocessing.shards.reader import Size

_BIN_COUNT = 4096
_MIN_BINNED_VALUE_COUNT = 30_000  # Fewer values are faster to sort than to bin.

# A separable OpenCV filter. It takes a map, the output map, the filter's parameter, and whether to
# filter horizontally as well as vertically.
_Filter = Callable[[Array, Array, int, bool], None]


def disable_blas_threads() -> AbstractContextManager[object]:
    """Return a context in which NumPy's BLAS has one thread, as its rounding depends on them."""
    context: AbstractContextManager[object] = threadpool_limits(1, "blas")
    return context


def move_like(array: NDArray[Any], reference: Array) -> Array:
    """Return `array` in the library and on the device of `reference`."""
    if (xp := get_namespace(reference)) is np:
        return array
    return xp.from_numpy(array).to(reference.device, non_blocking=True)


def to_numpy(array: Array) -> NDArray[Any]:
    """Return `array` on the host. For a tensor, this waits for its device."""
    return np.asarray(array if get_namespace(array) is np else array.cpu().numpy())


def flatten_maps(maps: Array) -> Array:
    """Return `maps` with the shape (..., pixel)."""
    return maps.reshape(*maps.shape[:-2], -1)


def find_value_range(maps: Array) -> tuple[Array, Array]:
    """Return the minimum and the maximum of each map."""
    xp, values = get_namespace(maps), flatten_maps(maps)
    return xp.amin(values, -1), xp.amax(values, -1)


def sum_pixels(maps: Array, weights: Array | None = None) -> Array:
    """Return the float64 sum of each map, after multiplying it by `weights`.

    Summing by row keeps 7 digits in float32.
    """
    if (xp := get_namespace(maps)) is np:
        rows = np.vecdot(maps, np.ones(maps.shape[-1], maps.dtype) if weights is None else weights)
    else:
        rows = (maps if weights is None else maps * weights).sum(-1)
    return rows.sum(-1, dtype=xp.float64)


def apply_logarithm(maps: Array) -> Array:
    """Return the natural logarithm of the positive `maps`, which may be overwritten."""
    if get_namespace(maps) is not np:
        return maps.log_()
    rows = maps.reshape(-1, maps.shape[-1])
    return cv2.log(rows, rows).reshape(maps.shape)  # Several times as fast as NumPy's.


def gather_pixels(maps: Array, pixels: Array) -> Array:
    """Return the values of (..., frame, height, width) `maps` at the (frame, n) flat `pixels`."""
    frames = get_namespace(maps).arange(len(pixels), device=pixels.device)
    return flatten_maps(maps)[..., frames[:, None], pixels]


def select_pixels(maps: Array, pixels: Array) -> Array:
    """Return the values of each of `maps` at the same flat `pixels`."""
    values = flatten_maps(maps)
    return values.take(pixels, -1) if get_namespace(maps) is np else values[..., pixels]


def sort_values(values: Array) -> Array:
    """Return `values` sorted along the last axis."""
    return np.sort(values) if get_namespace(values) is np else values.sort().values


def count_below(values: Array, thresholds: Array) -> tuple[Array, Array]:
    """Return how many `values` are below each of `thresholds`, and how many are at or below it.

    The shapes are (..., n) and (..., k), and the float64 results have the shape of `thresholds`.
    """
    if (xp := get_namespace(values)) is np:
        counts = np.empty((2, *thresholds.shape))
        for row in np.ndindex(thresholds.shape[:-1]):
            counts[:, *row] = _count_below_in_row(values[row], thresholds[row])
        return counts[0], counts[1]
    ordered, thresholds = sort_values(values).contiguous(), thresholds.contiguous()
    return (
        xp.searchsorted(ordered, thresholds).double(),
        xp.searchsorted(ordered, thresholds, right=True).double(),
    )


def _count_below_in_row(values: Array, thresholds: Array) -> tuple[Array, Array]:
    """Count as `count_below` does, but sort only the values that share a bin with a threshold."""
    skipped_counts: Array = 0
    if len(values) >= _MIN_BINNED_VALUE_COUNT and (low := values.min()) < (high := values.max()):

        def find_bins(numbers: Array) -> Array:
            # The square root spreads out the low values, which are most of a saliency map.
            levels = numbers - low
            np.sqrt(levels, out=levels)
            levels *= (_BIN_COUNT - 0.5) / math.sqrt(high - low)
            return levels.astype(np.uint16)

        bins, threshold_bins = find_bins(values), find_bins(thresholds.clip(low, high))
        is_sorted = np.zeros(_BIN_COUNT, bool)
        is_sorted[threshold_bins] = True
        histogram = cv2.calcHist([bins[None]], [0], None, [_BIN_COUNT], [0, _BIN_COUNT]).ravel()
        histogram[threshold_bins] = 0
        skipped_counts = histogram.cumsum(dtype=np.float64)[threshold_bins]
        values = values[is_sorted.take(bins, mode="clip")]
    ordered = np.sort(values)
    return (
        skipped_counts + ordered.searchsorted(thresholds),
        skipped_counts + ordered.searchsorted(thresholds, "right"),
    )


def resize_maps(maps: Array, size: Size) -> Array:
    """Resize bicubically, or by area when shrinking, where OpenCV's bicubic would skip pixels."""
    if maps.shape[-2:] == size[::-1]:
        return maps
    shrinks = maps.shape[-1] > size[0] and maps.shape[-2] > size[1]
    return _apply_filter(maps, size, _resize_map, cv2.INTER_AREA if shrinks else cv2.INTER_CUBIC)


def blur_maps(maps: Array, sigma_px: int) -> Array:
    """Blur with a Gaussian that is truncated at 3 `sigma_px`, reflecting at the borders."""
    return _apply_filter(maps, (maps.shape[-1], maps.shape[-2]), _blur_map, sigma_px)


def _resize_map(source: Array, output: Array, interpolation: int, _is_2d: bool) -> None:
    cv2.resize(source, output.shape[::-1], output, interpolation=interpolation)


def _blur_map(source: Array, output: Array, sigma_px: int, is_2d: bool) -> None:
    tap_count = 6 * sigma_px + 1
    taps = tap_count if is_2d else 1, tap_count
    cv2.GaussianBlur(source, taps, sigma_px, output, borderType=cv2.BORDER_REFLECT)


def _apply_filter(maps: Array, size: Size, apply: _Filter, parameter: int) -> Array:
    """Filter arrays with OpenCV, and tensors with the matrices of OpenCV's weights."""
    if (xp := get_namespace(maps)) is np:
        outputs = np.empty((*maps.shape[:-2], *size[::-1]), maps.dtype)
        for index in np.ndindex(maps.shape[:-2]):
            apply(maps[index], outputs[index], parameter, True)
        return outputs
    vertical, horizontal = (
        _compute_weights(apply, parameter, *pixel_counts, xp, maps.device)
        for pixel_counts in zip(maps.shape[-2:], size[::-1], strict=True)
    )
    return cast_array(vertical @ (maps.double() @ horizontal.T), maps.dtype)


@lru_cache(16)
def _compute_weights(
    apply: _Filter, parameter: int, input_count: int, output_count: int, xp: Any, device: Any
) -> Array:
    """Return the filter's (output, input) matrix for one axis, as a tensor on `device`.

    Its rows sum to 1 in float64, so a region of equal values stays equal in float32.
    """
    weights = np.empty((output_count, input_count), np.float32)
    apply(np.eye(input_count, dtype=np.float32), weights, parameter, False)
    return xp.asarray(weights / weights.sum(1, np.float64, keepdims=True), device=device)
