"""The summary that ingest prints: what was stored, and what was dropped or skipped."""

from collections import Counter
from collections.abc import Iterator

from avgaze.artifacts.manifest import list_alignment_findings
from avgaze.artifacts.schemas import ShardsManifest
from avgaze.core.errors import format_list
from avgaze.preprocessing.ingest.lost_gaze import format_drop_reasons
from avgaze.preprocessing.ingest.plan import IngestPlan
from avgaze.preprocessing.media.timeline import SAMPLE_RATE


def format_summary(plan: IngestPlan, manifest: ShardsManifest, split_lines: list[str]) -> list[str]:
    """Return the lines that describe the shards of `manifest`, including `split_lines`."""
    totals, variant = manifest["totals"], plan.inventory.source.declaration.variant
    headline = (
        f"{totals['videos']} videos, {totals['frames']:,} frames, "
        f"{totals['gaze_rows']['kept']:,} gaze rows"
    )
    lines = [f"{headline} (variant {variant})" if variant else headline]
    for setting, value in manifest["gaze_readings"].items():
        if setting != "reader_sha256":
            lines.append(f"{setting}: {value}")
    for template, items in _iter_warnings(plan, manifest):
        if items:
            lines.append(template.format(format_list(items)))
    lines += split_lines
    for finding in list_alignment_findings(manifest):
        effect = (
            "accepted" if finding["accepted"] else "blocks training until corrected or accepted"
        )
        lines.append(
            f"the alignment audit found {finding['code']} ({effect}): {finding['message']}"
        )
    return lines


def _iter_warnings(plan: IngestPlan, manifest: ShardsManifest) -> Iterator[tuple[str, list[str]]]:
    """Yield the template of each possible warning, and the items that it applies to."""
    declaration, videos = plan.inventory.source.declaration, manifest["videos"]
    frames = {name: Counter(video["frames"]) for name, video in videos.items()}

    def format_frame_counts(key: str) -> list[str]:
        return [f"{counts[key]:,} of {name}" for name, counts in frames.items() if counts[key]]

    yield "gaze rows dropped: {}", format_drop_reasons(manifest["totals"]["gaze_rows"])
    yield (
        "frames dropped because they exceed the listed count or lack a map or gaze file: {}",
        format_frame_counts("dropped_surplus"),
    )
    corrupt_videos = [name for name, counts in frames.items() if counts["damage_reports"]]
    yield "corrupt videos, of which only the decodable frames are stored: {}", corrupt_videos
    short_videos = [
        f"{name} ({counts['decoded']:,} of {counts['listed']:,} frames)"
        for name, counts in frames.items()
        if counts["decoded"] < counts["listed"]
    ]
    yield "videos with fewer frames than the fold lists state: {}", short_videos
    yield "frames without a published density map: {}", format_frame_counts("without_map")

    if declaration.heard and declaration.sound:
        videos_without_audio = [
            name for name, video in videos.items() if video["sound"] == "absent"
        ]
        yield "no audio was found for {}", videos_without_audio
    padded_videos = [
        name
        for name, video in videos.items()
        if video["sound_samples"].get("padded_at_end", 0) > SAMPLE_RATE
    ]
    yield "the audio ends more than a second before the last frame in {}", padded_videos

    if not plan.settings.videos:
        unlisted_videos = set(manifest["videos_not_ingested"]).difference(
            plan.gaze.skipped_row_counts, declaration.without
        )
        yield "videos skipped because no fold list names them: {}", sorted(unlisted_videos)
    yield "videos excluded by `without`: {}", list(declaration.without)
    yield (
        "videos skipped because these observers did not see them: {}",
        manifest["videos_not_shown"],
    )
    videos_without_gaze = [name for name, video in videos.items() if not video["gaze_points"]]
    yield "videos without stored gaze, which training and scoring skip: {}", videos_without_gaze
    empty_roles = [
        role
        for role in manifest["empty_roles"]
        if plan.settings.split.val_share or not role.endswith("val")
    ]
    yield "too few videos to fill every split; these are empty: {}", empty_roles
