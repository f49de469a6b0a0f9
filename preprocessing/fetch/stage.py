"""The fetch stage, which downloads or simulates a source's files and writes their receipt."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from avgaze.artifacts.code_dependencies import compute_code_digest
from avgaze.artifacts.stage_context import enter_stage, format_stage_name
from avgaze.artifacts.task_cache import TaskCache, TaskResult
from avgaze.config.declaration import SimulationSettings
from avgaze.core.errors import make_unknown_name_error
from avgaze.core.executor import TaskExecutor
from avgaze.core.progress import ProgressCallback, log_status
from avgaze.filesystem.atomic import create_scratch_directory, link_or_copy, write_atomically
from avgaze.preprocessing.fetch import simulation as simulate
from avgaze.preprocessing.fetch.dataset import check_request, fetch_dataset
from avgaze.preprocessing.media.ffmpeg_process import get_ffmpeg_version
from avgaze.preprocessing.sources.inventory import SourceInventory
from avgaze.preprocessing.sources.receipts import Receipt
from avgaze.preprocessing.sources.source import Source


def run_fetch_stage(
    source: Source,
    requested_videos: Sequence[str] | None,
    executor: TaskExecutor,
    *,
    repin: bool = False,
    inventory: SourceInventory | None = None,
) -> None:
    """Fetch the files of `source` for `requested_videos` (None for all), and write the receipt.

    `inventory` is the inventory of `source` for `requested_videos`, if the caller already has it.
    """
    workspace, dataset = source.workspace, source.dataset
    with enter_stage(workspace, format_stage_name("fetch", dataset)):
        receipt = fetch_files(source, requested_videos, executor, repin=repin, inventory=inventory)
        receipt.write(workspace.get_receipt_path(dataset))
    pinned_note = (
        f", {len(source.present_downloads)} of them pinned" if source.present_downloads else ""
    )
    input_count, video_count = len(receipt.files), len(receipt.videos)
    log_status(f"fetch {dataset}: {input_count} inputs{pinned_note}, for {video_count} videos")


def fetch_files(
    source: Source,
    requested_videos: Sequence[str] | None,
    executor: TaskExecutor,
    *,
    repin: bool = False,
    inventory: SourceInventory | None = None,
) -> Receipt:
    """Download or simulate the files of `source` that are missing, and hash all of them."""
    workspace, stage = source.workspace, format_stage_name("fetch", source.dataset)
    with create_scratch_directory(workspace.get_scratch_directory(stage)) as scratch_directory:
        check_request(source, requested_videos)
        if not source.declaration.has_private_paths:
            inventory = None  # A download or a simulation may change the files.
        if simulation := source.declaration.simulation:
            get_ffmpeg_version()
            known_videos = simulate.list_video_names(simulation)
            if unknown_videos := sorted(set(requested_videos or ()).difference(known_videos)):
                raise make_unknown_name_error(
                    source.dataset, "video", unknown_videos[0], known_videos
                )
            _simulate_dataset(source, simulation, TaskCache.from_stage(workspace, stage), executor)
        return fetch_dataset(
            source, requested_videos, scratch_directory, executor, repin=repin, inventory=inventory
        )


def _simulate_dataset(
    source: Source, simulation: SimulationSettings, cache: TaskCache, executor: TaskExecutor
) -> None:
    def simulate_video(video: str, _on_progress: ProgressCallback) -> TaskResult[None]:
        def write_outputs(output_directory: Path) -> None:
            simulate.write_video(simulation, video, output_directory / f"{video}.mp4")

        key = [
            video,
            simulation.model_dump(),
            compute_code_digest(simulate.__name__),
            get_ffmpeg_version(),
        ]
        return cache.get_or_compute(key, write_outputs)

    videos, patterns = simulate.list_video_names(simulation), source.layout.patterns
    results = executor(f"simulate {source.dataset}", simulate_video, dict.fromkeys(videos, 1))
    with write_atomically(source.raw_directory) as temporary_directory:
        for result in results:
            for name in result.digests:
                link_or_copy(
                    result.directory / name,
                    (temporary_directory / patterns["videos"]).with_name(name),
                )
        gaze = pl.concat(simulate.simulate_gaze(simulation, video) for video in videos)
        # Writing with Python keeps the errno of a full disk, which polars drops.
        (temporary_directory / patterns["gaze"]).write_text(gaze.write_csv(), encoding="utf-8")
    cache.remove_all_except(results)
    source.scan_files()
