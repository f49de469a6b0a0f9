"""The training data of the run that predicted some maps: `predict` records it for `score`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from avgaze.artifacts.accepted_findings import list_training_findings
from avgaze.artifacts.duplicate_records import format_duplicates, make_duplicate_records
from avgaze.artifacts.manifest import MANIFEST_NAME, read_manifest
from avgaze.artifacts.run_manifest import read_training_manifests
from avgaze.artifacts.schemas import (
    AnyShardsManifest,
    DuplicateRecord,
    FindingRecord,
    PredictionManifest,
    PredictionRun,
    RunManifest,
    TrainingDataRecord,
)
from avgaze.core.errors import AvgazeError, format_list
from avgaze.core.workspace import RUN_DIRECTORY, Workspace
from avgaze.filesystem.atomic import read_json
from avgaze.filesystem.hashing import hash_file
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.preprocessing.shards.remote_storage import open_storage
from avgaze.preprocessing.splits.duplicates import FALSE_MATCH_FIX, VideoKey
from avgaze.training.scoring.leakage import (
    find_duplicated_test_videos,
    get_excluded_videos,
    list_training_videos,
)
from avgaze.training.scoring.prediction_files import PREDICTION_MANIFEST_NAME
from avgaze.training.scoring.protocols import VideoScorer


@dataclass
class PredictionOrigin:
    """What is known about the runs that predicted the maps. Empty for other programs' maps."""

    is_simulated: bool = False
    leaked_videos: list[DuplicateRecord] = field(default_factory=list)
    findings: list[FindingRecord] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def describe_training_data(run_directory: Path, run_manifest: RunManifest) -> TrainingDataRecord:
    """Return each training and validation video with its file's digest, and accepted findings."""
    checkpoint = run_directory / "model.safetensors"
    manifests = read_training_manifests(checkpoint) if checkpoint.is_file() else {}
    videos: dict[str, dict[str, str | None]] = {}
    for dataset, video in list_training_videos(run_manifest):
        digest = _get_video_digest(manifests[dataset], video) if dataset in manifests else None
        videos.setdefault(dataset, {})[video] = digest
    return {"videos": videos, "accepted_findings": list_training_findings(manifests)}


def _get_video_digest(manifest: AnyShardsManifest, video: str) -> str | None:
    return manifest["inputs"].get(manifest["video_files"].get(video, ""))


def read_prediction_origin(
    workspace: Workspace, directories: Mapping[str, Path], scorers: Sequence[VideoScorer]
) -> PredictionOrigin:
    """Return what the runs that predicted the maps in `directories` mean for their scores.

    Its `leaked_videos` are the videos whose content their own run was trained or validated on.
    """
    by_run: dict[str, tuple[PredictionManifest, list[VideoScorer]]] = {}
    for scorer in scorers:
        if scorer.frames and (record := _read_prediction_manifest(directories[scorer.video])):
            by_run.setdefault(record["inputs"]["run"], (record, []))[1].append(scorer)
    origin = PredictionOrigin()
    for digest, (record, run_scorers) in by_run.items():
        origin.is_simulated |= record["simulated"]
        fold = record["run"]["fold"]
        if training_data := record.get("training_data") or _find_training_data(workspace, digest):
            origin.findings += training_data["accepted_findings"]
            records, warnings = _find_leaked_videos(
                workspace, training_data["videos"], fold, run_scorers
            )
            origin.leaked_videos += records
            origin.warnings += warnings
        else:
            origin.warnings.append(_require_test_videos(directories, record["run"], run_scorers))
    excluded = get_excluded_videos(origin.leaked_videos)
    if excluded and all(scorer.video_key in excluded for scorer in scorers if scorer.frames):
        raise AvgazeError(
            directories[scorers[0].video].parent,
            "maps of at least 1 video that their run was not trained or validated on",
            f"it trained or validated on {format_duplicates(origin.leaked_videos)}",
            f"predict each video with the run of a fold that tests it; {FALSE_MATCH_FIX}",
        )
    return origin


def _read_prediction_manifest(directory: Path) -> PredictionManifest | None:
    """Return the manifest of `avgaze predict`. Another program's prediction.json is ignored."""
    path = directory / PREDICTION_MANIFEST_NAME
    if not path.exists():
        return None
    with suppress(ValueError, RecursionError):  # `read_manifest` reports a corrupt file.
        content = read_json(path)
        if not (isinstance(content, dict) and content.get("kind") == "prediction"):
            return None
    return read_manifest(path, PredictionManifest, producer_command="avgaze predict")


def _find_training_data(workspace: Workspace, run_digest: str) -> TrainingDataRecord | None:
    """For a record without `training_data`, look for its run in `workspace`."""
    for path in sorted(workspace.root.glob(f"{RUN_DIRECTORY}/*/*/{MANIFEST_NAME}")):
        if hash_file(path) == run_digest:
            return describe_training_data(
                path.parent, read_manifest(path, RunManifest, producer_command="avgaze train")
            )
    return None


def _require_test_videos(
    directories: Mapping[str, Path], run: PredictionRun, scorers: Sequence[VideoScorer]
) -> str:
    """Raise unless `run`'s fold tests all of the videos, and return a warning.

    This is the fallback for a run whose training data is unknown.
    """
    test_videos = scorers[0].dataset.list_split_videos(run["fold"], "test")
    label = f"{run['experiment']}, fold {run['fold']}"
    if non_test_videos := [scorer.video for scorer in scorers if scorer.video not in test_videos]:
        raise AvgazeError(
            directories[non_test_videos[0]] / PREDICTION_MANIFEST_NAME,
            f"the list of videos that its run ({label}) trained on, or that run in this workspace",
            f"no such list or run, and the fold does not test {format_list(non_test_videos)}",
            "run `avgaze predict` again, which records that list",
        )
    return f"the run ({label}) is not here, so its training videos are taken to be its fold's"


def _find_leaked_videos(
    workspace: Workspace,
    training_digests: Mapping[str, Mapping[str, str | None]],
    fold: int,
    scorers: Sequence[VideoScorer],
) -> tuple[list[DuplicateRecord], list[str]]:
    """Return records of the videos that are or duplicate a training video, and warnings.

    `training_digests` holds the file digest of each training video, by dataset and video.
    """
    dataset = scorers[0].dataset
    datasets = {dataset.name: dataset}
    for name in sorted(training_digests.keys() - datasets.keys()):
        with suppress(AvgazeError):  # The run may come from another workspace.
            datasets[name] = StoredDataset(workspace.get_shard_directory(name), open_storage)
    ingested: list[VideoKey] = []
    absent: list[VideoKey] = []
    for name, videos in training_digests.items():
        for video in videos:
            is_ingested = name in datasets and video in datasets[name].videos
            (ingested if is_ingested else absent).append((name, video))
    absent_by_digest = {training_digests[name][video]: (name, video) for name, video in absent}

    identical: dict[VideoKey, list[VideoKey]] = {}
    for scorer in scorers:
        digest = _get_video_digest(dataset.manifest, scorer.video)
        if scorer.video in training_digests.get(dataset.name, ()):
            identical[scorer.video_key] = []
        elif digest and digest in absent_by_digest:
            identical[scorer.video_key] = [absent_by_digest[digest]]
    records = make_duplicate_records(identical)
    for record in records:
        record["scored"] = False
    other_videos = [scorer.video_key for scorer in scorers if scorer.video_key not in identical]
    fold_test_videos = [(dataset.name, video) for video in dataset.list_split_videos(fold, "test")]
    records += find_duplicated_test_videos(datasets, ingested, other_videos, fold_test_videos)
    if not absent:
        return records, []
    warning = (
        f"the run trained on {format_list(map('/'.join, absent), 3)}, which are not ingested "
        "here, so only identical files are recognised as their duplicates"
    )
    return records, [warning]
