"""The check for runs that trained or validated on a test video or on a duplicate of one."""

from contextlib import suppress
from dataclasses import dataclass

from avgaze.artifacts.schemas import RunInputs, RunRecord
from avgaze.core.errors import AvgazeError
from avgaze.core.workspace import Workspace
from avgaze.lineage.manifest_index import LoadedManifest, ManifestIndex
from avgaze.lineage.output_files import read_csv_columns
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.preprocessing.splits.duplicates import DuplicatePair, VideoKey, find_stored_duplicates
from avgaze.verification.result import VerificationResult

_LEAK_FIX = "give the video and its duplicates one role with `split` in params.yaml, and retrain"


@dataclass(frozen=True)
class _RunVideos:
    path: str
    training_videos: dict[VideoKey, str]  # The value is "trained on" or "validated on".
    test_videos: set[VideoKey]  # Those of its fold and of all its evaluations.
    excluded_videos: set[VideoKey]  # The test videos that its evaluations did not score.
    replaced_datasets: set[str]  # Ingested again after the run, so their shards do not apply.


def check_leaks(workspace: Workspace, records: ManifestIndex, result: VerificationResult) -> None:
    """Report each training or validation video that is also a test video of the same run."""
    datasets: dict[str, StoredDataset] = {}
    for ref in (ref for ref in records if ref.kind == "shards"):
        with suppress(AvgazeError):  # OutputCheck reports the corruption.
            datasets[ref.name] = StoredDataset(workspace.get_shard_directory(ref.name))
    runs = []
    for record in records.values():
        if (manifest := record.manifest) and manifest["kind"] == "run":
            runs.append(_read_run_videos(workspace, record, manifest, records, datasets))
    runs = [run for run in runs if run.training_videos]
    pairs = _find_duplicate_pairs(runs, datasets, result)
    for run in runs:
        identical_pairs = [
            (video, video) for video in sorted(run.training_videos.keys() & run.test_videos)
        ]
        duplicate_pairs = [
            (first, second)
            for first, second in pairs
            if first in run.training_videos
            and second in run.test_videos
            and run.replaced_datasets.isdisjoint((first[0], second[0]))
        ]
        for training_video, test_video in identical_pairs + duplicate_pairs:
            duplicate_prefix = (
                ""
                if training_video == test_video
                else f"{'/'.join(training_video)}, a duplicate of "
            )
            use = run.training_videos[training_video]
            message = f"it {use} {duplicate_prefix}the test video {'/'.join(test_video)}"
            if test_video in run.excluded_videos:
                result.add_note("overlap", run.path, f"{message}, which its scores exclude")
            elif training_video != test_video and all(
                datasets[member[0]].has_published_folds for member in (training_video, test_video)
            ):
                result.add_note("overlap", run.path, f"{message}, as in the published folds")
            else:
                result.add_problem("leak", run.path, message, _LEAK_FIX)


def _read_run_videos(
    workspace: Workspace,
    run: LoadedManifest,
    manifest: RunRecord,
    records: ManifestIndex,
    datasets: dict[str, StoredDataset],
) -> _RunVideos:
    def find_replaced_datasets(inputs: RunInputs) -> set[str]:
        return {
            name
            for name, digest in inputs["shards"].items()
            if name in datasets and datasets[name].digest != digest
        }

    uses = {"validated on": manifest["videos"]["val"], "trained on": manifest["videos"]["train"]}
    training_videos = {
        (dataset, video): use
        for use, videos_by_dataset in uses.items()
        for dataset, videos in videos_by_dataset.items()
        for video in videos
    }
    replaced = find_replaced_datasets(manifest["inputs"])
    fold_test_videos: set[VideoKey] = set()
    for dataset in (datasets.keys() - replaced) & {dataset for dataset, _ in training_videos}:
        with suppress(AvgazeError):
            names = datasets[dataset].list_split_videos(manifest["fold"], "test")
            fold_test_videos |= {(dataset, name) for name in names}
    scored: set[VideoKey] = set()
    excluded: set[VideoKey] = set()
    for record in records.values():
        if not (evaluation := record.manifest) or evaluation["kind"] != "evaluation":
            continue
        run_digest = record.parents.get(run.ref)
        if not run_digest or (run_digest != run.digest and run.is_intact):
            continue
        excluded |= {
            (overlap["dataset"], overlap["video"])
            for overlap in evaluation["seen_in_training"]
            if not overlap.get("scored")
        }
        replaced |= find_replaced_datasets(evaluation["inputs"])
        path = workspace.root / record.ref.directory / "videos.csv"
        scored |= {
            (row["dataset"], row["video"]) for row in read_csv_columns(path, ("dataset", "video"))
        }
    test_videos = fold_test_videos | scored | excluded
    return _RunVideos(run.ref.path, training_videos, test_videos, excluded - scored, replaced)


def _find_duplicate_pairs(
    runs: list[_RunVideos], datasets: dict[str, StoredDataset], result: VerificationResult
) -> list[DuplicatePair]:
    """Return the pairs of duplicate videos, in both orders.

    Pairs of videos that have the same role in every run are omitted.
    """
    videos = sorted({video for run in runs for video in (*run.training_videos, *run.test_videos)})
    roles_by_video = {
        video: tuple((video in run.training_videos, video in run.test_videos) for run in runs)
        for video in videos
        if video[0] in datasets and video[1] in datasets[video[0]].videos
    }
    unchecked_datasets = {dataset for dataset, _ in set(videos) - roles_by_video.keys()}
    try:
        pairs = find_stored_duplicates(datasets.values(), roles_by_video)
    except AvgazeError, OSError:
        pairs, unchecked_datasets = [], {dataset for dataset, _ in videos}
    for dataset in sorted(unchecked_datasets):
        result.add_note(
            "not checked", dataset, "not searched for duplicate videos: its shards are unavailable"
        )
    return sorted([*pairs, *((second, first) for first, second in pairs)])
