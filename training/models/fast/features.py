"""The feature tensors of a batch of clips, for the `fast` model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from avgaze.preprocessing.splits.duplicates import VideoKey
from avgaze.training.data.inputs import Batch, Clip
from avgaze.training.models.fast.feature_store import FeatureExtractor, FeatureStore, RowId
from avgaze.training.models.fast.sampling_grid import SamplingGrid

LAGS_S = (0, 0.4)  # Gaze lags behind the video content.
# The time windows, relative to the target frame, over which frame differences are averaged.
WINDOWS_S = ((-0.1, 0.1), (-0.4, -0.1), (-1, -0.4))


@dataclass(frozen=True)
class ClipFeatures:
    """Returns these tensors on the device, where rows and columns are those of the patch grid.

    - `keys_name`: (clip, lag, row, column, channel), interpolated between the rows of `keys`.
    - `change`: (clip, window, 2 * rows, 2 * columns) means of the rows of `motion`.
    - `time_s`: (clip,) the time since the start of the video.
    """

    store: FeatureStore
    grids: Mapping[VideoKey, SamplingGrid]
    keys: FeatureExtractor
    motion: FeatureExtractor
    keys_name: str

    def __call__(self, clips: Sequence[Clip]) -> Batch:
        """Return the feature tensors of `clips`, without making the host wait for the device."""
        frames = [self.grids[clip[:2]].to_grid_frame(clip.frame) for clip in clips]
        times_s = [n / self.grids[clip[:2]].fps for clip, n in zip(clips, frames, strict=True)]
        return {
            self.keys_name: self._interpolate_keys(clips, frames),
            "change": self._average_motion(clips, frames),
            "time_s": self._upload_values(times_s, torch.float32),
        }

    def _interpolate_keys(self, clips: Sequence[Clip], frames: Sequence[int]) -> Tensor:
        earlier_rows, later_rows, fractions = [], [], []
        for clip, frame in zip(clips, frames, strict=True):
            video, grid = clip[:2], self.grids[clip[:2]]
            for lag_s in LAGS_S:
                before, after, fraction = grid.find_surrounding_keys(frame - lag_s * grid.fps)
                earlier_rows.append((video, clip.mirrored, before))
                later_rows.append((video, clip.mirrored, after))
                fractions.append(fraction)
        keys = self.store.gather_rows(self.keys, earlier_rows)
        weights = self._upload_values(fractions, keys.dtype).view(-1, 1, 1, 1)
        keys.lerp_(self.store.gather_rows(self.keys, later_rows), weights)
        return keys.view(len(clips), len(LAGS_S), *keys.shape[1:])

    def _average_motion(self, clips: Sequence[Clip], frames: Sequence[int]) -> Tensor:
        positions: dict[RowId, int] = {}  # Consecutive clips share most of their ticks.
        indices: list[int] = []
        window_starts = []
        for clip, frame in zip(clips, frames, strict=True):
            video, grid = clip[:2], self.grids[clip[:2]]
            for window_s in WINDOWS_S:
                window_starts.append(len(indices))
                for tick in grid.find_ticks_in_window(frame, window_s):
                    indices.append(positions.setdefault((video, False, tick), len(positions)))
        ticks = self.store.gather_rows(self.motion, list(positions))
        change = F.embedding_bag(
            self._upload_values(indices, torch.int64),
            ticks.flatten(1),
            self._upload_values(window_starts, torch.int64),
            mode="mean",
        ).view(len(clips), len(WINDOWS_S), *ticks.shape[1:])
        is_mirrored = self._upload_values([clip.mirrored for clip in clips], torch.bool)
        return torch.where(is_mirrored.view(-1, 1, 1, 1), change.flip(3), change)

    def _upload_values(self, values: Sequence[float], dtype: torch.dtype) -> Tensor:
        device = self.store.device
        return torch.tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")
