"""Locality-sensitive hashing, which finds the segments of videos that have a similar search key.

A hash is the signs of a key's projections on fixed random directions, so similar keys often have
equal hashes. Nothing is fitted to the data, and no bucket is truncated. Whether two segments are a
candidate pair therefore depends on no other segment.
"""

import hashlib
from collections.abc import Iterator
from itertools import count

import numpy as np
from numpy.typing import NDArray

# Unrelated keys of real videos collide in one table with a probability of about 6e-7.
_TABLE_COUNT, _HASH_BYTES = 32, 3
_TABLES_PER_PASS = 8  # Bounds the memory of the hashes.
_BLOCK_SIZE = 2048  # Rows that fit in the CPU's cache.
_SEED = b"avgaze"

Indices = NDArray[np.intp]


def find_candidate_pairs(
    keys: NDArray[np.int16], videos: Indices, segments: Indices, weights: Indices, min_score: float
) -> set[tuple[int, int]]:
    """Return the pairs of segments of different videos that have colliding, similar keys.

    `videos` and `segments` label the rows of `keys`. Both ascend, and so does each pair. `weights`
    scales the columns for hashing. Similar keys have a dot product of at least `min_score`.
    """
    pairs: set[tuple[int, int]] = set()
    for hashes in _iter_hash_tables(keys, weights):
        for rows in _iter_collisions(hashes, segments):
            rows_across_videos = rows[:, videos[rows[0]] != videos[rows[1]]]
            scores = np.einsum("ij,ij->i", *keys[rows_across_videos], dtype=np.int32)
            first, second = segments[rows_across_videos[:, scores >= min_score]].tolist()
            pairs.update(zip(first, second, strict=True))
    return pairs


def _iter_hash_tables(keys: NDArray[np.int16], weights: Indices) -> Iterator[NDArray[np.int64]]:
    """Yield the hash of each key, for each table."""
    # NumPy's random streams can change between versions. Integers keep the projections exact.
    random_bytes = hashlib.shake_128(_SEED).digest(_TABLE_COUNT * 8 * _HASH_BYTES * len(weights))
    directions = np.frombuffer(random_bytes, np.int8).reshape(-1, len(weights)) * weights
    for group in np.split(directions.astype(np.float32), _TABLE_COUNT // _TABLES_PER_PASS):
        signs = [
            np.packbits(keys[start : start + _BLOCK_SIZE].astype(np.float32) @ group.T > 0)
            for start in range(0, len(keys), _BLOCK_SIZE)
        ]
        hash_bytes = np.concatenate(signs).reshape(len(keys), _TABLES_PER_PASS, _HASH_BYTES)
        for table in range(_TABLES_PER_PASS):
            yield hash_bytes[:, table] @ 256 ** np.arange(_HASH_BYTES)


def _iter_collisions(hashes: NDArray[np.int64], segments: Indices) -> Iterator[Indices]:
    """Yield (2, n) blocks of the pairs of rows that have equal `hashes` in different `segments`."""
    entries = np.sort(hashes << 32 | np.arange(len(hashes)))  # Much faster than a stable argsort.
    hashes, rows = entries >> 32, entries & (2**32 - 1)
    # One row stands for its segment in a bucket, so that repetitive motion has few collisions.
    is_first = (np.diff(hashes, prepend=-1) != 0) | (np.diff(segments[rows], prepend=-1) != 0)
    hashes, rows = np.append(hashes[is_first], -1), rows[is_first]
    indices = np.arange(len(rows))
    for distance in count(1):
        indices = indices[hashes[indices] == hashes[indices + distance]]
        if not len(indices):
            return
        for start in range(0, len(indices), _BLOCK_SIZE):
            block = indices[start : start + _BLOCK_SIZE]
            yield rows[np.stack([block, block + distance])]
