"""Separation of the viewings in one plain table."""

import math
import random
from collections import Counter

import pytest

from tests.support.gaze_tables import expect_error, format_csv, read_only_recording, read_valid_rows
from tests.support.labs import read_lab_gaze, write_files

SAMPLE_COUNT = 50


def make_samples(viewing, jitter=0):
    """Return (time, x, y) along a smooth path that differs for each viewing."""
    angles = (n / 9 + 2 * viewing for n in range(SAMPLE_COUNT))
    return [
        (40 * n + jitter * viewing, round(320 + 200 * math.sin(a)), round(180 + 90 * math.cos(a)))
        for n, a in enumerate(angles)
    ]


def count_by_observer(directory, header, rows, **options):
    if "video" not in header:
        header, rows = f"{header},video", [(*row, "a") for row in rows]
    return Counter(read_valid_rows(directory, format_csv(header, rows), "observer", **options))


@pytest.mark.parametrize("name", ["block_nr", "soundtrack"])
@pytest.mark.parametrize("order", ["blocks", "time", "shuffled"])
@pytest.mark.parametrize(
    ("clock", "jitter"), [("time_ms", 0), ("time_ms", 7), ("time_ms", 20), ("frame", 0)]
)
def test_column_with_restarting_times_separates_viewings(tmp_path, name, order, clock, jitter):
    rows = [
        (time // 40 if clock == "frame" else time, observer, ("on", "off")[viewing], x, y, x // 200)
        for observer, viewing in (("p", 0), ("q", 0), ("p", 1))
        for time, x, y in make_samples(viewing, jitter)
    ]
    if order == "time":
        rows.sort()
    elif order == "shuffled":
        random.Random(0).shuffle(rows)
    counts = count_by_observer(tmp_path, f"{clock},observer,{name},x,y,region", rows)
    assert counts == dict.fromkeys(["p", "q", "p (2)"], SAMPLE_COUNT)
    assert read_only_recording(tmp_path).unused_columns == ("region",)


@pytest.mark.parametrize("clock", ["start_ms", "start"])
def test_interleaved_fixations_are_separated_by_two_columns(tmp_path, clock):
    rows = sorted(
        (500 * n + 30 * a + 11 * b, 450 - 20 * n, "p", a, b, n, 100 + 50 * a, 100 + 50 * b)
        for a in (0, 1)
        for b in (0, 1)
        for n in range(4)
    )
    counts = count_by_observer(tmp_path, f"{clock},duration,observer,music,colour,nr,x,y", rows)
    assert counts == dict.fromkeys(["p", "p (2)", "p (3)", "p (4)"], 4)
    assert read_only_recording(tmp_path).unused_columns == ("nr",)


@pytest.mark.parametrize("name", ["run", "Block"])
def test_sessions_start_at_first_sample_on_continuous_clock(tmp_path, name):
    rows = [("a", "p", v, 60_000 * v + t, x, y) for v in (1, 2) for t, x, y in make_samples(v)]
    content = format_csv(f"video,observer,{name},time_ms,x,y", rows)
    assert (
        read_valid_rows(tmp_path, content, "time_ms", onset="first_sample")
        == [*range(0, 2000, 40)] * 2
    )


@pytest.mark.parametrize("order", ["time", "reversed", "shuffled", "value"])
@pytest.mark.parametrize("clock", ["time_ms", "frame"])
@pytest.mark.parametrize(
    "make_value",
    [
        lambda n, x: n % 2,
        lambda n, x: x > 300,
        lambda n, x: random.Random(n).randrange(3),
        lambda n, x: n // 7,
    ],
)
def test_unrelated_column_leaves_one_viewing(tmp_path, order, clock, make_value):
    rows = [
        (make_value(n, x), n // 2 if clock == "frame" else time, "p", x, y)
        for n, (time, x, y) in enumerate(make_samples(0))
    ]
    if order == "reversed":
        rows.reverse()
    elif order == "shuffled":
        random.Random(1).shuffle(rows)
    elif order == "value":
        rows.sort(key=lambda row: row[3] > 300)
    counts = count_by_observer(tmp_path, f"extra,{clock},observer,x,y", rows)
    assert counts == {"p": SAMPLE_COUNT}


def test_clock_restart_starts_second_viewing_of_named_observer(tmp_path):
    rows = [("p", *sample) for viewing in (0, 1) for sample in make_samples(viewing, 3)]
    counts = count_by_observer(tmp_path, "observer,time_ms,x,y", rows)
    assert counts == dict.fromkeys(["p", "p (2)"], SAMPLE_COUNT)
    with expect_error(actual="restart at line 52$", fix="`observer`"):
        count_by_observer(tmp_path, "lab,time_ms,x,y", rows)


def test_interleaved_viewings_without_column_are_rejected_unless_overridden(tmp_path):
    rows = sorted(("p", *sample) for viewing in (0, 1) for sample in make_samples(viewing))
    with expect_error(actual="overlapping rows", fix="--columns trial="):
        count_by_observer(tmp_path, "observer,time_ms,x,y", rows)
    counts = count_by_observer(tmp_path, "observer,time_ms,x,y", rows, columns={"trial": ""})
    assert counts == {"p": 2 * SAMPLE_COUNT}


def test_duplicated_rows_are_not_second_viewing(tmp_path):
    rows = [("p", *sample) for sample in make_samples(0)] * 2
    assert list(count_by_observer(tmp_path, "observer,time_ms,x,y", rows)) == ["p"]


def test_left_and_right_conditions_are_not_eyes(tmp_path):
    rows = [("p", ("left", "right")[v], *sample) for v in (0, 1) for sample in make_samples(v)]
    assert list(count_by_observer(tmp_path, "observer,side,time_ms,x,y", rows)) == ["p", "p (2)"]


def test_block_names_are_filled_from_first_row(tmp_path):
    blocks = [("a", "p", "day 1"), ("", "", "day 2"), ("", "q", "day 1")]
    rows = [
        (*(("",) * 3 if time else names), time, x, y)
        for viewing, names in enumerate(blocks)
        for time, x, y in make_samples(viewing)
    ]
    counts = count_by_observer(tmp_path, "video,observer,when,time_ms,x,y", rows)
    assert counts == dict.fromkeys(["p", "p (2)", "q"], SAMPLE_COUNT)


def test_empty_names_after_a_fully_named_block_stay_empty(tmp_path):
    rows = [("a" if time < 1000 else "", "p", time, x, y) for time, x, y in make_samples(0)]
    assert count_by_observer(tmp_path, "video,observer,time_ms,x,y", rows) == {"p": 25}


@pytest.mark.parametrize("file", ["gaze/p.csv", "gaze/a/p.csv"])
def test_path_names_the_video_of_every_viewing(tmp_path, file):
    rows = [(viewing, *sample) for viewing in (1, 2) for sample in make_samples(viewing)]
    study = read_lab_gaze(write_files(tmp_path, {file: format_csv("session,time_ms,x,y", rows)}))
    assert Counter(study.rows["a"]["observer"]) == dict.fromkeys(["p", "p (2)"], SAMPLE_COUNT)


def test_unknown_column_on_continuous_clock_is_rejected_unless_overridden(tmp_path):
    rows = [("a", "p", v, 60_000 * v + t, x, y) for v in (1, 2) for t, x, y in make_samples(v)]
    content, options = (
        format_csv("video,observer,music,time_ms,x,y", rows),
        {"onset": "first_sample"},
    )
    with expect_error(fix="music.*pass --columns trial=NAME"):
        read_valid_rows(tmp_path, content, "time_ms", **options)
    actual = read_valid_rows(tmp_path, content, "time_ms", columns={"trial": "music"}, **options)
    assert actual == [*range(0, 2000, 40)] * 2


def test_value_that_changes_during_track_loss_leaves_one_viewing(tmp_path):
    times = [*range(0, 400, 20), *range(1600, 2000, 20)]
    content = format_csv("time_ms,x,y,region", ((9000 + t, 5, 6, t > 999) for t in times))
    assert read_valid_rows(tmp_path, content, "time_ms", onset="first_sample") == times


@pytest.mark.parametrize(
    ("name", "values"), [("music_present", (1, 0)), ("eyes", ("open", "patched"))]
)
def test_condition_named_like_a_marker_or_an_eye_separates_viewings(tmp_path, name, values):
    rows = [("p", values[v], *sample) for v in (0, 1) for sample in make_samples(v)]
    counts = count_by_observer(tmp_path, f"observer,{name},time_ms,x,y", rows)
    assert counts == dict.fromkeys(["p", "p (2)"], SAMPLE_COUNT)


@pytest.mark.parametrize("placeholder", ["NA", "-"])
def test_block_names_replace_placeholders(tmp_path, placeholder):
    rows = [
        (*((placeholder,) * 2 if time else ("a", observer)), time, x, y)
        for observer in "pq"
        for time, x, y in make_samples(0)
    ]
    counts = count_by_observer(tmp_path, "video,observer,time_ms,x,y", rows)
    assert counts == dict.fromkeys("pq", SAMPLE_COUNT)


def test_observer_named_na_is_not_placeholder(tmp_path):
    rows = [(observer, *sample) for observer in ("MB", "NA") for sample in make_samples(0)]
    assert list(count_by_observer(tmp_path, "observer,time_ms,x,y", rows)) == ["MB", "NA"]
