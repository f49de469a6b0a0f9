"""Running all quality checks on a stored dataset, without writing anything."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

from avgaze.config.quality import Limits
from avgaze.preprocessing.quality.alignment.dataset import audit_alignment
from avgaze.preprocessing.quality.alignment.findings import Finding
from avgaze.preprocessing.quality.checks import (
    check_alignment,
    check_observers,
    check_videos,
    find_observer_outliers,
)
from avgaze.preprocessing.quality.result import DatasetCheck
from avgaze.preprocessing.quality.statistics import (
    QualityMetrics,
    VideoStatistics,
    average_metric,
    compute_loss_fractions,
    compute_video_statistics,
)
from avgaze.preprocessing.shards.reader import StoredDataset


def check_dataset(
    shard_directory: Path, *, workers: int, limits: Limits | None = None
) -> DatasetCheck:
    """Run all quality checks on the dataset in `shard_directory`.

    `limits` sets the warning thresholds. `workers` is the thread count of the alignment audit,
    which runs only if the manifest does not contain its result.
    """
    dataset, limits = StoredDataset(shard_directory), limits or Limits()
    declaration = dataset.manifest["declaration"]
    statistics = {video: compute_video_statistics(dataset, video) for video in dataset.videos}

    # Ingest stores the audit, but shards that 0.2.0 wrote have none.
    alignment = dataset.manifest.get("alignment") or audit_alignment(
        dataset, declaration, workers=workers
    )
    findings = tuple(map(Finding.from_record, alignment["findings"]))
    suspicions = tuple(map(Finding.from_record, alignment["suspicions"]))
    skip_reasons = {video: alignment["not_audited"].get(video) for video in statistics}
    videos = {
        video: statistics[video].video | {"not_audited": skip_reasons[video]}
        for video in statistics
    }
    observers = _summarize_observers(dataset, statistics, limits)
    return DatasetCheck(
        dataset=dataset.name,
        simulated=dataset.manifest["simulated"],
        shards_sha256=dataset.digest,
        checks=(
            *check_videos(videos, limits, expects_audio=declaration["heard"]),
            check_observers(observers),
            check_alignment(
                "time",
                findings,
                suspicions,
                skip_reasons,
                is_confirmed=alignment["is_time_confirmed"],
            ),
            check_alignment(
                "space",
                findings,
                suspicions,
                skip_reasons,
                is_confirmed=alignment["is_position_confirmed"],
            ),
        ),
        findings=findings,
        suspicions=suspicions,
        videos=videos,
        observers=observers,
    )


def _summarize_observers(
    dataset: StoredDataset, statistics: Mapping[str, VideoStatistics], limits: Limits
) -> dict[str, QualityMetrics]:
    metrics_by_observer: defaultdict[str, dict[str, QualityMetrics]] = defaultdict(dict)
    row_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for video, video_statistics in statistics.items():
        counts = dataset.manifest["videos"][video]["gaze_rows_by_observer"]
        for name, observer in video_statistics.observers.items():
            metrics_by_observer[name][video] = observer
            row_counts[name].update(counts.get(name, {}))
    overall = {
        name: compute_loss_fractions(row_counts[name])
        | {
            metric: average_metric(video[metric] for video in metrics_by_observer[name].values())
            for metric in ("frame_share", "agreement_nss")
        }
        for name in sorted(metrics_by_observer, key=lambda name: (len(name), name))
    }
    remarks = find_observer_outliers(overall, limits)
    return {
        name: overall[name] | {"remarks": remarks[name], "videos": metrics_by_observer[name]}
        for name in overall
    }
