"""Assignment of videos to the train, val and test roles of each fold."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial

from avgaze.config.dataset import SplitSettings
from avgaze.config.declaration import PublishedFolds
from avgaze.core.errors import AvgazeError, format_list, make_unknown_name_error
from avgaze.filesystem.hashing import hash_json

ROLES = ("train", "val", "test")

Folds = dict[int, dict[str, list[str]]]  # By fold, the sorted videos of `train` and of `test`.
RoleRows = list[tuple[str, int, str]]
VideoNamePairs = Sequence[tuple[str, str]]


def assign_roles(
    videos: Iterable[str], split: SplitSettings, look_alikes: Sequence[Sequence[str]]
) -> RoleRows:
    """Return a (video, fold, role) row for each of `videos` in each fold.

    A role depends only on a hash of the seed and one video name, so adding a video does not move
    any other. A group of `look_alikes` shares one hash, and takes the role of any member that
    `split.test` or `split.val` lists.
    """
    hash_to_fraction = partial(_hash_to_fraction, split.seed)

    def choose_role(group: Sequence[str], fold: int) -> str:
        if split.test is None and int(hash_to_fraction("test", group[0]) * split.folds) + 1 == fold:
            return "test"
        if not set(group).isdisjoint(split.test or ()):
            return "test"
        if split.val is None:
            return "val" if hash_to_fraction("val", fold, group[0]) < split.val_share else "train"
        return "train" if set(group).isdisjoint(split.val) else "val"

    groups = _build_groups(look_alikes)
    folds = range(1, split.count_folds(None) + 1)
    return [
        (video, fold, choose_role(groups.get(video, [video]), fold))
        for video in sorted(videos)
        for fold in folds
    ]


def assign_published_roles(
    videos: Iterable[str], folds: Folds, split: SplitSettings, look_alikes: Sequence[Sequence[str]]
) -> RoleRows:
    """Return (video, fold, role) rows for published `folds`, taking val from each train list.

    Validation videos are sampled from the complete list, so selecting a subset of `videos` does not
    move any of them.
    """
    groups = _build_groups(look_alikes)
    roles: dict[tuple[str, int], str] = {}
    for fold, members in folds.items():
        train = members["train"]
        val_count = max(round(split.val_share * len(train)), 1) if split.val_share else 0
        val: set[str] = set()
        for video in sorted(train, key=partial(_hash_to_fraction, split.seed, "val")):
            candidate = val | set(groups.get(video, [video])).intersection(train)
            if len(val) < val_count and len(candidate) < len(train):
                val = candidate
        for role, names in (("train", train), ("val", val), ("test", members["test"])):
            roles |= {(video, fold): role for video in names}
    return [
        (name, fold_number, roles[name, fold_number])
        for name in sorted(videos)
        for fold_number in folds
        if (name, fold_number) in roles
    ]


def expand_declared_folds(published: PublishedFolds) -> Folds:
    """Return the train and test videos of each fold in `published`."""
    return {fold: published.get_split(fold) for fold in range(1, len(published.test) + 1)}


def find_fold_anomalies(folds: Folds) -> list[str]:
    """Describe how `folds` deviate from testing each video exactly once."""
    if all(members == folds[1] for members in folds.values()):
        return [f"all {len(folds)} folds are the same split"] if len(folds) > 1 else []
    videos = {video for members in folds.values() for names in members.values() for video in names}
    test_counts = Counter(video for members in folds.values() for video in members["test"])
    anomalies = {
        "tested more than once": {video for video, count in test_counts.items() if count > 1},
        "never tested": videos - test_counts.keys(),
    }
    for fold, members in folds.items():
        anomalies[f"in neither list of fold {fold}"] = videos.difference(*members.values())
    return [f"{label}: {format_list(sorted(names))}" for label, names in anomalies.items() if names]


def find_role_overlaps(roles: RoleRows, duplicates: VideoNamePairs) -> list[str]:
    """Describe each fold in which a pair of `duplicates` has two different roles."""
    role_by_video_fold = {(video, fold): role for video, fold, role in roles}
    overlaps_by_fold = defaultdict(list)
    for fold in sorted({fold for _, fold in role_by_video_fold}):
        for pair in duplicates:
            pair_roles = [role_by_video_fold.get((video, fold)) for video in pair]
            if all(pair_roles) and pair_roles[0] != pair_roles[1]:
                overlaps_by_fold[fold].append(
                    f"{pair[0]} ({pair_roles[0]}) = {pair[1]} ({pair_roles[1]})"
                )
    return [
        f"duplicate videos in different roles of fold {fold_number}: {format_list(descriptions)}"
        for fold_number, descriptions in overlaps_by_fold.items()
    ]


def merge_duplicate_groups(
    look_alikes: Sequence[Sequence[str]],
    duplicates: VideoNamePairs,
    videos_by_precedence: Sequence[str],
) -> list[list[str]]:
    """Merge `look_alikes` and `duplicates` into groups of videos that must share a role.

    Each group starts with the video whose hash decides its role: the first member of the earliest
    declared group, or else the first in `videos_by_precedence`.
    """
    declared = _build_groups(look_alikes)
    order = dict.fromkeys(
        [*(name for group in declared.values() for name in group), *videos_by_precedence]
    )
    rank = {video: index for index, video in enumerate(order)}
    groups = {group[0]: group for group in _build_groups([*look_alikes, *duplicates]).values()}
    return [sorted(group, key=rank.__getitem__) for group in groups.values()]


def _hash_to_fraction(seed: int, *key_parts: object) -> float:
    return int(hash_json([seed, *key_parts])[:13], 16) / 16**13


def validate_split_lists(
    subject: str,
    split: SplitSettings,
    known_videos: Collection[str],
    look_alikes: Sequence[Sequence[str]],
) -> None:
    """Raise if `split` or `look_alikes` names an unknown video, or gives one group two roles."""
    # A name with a slash refers to another dataset's video.
    exempt_videos = (video for videos in split.not_copies for video in videos if "/" not in video)
    for video in (
        *(split.test or ()),
        *(split.val or ()),
        *_build_groups(look_alikes),
        *exempt_videos,
    ):
        if video not in known_videos:
            raise make_unknown_name_error(subject, "video", video, sorted(known_videos))
    validate_group_roles(subject, split, look_alikes)


def validate_group_roles(
    subject: str,
    split: SplitSettings,
    look_alikes: Sequence[Sequence[str]],
    duplicates: VideoNamePairs = (),
) -> None:
    """Raise if one group of `look_alikes` has videos in both `split.val` and `split.test`.

    `duplicates` are the detected pairs, which the error message lists.
    """
    groups = _build_groups(look_alikes)
    for video in split.val or ():
        group = groups.get(video, [video])
        if test_videos := set(group) & set(split.test or ()):
            actual = f"{video} in `val` and {format_list(sorted(test_videos))} in `test`"
            fix = "remove the video from one of the two lists"
            if matches := [" = ".join(pair) for pair in duplicates if pair[0] in group]:
                actual += f"; detected duplicates: {format_list(matches)}"
                fix += "; or, if a match is wrong, list the pair under `not_copies`"
            raise AvgazeError(subject, "a video and its duplicates in one role", actual, fix)


def _build_groups(look_alikes: Sequence[Sequence[str]]) -> dict[str, list[str]]:
    """Map each video to its group, in order of first mention. Overlapping lists are merged."""
    groups: dict[str, list[str]] = {}
    for names in look_alikes:
        if len(names) == 2 and groups.get(names[0], 0) is groups.get(names[1]):
            continue  # Most pairs of a large group are already merged.
        group = list(
            dict.fromkeys(member for video in names for member in groups.get(video, [video]))
        )
        groups |= dict.fromkeys(group, group)
    return groups
