"""The settings of each model. The default sizes follow the papers."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self, override

from pydantic import Field, JsonValue, PositiveInt, field_validator, model_validator

from avgaze.config.base import CaseInsensitive, Settings

RESNET50_BLOCKS = (3, 4, 6)
_NUMBER_PATTERN = re.compile(r"[+-]?(?!0\d)(\d+\.?\d*|\.\d+)([eE][+-]?\d\d?)?", re.ASCII)

PublishedWeights = Literal["kinetics", "soundnet", "deepnet"]
AudioVisualVariant = Literal[
    "full",
    "visual_only",
    "inner_product",
    "concatenate_fusion",
    "no_spatial_attention",
    "no_temporal_attention",
]
EncoderSize = Literal["tiny", "small", "base"]
TwoStreamVariant = Literal["ssnet", "tsnet", "stsavgnet", "stsmaxnet", "stsconvnet"]


class _BaseModelSettings(Settings):
    """The properties of a model that determine its pipeline stages."""

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_network(self) -> bool:
        return True

    @property
    def needs_flow(self) -> bool:
        return False

    @property
    def uses_audio(self) -> bool:
        return False

    @property
    def published_weights(self) -> tuple[PublishedWeights, ...]:
        return ()


class AudioVisualSettings(_BaseModelSettings):
    """Settings of the `audio_visual` model."""

    name: Literal["audio_visual"] = "audio_visual"
    variant: Annotated[AudioVisualVariant, CaseInsensitive] = "full"
    frame_size: int = Field(default=112, ge=32, le=1024, multiple_of=16)
    map_size: int | None = Field(default=None, ge=16, le=1024)
    clip_frames: int = Field(default=16, ge=16, le=64, multiple_of=8)
    # Keeps strided 1x1 convolutions at 16 channels or more; with fewer, oneDNN's gradients on a
    # CPU can be wrong.
    width: float = Field(default=1, ge=1 / 16, le=4)
    audio_width: float = Field(default=1, ge=1 / 16, le=4)
    blocks: tuple[PositiveInt, PositiveInt, PositiveInt] = RESNET50_BLOCKS
    visual_weights: Annotated[Literal["random", "imagenet", "kinetics"], CaseInsensitive] = "random"
    audio_weights: Annotated[Literal["random", "soundnet"], CaseInsensitive] = "random"
    freeze_visual: bool = False
    feature_dropout: float = Field(default=0, ge=0, lt=1)
    temporal_similarity: Annotated[Literal["absolute", "literal"], CaseInsensitive] = "absolute"
    location_loss: Annotated[Literal["normalised", "literal"], CaseInsensitive] = "normalised"
    loss_weights: tuple[float, float, float] = (1, 1, 1)

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        is_deeper = any(
            block_count > max_block_count
            for block_count, max_block_count in zip(self.blocks, RESNET50_BLOCKS, strict=True)
        )
        if self.visual_weights != "random" and (self.width != 1 or is_deeper):
            raise ValueError(
                f"`width: 1` and `blocks` of at most [3, 4, 6] with {self.visual_weights} weights"
            )
        if "soundnet" in self.published_weights and self.audio_width != 1:
            raise ValueError("`audio_width: 1` with soundnet weights")
        if self.freeze_visual and self.visual_weights == "random":
            raise ValueError("pretrained `visual_weights` when `freeze_visual` is true")
        return self

    @property
    @override
    def uses_audio(self) -> bool:
        return self.variant != "visual_only"

    @property
    @override
    def published_weights(self) -> tuple[PublishedWeights, ...]:
        is_used: dict[PublishedWeights, bool] = {
            "kinetics": self.visual_weights == "kinetics",
            "soundnet": self.audio_weights == "soundnet" and self.uses_audio,
        }
        return tuple(name for name in is_used if is_used[name])


class TwoStreamSettings(_BaseModelSettings):
    """Settings of the `two_stream` model."""

    name: Literal["two_stream"] = "two_stream"
    variant: Annotated[TwoStreamVariant, CaseInsensitive] = "stsconvnet"
    fuse_after: int | None = Field(default=None, ge=2, le=9)
    low_resolution_copies: bool = False
    frame_width: int = Field(default=320, ge=16, le=2048, multiple_of=4)
    frame_height: int = Field(default=240, ge=16, le=2048, multiple_of=4)
    width: float = Field(default=1, ge=1 / 32, le=4)
    weights: Annotated[Literal["random", "deepnet"], CaseInsensitive] = "random"

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.weights == "deepnet" and self.width != 1:
            raise ValueError("`width: 1` with deepnet weights")
        if self.fuse_after and not self.variant.startswith("sts"):
            raise ValueError(f"no `fuse_after` for {self.variant}, which has one stream")
        return self

    @property
    @override
    def needs_flow(self) -> bool:
        return self.variant != "ssnet"

    @property
    @override
    def published_weights(self) -> tuple[PublishedWeights, ...]:
        return ("deepnet",) if self.weights == "deepnet" else ()


class FastSettings(_BaseModelSettings):
    """Settings of the `fast` model."""

    name: Literal["fast"] = "fast"
    encoder: Annotated[EncoderSize, CaseInsensitive] = "small"
    encoder_weights: Annotated[Literal["dinov2", "random"], CaseInsensitive] = "dinov2"
    frame_width: int = Field(default=336, ge=56, le=896, multiple_of=14)
    frame_height: int = Field(default=196, ge=56, le=896, multiple_of=14)
    keys_per_second: float = Field(default=1.5, ge=0.5, le=30)
    readouts: int = Field(default=3, ge=1, le=32)
    sound: bool = True

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.encoder == "tiny" and self.encoder_weights != "random":
            raise ValueError(
                "`encoder_weights: random` for the tiny encoder, which is not pretrained"
            )
        return self

    @property
    @override
    def uses_audio(self) -> bool:
        return self.sound


class CustomModelSettings(_BaseModelSettings):
    """Settings of a user's network class.

    `sound` and `flow` declare its inputs, so that the pipeline is generated without importing it.
    """

    name: Literal["own"] = "own"
    network: str
    arguments: dict[str, JsonValue] = {}
    sound: bool = False
    flow: bool = False

    @field_validator("network")
    @classmethod
    def _validate_network(cls, network: str) -> str:
        if not re.fullmatch(r"[^/].*\.py:\w+", network) or ".." in PurePosixPath(network).parts:
            raise ValueError("FILE.py:CLASS, with the file in the workspace")
        return network

    @field_validator("arguments", mode="before")
    @classmethod
    def _parse_numbers(cls, value: Any) -> Any:
        """Convert numeric strings to numbers, because `read_yaml` leaves numbers as text."""
        if isinstance(value, dict):
            return {key: cls._parse_numbers(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(cls._parse_numbers, value))
        if isinstance(value, str) and _NUMBER_PATTERN.fullmatch(value):
            return int(value) if value.lstrip("+-").isdigit() else float(value)
        return value

    @property
    def file(self) -> str:
        """The workspace-relative path of the file that defines the network."""
        return self.network.rpartition(":")[0]

    @property
    @override
    def needs_flow(self) -> bool:
        return self.flow

    @property
    @override
    def uses_audio(self) -> bool:
        return self.sound


class BaselineSettings(_BaseModelSettings):
    """Settings of a baseline that is not a neural network."""

    name: Literal["centre", "uniform", "observers", "sr", "pqft", "gbvs"]

    @property
    @override
    def is_trainable(self) -> bool:
        return self.name == "centre"

    @property
    @override
    def is_network(self) -> bool:
        return False


ModelSettings = Annotated[
    AudioVisualSettings | TwoStreamSettings | FastSettings | CustomModelSettings | BaselineSettings,
    Field(discriminator="name"),
]
