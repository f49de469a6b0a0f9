"""3D ResNet-50 (Hara, Kataoka and Satoh, 2018) up to `layer3`, with the original key names."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avgaze.training.models.audio_visual.stem import StemConvolution, pool_stem_features
from avgaze.training.models.layers import scale_channels, standardize_images

_EXPANSION = 4
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class _Conv3x3x3(nn.Conv3d):
    def __init__(self, channels: int, stride: int) -> None:
        super().__init__(channels, channels, 3, stride, padding=1, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        # With built-in padding on two time steps, oneDNN's bfloat16 kernel (torch 2.13, AVX-512)
        # silently leaves part of the weight gradient unwritten.
        if input.shape[2] == 2:
            padded = F.pad(input, (0, 0, 0, 0, 1, 1))
            return F.conv3d(padded, self.weight, stride=self.stride, padding=(0, 1, 1))
        return super().forward(input)


class Bottleneck(nn.Module):
    """A residual block of 1x1x1, 3x3x3 and 1x1x1 convolutions."""

    def __init__(
        self, input_channels: int, hidden_channels: int, stride: int, *, has_projection: bool
    ) -> None:
        super().__init__()
        output_channels = _EXPANSION * hidden_channels
        self.conv1 = nn.Conv3d(input_channels, hidden_channels, 1, bias=False)
        self.bn1 = nn.BatchNorm3d(hidden_channels)
        self.conv2, self.bn2 = _Conv3x3x3(hidden_channels, stride), nn.BatchNorm3d(hidden_channels)
        self.conv3 = nn.Conv3d(hidden_channels, output_channels, 1, bias=False)
        self.bn3 = nn.BatchNorm3d(output_channels)
        self.downsample = nn.Sequential()
        if has_projection:
            self.downsample.append(
                nn.Conv3d(input_channels, output_channels, 1, stride, bias=False)
            )
            self.downsample.append(nn.BatchNorm3d(output_channels))

    def forward(self, features: Tensor) -> Tensor:
        """Return the block's output for (batch, channels, time, height, width) `features`."""
        hidden = F.relu(self.bn1(self.conv1(features)), inplace=True)
        hidden = F.relu(self.bn2(self.conv2(hidden)), inplace=True)
        return F.relu(self.bn3(self.conv3(hidden)) + self.downsample(features), inplace=True)


class ResNet3d(nn.Module):
    """The visual backbone. `width` scales the channel counts; `blocks` is each layer's depth."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, width: float, blocks: Sequence[int]) -> None:
        super().__init__()
        self.channels = [scale_channels(64, width)]
        self.conv1 = StemConvolution(self.channels[0])
        self.bn1 = nn.BatchNorm3d(self.channels[0])
        self.layer1 = self._create_layer(scale_channels(64, width), blocks[0], stride=1)
        self.layer2 = self._create_layer(scale_channels(128, width), blocks[1], stride=2)
        self.layer3 = self._create_layer(scale_channels(256, width), blocks[2], stride=2)
        self.register_buffer("mean", 255 * torch.tensor(_IMAGENET_MEAN))
        self.register_buffer("deviation", 255 * torch.tensor(_IMAGENET_DEVIATION))

    def _create_layer(
        self, hidden_channels: int, block_count: int, *, stride: int
    ) -> nn.Sequential:
        first_block = Bottleneck(self.channels[-1], hidden_channels, stride, has_projection=True)
        self.channels.append(_EXPANSION * hidden_channels)
        other_blocks = (
            Bottleneck(self.channels[-1], hidden_channels, 1, has_projection=False)
            for _ in range(block_count - 1)
        )
        return nn.Sequential(first_block, *other_blocks)

    def forward(self, frames: Tensor) -> list[Tensor]:
        """Return each stage's (batch, channels, time, height, width) features.

        `frames` is (batch, time, height, width, RGB) uint8.
        """
        pixels = standardize_images(frames, self.mean, self.deviation)
        stem = F.relu(self.bn1(self.conv1(pixels)), inplace=True)
        stage1 = self.layer1(pool_stem_features(stem))
        stage2 = self.layer2(stage1)
        return [stem, stage1, stage2, self.layer3(stage2)]

    def inflate_weights(self, weights_2d: Mapping[str, Tensor]) -> None:
        """Initialize from a 2D ResNet-50, placing each kernel at the middle of the time axis.

        The network then computes the 2D network's features for a still image, even at a clip's
        ends, where a kernel spread over time would average in the padding.
        """
        for name, tensor in self.state_dict().items():
            if name in ("mean", "deviation") or name.endswith("num_batches_tracked"):
                continue
            target = tensor.zero_()[:, :, tensor.shape[2] // 2] if tensor.ndim == 5 else tensor
            if target.shape != weights_2d[name].shape:
                raise ValueError(
                    f"{name} has shape {weights_2d[name].shape}, expected {target.shape}"
                )
            target.copy_(weights_2d[name])
