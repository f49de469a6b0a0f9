"""BIDS units, clocks, events and eyes, on files simulated from the specification."""

import gzip
import json

import polars as pl
import pytest

from tests.support.gaze_tables import expect_error
from tests.support.labs import read_lab_gaze, write_files

RUN = "gaze/sub-07/func/sub-07_task-film_"
VIDEO_EVENT = "onset\tduration\tstim_file\n0.2\t1\tfilms/a.mp4\n"


def to_tsv(rows):
    return gzip.compress("".join("\t".join(map(str, row)) + "\n" for row in rows).encode())


def make_eye(label="eye1", step=100, unit="ms", positions=range(1, 21), first=50_000, **sidecar):
    """Return the files of two seconds at 10 Hz, with timestamps from `first`, `step` apart."""
    defaults = {"SamplingFrequency": 10, "StartTime": 0, "timestamp": {"Units": unit}}
    defaults["Columns"] = ["timestamp", "x_coordinate", "y_coordinate", "pupil_size"]
    values = {key: value for key, value in (defaults | sidecar).items() if value is not None}
    rows = [(first + step * index, x, 5, 900) for index, x in enumerate(positions)]
    return {
        f"{RUN}recording-{label}_physio.json": json.dumps(values),
        f"{RUN}recording-{label}_physio.tsv.gz": to_tsv(rows),
    }


def make_physioevents(rows, label="eye1", **sidecar):
    sidecar = {"Columns": ["onset", "duration", "trial_type"]} | sidecar
    return {
        f"{RUN}recording-{label}_physioevents.json": json.dumps(sidecar),
        f"{RUN}recording-{label}_physioevents.tsv.gz": to_tsv(rows),
    }


def read_run(tmp_path, files, events=VIDEO_EVENT, **options):
    screen = '{"StimulusPresentation": {"ScreenResolution": [640, 360]}}'
    files = {"gaze/task-film_events.json": screen, f"{RUN}events.tsv": events} | files
    return read_lab_gaze(
        write_files(tmp_path, {name: text for name, text in files.items() if text}), **options
    )


def get_valid_x(result):
    return result.rows["a"].filter(pl.col("drop_reason").is_null())["x"].drop_nulls().to_list()


@pytest.mark.parametrize(
    ("step", "unit"), [(0.1, "seconds"), (1e5, "µs"), (1e8, "ns"), (100, None), (1, "n/a")]
)
def test_timestamp_unit_is_stated_or_inferred_from_sampling_rate(tmp_path, step, unit):
    result = read_run(tmp_path, make_eye(step=step, unit=unit))
    assert result.rows["a"]["time_ms"].to_list() == list(range(0, 1000, 100))
    assert result.study.presentations["a"][0].recording.unused_columns == ("pupil_size",)


@pytest.mark.parametrize(("unit", "x"), [("Pixels", 160), ("mm", 100), ("cm", 10), ("%", 25)])
def test_positions_are_converted_from_their_stated_unit(tmp_path, unit, x):
    screen = {"ScreenResolution": [640, 360], "ScreenSize": [0.4, 0.225]}
    files = make_eye(positions=[x] * 20, x_coordinate={"Units": unit}, StimulusPresentation=screen)
    assert get_valid_x(read_run(tmp_path, files)) == pytest.approx([160] * 10)


def test_rows_without_timestamps_follow_the_sampling_rate(tmp_path):
    files = make_eye(Columns=["trigger", "x_coordinate", "y_coordinate", "pupil_size"])
    assert get_valid_x(read_run(tmp_path, files)) == list(range(3, 13))


@pytest.mark.parametrize(
    ("sidecar", "patterns"),
    [
        ({"unit": "s"}, {"actual": "steps of 100 s"}),
        ({"StartTime": None}, {"actual": "no StartTime"}),
        ({"StartTime": 50}, {"actual": "StartTime 50 for 1.9 s"}),
        ({"StartTime": -3000}, {"actual": "StartTime -3000"}),
        ({"y_coordinate": {"Units": "V"}}, {"actual": "in V,"}),
        (
            {"x_coordinate": {"Units": "px"}, "y_coordinate": {"Units": "mm"}},
            {"actual": "in px and mm"},
        ),
        ({"x_coordinate": {"Units": "degree"}}, {"expected": "convert degrees to pixels"}),
    ],
)
def test_contradictory_sidecar_is_rejected(tmp_path, sidecar, patterns):
    with expect_error(**patterns):
        read_run(tmp_path, make_eye(**sidecar))


@pytest.mark.parametrize(
    ("start_time", "event", "first_x"),
    [(-0.5, "0\t1", 6), (50, "50.4\t1", 5), (50, "0\t2", 1), (50_000, "0\t2", 1)],
)
def test_start_time_aligns_samples_with_events(tmp_path, start_time, event, first_x):
    events = f"onset\tduration\tmovie\n{event}\ta.mp4"
    assert get_valid_x(read_run(tmp_path, make_eye(StartTime=start_time), events))[0] == first_x


@pytest.mark.parametrize("per_second", [1, 10, 1000, 1e6], ids=["s", "rows", "ms", "us"])
@pytest.mark.parametrize(
    ("sidecar", "first", "step"),
    [
        ({"OnsetSource": "timestamp"}, 50_000, 100),
        ({"ForeignIndexColumn": "timestamp"}, 50_000, 100),
        ({}, 50_000, 100),
        ({"OnsetSource": "n/a"}, 0, 1),
        ({}, 1, 1),
    ],
)
def test_physioevents_mark_the_same_samples_in_any_units(
    tmp_path, sidecar, first, step, per_second
):
    events = [(0, 0.38, "fixation"), (4, 0.08, "Saccade"), (5, 0.18, "fixation")]
    events += [(7, 0.18, "blink"), (9, 0.9, "fixation")]
    rows = [(first + step * index, seconds * per_second, kind) for index, seconds, kind in events]
    files = make_eye() | make_physioevents(rows, **sidecar)
    if per_second == 10 and step != 1:  # Nothing in the file counts in rows.
        files |= make_physioevents(rows, duration={"Units": "s"}, **sidecar)
        with expect_error(actual="overlap if read in s$"):
            read_run(tmp_path, files)
    else:
        assert get_valid_x(read_run(tmp_path, files)) == [3, 4, 6, 7, 10, 11, 12]


@pytest.mark.parametrize(
    ("source", "patterns"),
    [("timestamp", {"actual": "all outside the recording"}), ("sample", {"actual": "'sample'"})],
)
def test_wrong_onset_source_is_rejected(tmp_path, source, patterns):
    files = make_eye() | make_physioevents([(4, 0.1, "blink")], OnsetSource=source)
    with expect_error(**patterns):
        read_run(tmp_path, files)


@pytest.mark.parametrize("events", [None, VIDEO_EVENT])
@pytest.mark.parametrize("start_time", [None, 0, 50])
def test_physioevents_message_marks_the_onset(tmp_path, start_time, events):
    rows = [(-3, 'say "hello'), (4, '"roll"'), (8, "cut")]
    sidecar = {"Columns": ["onset", "message"], "OnsetSource": "n/a"}
    files = make_eye(StartTime=start_time) | make_physioevents(rows, **sidecar)
    files |= make_eye("eye2", StartTime=start_time) | make_physioevents(rows, "eye2", **sidecar)
    result = read_run(tmp_path, files, events, messages={"onset": "roll", "end": "cut"})
    assert get_valid_x(result) == [5, 6, 7, 8]


def test_run_events_take_precedence_over_undeclared_messages(tmp_path):
    sidecar = {"Columns": ["onset", "message"], "OnsetSource": "n/a"}
    files = make_eye() | make_physioevents([(0, "play_movie"), (5, "show cue")], **sidecar)
    assert get_valid_x(read_run(tmp_path, files)) == list(range(3, 13))


@pytest.mark.parametrize("labels", [("eye1", "eye2"), ("OS", "OD")])
@pytest.mark.parametrize("late_count", [0, 3])
def test_per_eye_files_give_one_observer(tmp_path, labels, late_count):
    left = [10] * 4 + ["n/a"] * 2 + [10] * 14
    files = make_eye(labels[0], positions=left[late_count:], StartTime=late_count / 10)
    files |= make_eye(labels[1], positions=[20] * 20)
    files |= make_physioevents([(50_800, 0.15, "blink")], labels[1], OnsetSource="timestamp")
    result = read_run(tmp_path, files)
    assert get_valid_x(result) == [20 if late_count else 15, 15, 20, 20, 15, 15, 10, 10, 15, 15]
    assert set(result.rows["a"]["observer"]) == {"sub-07"}
