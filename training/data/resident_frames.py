"""Decoded frames in device memory, from which the frames of each batch are gathered."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from avgaze.preprocessing.splits.duplicates import VideoKey
from avgaze.training.data.inputs import Clip, InputReader, get_clip_frames


class FramePlan(NamedTuple):
    """Which frames of a batch must be uploaded, and the slot of each frame on the device."""

    clips: Sequence[Clip]
    missing_frames: list[list[int]]  # For each clip. They fill consecutive slots, in this order.
    first_slot: int
    slots: NDArray[np.int64]  # (clip, time)


class ResidentFrames:
    """Keeps the frames of `reader` on `device` as batches use them, until its capacity is reached.

    Planning runs ahead of gathering, but both must see the batches in the same order. The frames
    of a batch that are not kept use the slots after the kept ones, until the next batch.
    """

    def __init__(self, reader: InputReader, device: torch.device) -> None:
        self._reader = reader
        width, height = reader.inputs.size
        self._frames = torch.empty(0, height, width, 3, dtype=torch.uint8, device=device)
        self._slots: defaultdict[tuple[VideoKey, int], dict[int, int]] = defaultdict(dict)
        self._capacity = self._kept_count = self._max_batch_frame_count = 0

    def reserve_memory(self, max_bytes: int) -> None:
        """Allocate at most `max_bytes`, in which later plans keep frames. Call this only once."""
        inputs = self._reader.inputs
        frame_count = sum(source.frame_count for source in self._reader.sources.values())
        capacity = min(
            frame_count * len(inputs.shrinks) + self._max_batch_frame_count,
            max_bytes // self._frames.shape[1:].numel(),
        )
        with suppress(torch.OutOfMemoryError):  # Another process can have taken the memory.
            self._frames = self._frames.new_empty(capacity, *self._frames.shape[1:])
            self._capacity = capacity

    def plan_batch(self, clips: Sequence[Clip]) -> FramePlan:
        """Assign a slot to each frame of `clips` that no earlier plan keeps on the device."""
        next_slot = first_slot = self._kept_count
        batch_slots, missing_frames = [], []
        for clip in clips:
            frames = get_clip_frames(
                self._reader.inputs, self._reader.sources[clip[:2]], clip.frame
            )
            slots = self._slots[clip[:2], clip.shrink]
            missing = [frame for frame in dict.fromkeys(frames) if frame not in slots]
            slots.update(zip(missing, range(next_slot, next_slot + len(missing)), strict=True))
            next_slot += len(missing)
            missing_frames.append(missing)
            batch_slots.append([slots[frame] for frame in frames])
        plan = FramePlan(clips, missing_frames, first_slot, np.array(batch_slots, np.int64))
        self._max_batch_frame_count = max(self._max_batch_frame_count, plan.slots.size)
        if next_slot + self._max_batch_frame_count <= self._capacity:
            self._kept_count = next_slot
        else:
            for clip, missing in zip(clips, missing_frames, strict=True):
                for frame in missing:
                    del self._slots[clip[:2], clip.shrink][frame]
        return plan

    def upload_frames(self, images: Tensor, first_slot: int) -> None:
        """Copy the `images` of a plan's missing frames from the host, starting at `first_slot`."""
        if (end_slot := first_slot + len(images)) > len(self._frames):
            added_slots = self._frames.new_empty(end_slot - len(self._frames), *images.shape[1:])
            self._frames = torch.cat([self._frames, added_slots])
        self._frames[first_slot:end_slot].copy_(images, non_blocking=True)

    def gather_frames(self, slots: Tensor) -> Tensor:
        """Return a (clip, time, height, width, RGB) copy of the frames in a plan's `slots`."""
        frames = self._frames.index_select(0, slots.flatten())
        return frames.view(*slots.shape, *frames.shape[1:])
