"""SR, PQFT and GBVS: saliency models without training, implemented from their papers."""

import math
from abc import abstractmethod
from typing import override

import torch
import torch.nn.functional as F
from torch import Tensor

from avgaze.training.data.inputs import Batch, Inputs
from avgaze.training.models.base import SaliencyModel
from avgaze.training.models.layers import disable_autocast

_EPSILON = 1e-9
_SPECTRAL_BLUR_PX = 2.5  # The Gaussian sigma, on a map 64 pixels wide.


class _ClassicalModel(SaliencyModel):
    @override
    def predict(self, batch: Batch) -> Tensor:
        with disable_autocast(batch["frames"]):
            return self.compute_saliency(batch["frames"].movedim(-1, 2) / 255)

    @abstractmethod
    def compute_saliency(self, frames: Tensor) -> Tensor:
        """Return the maps for the middle frame of (batch, time, RGB, height, width) in [0, 1]."""


class SpectralResidual(_ClassicalModel):
    """SR (Hou and Zhang, CVPR 2007): the log amplitude spectrum minus its local mean."""

    inputs = Inputs(size=(64, 48), n_frames=1)

    @override
    def compute_saliency(self, frames: Tensor) -> Tensor:
        spectrum = torch.fft.fft2(frames[:, 0].mean(dim=1))
        # The floor is about the 8-bit quantization noise. Zeros would dominate the local mean.
        log_amplitude = spectrum.abs().clamp(min=0.01).log()
        padded = F.pad(log_amplitude[:, None], (1, 1, 1, 1), mode="circular")
        local_mean = F.avg_pool2d(padded, 3, stride=1)[:, 0]
        residual = spectrum / local_mean.exp()
        return _blur_maps(torch.fft.ifft2(residual).abs().square(), _SPECTRAL_BLUR_PX)


class PhaseSpectrum(_ClassicalModel):
    """PQFT (Guo, Ma and Zhang, CVPR 2008): the phase of a quaternion of color and motion."""

    inputs = Inputs(size=(64, 64), n_frames=7)

    @override
    def compute_saliency(self, frames: Tensor) -> Tensor:
        current, previous = frames[:, 3], frames[:, 0]
        red_green, blue_yellow = _compute_opponent_colors(current)
        intensity = current.mean(dim=1)
        motion = (intensity - previous.mean(dim=1)).abs()
        # The quaternion Fourier transform equals the transforms of its two complex halves.
        halves = [torch.complex(motion, red_green), torch.complex(blue_yellow, intensity)]
        spectrum = torch.fft.fft2(torch.stack(halves))
        phase = spectrum / spectrum.abs().square().sum(dim=0).sqrt().clamp(min=1e-3)
        return _blur_maps(torch.fft.ifft2(phase).abs().square().sum(dim=0), _SPECTRAL_BLUR_PX)


class GraphBasedSaliency(_ClassicalModel):
    """GBVS (Harel, Koch and Perona, NIPS 2006): Markov chains on the pixels of feature maps.

    Both chains are reversible, so their stationary distributions have a closed form.
    """

    inputs = Inputs(size=(128, 96), n_frames=2)
    gabors: Tensor
    near: Tensor
    nearest: Tensor

    def __init__(self) -> None:
        super().__init__()
        coordinates = torch.cartesian_prod(torch.arange(24.0), torch.arange(32.0))
        squared_distances = torch.cdist(coordinates, coordinates).square()
        for name, width_fraction in (("near", 0.15), ("nearest", 0.06)):
            affinity = torch.exp(
                (-squared_distances / (2 * (32 * width_fraction) ** 2)).clamp(min=-30)
            )
            self.register_buffer(name, affinity, persistent=False)
        self.register_buffer("gabors", _create_gabor_filters(), persistent=False)

    @override
    def compute_saliency(self, frames: Tensor) -> Tensor:
        scales = [
            self._extract_features(frames),
            self._extract_features(_downsample_frames(frames)),
        ]
        channels = []
        for by_scale in zip(*scales, strict=True):
            maps = torch.cat([F.adaptive_avg_pool2d(m, (24, 32)) for m in by_scale], 1).flatten(2)
            channels.append(
                self.concentrate_activation(
                    self.concentrate_activation(self.compute_activation(maps)).sum(dim=1)
                )
            )
        return _blur_maps(torch.stack(channels).sum(dim=0).view(-1, 24, 32), 0.02 * 32)

    def _extract_features(self, frames: Tensor) -> list[Tensor]:
        """Return color, intensity, orientation, flicker and motion as (batch, maps, y, x)."""
        previous, current = frames.mean(dim=2, keepdim=True).unbind(dim=1)
        previous_edges, edges = (self._detect_edges(gray) for gray in (previous, current))
        motion = [
            (
                edges[:, n] * _shift_maps(previous_edges[:, n], step)
                - previous_edges[:, n] * _shift_maps(edges[:, n], step)
            ).abs()
            for n, step in enumerate(((0, 1), (1, 1), (1, 0), (1, -1)))
        ]
        color = torch.stack(_compute_opponent_colors(frames[:, 1]), dim=1)
        return [color, current, edges, (current - previous).abs(), torch.stack(motion, dim=1)]

    def _detect_edges(self, gray: Tensor) -> Tensor:
        responses = F.conv2d(F.pad(gray, (4, 4, 4, 4), mode="replicate"), self.gabors)
        return torch.hypot(responses[:, :4], responses[:, 4:])

    def compute_activation(self, maps: Tensor) -> Tensor:
        """Return the stationary distribution of a random walk to nearby, dissimilar pixels."""
        flat = maps.flatten(0, -2)
        degrees = torch.stack([((m[:, None] - m).abs_().mul_(self.near)).sum(dim=1) for m in flat])
        # A constant map contributes 0, regardless of rounding errors.
        return _normalize_sum(degrees * (flat.std(dim=1, keepdim=True) > 1e-5)).view_as(maps)

    def concentrate_activation(self, activation: Tensor) -> Tensor:
        """Return the stationary distribution of a random walk to nearby, highly active pixels."""
        return _normalize_sum(activation * (activation @ self.nearest))


def _normalize_sum(maps: Tensor) -> Tensor:
    return maps / maps.sum(dim=-1, keepdim=True).clamp(min=_EPSILON)


def _downsample_frames(frames: Tensor) -> Tensor:
    return F.avg_pool3d(frames, (1, 2, 2))


def _shift_maps(maps: Tensor, step: tuple[int, int]) -> Tensor:
    return maps.roll(step, dims=(1, 2))


def _compute_opponent_colors(rgb: Tensor) -> tuple[Tensor, Tensor]:
    """Return the red-green and blue-yellow channels, from Itti and Koch's broadly tuned colors."""
    r, g, b = rgb.unbind(dim=1)
    yellow = (r + g) / 2 - (r - g).abs() / 2 - b
    return 1.5 * (r - g), b - (r + g) / 2 - yellow


def _create_gabor_filters() -> Tensor:
    """Return (8, 1, 9, 9) Gabor filters: even phase at four angles, then odd phase."""
    y, x = torch.meshgrid(*[torch.arange(-4.0, 5)] * 2, indexing="ij")
    angles = torch.arange(4)[:, None, None] * math.pi / 4
    phase = (x * angles.cos() + y * angles.sin()) * 2 * math.pi / 5
    filters = torch.cat([phase.cos(), phase.sin()]) * torch.exp(-(x**2 + y**2) / 8)
    return (filters - filters.mean(dim=(1, 2), keepdim=True))[:, None]


def _blur_maps(maps: Tensor, sigma: float) -> Tensor:
    def create_blur_matrix(pixel_count: int) -> Tensor:
        coordinates = torch.arange(pixel_count, device=maps.device)
        return torch.softmax(-0.5 * ((coordinates[:, None] - coordinates) / sigma) ** 2, dim=1)

    return create_blur_matrix(maps.shape[1]) @ maps @ create_blur_matrix(maps.shape[2]).T
