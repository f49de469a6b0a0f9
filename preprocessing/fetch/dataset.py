"""Downloading a dataset's missing files, and hashing all its files for the receipt."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from avgaze.config.declaration import DownloadDeclaration
from avgaze.core.errors import AvgazeError, format_list, make_unknown_name_error
from avgaze.core.executor import TaskExecutor
from avgaze.core.progress import ProgressCallback
from avgaze.filesystem.atomic import require_free_disk
from avgaze.filesystem.disk_errors import find_existing_directory
from avgaze.preprocessing.fetch.download import download_with_retries, fetch_remaining_byte_count
from avgaze.preprocessing.fetch.pins import PinStore
from avgaze.preprocessing.sources.inventory import SourceInventory, build_inventory
from avgaze.preprocessing.sources.layout import VISUAL_PARTS, estimate_total_bytes
from avgaze.preprocessing.sources.receipts import Receipt, build_fetch_request, hash_inventory_input
from avgaze.preprocessing.sources.source import Source


def check_request(source: Source, requested_videos: Sequence[str] | None) -> None:
    """Raise AvgazeError for the mistakes that can be detected before a download starts."""
    if not source.missing_downloads:
        return
    if source.missing_shared_root:
        expected = "the directory that AVGAZE_SOURCES names"
        fix = "correct AVGAZE_SOURCES, or unset it to download the files"
        raise AvgazeError(source.missing_shared_root, expected, "no such directory", fix)
    if folds := source.declaration.folds:
        videos = {source.layout.resolve_video_name(name) for name in requested_videos or ()}
        if unknown_videos := sorted(videos.difference(folds.videos)):
            raise make_unknown_name_error(source.dataset, "video", unknown_videos[0], folds.videos)
    unreachable = [
        download for download in source.missing_downloads if not source.get_urls(download)
    ]
    if unreachable:
        download = min(unreachable, key=lambda download: bool(download.urls))
        reason = "AVGAZE_OFFLINE is set" if download.urls else "it must be downloaded manually"
        raise AvgazeError(
            source.raw_directory / download.file,
            "this file, or its extracted contents",
            f"no such file, and {reason}",
            source.format_download_instructions(download),
        )


def fetch_dataset(
    source: Source,
    requested_videos: Sequence[str] | None,
    scratch_directory: Path,
    executor: TaskExecutor,
    *,
    repin: bool,
    inventory: SourceInventory | None = None,
) -> Receipt:
    """Download the missing files of `source`, verify their pins, and return the receipt.

    With `repin`, a file whose digest differs from its pin is accepted and pinned again.
    """
    command = f"avgaze fetch {source.dataset} --repin"
    pins = PinStore(
        source.workspace.get_pins_path(source.dataset),
        scratch_directory,
        repin_command=command,
        repin=repin,
    )
    if source.missing_downloads:
        _download_missing(source, pins, executor)

    # Verify pins before the inventory opens an archive, so that a wrong one gets a clear error.
    files_to_pin: dict[str, tuple[Path, DownloadDeclaration | None]] = dict(
        source.present_downloads
    )
    selected_videos = {source.layout.resolve_video_name(video) for video in requested_videos or ()}
    for source_file in source.loose_files:
        if source_file.part == "video_archives" and (
            not selected_videos or source_file.video in selected_videos
        ):
            files_to_pin[source_file.name] = Path(source_file.path), None

    def verify_pin(file: str, _on_progress: ProgressCallback) -> str:
        path, download = files_to_pin[file]
        check_file = _make_file_checker(source, pins, file, path, download)
        return pins.verified_digests.get(file) or check_file(path)

    sizes = {file: path.stat().st_size for file, (path, _) in files_to_pin.items()}
    digests = dict(zip(sizes, executor(f"verify {source.dataset}", verify_pin, sizes), strict=True))
    if source.declaration.downloads:
        pins.save_pins()

    inventory = inventory or build_inventory(source, requested_videos, scratch_directory)
    inputs = inventory.inputs
    digests |= inventory.digests
    unhashed_names = [name for name in inputs if name not in digests]
    # A Prefect server stores task names, so they must not contain private file names.
    is_private = source.declaration.has_private_paths
    names_by_task = {
        f"file {number}" if is_private else name: name
        for number, name in enumerate(unhashed_names, 1)
    }
    sizes = {task: estimate_total_bytes(inputs[name]) for task, name in names_by_task.items()}

    def hash_one(task: str, _on_progress: ProgressCallback) -> str:
        return hash_inventory_input(inventory, names_by_task[task])

    new_digests = executor(f"fetch {source.dataset}", hash_one, sizes)
    digests |= dict(zip(unhashed_names, new_digests, strict=True))
    return Receipt(
        dataset=source.dataset,
        request=build_fetch_request(source.declaration, requested_videos),
        videos={video: _get_visual_input(inventory, video) for video in inventory.videos},
        files={name: digests[name] for name in (*source.archives, *inputs)},
    )


def _make_file_checker(
    source: Source,
    pins: PinStore,
    file: str,
    display_path: Path,
    download: DownloadDeclaration | None,
) -> Callable[[Path], str]:
    parts = download.holds if download else source.layout.patterns
    is_expected = partial(source.layout.match_path, parts=parts)
    md5 = download.md5 if download else None
    return partial(
        pins.verify_file, file, display_path=display_path, is_expected=is_expected, md5=md5
    )


def check_disk_for_downloads(sources: Sequence[Source]) -> None:
    """Check that each disk has space for all missing downloads of `sources` together.

    The datasets download concurrently. A file that several of them share counts once.
    """
    urls = {
        source.raw_directory / missing.file: source.get_urls(missing)
        for source in sources
        for missing in source.missing_downloads
    }
    targets_by_device: dict[int, list[Path]] = {}
    for target in urls:
        device = find_existing_directory(target).stat().st_dev
        targets_by_device.setdefault(device, []).append(target)
    names = format_list(source.dataset for source in sources if source.missing_downloads)
    for targets in targets_by_device.values():
        byte_count = sum(fetch_remaining_byte_count(urls[target], target) for target in targets)
        require_free_disk(find_existing_directory(targets[0]), byte_count, f"to download {names}")


def _download_missing(source: Source, pins: PinStore, executor: TaskExecutor) -> None:
    missing = {entry.file: entry for entry in source.missing_downloads}
    sizes = {
        file: fetch_remaining_byte_count(source.get_urls(entry), source.raw_directory / file)
        for file, entry in missing.items()
    }
    require_free_disk(source.raw_directory, sum(sizes.values()), f"to download {source.dataset}")

    def download_one(file: str, on_progress: ProgressCallback) -> None:
        entry, target = missing[file], source.raw_directory / file
        download_with_retries(
            source.get_urls(entry),
            target,
            check_file=_make_file_checker(source, pins, file, target, entry),
            fix=source.format_download_instructions(entry),
            on_progress=on_progress,
            retry_rejected=pins.repin,
        )

    executor(
        f"download {source.dataset}",
        download_one,
        {file: size or 1 for file, size in sizes.items()},
    )
    source.scan_files()


def _get_visual_input(inventory: SourceInventory, video: str) -> str:
    """Return the names of the inputs that hold the frames of `video`, separated by commas."""
    loose_names = [
        name
        for name, files in inventory.get_loose_inputs(video).items()
        if files[0].part in VISUAL_PARTS
    ]
    archives = inventory.source.archives.items()
    archive_names = [
        file for file, (_, download) in archives if set(download.holds) & set(VISUAL_PARTS)
    ]
    return ", ".join(loose_names or archive_names)
