"""The tables and images that an evaluation writes into a run's directory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import pyarrow as pa
import pyarrow.parquet as pq

from avgaze.artifacts.schemas import MetricMeans
from avgaze.filesystem.atomic import write_json, write_text
from avgaze.filesystem.csv_files import format_csv
from avgaze.training.evaluation.audio_ablation import (
    TRUE_AUDIO,
    ScoresByCondition,
    estimate_paired_differences,
)
from avgaze.training.scoring.aggregation import (
    VideoScores,
    average_over_videos,
    build_frame_table,
    count_frames,
)
from avgaze.training.scoring.metrics import METRICS


class ScoreLabels(TypedDict):
    """The fields that qualify the scores, in both metrics.json and evaluation.json."""

    protocol: str
    simulated: bool
    caveat: NotRequired[str]


class ScoreSummary(TypedDict):
    """The fields of evaluation.json that summarize the scores."""

    videos: int
    frames: dict[str, Any]
    datasets: dict[str, MetricMeans]
    sound_checks: NotRequired[dict[str, dict[str, Any]]]


def write_score_files(
    directory: Path, all_scores: Sequence[VideoScores], labels: ScoreLabels
) -> ScoreSummary:
    """Write the scores by frame, by video and overall, and return their summary."""
    scored = [scores for scores in all_scores if len(scores.values)]
    table = build_frame_table(scored).replace_schema_metadata({"protocol": labels["protocol"]})
    pq.write_table(table, directory / "scores.parquet")
    rows = [
        scores.key_columns | scores.means | {"name": "/".join(scores.scorer.video_key)}
        for scores in scored
    ]
    write_text(directory / "videos.csv", format_csv(["dataset", "video", *METRICS, "name"], rows))
    write_json(directory / "metrics.json", {**average_over_videos(scored), **labels})
    by_dataset: dict[str, list[VideoScores]] = {}
    for scores in scored:
        by_dataset.setdefault(scores.scorer.dataset.name, []).append(scores)
    return {
        "videos": len(scored),
        "frames": count_frames(all_scores),
        "datasets": {name: average_over_videos(videos) for name, videos in by_dataset.items()},
    }


def write_audio_ablation(directory: Path, videos: Sequence[ScoresByCondition]) -> dict[str, Any]:
    """Write each video's scores under each audio condition, and return the mean differences."""
    perturbed = [video for video in videos if len(video) > 1 and len(video[TRUE_AUDIO].values)]
    rows = [
        scores.key_columns | {"sound": condition} | scores.means
        for video in perturbed
        for condition, scores in video.items()
    ]
    write_text(directory / "sound.csv", format_csv(["dataset", "video", "sound", *METRICS], rows))
    return estimate_paired_differences(perturbed)


def write_images(directory: Path, examples_png: bytes, extreme_frames: pa.Table) -> None:
    """Write the outputs of `draw_examples` and `draw_extreme_frames`."""
    (directory / "examples.png").write_bytes(examples_png)
    pq.write_table(extreme_frames, directory / "extremes.parquet")
