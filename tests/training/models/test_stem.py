import pytest
import torch
import torch.nn.functional as F

from avgaze.training.models.audio_visual.stem import (
    convolve_folded_pixels,
    convolve_time_spectrum,
    pool_stem_features,
)


def assert_same_with_gradient(actual, expected, source):
    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, source, upstream) for output in (actual, expected))
    )


@pytest.mark.parametrize("frame_count", [16, 24])
@pytest.mark.parametrize("convolve", [convolve_folded_pixels, convolve_time_spectrum])
def test_stem_convolution_matches_conv3d(convolve, frame_count):
    pixels = torch.randn(2, frame_count, 8, 12, 3, dtype=torch.float64).movedim(-1, 1)
    weight = torch.randn(4, 3, 7, 7, 7, dtype=torch.float64, requires_grad=True)
    expected = F.conv3d(pixels, weight, stride=(1, 2, 2), padding=3)
    assert_same_with_gradient(convolve(pixels, weight), expected, weight)


def test_pool_stem_features_matches_max_pool3d_with_ties():
    features = torch.randint(9, (2, 6, 8, 10, 4)).float().movedim(-1, 1).requires_grad_()
    actual = pool_stem_features(features)
    assert actual.is_contiguous(memory_format=torch.channels_last_3d)
    assert_same_with_gradient(actual, F.max_pool3d(features, 3, stride=2, padding=1), features)
