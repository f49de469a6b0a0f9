"""The report's card for each dataset: its contents, dropped rows, terms and quality checks."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from avgaze.artifacts.manifest import read_json_if_valid
from avgaze.config.declaration import Declaration
from avgaze.core.redaction import redact_credentials
from avgaze.core.workspace import Workspace
from avgaze.lineage.graph import LineageNode
from avgaze.preprocessing.shards.reader import StoredDataset


class _QualityCheck(TypedDict):
    code: str
    outcome: str
    message: str


class _QualityFile(TypedDict):
    shards_sha256: str
    checks: list[_QualityCheck]


@dataclass(frozen=True)
class DatasetCard:
    """The values that `datasets.html` shows for one dataset."""

    name: str
    shards: LineageNode
    declaration: Declaration
    shareable: bool
    quirks: tuple[str, ...]
    figures: dict[str, str]
    folds: dict[int, Counter[str]]  # The video count of each role, by fold.
    folds_origin: str
    gaze_rows: dict[str, int]
    checks: list[_QualityCheck] | None


def build_dataset_card(
    workspace: Workspace, shards: LineageNode, declaration: Declaration
) -> DatasetCard:
    """Return the card of the dataset whose lineage node is `shards`."""
    name = shards.label
    dataset = StoredDataset(workspace.get_shard_directory(name))
    videos = dataset.videos.values()
    gaze = dataset.open_video_table("fixations.parquet")
    observers = {
        name
        for video in gaze
        for name in set(gaze.read_uncached_rows(video, ("observer",))["observer"])
    }
    observer_count = len(observers - {None})
    figures = {
        "videos": f"{len(videos):,}",
        "with audio": f"{sum(video.has_audio for video in videos):,}",
        "minutes": f"{sum(video.duration_s for video in videos) / 60:,.1f}",
        "frames": f"{sum(video.n_frames for video in videos):,}",
        "observers": f"{observer_count:,}" if observer_count else "unknown",
        "gaze points": f"{sum(map(gaze.count_rows, gaze)):,}",
    }
    folds: dict[int, Counter[str]] = {}
    for row in dataset.read_table("splits.parquet").to_pylist():
        folds.setdefault(row["fold"], Counter())[row["role"]] += 1
    return DatasetCard(
        name,
        shards,
        declaration,
        declaration.shareable and shards.facts["shareable"],
        tuple(redact_credentials(declaration.quirks)),
        figures,
        dict(sorted(folds.items())),
        dataset.manifest["folds"]["origin"],
        dataset.manifest["totals"]["gaze_rows"],
        _read_quality_checks(workspace.get_quality_path(name), dataset.digest),
    )


def _read_quality_checks(path: Path, shards_digest: str) -> list[_QualityCheck] | None:
    """Return the checks in `path`, or None if it is absent, corrupt or for different shards.

    The rest of that file names observers, so it is not returned.
    """
    quality = read_json_if_valid(path, _QualityFile)
    return quality["checks"] if quality and quality["shards_sha256"] == shards_digest else None
