"""Assignment of a dataset's videos to roles, once their fingerprints reveal any duplicates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow.parquet as pq

from avgaze.artifacts.schemas import FoldsRecord
from avgaze.artifacts.task_cache import TaskResult
from avgaze.core.errors import format_list
from avgaze.preprocessing.ingest.plan import IngestPlan
from avgaze.preprocessing.ingest.video_result import VideoResult
from avgaze.preprocessing.media.fingerprint import FINGERPRINTS_FILE, read_fingerprints
from avgaze.preprocessing.splits.assignment import (
    RoleRows,
    assign_published_roles,
    assign_roles,
    expand_declared_folds,
    find_fold_anomalies,
    find_role_overlaps,
    merge_duplicate_groups,
    validate_group_roles,
)
from avgaze.preprocessing.splits.duplicates import FALSE_MATCH_FIX, VideoDigests, find_duplicates


@dataclass(frozen=True)
class DatasetSplit:
    """The role of each video in each fold, and how the roles were assigned."""

    roles: RoleRows
    record: FoldsRecord
    summary_lines: list[str]


def split_dataset(
    plan: IngestPlan, task_results: Sequence[TaskResult[VideoResult]]
) -> DatasetSplit:
    """Assign roles from the published folds, the lists in params.yaml, or a seeded shuffle."""
    source, split, folds = plan.inventory.source, plan.settings.split, plan.inventory.folds
    look_alikes, published_folds = source.declaration.look_alikes, source.declaration.folds
    duplicates = _find_duplicate_pairs(plan, task_results)
    summary_lines = []
    if folds and split.test is None:
        differs = published_folds and folds != expand_declared_folds(published_folds)
        origin = "the source's lists, which are not the published ones" if differs else "published"
        roles = assign_published_roles(plan.videos, folds, split, look_alikes)
        anomalies = find_fold_anomalies(folds) + find_role_overlaps(roles, duplicates)
    else:
        origin, anomalies = "seeded" if split.test is None else "listed in params.yaml", []
        groups = merge_duplicate_groups(look_alikes, duplicates, _sort_by_precedence(task_results))
        validate_group_roles(
            f"params.yaml: datasets.{source.dataset}.split", split, groups, duplicates
        )
        roles = assign_roles(plan.videos, split, groups)
        if duplicates:
            pair_names = format_list(map(" = ".join, duplicates))
            summary_lines.append(
                f"duplicate videos, assigned the same role: {pair_names}; {FALSE_MATCH_FIX}"
            )
            summary_lines += _describe_moved_videos(plan, task_results, duplicates, roles)
    if folds:
        summary_lines.append("; ".join([f"folds: {origin}", *anomalies]))
    return DatasetSplit(
        roles, {"origin": origin, "oddities": anomalies, "copies": duplicates}, summary_lines
    )


def _find_duplicate_pairs(
    plan: IngestPlan, task_results: Sequence[TaskResult[VideoResult]]
) -> list[tuple[str, str]]:
    dataset = plan.inventory.source.dataset
    tables = (
        pq.ParquetFile(task_result.directory / FINGERPRINTS_FILE).read()
        for task_result in task_results
    )
    fingerprints = {
        (dataset, video): fingerprint
        for table in tables
        for video, fingerprint in read_fingerprints(table).items()
    }
    digests = {
        (dataset, row["video"]): VideoDigests.from_input(
            plan.receipt.videos[row["video"]], plan.receipt.files, row["frames_sha256"]
        )
        for row in (task_result.result["row"] for task_result in task_results)
    }
    pairs = find_duplicates(fingerprints, digests, {dataset: plan.settings.split.not_copies})
    return sorted((min(a, b), max(a, b)) for (_, a), (_, b) in pairs)


def _sort_by_precedence(task_results: Sequence[TaskResult[VideoResult]]) -> list[str]:
    """Return the video names with the most likely originals first.

    A duplicate tends to be shorter, to have a lower resolution, and to have a longer name.
    """
    rows = sorted(
        (task_result.result["row"] for task_result in task_results),
        key=lambda row: (
            -round(row["duration_s"]),
            -min(row["width"], row["height"]),
            len(row["video"]),
            row["video"],
        ),
    )
    return [row["video"] for row in rows]


def _describe_moved_videos(
    plan: IngestPlan,
    task_results: Sequence[TaskResult[VideoResult]],
    duplicates: Sequence[tuple[str, str]],
    roles: RoleRows,
) -> Iterator[str]:
    """Yield a line about cached videos whose role changed because of a new duplicate.

    The order in which videos were added must not affect the output, so this is only reported.
    """
    reused_videos = {
        task_result.result["row"]["video"] for task_result in task_results if task_result.is_reused
    }
    previous_duplicates = [pair for pair in duplicates if reused_videos.issuperset(pair)]
    look_alikes = plan.inventory.source.declaration.look_alikes
    groups = merge_duplicate_groups(
        look_alikes, previous_duplicates, _sort_by_precedence(task_results)
    )
    previous_roles = assign_roles(reused_videos, plan.settings.split, groups)
    if moved_videos := sorted({video for video, _, _ in set(previous_roles) - set(roles)}):
        pair = next(pair for pair in duplicates if not set(pair).isdisjoint(moved_videos))
        example = sorted(pair, key=lambda video: video not in moved_videos)
        yield (
            f"moved to the roles of a newly ingested duplicate: {format_list(moved_videos)}; to "
            f"move the new video instead, add {example} to `look_alikes` in the declaration"
        )
