"""The baselines that use no video content."""

from collections.abc import Sequence
from typing import override

import torch
from torch import Tensor

from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.inputs import Batch, Clip, Inputs
from avgaze.training.models.base import SaliencyModel

_MAP_SIZE = (160, 120)


class UniformBaseline(SaliencyModel):
    """A constant map. Also the placeholder for `observers`, whose maps come from its scorer."""

    inputs = Inputs(size=(4, 3), n_frames=0)

    @override
    def predict(self, batch: Batch) -> Tensor:
        frames = batch["frame"]
        return torch.ones(len(frames), *self.inputs.size[::-1], device=frames.device)


class CenterBaseline(SaliencyModel):
    """The mean map of the training videos, which every model should beat."""

    mean_map: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.inputs = Inputs(size=_MAP_SIZE, n_frames=0)
        self.register_buffer("mean_map", torch.zeros(_MAP_SIZE[::-1]))

    def fit_mean_map(self, clip_dataset: ClipDataset, videos: Sequence[Sequence[Clip]]) -> None:
        """Average the densities over each video's frames and then over `videos`, as scores are."""
        for video in videos:
            total = sum(clip_dataset[clip]["density"] for clip in video)
            self.mean_map += total / (len(video) * len(videos))

    @override
    def predict(self, batch: Batch) -> Tensor:
        return self.mean_map.expand(len(batch["frame"]), -1, -1)
