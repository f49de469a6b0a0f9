"""Exclusion of training and validation videos that duplicate a video in another role.

Ingest gives the duplicates within one dataset the same role. Datasets are ingested independently,
so duplicates across datasets are handled here, when an experiment combines them.
"""

from collections import defaultdict
from collections.abc import Mapping

from avgaze.artifacts.duplicate_records import format_duplicates, make_duplicate_records
from avgaze.artifacts.schemas import DuplicateRecord
from avgaze.core.errors import AvgazeError, format_list
from avgaze.core.progress import log_status
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.preprocessing.splits.duplicates import FALSE_MATCH_FIX, find_stored_duplicates
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.sampling import VideoClips


def select_videos_by_role(
    clip_dataset: ClipDataset, fold: int, required_by_role: Mapping[str, bool], label: str
) -> tuple[dict[str, list[VideoClips]], list[DuplicateRecord]]:
    """Return the clips of each role's videos, and a record of each excluded duplicate.

    `required_by_role` maps each role to whether an empty result is an error. `label` prefixes the
    status line.
    """
    excluded = _find_cross_role_duplicates(clip_dataset.datasets, fold)
    excluded_videos = {(record["dataset"], record["video"]) for record in excluded}
    videos = {}
    for role, is_required in required_by_role.items():
        candidates = clip_dataset.list_video_clips(fold, role, required=is_required)
        videos[role] = [
            video for video in candidates if (video.dataset, video.video) not in excluded_videos
        ]
        if is_required and not videos[role]:
            raise AvgazeError(
                f"fold {fold} of {format_list(clip_dataset.datasets)}",
                f"at least 1 video in the role `{role}` that has no duplicate in another role",
                f"only duplicates: {format_duplicates(excluded)}",
                "add videos, or give the duplicates the same role with `split` in params.yaml; "
                + FALSE_MATCH_FIX,
            )
    if excluded:
        log_status(
            f"{label}: excluded duplicates of videos in another role: {format_duplicates(excluded)}"
        )
    return videos, excluded


def _find_cross_role_duplicates(
    datasets: Mapping[str, StoredDataset], fold: int
) -> list[DuplicateRecord]:
    """Return the training and validation videos to exclude, as they duplicate one in another role.

    A test video takes priority over a validation video, and that over a training video. Videos of a
    dataset with published folds are never excluded, so a published training video displaces its
    validation duplicate.
    """
    if all(dataset.has_published_folds for dataset in datasets.values()):
        return []
    roles = {
        (name, video): role
        for role in ("train", "val", "test")
        for name, dataset in datasets.items()
        for video in dataset.list_split_videos(fold, role)
    }
    duplicates = defaultdict(list)
    for pair in find_stored_duplicates(datasets.values(), roles):
        for video, duplicate in (pair, pair[::-1]):
            if roles[video] != "test" and not datasets[video[0]].has_published_folds:
                duplicates[video].append(duplicate)
                break
    return make_duplicate_records(duplicates)
