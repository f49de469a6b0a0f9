"""Removal of observers' identifiers, which may be real names, from a shards manifest."""

import re
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath
from typing import Any, cast

from avgaze.artifacts.schemas import AnyShardsManifest, PartialShardsManifest, VideoRecord

# Allowlists, so that a key that is added later stays private until it is listed here.
_PUBLIC_MANIFEST_KEYS = {
    "format_version",
    "kind",
    "dataset",
    "simulated",
    "sigma",
    "settings",
    "tools",
    "folds",
    "totals",
    "outputs",
    "alignment",
}
_PUBLIC_DECLARATION_KEYS = {
    "title",
    "source",
    "upstream",
    "simulation",
    "terms",
    "citation",
    "shareable",
    "downloads",
    "variant",
}
_PUBLIC_VIDEO_KEYS = {"frames", "sound", "sound_samples", "gaze_rows", "gaze_points", "sigma"}
_PUBLIC_GAZE_SOURCE_KEYS = {"first_row", "last_row"}


def anonymize_manifest(manifest: AnyShardsManifest) -> PartialShardsManifest:
    """Return a shards `manifest` without observers' identifiers. The operation is idempotent."""
    public_names = get_public_names(manifest)

    def anonymize_video(entry: VideoRecord) -> dict[str, Any]:
        public_entry = _select_keys(entry, _PUBLIC_VIDEO_KEYS)
        if spans := entry.get("gaze_sources"):
            public_entry["gaze_sources"] = [
                {"file": public_names.get(span["file"] or "")}
                | _select_keys(span, _PUBLIC_GAZE_SOURCE_KEYS)
                for span in spans
            ]
        return public_entry

    public_manifest = _select_keys(manifest, _PUBLIC_MANIFEST_KEYS) | {
        "declaration": _select_keys(manifest["declaration"], _PUBLIC_DECLARATION_KEYS),
        "inputs": {public_names[name]: digest for name, digest in manifest["inputs"].items()},
        "video_files": {
            video: public_names.get(file, file) for video, file in manifest["video_files"].items()
        },
        "videos": {video: anonymize_video(entry) for video, entry in manifest["videos"].items()},
    }
    return cast(PartialShardsManifest, public_manifest)


def get_public_names(manifest: AnyShardsManifest) -> dict[str, str]:
    """Return the name that may be published for each input file in `manifest`.

    Among a user's files, only a video file whose stem is the video's name keeps its name.
    `manifest` may be a result of `anonymize_manifest`, whose declaration has no `gaze`.
    """
    declaration = manifest["declaration"]
    video_by_file = {file: video for video, file in manifest["video_files"].items()}
    published_files = {download["file"] for download in declaration["downloads"]}
    gaze = declaration.get("gaze", {})
    gaze_directory = (gaze.get("file") or "").rpartition("/")[0]
    is_by_observer = bool(gaze.get("files")) or "{observer}" in gaze_directory

    def get_public_name(name: str, digest: str) -> str:
        if re.fullmatch(rf"sha256:{digest[:16]}(\.\w+)?", name) or name in published_files:
            return name
        if published_files or declaration["simulation"]:
            return (
                format_digest_name(name, digest)
                if is_by_observer and name not in video_by_file
                else name
            )
        if PurePosixPath(name).stem == video_by_file.get(name):
            return _mask_subdirectories(name)
        return format_digest_name(name, digest)

    return {name: get_public_name(name, digest) for name, digest in manifest["inputs"].items()}


def _mask_subdirectories(name: str) -> str:
    """Replace the directories in `name`, which may be named after a person, with `...`.

    The leading `videos/` stays, because `avgaze add` creates it.
    """
    prefix = "videos/" if name.startswith("videos/") else ""
    directories, _, file_name = name.removeprefix(prefix).rpartition("/")
    return f"{prefix}.../{file_name}" if directories else f"{prefix}{file_name}"


def format_digest_name(name: str, digest: str) -> str:
    """Return `sha256:<16 digits>`, with the extension of `name` if that is a known file type."""
    suffix = PurePosixPath(name).suffix.lower()
    public_suffix_pattern = r"\.(asc|[ct]sv|txt|xlsx|mat|parquet|json|mp4|avi|mov|mkv|webm)"
    return f"sha256:{digest[:16]}{suffix if re.fullmatch(public_suffix_pattern, suffix) else ''}"


def _select_keys(values: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in keys}
