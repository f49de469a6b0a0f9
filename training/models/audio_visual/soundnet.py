"""The first seven layers of SoundNet (Aytar, Vondrick and Torralba, 2016)."""

from torch import Tensor, nn

from avgaze.training.models.layers import MaskedBatchNorm, scale_channels

# Each layer's output channels, kernel size and max-pooling size.
_LAYERS = (
    (16, 64, 8),
    (32, 32, 8),
    (64, 16, 1),
    (128, 8, 1),
    (256, 4, 4),
    (512, 4, 1),
    (1024, 4, 1),
)
_INPUT_RANGE = 256


class SoundNet(nn.Module):
    """The audio backbone. `width` scales the channel counts."""

    def __init__(self, width: float = 1) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        self.channels = 1
        for full_channels, kernel, pool in _LAYERS:
            input_channels, self.channels = self.channels, scale_channels(full_channels, width)
            self.layers.append(
                nn.Conv1d(input_channels, self.channels, kernel, 2, padding=kernel // 2)
            )
            self.layers.append(MaskedBatchNorm(self.channels))
            self.layers.append(nn.ReLU(inplace=True))
            if pool > 1:
                self.layers.append(nn.MaxPool1d(pool))

    def forward(self, audio: Tensor, has_sound: Tensor | None = None) -> Tensor:
        """Return (batch, channels) embeddings of `audio`, which is (batch, samples) in [-1, 1].

        Clips for which `has_sound` is false do not affect the batch statistics.
        """
        features = _INPUT_RANGE * audio[:, None]
        for layer in self.layers:
            is_norm = isinstance(layer, MaskedBatchNorm)
            features = layer(features, has_sound) if is_norm else layer(features)
        return features.amax(dim=2)
