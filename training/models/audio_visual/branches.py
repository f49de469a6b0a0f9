"""The branches of the audio-visual network. Equation numbers refer to its paper.

Every map is (batch, 1, height, width) logits, and a softmax over the pixels makes it a density.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avgaze.training.models.layers import MaskedBatchNorm

_PRIOR_GRID = 7
_FUSION_CHANNELS = 16


class ResizeConvolution(nn.Module):
    """Bilinear upsampling to `size`, then a 3x3 convolution initialized to the identity."""

    # (3, size, input_size). The first axis selects the previous, the same or the next output pixel.
    interpolation: Tensor

    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.kernel = nn.Parameter(F.pad(torch.ones(1, 1, 1, 1), (1, 1, 1, 1)))
        weights = _create_interpolation_weights(input_size, size)
        padded = torch.cat([weights[:1], weights, weights[-1:]])
        shifted = torch.stack([padded[offset : offset + size] for offset in range(3)])
        self.register_buffer("interpolation", shifted, persistent=False)

    def forward(self, logits: Tensor) -> Tensor:
        """Return the resized and convolved `logits`.

        Both steps are linear along each axis, so they are computed on the small map.
        """
        weights = self.interpolation
        rows = torch.einsum("ij,iys->yjs", self.kernel[0, 0], weights).flatten(0, 1) @ logits
        return rows.reshape(len(logits), 1, weights.shape[1], -1) @ weights.mT.flatten(0, 1)


def _create_interpolation_weights(input_size: int, output_size: int) -> Tensor:
    """Return the (output_size, input_size) weights of linear interpolation."""
    return F.interpolate(torch.eye(input_size)[None], output_size, mode="linear")[0].T.contiguous()


class PointwiseConvolution(nn.Conv1d):
    """A `Conv1d` with kernel size 1, as a matrix product, which is faster for few channels."""

    def __init__(self, input_channels: int, output_channels: int, *, bias: bool = True) -> None:
        super().__init__(input_channels, output_channels, 1, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        """Return the convolution of `input`, which is (batch, channels, length)."""
        output = torch.bmm(self.weight[..., 0].expand(len(input), -1, -1), input)
        return output if self.bias is None else output.add_(self.bias[:, None])


def _create_mlp(input_channels: int, output_channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(input_channels, output_channels),
        nn.ReLU(),
        nn.Linear(output_channels, output_channels),
        nn.ReLU(),
    )


class AudioVisualLocation(nn.Module):
    """Eq. 3 to 5: attention to the positions whose visual features match the audio."""

    def __init__(
        self, visual_channels: int, audio_channels: int, input_size: int, size: int
    ) -> None:
        super().__init__()
        shared_channels = visual_channels // 2
        self.embed_sound = _create_mlp(audio_channels, visual_channels)
        self.project_places = nn.Linear(visual_channels, shared_channels, bias=False)
        self.project_sound = nn.Linear(visual_channels, shared_channels, bias=False)
        self.to_sound = _create_mlp(visual_channels, audio_channels)
        self.resize = ResizeConvolution(input_size, size)

    def forward(self, visual: Tensor, audio: Tensor) -> tuple[Tensor, Tensor]:
        """Return F_audio and v-hat for `audio` (S_A) and `visual` (batch, channels, y, x)."""
        position_features = visual.flatten(2).mT
        query = self.project_sound(self.embed_sound(audio))
        attention_logits = _compute_attention_logits(self.project_places(position_features), query)
        context = (attention_logits.exp() @ position_features)[:, 0] / position_features.shape[1]
        return self.resize(attention_logits.unflatten(2, visual.shape[2:])), self.to_sound(context)


class InnerProduct(nn.Module):
    """The ablation of `AudioVisualLocation`, without a learned shared space or v-hat."""

    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.resize = ResizeConvolution(input_size, size)

    def forward(self, visual: Tensor, audio: Tensor) -> tuple[Tensor, None]:
        """Return F_audio, and None in place of v-hat."""
        # Both have 1,024 channels at the paper's size, where the pooling changes nothing.
        attention_logits = _compute_attention_logits(
            visual.flatten(2).mT, F.adaptive_avg_pool1d(audio, visual.shape[1])
        )
        return self.resize(attention_logits.unflatten(2, visual.shape[2:])), None


def _compute_attention_logits(position_features: Tensor, query: Tensor) -> Tensor:
    """Return the log ratio of attention to uniform attention, so 0 equals a clip without audio."""
    similarity = (position_features @ query[..., None]).mT / math.sqrt(query.shape[1])
    return similarity.log_softmax(dim=2) + math.log(position_features.shape[1])


class TemporalAttention(nn.Module):
    """Eq. 6: a motion map from the similarity of the features at consecutive time steps."""

    def __init__(self, input_size: int, size: int, *, literal: bool) -> None:
        super().__init__()
        self.literal = literal
        self.to_map = nn.Conv2d(1, 1, 1)
        self.resize = ResizeConvolution(input_size, size)

    def compute_similarity(self, channel_means: Tensor) -> Tensor:
        """Return the sum over time of 1 minus the feature difference (signed if `literal`)."""
        change = channel_means.diff(dim=1)
        return (1 - (change if self.literal else change.abs())).sum(dim=1, keepdim=True)

    def forward(self, channel_means: Tensor) -> Tensor:
        """Return F_motion for `channel_means`, which is (batch, time, height, width)."""
        assert self.to_map.bias is not None
        motion = self.compute_similarity(channel_means) * self.to_map.weight + self.to_map.bias
        return self.resize.forward(motion)


class SpatialAttention(nn.Module):
    """A semantic map from the features of one stage, optionally weighted by attention."""

    def __init__(self, channels: int, input_size: int, size: int, *, uses_attention: bool) -> None:
        super().__init__()
        self.to_weight = nn.Conv2d(2, 1, 7, padding=3) if uses_attention else None
        self.to_map = nn.Conv2d(channels, 1, 1)
        self.resize = ResizeConvolution(input_size, size)

    def forward(self, time_means: Tensor) -> Tensor:
        """Return F_semantic for `time_means`, which is (batch, channels, height, width)."""
        # All channels share the attention weight, so it is applied after they are combined.
        semantic = F.linear(time_means.movedim(1, -1), self.to_map.weight.flatten(1)).movedim(-1, 1)
        if self.to_weight is not None:
            pooled = torch.stack([time_means.amax(dim=1), time_means.mean(dim=1)], dim=1)
            semantic = semantic * self.to_weight(pooled).sigmoid()
        assert self.to_map.bias is not None
        return self.resize.forward(semantic + self.to_map.bias)

    @torch.no_grad()
    def scale_initial_weights(self) -> None:
        """Shrink the initial weights, as large pretrained features would saturate the sigmoid."""
        for layer in filter(None, (self.to_weight, self.to_map)):
            layer.weight *= 0.01


class CenterPrior(nn.Module):
    """Eq. 7: a learned Gaussian center prior, in image coordinates from -1 to 1."""

    interpolation: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        weights = _create_interpolation_weights(_PRIOR_GRID, size)
        self.register_buffer("interpolation", weights, persistent=False)
        self.log_sigma_xy = nn.Parameter(torch.full((2,), math.log(0.5)))

    def forward(self) -> Tensor:
        """Return the prior as a (1, 1, size, size) map."""
        sigma = self.log_sigma_xy.exp()[:, None]
        coordinates = (2 * torch.arange(_PRIOR_GRID, device=sigma.device) + 1) / _PRIOR_GRID - 1
        profiles = torch.exp(-0.5 * (coordinates / sigma) ** 2) / (math.sqrt(2 * math.pi) * sigma)
        # Unlike that of `F.interpolate`, the gradient of a product is deterministic on CUDA.
        horizontal, vertical = profiles @ self.interpolation.T
        return torch.outer(vertical, horizontal)[None, None]


class MultiCueAggregation(nn.Module):
    """Eq. 8 to 10 and the readout. Pixels are flattened, as every convolution is pointwise."""

    def __init__(self, cue_count: int, *, uses_context: bool) -> None:
        super().__init__()
        self.uses_context = uses_context
        hidden_channels = _FUSION_CHANNELS

        def create_context_block(norm: type[nn.BatchNorm1d]) -> nn.Sequential:
            expansion = PointwiseConvolution(cue_count, hidden_channels, bias=False)
            reduction = PointwiseConvolution(hidden_channels, cue_count, bias=False)
            return nn.Sequential(
                expansion, norm(hidden_channels), nn.ReLU(), reduction, norm(cue_count)
            )

        if uses_context:
            self.global_context = create_context_block(MaskedBatchNorm)
            self.local_context = create_context_block(nn.BatchNorm1d)
        self.readout = nn.Sequential(
            PointwiseConvolution(cue_count, hidden_channels),
            nn.ReLU(inplace=True),
            PointwiseConvolution(hidden_channels, hidden_channels),
            nn.ReLU(inplace=True),
            PointwiseConvolution(hidden_channels, 1, bias=False),
        )

    def forward(self, cues: Tensor) -> Tensor:
        """Return the fused logits for `cues`, which is (batch, cue, height, width)."""
        pixels = cues.flatten(2)
        if self.uses_context:
            gate = self.global_context(pixels.mean(dim=2, keepdim=True)).sigmoid()
            pixels = gate * self.local_context(pixels)
        logits: Tensor = self.readout(pixels)
        return logits.view(-1, 1, *cues.shape[2:])
