"""Matching of fingerprints to find videos with the same content.

Two takes in one studio look alike, and so do two title cards, so a match requires both similar
appearance and similar change over time. Hashing selects the segments of two videos that may match.
A few probe samples of the shorter video's segment are then searched for in the other segment, and
only the seconds around a hit are compared in full.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cmp_to_key, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from avgaze.preprocessing.media.fingerprint import SAMPLES_PER_S, THUMBNAIL_SIDE, Fingerprint
from avgaze.preprocessing.splits.candidate_pairs import Indices, find_candidate_pairs

_LAG = 3  # Number of samples over which a change is computed.
_MIN_CHANGE = 14  # Vector norm in gray levels. Compression noise stays below it.
_MIN_CONTRAST = 32  # Vector norm in gray levels. A thumbnail below it is blank.
_MIN_APPEARANCE_COSINE, _MIN_CHANGE_COSINE, _MIN_STILL_COSINE = 0.75, 0.8, 0.995
# Means of the downsampled appearance and change cosines. Hashing finds only some of the similar
# keys, so its threshold is lower.
_MIN_HIT_COSINE, _MIN_CANDIDATE_COSINE = 0.83, 0.75
_MIN_HASHED_SAMPLES = 16  # Hashing could miss a video with fewer moving samples.
_SEGMENT_LENGTH, _SEGMENT_PADDING = 128, 32  # In moving samples.
_APPEARANCE_SIDE, _CHANGE_SIDE = 4, 8
# Unrelated videos often look alike, but seldom change alike.
_HASH_WEIGHTS = np.repeat([1, 2], [_APPEARANCE_SIDE**2, _CHANGE_SIDE**2])
_WINDOW_RADIUS = 2 * SAMPLES_PER_S  # Samples compared on each side of a hit.
_MIN_MATCHING_FRACTION = 0.6  # Of the moving samples in the window.
# A duplicate shares this fraction of the shorter video's moving samples, or this many samples.
_MIN_OVERLAP_FRACTION, _MIN_OVERLAP_SAMPLES = 1 / 3, 10 * SAMPLES_PER_S
_MIN_PROBES = 8
_PROBE_BLOCK_SIZE, _KEY_BLOCK_SIZE = 1024, 512
# Keys are integer vectors of about this norm, so that dot products are exact on any machine.
_KEY_NORM = 1024

Vectors = NDArray[np.float32]


class _SearchKeys(NamedTuple):
    """Search vectors with their video and sample indices, sorted by video."""

    vectors: NDArray[np.int16]
    videos: Indices
    samples: Indices

    def select_rows(self, rows: Indices | NDArray[np.bool_] | slice) -> "_SearchKeys":
        return _SearchKeys._make(column[rows] for column in self)


def match_fingerprints[Name: Hashable](
    fingerprints: Mapping[Name, Fingerprint],
) -> list[tuple[Name, Name]]:
    """Return the pairs of names whose fingerprints match, in the order of `fingerprints`.

    Whether two videos match does not depend on any other video.
    """
    input_indices = {name: index for index, name in enumerate(fingerprints)}
    names = sorted(
        input_indices,
        key=lambda name: (len(fingerprints[name]), _compare_bytes(fingerprints[name])),
    )
    sorted_fingerprints = [fingerprints[name] for name in names]
    keys, motions = _build_search_keys(sorted_fingerprints)
    matches = {
        *_match_moving_videos(sorted_fingerprints, keys),
        *_match_still_videos(sorted_fingerprints, motions),
    }
    index_pairs = sorted(
        sorted((input_indices[names[a]], input_indices[names[b]])) for a, b in matches
    )
    input_names = list(input_indices)
    return [(input_names[a], input_names[b]) for a, b in index_pairs]


@cmp_to_key
def _compare_bytes(a: Fingerprint, b: Fingerprint) -> int:
    """Order two fingerprints by their bytes, without keeping a copy of each as a sort key."""
    return (a.tobytes() > b.tobytes()) - (a.tobytes() < b.tobytes())


def _match_moving_videos(
    fingerprints: Sequence[Fingerprint], keys: _SearchKeys
) -> Iterator[tuple[int, int]]:
    if not len(keys.videos):
        return
    hits = defaultdict(set)
    for probes, targets in _plan_searches(keys):
        for short, long, sample, matched_sample in _search_keys(probes, targets):
            hits[short, long].add((sample, matched_sample))

    @lru_cache(maxsize=64)
    def get_levels(video: int) -> Vectors:
        return _compute_levels(fingerprints[video])

    for (short, long), pair_hits in hits.items():
        moving = keys.samples[slice(*np.searchsorted(keys.videos, [short, short + 1]))]
        min_overlap = min(_MIN_OVERLAP_FRACTION * len(moving), _MIN_OVERLAP_SAMPLES)
        if len(pair_hits) * (2 * _WINDOW_RADIUS + 1) >= min_overlap and _is_duplicate(
            get_levels(short), get_levels(long), moving, pair_hits, min_overlap
        ):
            yield short, long


def _plan_searches(keys: _SearchKeys) -> Iterator[tuple[_SearchKeys, _SearchKeys]]:
    """Yield probes, with the keys in which to search for them."""
    sample_counts = np.bincount(keys.videos)
    video_lengths = sample_counts[keys.videos]
    offsets = np.arange(len(keys.videos)) - (sample_counts.cumsum() - sample_counts)[keys.videos]
    steps = np.clip(video_lengths // _MIN_PROBES, 1, _WINDOW_RADIUS)
    is_probe, is_sparse = offsets % steps == steps // 2, video_lengths < _MIN_HASHED_SAMPLES
    # A video with few moving samples is compared with all others, which is cheap.
    yield keys.select_rows(is_probe & is_sparse), keys
    yield keys.select_rows(is_probe), keys.select_rows(is_sparse)

    is_segment_start = offsets % _SEGMENT_LENGTH == 0
    padded_segments = [
        np.arange(
            row - min(offsets[row], _SEGMENT_PADDING),
            row + min(video_lengths[row] - offsets[row], _SEGMENT_LENGTH + _SEGMENT_PADDING),
        )
        for row in np.flatnonzero(is_segment_start)
    ]
    segment_probes = [rows[is_probe[rows]] for rows in padded_segments]
    segments, min_score = is_segment_start.cumsum() - 1, 2 * _MIN_CANDIDATE_COSINE * _KEY_NORM**2
    probe_rows = defaultdict(list)
    for source, target in find_candidate_pairs(
        keys.vectors, keys.videos, segments, _HASH_WEIGHTS, min_score
    ):
        probe_rows[target].append(segment_probes[source])
    for target, rows in probe_rows.items():
        probes = keys.select_rows(np.unique(np.concatenate(rows)))
        yield probes, keys.select_rows(padded_segments[target])


def _match_still_videos(
    fingerprints: Sequence[Fingerprint], motions: Sequence[Vectors]
) -> Iterator[tuple[int, int]]:
    """Yield matches among videos with too little motion to compare, by mean image alone."""
    videos = [
        video for video, motion in enumerate(motions) if motion.max(initial=0) < 2 * _MIN_CHANGE
    ]
    if not videos:
        return
    is_still = np.array([(motions[video] >= _MIN_CHANGE).sum() < SAMPLES_PER_S for video in videos])
    mean_images = np.array([_compute_levels(fingerprints[video]).mean(axis=0) for video in videos])
    keys = np.rint(_normalize_vectors(mean_images).astype(float) * _KEY_NORM**2)
    for index in np.flatnonzero(is_still & (_compute_norms(mean_images) >= _MIN_CONTRAST)).tolist():
        video, is_match = videos[index], keys @ keys[index] >= _MIN_STILL_COSINE * _KEY_NORM**4
        for match in np.compress(is_match, videos).tolist():
            if match != video:
                yield min(video, match), max(video, match)


def _compute_levels(fingerprint: Fingerprint) -> Vectors:
    """Return (sample, pixel) gray levels, with each thumbnail's mean brightness subtracted.

    The gray levels are smoothed over time, because a trimmed duplicate's samples fall between the
    original's.
    """
    gray_levels = fingerprint.reshape(len(fingerprint), -1).astype(np.float32)
    gray_levels = np.concatenate([gray_levels[:1], gray_levels, gray_levels[-1:]])
    blurred = (gray_levels[:-2] + 2 * gray_levels[1:-1] + gray_levels[2:]) / 4
    return np.asarray(blurred - blurred.mean(axis=1, keepdims=True))


def _compute_change(before: Vectors, after: Vectors) -> Vectors:
    """Return the difference of two thumbnails at equal contrast, so that a fade is no change."""
    contrast = np.minimum(_compute_norms(before), _compute_norms(after))[..., None]
    return np.asarray(contrast * (_normalize_vectors(after) - _normalize_vectors(before)))


def _compute_lagged_changes(gray_levels: Vectors) -> Vectors:
    return _compute_change(gray_levels[:-_LAG], gray_levels[_LAG:])


def _compute_appearance(gray_levels: Vectors) -> Vectors:
    """Return unit vectors of `gray_levels`, clipped so that a bright logo cannot dominate."""
    middle = gray_levels.shape[-1] // 2  # `np.median` is several times slower than a sort.
    medians = np.sort(gray_levels)[..., middle - 1 : middle + 1].mean(axis=-1, keepdims=True)
    centered = gray_levels - medians
    bound = np.abs(centered).mean(axis=-1, keepdims=True)
    clipped = np.clip(centered, -bound, bound)
    return _normalize_vectors(clipped - clipped.mean(axis=-1, keepdims=True))


def _compute_norms(vectors: Vectors) -> Vectors:
    return np.asarray(np.sqrt(np.square(vectors).sum(axis=-1)))


def _normalize_vectors(vectors: Vectors) -> Vectors:
    return np.asarray(vectors / np.maximum(_compute_norms(vectors), 1e-6)[..., None])


def _downsample_vectors(vectors: Vectors, side: int) -> Vectors:
    step = THUMBNAIL_SIDE // side
    rows = vectors.reshape(-1, side, step, THUMBNAIL_SIDE).sum(axis=2)
    cells = np.sum([rows[..., offset::step] for offset in range(step)], axis=0)
    return _normalize_vectors(cells.reshape(-1, side**2))


def _build_search_keys(fingerprints: Sequence[Fingerprint]) -> tuple[_SearchKeys, list[Vectors]]:
    """Return the keys of all moving samples, and each video's amount of change at each sample."""
    # Preallocated for every sample, because unused pages cost no memory and a copy would.
    vectors = np.empty((sum(map(len, fingerprints)), len(_HASH_WEIGHTS)), np.int16)
    videos, samples = np.empty((2, len(vectors)), np.intp)
    motions, end = [], 0
    for video, fingerprint in enumerate(fingerprints):
        gray_levels = _compute_levels(fingerprint)
        changes = _compute_lagged_changes(gray_levels)
        motions.append(_compute_norms(changes))
        moving = np.flatnonzero(motions[-1] >= _MIN_CHANGE)
        appearance = _downsample_vectors(_compute_appearance(gray_levels[moving]), _APPEARANCE_SIDE)
        key = np.hstack([appearance, _downsample_vectors(changes[moving], _CHANGE_SIDE)])
        rows = slice(end, end := end + len(moving))
        vectors[rows], videos[rows], samples[rows] = np.rint(key * _KEY_NORM), video, moving
    return _SearchKeys(vectors, videos, samples).select_rows(slice(end)), motions


def _search_keys(probes: _SearchKeys, keys: _SearchKeys) -> Iterator[list[int]]:
    """Yield each probe's best hit in each longer video, as two video and two sample indices."""
    min_score = 2 * _MIN_HIT_COSINE * _KEY_NORM**2
    for start in range(0, len(probes.videos), _PROBE_BLOCK_SIZE):
        block, candidates = probes.vectors[start : start + _PROBE_BLOCK_SIZE].astype(np.float32), []
        first_longer_key = np.searchsorted(keys.videos, probes.videos[start], side="right")
        for first in range(first_longer_key, len(keys.videos), _KEY_BLOCK_SIZE):
            scores = block @ keys.vectors[first : first + _KEY_BLOCK_SIZE].astype(np.float32).T
            rows = np.flatnonzero(scores.max(axis=1) >= min_score)
            row, column = np.nonzero(scores[rows] >= min_score)
            candidates.append((start + rows[row], first + column, scores[rows[row], column]))
        if not candidates:
            continue
        probe, key, score = map(np.concatenate, zip(*candidates, strict=True))
        best_first = np.argsort(-score, kind="stable")
        probe, key = probe[best_first], key[best_first]
        best = np.unique(probe * (keys.videos[-1] + 1) + keys.videos[key], return_index=True)[1]
        probe, key = probe[best], key[best]
        hits = [probes.videos[probe], keys.videos[key], probes.samples[probe], keys.samples[key]]
        yield from np.column_stack(hits)[hits[0] < hits[1]].tolist()


def _is_duplicate(
    short: Vectors, long: Vectors, moving: Indices, hits: set[tuple[int, int]], min_overlap: float
) -> bool:
    shared: set[int] = set()
    for sample, matched_sample in hits:
        window = moving[
            slice(*np.searchsorted(moving, [sample - _WINDOW_RADIUS, sample + _WINDOW_RADIUS + 1]))
        ]
        shared.update(_find_matching_samples(short, long, window, matched_sample - sample).tolist())
        if len(shared) >= min_overlap:
            return True
    return False


def _find_matching_samples(short: Vectors, long: Vectors, samples: Indices, offset: int) -> Indices:
    """Return the `samples` of `short` that match `long` at `offset`; empty unless most match."""
    samples = samples[(samples + offset >= 0) & (samples + offset + _LAG < len(long))]

    def interpolate_levels(indices: Indices) -> Vectors:
        # At offsets of -0.5, 0 and +0.5 samples.
        neighbors = np.clip(indices + np.array([[-1], [0], [1]]), 0, len(long) - 1)
        return np.asarray((long[indices] + long[neighbors]) / 2)

    before = interpolate_levels(samples + offset)
    after = interpolate_levels(samples + offset + _LAG)
    short_change = _normalize_vectors(_compute_change(short[samples], short[samples + _LAG]))
    short_appearance = _compute_appearance(short[samples])
    appearance_cosine = (short_appearance * _compute_appearance(before)).sum(axis=-1)
    change_cosine = (
        _normalize_vectors(short_change) * _normalize_vectors(_compute_change(before, after))
    ).sum(axis=-1)
    is_match = (appearance_cosine >= _MIN_APPEARANCE_COSINE) & (change_cosine >= _MIN_CHANGE_COSINE)
    best = is_match[is_match.sum(axis=1).argmax()]
    return np.asarray(samples[best & (best.sum() >= _MIN_MATCHING_FRACTION * len(samples))])
