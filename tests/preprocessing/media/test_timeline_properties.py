"""Alignment of audio and gaze to a timeline, compared with naive reference implementations."""

from collections import Counter
from fractions import Fraction
from unittest.mock import patch

import numpy as np
import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from avgaze.preprocessing.gaze.alignment import align_gaze
from avgaze.preprocessing.media.timeline import Timeline, align_audio

timelines = st.builds(
    lambda first_us, steps_us: Timeline(first_us, np.cumsum([0, *steps_us])),
    st.integers(-100_000, 2_000_000),
    st.lists(st.integers(4000, 120_000), min_size=1, max_size=30),
)


def add_missing_values(values):
    return st.one_of(values, st.sampled_from([None, float("nan"), float("inf")]))


def make_gaze_rows(*rows):
    columns = dict.fromkeys(["time_ms", "duration_ms", "x", "y"], float)
    return pl.DataFrame(rows, schema={"observer": str, **columns}, orient="row")


def align_rows(rows, timeline, clock="picture"):
    return align_gaze(rows, clock, timeline, width=200, height=100)[:2]


@given(timelines)
def test_sample_bounds_do_not_drift(timeline):
    for time_us, sample in zip(timeline.bounds_us, timeline.sample_bounds, strict=True):
        assert abs(Fraction(int(time_us) * 22_050, 10**6) - int(sample)) <= Fraction(1, 2)


@given(timelines, st.integers(-30_000, 60_000), st.lists(st.integers(0, 5000), max_size=3))
def test_align_audio_positions_or_counts_each_sample(timeline, start, gaps):
    steps = np.zeros(10 * (len(gaps) + 1), int)
    steps[10::10] = [gap + 100 for gap in gaps]
    lengths = np.full(len(steps), 512)
    times = start + np.cumsum(steps) + 512 * np.arange(len(steps))
    decoded = np.arange(1, lengths.sum() + 1).astype(np.int16)
    total = int(timeline.sample_bounds[-1])

    audio = align_audio(decoded, times, lengths, timeline)

    zero = int(Fraction(timeline.first_frame_us * 22_050, 10**6) + Fraction(1, 2) + 10**6) - 10**6
    positions = (times[:, None] - zero + np.arange(512)).ravel()
    inside = (positions >= 0) & (positions < total)
    expected = np.zeros(total, np.int16)
    expected[positions[inside]] = decoded[inside]
    np.testing.assert_array_equal(audio.read_samples(0, total), expected)
    by_kind = Counter()
    for reason, count in audio.counts.items():
        by_kind[reason.split("_")[0]] += count
    assert (by_kind["dropped"], by_kind["padded"]) == ((~inside).sum(), total - inside.sum())


def test_align_audio_ignores_timestamp_jitter():
    decoded, lengths = np.arange(1, 20 * 512 + 1).astype(np.int16), np.full(20, 512)
    times = 512 * np.arange(20) + np.tile([0, 11, -11, 200, 0], 4)
    audio = align_audio(decoded, times, lengths, Timeline(0, np.array([0, 10**6])))
    np.testing.assert_array_equal(audio.read_samples(0, len(decoded)), decoded)


@given(timelines, st.integers(-500, 4000), st.integers(0, 900), st.booleans())
def test_align_gaze_assigns_fixation_to_overlapping_frames(timeline, onset, length, on_container):
    clock = "container" if on_container else "picture"
    points, _ = align_rows(make_gaze_rows(("a", onset, length, 50, 25)), timeline, clock)
    start = 1000 * onset - (timeline.first_frame_us if on_container else 0)
    end, bounds = start + max(1000 * length, 1), timeline.bounds_us
    on_screen = [n for n in range(timeline.n_frames) if bounds[n] < end and start < bounds[n + 1]]
    assert points.rows() == [(frame, "a", 0.25, 0.25) for frame in on_screen]


@given(
    timelines,
    st.lists(
        st.tuples(
            st.sampled_from(["007", "7", None]),
            add_missing_values(st.floats(-200, 2000)),
            st.floats(-10, 400),
            add_missing_values(st.floats(-20, 220)),
            st.floats(-10, 110),
        ),
        max_size=25,
    ),
)
def test_align_gaze_keeps_or_counts_each_row_in_any_order(timeline, rows):
    points, counts = align_rows(make_gaze_rows(*rows), timeline)
    dropped = sum(count for reason, count in counts.items() if reason.startswith("dropped"))
    assert counts["kept"] + dropped == counts["read"] == len(rows)
    assert all(0 <= x < 1 and 0 <= y < 1 for x, y in points.select("x", "y").rows())
    assert all(0 <= frame < timeline.n_frames for frame in points["frame"])
    assert not points.drop_nulls("observer").select("frame", "observer").is_duplicated().any()
    assert align_rows(make_gaze_rows(*rows[::-1]), timeline)[0].equals(points)


def test_align_gaze_prefers_fixation_with_longest_overlap():
    timeline = Timeline(0, np.array([0, 40_000, 80_000, 120_000]))
    points, _ = align_rows(make_gaze_rows(("a", 0, 50, 20, 0), ("a", 50, 70, 100, 0)), timeline)
    assert points["x"].to_list() == [0.1, 0.5, 0.5]


def test_align_gaze_prefers_sample_nearest_frame_midpoint():
    samples = [("a", time_ms, 0, time_ms, 0) for time_ms in range(0, 40, 4)]
    points, counts = align_rows(make_gaze_rows(*samples), Timeline(0, np.array([0, 40_000])))
    assert points["x"].to_list() == [0.1]
    assert counts["dropped_for_another_on_the_same_frame"] == 9


def test_align_gaze_keeps_all_rows_without_observer():
    rows = make_gaze_rows((None, 0, 0, 20, 0), (None, 0, 0, 20, 0))
    assert align_rows(rows, Timeline(0, np.array([0, 40_000])))[0].height == 2


@given(
    timelines,
    st.sampled_from(["frame", "picture"]),
    st.integers(1, 12),
    st.lists(
        st.tuples(
            st.sampled_from(["b", "a", "c", "d", None]),
            st.integers(-2, 20),
            add_missing_values(st.integers(-10, 210)),
        ),
        max_size=60,
    ),
)
def test_align_gaze_is_independent_of_batch_size(timeline, clock, chunk_rows, samples):
    rows = make_gaze_rows(*((observer, 30 * step, 0, x, 25) for observer, step, x in samples))
    rows = rows.with_columns(frame=pl.col("time_ms") // 30)
    unchunked = align_gaze(rows, clock, timeline, width=200, height=100)
    with patch("avgaze.preprocessing.gaze.alignment._MAX_BATCH_ROWS", chunk_rows):
        chunked = align_gaze(rows, clock, timeline, width=200, height=100)
    assert chunked.points.rows() == unchunked.points.rows()
    assert chunked.counts == unchunked.counts
    assert list(chunked.by_observer.items()) == list(unchunked.by_observer.items())
