"""The features of the `fast` model that depend only on the video: encoder outputs and motion."""

import hashlib
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, override

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from avgaze.preprocessing.splits.duplicates import VideoKey
from avgaze.training.data.inputs import InputReader
from avgaze.training.models.fast.dinov2 import PATCH_PX, Dinov2
from avgaze.training.models.fast.feature_store import FeatureExtractor
from avgaze.training.models.fast.sampling_grid import SamplingGrid

# A CPU gains nothing from larger batches, and they would delay the first map of a video.
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 4, 32


class KeyFrameExtractor(FeatureExtractor):
    """The encoder's (row, column, channel) output for each key frame, on the model's patch grid.

    `project`, if given, is applied to the rows before clips use them.
    """

    row_dtype = np.dtype(np.float16)
    orientations = (False, True)

    def __init__(
        self,
        reader: InputReader,
        grids: Mapping[VideoKey, SamplingGrid],
        encoder: Dinov2,
        project: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self._sources, self._grids = reader.sources, grids
        self._encoder, self._project = encoder, project
        assert reader.inputs.map_size
        width, height = reader.inputs.map_size
        self.row_shape = height // 2, width // 2, encoder.channels
        self.chunk_length = _CPU_BATCH_SIZE if encoder.places.is_cpu else _GPU_BATCH_SIZE

    @override
    def count_rows(self, video: VideoKey) -> int:
        return self._grids[video].key_count

    @override
    def describe_rows(self, video: VideoKey) -> object:
        frames = self._list_frames(video, range(self.count_rows(video)))
        return [self._encoder_description, frames, self._get_image_size(video)]

    @override
    def decode_inputs(self, video: VideoKey, mirrored: bool, indices: range) -> NDArray[Any]:
        frames, size = self._list_frames(video, indices), self._get_image_size(video)
        bgr = np.concatenate(list(self._sources[video].read_frames(frames, size)))
        rgb = cv2.cvtColor(cv2.flip(bgr, 1) if mirrored else bgr, cv2.COLOR_BGR2RGB)
        return rgb.reshape(len(frames), *size[::-1], 3)

    @override
    def compute_rows(self, inputs: Tensor) -> Tensor:
        features = self._encoder(inputs).movedim(3, 1)
        features = F.interpolate(features, self.row_shape[:2], mode="bilinear")
        return features.movedim(1, 3).half().contiguous()

    @override
    def transform_rows(self, rows: Tensor) -> Tensor:
        return self._project(rows) if self._project else rows

    def _list_frames(self, video: VideoKey, keys: range) -> list[int]:
        grid = self._grids[video]
        return [grid.to_source_frame(grid.get_key_frame(key)) for key in keys]

    def _get_image_size(self, video: VideoKey) -> tuple[int, int]:
        """Return a size with about as many patches as the grid, at the video's aspect ratio."""
        patch_count = math.prod(self.row_shape[:2])
        row_count = max(1, round(math.sqrt(patch_count / self._sources[video].aspect)))
        return max(1, round(patch_count / row_count)) * PATCH_PX, row_count * PATCH_PX

    @cached_property
    def _encoder_description(self) -> object:
        """The digest of the weights, and whatever selects the kernels and so their rounding."""
        weights = torch.cat([tensor.flatten() for tensor in self._encoder.state_dict().values()])
        digest = hashlib.sha256(weights.cpu().view(torch.uint8).numpy().data).hexdigest()
        kernels: list[object] = [torch.__version__, str(weights.dtype), weights.device.type]
        if weights.is_cuda:
            card = torch.cuda.get_device_name(weights.device)
            kernels += [card, torch.backends.cuda.matmul.fp32_precision]
        elif weights.is_cpu:
            kernels += [dict(torch.cpu.get_capabilities()), torch.get_num_threads()]
        return [digest, kernels]


class MotionExtractor(FeatureExtractor):
    """The absolute difference in gray level over each tick, at the size of the model's maps."""

    row_dtype = np.dtype(np.float32)
    chunk_length = 32

    def __init__(self, reader: InputReader, grids: Mapping[VideoKey, SamplingGrid]) -> None:
        self._sources, self._size, self._grids = reader.sources, reader.inputs.size, grids
        assert reader.inputs.map_size
        self.row_shape = reader.inputs.map_size[::-1]

    @override
    def count_rows(self, video: VideoKey) -> int:
        return self._grids[video].tick_count

    @override
    def describe_rows(self, video: VideoKey) -> object:
        return [self._list_frames(video, range(self.count_rows(video))), self._size]

    @override
    def decode_inputs(self, video: VideoKey, mirrored: bool, indices: range) -> NDArray[Any]:
        images = self._sources[video].read_frames(self._list_frames(video, indices), self._size)
        # Each operation runs once, on all images stacked vertically.
        gray = cv2.cvtColor(np.concatenate(list(images)), cv2.COLOR_BGR2GRAY)
        image_height, (height, width) = self._size[1], self.row_shape
        change = cv2.absdiff(gray[image_height:], gray[:-image_height]).astype(np.float32)
        means = cv2.resize(change, (width, height * len(indices)), interpolation=cv2.INTER_AREA)
        return means.reshape(-1, height, width)

    def _list_frames(self, video: VideoKey, ticks: range) -> list[int]:
        """Return the frame at which each of `ticks` starts, and the one at which the last ends."""
        grid = self._grids[video]
        return [grid.to_source_frame(grid.get_tick_frame(tick)) for tick in (*ticks, ticks.stop)]
