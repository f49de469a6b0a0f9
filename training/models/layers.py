"""Layers and tensor utilities that several networks share."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def scale_channels(channels: int, width: float) -> int:
    """Return `channels` multiplied by `width`, rounded, and at least 1."""
    return max(1, round(channels * width))


def initialize_weights(network: nn.Module) -> None:
    """Apply He initialization, truncated at two standard deviations, and zero the biases."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear):
            deviation = math.sqrt(2 / layer.weight[0].numel())
            nn.init.trunc_normal_(layer.weight, std=deviation, a=-2 * deviation, b=2 * deviation)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def standardize_images(images: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    """Return (`images` - `mean`) / `deviation`, with the color axis moved from last to second.

    The memory layout stays channels-last.
    """
    # Operate on entire rows: broadcasting over three colors is ten times slower.
    width = images.shape[-2]
    rows = images.flatten(-2).to(mean.dtype, copy=True)
    rows.sub_(mean.repeat(width)).div_(deviation.repeat(width))
    return rows.view(images.shape).movedim(-1, 1)


class LocalResponseNorm(nn.Module):
    """`nn.LocalResponseNorm(5)`, computed with a convolution, which is many times faster."""

    window: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        neighbor_mask = torch.ones(channels, channels).triu(-2).tril(2)
        self.register_buffer("window", neighbor_mask[..., None, None] * 1e-4 / 5, persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        """Return the normalized (batch, channels, height, width) `features`."""
        if features.dtype == torch.float16:  # Its square overflows above 255.
            with disable_autocast(features):
                return self.forward(features.float())
        energy = F.conv2d(features * features, self.window)
        return features * torch.exp(-0.75 * energy.log1p())


def create_constant_tensor(values: Sequence[float], like: Tensor) -> Tensor:
    """Return `like.new_tensor(values)`, without synchronizing with the GPU."""
    return torch.tensor(values, dtype=like.dtype).to(like.device, non_blocking=like.is_cuda)


def disable_autocast(tensor: Tensor) -> torch.autocast:
    """Return a context without autocast on the device of `tensor`.

    Use it for maps, whose small differences 16-bit floats would round away.
    """
    return torch.autocast(tensor.device.type, enabled=False)


def get_autocast_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which convolutions currently run on the device of `tensor`."""
    device_type = tensor.device.type
    is_mixed = torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_mixed else torch.float32


def is_eager_cpu(tensor: Tensor) -> bool:
    """Return whether `tensor` is on the CPU and not being compiled, so reading it costs nothing."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


class MaskedBatchNorm(nn.BatchNorm1d):
    """A `BatchNorm1d` whose batch statistics come only from the samples that a mask selects.

    With fewer than 2 such samples, it uses its running statistics and does not update them.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """Normalize the (batch, channels, length) `input`.

        `mask` is (batch,) bool. In training, the output is 0 where it is false.
        """
        if not self.training:
            return super().forward(input)
        weights = input.new_ones(len(input), 1) if mask is None else mask[:, None].to(input.dtype)
        sample_count, length = weights.sum(), input.shape[2]
        shares = weights / sample_count.clamp(min=1)
        mean = (shares * input.mean(dim=2)).sum(dim=0)
        uses_batch = sample_count > 1
        mean = torch.where(uses_batch, mean, self.running_mean)
        centered = input - mean[:, None]
        variance = (shares * (centered * centered).mean(dim=2)).sum(dim=0)
        scale = self.weight * (variance.where(uses_batch, self.running_var) + self.eps).rsqrt()
        with torch.no_grad():
            value_count = (sample_count * length).clamp(min=2)
            momentum = self.momentum * uses_batch
            self.running_mean.lerp_(mean, momentum)
            self.running_var.lerp_(variance * value_count / (value_count - 1), momentum)
            self.num_batches_tracked += uses_batch
        return centered * (weights * scale)[..., None] + (weights * self.bias)[..., None]
