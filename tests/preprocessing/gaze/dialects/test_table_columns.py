"""Interpretation of a plain table's columns: units, clocks, markers and eyes."""

import datetime
import io
import math

import polars as pl
import pytest
import xlsxwriter

from tests.support.gaze_tables import (
    GAZE_FILE,
    expect_error,
    format_csv,
    read_only_recording,
    read_valid_rows,
)
from tests.support.labs import list_rows, read_lab_gaze, write_files

TIMES = range(0, 2000, 250)
POINTS = [(160 + 40 * n, 90 + 18 * n) for n in range(8)]
GEOMETRY = {"screen": (640, 360), "screen_cm": (32, 18), "distance_cm": 60}


def format_positions(names, convert):
    rows = ((time, *convert(x, y)) for time, (x, y) in zip(TIMES, POINTS, strict=True))
    return format_csv(f"time_ms,{names}", rows)


def convert_to_degrees(x, y):
    return (math.degrees(math.atan(offset / 20 / 60)) for offset in (x - 320, 180 - y))


@pytest.mark.parametrize(
    ("names", "convert", "options"),
    [
        ("Gaze X (%),Gaze Y (%)", lambda x, y: (x / 6.4, y / 3.6), {}),
        ("x (% of width),y (% of height)", lambda x, y: (x / 6.4, y / 3.6), {}),
        ("xPct,yPct", lambda x, y: (x / 6.4, y / 3.6), {}),
        ("x,y", lambda x, y: (x / 6.4, y / 3.6), {"units": "percent"}),
        (
            "h %,v %",
            lambda x, y: (x / 6.4, y / 3.6),
            {"columns": {"x": "h %", "y": "v %"}},
        ),
        ("x_normalised,y_normalised", lambda x, y: (x / 640, y / 360), {}),
        ("NormX,NormY", lambda x, y: (x / 640, y / 360), {}),
        (
            "norm_pos_x,norm_pos_y",
            lambda x, y: (x / 640, 1 - y / 360),
            {"columns": {"x": "norm_pos_x", "y": "norm_pos_y"}},
        ),
        ("x [°],y [°]", convert_to_degrees, {"origin": "centre", **GEOMETRY}),
        ("gaze_x_dva,gaze_y_dva", convert_to_degrees, {"origin": "centre", **GEOMETRY}),
        ("x,y", convert_to_degrees, {"units": "degrees", "origin": "centre", **GEOMETRY}),
        ("X (mm),Y (mm)", lambda x, y: (x / 2, y / 2), {"origin": "top_left", **GEOMETRY}),
        ("x_cm,y_cm", lambda x, y: (x / 20, 18 - y / 20), {"origin": "bottom_left", **GEOMETRY}),
        ("x_deg,y_deg,x_px,y_px", lambda x, y: (1, 2, x, y), {}),
        ("gaze", lambda x, y: [f'"({x}, {y})"'], {}),
        ("where", lambda x, y: [f"[{x}. {y}.]"], {"columns": {"x": "where", "y": "where"}}),
    ],
)
def test_positions_are_converted_from_their_unit(tmp_path, names, convert, options):
    assert (
        read_valid_rows(tmp_path, format_positions(names, convert), "x", "y", **options) == POINTS
    )


@pytest.mark.parametrize(
    ("names", "options", "patterns"),
    [
        (
            "x_deg,y_deg",
            {},
            {"actual": "degrees", "fix": "--screen-cm.*--distance-cm.*--origin centre"},
        ),
        ("x_deg,y_deg", GEOMETRY, {"fix": "--origin centre"}),
        ("x_mm,y_mm", GEOMETRY, {"fix": "--origin top-left"}),
        ("x_deg,y_deg", {"units": "pixels"}, {"fix": "remove --units"}),
        ("x_norm,y_norm", {}, {"fix": "--units pixels or percent"}),
        ("x_pct,y_px", {}, {"expected": "x and y in one unit"}),
        ("x_rad,y_rad", {"columns": {"x": "x_rad", "y": "y_rad"}}, {"actual": "the column x_rad"}),
    ],
)
def test_positions_are_rejected_without_required_geometry(tmp_path, names, options, patterns):
    with expect_error(**patterns):
        read_valid_rows(
            tmp_path, format_positions(names, lambda x, y: (x / 50, y / 50)), "x", **options
        )


@pytest.mark.parametrize("origin", ["centre", "top_left"])
def test_small_unlabelled_positions_are_not_read_as_screen_pixels(tmp_path, origin):
    content = format_csv("frame,x,y", ((n, n / 2, 3) for n in range(40)))
    options = {"screen": (1920, 1080), "placement": "fit", "origin": origin}
    with expect_error(fix="--units percent, degrees"):
        read_valid_rows(tmp_path, content, "x", **options)
    assert len(read_valid_rows(tmp_path, content, "x", units="pixels", **options)) == 40


@pytest.mark.parametrize(
    "format_time",
    [
        lambda ms: f"0:{ms / 1000:05.2f}",
        lambda ms: f"00:00:{ms / 1000:06.3f}",
        lambda ms: f'"00:00:{ms // 1000:02d},{ms % 1000:03d}"',
        lambda ms: f"00:{ms // 1000:02d}:{ms % 1000:03d}",
        lambda ms: f"0 days 00:00:{ms / 1000:09.6f}",
        lambda ms: f"0:{ms / 1000:05.2f}" if ms else "0",
    ],
)
def test_clock_times_are_parsed_from_text(tmp_path, format_time):
    content = format_csv("Time (mm:ss.fff),x,y", ((format_time(ms), 50, 60) for ms in TIMES))
    assert read_valid_rows(tmp_path, content, "time_ms") == list(TIMES)


@pytest.mark.parametrize("pattern", ["%H:%M:%S.%f", "%M:%S.%f", "%Y-%m-%dT%H:%M:%S.%f"])
def test_times_of_day_require_onset(tmp_path, pattern):
    start = datetime.datetime(2024, 3, 5, 9, 58, 59)
    times = ((start + datetime.timedelta(milliseconds=ms)).strftime(pattern) for ms in TIMES)
    content = format_csv("timestamp,x,y", ((time, 50, 60) for time in times))
    with expect_error(fix="--onset first-sample"):
        read_valid_rows(tmp_path, content, "time_ms")
    actual = read_valid_rows(tmp_path, content, "time_ms", onset="first_sample")
    assert actual == pytest.approx(TIMES, abs=1e-3)


@pytest.mark.parametrize("kind", ["mm:ss.000", "[h]:mm:ss.000", "parquet"])
def test_clock_times_are_read_from_typed_cells(tmp_path, kind):
    content = io.BytesIO()
    if kind == "parquet":
        times = pl.Series([datetime.timedelta(milliseconds=ms) for ms in TIMES])
        pl.DataFrame({"time": times, "x": 50, "y": 60}).write_parquet(content)
    else:
        with xlsxwriter.Workbook(content) as book:
            sheet, style = book.add_worksheet(), book.add_format({"num_format": kind})
            sheet.write_row(0, 0, ["time", "x", "y"])
            for row, ms in enumerate(TIMES, 1):
                sheet.write_number(row, 0, ms / 86_400_000, style)
                sheet.write_row(row, 1, [50, 60])
    assert read_valid_rows(tmp_path, content.getvalue(), "time_ms") == list(TIMES)


@pytest.mark.parametrize(
    ("names", "make_row"),
    [
        ("t,elapsed_ms", lambda ms: (ms * 6 // 5, ms)),
        ("timestamp,clock [s]", lambda ms: (ms // 250, ms / 1000)),
        ("start,end,start_ms", lambda ms: (ms * 1.2, ms * 1.2 + 5000, ms)),
        ("onset,onset_time_ms", lambda ms: (ms * 4 // 5, ms)),
        ("start,end,t_start,t_end", lambda ms: (ms * 1.2, ms * 1.2 + 240, ms, ms + 200)),
    ],
)
def test_times_are_preferred_to_sample_numbers(tmp_path, names, make_row):
    content = format_csv(f"{names},x,y", ((*make_row(ms), 50, 60) for ms in TIMES))
    assert read_valid_rows(tmp_path, content, "time_ms") == list(TIMES)


@pytest.mark.parametrize(
    ("names", "columns", "patterns"),
    [
        ("start,end,duration_ms", {}, {"actual": "steps of 0.833 ms"}),
        ("start,end,from_ms", {}, {"actual": "sample numbers.*from_ms"}),
        ("start,end,t0", {}, {"actual": "sample numbers.*t0"}),
        ("start,end,Sampling rate (Hz)", {}, {"actual": "may count samples"}),
        ("sample_nr,a,b", {"time": "sample_nr"}, {"actual": "counts samples"}),
        ("time_ms,a,dur_frames", {"duration": "dur_frames"}, {"actual": "counts frames"}),
    ],
)
def test_sample_numbers_are_rejected_as_times(tmp_path, names, columns, patterns):
    rows = (
        (ms * 6 // 5, ms * 6 // 5 + 240, ms if names.endswith(("from_ms", "t0")) else 200, 5, 6)
        for ms in TIMES
    )
    with expect_error(**patterns):
        read_valid_rows(tmp_path, format_csv(f"{names},x,y", rows), "time_ms", columns=columns)


@pytest.mark.parametrize(
    ("names", "make_row"),
    [
        ("time_ms,duration", lambda ms: (ms, 2000)),
        ("time,duration", lambda ms: (ms / 1000, 2000)),
        ("time,Fixation duration", lambda ms: (ms, 400 + ms // 400 * 20)),
        ("time_ms,stimulus_duration", lambda ms: (ms, 2)),
    ],
)
def test_duration_repeated_on_samples_is_unused(tmp_path, names, make_row):
    content = format_csv(f"{names},x,y", ((*make_row(ms), 50, 60) for ms in range(0, 2000, 20)))
    assert set(read_valid_rows(tmp_path, content, "duration_ms")) == {0}
    assert read_only_recording(tmp_path).unused_columns == (names.split(",")[1],)


def format_marker_table(name, kept, dropped):
    """Return a table whose column `name` is `dropped` in frames 3 and 4, and `kept` elsewhere."""
    rows = ((n, 50 + n, 60, dropped if n in (3, 4) else kept) for n in range(8))
    return format_csv(f"frame,x,y,{name}", rows)


@pytest.mark.parametrize(
    ("name", "kept", "dropped"),
    [
        ("isValid", "TRUE", "FALSE"),
        ("gaze_ok", "yes", "no"),
        ("tracked", "1.0", "0.0"),
        ("invalid", 0, 1),
        ("not_found", 0, 1),
        ("TrackLoss", "False", "True"),
        ("in_blink", 0, 1),
        ("blink", "", 1),
        ("blink id", "", 12),
        ("has_gaze", 1, 0),
        ("kind", "Fixation L", "Saccade L"),
        ("is_fixation", 1, 0),
        ("Validity", 0, 4),
        ("Validity", 0, 2),
        ("validity", 1, 0),
        ("Gültigkeit", "Valid", "Invalid"),
        ("status", "OK", "error"),
        ("quality", "good", "bad"),
        ("confidence", 0.93, 0.2),
        ("Conf (%)", 93, 20),
        ("k", "Smooth Pursuit", "Saccade"),
        ("classification", "FIXA", "ISAC"),
        ("type", "F", "S"),
        ("remark", "", "Blink"),
        ("eye_state", "open", "closed"),
        ("event_id", "fixation", "blink"),
        ("phase", "fixating", "blinking"),
        ("worn", 1, 0),
        ("qc_pass", "True", "False"),
    ],
)
def test_marker_is_detected_by_name_or_values(tmp_path, name, kept, dropped):
    assert read_valid_rows(tmp_path, format_marker_table(name, kept, dropped), "frame") == [
        0,
        1,
        2,
        5,
        6,
        7,
    ]
    assert read_only_recording(tmp_path).unused_columns == ()


@pytest.mark.parametrize(
    ("name", "usual", "other"),
    [
        ("in_aoi", 1, 0),
        ("pupil_valid", 1, 0),
        ("next_event", "fixation", "saccade"),
        ("phase", "video", "fixation"),
        ("loudness", "high", "low"),
        ("task", "saccade", "saccade"),
        ("status", 1, 1),
        ("confidence", 4, 4),
        ("confidence", 0.4, 0.4),
        ("face_detected", 1, 0),
        ("door_closed", 0, 1),
        ("success", 0, 0),
        ("n_blinks", 1, 1),
        ("trial_type", "invalid", "invalid"),
        ("shot_type", "open", "closed"),
        ("background", "none", "noise"),
    ],
)
def test_unrelated_column_marks_no_row(tmp_path, name, usual, other):
    assert read_valid_rows(tmp_path, format_marker_table(name, usual, other), "frame") == list(
        range(8)
    )
    assert read_only_recording(tmp_path).unused_columns == (name,)


def test_trial_variable_with_marker_values_marks_no_row(tmp_path):
    rows = [(o, v, n, 50, 60) for o, v in (("p", "valid"), ("q", "invalid")) for n in range(3)]
    assert len(read_valid_rows(tmp_path, format_csv("observer,validity,frame,x,y", rows), "x")) == 6


@pytest.mark.parametrize(("name", "usual", "other"), [("flag", 0, 1), ("validity", 0, 1)])
def test_ambiguous_polarity_is_rejected_unless_overridden(tmp_path, name, usual, other):
    content = format_marker_table(name, usual, other)
    with expect_error(subject=f"column {name}", fix=f"valid={name}"):
        read_valid_rows(tmp_path, content, "frame")
    assert read_valid_rows(tmp_path, content, "frame", columns={"invalid": name}) == [
        0,
        1,
        2,
        5,
        6,
        7,
    ]
    assert read_valid_rows(tmp_path, content, "frame", columns={"valid": name}) == [3, 4]
    assert read_valid_rows(tmp_path, content, "frame", columns={"valid": ""}) == list(range(8))


def test_polarity_is_inferred_from_lost_positions(tmp_path):
    rows = [(0, 5, 6, 0), (1, "", "", 1), (2, -1, -1, 1), (3, 9, 9, 1), (4, 5, 6, 0)]
    assert read_valid_rows(tmp_path, format_csv("frame,x,y,status", rows), "frame") == [0, 4]


def test_numeric_event_codes_are_rejected_unless_overridden(tmp_path):
    content = format_marker_table("label", 1, 5)
    with expect_error(actual="the codes 1, 5"):
        read_valid_rows(tmp_path, content, "frame")
    assert len(read_valid_rows(tmp_path, content, "frame", columns={"event": ""})) == 8


@pytest.mark.parametrize(
    "names",
    [
        "lx,ly,rx,ry",
        "LeftGazeX,LeftGazeY,RightGazeX,RightGazeY",
        "gaze_x_l,gaze_y_l,gaze_x_r,gaze_y_r",
        "LEFT EYE X [px],LEFT EYE Y [px],RIGHT EYE X [px],RIGHT EYE Y [px]",
    ],
)
@pytest.mark.parametrize("lost", [("", ""), (0, 0), (-1, -1), (-32768, -32768)])
def test_per_eye_columns_keep_tracked_eye(tmp_path, names, lost):
    rows = [(0, 48, 60, 52, 60), (1, *lost, 50, 60), (2, 50, 60, *lost), (3, "", "", "", "")]
    assert read_valid_rows(tmp_path, format_csv(f"frame,{names}", rows), "x") == [50, 50, 50]


@pytest.mark.parametrize(
    ("names", "valid", "lost"),
    [("valid_l,valid_r", 1, 0), ("LeftValidity,RightValidity", 0, 4), ("blink_l,blink_r", 0, 1)],
)
def test_per_eye_markers_drop_only_their_eye(tmp_path, names, valid, lost):
    flags = [(valid, valid), (lost, valid), (valid, lost), (lost, lost), (valid, valid)]
    rows = ((n, 40, 60, 60, 60, *flag) for n, flag in enumerate(flags))
    content = format_csv(f"frame,xl,yl,xr,yr,{names}", rows)
    assert read_valid_rows(tmp_path, content, "x") == [50, 60, 40, 50]
    content = format_csv(f"frame,x,y,{names}", ((n, 50, 60, *f) for n, f in enumerate(flags)))
    assert read_valid_rows(tmp_path, content, "frame") == [0, 1, 2, 4]


@pytest.mark.parametrize(
    ("name", "left", "right"), [("eye", "L", "R"), ("Eye ID", 1, 0), ("Auge", "left", "right")]
)
@pytest.mark.parametrize("is_interleaved", [True, False])
def test_row_per_eye_gives_one_observer(tmp_path, name, left, right, is_interleaved):
    rows = [
        (time, eye, x + shift, y, int((time, eye) != (500, left)))
        for eye, shift in ((left, -3), (right, 3))
        for time, (x, y) in zip(TIMES, POINTS, strict=True)
    ]
    rows.sort(key=lambda row: row[0] * is_interleaved)
    actual = read_valid_rows(
        tmp_path, format_csv(f"time_ms,{name},x,y,valid", rows), "observer", "x"
    )
    assert actual == [("p", x + 3 * (x == 240)) for x, _ in POINTS]


@pytest.mark.parametrize(
    "content",
    [
        "0,9,NaN,NaN\n1,9,50,60\n",
        "0;9;;\n1;9;50,0;60,0\n",
        "Pilot, day 2\n0\t9\t.\t.\n1\t9\t50\t60\n",
        "0  9 nan nan\n1  9  50  60\n",
        "n,pupil,h,v\n0,9,,\n1,9,50,60\n",
    ],
)
def test_columns_are_chosen_by_index(tmp_path, content):
    columns = {"frame": 1, "x": "3", "y": "4"}
    assert read_valid_rows(tmp_path, content, "frame", "x", "y", columns=columns) == [(1, 50, 60)]


def test_sheet_without_a_header_keeps_its_first_row(tmp_path):
    content = io.BytesIO()
    frame = pl.DataFrame({"a": [0, 1], "b": [50, 51], "c": [60, 61]})
    with xlsxwriter.Workbook(content) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate(frame.rows()):
            sheet.write_row(number, 0, row)
    columns = {"frame": 1, "x": 2, "y": 3}
    assert read_valid_rows(tmp_path, content.getvalue(), "x", columns=columns) == [50, 51]


@pytest.mark.parametrize(
    ("content", "patterns", "advises_columns"),
    [
        (
            "0,50,60\n1,50,60\n",
            {"actual": "3 columns with no header", "fix": "time=1,x=2,y=3"},
            True,
        ),
        (
            "frame,x,vertical\n0,50,60\n",
            {"actual": "no column for y", "fix": "--columns y=NAME"},
            True,
        ),
        ("observer,frame,x\np,0,50\n", {"actual": "no column for y"}, False),
        ("x,y\n50,60\n", {"expected": "a column of frames or times"}, False),
        (
            "TRIAL_INDEX\tCURRENT_FIX_START\tCURRENT_FIX_X\n1\t2\t3\n",
            {"actual": "CURRENT_FIX_Y"},
            False,
        ),
        (
            "CURRENT_FIX_START,CURRENT_FIX_X,CURRENT_FIX_Y\n1,2,3\n",
            {"expected": "CURRENT_FIX_DURATION"},
            False,
        ),
        ("Notes on the pilot\n", {"actual": "unrecognized text"}, False),
    ],
)
def test_unknown_format_error_names_missing_column(tmp_path, content, patterns, advises_columns):
    with expect_error(**patterns) as error:
        read_valid_rows(tmp_path, content, "x")
    assert ("--columns" in error.value.fix) == advises_columns


def test_sample_counter_is_read_as_ms_only_at_1000_hz(tmp_path):
    def format_counter(count):
        return format_csv("t,x,y", ((n, 50, 60) for n in range(count)))

    assert read_valid_rows(tmp_path, format_counter(2000), "time_ms")[-1] == 1999
    with expect_error(expected="the unit of the timestamps"):
        read_valid_rows(tmp_path, format_counter(2400), "time_ms")


def test_marker_is_detected_among_interleaved_observers(tmp_path):
    rows = [(o, n, 50, 60, "blink" if n == 1 else "fix") for n in range(3) for o in "pq"]
    assert read_valid_rows(tmp_path, format_csv("observer,frame,x,y,k", rows), "frame") == [
        0,
        0,
        2,
        2,
    ]


def test_unit_column_sets_position_unit(tmp_path):
    content = format_positions("x,y,Unit", lambda x, y: (x / 6.4, y / 3.6, "%"))
    assert read_valid_rows(tmp_path, content, "x", "y") == POINTS


def test_seconds_are_rejected_when_column_name_states_ms(tmp_path):
    content = format_csv("time_ms,x,y", ((ms / 1000, 50, 60) for ms in TIMES))
    with expect_error(expected="times in ms", actual="fit the video.s duration in s"):
        read_valid_rows(tmp_path, content, "x")


def test_time_unit_inference_includes_last_duration(tmp_path):
    content = "onset,duration,x,y\n0,0.8,50,60\n0.9,1.1,70,60\n"
    assert read_valid_rows(tmp_path, content, "time_ms") == [0, 900]


@pytest.mark.parametrize("right_delay_ms", [0, 4])
def test_per_eye_rows_give_one_observer_when_gaze_is_static(tmp_path, right_delay_ms):
    rows = [
        ("p", side, ms + delay, 240, 300 + shift, 200)
        for side, shift, delay in (("L", -2, 0), ("R", 2, right_delay_ms))
        for ms in TIMES
    ]
    content = format_csv("observer,channel,time_ms,duration_ms,x,y", rows)
    assert set(read_valid_rows(tmp_path, content, "observer")) == {"p"}


def read_left_right_files(directory, shift, videos=("a",)):
    files = {
        f"gaze/p_{side}.csv": format_positions("x,y", lambda x, y, dx=dx: (x + dx, y))
        for side, dx in (("left", -shift), ("right", shift))
    }
    return read_lab_gaze(write_files(directory, files), videos).rows


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ((0, 0, "fixation"), (52, 60, "fixation"), (52, None)),
        ((48, 60, "blink"), (52, 60, "fixation"), (52, None)),
        ((48, 60, "fixation"), (52, 60, "saccade"), (50, "saccade")),
        (("", "", "saccade"), (52, 60, "fixation"), (52, "saccade")),
        ((48, 60, "blink"), (52, 60, "blink"), (48, "blink")),
        ((0, 0, "fixation"), (0, 0, "fixation"), (0, None)),
    ],
)
def test_per_eye_rows_are_merged_according_to_each_eyes_state(tmp_path, left, right, expected):
    rows = [(0, "L", *left), (0, "R", *right), (1, "R", 70, 60, "fixation")]
    write_files(tmp_path, {GAZE_FILE: format_csv("frame,eye,x,y,event", rows)})
    assert list_rows(read_only_recording(tmp_path).rows, "x", "drop_reason") == [
        expected,
        (70, None),
    ]


def test_file_per_eye_gives_one_observer(tmp_path):
    assert list_rows(read_left_right_files(tmp_path, 3)["a"], "x", "y") == POINTS


def test_left_right_files_stay_separate_when_gaze_or_videos_differ(tmp_path):
    assert read_left_right_files(tmp_path, 30)["a"]["observer"].n_unique() == 2
    assert list(read_left_right_files(tmp_path, 3, ("left", "right"))) == ["left", "right"]
