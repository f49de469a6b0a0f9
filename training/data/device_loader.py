"""A loader that assembles batches on the device, from the few bytes that it lacks.

Loader workers read the frames that are not on the device, the raw audio samples and the gaze
points. The device gathers the clips, mirrors them, windows their audio and renders their targets.
The result equals that of collating `ClipDataset`'s items, up to the rounding of the targets.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, default_collate, get_worker_info

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.shards.density import pad_points, render_density_maps
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.inputs import (
    AUDIO_SAMPLE_COUNT,
    AudioSelector,
    Batch,
    Clip,
    apply_shrinking,
    augment_flow,
    get_audio_margin,
    get_hann_window,
    read_clip_samples,
)
from avgaze.training.data.loader import create_data_loader, forward_worker_error
from avgaze.training.data.resident_frames import FramePlan, ResidentFrames

# After this many batches, the model has allocated its memory, also for compilation and CUDA graphs.
_WARMUP_BATCH_COUNT = 8

_Arrays = dict[str, NDArray[Any]]


class _HostBatch(NamedTuple):
    """What a worker returns for one batch. `DataLoader` pins its tensors."""

    finished: Batch  # Entries of the batch that only need to be moved.
    raw: Batch  # The tensors from which the device computes the other entries.
    first_slot: int
    audio_prefixes: list[str]  # Of the keys of each equal part of the audio.


def load_device_batches(
    clip_dataset: ClipDataset,
    batches: Iterable[Sequence[Clip]],
    device: torch.device,
    *,
    select_audio: AudioSelector | None = None,
    get_resident_bytes: Callable[[], int] | None = None,
    extra_warmup_count: int = 0,
    **options: Any,
) -> Generator[Batch, None, None]:
    """Yield the tensors of each sequence of clips in `batches`, on `device`.

    `select_audio` adds the audio of other clips. `get_resident_bytes` returns how much device
    memory may keep frames for later batches, and is called once, after the first few batches
    and `extra_warmup_count` more.
    `options` are passed to `DataLoader`.
    """
    resident_frames = ResidentFrames(clip_dataset, device)
    loader = create_data_loader(
        _HostBatchReader(clip_dataset, select_audio),
        sampler=map(resident_frames.plan_batch, batches),
        batch_size=None,
        collate_fn=_convert_to_tensors,
        **options,
    )
    warmup_count = _WARMUP_BATCH_COUNT + extra_warmup_count
    for index, host_batch in enumerate(loader):
        # The caller may be in inference mode, whose tensors could not be updated outside it.
        with torch.inference_mode(False):
            if index == warmup_count and get_resident_bytes and clip_dataset.inputs.n_frames:
                resident_frames.reserve_memory(get_resident_bytes())
            batch = _assemble_batch(host_batch, resident_frames, clip_dataset, device)
        yield batch


@dataclass(frozen=True)
class _HostBatchReader(Dataset[Any]):
    """Maps a `FramePlan` to the argument of `_convert_to_tensors`."""

    clip_dataset: ClipDataset
    select_audio: AudioSelector | None

    def __getitem__(self, plan: FramePlan) -> Any:
        try:
            items = list(map(self._read_finished_entries, plan.clips))
            arrays = self._read_raw_arrays(plan)
            if audio_clips := self._group_audio_clips(plan.clips):
                arrays |= _read_raw_audio(self.clip_dataset, chain(*audio_clips.values()))
            return items, arrays, plan.first_slot, list(audio_clips)
        except AvgazeError as error:
            return forward_worker_error(error)

    def _group_audio_clips(self, clips: Sequence[Clip]) -> dict[str, Sequence[Clip]]:
        """Return the clips whose audio the batch needs, by the prefix of their keys."""
        groups = {"": clips} if self.clip_dataset.inputs.sound else {}
        if self.select_audio:
            selections = list(map(self.select_audio, clips))
            groups |= {prefix: [each[prefix] for each in selections] for prefix in selections[0]}
        return groups

    def _read_finished_entries(self, clip: Clip) -> dict[str, Any]:
        clip_dataset = self.clip_dataset
        item: dict[str, Any] = {"frame": clip.frame}
        if clip_dataset.inputs.flow:
            flow = clip_dataset.read_flow(clip[:2], clip.frame)
            item["flow"] = torch.from_numpy(augment_flow(flow, clip))
        if clip_dataset.shipped_maps:
            item |= clip_dataset.get_density(clip)
        return item

    def _read_raw_arrays(self, plan: FramePlan) -> _Arrays:
        clip_dataset, clips = self.clip_dataset, plan.clips
        arrays: _Arrays = {}
        if any(mirrored := [clip.mirrored for clip in clips]):
            arrays["mirrored"] = np.array(mirrored)
        if clip_dataset.inputs.n_frames:
            arrays["slots"] = plan.slots
        if images := [
            apply_shrinking(image, clip)
            for clip, frames in zip(clips, plan.missing_frames, strict=True)
            if frames
            for image in clip_dataset.read_frames(clip[:2], frames)
        ]:
            arrays["images"] = np.stack(images)
        if not clip_dataset.shipped_maps:
            arrays |= _read_gaze(clip_dataset, clips)
        return arrays


def _read_raw_audio(clip_dataset: ClipDataset, clips: Iterable[Clip]) -> _Arrays:
    """Return the 16-bit samples of `clips` and their distinct windows, without shared margins."""
    sample_arrays = [
        read_clip_samples(clip_dataset.inputs, clip_dataset.sources[clip[:2]], clip.frame)
        for clip in clips
    ]
    lengths, window_indices = np.unique(list(map(len, sample_arrays)), return_inverse=True)
    width = int(lengths[-1])

    def center_rows(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
        rows = np.zeros((len(arrays), width), arrays[0].dtype)
        for row, array in zip(rows, arrays, strict=True):
            start = get_audio_margin(len(array)) - get_audio_margin(width)
            row[start : start + len(array)] = array
        return rows

    return {
        "samples": center_rows(sample_arrays),
        "windows": center_rows(list(map(get_hann_window, lengths.tolist()))),
        "window_indices": window_indices,
    }


def _read_gaze(clip_dataset: ClipDataset, clips: Sequence[Clip]) -> _Arrays:
    point_sets, sigmas, aspects = [], [], []
    for clip in clips:
        dataset = clip_dataset.datasets[clip.dataset]
        point_sets.append(dataset.read_points(clip.video, clip.frame))
        sigmas.append(dataset.get_sigma(clip.video))
        aspects.append(clip_dataset.sources[clip[:2]].aspect)
    return {"points": pad_points(point_sets), "sigmas_and_aspects": np.array([sigmas, aspects])}


def _convert_to_tensors(
    arguments: tuple[list[dict[str, Any]], _Arrays, int, list[str]],
) -> _HostBatch:
    items, arrays, first_slot, audio_prefixes = arguments
    raw = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if get_worker_info():
        # Otherwise the queue's thread would do this, and could not report a full /dev/shm.
        for tensor in raw.values():
            tensor.share_memory_()
    return _HostBatch(default_collate(items), raw, first_slot, audio_prefixes)


def _assemble_batch(
    host_batch: _HostBatch,
    resident_frames: ResidentFrames,
    clip_dataset: ClipDataset,
    device: torch.device,
) -> Batch:
    """Compute the batch on `device`, with no operation that makes the host wait for it."""
    if (images := host_batch.raw.pop("images", None)) is not None:
        resident_frames.upload_frames(images, host_batch.first_slot)
    raw, batch = move_batch(host_batch.raw, device), {}

    def mirror_clips(tensor: Tensor, width_axis: int) -> Tensor:
        if "mirrored" not in raw:
            return tensor
        is_mirrored = raw["mirrored"].view(-1, *[1] * (tensor.ndim - 1))
        return torch.where(is_mirrored, tensor.flip(width_axis), tensor)

    if "slots" in raw:
        batch["frames"] = mirror_clips(resident_frames.gather_frames(raw["slots"]), 3)
    if prefixes := host_batch.audio_prefixes:
        windowed = raw["samples"] * raw["windows"].index_select(0, raw["window_indices"])
        margin = get_audio_margin(width := windowed.shape[1])
        for prefix, sound in zip(prefixes, windowed.chunk(len(prefixes)), strict=True):
            batch[f"{prefix}sound"] = F.pad(sound, (margin, AUDIO_SAMPLE_COUNT - margin - width))
            batch[f"{prefix}has_sound"] = sound.any(dim=1)
    if "points" in raw:
        size = clip_dataset.inputs.map_size or clip_dataset.inputs.size
        sigma, aspect = raw["sigmas_and_aspects"]
        density = render_density_maps(raw["points"], size, sigma=sigma, aspect=aspect)
        total = density.sum(dim=(1, 2), keepdim=True)
        batch["density"] = mirror_clips(density / torch.where(total > 0, total, 1), 2)
    return batch | move_batch(host_batch.finished, device)


def move_batch(batch: Batch, device: torch.device) -> Batch:
    """Return `batch` with its tensors on `device`. On CUDA, the host does not wait for the copy."""
    is_cuda = device.type == "cuda"
    return {name: tensor.to(device, non_blocking=is_cuda) for name, tensor in batch.items()}
