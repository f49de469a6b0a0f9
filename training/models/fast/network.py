"""`fast`, avgaze's own model: small readout networks on a frozen encoder, motion and audio."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avgaze.artifacts.schemas import WeightsOrigin
from avgaze.config.model import FastSettings
from avgaze.preprocessing.media.timeline import SAMPLE_RATE
from avgaze.preprocessing.splits.duplicates import VideoKey
from avgaze.training.data.inputs import AUDIO_SAMPLE_COUNT, Batch, InputReader, Inputs
from avgaze.training.models.base import PublishedWeightsLoader, SaliencyNetwork
from avgaze.training.models.fast.dinov2 import PATCH_PX, Dinov2, get_hub_record
from avgaze.training.models.fast.extractors import KeyFrameExtractor, MotionExtractor
from avgaze.training.models.fast.feature_store import FeatureStore, TrainingFeatureStore
from avgaze.training.models.fast.features import LAGS_S, WINDOWS_S, ClipFeatures
from avgaze.training.models.fast.sampling_grid import SamplingGrid
from avgaze.training.models.layers import disable_autocast
from avgaze.training.models.losses import compute_correlation, compute_kl_divergence
from avgaze.training.models.weights import RANDOM_WEIGHTS_RECORD, load_hub_weights

_READOUT_WIDTH = 16
_PIXELS_PER_CELL = 4
_FEATURE_DROPOUT, _AUDIO_DROPOUT = 0.3, 0.5
_FEATURE_GAIN = 0.2  # Under Adam, this lowers the effective learning rate of the largest layer.
_NOISE_FLOOR_LEVELS = 0.3  # Keeps the noise in a still image from counting as motion.
_ONSET_DECAY_S = 0.5
_AUDIO_DURATION_S, _AUDIO_STEP_COUNT, _AUDIO_BAND_COUNT = 0.64, 4, 24


class AudioGate(nn.Module):
    """Computes a gain for each readout channel from the audio spectrum. Silence gives gain 1."""

    bands: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self._samples_per_step = round(_AUDIO_DURATION_S * SAMPLE_RATE / _AUDIO_STEP_COUNT)
        frequencies = torch.fft.rfftfreq(self._samples_per_step, 1 / SAMPLE_RATE)
        octaves = torch.log2(frequencies / 80)  # Above 80 Hz.
        distances = octaves[:, None] * _AUDIO_BAND_COUNT / octaves[-1] - torch.arange(
            _AUDIO_BAND_COUNT
        )
        self.register_buffer("bands", (1 - distances.abs()).clamp(min=0), persistent=False)
        self.gains = nn.Linear(_AUDIO_STEP_COUNT * _AUDIO_BAND_COUNT, channels, bias=False)
        nn.init.zeros_(self.gains.weight)

    def forward(self, audio: Tensor) -> Tensor:
        """Return (batch, channels, 1, 1) gains for `audio`, which is (batch, samples)."""
        margin = (AUDIO_SAMPLE_COUNT - _AUDIO_STEP_COUNT * self._samples_per_step) // 2
        steps = audio[:, margin:-margin].unflatten(1, (_AUDIO_STEP_COUNT, -1))
        real, imaginary = torch.view_as_real(torch.fft.rfft(steps)).unbind(dim=3)
        energy = (real.square() + imaginary.square()) @ self.bands
        envelope = F.normalize(energy.flatten(1).sqrt(), eps=1e-3)  # Invariant to volume.
        if self.training:  # Drop the audio at random, so that the model also works without it.
            envelope = envelope * (torch.rand_like(envelope[:, :1]) >= _AUDIO_DROPOUT)
        gains: Tensor = 1 + self.gains(envelope)
        return gains[..., None, None]


class CenterBiasHead(nn.Module):
    """Turns logits into maps with a learned center bias and a mixture of two Gaussian blurs.

    `pull` holds the coefficients of the bias, `at_start` strengthens it at the start of a video,
    and `shares` holds the logits of the mixture weights.
    """

    def __init__(self) -> None:
        super().__init__()
        self.pull = nn.Parameter(torch.tensor([1.0, 1.0, 0.0]))
        self.at_start = nn.Parameter(torch.zeros(2))
        self.log_sigmas = nn.Parameter(torch.tensor([0.0, 1.2]))
        self.shares = nn.Parameter(torch.tensor([1.0, -1.0]))

    def forward(self, logits: Tensor, time_s: Tensor) -> Tensor:
        """Return maps that sum to 1, for `logits` at `time_s` seconds into the video."""
        height, width = logits.shape[2:]
        y = torch.linspace(-1, 1, height, device=logits.device)[:, None]
        x = torch.linspace(-1, 1, width, device=logits.device)
        onset_weight = torch.exp(-time_s / _ONSET_DECAY_S).view(-1, 1, 1, 1)
        prior = 2 * (self.pull[0] * x**2 + self.pull[1] * y**2 + self.pull[2] * y)
        prior = prior + onset_weight * 10 * self.at_start[1] * (x**2 + y**2)
        logits = logits * (1 - onset_weight * self.at_start[0]) - prior
        unblurred = logits.flatten(2).softmax(dim=2).view_as(logits)
        vertical_blurs = self._create_blur_matrices(height)
        horizontal_blurs = self._create_blur_matrices(width)
        mixture_weights = self.shares.softmax(dim=0)
        maps = sum(
            mixture_weights[n] * (vertical_blurs[n] @ (unblurred @ horizontal_blurs[n].T))
            for n in range(len(mixture_weights))
        )
        assert isinstance(maps, Tensor)
        return maps / maps.sum(dim=(2, 3), keepdim=True)

    def _create_blur_matrices(self, cell_count: int) -> Tensor:
        cells = torch.arange(cell_count, device=self.shares.device)
        distances = (cells[:, None] - cells) / self.log_sigmas.exp().view(-1, 1, 1)
        return (-0.5 * distances**2).clamp(min=-40).softmax(dim=2)


def _create_upsampling_matrix(length: int) -> Tensor:
    """Return the (2 * length, length) matrix of linear interpolation.

    On CUDA, the gradient of a matrix product is deterministic, and that of `F.interpolate` is not.
    """
    return F.interpolate(torch.eye(length)[None], scale_factor=2, mode="linear")[0].T.contiguous()


class FastNetwork(SaliencyNetwork):
    """An ensemble of readouts with separate initializations, dropout masks and losses.

    The prediction is the mean of their maps.
    """

    horizontal_upsampling: Tensor
    vertical_upsampling: Tensor

    def __init__(self, settings: FastSettings) -> None:
        super().__init__()
        self.settings, self.encoder = settings, Dinov2(settings.encoder)
        cells = 2 * settings.frame_width // PATCH_PX, 2 * settings.frame_height // PATCH_PX
        self.inputs = Inputs(
            size=(cells[0] * _PIXELS_PER_CELL, cells[1] * _PIXELS_PER_CELL),
            map_size=cells,
            n_frames=1,
            sound=settings.sound,
            sound_s=_AUDIO_DURATION_S,
            mirror=True,
        )
        groups, width = settings.readouts, settings.readouts * _READOUT_WIDTH
        self.project = nn.Linear(self.encoder.channels, width)
        self.over_time = nn.Conv2d(len(LAGS_S) * width, width, 1, groups=groups)
        self.detail = nn.Conv2d(2 * len(WINDOWS_S) + 3, width, 1)
        self.hearing = AudioGate(width) if settings.sound else None
        self.hidden = nn.Conv2d(width, width, 1, groups=groups)
        self.output = nn.Conv2d(width, groups, 1, groups=groups)
        self.habits = CenterBiasHead()
        for name, cell_count in zip(("horizontal", "vertical"), cells, strict=True):
            matrix = _create_upsampling_matrix(cell_count // 2)
            self.register_buffer(f"{name}_upsampling", matrix, persistent=False)
        with torch.no_grad():
            self.project.weight.mul_(0.3 / _FEATURE_GAIN)
            self.detail.weight.mul_(0.5)

    @torch.no_grad()
    def _project_keys(self, keys: Tensor) -> Tensor:
        return F.linear(keys.float(), self.project.weight * _FEATURE_GAIN)

    def _project_batch(self, keys: Tensor) -> Tensor:
        """Project `keys`, with a separate dropout mask for each clip and readout."""
        weights = self.project.weight.unflatten(0, (-1, _READOUT_WIDTH)) * _FEATURE_GAIN
        mask = weights.new_ones(len(keys), len(weights), 1, keys.shape[4])
        weights = weights * F.dropout(mask, _FEATURE_DROPOUT, self.training)
        projected = torch.bmm(keys.flatten(1, 3).float(), weights.flatten(1, 2).mT)
        return projected.view(*keys.shape[:4], -1)

    def encode_visual_features(self, batch: Batch) -> Tensor:
        """Return the readouts' inputs, as (batch, readouts * channels, height, width)."""
        keys = self._project_batch(batch["keys"]) if "keys" in batch else batch["projected"]
        with disable_autocast(keys):
            by_lag = (keys.float() + self.project.bias).unflatten(4, (-1, _READOUT_WIDTH))
            semantic = self.over_time(by_lag.movedim(1, 4).flatten(3).movedim(3, 1))
            semantic = self.vertical_upsampling @ (
                self.horizontal_upsampling @ semantic.movedim(1, 3)
            ).flatten(2)
            semantic = semantic.unflatten(2, (len(self.horizontal_upsampling), -1)).movedim(3, 1)
            change = batch["change"]
            relative_change = change / (change.mean(dim=(2, 3), keepdim=True) + _NOISE_FLOOR_LEVELS)
            color = F.avg_pool2d(batch["frames"][:, 0].movedim(3, 1).float(), _PIXELS_PER_CELL)
            detail = torch.cat(
                [change.log1p() / 2, relative_change.log1p(), color / 128 - 1], dim=1
            )
            return F.gelu(
                semantic + self.detail(detail.contiguous(memory_format=torch.channels_last))
            )

    def apply_readouts(self, visual_features: Tensor, batch: Batch) -> Tensor:
        """Return the (batch, readout, height, width) maps, gated by the audio in `batch`."""
        with disable_autocast(visual_features):
            if self.hearing is not None:
                visual_features = visual_features * self.hearing(batch["sound"])
            logits = (
                2 * self.output(visual_features + F.gelu(self.hidden(visual_features))).contiguous()
            )
            maps: Tensor = self.habits(logits, batch["time_s"])
        return maps

    @override
    def predict(self, batch: Batch) -> Tensor:
        return self.predict_with_audio_variants(batch, [{}])[0]

    @override
    def predict_with_audio_variants(
        self, batch: Batch, audio_variants: Sequence[Batch]
    ) -> list[Tensor]:
        visual_features = self.encode_visual_features(batch)
        return [
            self.apply_readouts(visual_features, batch | audio).mean(dim=1)
            for audio in audio_variants
        ]

    @override
    def compute_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        maps = self.apply_readouts(self.encode_visual_features(batch), batch)
        density = batch["density"]
        divergence = compute_kl_divergence((maps + 1e-9).log(), density).mean()
        correlation = compute_correlation(maps, density[:, None]).mean()
        return divergence + 1 - correlation, maps.detach().mean(dim=1)

    @override
    def create_feature_reader(self, reader: InputReader, dtype: torch.dtype) -> ClipFeatures:
        grids = self._create_grids(reader)
        # `project` is linear, so it is applied once for each key frame instead of each clip.
        keys = KeyFrameExtractor(reader, grids, self._copy_encoder(dtype), self._project_keys)
        store = FeatureStore(reader, self.project.weight.device)
        return ClipFeatures(store, grids, keys, MotionExtractor(reader, grids), "projected")

    @override
    @contextmanager
    def store_features(
        self,
        reader: InputReader,
        dtype: torch.dtype,
        videos: Iterable[VideoKey],
        directory: Path,
        label: str,
    ) -> Iterator[ClipFeatures]:
        grids, device = self._create_grids(reader), self.project.weight.device
        keys = KeyFrameExtractor(reader, grids, self._copy_encoder(dtype))
        motion = MotionExtractor(reader, grids)
        with closing(TrainingFeatureStore(reader, device, [keys, motion], directory)) as store:
            store.store_videos(videos, label)
            yield ClipFeatures(store, grids, keys, motion, "keys")

    def _create_grids(self, reader: InputReader) -> dict[VideoKey, SamplingGrid]:
        return {
            video: SamplingGrid.from_source(source, self.settings.keys_per_second)
            for video, source in reader.sources.items()
        }

    def _copy_encoder(self, dtype: torch.dtype) -> Dinov2:
        """Return the encoder in `dtype`, because autocast would convert it for every batch."""
        return copy.deepcopy(self.encoder).to(dtype)

    @override
    def load_starting_weights(
        self, load_published_weights: PublishedWeightsLoader
    ) -> dict[str, WeightsOrigin]:
        if self.settings.encoder_weights == "random":
            return {"encoder": RANDOM_WEIGHTS_RECORD}
        record = get_hub_record(self.settings.encoder)
        self.encoder.load_published_weights(load_hub_weights(record, "encoder_weights"))
        return {"encoder": record}
