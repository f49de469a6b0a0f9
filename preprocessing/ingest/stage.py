"""The ingest stage, which converts a source's videos and gaze to shards."""

from collections.abc import Callable
from pathlib import Path

from avgaze.artifacts.stage_context import acquire_stage_write_lock, enter_stage, format_stage_name
from avgaze.artifacts.task_cache import TaskCache
from avgaze.config.dataset import DatasetSettings
from avgaze.core.executor import TaskExecutor
from avgaze.core.progress import log_status
from avgaze.filesystem.atomic import create_scratch_directory
from avgaze.preprocessing.fetch.stage import fetch_files
from avgaze.preprocessing.gaze.schema import SharedGaze
from avgaze.preprocessing.ingest.dataset import ingest_dataset
from avgaze.preprocessing.ingest.plan import plan_ingest
from avgaze.preprocessing.ingest.removed_observers import count_previous_rows, format_removal_notice
from avgaze.preprocessing.media.ffmpeg_process import get_ffmpeg_version
from avgaze.preprocessing.sources.inventory import SourceInventory, build_inventory
from avgaze.preprocessing.sources.receipts import (
    FetchedSource,
    Receipt,
    build_fetch_request,
    hash_inventory_input,
)
from avgaze.preprocessing.sources.source import Source


def run_ingest_stage(
    source: Source,
    settings: DatasetSettings,
    executor: TaskExecutor,
    *,
    workers: int,
    fetch: Callable[[], object],
    fetch_executor: TaskExecutor,
    inventory: SourceInventory | None = None,
    gaze: SharedGaze | None = None,
) -> list[str]:
    """Write the shards of `source`, and return the lines of a summary.

    `fetch` runs the fetch stage, and is called only if the receipt is missing or stale.
    `fetch_executor` runs the tasks that restore the files of a current receipt.

    A caller that has already built the `inventory` of `source`, and read `gaze` from it, can pass
    them. The stage then fails if a file has changed since the inventory was built.
    """
    get_ffmpeg_version()
    workspace, dataset = source.workspace, source.dataset
    stage = format_stage_name("ingest", dataset)
    with (
        enter_stage(workspace, stage),
        acquire_stage_write_lock(workspace, format_stage_name("fetch", dataset)),
        create_scratch_directory(workspace.get_scratch_directory(stage)) as scratch_directory,
    ):
        is_private = source.declaration.has_private_paths
        if is_private:
            inventory = inventory or build_inventory(source, settings.videos, scratch_directory)
            fetched = _fetch_local_files(inventory, settings, fetch)
        else:
            fetched = _fetch_missing_files(
                source, settings, scratch_directory, fetch, fetch_executor
            )
        plan = plan_ingest(fetched, settings, gaze if fetched.inventory is inventory else None)
        cache = TaskCache.from_stage(workspace, stage)
        previous_rows = count_previous_rows(workspace, dataset) if is_private else None
        summary = ingest_dataset(plan, cache, scratch_directory, executor, workers=workers)
        if previous_rows and (notice := format_removal_notice(workspace, dataset, previous_rows)):
            log_status(notice)
    label = f"{dataset} (simulated)" if source.declaration.simulation else dataset
    return [f"ingest {label}: {line}" for line in summary]


def _fetch_local_files(
    inventory: SourceInventory, settings: DatasetSettings, fetch: Callable[[], object]
) -> FetchedSource:
    """Bring the receipt up to date for a source that has nothing to download or simulate."""
    source = inventory.source
    receipt = _find_receipt(source, settings)
    if receipt and _has_same_inputs(receipt, inventory):
        # Users edit their own files on purpose. A changed file of a published release is an error,
        # which is raised when the file is read.
        if not source.declaration.is_user_dataset:
            return FetchedSource(inventory, receipt)
        if all(
            hash_inventory_input(inventory, name) == receipt.files[name]
            for name in inventory.inputs
        ):
            return FetchedSource(inventory, receipt, is_freshly_hashed=True)
    fetch()
    receipt = Receipt.read(source.workspace.get_receipt_path(source.dataset))
    return FetchedSource(inventory, receipt, is_freshly_hashed=True)


def _fetch_missing_files(
    source: Source,
    settings: DatasetSettings,
    scratch_directory: Path,
    fetch: Callable[[], object],
    fetch_executor: TaskExecutor,
) -> FetchedSource:
    """Download or simulate the missing files of `source`, and bring its receipt up to date."""
    is_simulated = source.declaration.simulation is not None
    if receipt := _find_receipt(source, settings):
        # DVC can restore a receipt without the source files, which are not stage outputs.
        if source.missing_downloads or (
            is_simulated and receipt.files.keys() - {file.name for file in source.loose_files}
        ):
            fetch_files(source, settings.videos, fetch_executor)
        inventory = build_inventory(source, settings.videos, scratch_directory)
        if _has_same_inputs(receipt, inventory):
            return FetchedSource(inventory, receipt)
    fetch()
    if source.missing_downloads or is_simulated:  # The fetch added files.
        source.scan_files()
    receipt = Receipt.read(source.workspace.get_receipt_path(source.dataset))
    return FetchedSource(build_inventory(source, settings.videos, scratch_directory), receipt)


def _find_receipt(source: Source, settings: DatasetSettings) -> Receipt | None:
    """Return the stored receipt, if there is one and it was fetched with the current settings."""
    path = source.workspace.get_receipt_path(source.dataset)
    if not path.exists():
        return None
    receipt = Receipt.read(path)
    request = build_fetch_request(source.declaration, settings.videos)
    return receipt if receipt.request == request else None


def _has_same_inputs(receipt: Receipt, inventory: SourceInventory) -> bool:
    return {*inventory.source.archives, *inventory.inputs} == receipt.files.keys()
