"""The ingest plan: the gaze rows and cache keys, determined before any video is decoded."""

import hashlib
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from avgaze.artifacts.code_dependencies import compute_code_digest
from avgaze.config.dataset import DatasetSettings
from avgaze.config.gaze_declaration import GazeDeclaration
from avgaze.core.errors import AvgazeError, format_list, make_unknown_name_error, remap_error_paths
from avgaze.filesystem.change_detection import FileChangeGuard
from avgaze.filesystem.hashing import hash_json
from avgaze.preprocessing.gaze.registry import get_reader_module, read_shared_gaze
from avgaze.preprocessing.gaze.schema import SharedGaze
from avgaze.preprocessing.ingest import video_job
from avgaze.preprocessing.ingest.image_sequence import FrameFiles
from avgaze.preprocessing.ingest.video import VideoJob
from avgaze.preprocessing.media.tool_versions import get_tool_versions
from avgaze.preprocessing.sources.inventory import SourceInventory
from avgaze.preprocessing.sources.layout import SourceFile
from avgaze.preprocessing.sources.receipts import FetchedSource, Receipt
from avgaze.preprocessing.splits.assignment import validate_split_lists

_MEDIA_FIELDS = {"videos", "frames", "fps", "sound", "heard", "maps", "video_archives"}


@dataclass(frozen=True, kw_only=True)
class IngestPlan:
    """The inputs that the tasks of one ingest have in common."""

    fetched: FetchedSource
    settings: DatasetSettings
    gaze: SharedGaze
    videos: list[str]
    shared_files_guard: FileChangeGuard  # Guards the shared files that each video's task reads.

    @property
    def inventory(self) -> SourceInventory:
        """The videos, folds and files of the source."""
        return self.fetched.inventory

    @property
    def receipt(self) -> Receipt:
        """The digests of the source's files."""
        return self.fetched.receipt

    def build_cache_key(self, video: str) -> object:
        """Return the task cache key of `video`: everything that its shards depend on."""
        inventory, gaze = self.inventory, self.gaze.videos.get(video)
        source = inventory.source
        inputs = (*source.archives, *inventory.get_loose_inputs(video))
        # The other gaze settings act through the hashed rows, so a setting that affects only
        # another video leaves this key unchanged.
        fields: dict[str, Any] = {"gaze": {"clock", "correct"} if gaze else True}
        return {
            "media": self._build_media_key(video),
            "bytes": [self.receipt.files[name] for name in inputs],
            "reading": source.declaration.model_dump(include=fields),
            "gaze": gaze and [hash_rows(gaze.rows), asdict(gaze.expectations)],
            "code": compute_code_digest(*list_task_modules(source.declaration.gaze)),
        }

    def compute_media_digest(self, job: VideoJob) -> str:
        """Return a digest of everything that the frames, audio and maps of `job` depend on."""
        selection = None
        if isinstance(files := job.visual_input, FrameFiles):
            # The gaze can determine an image sequence's frame rate and length.
            selection = [str(files.fps), len(files.frames), len(files.maps), files.counts]
        return hash_json([self._build_media_key(job.video), selection])

    def _build_media_key(self, video: str) -> object:
        source = self.inventory.source
        archive_names = [
            name for name, (_, download) in source.archives.items() if {*download.holds} != {"gaze"}
        ]
        loose_inputs = self._shared_media_inputs | self.inventory.get_loose_inputs(video)
        loose_names = [name for name, files in loose_inputs.items() if files[0].part != "gaze"]
        return {
            "name": [source.dataset, video],
            "bytes": [self.receipt.files[name] for name in (*archive_names, *loose_names)],
            "reading": source.declaration.model_dump(include=_MEDIA_FIELDS),
            "accepts_damage": video in source.declaration.accept_damage,
            "settings": self.settings.frames.model_dump(),
            "code": compute_code_digest(video_job.__name__),
            "tools": get_tool_versions(),
        }

    @cached_property
    def _shared_media_inputs(self) -> dict[str, list[SourceFile]]:
        inputs = self.inventory.get_loose_inputs("")
        return {name: files for name, files in inputs.items() if files[0].part != "gaze"}


def list_task_modules(declaration: GazeDeclaration) -> list[str]:
    """Return the modules whose code, including their imports, determines a video's shards."""
    return [video_job.__name__, get_reader_module(declaration)]


def plan_ingest(
    fetched: FetchedSource, settings: DatasetSettings, gaze: SharedGaze | None = None
) -> IngestPlan:
    """Read the shared gaze files, validate the settings that name videos, and return the plan.

    `gaze` is the content of the shared gaze files, if the caller has already read them.
    """
    inventory = fetched.inventory
    non_gaze_files = (files for part, files in inventory.shared_files.items() if part != "gaze")
    shared_files_guard = FileChangeGuard(file.path for files in non_gaze_files for file in files)
    gaze_files = inventory.shared_files.get("gaze", [])
    change_guard = fetched.verify_loose_files("")
    with remap_error_paths({file.path: str(file) for file in gaze_files}), change_guard:
        gaze = gaze or read_shared_gaze(inventory)
    if gaze_files:
        _require_gaze(inventory, gaze, is_explicit_selection=bool(settings.videos))
    _validate_video_names(inventory, gaze, settings)
    return IngestPlan(
        fetched=fetched,
        settings=settings,
        gaze=gaze,
        videos=[video for video in inventory.videos if video not in gaze.unpresented_videos],
        shared_files_guard=shared_files_guard,
    )


def _validate_video_names(
    inventory: SourceInventory, gaze: SharedGaze, settings: DatasetSettings
) -> None:
    dataset, declaration = inventory.source.dataset, inventory.source.declaration
    known_videos = {*inventory.known_videos, *gaze.videos, *gaze.skipped_row_counts}
    if declaration.folds:
        known_videos.update(declaration.folds.videos)
    subject = f"params.yaml: datasets.{dataset}.split, or the declaration's look_alikes"
    validate_split_lists(subject, settings.split, known_videos, declaration.look_alikes)
    if unknown_videos := sorted(set(declaration.accept_damage) - known_videos):
        subject = f"{dataset}: accept_damage"
        raise make_unknown_name_error(subject, "video", unknown_videos[0], sorted(known_videos))


def _require_gaze(
    inventory: SourceInventory, gaze: SharedGaze, *, is_explicit_selection: bool
) -> None:
    are_all_unpresented = len(gaze.unpresented_videos) == len(inventory.videos)
    exempt_videos = () if is_explicit_selection or are_all_unpresented else gaze.unpresented_videos
    if videos_without_gaze := set(inventory.videos).difference(gaze.videos, exempt_videos):
        gaze_declaration = inventory.source.declaration.gaze
        file = inventory.shared_files["gaze"][0]
        key = "gaze.names" if gaze_declaration.uses_recordings else "video_names"
        raise AvgazeError(
            str(file) if gaze_declaration.file else Path(file.origin, gaze_declaration.pattern),
            f"gaze for {format_list(sorted(videos_without_gaze))}",
            f"gaze for {format_list(sorted({*gaze.videos, *gaze.skipped_row_counts}))}",
            f"map the names with `{key}` in the declaration, or select videos with `videos`",
        )


def hash_rows(rows: pl.DataFrame) -> str:
    """Return a digest of the column names and values of `rows`."""
    # Hash categories as strings, because their codes depend on what else has been read.
    hashes = rows.with_columns(pl.col(pl.Categorical).cast(pl.String)).hash_rows()
    return hash_json([rows.columns, hashlib.sha256(hashes.to_numpy().data).hexdigest()])
