"""The sequence of training and validation batches of a run."""

import math
from collections.abc import Iterator, Sequence

from avgaze.config.experiment import TrainingSettings
from avgaze.runtime.process_group import RankInfo
from avgaze.training.data.inputs import Clip, Inputs
from avgaze.training.data.sampling import (
    VideoClips,
    sample_epoch_clips,
    split_into_batches,
    split_into_segments,
)

_VALIDATION_CLIPS_PER_SEGMENT = 4


class BatchSchedule:
    """The batches of all epochs, and this rank's part of each.

    Each rank gets a slice of every training batch. For validation it gets entire videos:
    `validation_batches` maps the index of each in `validation_videos` to its batches.
    """

    def __init__(
        self,
        training_videos: Sequence[VideoClips],
        validation_videos: Sequence[VideoClips],
        inputs: Inputs,
        settings: TrainingSettings,
        rank_info: RankInfo,
    ) -> None:
        self._inputs, self._settings, self._rank_info = inputs, settings, rank_info
        self._segments = split_into_segments(training_videos)
        min_steps_per_epoch = math.ceil(settings.min_steps / settings.epochs)
        min_clip_count = max(min_steps_per_epoch * settings.batch_size, rank_info.world_size)
        self._clips_per_segment = max(
            settings.clips_per_segment, math.ceil(min_clip_count / len(self._segments))
        )
        clip_count = len(self._segments) * self._clips_per_segment
        self.batch_size = min(settings.batch_size, clip_count)
        # A short last batch is dropped: it would give noisy batch normalization statistics.
        self.steps_per_epoch, self.dropped_clip_count = divmod(clip_count, self.batch_size)
        self.step_count = settings.epochs * self.steps_per_epoch

        self.validation_video_count = len(validation_videos)
        validation_clips = list(map(_select_validation_clips, validation_videos))
        local_batch_size = settings.batch_size // rank_info.world_size
        self.validation_batches = {
            index: split_into_batches(validation_clips[index], local_batch_size)
            for index in rank_info.select_indices(validation_clips, len)
        }

    def iter_batches(self, start_epoch: int, start_step: int) -> Iterator[Sequence[Clip]]:
        """Yield the training and validation batches from `start_step` to the end of training.

        One sequence covers all epochs, so that the loader's workers start only once.
        """
        for epoch in range(start_epoch, self._settings.epochs):
            clips = sample_epoch_clips(
                self._segments,
                self._inputs,
                clips_per_segment=self._clips_per_segment,
                seed=self._settings.seed,
                epoch=epoch,
            )
            batches = split_into_batches(clips, self.batch_size)
            first_index = max(0, start_step - epoch * self.steps_per_epoch)
            for batch in batches[first_index : self.steps_per_epoch]:
                yield batch[self._rank_info.rank :: self._rank_info.world_size]
            for video_batches in self.validation_batches.values():
                yield from video_batches


def _select_validation_clips(video: VideoClips) -> VideoClips:
    """Return evenly spaced clips, about `_VALIDATION_CLIPS_PER_SEGMENT` of each segment."""
    clip_count = len(split_into_segments([video])) * _VALIDATION_CLIPS_PER_SEGMENT
    stride = max(1, len(video) // clip_count)
    return video[stride // 2 :: stride]
