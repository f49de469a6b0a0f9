"""Overlays of gaze and prediction on each dataset's best and worst test frames by CC."""

from collections.abc import Callable, Iterator, Sequence

import cv2
import numpy as np
import pyarrow as pa

from avgaze.training.data.inputs import Clip
from avgaze.training.evaluation.visualization import ImageArray, draw_overlay
from avgaze.training.scoring.aggregation import VideoScores
from avgaze.training.scoring.metrics import METRICS
from avgaze.training.scoring.protocols import SaliencyMap

_FRAMES_PER_KIND = 3
_LONGER_SIDE_PX = 320
_JPEG_QUALITY = 80
_SCHEMA = pa.schema(
    {"dataset": pa.string(), "video": pa.string(), "frame": pa.int64(), "kind": pa.string()}
    | {"cc": pa.float64(), "truth": pa.binary(), "prediction": pa.binary()}
)


def draw_extreme_frames(
    all_scores: Sequence[VideoScores], predict_clip: Callable[[Clip], SaliencyMap]
) -> pa.Table:
    """Return a table with one row per frame, whose `truth` and `prediction` are JPEG overlays."""
    rows = []
    for kind, video_scores, row, cc in _select_extreme_frames(all_scores):
        scorer, frame = video_scores.scorer, video_scores.scorer.frames[row]
        prediction = predict_clip(Clip(*scorer.video_key, frame))
        width = _LONGER_SIDE_PX * min(1, scorer.aspect)
        size = max(1, round(width)), max(1, round(width / scorer.aspect))
        image = scorer.dataset.read_frame(scorer.video, frame, size)
        maps = {
            "truth": scorer.get_ground_truth(frame),
            "prediction": scorer.get_effective_prediction(frame, prediction),
        }
        jpegs = {
            name: _encode_jpeg(draw_overlay(image, saliency)) for name, saliency in maps.items()
        }
        rows.append(video_scores.key_columns | {"frame": frame, "kind": kind, "cc": cc} | jpegs)
    return pa.Table.from_pylist(rows, _SCHEMA)


def _select_extreme_frames(
    all_scores: Sequence[VideoScores],
) -> Iterator[tuple[str, VideoScores, int, float]]:
    """Yield (kind, video scores, row, CC) for each dataset's best and worst frames.

    Each video gives at most one frame of each kind, because neighboring frames look alike.
    """
    for dataset in dict.fromkeys(
        video_scores.key_columns["dataset"] for video_scores in all_scores
    ):
        scores = [
            (video_scores, cc)
            for video_scores in all_scores
            if video_scores.key_columns["dataset"] == dataset
            and not np.isnan(cc := video_scores.values[:, METRICS.index("cc")]).all()
        ]
        for kind, sign in (("best", -1), ("worst", 1)):
            rows = [(video_scores, int(np.nanargmin(sign * cc)), cc) for video_scores, cc in scores]
            rows.sort(key=lambda entry: sign * entry[2][entry[1]])
            yield from (
                (kind, video_scores, row, float(cc[row]))
                for video_scores, row, cc in rows[:_FRAMES_PER_KIND]
            )


def _encode_jpeg(image: ImageArray) -> bytes:
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1].tobytes()
