"""Detection of duplicate videos within and across stored datasets."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from typing import NamedTuple, Self, TypedDict

import numpy as np

from avgaze.artifacts.code_dependencies import compute_code_digest
from avgaze.artifacts.task_cache import TaskCache
from avgaze.core.errors import AvgazeError
from avgaze.core.workspace import Workspace
from avgaze.filesystem.hashing import hash_json
from avgaze.preprocessing.media.fingerprint import FINGERPRINTS_FILE, Fingerprint
from avgaze.preprocessing.media.video_formats import is_video_file
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.preprocessing.splits.fingerprint_matching import match_fingerprints

VideoKey = tuple[str, str]  # (dataset, video)
DuplicatePair = tuple[VideoKey, VideoKey]
FALSE_MATCH_FIX = "if a match is wrong, list the pair under `split.not_copies` in params.yaml"


class VideoDigests(NamedTuple):
    """The digests by which two videos are identical."""

    file_sha256: str | None  # None unless the input is one video file.
    frames_sha256: str

    @classmethod
    def from_input(cls, file: str, inputs: Mapping[str, str], frames_sha256: str) -> Self:
        """Create the digests of the video in `file`. `inputs` maps each file to its SHA-256."""
        return cls(inputs[file] if is_video_file(file) else None, frames_sha256)


class _SearchResult(TypedDict):
    """A search of all videos of some datasets, which the task cache stores as JSON."""

    inputs: list[str]  # A digest for each dataset.
    pairs: Sequence[Sequence[Sequence[str]]]


def find_stored_duplicates(
    datasets: Iterable[StoredDataset], partitions: Mapping[VideoKey, Hashable] | None = None
) -> list[DuplicatePair]:
    """Return the pairs of duplicate videos in `datasets`.

    If `partitions` is given, only pairs of its videos in different partitions are returned, and
    each pair is in its order.
    """
    datasets_by_name = {dataset.name: dataset for dataset in datasets}
    if partitions is None:
        videos = [(name, video) for name, each in datasets_by_name.items() for video in each.videos]
        partitions = {video: video for video in videos}
    if len(set(partitions.values())) < 2:
        return []
    searched = [datasets_by_name[name] for name in sorted({name for name, _ in partitions})]
    videos, indices = list(partitions), {video: index for index, video in enumerate(partitions)}
    index_pairs = sorted(
        sorted((indices[first], indices[second]))
        for first, second in _search_with_cache(searched)
        if first in indices and second in indices and partitions[first] != partitions[second]
    )
    return _remove_exempt_pairs(
        [(videos[first], videos[second]) for first, second in index_pairs],
        {
            name: dataset.manifest["settings"]["split"]["not_copies"]
            for name, dataset in datasets_by_name.items()
        },
    )


def _search_with_cache(datasets: Sequence[StoredDataset]) -> list[DuplicatePair]:
    """Return all duplicates in `datasets`, and possibly those of further datasets.

    A match depends only on its two videos, so one search serves every fold, and every subset of
    its datasets.
    """
    inputs = list(map(_hash_search_inputs, datasets))
    workspace = Workspace.find_nearest(datasets[0].directory)
    cache = TaskCache.from_stage(workspace, "duplicates") if workspace else None
    results: list[_SearchResult] = []
    with suppress(OSError):
        results = cache.read_results() if cache else []
    for result in results:
        if set(inputs) <= set(result["inputs"]):
            return [((a[0], a[1]), (b[0], b[1])) for a, b in result["pairs"]]
    videos = {(each.name, video): each for each in datasets for video in each.videos}
    pairs = find_duplicates(
        {key: dataset.read_fingerprint(key[1]) for key, dataset in videos.items()},
        {key: _get_video_digests(dataset, key[1]) for key, dataset in videos.items()},
        not_copies={},
    )
    if cache:
        with suppress(AvgazeError, OSError):  # The disk is full or read-only.
            cache.get_or_compute(inputs, lambda _: _SearchResult(inputs=inputs, pairs=pairs))
    return pairs


def _hash_search_inputs(dataset: StoredDataset) -> str:
    dataset.open_video_table(FINGERPRINTS_FILE)  # A cache hit must not hide a corrupt file.
    return hash_json(
        {
            "dataset": dataset.name,
            "fingerprints": dataset.manifest["outputs"][FINGERPRINTS_FILE],
            "videos": {video: _get_video_digests(dataset, video) for video in dataset.videos},
            "code": compute_code_digest(__name__),
            "numpy": np.__version__,
        }
    )


def _get_video_digests(dataset: StoredDataset, video: str) -> VideoDigests:
    file, inputs = dataset.manifest["video_files"][video], dataset.manifest["inputs"]
    return VideoDigests.from_input(file, inputs, dataset.videos[video].frames_sha256)


def find_duplicates(
    fingerprints: Mapping[VideoKey, Fingerprint],
    digests: Mapping[VideoKey, VideoDigests],
    not_copies: Mapping[str, Sequence[Sequence[str]]],
) -> list[DuplicatePair]:
    """Return the pairs of videos whose fingerprints match or whose digests are equal.

    `not_copies` maps each dataset to its setting of that name, whose groups are exempt. The setting
    names another dataset's video as `dataset/video`.
    """
    pairs = [*match_fingerprints(fingerprints), *_find_identical_pairs(fingerprints, digests)]
    return _remove_exempt_pairs(dict.fromkeys(pairs), not_copies)


def _remove_exempt_pairs(
    pairs: Iterable[DuplicatePair], not_copies: Mapping[str, Sequence[Sequence[str]]]
) -> list[DuplicatePair]:
    exempt_groups = [
        {alias for name in names for alias in (name, f"{dataset}/{name}")}
        for dataset, lists in not_copies.items()
        for names in lists
    ]
    return [
        pair
        for pair in pairs
        if not any(names.issuperset(map("/".join, pair)) for names in exempt_groups)
    ]


def _find_identical_pairs(
    fingerprints: Mapping[VideoKey, Fingerprint], digests: Mapping[VideoKey, VideoDigests]
) -> Iterator[DuplicatePair]:
    """Yield pairs with equal file or frame digests, which fingerprints miss in sparse videos."""
    groups: defaultdict[str, list[VideoKey]] = defaultdict(list)
    for video, fingerprint in fingerprints.items():
        file_sha256, frames_sha256 = digests[video]
        if file_sha256:
            groups[file_sha256].append(video)
        # Blank videos in different files are distinct stimuli that differ in their audio.
        if np.ptp(fingerprint) or not file_sha256:
            groups[frames_sha256].append(video)
    for videos in groups.values():
        yield from combinations(videos, 2)
