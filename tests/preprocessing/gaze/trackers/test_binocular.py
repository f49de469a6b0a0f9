"""Averaging of two eyes in simulated EyeLink and SMI exports."""

import polars as pl
import pytest

from avgaze.preprocessing.gaze.trackers.format_detection import read_gaze_file
from tests.support.labs import write_files


def read_recording(tmp_path, lines):
    (recording,) = read_gaze_file(write_files(tmp_path, {"p.txt": "\n".join(lines)}) / "p.txt", {})
    return recording


def get_valid_x(recording):
    return recording.rows.select(pl.when(pl.col("drop_reason").is_null()).then("x"))["x"].to_list()


@pytest.mark.parametrize("lost", [".\t.", "-32768.0\t-32768.0", "1e8\t1e8", "0.0\t0.0"])
@pytest.mark.parametrize("eye", "LR")
def test_asc_samples_use_the_tracked_eye(tmp_path, eye, lost):
    # The eyelid distorts the position just before and after the blink.
    positions = ["10.0\t5.0", "90.0\t90.0", lost, "90.0\t90.0", lost, "10.0\t5.0", "10.0\t5.0"]
    lines = ["START 100 LEFT RIGHT", "SAMPLES GAZE LEFT RIGHT"]
    for time, position in enumerate(positions, 100):
        left, right = (position, "20.0\t5.0")[:: 1 if eye == "L" else -1]
        lines.append(f"{time}\t{left}\t9.0\t{right}\t9.0")
    lines += [f"EBLINK {eye} 102 102", f"ESACC {eye} 101 103", f"ESACC {eye} 106 106"]
    assert get_valid_x(read_recording(tmp_path, lines)) == [15, 20, 20, 20, 20, 15, None]


def test_asc_samples_ignore_events_of_an_eye_that_was_not_exported(tmp_path):
    lines = ["START 1 RIGHT", "PRESCALER 10", "SAMPLES GAZE RIGHT", "1 200 50 9", "2 200 50 9"]
    lines += ["EBLINK L 1 2", "EBLINK R 2 2"]
    assert get_valid_x(read_recording(tmp_path, lines)) == [20, None]


@pytest.mark.parametrize("format_name", ["asc", "smi"])
def test_fixations_of_other_eye_are_kept_when_primary_eye_is_lost(tmp_path, format_name):
    fixations = [("R", 0, 2000, 11), ("L", 10, 2020, 12), ("L", 2100, 2300, 22)]
    fixations += [("R", 2400, 2900, 31), ("L", 2400, 3200, 32), ("R", 4000, 6000, 41)]
    if format_name == "asc":
        lines = ["START 0 LEFT RIGHT", *("EFIX {} {} {} 1 {} 5 9".format(*f) for f in fixations)]
    else:
        lines = ["Table Header for Fixations:"]
        lines += ["Event Type,Trial,Number,Start,End,Location X,Location Y"]
        lines += ["Fixation {},1,1,{}000,{}000,{},5".format(*f) for f in fixations]
    assert get_valid_x(read_recording(tmp_path, lines)) == [11, None, 22, 31, 32, 41]


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize("preamble", [[], ["## [iView]", "## Calibration Area:\t640\t360"]])
def test_smi_samples_use_the_tracked_eye(tmp_path, preamble, separator):
    lines = [
        "Time|Type|L POR X [px]|L POR Y [px]|R POR X [px]|R POR Y [px]|L Event Info|R Event Info|Z",
        "4000|MSG|# Message: one|two.avi",
        "4000|SMP|10|5|20|5|Fixation|Fixation|1",
        "8000|SMP|0.00|0.00|20|5|Saccade|Fixation|1",
        "12000|SMP|90|90|20|5|Blink|-|1",
        "16000|SMP|10|5|90|90|Fixation|Blink|1",
        "20000|SMP|0.00|0.02|90|90|-|Blink|1",
        "24000|SMP|10|5|20|5|Fixation|Saccade|1",
    ]
    recording = read_recording(tmp_path, preamble + [s.replace("|", separator) for s in lines])
    assert get_valid_x(recording) == [15, 20, 20, 10, None, None]
    assert recording.messages["text"].to_list() == [f"one{separator}two.avi"]
    assert (recording.unused_columns, recording.time_unit) == (("Z",), "us")


def test_smi_events_with_carriage_returns_start_at_their_first_event(tmp_path):
    lines = ["[BeGaze]", "Table Header for Fixations:"]
    lines += ["Event Type,Trial,Number,Start,End,Location X,Location Y"]
    lines += ["Blink L,1,1,1000,90000", "Fixation L,1,1,90000,400000,5,6"]
    recording = read_recording(tmp_path, ["\r".join(lines)])
    assert (recording.start_times, get_valid_x(recording)) == ((1000,), [5])


def test_smi_samples_above_the_header_are_read(tmp_path):
    lines = ["4000\tSMP\t1\t2", "Time\tType\tR POR X [px]\tR POR Y [px]", "8000\tSMP\t3\t4"]
    assert get_valid_x(read_recording(tmp_path, lines)) == [1, 3]


def test_smi_times_too_close_for_microseconds_have_no_unit(tmp_path):
    lines = ["Time\tB POR X [px]\tB POR Y [px]", "0\t1\t2", "4\t1\t2"]
    assert read_recording(tmp_path, lines).time_unit is None
