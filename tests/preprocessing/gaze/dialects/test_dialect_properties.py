"""A known recording, written in many random dialects, is read correctly or rejected."""

import random

import numpy as np
import pytest

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.gaze.alignment import align_gaze
from avgaze.preprocessing.media.timeline import Timeline
from tests.support.known_recording import (
    FRAME_COUNT,
    FRAME_MS,
    HEIGHT,
    VIDEOS,
    WIDTH,
    StudyDialect,
    create_recording,
    list_known_points,
    write_study,
)
from tests.support.labs import read_lab_gaze, write_files

pytestmark = pytest.mark.slow

SEEDS = range(80)
SEEDS_PER_TEST = 20
TIMELINE = Timeline(bounds_us=1000 * FRAME_MS * np.arange(FRAME_COUNT + 1), first_frame_us=0)


def read_points(directory, options):
    """Return the sorted (video, frame, x, y) that ingest would store, or the error."""
    try:
        study = read_lab_gaze(directory, VIDEOS, **options)
    except AvgazeError as error:
        return error
    points = []
    for video, rows in study.rows.items():
        aligned = align_gaze(rows, study.declaration.clock, TIMELINE, width=WIDTH, height=HEIGHT)
        for frame, _, x, y in aligned.points.rows():
            points.append((video, frame, round(x * WIDTH, 3), round(y * HEIGHT, 3)))
    return sorted(points)


def read_dialect(directory, seed):
    """Return the result for all files. Some seeds first check one file without the others."""
    rng = random.Random(seed)
    dialect = StudyDialect.from_rng(rng)
    files = write_study(create_recording(), dialect, rng)
    rng.shuffle(files)
    is_incremental, events = rng.random() < 0.3, []
    for count, (name, content, file_events) in enumerate(files, 1):
        write_files(directory, {name: content})
        events += file_events
        if (is_incremental and count == 1) or count == len(files):
            result = read_points(directory, dialect.options)
            if not isinstance(result, AvgazeError):
                assert result == list_known_points(events), f"seed {seed}: {dialect}"
    return result


@pytest.mark.parametrize("first_seed", SEEDS[::SEEDS_PER_TEST])
def test_random_dialect_gives_known_gaze_or_error(tmp_path, first_seed):
    seeds = range(first_seed, first_seed + SEEDS_PER_TEST)
    results = {seed: read_dialect(tmp_path / str(seed), seed) for seed in seeds}
    errors = {
        seed: str(result) for seed, result in results.items() if isinstance(result, AvgazeError)
    }
    assert len(errors) <= len(seeds) / 4, errors
