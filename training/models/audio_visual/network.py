"""The audio-visual collaborative representation network of Ning et al., and its ablations.

Equation numbers refer to the paper. docs/reference/models.md gives the interpretation used where
the paper is ambiguous.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avgaze.artifacts.schemas import WeightsOrigin
from avgaze.config.model import AudioVisualSettings
from avgaze.training.data.inputs import Batch, Inputs
from avgaze.training.models.audio_visual.branches import (
    AudioVisualLocation,
    CenterPrior,
    InnerProduct,
    MultiCueAggregation,
    SpatialAttention,
    TemporalAttention,
)
from avgaze.training.models.audio_visual.flat_resnet import FlatResNet
from avgaze.training.models.audio_visual.resnet3d import ResNet3d
from avgaze.training.models.audio_visual.soundnet import SoundNet
from avgaze.training.models.base import PublishedWeightsLoader, SaliencyNetwork
from avgaze.training.models.layers import (
    disable_autocast,
    initialize_weights,
    is_eager_cpu,
)
from avgaze.training.models.losses import (
    compute_kl_divergence,
    compute_location_distance,
    to_density,
)
from avgaze.training.models.weights import (
    IMAGENET_RESNET50,
    RANDOM_WEIGHTS_RECORD,
    load_hub_weights,
    load_weights_into,
)


class StageMeans(torch.autograd.Function):
    """The float32 means of (batch, channels, time, height, width) over channels and over time.

    Autograd's default gradients for these lose the channels-last layout and copy far more data.
    """

    @staticmethod
    def forward(ctx: Any, stage: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean of `stage` over channels, and its mean over time."""
        ctx.dtype = stage.dtype
        channels_last = stage.movedim(1, -1).float()
        return channels_last.mean(dim=4), channels_last.mean(dim=1).movedim(-1, 1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        """Return the gradient of the stage, in the channels-last layout."""
        position_gradient = gradients[0][..., None]
        channel_gradient = gradients[1].movedim(1, -1)[:, None]
        position_term = (position_gradient / channel_gradient.shape[4]).to(ctx.dtype).contiguous()
        channel_term = (channel_gradient / position_gradient.shape[1]).to(ctx.dtype).contiguous()
        # Repeat explicitly, as broadcasting over a few channels is several times slower.
        return (
            position_term.repeat_interleave(channel_term.shape[4], dim=4)
            .add_(channel_term)
            .movedim(-1, 1)
        )


@dataclass(frozen=True)
class VisualFeatures:
    """The outputs that depend only on the frames. Each map has one channel per ResNet stage."""

    motion: Tensor | None
    semantic: Tensor
    position_features: Tensor


@dataclass(frozen=True)
class CueMaps:
    """The fused logits, and the intermediate results that the loss needs."""

    fused: Tensor
    visual_features: VisualFeatures
    # Both are None if the audio branch did not run, and meaningless for a clip without audio.
    audio: Tensor | None
    embedding_pair: tuple[Tensor, Tensor] | None  # v-hat and S_A.


class AudioVisualNetwork(SaliencyNetwork):
    """Fuses audio, motion, semantic and center-prior maps into one saliency map."""

    def __init__(self, settings: AudioVisualSettings) -> None:
        super().__init__()
        self.settings, variant = settings, settings.variant
        self.size = size = settings.map_size or settings.frame_size
        self.inputs = Inputs(
            size=(settings.frame_size, settings.frame_size),
            map_size=(size, size),
            n_frames=settings.clip_frames,
            sound=settings.uses_audio,
            mirror=True,
        )
        self.visual = ResNet3d(settings.width, settings.blocks)
        stages, literal = self.visual.channels, settings.temporal_similarity == "literal"
        stage_sizes = [min(size, settings.frame_size // stride) for stride in (2, 4, 8, 16)]
        if settings.uses_audio:
            self.audio = SoundNet(settings.audio_width)
            self.location = (
                InnerProduct(stage_sizes[-1], size)
                if variant == "inner_product"
                else AudioVisualLocation(stages[-1], self.audio.channels, stage_sizes[-1], size)
            )
        self.temporal = nn.ModuleList(
            TemporalAttention(stage_size, size, literal=literal)
            for stage_size in stage_sizes
            if variant != "no_temporal_attention"
        )
        spatial = [
            SpatialAttention(n, stage_size, size, uses_attention=variant != "no_spatial_attention")
            for n, stage_size in zip(stages, stage_sizes, strict=True)
        ]
        self.spatial = nn.ModuleList(spatial)
        self.prior = CenterPrior(size)
        cue_count = settings.uses_audio + len(self.temporal) + len(self.spatial) + 1
        self.aggregation = MultiCueAggregation(
            cue_count, uses_context=variant != "concatenate_fusion"
        )
        initialize_weights(self)
        if settings.visual_weights != "random":
            for attention in spatial:
                attention.scale_initial_weights()
        self.visual.to(memory_format=torch.channels_last_3d)
        self.visual.requires_grad_(not settings.freeze_visual)
        self._flat_resnet: FlatResNet | None = None

    @override
    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.visual.train(mode and not self.settings.freeze_visual)
        return self

    def _compute_stage_means(self, frames: Tensor) -> list[tuple[Tensor, Tensor]]:
        if self.settings.freeze_visual and self.settings.visual_weights == "imagenet":
            self._flat_resnet = self._flat_resnet or FlatResNet(self.visual)
            return self._flat_resnet.compute_stage_means(frames, reuses_steps=not self.training)
        return list(map(StageMeans.apply, self.visual(frames)))

    def encode_visual_features(self, frames: Tensor) -> VisualFeatures:
        """Run the visual backbone and the motion and semantic branches on `frames`."""
        means = self._compute_stage_means(frames)
        with disable_autocast(frames):
            channel_means = [self._pool_to_map_size(mean) for mean, _ in means]
            time_means = [
                F.dropout2d(
                    self._pool_to_map_size(mean), self.settings.feature_dropout, self.training
                )
                for _, mean in means
            ]
            motion = [
                attention(mean)
                for attention, mean in zip(self.temporal, channel_means, strict=False)
            ]
            semantic = [
                attention(mean) for attention, mean in zip(self.spatial, time_means, strict=True)
            ]
        return VisualFeatures(
            torch.cat(motion, 1) if motion else None, torch.cat(semantic, 1), time_means[-1]
        )

    def _pool_to_map_size(self, features: Tensor) -> Tensor:
        return (
            F.adaptive_avg_pool2d(features, self.size)
            if features.shape[3] > self.size
            else features
        )

    def fuse_cues(self, visual_features: VisualFeatures, batch: Batch) -> CueMaps:
        """Compute the audio map, which is 0 for a clip without audio, and fuse all maps."""
        audio, embedding_pair = None, None
        with disable_autocast(visual_features.semantic):
            center_prior = self.prior().expand_as(visual_features.semantic[:, :1])
            maps = [visual_features.motion, visual_features.semantic, center_prior]
            if self.settings.uses_audio:
                has_sound = batch["has_sound"]
                if is_eager_cpu(has_sound) and not has_sound.any():
                    maps.insert(0, torch.zeros_like(center_prior))
                else:
                    audio_embedding = self.audio(batch["sound"], has_sound)
                    audio, visual_embedding = self.location(
                        visual_features.position_features, audio_embedding
                    )
                    maps.insert(0, audio.where(has_sound.view(-1, 1, 1, 1), 0))
                    if visual_embedding is not None:
                        embedding_pair = visual_embedding, audio_embedding
            fused = self.aggregation(torch.cat([cue for cue in maps if cue is not None], dim=1))
        return CueMaps(fused, visual_features, audio, embedding_pair)

    def forward(self, batch: Batch) -> CueMaps:
        """Return the fused logits and the cue maps for `batch`."""
        return self.fuse_cues(self.encode_visual_features(batch["frames"]), batch)

    @override
    def predict(self, batch: Batch) -> Tensor:
        return to_density(self(batch).fused)

    @override
    def predict_with_audio_variants(
        self, batch: Batch, audio_variants: Sequence[Batch]
    ) -> list[Tensor]:
        visual_features = self.encode_visual_features(batch["frames"])
        return [
            to_density(self.fuse_cues(visual_features, batch | audio).fused)
            for audio in audio_variants
        ]

    def compute_loss_terms(self, cues: CueMaps, batch: Batch) -> Tensor:
        """Return the audio, visual and fusion losses (Eq. 11, 12 and 13).

        A clip without audio contributes 0 to the audio loss.
        """
        density = batch["density"]
        audio = density.new_zeros(())
        if cues.audio is not None:
            audio = compute_kl_divergence(cues.audio, density)
            if cues.embedding_pair:
                normalized = self.settings.location_loss == "normalised"
                audio = audio + compute_location_distance(
                    *cues.embedding_pair, normalized=normalized
                )
            audio = audio.where(batch["has_sound"], 0)
        visual = compute_kl_divergence(cues.visual_features.semantic, density)
        if cues.visual_features.motion is not None:
            visual = compute_kl_divergence(cues.visual_features.motion, density) + visual
        fused = compute_kl_divergence(cues.fused, density)
        return torch.stack([audio.mean(), visual.mean(), fused.mean()])

    @override
    def compute_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        cues = self(batch)
        terms = zip(self.settings.loss_weights, self.compute_loss_terms(cues, batch), strict=True)
        total = torch.stack([weight * term for weight, term in terms]).sum()  # Eq. 14.
        return total, to_density(cues.fused.detach())

    @override
    def iter_backbone_parameters(self) -> Iterator[nn.Parameter]:
        return self.visual.parameters()

    @override
    def load_starting_weights(
        self, load_published_weights: PublishedWeightsLoader
    ) -> dict[str, WeightsOrigin]:
        records = {"visual": RANDOM_WEIGHTS_RECORD} | (
            {"audio": RANDOM_WEIGHTS_RECORD} if self.settings.uses_audio else {}
        )
        if self.settings.visual_weights == "imagenet":
            self.visual.inflate_weights(load_hub_weights(IMAGENET_RESNET50, "visual_weights"))
            records["visual"] = IMAGENET_RESNET50
        for name in self.settings.published_weights:
            part = "visual" if name == "kinetics" else "audio"
            weights, records[part] = load_published_weights(name)
            load_weights_into(self.get_submodule(part), weights, name)
        self._flat_resnet = None
        return records
