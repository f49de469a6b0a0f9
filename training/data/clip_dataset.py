"""The random-access dataset that reads model inputs and targets from the shards."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, override

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from avgaze.artifacts.code_dependencies import compute_code_digest
from avgaze.artifacts.schemas import RunInputs
from avgaze.core.errors import AvgazeError, format_list
from avgaze.core.workspace import Workspace
from avgaze.guards.shard_integrity import guard_shards
from avgaze.preprocessing.shards.density import render_density_map
from avgaze.preprocessing.shards.reader import StorageFactory, StoredDataset, StoredFlow
from avgaze.preprocessing.shards.remote_storage import open_storage
from avgaze.preprocessing.splits.duplicates import VideoKey
from avgaze.training.data.frame_cache import CachedVideo, FrameCache
from avgaze.training.data.inputs import (
    AudioSelector,
    Batch,
    Clip,
    InputReader,
    Inputs,
    apply_mirroring,
)
from avgaze.training.data.loader import create_data_loader, forward_worker_error
from avgaze.training.data.sampling import VideoClips
from avgaze.training.data.video_source import ShardVideoSource


class ClipDataset(InputReader, Dataset[Batch]):
    """Maps a `Clip` to its input tensors (see `InputReader`) and its target, `density`.

    `density` is (height, width) float32 and sums to 1, or is all zero for a frame without gaze. It
    is rendered from the gaze points. With `shipped_maps`, it is the map that the dataset's authors
    published instead. With `use_frame_cache`, decoded frames and optical flow are shared through
    the workspace's `FrameCache`.
    """

    def __init__(
        self,
        workspace: Workspace,
        dataset_names: Iterable[str],
        inputs: Inputs,
        *,
        shipped_maps: bool = False,
        use_frame_cache: bool = True,
        storage_factory: StorageFactory = open_storage,
    ) -> None:
        self.shipped_maps = shipped_maps
        self.datasets = {
            name: StoredDataset(workspace.get_shard_directory(name), storage_factory)
            for name in dataset_names
        }
        for dataset in self.datasets.values():
            dataset.require_accepted_alignment()
            if shipped_maps:
                dataset.require_maps("set `training.targets: points`")
        self.flows = {
            name: StoredFlow(workspace.get_flow_directory(name), dataset, storage_factory)
            for name, dataset in self.datasets.items()
            if inputs.flow
        }
        for stored_by_name in (self.datasets, self.flows):
            for name in stored_by_name:
                len(stored_by_name[name].index)  # Fetch and check it here, not in each worker.
        sources = {
            (name, video): ShardVideoSource(dataset, video, self.flows.get(name))
            for name, dataset in self.datasets.items()
            for video in dataset.videos
        }
        super().__init__(sources, inputs)
        self._cached_frames: dict[VideoKey, CachedVideo] = {}
        self._cached_flow: dict[VideoKey, CachedVideo] = {}
        can_cache = use_frame_cache and (inputs.n_frames or inputs.flow)
        if can_cache and (cache := FrameCache.from_workspace(workspace)):
            for name in self.datasets:
                if _has_intact_shards(workspace, name, flow=inputs.flow):
                    self._open_cached_videos(cache, name)

    def _open_cached_videos(self, cache: FrameCache, dataset_name: str) -> None:
        dataset, flow = self.datasets[dataset_name], self.flows.get(dataset_name)
        code_digest = compute_code_digest(InputReader.__module__, FrameCache.__module__)
        width, height = self.inputs.size
        for name, video in dataset.videos.items():
            # Remote shards are not verified, so their frames never replace those of local shards.
            key = [code_digest, video.frames_sha256, dataset.directory.exists()]
            self.video_caches[dataset_name, name] = cache, key
            self._cached_frames[dataset_name, name] = cache.open_video(
                key, video.n_frames, (height, width, 3), np.uint8
            )
            if flow:
                digests = [flow.manifest["outputs"].get(shard) for shard in video.shards]
                flow_key = [*key, digests, flow.manifest["encoding"], flow.directory.exists()]
                self._cached_flow[dataset_name, name] = cache.open_video(
                    flow_key, video.n_frames, (height, width, 2), np.float32
                )

    @override
    def read_frames(self, video: VideoKey, frames: Sequence[int]) -> list[NDArray[Any]]:
        decode = partial(super().read_frames, video)
        if frames and (cached := self._cached_frames.get(video)):
            return cached.read_arrays(frames, decode)
        return decode(frames)

    @override
    def read_flow(self, video: VideoKey, frame: int) -> NDArray[Any]:
        decode = partial(super().read_flow, video)
        if cached := self._cached_flow.get(video):
            return cached.read_arrays([frame], partial(map, decode))[0]
        return decode(frame)

    def __getitem__(self, clip: Clip) -> Batch:
        return self.read_inputs(clip) | self.get_density(clip)

    def get_labels(self, clip: Clip) -> dict[str, Any]:
        """Return the entries that the public loaders add to a clip's tensors."""
        stored_points = self.datasets[clip.dataset].read_points(clip.video, clip.frame)
        points = torch.tensor(stored_points, dtype=torch.float32)
        if clip.mirrored:
            points[:, 0] = 1 - points[:, 0]
        return {"points": points, "dataset": clip.dataset, "video": clip.video}

    def get_density(self, clip: Clip) -> Batch:
        """Return the target of `clip`, under the key "density"."""
        dataset, size = self.datasets[clip.dataset], self.inputs.map_size or self.inputs.size
        if self.shipped_maps:
            density = dataset.read_source_map(clip.video, clip.frame, size)
        else:
            video, points = dataset.videos[clip.video], dataset.read_points(clip.video, clip.frame)
            density = render_density_map(
                points, size, sigma=dataset.get_sigma(clip.video), aspect=video.width / video.height
            )
        density /= density.sum() or 1
        return {"density": torch.from_numpy(apply_mirroring(density, clip))}

    def list_target_frames(self, dataset_name: str, video: str) -> NDArray[np.int32]:
        """Return the indices of the frames of `video` that have a target density."""
        dataset = self.datasets[dataset_name]
        frames = dataset.find_frames_with_gaze(video)
        if self.shipped_maps:
            map_sizes = dataset.index.read_uncached_rows(video, ("map_size",))["map_size"]
            frames = frames[map_sizes[frames] > 0]
        return frames.astype(np.int32)

    def list_video_clips(self, fold: int, role: str, *, required: bool = False) -> list[VideoClips]:
        """Return the clips of each video that has gaze and has `role` in `fold`.

        If `required` is true, an empty result raises an `AvgazeError`.
        """
        videos = (
            VideoClips(name, video, self.list_target_frames(name, video))
            for name, dataset in self.datasets.items()
            for video in dataset.list_split_videos(fold, role)
        )
        videos_with_gaze = list(filter(None, videos))
        if required and not videos_with_gaze:
            alternative_fix = ", or set `training.keep: last`" if role == "val" else ""
            raise AvgazeError(
                f"fold {fold} of {format_list(self.datasets)}",
                f"at least 1 video with gaze in the role `{role}`",
                "0 such videos",
                f"add videos, or change `split` in params.yaml{alternative_fix}",
            )
        return videos_with_gaze

    @property
    def is_simulated(self) -> bool:
        """Whether any of the datasets is simulated."""
        return any(dataset.manifest["simulated"] for dataset in self.datasets.values())

    def get_manifest_digests(self) -> RunInputs:
        """Return the digests of the shard and flow manifests, which cover every file read."""
        return {
            "shards": {name: dataset.digest for name, dataset in self.datasets.items()},
            "flow": {name: flow.digest for name, flow in self.flows.items()},
        }

    def get_flow_settings(self) -> dict[str, Any] | None:
        """Return the optical flow settings that all datasets share, or None without flow."""
        settings = [flow.manifest["settings"] for flow in self.flows.values()]
        if any(other != settings[0] for other in settings):
            fix = "run `avgaze optical-flow` for each of these datasets"
            raise AvgazeError(
                format_list(self.flows),
                "the same optical flow settings in every dataset",
                format_list(settings),
                fix,
            )
        return settings[0] if settings else None

    def get_frame_settings(self) -> dict[str, Any] | None:
        """Return the frame settings of the dataset with the largest `max_height`."""
        settings = [dataset.manifest["settings"]["frames"] for dataset in self.datasets.values()]
        return max(settings, key=lambda frames: frames["max_height"], default=None)

    def create_loader(
        self,
        batches: Iterable[Sequence[Clip]],
        worker_count: int = 0,
        *,
        select_audio: AudioSelector | None = None,
        **options: Any,
    ) -> Iterable[Batch]:
        """Return a loader that yields one batch for each sequence of clips in `batches`.

        `select_audio` adds the audio of other clips. `options` are passed to `DataLoader`.
        """
        dataset = _LoaderDataset(self, select_audio)
        return create_data_loader(
            dataset, batch_sampler=batches, num_workers=worker_count, **options
        )


def _has_intact_shards(workspace: Workspace, dataset_name: str, *, flow: bool) -> bool:
    """Return whether the local shards match their manifest.

    A corrupt JPEG often still decodes, and its cached frame would outlive the shard's repair.
    """
    with suppress(AvgazeError, OSError), guard_shards(workspace, [dataset_name], flow=flow):
        return True
    return False


@dataclass(frozen=True)
class _LoaderDataset(Dataset[Batch]):
    """The items of `clip_dataset`, for `create_data_loader`."""

    clip_dataset: ClipDataset
    select_audio: AudioSelector | None

    def __getitem__(self, clip: Clip) -> Any:
        try:
            audio_clips = self.select_audio(clip) if self.select_audio else {}
            return self.clip_dataset[clip] | {
                prefix + name: tensor
                for prefix, audio_clip in audio_clips.items()
                for name, tensor in self.clip_dataset.read_audio(audio_clip).items()
            }
        except AvgazeError as error:
            return forward_worker_error(error)
