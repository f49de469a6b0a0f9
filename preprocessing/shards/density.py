"""Density maps rendered from gaze points at the requested size, without resampling an image."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from avgaze.preprocessing.shards.arrays import Array, cast_array, get_namespace, multiply_matrices

GazePoints = NDArray[np.float64]  # (n, xy), as fractions of the frame size.


def pad_points(point_sets: Sequence[GazePoints]) -> NDArray[np.float64]:
    """Return `point_sets` as one (batch, n, xy) array, padded with NaN to the largest set."""
    padded = np.full((len(point_sets), max(map(len, point_sets)), 2), np.nan)
    for row, points in zip(padded, point_sets, strict=True):
        row[: len(points)] = points
    return padded


def render_density_maps(
    points: Array, size: tuple[int, int], *, sigma: Array | float, aspect: Array | float
) -> Array:
    """Return (batch, height, width) float32 sums of a unit-height Gaussian at each of `points`.

    `points` is a (batch, n, xy) array or tensor in which NaN is padding, and `size` is (width,
    height). `sigma` is a fraction of the frame width. The Gaussians are circular in the frame as
    displayed, whose width divided by height is `aspect`, whatever the aspect ratio of `size`.
    `sigma` and `aspect` are each a number, or have the shape (batch,) and the device of `points`.
    """
    xp = get_namespace(points)

    def compute_profiles(centers: Array, pixel_count: int, axis_sigma: Array) -> Array:
        pixels = xp.arange(pixel_count, dtype=points.dtype, device=points.device)
        distances = (pixels + 0.5) / pixel_count - centers[..., None]
        distances /= axis_sigma[:, None, None] if getattr(axis_sigma, "ndim", 0) else axis_sigma
        distances *= distances
        # Clamp the exponent to avoid denormal products, which are many times slower.
        profiles = xp.exp((-0.5 * cast_array(distances, xp.float32)).clip(-40, 0))
        return xp.where(xp.isnan(centers)[..., None], 0, profiles)

    horizontal_profiles = compute_profiles(points[..., 0], size[0], sigma)
    vertical_profiles = compute_profiles(points[..., 1], size[1], sigma * aspect)
    return multiply_matrices(vertical_profiles.mT, horizontal_profiles)


def render_density_map(
    points: GazePoints, size: tuple[int, int], *, sigma: float, aspect: float
) -> NDArray[np.float32]:
    """Return the map that `render_density_maps` renders for one set of `points`."""
    return np.asarray(render_density_maps(points[None], size, sigma=sigma, aspect=aspect)[0])


def compute_pixel_indices(points: GazePoints, size: tuple[int, int]) -> NDArray[np.int64]:
    """Return the flat index of the pixel that contains each point, on a grid of `size`."""
    # The epsilon keeps a point on a pixel boundary from rounding down to the previous pixel.
    x, y = np.minimum(points * size + 1e-9, np.subtract(size, 1)).astype(np.int64).T
    return np.asarray(y * size[0] + x)
