"""The headers of a study's videos, cached by content so that each video is probed once."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any

from avgaze.artifacts.array_cache import ArrayCache, Fields
from avgaze.artifacts.code_dependencies import compute_code_digest
from avgaze.artifacts.stage_context import format_stage_name
from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.media.ffmpeg_process import get_ffmpeg_version
from avgaze.preprocessing.media.probe import VideoHeader, probe_video
from avgaze.preprocessing.sources.inventory import SourceInventory
from avgaze.preprocessing.sources.layout import SourceFile
from avgaze.preprocessing.sources.receipts import hash_inventory_input
from avgaze.runtime.resources import get_cpu_count


def probe_videos(inventory: SourceInventory) -> dict[str, VideoHeader | AvgazeError]:
    """Return the header of each loose video of `inventory`, or the error from probing it."""
    source = inventory.source
    cache_name = format_stage_name("probe", source.dataset)
    cache = ArrayCache(source.workspace.get_task_cache_directory(cache_name))
    versions = compute_code_digest(__name__), get_ffmpeg_version()
    files = {
        video: video_files[0]
        for video in inventory.videos
        if (video_files := inventory.loose_files.get(video, {}).get("videos"))
    }

    def try_probe(file: SourceFile) -> VideoHeader | AvgazeError:
        def compute_fields() -> Fields:
            # The guard raises before the header is cached, if the file changed after hashing.
            with inventory.change_guards[file.name]:
                header = probe_video(Path(file.path))
            return vars(header) | {"fps": header.fps and str(header.fps)}

        # ffprobe also uses the extension to detect the format.
        key = Path(file.path).suffix, hash_inventory_input(inventory, file.name), versions
        try:
            fields: dict[str, Any] = dict(cache.get_or_compute(key, compute_fields))
        except AvgazeError as error:
            return error
        fields["fps"] = fields["fps"] and Fraction(fields["fps"])
        return VideoHeader(**fields)

    with ThreadPoolExecutor(get_cpu_count()) as pool:
        results = dict(zip(files, pool.map(try_probe, files.values()), strict=True))
    cache.remove_unused_entries()
    return results
