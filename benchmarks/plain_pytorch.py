"""The training and evaluation baseline: stock PyTorch operations, and loose JPEGs through PIL."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

from avgaze.runtime.resources import get_cpu_count
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.inputs import Batch, Clip, assemble_inputs, get_clip_frames
from avgaze.training.data.sampling import VideoClips


def copy_as_baseline(network: nn.Module) -> nn.Module:
    """Copy `network`, with PyTorch's default memory layout for its weights and inputs."""
    network = copy.deepcopy(network).to(memory_format=torch.contiguous_format)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d) and layer.in_channels == 3:
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    return network


@contextmanager
def patch_stock_operations() -> Iterator[None]:
    """Replace avgaze's optimized operations with the equivalent PyTorch operations."""

    def resize_logits(layer, logits):
        large = F.interpolate(logits, layer.interpolation.shape[1], mode="bilinear")
        return F.conv2d(F.pad(large, (1, 1, 1, 1), mode="replicate"), layer.kernel)

    stock = {
        "audio_visual.network.StageMeans.apply": lambda stage: (
            stage.mean(dim=1),
            stage.mean(dim=2),
        ),
        "audio_visual.branches.ResizeConvolution.forward": resize_logits,
        "audio_visual.branches.PointwiseConvolution.forward": nn.Conv1d.forward,
        "audio_visual.stem.StemConvolution.forward": nn.Conv3d.forward,
        "audio_visual.resnet3d.pool_stem_features": nn.MaxPool3d(3, stride=2, padding=1),
        "layers.LocalResponseNorm.forward": lambda _, features: F.local_response_norm(features, 5),
    }
    with ExitStack() as patches:
        # PyTorch's defaults, which avgaze changes.
        patches.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=True))
        for name, operation in stock.items():
            patches.enter_context(mock.patch(f"avgaze.training.models.{name}", operation))
        yield


class LooseJpegClips(Dataset[Batch]):
    """The clips of `videos`, with each frame decoded from a JPEG file in `directory`."""

    def __init__(self, clips: ClipDataset, videos: Sequence[VideoClips], directory: Path) -> None:
        self.clips, self.directory = clips, directory
        directory.mkdir(exist_ok=True)
        for video in videos:
            dataset = clips.datasets[video.dataset]
            columns = (dataset.index[video.video][name] for name in ("shard", "offset", "size"))
            for frame, byte_range in enumerate(zip(*columns, strict=True)):
                self._get_path(video.video, frame).write_bytes(dataset.read_range(*byte_range))

    def _get_path(self, video: str, frame: int) -> Path:
        return self.directory / f"{video}-{frame}.jpg"

    def __getitem__(self, clip: Clip) -> Batch:
        inputs, source = self.clips.inputs, self.clips.sources[clip[:2]]
        files = (self._get_path(clip.video, n) for n in get_clip_frames(inputs, source, clip.frame))
        images = [
            np.array(Image.open(file).convert("RGB").resize(inputs.size, Image.Resampling.BILINEAR))
            for file in files
        ]
        flow = source.read_flow(clip.frame, inputs.size) if inputs.flow else None
        return assemble_inputs(inputs, source, clip, images, flow) | self.clips.get_density(clip)

    def create_loader(self, batches: Sequence[Sequence[Clip]]) -> DataLoader[Batch]:
        """Return a loader of `batches` with one worker for each core."""
        return DataLoader(
            self,
            batch_sampler=batches,
            num_workers=get_cpu_count(),
            multiprocessing_context="fork",
            pin_memory=torch.cuda.is_available(),
        )
