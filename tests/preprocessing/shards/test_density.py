"""Rendering batches of density maps with NumPy and torch."""

import numpy as np
import pytest
import torch

from avgaze.preprocessing.shards.density import pad_points, render_density_map, render_density_maps

POINT_SETS = [np.random.default_rng(count).random((count, 2)) for count in (3, 0, 17)]
SIGMAS, ASPECTS, SIZE = np.array([0.03, 0.05, 0.1]), np.array([16 / 9, 1, 0.75]), (40, 30)
CUDA_MARKS = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"),
]


def render_each_map():
    return [
        render_density_map(points, SIZE, sigma=sigma, aspect=aspect)
        for points, sigma, aspect in zip(POINT_SETS, SIGMAS, ASPECTS, strict=True)
    ]


def test_render_density_maps_ignores_padding():
    maps = render_density_maps(pad_points(POINT_SETS), SIZE, sigma=SIGMAS, aspect=ASPECTS)
    np.testing.assert_allclose(maps, render_each_map(), rtol=1e-6)
    assert maps.dtype == np.float32 and not maps[1].any()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=CUDA_MARKS)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 1e-4)])
def test_render_density_maps_keeps_precision_under_autocast(device, dtype, tolerance):
    points, sigma, aspect = (
        torch.tensor(array, dtype=dtype, device=device)
        for array in (pad_points(POINT_SETS), SIGMAS, ASPECTS)
    )
    with torch.autocast(device, torch.bfloat16):
        maps = render_density_maps(points, SIZE, sigma=sigma, aspect=aspect)
    assert (maps.dtype, maps.device.type) == (torch.float32, device)
    np.testing.assert_allclose(maps.cpu().numpy(), render_each_map(), rtol=tolerance)
