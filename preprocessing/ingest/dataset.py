"""Task scheduling for the ingest stage: one task for each archive, then one for each video."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from avgaze.artifacts.task_cache import TaskCache, TaskResult, describe_reuse
from avgaze.core.errors import remap_error_paths
from avgaze.core.executor import TaskExecutor
from avgaze.core.progress import ProgressCallback
from avgaze.filesystem.atomic import remove_path, require_free_disk
from avgaze.filesystem.change_detection import FileChangeGuard
from avgaze.filesystem.hashing import hash_file
from avgaze.preprocessing.gaze.registry import PER_VIDEO_READERS
from avgaze.preprocessing.ingest.lost_gaze import require_stored_gaze
from avgaze.preprocessing.ingest.plan import IngestPlan
from avgaze.preprocessing.ingest.publish import publish_dataset
from avgaze.preprocessing.ingest.splits import split_dataset
from avgaze.preprocessing.ingest.summary import format_summary
from avgaze.preprocessing.ingest.video import VideoJob, ingest_video
from avgaze.preprocessing.ingest.video_job import make_job
from avgaze.preprocessing.ingest.video_result import VideoResult
from avgaze.preprocessing.sources.extraction import ExtractedArchive, extract_archive
from avgaze.preprocessing.sources.inventory import group_by_video, require_files
from avgaze.preprocessing.sources.layout import FilesByPart, estimate_total_bytes


def ingest_dataset(
    plan: IngestPlan,
    cache: TaskCache,
    scratch_directory: Path,
    executor: TaskExecutor,
    *,
    workers: int,
) -> list[str]:
    """Write the dataset's shard directory, and return the lines of a summary."""
    source, loose_files = plan.inventory.source, plan.inventory.loose_files
    results_by_video = _find_cached_results(plan, cache, workers)
    pending = [video for video in plan.videos if video not in results_by_video]
    entries_by_media = cache.index_entries("media_digest") if pending else {}
    archives = _extract_archives(plan, set(pending), scratch_directory, executor)
    archived_videos = set[str]().union(*(extracted.videos for extracted in archives))
    extracted_files = group_by_video(
        source.layout, (file for extracted in archives for file in extracted.files)
    )
    files = {
        video: loose_files.get(video, {}) | extracted_files.get(video, {}) for video in pending
    }
    require_files(source, pending, files)
    thread_count = max(1, workers // max(1, len(pending)))

    def ingest_one(video: str, _on_progress: ProgressCallback) -> TaskResult[VideoResult]:
        change_guard = plan.fetched.verify_loose_files(video)

        def write_outputs(output_directory: Path) -> VideoResult:
            # The guards raise before the result is cached, if an input changed after hashing.
            with (
                change_guard,
                plan.shared_files_guard,
                _prepare_job(plan, video, files[video], scratch_directory) as job,
            ):
                media_digest = plan.compute_media_digest(job)
                entry = entries_by_media.get(media_digest)
                result = ingest_video(
                    job,
                    output_directory,
                    threads=thread_count,
                    cached_media=cache.read_entry(entry) if entry else None,
                )
            return {**result, "media_digest": media_digest}

        result = cache.get_or_compute(plan.build_cache_key(video), write_outputs)
        paths = {file.path for part in extracted_files.get(video, {}).values() for file in part}
        for path in paths - linked_paths:
            remove_path(Path(path))
        return result

    linked_paths = set[str]().union(*(extracted.linked_paths for extracted in archives))
    sizes = {video: 1 + sum(map(estimate_total_bytes, files[video].values())) for video in pending}
    new_results = executor(f"ingest {source.dataset}", ingest_one, sizes)
    results_by_video.update(zip(pending, new_results, strict=True))
    results = [results_by_video[video] for video in plan.videos]
    require_stored_gaze(plan, results)
    split = split_dataset(plan, results)
    manifest = publish_dataset(plan, results, split, archived_videos, workers=workers)
    cache.remove_all_except(results)
    return format_summary(plan, manifest, split.summary_lines) + describe_reuse(results)


def _find_cached_results(
    plan: IngestPlan, cache: TaskCache, workers: int
) -> dict[str, TaskResult[VideoResult]]:
    """Return the intact results in `cache`, whose videos need neither extraction nor a task."""

    def find_result(video: str) -> TaskResult[VideoResult] | None:
        if result := cache.find_result(plan.build_cache_key(video)):
            plan.fetched.verify_loose_files(video)
        return result

    with ThreadPoolExecutor(workers) as pool:
        results = zip(plan.videos, pool.map(find_result, plan.videos), strict=True)
        return {video: result for video, result in results if result}


def _extract_archives(
    plan: IngestPlan, pending: set[str], scratch_directory: Path, executor: TaskExecutor
) -> list[ExtractedArchive]:
    source = plan.inventory.source
    sizes = {file: path.stat().st_size for file, (path, _) in source.archives.items()}
    pending_fraction = len(pending) / len(plan.inventory.known_videos)
    require_free_disk(
        scratch_directory,
        round(pending_fraction * sum(sizes.values())),
        f"to extract {source.dataset}",
    )

    def extract_one(file: str, on_progress: ProgressCallback) -> ExtractedArchive:
        path, download = source.archives[file]
        with FileChangeGuard([path]):
            plan.receipt.verify_digest(file, hash_file(path), str(path).removesuffix(file))
            return extract_archive(
                path,
                source.layout,
                parts=download.holds,
                is_requested=pending.__contains__,
                scratch_directory=scratch_directory,
                on_progress=on_progress,
            )

    return executor(f"extract {source.dataset}", extract_one, sizes)


@contextmanager
def _prepare_job(
    plan: IngestPlan, video: str, files: FilesByPart, scratch_directory: Path
) -> Iterator[VideoJob]:
    """Extract the archive of `video` if it has one, read its gaze, and yield its job."""
    inventory = plan.inventory
    source = inventory.source
    with tempfile.TemporaryDirectory(dir=scratch_directory) as extraction_directory:
        for archive in files.get("video_archives", ()):
            extracted = extract_archive(
                Path(archive.path),
                source.layout,
                parts=source.layout.patterns.keys() - {"video_archives"},
                is_requested=video.__eq__,
                scratch_directory=Path(extraction_directory),
                display_name=str(archive),
            )
            files = group_by_video(source.layout, extracted.files).get(video, {})
            require_files(source, [video], {video: files}, archive=archive)
        standalone_files = [
            part_files[0] for part_files in files.values() if not part_files[0].label
        ]
        with remap_error_paths({file.path: str(file) for file in standalone_files}):
            files = inventory.shared_files | files
            if not (gaze := plan.gaze.videos.get(video)):
                read_video_gaze = PER_VIDEO_READERS[source.declaration.gaze.reader]
                gaze = read_video_gaze(video, files, source.declaration.gaze)
            yield make_job(
                source.dataset,
                video,
                files,
                declaration=source.declaration,
                settings=plan.settings.frames,
                gaze=gaze,
                fold_list_entry=inventory.fold_list_entries.get(video),
            )
