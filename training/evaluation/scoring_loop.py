"""Prediction and scoring of every frame of the test videos."""

from collections import deque
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from avgaze.core.progress import track_progress
from avgaze.preprocessing.shards.arrays import Array
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.inputs import AudioSelector, Batch, Clip
from avgaze.training.engine.device import DeviceContext
from avgaze.training.evaluation.audio_ablation import (
    TRUE_AUDIO,
    AudioPerturbations,
    ScoresByCondition,
)
from avgaze.training.evaluation.visualization import ExampleFrame
from avgaze.training.models.base import SaliencyModel
from avgaze.training.scoring.aggregation import VideoScores
from avgaze.training.scoring.map_operations import to_numpy
from avgaze.training.scoring.metrics import METRICS
from avgaze.training.scoring.protocols import SaliencyMap, VideoScorer

_MAX_EXAMPLE_COUNT = 5
_PENDING_BATCHES_PER_THREAD = 4
_MAX_DEVICE_THREAD_COUNT = 4  # Each thread holds a batch of full-size maps in device memory.
# On a CPU, NumPy and OpenCV are faster. MPS lacks float64.
_TORCH_SCORING_DEVICE_TYPES = ("cuda",)


class VideoResult(NamedTuple):
    """What a worker process returns for one video. It omits the scorer, which is large."""

    # The `values` and `is_constant` of a `VideoScores`, by audio condition.
    arrays_by_condition: dict[str, tuple[NDArray[np.float64], NDArray[np.bool_]]]
    example: ExampleFrame | None


class ScoringLoop:
    """Runs `model` on the clips of `clip_dataset`, on the device of `device_context`."""

    def __init__(
        self, model: SaliencyModel, clip_dataset: ClipDataset, device_context: DeviceContext
    ) -> None:
        self._model = model.to(device_context.device)
        self._clip_dataset, self._device_context = clip_dataset, device_context
        self._feature_reader = model.create_feature_reader(clip_dataset, device_context.dtype)

    def predict_clip(self, clip: Clip) -> SaliencyMap:
        """Return the model's map for `clip`."""
        (batch,) = self._load_batches([[clip]])
        return to_numpy(self._predict_batch(batch, [])[0, 0])

    def score_local_videos(
        self, scorers: Sequence[VideoScorer], label: str
    ) -> dict[int, VideoResult]:
        """Score the videos assigned to this rank, and return the results by index in `scorers`.

        Ranks get entire videos, so no frame is padded or counted twice.
        """
        rank_info = self._device_context.rank_info
        local_indices = rank_info.select_indices(scorers, lambda scorer: len(scorer.frames))
        perturbations = AudioPerturbations(self._clip_dataset, [s.video_key for s in scorers])
        scores = {
            scorer: {
                condition: VideoScores(scorer)
                for condition in (TRUE_AUDIO, *perturbations.list_conditions(scorer.video_key))
            }
            for scorer in (scorers[index] for index in local_indices)
        }
        example_scorers = {scorers[index] for index in _select_example_indices(scorers)}
        middle_predictions = {}
        thread_count = rank_info.cpu_count
        if self._device_context.device.type in _TORCH_SCORING_DEVICE_TYPES:
            thread_count = min(thread_count, _MAX_DEVICE_THREAD_COUNT)
        # Threads score earlier batches while this one loads and predicts the next.
        futures: deque[Future[int]] = deque()
        with (
            track_progress(label, sum(len(scorer.frames) for scorer in scores)) as advance,
            closing(self._predict_videos(list(scores), perturbations)) as predictions,
            ThreadPoolExecutor(thread_count) as pool,
        ):
            for scorer, rows, maps in predictions:
                if scorer in example_scorers and (middle_row := len(scorer.frames) // 2) in rows:
                    middle_predictions[scorer] = to_numpy(maps[0, rows.index(middle_row)])
                futures.append(pool.submit(_score_rows, scores[scorer], rows, maps))
                while len(futures) > _PENDING_BATCHES_PER_THREAD * thread_count:
                    advance(futures.popleft().result())
            for future in futures:
                advance(future.result())
        return {
            index: _create_result(scores[scorers[index]], middle_predictions.get(scorers[index]))
            for index in local_indices
        }

    def _predict_videos(
        self, scorers: Sequence[VideoScorer], perturbations: AudioPerturbations
    ) -> Generator[tuple[VideoScorer, range, Array], None, None]:
        """Yield a scorer, rows of its frames and their maps, in the batches that it scores best."""
        batch_size = self._device_context.inference_batch_size
        row_batches = [
            (scorer, range(len(scorer.frames))[start : start + batch_size])
            for scorer in scorers
            for start in range(0, len(scorer.frames), batch_size)
        ]
        clip_batches = [
            [Clip(*scorer.video_key, scorer.frames[row]) for row in rows]
            for scorer, rows in row_batches
        ]
        # One pass over all videos starts the loader's workers once.
        with closing(self._load_batches(clip_batches, perturbations.select_audio)) as batches:
            for (scorer, rows), batch in zip(row_batches, batches, strict=True):
                maps = self._predict_batch(batch, perturbations.pop_audio(batch, scorer.video_key))
                step = scorer.get_batch_size(len(maps), on_device=isinstance(maps, torch.Tensor))
                for start in range(0, len(rows), step):
                    yield scorer, rows[start : start + step], maps[:, start : start + step]

    def _load_batches(
        self, clip_batches: Sequence[Sequence[Clip]], select_audio: AudioSelector | None = None
    ) -> Generator[Batch, None, None]:
        return self._device_context.load_batches(
            self._clip_dataset,
            clip_batches,
            self._feature_reader,
            select_audio=select_audio,
            sequential=True,
        )

    def _predict_batch(self, batch: Batch, perturbed_audio: Sequence[Batch]) -> Array:
        """Return float32 (condition, clip, height, width) maps, where they are to be scored.

        The conditions are the true audio, and then each of `perturbed_audio`.
        """
        with torch.inference_mode(), self._device_context.enable_autocast():
            predictions = self._model.predict_with_audio_variants(batch, [{}, *perturbed_audio])
        maps = torch.stack(predictions).float().contiguous()
        return maps if maps.device.type in _TORCH_SCORING_DEVICE_TYPES else to_numpy(maps)


def _score_rows(scores: ScoresByCondition, rows: range, maps: Array) -> int:
    """Store the scores of `maps` in `rows` of `scores`, and return the number of rows."""
    scorer = scores[TRUE_AUDIO].scorer
    results = scorer.score_frames([scorer.frames[row] for row in rows], maps)
    for video_scores, values, is_constant in zip(scores.values(), *results, strict=True):
        video_scores.values[rows], video_scores.is_constant[rows] = values, is_constant
    return len(rows)


def _create_result(scores: ScoresByCondition, middle_prediction: SaliencyMap | None) -> VideoResult:
    arrays = {condition: (each.values, each.is_constant) for condition, each in scores.items()}
    if middle_prediction is None:
        return VideoResult(arrays, None)
    return VideoResult(arrays, _create_example(scores[TRUE_AUDIO], middle_prediction))


def gather_results(
    scorers: Sequence[VideoScorer], results_by_rank: Sequence[Mapping[int, VideoResult]]
) -> tuple[list[ScoresByCondition], list[ExampleFrame]]:
    """Return the scores of each video and the example frames, in the order of `scorers`."""
    results = {index: result for local in results_by_rank for index, result in local.items()}
    all_scores, examples = [], []
    for index, scorer in enumerate(scorers):
        scores = {}
        for condition, arrays in results[index].arrays_by_condition.items():
            scores[condition] = VideoScores(scorer)
            scores[condition].values, scores[condition].is_constant = arrays
        all_scores.append(scores)
        if example := results[index].example:
            examples.append(example)
    return all_scores, examples


def _select_example_indices(scorers: Sequence[VideoScorer]) -> set[int]:
    """Return evenly spaced indices of the videos that have frames to score."""
    indices = [index for index, scorer in enumerate(scorers) if scorer.frames]
    positions = np.linspace(0, len(indices) - 1, _MAX_EXAMPLE_COUNT)
    return {indices[round(position)] for position in positions}


def _create_example(video_scores: VideoScores, middle_prediction: SaliencyMap) -> ExampleFrame:
    scorer, row = video_scores.scorer, len(video_scores.values) // 2
    frame, width = scorer.frames[row], scorer.size[0]
    size = width, max(1, round(width / scorer.aspect))
    return ExampleFrame(
        f"{scorer.video}, CC {video_scores.values[row, METRICS.index('cc')]:.2f}",
        scorer.dataset.read_frame(scorer.video, frame, size),
        scorer.get_ground_truth(frame),
        scorer.get_effective_prediction(frame, middle_prediction),
    )
