"""Fast inference for a frozen `ResNet3d` that was inflated from 2D weights.

Each inflated kernel is nonzero at one time step only, so 2D convolutions give the same features
with less computation. Each time step then depends on at most three frames, so overlapping clips
share most of their steps.
"""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from cachetools import LRUCache
from torch import Tensor, nn

from avgaze.training.models.audio_visual.resnet3d import Bottleneck, ResNet3d
from avgaze.training.models.layers import (
    disable_autocast,
    get_autocast_dtype,
    is_eager_cpu,
    standardize_images,
)

# `layer2` needs a step again 4 clips later, and 4 consecutive clips have fewer steps than this.
_CACHED_STEPS_PER_CLIP_FRAME = 5


class _TimeStep(NamedTuple):
    """The output of one stage at one time step."""

    features: Tensor  # (batch, channels, height, width)
    channel_mean: Tensor
    output: Tensor  # The input of the next stage.


class FlatResNet:
    """Runs `network` with 2D convolutions, into which its batch normalization is fused."""

    def __init__(self, network: ResNet3d) -> None:
        self.network = network
        self._convolutions: dict[Hashable, Callable[[Tensor], Tensor]] = {}
        self._steps: LRUCache[Hashable, _TimeStep] | None = None

    @torch.no_grad()
    def compute_stage_means(
        self, frames: Tensor, *, reuses_steps: bool = False
    ) -> list[tuple[Tensor, Tensor]]:
        """Return each stage's means over channels and over time, as `StageMeans` does.

        With `reuses_steps`, a CPU looks up the time steps of recent clips by their frames' content.
        This changes no result.
        """
        dtype, is_cpu = get_autocast_dtype(frames), is_eager_cpu(frames)
        with disable_autocast(frames):
            # A CPU is much faster on one image at a time, whose features stay in its cache.
            groups = [
                self._compute_group_means(group, dtype, reuses_steps and is_cpu)
                for group in frames.split(1 if is_cpu else len(frames))
            ]
        joined = [torch.cat(means) for means in zip(*groups, strict=True)]
        return list(zip(joined[::2], joined[1::2], strict=True))

    def _compute_group_means(
        self, frames: Tensor, dtype: torch.dtype, reuses_steps: bool
    ) -> list[Tensor]:
        network, images = self.network, frames.unbind(dim=1)
        digests = [_hash_image(image) for image in images] if reuses_steps else []

        def get_step(stage: int, span: slice, compute: Callable[[], _TimeStep]) -> _TimeStep:
            if not reuses_steps:
                return compute()
            if self._steps is None:
                self._steps = LRUCache(_CACHED_STEPS_PER_CLIP_FRAME * len(images))
            if (key := (stage, dtype, *digests[span])) not in self._steps:
                self._steps[key] = compute()
            return self._steps[key]

        stems = [
            get_step(0, slice(index, index + 1), partial(self._apply_stem, image, dtype))
            for index, image in enumerate(images)
        ]
        means = _compute_means(stems)
        spans = [slice(max(center - 1, 0), center + 2) for center in range(0, len(images), 2)]
        inputs = [stems[span] for span in spans]
        for stage, layer in enumerate((network.layer1, network.layer2, network.layer3), 1):
            steps = [
                get_step(stage, span, partial(self._apply_layer, layer, input_steps))
                for span, input_steps in zip(spans, inputs, strict=True)
            ]
            means += _compute_means(steps)
            spans, inputs = spans[::2], [[step] for step in steps[::2]]
        return means

    def _apply_stem(self, images: Tensor, dtype: torch.dtype) -> _TimeStep:
        network = self.network
        pixels = standardize_images(images, network.mean, network.deviation).to(dtype)
        features = self._apply_fused_convolution(pixels, network.conv1, network.bn1).relu_()
        pooled = F.max_pool2d(features, 3, stride=2, padding=1)
        return _TimeStep(features, features.movedim(1, -1).mean(dim=3), pooled)

    def _apply_layer(self, layer: nn.Sequential, input_steps: Sequence[_TimeStep]) -> _TimeStep:
        """Apply `layer` to the maximum over time of `input_steps`."""
        features = reduce(torch.maximum, [step.output for step in input_steps])
        for block in layer:
            assert isinstance(block, Bottleneck)
            features = self._apply_block(features, block)
        return _TimeStep(features, features.movedim(1, -1).mean(dim=3), features)

    def _apply_block(self, features: Tensor, block: Bottleneck) -> Tensor:
        hidden = self._apply_fused_convolution(features, block.conv1, block.bn1).relu_()
        hidden = self._apply_fused_convolution(hidden, block.conv2, block.bn2).relu_()
        shortcut = (
            self._apply_fused_convolution(features, *block.downsample)
            if block.downsample
            else features
        )
        return self._apply_fused_convolution(hidden, block.conv3, block.bn3).add_(shortcut).relu_()

    def _apply_fused_convolution(self, features: Tensor, convolution: Any, norm: Any) -> Tensor:
        if torch.compiler.is_compiling():  # The outputs of a CUDA graph cannot be kept.
            return _fuse_convolution(convolution, norm, features)(features)
        if (key := (convolution, features.dtype, features.device)) not in self._convolutions:
            self._convolutions[key] = _fuse_convolution(convolution, norm, features)
        return self._convolutions[key](features)


def _fuse_convolution(convolution: Any, norm: Any, like: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a 2D function that equals `convolution` and `norm`, for tensors such as `like`."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    weight = convolution.weight[:, :, convolution.weight.shape[2] // 2] * scale.view(-1, 1, 1, 1)
    bias = (norm.bias - norm.running_mean * scale).to(like.dtype)
    stride, padding = convolution.stride[1], convolution.padding[1]
    kernel = weight.to(like.dtype).contiguous(memory_format=torch.channels_last)
    return partial(F.conv2d, weight=kernel, bias=bias, stride=stride, padding=padding)


def _compute_means(steps: Sequence[_TimeStep]) -> list[Tensor]:
    """Return the float32 means of `steps` over channels and over time."""
    total = steps[0].features.to(torch.float32, copy=True)
    for step in steps[1:]:
        total += step.features
    return [torch.stack([step.channel_mean for step in steps], 1).float(), total.div_(len(steps))]


def _hash_image(image: Tensor) -> bytes:
    return hashlib.sha256(image.contiguous().numpy().data).digest()
