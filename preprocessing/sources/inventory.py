"""The inventory of a source: its videos, folds and files, without extracting per-video files."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from avgaze.config.declaration import SourcePart
from avgaze.core.errors import AvgazeError, format_list, make_unknown_name_error
from avgaze.filesystem.change_detection import FileChangeGuard
from avgaze.preprocessing.sources.extraction import extract_archive
from avgaze.preprocessing.sources.fold_lists import FoldListEntry, read_fold_lists
from avgaze.preprocessing.sources.layout import VISUAL_PARTS, FilesByPart, SourceFile, SourceLayout
from avgaze.preprocessing.sources.source import Source
from avgaze.preprocessing.splits.assignment import Folds, expand_declared_folds

_SELECT_VIDEOS_FIX = "choose videos with --videos, or with `videos` in params.yaml"


@dataclass(frozen=True, kw_only=True)
class SourceInventory:
    """The videos, folds and files of a source.

    A loose file is one that is not inside a downloaded archive. A shared file is one that applies
    to all videos, such as a single gaze table.
    """

    source: Source
    videos: list[str]  # The videos to ingest.
    known_videos: set[str]  # All videos that the source lists or contains.
    folds: Folds  # Empty if the dataset has no published folds.
    fold_list_entries: dict[str, FoldListEntry]
    shared_files: FilesByPart
    loose_files: dict[str, FilesByPart]  # By video; the shared ones are under "".
    # By input name, for each loose file that is an input of its own. The guards are created with
    # the inventory, so they cover all parsing and hashing of those files that uses the inventory.
    change_guards: dict[str, FileChangeGuard]
    # The digests of the guarded inputs that `hash_inventory_input` has computed so far.
    digests: dict[str, str] = field(default_factory=dict)

    def get_loose_inputs(self, video: str) -> dict[str, list[SourceFile]]:
        """Return the loose files of `video`, or the shared ones for "", by input name.

        An input is what a receipt records one digest for. A video's per-frame or per-observer files
        of one part form a single input, which is named after the directory of the first file.
        """
        inputs: dict[str, list[SourceFile]] = {}
        for part, files in self.loose_files.get(video, {}).items():
            if files[0].label:
                name_pattern = self.source.layout.patterns[part].rpartition("/")[2]
                directory = files[0].name.rpartition("/")[0]
                inputs[f"{directory}/{name_pattern.replace('{video}', video)}".lstrip("/")] = files
            else:
                inputs |= {file.name: [file] for file in files}
        return inputs

    @cached_property
    def inputs(self) -> dict[str, list[SourceFile]]:
        """The loose inputs of all videos, including the shared ones."""
        groups = map(self.get_loose_inputs, ["", *self.videos])
        return {name: files for group in groups for name, files in group.items()}


def build_inventory(
    source: Source, requested_videos: Sequence[str] | None, scratch_directory: Path
) -> SourceInventory:
    """Build the inventory of `source`, and raise AvgazeError if a required file is missing.

    `requested_videos` is None for all videos. Shared files that are in an archive are extracted
    into `scratch_directory`.
    """
    declaration, layout = source.declaration, source.layout
    source_files = list(source.loose_files)
    present_videos = {file.video for file in source.loose_files if file.part in VISUAL_PARTS}
    for path, download in source.archives.values():
        needs_listing = not declaration.folds and not set(VISUAL_PARTS).isdisjoint(download.holds)
        if needs_listing or not layout.shared_parts.isdisjoint(download.holds):
            extracted = extract_archive(
                path,
                layout,
                parts=download.holds,
                is_requested=lambda video: not video,
                scratch_directory=scratch_directory,
            )
            source_files += extracted.files
            present_videos |= extracted.videos
    shared_files = group_by_video(layout, (file for file in source_files if not file.video)).get(
        "", {}
    )
    for part in layout.patterns:
        if part in layout.shared_parts and part not in shared_files:
            description = "gaze file" if part == "gaze" else part.replace("_", " ")
            raise source.make_missing_file_error(
                part, f"the source's {description}", "no such file", ""
            )

    folds = expand_declared_folds(declaration.folds) if declaration.folds else {}
    fold_list_entries: dict[str, FoldListEntry] = {}
    if "fold_lists" in shared_files:
        folds, fold_list_entries = read_fold_lists(
            shared_files["fold_lists"], len(folds) or 1, layout.resolve_video_name
        )
    published_videos = {
        video for roles in folds.values() for names in roles.values() for video in names
    }
    videos = _select_videos(source, requested_videos, published_videos, present_videos)
    selected_videos = {"", *videos}
    loose_files = group_by_video(
        layout, (file for file in source.loose_files if file.video in selected_videos)
    )
    require_files(source, videos, loose_files, unextracted_parts=source.archived_parts)
    return SourceInventory(
        source=source,
        videos=videos,
        known_videos=published_videos | present_videos,
        folds=folds,
        fold_list_entries=fold_list_entries,
        shared_files=shared_files,
        loose_files=loose_files,
        change_guards={
            file.name: FileChangeGuard([file.path])
            for file in source.loose_files
            if not file.label and file.video in selected_videos
        },
    )


def _select_videos(
    source: Source,
    requested_videos: Sequence[str] | None,
    published_videos: set[str],
    present_videos: set[str],
) -> list[str]:
    """Return the requested, else the published, else the present videos, minus `without`."""
    declaration, layout = source.declaration, source.layout
    known_videos = published_videos | present_videos
    if unknown_videos := sorted(set(declaration.without) - known_videos):
        subject = f"{source.dataset}: --without"
        fix = "if you deleted that video, remove it from `without` in the declaration"
        raise make_unknown_name_error(
            subject, "video", unknown_videos[0], sorted(known_videos), fix
        )
    names = requested_videos or published_videos or present_videos
    candidates = {layout.resolve_video_name(name) for name in names}
    videos = sorted(candidates.difference(declaration.without))
    if candidates and not videos:
        actual = f"`without` excludes every video: {format_list(sorted(candidates))}"
        fix = "remove at least one video from `without` in the declaration"
        raise AvgazeError(source.dataset, "at least one video to ingest", actual, fix)
    if published_videos:
        if unknown_videos := sorted(set(videos) - published_videos):
            raise make_unknown_name_error(
                source.dataset, "video", unknown_videos[0], sorted(published_videos)
            )
        return videos

    part = next(part for part in VISUAL_PARTS if part in layout.patterns)
    if missing_videos := [video for video in videos if video not in present_videos]:
        expected, fix = f"the videos {format_list(missing_videos)}", "correct the video name"
        raise source.make_missing_file_error(
            part, expected, _format_video_names(present_videos), fix
        )
    if not requested_videos and len(present_videos) < (declaration.n_videos or 1):
        expected = (
            f"{declaration.n_videos} videos" if declaration.n_videos else "at least one video"
        )
        actual = _format_video_names(present_videos)
        raise source.make_missing_file_error(part, expected, actual, _SELECT_VIDEOS_FIX)
    return videos


def group_by_video(
    layout: SourceLayout, source_files: Iterable[SourceFile]
) -> dict[str, FilesByPart]:
    """Group `source_files` by video and part, sorted by name regardless of archive order."""
    files: dict[str, FilesByPart] = defaultdict(dict)
    for file in sorted(source_files, key=lambda file: file.name):
        files[file.video].setdefault(file.part, []).append(file)
    for video, parts in files.items():
        if "videos" in parts:
            parts["videos"] = layout.select_preferred_videos(parts["videos"])
        for part, group in parts.items():
            if video or not layout.declaration.gaze.files:
                _reject_duplicate_files(video, part, group)
    return dict(files)


def _reject_duplicate_files(video: str, part: SourcePart, files: list[SourceFile]) -> None:
    is_single_file_part = part in ("videos", "sound", "video_archives")
    seen: dict[str, SourceFile] = {}
    for file in files:
        key = "" if is_single_file_part else file.name.rpartition("/")[2]
        first_file = seen.setdefault(key, file)
        if first_file is not file:
            expected = f"only one matching `{part}` file" + (f" for {video}" if video else "")
            actual = f"{first_file.name} and {file.name}"
            raise AvgazeError(
                file.origin, expected, actual, "remove or rename one of the two files"
            )


def require_files(
    source: Source,
    videos: Collection[str],
    files: Mapping[str, FilesByPart],
    *,
    unextracted_parts: Collection[SourcePart] = (),
    archive: SourceFile | None = None,
) -> None:
    """Raise AvgazeError if one of `videos` lacks a required part in `files`.

    Each video needs a video file or frames. It also needs gaze and maps if the source stores those
    per video. `unextracted_parts` are not checked. `archive` is the per-video archive that `files`
    came from, if any.
    """
    layout = source.layout
    requirements: list[tuple[SourcePart, ...]] = [("videos", "frames"), ("gaze",), ("maps",)]
    for alternatives in requirements:
        parts = [
            part
            for part in alternatives
            if part in layout.patterns and part not in layout.shared_parts
        ]
        if not parts or not set(parts).isdisjoint(unextracted_parts):
            continue
        present_videos = {
            video
            for video, video_files in files.items()
            if video_files.keys() & {*parts, "video_archives"}
        }
        if missing_videos := [video for video in videos if video not in present_videos]:
            if archive:
                expected = f"an entry that matches {layout.patterns[parts[0]]}"
                fix = "download the archive again"
                raise AvgazeError(str(archive), expected, "no matching entry", fix)
            part_prefix = "" if parts[0] == "videos" else f"{parts[0]} of the "
            expected = f"the {part_prefix}videos {format_list(missing_videos)}"
            present_videos |= {file.video for file in source.loose_files if file.part in parts}
            actual = _format_video_names(present_videos)
            raise source.make_missing_file_error(parts[0], expected, actual, _SELECT_VIDEOS_FIX)


def _format_video_names(videos: Collection[str]) -> str:
    if not videos:
        return "no matching files"
    noun = "video" if len(videos) == 1 else "videos"
    return f"files for {len(videos)} {noun}: {format_list(sorted(videos), 40)}"
