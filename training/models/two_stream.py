"""The networks of Bak et al.: one or two streams of Pan et al.'s DeepNet, and their fusions."""

from typing import override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avgaze.artifacts.schemas import WeightsOrigin
from avgaze.config.model import TwoStreamSettings
from avgaze.training.data.inputs import Batch, Inputs
from avgaze.training.models.base import PublishedWeightsLoader, SaliencyNetwork
from avgaze.training.models.layers import (
    LocalResponseNorm,
    disable_autocast,
    initialize_weights,
    scale_channels,
    standardize_images,
)
from avgaze.training.models.losses import compute_euclidean_loss
from avgaze.training.models.weights import RANDOM_WEIGHTS_RECORD, load_weights_into

# Channels and kernel of conv1 to conv8.
_LAYERS = ((96, 7), (256, 5), (512, 3), (512, 5), (512, 5), (256, 7), (128, 11), (32, 11))
_MEAN_BGR = (100.0, 110.0, 118.0)


class TwoStreamNetwork(SaliencyNetwork):
    """An appearance stream and a motion stream, fused after the layer `fuse_after`.

    SSNet has only the appearance stream, and TSNet only the motion stream. If the streams are fused
    after conv9, each has its own conv9.
    """

    mean: Tensor
    blur_kernel: Tensor

    def __init__(self, settings: TwoStreamSettings) -> None:
        super().__init__()
        self.settings, variant = settings, settings.variant
        self.inputs = Inputs(
            size=(settings.frame_width, settings.frame_height),
            n_frames=int(variant != "tsnet"),
            flow=settings.needs_flow,
            shrinks=(1, 2, 4) if settings.low_resolution_copies else (1,),
        )
        fused_after = settings.fuse_after or (9 if variant == "stsavgnet" else 5)
        layers = (*_LAYERS, (1, 13))
        channels = [
            3,
            *(scale_channels(full_channels, settings.width) for full_channels, _ in _LAYERS),
            1,
        ]

        def create_convolution(n: int) -> nn.Conv2d:
            kernel = layers[n - 1][1]
            return nn.Conv2d(channels[n - 1], channels[n], kernel, padding=kernel // 2)

        def create_stack(first: int, last: int) -> nn.Sequential:
            stack = nn.Sequential()
            for n in range(first, last + 1):
                stack.add_module(f"conv{n}", create_convolution(n))
                if n < 9:
                    stack.add_module(f"relu{n}", nn.ReLU(inplace=True))
                if n == 1:
                    stack.add_module("norm1", LocalResponseNorm(channels[n]))
                if n <= 2:  # Caffe rounds the size up.
                    stack.add_module(f"pool{n}", nn.MaxPool2d(3, stride=2, ceil_mode=True))
            return stack

        self.appearance = create_stack(1, fused_after) if variant != "tsnet" else None
        self.motion = create_stack(1, fused_after) if variant != "ssnet" else None
        if variant == "stsconvnet":
            self.conv_fuse = nn.Conv2d(2 * channels[fused_after], channels[fused_after], 1)
        self.shared = create_stack(fused_after + 1, 8)
        self.conv9 = create_convolution(9) if fused_after < 9 else nn.Identity()
        self.deconv1 = nn.ConvTranspose2d(1, 1, 8, stride=4, padding=2, bias=False)
        self.register_buffer("mean", torch.tensor(_MEAN_BGR))
        taps = torch.tensor([1, 4, 6, 4, 1]) / 16
        self.register_buffer("blur_kernel", torch.outer(taps, taps)[None, None], persistent=False)
        initialize_weights(self)
        with torch.no_grad():
            # Start near an empty map, upsampled bilinearly. Large initial outputs would cause
            # gradients that leave ReLUs permanently at 0.
            for name, layer in self.list_deepnet_layers():
                if name == "conv9":
                    layer.get_parameter("weight").mul_(0.1)
                    nn.init.constant_(layer.get_parameter("bias"), -0.9)
            ramp = 1 - (torch.arange(8) - 3.5).abs() / 4
            self.deconv1.weight.copy_(torch.outer(ramp, ramp))
        self.to(memory_format=torch.channels_last)

    def list_deepnet_layers(self) -> list[tuple[str, nn.Module]]:
        """Return each layer that has weights in DeepNet, with its name in DeepNet."""
        return [
            (name.rpartition(".")[2], layer)
            for name, layer in self.named_modules()
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and name != "conv_fuse"
        ]

    @torch.no_grad()
    @override
    def load_starting_weights(
        self, load_published_weights: PublishedWeightsLoader
    ) -> dict[str, WeightsOrigin]:
        if self.settings.weights == "random":
            return {"streams": RANDOM_WEIGHTS_RECORD}
        weights, record = load_published_weights("deepnet")
        for name, layer in self.list_deepnet_layers():
            load_weights_into(nn.ModuleDict({name: layer}), weights, "deepnet")
        if self.settings.variant == "stsconvnet":
            # Initialize as the mean of the streams, so later layers get DeepNet's features.
            halves = torch.eye(self.conv_fuse.out_channels).repeat(1, 2) / 2
            self.conv_fuse.weight.copy_(halves[..., None, None])
        return {"streams": record}

    def fuse_streams(self, streams: list[Tensor]) -> Tensor:
        """Combine `streams` by convolution, maximum or mean, depending on the variant."""
        if self.settings.variant == "stsconvnet":
            return self.conv_fuse.forward(torch.cat(streams, dim=1))
        if self.settings.variant == "stsmaxnet":
            return torch.maximum(*streams)
        return (streams[0] + streams[1]) / 2 if len(streams) == 2 else streams[0]

    def forward(self, batch: Batch) -> Tensor:
        """Return (batch, height, width) outputs, where -127/128 is an empty map and 1 the peak."""

        def standardize_rgb(rgb: Tensor) -> Tensor:
            return standardize_images(rgb.flip(3), self.mean, self.mean.new_full((3,), 255 / 2))

        streams = []
        if self.appearance is not None:
            streams.append(self.appearance(standardize_rgb(batch["frames"][:, 0])))
        if self.motion is not None:
            streams.append(self.motion(standardize_rgb(to_flow_image(batch["flow"]))))
        fused = self.shared(self.fuse_streams(streams))
        with disable_autocast(fused):
            output: Tensor = self.deconv1(self.conv9(fused.float()))
        return output[:, 0]

    @override
    def predict(self, batch: Batch) -> Tensor:
        return self._to_saliency_map(self(batch))

    @override
    def compute_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        output, density = self(batch), batch["density"]
        levels = 255 * density / density.amax(dim=(1, 2), keepdim=True).clamp(min=1e-30)
        loss = compute_euclidean_loss(output, (levels - 127) / 128).mean()
        return loss, self._to_saliency_map(output.detach())

    def _to_saliency_map(self, output: Tensor) -> Tensor:
        """Apply the authors' postprocessing: clip to [0, 255], then blur with a 5x5 Gaussian."""
        levels = (128 * output + 127).clamp(0, 255)[:, None]
        with disable_autocast(output):
            return F.conv2d(F.pad(levels, (2, 2, 2, 2), mode="reflect"), self.blur_kernel)[:, 0]


def to_flow_image(flow: Tensor) -> Tensor:
    """Convert (..., uv) flow in [-1, 1] to the paper's image of u, v and magnitude in [0, 255]."""
    magnitude = torch.hypot(flow[..., :1], flow[..., 1:]).clamp(max=1)
    return 255 * torch.cat([(flow + 1) / 2, magnitude], dim=-1)
