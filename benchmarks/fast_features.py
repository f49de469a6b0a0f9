"""Time the features that `fast` trains on, on any device. This module needs no FFmpeg or polars."""

import copy
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
import torch.nn.functional as F

from avgaze.config.model import FastSettings
from avgaze.preprocessing.splits.duplicates import VideoKey
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.frame_cache import FrameCache
from avgaze.training.data.inputs import Clip
from avgaze.training.engine.device import DeviceContext
from avgaze.training.models.fast.network import FastNetwork
from avgaze.training.models.fast.sampling_grid import SamplingGrid
from benchmarks.rows import Row, measure_wall_time

BATCH_SIZE, BATCH_COUNT = 8, 200


def compute_frame_by_frame(
    network: FastNetwork, clips: ClipDataset, videos: list[VideoKey], context: DeviceContext
) -> None:
    """Decode, encode and copy back one frame at a time, and store nothing."""
    settings, encoder = network.settings, copy.deepcopy(network.encoder).to(context.dtype)
    for video in videos:
        source = clips.sources[video]
        grid = SamplingGrid.from_source(source, settings.keys_per_second)
        for key in range(grid.key_count):
            frame = grid.to_source_frame(grid.get_key_frame(key))
            for mirrored in (False, True):
                bgr = source.read_frame(frame, (settings.frame_width, settings.frame_height))
                rgb = cv2.cvtColor(cv2.flip(bgr, 1) if mirrored else bgr, cv2.COLOR_BGR2RGB)
                features = encoder(torch.from_numpy(rgb).to(context.device)[None]).movedim(3, 1)
                F.interpolate(features, features.shape[2:], mode="bilinear").half().cpu()
        previous = None
        for tick in range(grid.tick_count + 1):
            frame = grid.to_source_frame(grid.get_tick_frame(tick))
            gray = cv2.cvtColor(source.read_frame(frame, clips.inputs.size), cv2.COLOR_BGR2GRAY)
            if previous is not None:
                change = cv2.absdiff(gray, previous).astype(np.float32)
                cv2.resize(change, clips.inputs.map_size, interpolation=cv2.INTER_AREA)
            previous = gray


def compare_features(
    settings: FastSettings,
    open_clips: partial[ClipDataset],
    context: DeviceContext,
    directory: Path,
    max_video_count: int | None = None,
) -> Iterator[Row]:
    """Yield the rows for an empty cache, a warm cache and the reading of a batch.

    `open_clips` takes the model's `Inputs`. The cache is created in `directory`.
    """
    network = FastNetwork(settings).to(context.device)
    clips = open_clips(network.inputs)
    videos = list(clips.sources)[:max_video_count]
    cache = FrameCache(directory, 10**12)
    directory.mkdir(parents=True)
    clips.video_caches = {video: (cache, video) for video in videos}
    store = partial(network.store_features, clips, context.dtype, videos, directory / "spill", "")

    def store_features() -> None:
        with store():
            pass

    # Load the kernels before anything is timed.
    for image_count in (1, 2):
        size = image_count, settings.frame_height, settings.frame_width, 3
        images = torch.zeros(size, dtype=torch.uint8, device=context.device)
        copy.deepcopy(network.encoder).to(context.dtype)(images).cpu()
    baseline_s = measure_wall_time(partial(compute_frame_by_frame, network, clips, videos, context))
    description = f"{sum(clips.sources[video].frame_count for video in videos):,} frames"
    for state in ("first fold", "later folds"):
        yield Row(
            job=f"`fast`'s features, {state}",
            input=description,
            value=measure_wall_time(store_features),
            unit="s",
            baseline="frame by frame",
            baseline_value=baseline_s,
        )

    generator = np.random.default_rng(0)

    def sample_clip() -> Clip:
        video = videos[generator.integers(len(videos))]
        frame, mirrored = generator.integers([clips.sources[video].frame_count, 2]).tolist()
        return Clip(*video, frame, bool(mirrored))

    def read_batches() -> None:
        for batch_clips in batches:
            batch = read_features(batch_clips)
        batch["time_s"].cpu()  # Wait for the device.

    batches = [[sample_clip() for _ in range(BATCH_SIZE)] for _ in range(BATCH_COUNT)]
    with store() as read_features:
        duration_s = measure_wall_time(read_batches)
    yield Row(
        job="Reading `fast`'s features",
        input=f"shuffled, batch of {BATCH_SIZE}",
        value=1000 * duration_s / BATCH_COUNT,
        unit="ms per batch",
    )
