"""Reading of plain gaze tables: file formats, names, clocks and errors."""

import gzip
import io
from collections import Counter

import polars as pl
import pytest
import xlsxwriter

from tests.support.gaze_tables import expect_error
from tests.support.labs import list_rows, make_video_header, read_lab_gaze, write_files

CLEAN_CSV = "video,observer,frame,x,y\n007,01,0,10.5,20.25\n007,02,1,,\n007,02,2,300,4\n"
EXPECTED_ROWS = [("01", 0, 10.5, 20.25), ("02", 1, None, None), ("02", 2, 300, 4)]
TABLE = pl.read_csv(CLEAN_CSV.encode(), schema_overrides={"video": str, "observer": str})


def read_rows(tmp_path, content, name="gaze.csv", **options):
    rows = read_lab_gaze(write_files(tmp_path, {name: content}), ["007"], name, **options).rows
    return list_rows(rows["007"], "observer", "frame", "x", "y")


def build_workbook(**sheets):
    content = io.BytesIO()
    with xlsxwriter.Workbook(content) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    return content.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_CSV,
        CLEAN_CSV.strip(),
        "\ufeff" + CLEAN_CSV,
        CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace("\n", "\r"),
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace(",", ", "),
        CLEAN_CSV.replace(",", ";").replace(".", ","),
        CLEAN_CSV.replace("10.5", '"10,5"').replace("20.25", '"20,25"'),
        CLEAN_CSV.upper(),
        "Gaze, second study\n\n" + CLEAN_CSV,
        'The 24" screen\n' + CLEAN_CSV,
        CLEAN_CSV.replace("\n", "\n\n") + ",,,,\n",
        CLEAN_CSV.replace("\n", ",\n"),
        CLEAN_CSV.replace(",,", ",NaN,N/A"),
        CLEAN_CSV.replace("007,02,2", "video,observer,frame,x,y\n007,02,2.0"),
        "y,note,x,frame,observer,video\n20.25,a,10.5,0,01,007\n,b,,1,02,007\n4,c,300,2,02,007",
        CLEAN_CSV.replace(
            "video,observer,frame,x,y", "Movie,Subject ID,Frame no.,Gaze X [px],GazeY"
        ),
        CLEAN_CSV.replace("\n0", "\n12:30,0").replace("video", "time,video"),
        CLEAN_CSV.replace("007", "C:\\clips\\007.MP4"),
        CLEAN_CSV.replace("007", "7"),
    ],
)
def test_csv_variant_reads_like_clean_csv(tmp_path, content):
    assert read_rows(tmp_path, content) == EXPECTED_ROWS


def test_binary_formats_read_like_csv(tmp_path):
    parquet = io.BytesIO()
    TABLE.write_parquet(parquet)
    titled = build_workbook(
        notes=[["Pilot"]], gaze=[[], ["Gaze"], [], TABLE.columns, *TABLE.rows()]
    )
    as_number = build_workbook(gaze=[TABLE.columns, *((7, *row[1:]) for row in TABLE.rows())])
    assert read_rows(tmp_path, parquet.getvalue(), "gaze.parquet") == EXPECTED_ROWS
    assert read_rows(tmp_path, gzip.compress(CLEAN_CSV.encode()), "gaze.csv.gz") == EXPECTED_ROWS
    assert read_rows(tmp_path, titled, "gaze.xlsx") == EXPECTED_ROWS
    assert read_rows(tmp_path, as_number, "gaze.xlsx") == EXPECTED_ROWS


def test_workbook_keeps_all_observers_with_one_sheet_each(tmp_path):
    sheets = {name: [["frame", "x", "y"], [0, x, 9]] for name, x in (("Ann", 5), ("Bo", 1 / 3))}
    rows = read_lab_gaze(
        write_files(tmp_path, {"gaze/a.xlsx": build_workbook(**sheets)}), "ab", units="pixels"
    )
    assert rows.rows["a"].select("observer", "x").rows() == [("Ann", 5), ("Bo", 1 / 3)]


@pytest.mark.parametrize(
    ("content", "patterns"),
    [
        ("", {"expected": "a header with the columns"}),
        (CLEAN_CSV.replace("x,y", "h,v"), {"fix": "--columns x=NAME,y=NAME"}),
        (CLEAN_CSV.replace("frame", "n"), {"fix": "--columns time=NAME"}),
        (
            CLEAN_CSV.replace("observer", "who").replace("02,1", "02,0"),
            {"fix": "--columns observer=NAME"},
        ),
        (CLEAN_CSV.replace("x,y", "x,y,X"), {"expected": "exactly one column for `x`"}),
        (CLEAN_CSV.replace("10.5", "10,5"), {"subject": "line 2$", "expected": "at most 5 cells"}),
        (CLEAN_CSV.replace("300", "300 px"), {"subject": "line 4, column x"}),
        (CLEAN_CSV.replace("300", '"1,300"'), {"expected": "thousands separator"}),
        (
            CLEAN_CSV.replace("10.5", "990").replace("300", "1.010"),
            {"subject": "line 4, column x", "expected": "thousands"},
        ),
        (
            CLEAN_CSV + "Total,,3,310.5,24.25\n",
            {"subject": "line 5$", "actual": "row named 'Total'"},
        ),
        (CLEAN_CSV.replace("01,0", "01,0.5"), {"expected": "an integer"}),
        (
            CLEAN_CSV.replace("10.5,20.25", "0.5,1.02").replace("300,4", "0.1,0"),
            {"fix": "--units fractions"},
        ),
        (CLEAN_CSV.replace("10.5,20.25", "960,540"), {"fix": "--screen WIDTHxHEIGHT"}),
        (CLEAN_CSV.replace("x,y", "x,y,Look duration"), {"expected": "a column duration_ms"}),
        (
            CLEAN_CSV.replace("y\n", "y,n\n").replace("25\n", '25,"\n').replace("4\n", '4,"\n'),
            {"fix": "unbalanced quotation mark"},
        ),
        (CLEAN_CSV.encode("utf-16"), {"actual": "UTF-16", "fix": "save it as CSV UTF-8"}),
        (
            CLEAN_CSV.replace("01", "Zoë").encode("cp1252"),
            {"actual": "utf-8", "fix": "save it as CSV UTF-8"},
        ),
        (CLEAN_CSV.replace("01,0", "01,1"), {"fix": "--first-frame 0 or 1"}),
        (CLEAN_CSV.replace("02,1", "02,900").replace("02,2", "02,901"), {"fix": "--first-frame N"}),
        (b"PK\x03\x04 cut off", {"expected": "a complete, readable table"}),
    ],
)
def test_ambiguous_table_is_rejected_with_cause(tmp_path, content, patterns):
    with expect_error(**patterns):
        read_rows(tmp_path, content)


def test_column_overrides_select_columns_by_name(tmp_path):
    content = CLEAN_CSV.replace("video,observer,frame,x,y", "Film,Who,n,GX,GY")
    columns = {"observer": "who", "frame": "N", "x": "gx", "y": "gy"}
    assert read_rows(tmp_path, content, columns=columns) == EXPECTED_ROWS


def test_frame_numbers_start_at_one_when_last_equals_frame_count(tmp_path):
    content = CLEAN_CSV.replace("01,0", "01,1").replace("02,2", "02,50")
    assert [row[1] for row in read_rows(tmp_path, content)] == [0, 0, 49]


def format_timed_rows(column, times, observer="p"):
    return f"video,observer,{column},x,y\n" + "".join(f"a,{observer},{t},5,6\n" for t in times)


@pytest.mark.parametrize(
    ("column", "second"),
    [("time_ms", 1000), ("Time (s)", 1), ("timestamp [µs]", 10**6), ("t", 1), ("time", 10**9)],
)
def test_time_unit_is_inferred_from_name_or_video_duration(tmp_path, column, second):
    write_files(
        tmp_path, {"gaze/all.csv": format_timed_rows(column, [n * second / 4 for n in range(8)])}
    )
    assert read_lab_gaze(tmp_path).rows["a"]["time_ms"].to_list() == list(range(0, 2000, 250))


def test_times_without_unit_or_onset_are_rejected_unless_declared(tmp_path):
    write_files(tmp_path, {"gaze/all.csv": format_timed_rows("time", range(100))})
    with expect_error(fix="--time-unit"):
        read_lab_gaze(tmp_path)
    assert read_lab_gaze(tmp_path, time_unit="ms").rows["a"]["time_ms"].max() == 99

    on_tracker_clocks = format_timed_rows("time_ms", [5000, 5040]) + format_timed_rows(
        "time_ms", [9000, 9080], "q"
    )
    write_files(tmp_path, {"gaze/all.csv": on_tracker_clocks})
    with expect_error(fix="--onset first-sample"):
        read_lab_gaze(tmp_path)
    rows = read_lab_gaze(tmp_path, onset="first-sample").rows["a"]
    assert rows["time_ms"].to_list() == [0, 40, 0, 80]


def test_clock_option_is_required_when_video_starts_after_audio(tmp_path):
    write_files(tmp_path, {"gaze/all.csv": format_timed_rows("time_ms", [1900, 2500])})
    late = {"a": make_video_header(first_frame_s=1.8, audio_start_s=0)}
    with expect_error(actual=r"a by 1\.80 s", fix="--clock container"):
        read_lab_gaze(tmp_path, late)
    assert read_lab_gaze(tmp_path, late, clock="container").rows["a"].height == 2


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        ("Time (ms),Duration [ms]", "40,400"),
        ("onset_s,duration", "0.04,400"),
        ("start_ms,fixation duration", "40,0.4"),
        ("start_s,end_s", "0.04,0.44"),
    ],
)
def test_fixation_onset_and_duration_are_converted_to_ms(tmp_path, columns, cells):
    write_files(tmp_path, {"gaze/all.csv": f"Video,Observer,{columns},X,Y\na,b,{cells},5,6"})
    assert list_rows(read_lab_gaze(tmp_path).rows["a"], "time_ms", "duration_ms") == [(40, 400)]


def test_marked_and_lost_samples_are_dropped(tmp_path):
    rows = ["0,5,6,Fixation", "1,5,6,BLINK", "2,5,6,saccade", "3,0,0,", "4,0,0,", "5,0,6,pursuit"]
    write_files(tmp_path, {"gaze/p.csv": "\n".join(["frame,x,y,event", *rows])})
    assert list_rows(read_lab_gaze(tmp_path).rows["a"], "x", "drop_reason") == [
        *[(5, None), (5, "blink"), (5, "saccade"), (None, None), (None, None), (0, None)]
    ]


SINGLE_ROW_CSV = "frame,x,y\n0,5,6\n"


@pytest.mark.parametrize(
    ("pattern", "template", "observer"),
    [
        ("gaze", "gaze/{observer}_{video}.csv", "P_01"),
        ("gaze", "gaze/{video}/{observer}.tsv", "P_01"),
        ("gaze/**/*.csv", "gaze/{observer}/day 1/{video}_gaze.csv", "P_01/day 1"),
        ("gaze/et-{observer}_{video}.csv", "gaze/et-{observer}_{video}.csv", "P_01"),
    ],
)
def test_video_and_observer_are_parsed_from_path(tmp_path, pattern, template, observer):
    videos = ["clip_1", "clip_10", "clip_1.5x", "Café au lait", "007"]
    files = {template.format(observer="P_01", video=video): SINGLE_ROW_CSV for video in videos}
    write_files(tmp_path, files | {"gaze/README.md": "Pilot", "gaze/.DS_Store": b"\0"})
    rows = read_lab_gaze(tmp_path, videos, pattern).rows
    assert {video: video_rows["observer"].to_list() for video, video_rows in rows.items()} == {
        video: [observer] for video in videos
    }


def test_video_name_matches_after_unicode_normalization(tmp_path):
    write_files(tmp_path, {"gaze/p.csv": "video,frame,x,y\nCaf\u00e9\u00a01,0,5,6"})
    assert list(read_lab_gaze(tmp_path, ["Cafe\u0301 1"]).rows) == ["Cafe\u0301 1"]


def test_video_name_is_not_guessed_when_ambiguous_or_unknown(tmp_path):
    write_files(tmp_path, {"gaze/p.csv": "video,frame,x,y\n7,0,5,6\nb,0,5,6\nB,0,5,6\nintro,0,5,6"})
    with expect_error(actual="'7', which matches 007, 07"):
        read_lab_gaze(tmp_path, ["07", "007", "b"])
    result = read_lab_gaze(tmp_path, ["07", "007", "b"], names={"7": "007"})
    assert (list(result.rows), result.study.unknown_row_counts) == (
        ["007", "b"],
        {"B": 1, "intro": 1},
    )


def test_second_viewing_is_stored_as_separate_observer(tmp_path):
    content = "video,observer,trial,frame,x,y\n" + "".join(
        f"a,p,{trial},{frame},5,6\n" for trial in (1, 2) for frame in (0, 1)
    )
    rows = read_lab_gaze(write_files(tmp_path, {"gaze/all.csv": content})).rows["a"]
    assert rows["observer"].to_list() == ["p", "p", "p (2)", "p (2)"]


def test_invalid_file_is_rejected_among_valid_files(tmp_path):
    write_files(
        tmp_path, {"gaze/p.csv": SINGLE_ROW_CSV, "gaze/q.csv": SINGLE_ROW_CSV.replace("x", "h")}
    )
    with expect_error(subject=r"q\.csv"):
        read_lab_gaze(tmp_path)


def test_custom_reader_returns_columns_and_error_names_its_line(tmp_path):
    code = "def read(path):\n    return {'frame': [0], 'x': [float(path.read_text())], 'y': [2]}\n"
    write_files(tmp_path, {"mine.py": code, "gaze/p.bin": "7"})
    rows = read_lab_gaze(tmp_path, reader="mine.py:read").rows["a"]
    assert list_rows(rows, "observer", "x") == [("p", 7)]
    write_files(tmp_path, {"gaze/q.bin": "seven"})
    with expect_error(subject=r"mine\.py, line 2", expected=r"q\.bin", actual="ValueError"):
        read_lab_gaze(tmp_path, reader="mine.py:read")


def test_path_names_video_only_when_unambiguous(tmp_path):
    def read_files(directory, videos, *files):
        write_files(tmp_path / directory, {f"gaze/{file}.csv": SINGLE_ROW_CSV for file in files})
        return read_lab_gaze(tmp_path / directory, videos)

    pets = read_files("pets", ["dog"], "p01_dog", "p01_cat")
    assert (pets.rows["dog"].height, len(pets.study.unlabeled_presentations)) == (1, 1)
    for directory, videos, files in (
        ("beach", ["beach"], ["p01_beach", "p01_beach_night"]),
        ("numbers", ["1", "2"], ["video_3/subject_1", "video_1/subject_2"]),
        ("subjects", ["1"], ["subject_1", "subject_2"]),
    ):
        with expect_error(fix=r"\{observer\}_\{video\}"):
            read_files(directory, videos, *files)


@pytest.mark.parametrize(
    ("label", "video", "matches"),
    [
        ("Clip1", "clip_01", True),
        ("1_11", "11_1", False),
        ("offset_-200", "offset_200", False),
        ("1.05x", "1.5x", False),
    ],
)
def test_video_name_matches_loosely_except_for_numbers(tmp_path, label, video, matches):
    write_files(tmp_path, {"gaze/p.csv": f"video,frame,x,y\n{label},0,5,6"})
    assert (video in read_lab_gaze(tmp_path, [video]).rows) == matches


@pytest.mark.parametrize(
    ("columns", "cells", "options"),
    [
        ("X,gaze_x,gaze_y", "1,5,6", {}),
        ("X,x,y", "1,5,6", {"columns": {"x": "x"}}),
        ("x,y,Procedure,offset", "5,6,main,9", {}),
        ("x,y,Recording timestamp,Gaze point X,Gaze point Y", "5,6,0,9,9", {}),
    ],
)
def test_unrelated_columns_are_not_read_as_positions(tmp_path, columns, cells, options):
    content = f"video,observer,frame,{columns}\n007,p,0,{cells}"
    assert read_rows(tmp_path, content, **options) == [("p", 0, 5, 6)]


def test_decimal_comma_in_one_column_applies_to_all(tmp_path):
    write_files(tmp_path, {"gaze/p.csv": "time_s;x;y\n0,040;100,000;200,500"})
    assert list_rows(read_lab_gaze(tmp_path).rows["a"], "time_ms", "x", "y") == [(40, 100, 200.5)]


def test_first_frame_inference_ignores_frames_before_playback(tmp_path):
    def infer_first_frame(before):
        rows = "".join(f"a,p,{frame},5,6\n" for frame in [before, before, *range(1, 51)])
        write_files(tmp_path, {"gaze/all.csv": f"video,observer,frame,x,y\n{rows}"})
        return read_lab_gaze(tmp_path).inferred_keys["first_frame"]

    assert infer_first_frame(-1) == 1
    with expect_error(actual="both", fix="--first-frame"):
        infer_first_frame(0)


def test_gaze_is_rejected_when_mostly_outside_video(tmp_path):
    write_files(tmp_path, {"gaze/all.csv": format_timed_rows("frame", range(1, 121))})
    with expect_error(actual="up to 119"):
        read_lab_gaze(tmp_path, first_frame=1)
    on_time = format_timed_rows("time_ms", range(0, 30_000, 100)) + format_timed_rows(
        "time_ms", range(0, 30_000, 100), "q"
    )
    write_files(
        tmp_path,
        {"gaze/all.csv": on_time + format_timed_rows("time_ms", range(5000, 35_000, 100), "r")},
    )
    with expect_error(fix="--onset first-sample"):
        read_lab_gaze(tmp_path, {"a": make_video_header(750)})
    write_files(tmp_path, {"gaze/all.csv": "frame,x,y\n0,-0.2,0.1\n1,0.1,-0.3"})
    with expect_error(fix="--origin centre"):
        read_lab_gaze(tmp_path, units="fractions")


def test_declared_time_unit_is_not_applied_to_file_in_different_unit(tmp_path):
    seconds = [n / 4 for n in range(8)]
    files = {
        "gaze/p.csv": format_timed_rows("time", range(0, 2000, 250)),
        "gaze/q.csv": format_timed_rows("time_s", seconds, "q"),
    }
    rows = read_lab_gaze(write_files(tmp_path, files), time_unit="ms").rows["a"]
    assert rows["time_ms"].to_list() == [*range(0, 2000, 250)] * 2
    write_files(tmp_path, {"gaze/q.csv": format_timed_rows("time", seconds, "q")})
    with expect_error(subject=r"q\.csv", actual="fit the video.s duration in s"):
        read_lab_gaze(tmp_path, time_unit="ms")


def test_fixations_are_read_from_frame_ranges(tmp_path):
    write_files(tmp_path, {"gaze/p.csv": "start_frame,end_frame,x,y\n0,9,5,6"})
    assert list_rows(read_lab_gaze(tmp_path).rows["a"], "frame", "last_frame") == [(0, 9)]


def test_duplicate_gaze_in_two_tables_counts_once(tmp_path):
    content = format_timed_rows("frame", [0, 1])
    rows = read_lab_gaze(
        write_files(tmp_path, {"gaze/all.csv": content, "gaze/p.csv": content})
    ).rows["a"]
    assert Counter(list_rows(rows, "observer", "drop_reason")) == {
        ("p", None): 2,
        ("p", "duplicate"): 2,
    }

    samples = [["time_ms", "x", "y"], [0, 5, 6]]
    book = build_workbook(
        fixations=[["time_ms", "duration_ms", "x", "y"], [0, 99, 5, 6]], samples=samples
    )
    rows = read_lab_gaze(write_files(tmp_path, {"p.xlsx": book}), pattern="p.xlsx").rows["a"]
    assert list_rows(rows, "observer", "duration_ms") == [("p", 0)]
    write_files(
        tmp_path, {"p.xlsx": build_workbook(p=samples, q=[["time_ms", "GX", "GY"], [0, 5, 6]])}
    )
    with expect_error(subject="sheet q"):
        read_lab_gaze(tmp_path, pattern="p.xlsx")
