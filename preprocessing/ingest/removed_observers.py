"""Detection of observers' rows that an ingest removed, but of which DVC still holds copies."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from avgaze.artifacts.dvc_files import get_object_path, read_directory_listing, read_stages
from avgaze.artifacts.manifest import MANIFEST_NAME, parse_json_object
from avgaze.artifacts.schemas import (
    ManifestValidationError,
    PartialShardsManifest,
    VideoRecord,
    validate_document,
)
from avgaze.artifacts.stage_context import format_stage_name
from avgaze.artifacts.task_cache import TaskCache
from avgaze.core.errors import AvgazeError
from avgaze.core.workspace import Workspace
from avgaze.preprocessing.ingest.video_result import VideoResult

RowCounts = Counter[tuple[str, str]]  # By video and observer.

_NOTICE = """\
Rows of {observers} are no longer in {shards}/.
They remain in the results made from the earlier shards, in DVC's cache (.dvc/cache), on each DVC
remote that you pushed to, and in colleagues' clones. To erase them, run:
  dvc repro
  dvc gc --workspace
and, for each remote:
  dvc push --remote NAME
  dvc gc --workspace --cloud --remote NAME
`dvc gc` deletes every earlier version of every result, and with --cloud also the data of other
projects on that remote. Delete the runs in runs/ that params.yaml no longer lists."""


def count_previous_rows(workspace: Workspace, dataset: str) -> RowCounts:
    """Count the rows of the current shards and of the version in dvc.lock.

    `dvc repro` deletes the shards before the stage runs, and updates dvc.lock only after it.
    """
    counts = _count_rows(workspace.get_shard_directory(dataset) / MANIFEST_NAME)
    if not (md5 := _get_locked_md5(workspace, dataset)):
        return counts
    cache_directory = workspace.root / ".dvc" / "cache"
    files = read_directory_listing(cache_directory / get_object_path(md5), md5)
    if files and MANIFEST_NAME in files:
        counts |= _count_rows(cache_directory / get_object_path(files[MANIFEST_NAME]))
    if counts:
        return counts
    # DVC's cache may be configured to be in another directory, so fall back to the task cache.
    task_cache = TaskCache.from_stage(workspace, format_stage_name("ingest", dataset))
    results: list[VideoResult] = task_cache.read_results()
    for result in results:
        counts |= _count_video_rows(result["row"]["video"], result["counts"])
    return counts


def format_removal_notice(workspace: Workspace, dataset: str, previous: RowCounts) -> str | None:
    """Return how to erase the rows in `previous` that the current shards lack, if there are any."""
    current = _count_rows(workspace.get_shard_directory(dataset) / MANIFEST_NAME)
    videos, observers = {video for video, _ in current}, {observer for _, observer in current}
    # Excluding a video alone removes no observer.
    affected = {
        name for video, name in previous - current if video in videos or name not in observers
    }
    if not affected:
        return None
    return _NOTICE.format(
        observers="1 observer" if len(affected) == 1 else f"{len(affected)} observers",
        shards=workspace.get_shard_directory(dataset).relative_to(workspace.root),
    )


def _count_rows(manifest_path: Path) -> RowCounts:
    """Count the rows in a shards manifest. A missing or corrupt one must not block the ingest."""
    counts: RowCounts = Counter()
    with suppress(OSError, ManifestValidationError):
        document = parse_json_object(manifest_path.read_bytes())
        manifest = validate_document(document, PartialShardsManifest, manifest_path, fix="")
        for video, record in manifest["videos"].items():
            counts.update(_count_video_rows(video, record))
    return counts


def _count_video_rows(video: str, record: VideoRecord) -> RowCounts:
    by_observer = record.get("gaze_rows_by_observer", {})
    return Counter({(video, name): rows.get("read", 0) for name, rows in by_observer.items()})


def _get_locked_md5(workspace: Workspace, dataset: str) -> str | None:
    with suppress(AvgazeError, LookupError, TypeError):
        stage = read_stages(workspace.root / "dvc.lock")[format_stage_name("ingest", dataset)]
        md5_by_path = {workspace.root / out["path"]: out["md5"] for out in stage["outs"]}
        return str(md5_by_path[workspace.get_shard_directory(dataset)])
    return None
