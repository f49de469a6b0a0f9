"""The first blocks of DINOv2 with registers, a self-supervised vision transformer."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from avgaze.artifacts.schemas import WeightsOrigin
from avgaze.config.model import EncoderSize
from avgaze.training.models.layers import create_constant_tensor, standardize_images
from avgaze.training.models.weights import load_weights_into

PATCH_PX = 14
_HEAD_WIDTH, _REGISTER_COUNT, _PRETRAINED_GRID, _EPSILON = 64, 4, 37, 1e-6
_MEAN_RGB, _DEVIATION_RGB = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Without cuDNN's backend, which builds a plan for each new shape.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class EncoderArchitecture:
    """The embedding width and depth of an encoder, and the digest of its published weights."""

    width: int
    block_count: int
    sha256: str = ""


ENCODER_ARCHITECTURES: dict[EncoderSize, EncoderArchitecture] = {
    "tiny": EncoderArchitecture(64, 1),
    "small": EncoderArchitecture(
        384, 10, "78e7f952c5af83cf6da38f08ff52b062bbe00c1adf39c4c7e0361969f27abae7"
    ),
    "base": EncoderArchitecture(
        768, 10, "7a6f7b3b9fa4b8732e707476a03cd6cdce210048582f21aafb7991c17d98e362"
    ),
}


def get_hub_record(size: EncoderSize) -> WeightsOrigin:
    """Return the Hugging Face repository, file and digest of the encoder of `size`."""
    return {
        "name": "dinov2",
        "is_the_papers": False,
        "repository": f"facebook/dinov2-with-registers-{size}",
        "file": "model.safetensors",
        "sha256": ENCODER_ARCHITECTURES[size].sha256,
    }


class TransformerBlock(nn.Module):
    """A pre-norm transformer block: self-attention (`qkv`, `mix`), then an MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width, _EPSILON), nn.LayerNorm(width, _EPSILON)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the new (image, token, width) tokens, and the class token's scores by head."""
        heads = self.qkv(self.norm1(tokens)).unflatten(2, (3, -1, _HEAD_WIDTH))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        scale = 1 / math.sqrt(_HEAD_WIDTH)
        if tokens.is_cpu and tokens.dtype == torch.bfloat16:  # Twice as fast as the fused kernel.
            images = zip(query * scale, key, value, strict=True)
            attended = torch.stack([(q @ k.mT).softmax(dim=2) @ v for q, k, v in images])
        else:
            attended = F.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.mix(attended.transpose(1, 2).flatten(2))
        class_scores = ((query[:, :, :1] * scale) @ key.mT)[:, :, 0]
        return tokens + self.narrow(F.gelu(self.widen(self.norm2(tokens)))), class_scores


class Dinov2(nn.Module):
    """The frozen image encoder.

    `places` holds the position embeddings. `summaries` holds the class token, then the register
    tokens.
    """

    def __init__(self, size: EncoderSize) -> None:
        super().__init__()
        width = ENCODER_ARCHITECTURES[size].width
        block_count = ENCODER_ARCHITECTURES[size].block_count
        self.patches = nn.Conv2d(3, width, PATCH_PX, stride=PATCH_PX)
        self.places = nn.Parameter(torch.zeros(1, width, _PRETRAINED_GRID, _PRETRAINED_GRID))
        self.summaries = nn.Parameter(torch.randn(1 + _REGISTER_COUNT, width))
        self.blocks = nn.ModuleList(TransformerBlock(width) for _ in range(block_count))
        self.channels = width + block_count * width // _HEAD_WIDTH
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        """Return (image, row, column, channel) features of (image, height, width, RGB) uint8 input.

        The channels are a patch's embedding and then, for each head of each block, the log ratio of
        the class token's attention to the patch to uniform attention.
        """
        mean, deviation = (
            255 * create_constant_tensor(values, self.places.new_empty(0, dtype=torch.float))
            for values in (_MEAN_RGB, _DEVIATION_RGB)
        )
        pixels = standardize_images(images, mean, deviation).movedim(1, 3).to(self.places.dtype)
        # A matrix product, because cuDNN also builds a plan for each new shape of a convolution.
        pixels = pixels.unflatten(2, (-1, PATCH_PX)).unflatten(1, (-1, PATCH_PX)).transpose(2, 3)
        kernels = self.patches.weight.movedim(1, 3).flatten(1)
        patches = F.linear(pixels.flatten(3), kernels, self.patches.bias)
        grid, prefix_token_count = patches.shape[1:3], len(self.summaries)
        positions = F.interpolate(self.places.float(), grid, mode="bicubic", antialias=True)
        patches += positions.movedim(1, 3)
        prefix_tokens = self.summaries.expand(len(images), -1, -1)
        tokens, scores = torch.cat([prefix_tokens, patches.flatten(1, 2)], dim=1), []
        with sdpa_kernel(_ATTENTION_BACKENDS):
            for block in self.blocks:
                tokens, block_scores = block(tokens)
                scores.append(block_scores)
        features = F.layer_norm(tokens[:, prefix_token_count:].float(), tokens.shape[2:])
        attention = torch.cat(scores, dim=1)[..., prefix_token_count:].float().log_softmax(dim=2)
        relative_attention = attention.mT + math.log(grid.numel())
        return torch.cat([features, relative_attention], dim=2).view(len(images), *grid, -1)

    def load_published_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load `weights` in Hugging Face's layout, folding each layer scale into its layer."""
        position_embeddings = weights["embeddings.position_embeddings"][0]
        class_token = weights["embeddings.cls_token"]
        registers = weights["embeddings.register_tokens"][0]
        state_dict = {
            "places": position_embeddings[1:].T.reshape(self.places.shape),
            "summaries": torch.cat([class_token[0] + position_embeddings[:1], registers]),
        }
        for kind in ("weight", "bias"):
            state_dict[f"patches.{kind}"] = weights[
                f"embeddings.patch_embeddings.projection.{kind}"
            ]
            for n in range(len(self.blocks)):
                layers = _convert_block_weights(weights, f"encoder.layer.{n}", kind)
                state_dict |= {
                    f"blocks.{n}.{name}.{kind}": tensor for name, tensor in layers.items()
                }
        load_weights_into(self, state_dict, "dinov2")


def _convert_block_weights(
    weights: Mapping[str, Tensor], block: str, kind: str
) -> dict[str, Tensor]:
    def get_tensor(name: str) -> Tensor:
        return weights[f"{block}.{name}.{kind}"]

    def get_scaled_tensor(name: str, scale: int) -> Tensor:
        factors = weights[f"{block}.layer_scale{scale}.lambda1"]
        return get_tensor(name) * (factors[:, None] if kind == "weight" else factors)

    return {
        "norm1": get_tensor("norm1"),
        "qkv": torch.cat(
            [get_tensor(f"attention.attention.{n}") for n in ("query", "key", "value")]
        ),
        "mix": get_scaled_tensor("attention.output.dense", 1),
        "norm2": get_tensor("norm2"),
        "widen": get_tensor("mlp.fc1"),
        "narrow": get_scaled_tensor("mlp.fc2", 2),
    }
