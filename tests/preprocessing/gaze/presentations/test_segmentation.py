"""Tests of trials, onsets and screen geometry, on synthetic files in the vendors' formats."""

import gzip
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.gaze.studies.assembly import compute_sigma
from tests.support.labs import list_rows, make_video_header, read_lab_gaze, write_files

CENTERED = {"placement": "centre"}  # A 640x360 video on 1280x720 is offset by (320, 180).


def format_asc(*events, times=range(1000, 2000, 10), samples="SAMPLES\tGAZE\tLEFT\tRATE\t100"):
    """Return an ASC file with `events` as (time, line). A sample's x is 320 + time / 10."""
    body = [(t, f"{t}\t {320 + t / 10}\t 280.0\t 900.0\t...") for t in times]
    body += [
        (t - 0.5, line if line[:2] in ("EB", "EF") else f"MSG\t{t} {line}") for t, line in events
    ]
    header_lines = ["** CONVERTED FROM p.edf", "MSG\t1 DISPLAY_COORDS 0 0 1279 719", samples]
    return "\n".join([*header_lines, *(line for _, line in sorted(body))])


def get_spans(result, column="time_ms"):
    """Return, by video, the first row's video time and the first and last tracker times."""
    return {
        video: (rows[column][0], round(rows["x"][0] * 10), round(rows["x"][-1] * 10))
        for video, rows in result.rows.items()
    }


def test_segmenter_takes_video_and_onset_from_trial_messages(tmp_path):
    recording = format_asc(
        (1000, "TRIALID 1"),
        (1100, "-5 VIDEO_ONSET"),
        (1300, "blank_screen"),
        (1400, "!V TRIAL_VAR movie 007"),
        (1500, "TRIALID 2"),
        (1510, "loading C:\\clips\\b c.avi"),
        (1620, "20 movie_start"),
        (1900, "TRIALID 3"),
    )
    result = read_lab_gaze(
        write_files(tmp_path, {"gaze/p.asc": recording}), ["007", "b c"], **CENTERED
    )
    assert get_spans(result) == {"007": (5, 1110, 1290), "b c": (0, 1600, 1890)}
    assert result.study.unassigned_row_count == 100 - 19 - 30


def test_segmenter_splits_single_trial_by_declared_patterns(tmp_path):
    events = [(1100, "show a now"), (1200, "gone"), (1500, "show b now"), (1700, "show a now")]
    write_files(tmp_path, {"gaze/p.asc": format_asc(*events)})
    messages = {"onset": "SHOW {video} now", "end": "gone"}
    result = read_lab_gaze(tmp_path, "ab", messages=messages, **CENTERED)
    assert get_spans(result) == {"a": (0, 1100, 1990), "b": (0, 1500, 1690)}
    assert result.rows["a"]["observer"].value_counts(sort=True).rows() == [("p (2)", 30), ("p", 10)]
    with pytest.raises(AvgazeError, match="'show a now'"):
        read_lab_gaze(tmp_path, "ab", messages={"onset": "play"}, **CENTERED)


def test_synctime_is_onset_only_when_declared(tmp_path):
    write_files(tmp_path, {"gaze/p.asc": format_asc((1000, "TRIALID a"), (1100, "SYNCTIME"))})
    with pytest.raises(AvgazeError, match=r"SYNCTIME(.|\n)*--onset-message"):
        read_lab_gaze(tmp_path, "ab", **CENTERED)
    result = read_lab_gaze(tmp_path, "ab", messages={"onset": "SYNCTIME"}, **CENTERED)
    assert get_spans(result) == {"a": (0, 1100, 1990)}


def test_frame_messages_give_frames_video_and_position_with_dropped_frames(tmp_path):
    frame_times = [(1100, 1), (1140, 2), (1220, 4), (1260, 5)]
    events = [(t, f"0 !V VFRAME {n} 320 180 ../video/a.avi") for t, n in frame_times]
    events += [(t + 500, f"!V VFRAME {n} 0 0 b b.mp4 resize 1280 720") for t, n in frame_times]
    events += [(1150, "EBLINK L 1140\t1150\t20")]
    result = read_lab_gaze(write_files(tmp_path, {"gaze/p.asc": format_asc(*events)}), ["a", "b b"])
    assert result.declaration.clock == "frame"
    assert result.rows["a"]["frame"].to_list() == [0] * 4 + [1] * 8 + [3] * 4 + [4] * 4
    assert result.rows["a"]["drop_reason"].to_list()[3:7] == [None, "blink", "blink", None]
    assert list_rows(result.rows["a"], "x", "y")[0] == (110, 100)
    assert list_rows(result.rows["b b"], "x", "y")[0] == (240, 140)


def test_asc_events_give_fixations_of_one_eye(tmp_path):
    events = [(1100, "video_start"), (1500, "video_end")]
    events += [(1200, "EFIX L   1050\t1200\t152\t 330.0\t 190.0\t 900")]
    events += [(1201, "EFIX R   1060\t1200\t142\t 335.0\t 190.0\t 900")]
    events += [(1700, "EFIX L   1400\t1700\t302\t 340.0\t 190.0\t 900")]
    write_files(
        tmp_path, {"gaze/p.asc": format_asc(*events, times=(), samples="EVENTS\tGAZE\tLEFT\tRIGHT")}
    )
    rows = read_lab_gaze(tmp_path, **CENTERED).rows["a"]
    assert list_rows(rows, "time_ms", "duration_ms", "x", "drop_reason") == [
        *[(-50, 150, 10, None), (-40, 140, 15, "other_eye"), (300, 100, 20, None)]
    ]


def test_edf_file_is_rejected_with_conversion_command_unless_asc_exists(tmp_path):
    write_files(tmp_path, {"gaze/p 1.edf": b"SR_RESEARCH_1000FILE\n\0"})
    with pytest.raises(AvgazeError, match=r"edf2asc -sg '.*p 1\.edf'"):
        read_lab_gaze(tmp_path)
    write_files(tmp_path, {"gaze/p 1.asc": format_asc()})
    assert read_lab_gaze(tmp_path, onset="first_sample", **CENTERED).rows["a"].height == 100


@pytest.mark.parametrize("ms", [1, 1000])
def test_tobii_pro_lab_export_is_read_in_either_time_unit(tmp_path, ms):
    columns = "Recording timestamp|Sensor|Participant name|Event|Gaze point X|Gaze point Y|"
    columns += "Presented Media name|Presented Media width|Presented Media height|Presented Media "
    columns += "position X (DACSpx)|Presented Media position Y (DACSpx)|Eye movement type"
    rows = [(t, "Eye Tracker|Ann||9|9|cross.png|99|99|0|0|Fixation") for t in range(0, 500, 20)]
    rows += [(505, "|Ann|VideoStimulusStart||||||||"), (900, "Mouse|Ann|||||||||")]
    for t in range(520, 2500, 20):
        kind = "Saccade" if t == 540 else "Fixation"
        rows.append((t, f"Eye Tracker|Ann||420|300|a.mp4|1280|720|320|180|{kind}"))
    text = "\n".join([columns, *(f"{t * ms}|{cells}" for t, cells in sorted(rows))])
    result = read_lab_gaze(write_files(tmp_path, {"gaze/export.tsv": text.replace("|", "\t")}))
    assert list_rows(result.rows["a"], "observer", "time_ms", "x", "y", "drop_reason")[:2] == [
        *[("Ann", 15, 50, 60, None), ("Ann", 35, 50, 60, "saccade")]
    ]
    assert (result.rows["a"].height, result.study.unknown_row_counts) == (99, {"cross.png": 25})


def test_data_viewer_reports_with_video_columns_count_frames_from_one(tmp_path):
    fixations = "RECORDING_SESSION_LABEL,TRIAL_INDEX,CURRENT_FIX_START,CURRENT_FIX_DURATION,"
    fixations += "CURRENT_FIX_X,CURRENT_FIX_Y,VIDEO_NAME_START,VIDEO_FRAME_INDEX_START,"
    fixations += "VIDEO_FRAME_INDEX_END\np,1,0,90,1,1,.,.,.\np,1,200,300,330,200,a.xvd,2,9"
    fixations += "\np,1,600,9000,330,200,a.xvd,12,."
    samples = "RECORDING_SESSION_LABEL,TRIAL_INDEX,TIMESTAMP,LEFT_GAZE_X,LEFT_GAZE_Y,RIGHT_GAZE_X,"
    samples += "RIGHT_GAZE_Y,LEFT_IN_BLINK,RIGHT_IN_BLINK,VIDEO_NAME,VIDEO_FRAME_INDEX\n"
    samples += "q,1,500,.,.,340,200,.,0,b.xvd,1\nq,1,502,.,.,340,200,.,1,b.xvd,1"
    write_files(tmp_path, {"gaze/p.xls": fixations, "gaze/q.xls": samples})
    rows = read_lab_gaze(tmp_path, "ab", screen=(1280, 720), **CENTERED).rows
    assert list_rows(rows["a"], "frame", "last_frame", "x") == [(1, 8, 10), (11, 2**31 - 1, 10)]
    assert list_rows(rows["b"], "frame", "x", "drop_reason") == [(0, 20, None), (0, None, "blink")]


def test_bids_events_name_and_time_the_videos(tmp_path):
    run = "gaze/sub-01/beh/sub-01_task-film_"
    metadata = {"Columns": ["timestamp", "x_coordinate", "y_coordinate"], "SamplingFrequency": 10}
    metadata |= {"StartTime": -1, "timestamp": {"Units": "ms"}}
    samples = "".join(f"{7000 + 100 * n}\t{n}\t5\n" for n in range(40))
    files = {
        "gaze/task-film_physio.json": json.dumps(metadata),
        "gaze/task-film_events.json": '{"StimulusPresentation": {"ScreenResolution": [640, 360]}}',
        f"{run}events.tsv": "onset\tduration\tstim_file\n0\t0.6\tcross.png\n"
        "0.5\t1\tfilms/a.mp4\n0.6\t0.1\ta.wav\n2\tn/a\tb.mp4\n",
        f"{run}recording-eye1_physio.tsv.gz": gzip.compress(samples.encode()),
        f"{run}physioevents.json": '{"Columns": ["onset", "duration", "trial_type"]}',
        f"{run}recording-eye1_physioevents.tsv.gz": gzip.compress(b"8600\t0.1\tblink\n"),
    }
    rows = read_lab_gaze(write_files(tmp_path, files), "ab").rows
    assert [rows[video]["x"].to_list() for video in "ab"] == [[*range(15, 25)], [*range(30, 40)]]
    assert rows["a"]["drop_reason"].to_list()[:4] == [None, "blink", "blink", None]


def test_placement_is_required_unless_video_has_screen_size(tmp_path):
    write_files(tmp_path, {"gaze/p.asc": format_asc((1000, "video_onset"))})
    with pytest.raises(AvgazeError, match=r"640x360 video on a 1280x720 screen(.|\n)*--placement"):
        read_lab_gaze(tmp_path)
    assert (
        read_lab_gaze(tmp_path, {"a": make_video_header(size=(1280, 720))}).rows["a"]["x"][0] == 420
    )


@pytest.mark.parametrize(
    ("keys", "point", "expected"),
    [
        ({"placement": "centre"}, "320,332", (0, 0)),
        ({"placement": "fit"}, "320,332", (160, 90)),
        ({"placement": "stretch"}, "320,256", (160, 90)),
        ({"placement": (100, 50, 320, 180)}, "180,95", (160, 90)),
        ({"placement": "fit", "origin": "bottom-left"}, "320,692", (160, 90)),
        ({"placement": "fit", "origin": "center"}, "-320,180", (160, 90)),
        ({"placement": "centre", "units": "fractions"}, "0.5,0.5", (320, 180)),
        ({"screen": None, "units": "fractions", "origin": "bottom_left"}, ".25,.75", (160, 90)),
    ],
)
def test_pixel_transform_converts_positions_on_1280_by_1024_screen(tmp_path, keys, point, expected):
    write_files(tmp_path, {"gaze/p.csv": f"frame,x,y\n0,{point}"})
    result = read_lab_gaze(tmp_path, **{"screen": (1280, 1024)} | keys)
    assert list_rows(result.rows["a"], "x", "y") == [expected]


@given(
    st.tuples(st.integers(320, 4000), st.integers(240, 3000)),
    st.tuples(st.integers(16, 4000), st.integers(16, 3000)),
    st.sampled_from(["centre", "fit", "stretch"]),
    st.sampled_from(["top_left", "bottom_left"]),
)
def test_pixel_transform_maps_screen_center_to_frame_center(
    tmp_path_factory, screen, size, placement, origin
):
    files = {"gaze/p.csv": f"frame,x,y\n0,{screen[0] / 2},{screen[1] / 2}"}
    root, keys = (
        write_files(tmp_path_factory.mktemp("lab"), files),
        {"origin": origin, "screen": screen},
    )
    rows = read_lab_gaze(
        root, {"a": make_video_header(size=size)}, placement=placement, **keys
    ).rows["a"]
    assert rows.select("x", "y").row(0) == pytest.approx((size[0] / 2, size[1] / 2))


def test_compute_sigma_uses_displayed_video_width(tmp_path):
    write_files(tmp_path, {"gaze/p.csv": "frame,x,y\n0,640,360"})
    keys = {"screen": (1280, 720), "screen_cm": (40, 22.5), "distance_cm": 57.3}
    result = read_lab_gaze(tmp_path, **keys, **CENTERED)
    # One degree is 1 cm, and the video is 20 cm wide.
    sigma = compute_sigma(
        "a", result.presentations["a"], 1, result.declaration, result.get_video_size
    )
    assert math.isclose(sigma, 0.05, abs_tol=1e-4)


def test_trial_variable_stays_in_its_trial_when_logged_at_next_start(tmp_path):
    recording = format_asc(
        (1000, "TRIALID 1"), (1100, "video_on"), (1500, "TRIALID 2"), (1600, "video_on")
    )
    recording = recording.replace("TRIALID 2", "!V TRIAL_VAR video b\nMSG\t1500 TRIALID 2")
    write_files(tmp_path, {"gaze/p.asc": f"{recording}\nMSG\t2000 !V TRIAL_VAR video a"})
    assert get_spans(read_lab_gaze(tmp_path, "ab", **CENTERED)) == {
        "a": (0, 1600, 1990),
        "b": (0, 1100, 1490),
    }


@pytest.mark.parametrize(
    "events",
    [
        [(1100, "start_video_loading a.mp4")],
        [(1100, "play_movie a.mp4"), (1690, "VIDEO_ONSET a.mp4")],
    ],
)
def test_onset_must_be_declared_when_messages_are_ambiguous(tmp_path, events):
    with pytest.raises(AvgazeError, match="--onset-message"):
        read_lab_gaze(write_files(tmp_path, {"gaze/p.asc": format_asc(*events)}), **CENTERED)
