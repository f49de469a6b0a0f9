"""Assembly of a dataset's shard directory and manifest from the results of its video tasks."""

import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from avgaze.artifacts.schemas import ShardsManifest, ShardsRecord, ShardsTotals, VideoRecord
from avgaze.artifacts.stage_context import format_stage_name
from avgaze.artifacts.task_cache import TaskResult
from avgaze.config.declaration import DESCRIPTIVE_FIELDS
from avgaze.preprocessing.ingest.plan import IngestPlan
from avgaze.preprocessing.ingest.splits import DatasetSplit
from avgaze.preprocessing.ingest.video_result import VideoResult
from avgaze.preprocessing.media.tool_versions import get_tool_versions
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.preprocessing.shards.writer import publish_shards
from avgaze.preprocessing.splits.assignment import ROLES


def publish_dataset(
    plan: IngestPlan,
    task_results: Sequence[TaskResult[VideoResult]],
    split: DatasetSplit,
    archived_videos: Collection[str],
    *,
    workers: int,
) -> ShardsManifest:
    """Write the shard directory, including the alignment audit's result, and return its manifest.

    `archived_videos` are all videos found in the source's archives, whether ingested or not.
    """
    source, declaration = plan.inventory.source, plan.inventory.source.declaration
    results = [task_result.result for task_result in task_results]
    rows = {result["row"]["video"]: result["row"] for result in results}
    records = {result["row"]["video"]: _build_video_record(plan, result) for result in results}
    splits = pl.DataFrame(
        split.roles, schema={"video": str, "fold": int, "role": str}, orient="row"
    )
    files: dict[str, pa.Table | str] = {
        "videos.parquet": pa.Table.from_pylist(list(rows.values())),
        "splits.parquet": splits.to_arrow(),
    }
    empty_roles = []
    for fold in range(1, plan.settings.split.count_folds(declaration.folds) + 1):
        for role in ROLES:
            role_videos = splits.filter(fold=fold, role=role)["video"]
            shards = [shard for video in role_videos for shard in rows[video]["shards"]]
            files[f"fold-{fold}-{role}.txt"] = "".join(f"{shard}\n" for shard in shards)
            if not shards:
                empty_roles.append(f"fold {fold} {role}")

    known_videos = {*plan.inventory.known_videos, *plan.gaze.skipped_row_counts, *archived_videos}
    record: ShardsRecord = {
        "kind": "shards",
        "dataset": source.dataset,
        "simulated": declaration.simulation is not None,
        "sigma": statistics.median_low(plan.gaze.sigmas.values() or [declaration.sigma]),
        "declaration": declaration.model_dump(exclude={*DESCRIPTIVE_FIELDS, "variants"}),
        "settings": plan.settings.model_dump(),
        "tools": get_tool_versions(),
        "inputs": plan.receipt.files,
        "video_files": {video: plan.receipt.videos[video] for video in rows},
        "gaze_readings": plan.gaze.interpretations,
        "folds": split.record,
        "totals": _compute_totals(plan, records.values()),
        "videos_not_ingested": sorted(known_videos.difference(rows, plan.gaze.unpresented_videos)),
        "videos_not_shown": list(plan.gaze.unpresented_videos),
        "empty_roles": empty_roles,
        "videos": records,
    }
    shard_directory = source.workspace.get_shard_directory(source.dataset)
    audit = partial(_audit_shards, plan, workers)
    publish_shards(shard_directory, task_results, extra_files=files, inspect=audit, **record)
    return StoredDataset(shard_directory).manifest


def _build_video_record(plan: IngestPlan, result: VideoResult) -> VideoRecord:
    """Return the counts in `result`, with the gaze properties that do not affect the shards."""
    video, record = result["row"]["video"], result["counts"].copy()
    if video in plan.gaze.sources:
        record["gaze_sources"] = [
            {"file": file, "first_row": first_row, "last_row": last_row}
            for file, _, first_row, last_row in plan.gaze.sources[video]
            if first_row is not None and last_row is not None
        ]
    if video in plan.gaze.sigmas:
        record["sigma"] = plan.gaze.sigmas[video]
    return record


def _audit_shards(plan: IngestPlan, workers: int, directory: Path) -> dict[str, Any]:
    # Imported here, because SciPy is slow to import.
    from avgaze.preprocessing.quality.alignment.dataset import audit_alignment

    dataset = StoredDataset(directory)
    declaration = dataset.manifest["declaration"]
    if clock := next((gaze.clock for gaze in plan.gaze.videos.values()), None):
        declaration = declaration | {"gaze": declaration["gaze"] | {"clock": clock}}
    workspace = plan.inventory.source.workspace
    cache_name = format_stage_name("audit", dataset.name)
    alignment = audit_alignment(
        dataset,
        declaration,
        plan.gaze.accepted_outside_message,
        workers=workers,
        cache_directory=workspace.get_task_cache_directory(cache_name),
    )
    return {"alignment": alignment}


def _compute_totals(plan: IngestPlan, videos: Collection[VideoRecord]) -> ShardsTotals:
    unassigned_rows = Counter(
        dropped_no_video_named=plan.gaze.unnamed_row_count,
        dropped_video_not_ingested=sum(plan.gaze.skipped_row_counts.values()),
    )
    unassigned_rows["read"] = unassigned_rows.total()
    return {
        "videos": len(videos),
        "frames": sum(video["frames"]["decoded"] for video in videos),
        "frames_without_gaze": sum(video["frames"]["without_gaze"] for video in videos),
        "gaze_rows": _sum_counts([unassigned_rows, *(video["gaze_rows"] for video in videos)]),
        "gaze_files_passed_over": plan.gaze.skipped_file_count,
        "sound_samples": _sum_counts(video["sound_samples"] for video in videos),
    }


def _sum_counts(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    """Return the positive sums of `counts`, sorted by key."""
    return dict(sorted(sum(map(Counter, counts), Counter[str]()).items()))
