"""The audio ablation: scoring a model again with perturbed audio, to test whether it uses audio."""

from collections.abc import Sequence
from typing import Any

import torch

from avgaze.preprocessing.splits.duplicates import VideoKey
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.inputs import Batch, Clip
from avgaze.training.scoring.aggregation import VideoScores
from avgaze.training.scoring.intervals import estimate_mean, get_difference_bounds, subtract_scores
from avgaze.training.scoring.metrics import METRICS

SHIFT_S = 2
TRUE_AUDIO = "true"  # The condition with unchanged audio.
_AUDIO_KEYS = ("sound", "has_sound")

ScoresByCondition = dict[str, VideoScores]


class AudioPerturbations:
    """The perturbed audio of the clips of `test_videos`.

    The conditions are "muted", "shifted" (by `SHIFT_S` seconds, at most half the video) and, if
    another video has audio, "other_video". A video without an audio track has no conditions, and
    neither has any video for a model that takes no audio.
    """

    def __init__(self, clip_dataset: ClipDataset, test_videos: Sequence[VideoKey]) -> None:
        self._clip_dataset = clip_dataset
        self._other_videos = {
            video: self._find_other_video(video, test_videos)
            for video in test_videos
            if clip_dataset.inputs.sound and self._has_audio(video)
        }

    def _has_audio(self, video: VideoKey) -> bool:
        return self._clip_dataset.datasets[video[0]].videos[video[1]].has_audio

    def _find_other_video(
        self, video: VideoKey, test_videos: Sequence[VideoKey]
    ) -> VideoKey | None:
        # Prefer the next test video of the same dataset, as the model has not trained on it.
        index = test_videos.index(video)
        candidates = [*test_videos[index + 1 :], *test_videos[:index], *self._clip_dataset.sources]
        candidates.sort(key=lambda candidate: candidate[0] != video[0])
        return next((key for key in candidates if key != video and self._has_audio(key)), None)

    def list_conditions(self, video: VideoKey) -> list[str]:
        """Return the conditions of `video`."""
        if video not in self._other_videos:
            return []
        return ["muted", "shifted", *(["other_video"] if self._other_videos[video] else [])]

    def select_audio(self, clip: Clip) -> dict[str, Clip]:
        """Return the clips whose audio replaces that of `clip`, as an `AudioSelector`."""
        if (video := clip[:2]) not in self._other_videos:
            return {}
        sources = self._clip_dataset.sources
        frame_count = sources[video].frame_count
        shift = min(round(SHIFT_S * sources[video].fps), frame_count // 2)
        clips = {"shifted.": Clip(*video, (clip.frame + shift) % frame_count)}
        if other := self._other_videos[video]:
            clips["other_video."] = Clip(*other, clip.frame % sources[other].frame_count)
        return clips

    def pop_audio(self, batch: Batch, video: VideoKey) -> list[Batch]:
        """Return the audio of each condition of `video`, and remove it from `batch`.

        `batch` must have been loaded with `select_audio`.
        """
        return [
            {key: torch.zeros_like(batch[key]) for key in _AUDIO_KEYS}
            if condition == "muted"
            else {key: batch.pop(f"{condition}.{key}") for key in _AUDIO_KEYS}
            for condition in self.list_conditions(video)
        ]


def estimate_paired_differences(videos: Sequence[ScoresByCondition]) -> dict[str, Any]:
    """Return, by condition and metric, the mean over videos of perturbed minus true score."""

    def estimate_difference(condition: str, metric: str) -> dict[str, Any]:
        differences = (
            subtract_scores(video[condition].means[metric], video[TRUE_AUDIO].means[metric])
            for video in videos
            if condition in video
        )
        return estimate_mean(enumerate(differences), get_difference_bounds(metric))._asdict()

    conditions = dict.fromkeys(name for video in videos for name in video if name != TRUE_AUDIO)
    return {
        condition: {metric: estimate_difference(condition, metric) for metric in METRICS}
        for condition in conditions
    }
