"""The first convolution and the pooling of the 3D ResNet, in forms that suit each device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avgaze.training.models.layers import disable_autocast, get_autocast_dtype, is_eager_cpu


class StemConvolution(nn.Conv3d):
    """A 7x7x7 convolution of RGB clips, with stride 2 along the height and the width.

    Convolution kernels vectorize over channels, so they run three input channels inefficiently.
    """

    def __init__(self, channels: int) -> None:
        super().__init__(3, channels, 7, (1, 2, 2), padding=3, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        """Return the convolution of `input`, which is (batch, RGB, time, height, width)."""
        dtype = get_autocast_dtype(input)
        if not is_eager_cpu(input):
            return convolve_folded_pixels(input.to(dtype), self.weight)
        with disable_autocast(input):
            return convolve_time_spectrum(input, self.weight).to(dtype)


def convolve_folded_pixels(pixels: Tensor, weight: Tensor) -> Tensor:
    """Compute `StemConvolution` with 2 rows and 8 columns of pixels folded into 48 channels.

    Tensor cores need a multiple of 8 channels. The folded kernel is 7x4x1, with stride 1.
    """

    def fold_pixels(images: Tensor) -> Tensor:
        rows = torch.unflatten(images.movedim(1, -1).flatten(3), 2, (-1, 2))
        windows = rows.unfold(4, 8 * 3, 2 * 3).transpose(3, 4)
        return windows.flatten(4).movedim(-1, 1)

    kernel = fold_pixels(F.pad(weight, (0, 1, 0, 1)))
    return F.conv3d(fold_pixels(F.pad(pixels, (3, 3, 3, 3))), kernel, padding=(3, 0, 0))


def convolve_time_spectrum(pixels: Tensor, weight: Tensor) -> Tensor:
    """Compute `StemConvolution` in the frequency domain along time, with 2D convolutions.

    A clip of 16 frames takes 30 of them, in place of 7 for each frame.
    """
    clip_count, _, frame_count, height, width = pixels.shape
    period = frame_count + 4  # Even, and long enough that the kernel does not wrap around.
    # With odd multiples of pi / period, no frequency is real and needs a case of its own.
    frequencies = torch.arange(1, period, 2, dtype=torch.float64) * math.pi / period
    # Three phases make a complex product from three real ones:
    # cos(a + b + c) = 4/3 * sum over p of cos(a + p) * cos(b + p) * cos(c + p).
    phases = torch.arange(3, dtype=torch.float64) * 2 * math.pi / 3

    def create_basis(times: Tensor) -> Tensor:
        angles = torch.outer(frequencies, times)[:, None] + phases[:, None]
        return angles.cos().flatten(0, 1).to(weight.dtype)

    times = torch.arange(frame_count)
    spectra = create_basis(times) @ pixels.movedim(1, -1).flatten(2)
    kernels = torch.einsum("ft,oityx->foiyx", create_basis(3 - torch.arange(7)), weight)
    products = [
        F.conv2d(spectrum.view(-1, height, width, 3).movedim(-1, 1), kernel, stride=2, padding=3)
        for spectrum, kernel in zip(spectra.unbind(1), kernels.unbind(), strict=True)
    ]
    stacked = torch.stack([product.movedim(1, -1) for product in products], dim=1)
    inverse = create_basis(-times).T * 8 / (3 * period)
    features = torch.bmm(inverse.expand(clip_count, -1, -1), stacked.flatten(2))
    return torch.unflatten(features, 2, stacked.shape[2:]).movedim(-1, 1)


def pool_stem_features(features: Tensor) -> Tensor:
    """Return `F.max_pool3d(features, 3, stride=2, padding=1)`, pooling space and then time.

    On CUDA, only the 2D pooling has a deterministic gradient.
    """
    images = F.max_pool2d(features.transpose(1, 2).flatten(0, 1), 3, stride=2, padding=1)
    clips = images.unflatten(0, (len(features), -1)).transpose(1, 2)
    pooled = F.max_pool2d(clips.flatten(3), (3, 1), stride=(2, 1), padding=(1, 0))
    return torch.unflatten(pooled, 3, images.shape[2:])
