"""Detection of test videos whose content a run was trained or validated on."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from avgaze.artifacts.duplicate_records import format_duplicates, make_duplicate_records
from avgaze.artifacts.schemas import DuplicateRecord, RunManifest
from avgaze.core.errors import AvgazeError, format_list
from avgaze.core.workspace import Workspace
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.preprocessing.shards.remote_storage import open_storage
from avgaze.preprocessing.splits.duplicates import FALSE_MATCH_FIX, VideoKey, find_stored_duplicates
from avgaze.training.scoring.protocols import VideoScorer


def list_training_videos(run_manifest: RunManifest) -> list[VideoKey]:
    """Return the videos that the run was trained or validated on."""
    roles = run_manifest["videos"]["train"], run_manifest["videos"]["val"]
    return [(dataset, video) for role in roles for dataset in role for video in role[dataset]]


def find_leaked_videos(
    workspace: Workspace,
    run_directory: Path,
    run_manifest: RunManifest,
    scorers: Sequence[VideoScorer],
    whole_datasets: Collection[str],
) -> list[DuplicateRecord]:
    """Return a record of each video of `scorers` that duplicates a training or validation video.

    A record's `scored` is false if the video must be excluded. `whole_datasets` are the datasets
    whose videos are all scored, regardless of the fold.
    """
    training_videos = list_training_videos(run_manifest)
    all_test_videos = {scorer.video_key for scorer in scorers}
    # DVC would train again first, but this stage can also be run by hand after the data changed.
    if leaked := [video for _, video in sorted(all_test_videos.intersection(training_videos))]:
        expected = "a run that was not trained or validated on the test videos"
        actual = f"it trained or validated on {format_list(leaked)}"
        raise AvgazeError(run_directory, expected, actual, "train the run again")
    datasets = {scorer.dataset.name: scorer.dataset for scorer in scorers}
    for name in sorted({name for name, _ in training_videos} - datasets.keys()):
        datasets[name] = StoredDataset(workspace.get_shard_directory(name), open_storage)
    missing = [
        (name, video) for name, video in training_videos if video not in datasets[name].videos
    ]
    if missing:
        expected = "the run's training and validation videos, to compare the test videos with"
        actual = f"the shards lack {format_list(map('/'.join, missing))}"
        raise AvgazeError(run_directory, expected, actual, "train the run again")
    test_videos = [scorer.video_key for scorer in scorers if scorer.frames]
    fold_test_videos = [video for video in test_videos if video[0] not in whole_datasets]
    records = find_duplicated_test_videos(datasets, training_videos, test_videos, fold_test_videos)
    if get_excluded_videos(records).issuperset(test_videos):
        raise AvgazeError(
            run_directory,
            "at least 1 test video that duplicates no training or validation video",
            f"only duplicates: {format_duplicates(records)}",
            f"test on other videos, or train without these; {FALSE_MATCH_FIX}",
        )
    return records


def find_duplicated_test_videos(
    datasets: Mapping[str, StoredDataset],
    training_videos: Iterable[VideoKey],
    test_videos: Iterable[VideoKey],
    fold_test_videos: Collection[VideoKey],
) -> list[DuplicateRecord]:
    """Return a record of each of `test_videos` that duplicates one of `training_videos`.

    A video is still `scored` if it is in `fold_test_videos`, and it and all its duplicates have
    published folds.
    """
    groups = dict.fromkeys(training_videos, "seen") | dict.fromkeys(test_videos, "tested")
    duplicates = defaultdict(list)
    for duplicate, video in find_stored_duplicates(datasets.values(), groups):
        duplicates[video].append(duplicate)
    records = make_duplicate_records(duplicates)
    for record in records:
        video = record["dataset"], record["video"]
        record["scored"] = video in fold_test_videos and all(
            datasets[name].has_published_folds for name, _ in (video, *duplicates[video])
        )
    return records


def get_excluded_videos(records: Iterable[DuplicateRecord]) -> set[VideoKey]:
    """Return the videos in `records` that must not be scored."""
    return {(record["dataset"], record["video"]) for record in records if not record["scored"]}


def exclude_leaked_videos(
    scorers: Iterable[VideoScorer], records: Iterable[DuplicateRecord]
) -> list[VideoScorer]:
    """Return `scorers`, with one that scores no frame for each video that `records` excludes."""
    excluded = get_excluded_videos(records)
    return [
        scorer.copy_without_frames("seen_in_training") if scorer.video_key in excluded else scorer
        for scorer in scorers
    ]
