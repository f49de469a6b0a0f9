"""The loss functions of the networks. Each returns one value per clip."""

import torch
import torch.nn.functional as F
from torch import Tensor


def to_density(logits: Tensor) -> Tensor:
    """Convert (batch, 1, height, width) logits to (batch, height, width) maps that sum to 1."""
    return logits.flatten(1).softmax(dim=1).view_as(logits[:, 0])


def compute_correlation(maps: Tensor, density: Tensor) -> Tensor:
    """Return Pearson's correlation over the last two axes, or 0 for a constant map."""
    first, second = (m.flatten(-2) - m.mean(dim=(-2, -1))[..., None] for m in (maps, density))
    return torch.cosine_similarity(first, second, dim=-1, eps=1e-12)


def compute_kl_divergence(logits: Tensor, density: Tensor) -> Tensor:
    """Return KL(`density` ‖ softmax of `logits`), averaged over the maps of each clip.

    `logits` is (batch, maps, height, width).
    """
    truth = density.flatten(1)[:, None]
    divergence = torch.xlogy(truth, truth) - truth * logits.flatten(2).log_softmax(dim=2)
    return divergence.sum(dim=2).mean(dim=1)


def compute_location_distance(
    visual_embedding: Tensor, audio_embedding: Tensor, *, normalized: bool
) -> Tensor:
    """Return the Euclidean distance between the embeddings.

    With `normalized`, both are scaled to unit length and the audio embedding is detached. Without
    it, as in the paper, this term can dominate the loss and both embeddings can collapse to a
    constant.
    """
    if normalized:
        visual_embedding = F.normalize(visual_embedding, eps=1e-6)
        audio_embedding = F.normalize(audio_embedding.detach(), eps=1e-6)
    distance: Tensor = torch.linalg.vector_norm(visual_embedding - audio_embedding, dim=1)
    return distance


def compute_euclidean_loss(output: Tensor, target: Tensor) -> Tensor:
    """Return half the mean squared error: Caffe's Euclidean loss divided by the pixel count."""
    return 0.5 * (output - target).square().flatten(1).mean(dim=1)
