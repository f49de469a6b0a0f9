"""The interfaces that training, evaluation and prediction require of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn

from avgaze.artifacts.schemas import WeightsOrigin
from avgaze.preprocessing.splits.duplicates import VideoKey
from avgaze.training.data.inputs import Batch, FeatureReader, InputReader, Inputs

# Takes the name of published weights, and returns their tensors and a record of their origin.
PublishedWeightsLoader = Callable[[str], tuple[dict[str, Tensor], WeightsOrigin]]


class SaliencyModel(nn.Module, ABC):
    """A model that predicts saliency maps from the tensors that `inputs` declares."""

    inputs: Inputs

    @abstractmethod
    def predict(self, batch: Batch) -> Tensor:
        """Return non-negative (batch, height, width) maps, at any scale."""

    def create_feature_reader(
        self, reader: InputReader, dtype: torch.dtype
    ) -> FeatureReader | None:
        """Return the source of the tensors that this model needs besides `inputs`, if any.

        It reads video through `reader` and computes in `dtype`. Call this after the model has its
        weights and is on its device.
        """
        return None

    def predict_with_audio_variants(
        self, batch: Batch, audio_variants: Sequence[Batch]
    ) -> list[Tensor]:
        """Return `predict` of `batch` with each of `audio_variants` replacing its audio tensors.

        Override this to compute the visual features only once.
        """
        return [self.predict(batch | audio) for audio in audio_variants]


class SaliencyNetwork(SaliencyModel):
    """A model that is trained by gradient descent."""

    # Whether `compute_loss` has static shapes and reads no tensor's value on the host.
    is_compilable = True

    @abstractmethod
    def compute_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the mean loss of `batch`, and its maps as `predict` would return them."""

    def backward(self, loss: Tensor) -> None:
        """Run the backward pass of `loss`."""
        loss.backward()

    def iter_backbone_parameters(self) -> Iterator[nn.Parameter]:
        """Yield the parameters whose learning rate `training.backbone_rate_factor` scales."""
        return iter(())

    def store_features(
        self,
        reader: InputReader,
        dtype: torch.dtype,
        videos: Iterable[VideoKey],
        directory: Path,
        label: str,
    ) -> AbstractContextManager[FeatureReader | None]:
        """Compute the features of `videos` unless they are cached, and provide a reader of them.

        This is the counterpart of `create_feature_reader` for training. `directory` takes what the
        cache cannot. The reader also reads what other ranks stored. `label` names the progress bar.
        """
        return nullcontext()

    @abstractmethod
    def load_starting_weights(
        self, load_published_weights: PublishedWeightsLoader
    ) -> dict[str, WeightsOrigin]:
        """Load the pretrained weights that the settings name.

        Return a record of the weights' origin for each part that the model's paper pretrains.
        """
