"""Table exports of eye trackers, with column selections that the real sample files lack."""

import polars as pl
import pytest

from tests.support.gaze_tables import expect_error, format_csv, read_valid_rows
from tests.support.labs import list_rows, make_video_header, read_lab_gaze, write_files

FULL_SCREEN = {"screen": (640, 360)}
REPORT = "RECORDING_SESSION_LABEL,CURRENT_FIX_X,CURRENT_FIX_Y"
FRAMES = "VIDEO_FRAME_INDEX_START,VIDEO_FRAME_INDEX_END"


def read_frame_spans(directory, columns, rows):
    """Return the frame ranges of each video's fixations, clipped to its 50 frames."""
    content = format_csv(f"{REPORT},{columns}", (("p", 50, 60, *row) for row in rows))
    study = read_lab_gaze(write_files(directory, {"gaze/r.txt": content}), "ab", **FULL_SCREEN)
    clipped = pl.col("frame", "last_frame").clip(0, 49)
    return {v: rows.select(clipped).drop_nulls().rows() for v, rows in study.rows.items()}


@pytest.mark.parametrize("base", [0, 1])
def test_data_viewer_keeps_fixations_at_both_ends_of_a_video(tmp_path, base):
    rows = [
        (".", ".", ".", "."),
        (".", "a.xvd", ".", base),
        ("a.xvd", "a.xvd", 2 + base, 49 + base),
        ("a.xvd", "b.xvd", 49 + base, 3 + base),
        ("b.xvd", ".", 6 + base, "."),
    ]
    spans = read_frame_spans(tmp_path, f"VIDEO_NAME_START,VIDEO_NAME_END,{FRAMES}", rows)
    assert spans == {"a": [(0, 0), (2, 49), (49, 49)], "b": [(0, 3), (6, 49)]}


@pytest.mark.parametrize(
    ("name", "suffix"), [("VIDEO_NAME_START", ".xvd"), ("movie", ""), ("item_file", ".mp4")]
)
def test_data_viewer_video_is_named_by_any_one_column(tmp_path, name, suffix):
    first = "." if name == "VIDEO_NAME_START" else f"b{suffix}"
    rows = [(1, f"a{suffix}", 0, 9), (2, first, ".", 4), (2, f"b{suffix}", 5, 9)]
    spans = read_frame_spans(tmp_path, f"TRIAL_INDEX,{name},{FRAMES}", rows)
    assert spans == {"a": [(0, 9)], "b": [(0, 4), (5, 9)]}


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        ("CURRENT_FIX_START,CURRENT_FIX_END", (40, 340)),
        ("CURRENT_FIX_END,CURRENT_FIX_DURATION", (340, 300)),
    ],
)
def test_data_viewer_requires_two_of_start_end_and_duration(tmp_path, columns, cells):
    content = format_csv(f"{REPORT},{columns}", [("p", 50, 60, *cells)])
    options = {"onset": "time_zero", **FULL_SCREEN}
    assert read_valid_rows(tmp_path, content, "time_ms", "duration_ms", **options) == [(40, 300)]


def test_data_viewer_keeps_other_eye_during_one_eye_blink(tmp_path):
    columns = ",".join(
        f"{eye}_{n}" for eye in ("LEFT", "RIGHT") for n in ("GAZE_X", "GAZE_Y", "IN_BLINK")
    )
    rows = [("p", "a", n, 40, 9, int(n > 0), 60, 9, int(n > 1)) for n in range(3)]
    content = format_csv(f"RECORDING_SESSION_LABEL,VIDEO_NAME,VIDEO_FRAME_INDEX,{columns}", rows)
    rows = read_lab_gaze(write_files(tmp_path, {"gaze/r.txt": content}), **FULL_SCREEN).rows["a"]
    assert list_rows(rows, "x", "drop_reason") == [(50, None), (60, None), (None, "blink")]


@pytest.mark.slow
def test_lami_report_counts_frames_from_zero(real_data):
    """The expected counts are the sheet's rows whose start or end frame is not a dot."""
    path = real_data / "lami" / "data" / "raw" / "LAMI_fixationreport_video.xlsx"
    stimuli = (real_data / "lami" / "stimuli").iterdir()
    videos = {video.stem: make_video_header(501, (800, 600)) for video in stimuli}
    study = read_lab_gaze(path.parent, videos, path.name, screen=(1920, 1080), placement="centre")
    rows = pl.concat(study.rows.values()).drop_nulls("frame")
    assert (len(study.rows), rows.height, rows["last_frame"].max()) == (8, 28_288 + 438, 299)
    first = study.rows["LAMI_left_score"].select("observer", "frame", "last_frame").row(0)
    assert first == ("LAMI002", 0, 16)


def format_gazepoint(starts):
    rows = [(v, start + 0.2, 0.5, 0.5, start, 0.2, n) for n, (v, start) in enumerate(starts)]
    return format_csv(
        "MEDIA_NAME,TIME(2024/05/01 09:00:00.000),FPOGX,FPOGY,FPOGS,FPOGD,FPOGID", rows
    )


def test_gazepoint_fixation_times_start_at_media_onset(tmp_path):
    content = format_gazepoint([("b", 0.1), ("b", 0.9), ("a", 0.7), ("a", 1.5)])
    assert read_valid_rows(tmp_path, content, "time_ms", placement="stretch") == [700, 1500]


@pytest.mark.parametrize("starts", [[("b", 0.1), ("a", 2.7)], [("a", 310.2), ("a", 311)]])
def test_gazepoint_fixations_require_onset_on_continuous_clock(tmp_path, starts):
    with expect_error(expected="the video's onset"):
        read_valid_rows(tmp_path, format_gazepoint(starts), "time_ms", placement="stretch")


PRO_LAB = "Participant name,Recording timestamp [ms]"


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        (
            "Gaze point X,Gaze point Y,Presented Media name,Presented Stimulus name",
            (100, 120, "", "a"),
        ),
        ("Fixation point X [DACS px],Fixation point Y [DACS px]", (100, 120)),
        (
            ",".join(f"Gaze point {e} {a}" for e in ("left", "right") for a in "XY"),
            (96, 120, 104, 120),
        ),
    ],
)
def test_pro_lab_reads_alternative_columns_and_screen_size(tmp_path, columns, cells):
    resolution = "Recording resolution width,Recording resolution height"
    rows = (("p", time, 1280, 720, *cells) for time in (9000, 9040))
    content = format_csv(f"{PRO_LAB},{resolution},{columns}", rows)
    options = {"placement": "fit", "onset": "first_sample"}
    assert read_valid_rows(tmp_path, content, "time_ms", "x", "y", **options) == [
        (0, 50, 60),
        (40, 50, 60),
    ]


def test_export_has_two_viewings_when_clock_restarts(tmp_path):
    rows = (("p", time, 50 + n, 60, "a.mp4") for n, time in enumerate([0, 500, 1000] * 2))
    content = format_csv(f"{PRO_LAB},Gaze point X,Gaze point Y,Presented Media name", rows)
    assert (
        read_valid_rows(tmp_path, content, "observer", **FULL_SCREEN) == ["p"] * 3 + ["p (2)"] * 3
    )


def test_tobii_sdk_keeps_the_valid_eye(tmp_path):
    eyes = ",".join(
        f"{eye}_gaze_point_{name}"
        for eye in ("left", "right")
        for name in ("on_display_area_x", "on_display_area_y", "valid")
    )
    rows = [
        (5_000_000, 0.2, 0.5, True, 0.3, 0.5, True),
        (5_040_000, 0.9, 0.9, False, 0.25, 0.5, True),
    ]
    content = format_csv(f"system_time_stamp,{eyes}", rows)
    options = {"placement": "stretch", "onset": "first_sample"}
    assert read_valid_rows(tmp_path, content, "time_ms", "x", **options) == [(0, 160), (40, 160)]


def test_iohub_status_marks_each_eye(tmp_path):
    columns = "logged_time,time,left_gaze_x,left_gaze_y,right_gaze_x,right_gaze_y,status"
    rows = ((n, n / 4, -10, 5, 10, 5, status) for n, status in enumerate([0, 20, 2, 22]))
    assert read_valid_rows(tmp_path, format_csv(columns, rows), "x", **FULL_SCREEN) == [
        320,
        330,
        310,
    ]


def test_imotions_starts_at_its_media_event(tmp_path):
    columns = "Row,Timestamp,SlideEvent,Duration,SourceStimuliName,ET_GazeLeftx,ET_GazeLefty"
    rows = [
        (1, 7000, "StartSlide", 2000, "a", "", "", "", ""),
        (2, 7010, "", 2000, "a", 9, 9, 9, 9),
        (3, 7100, "StartMedia", 2000, "a", "", "", "", ""),
        (4, 7140, "", 2000, "a", 48, 60, 52, 60),
        (5, 7180, "", 2000, "a", -1, -1, 50, 60),
        (6, 7220, "", 2000, "a", -1, -1, -1, -1),
    ]
    content = "#INFO\n#Study name,Pilot\n#DATA\n" + format_csv(
        f"{columns},ET_GazeRightx,ET_GazeRighty", rows
    )
    assert read_valid_rows(tmp_path, content, "time_ms", "x") == [(40, 50), (80, 50)]


PUPIL = "world_timestamp,world_index,confidence,norm_pos_x,norm_pos_y"


@pytest.mark.parametrize("pattern", ["export", "export/gaze_*.csv"])
def test_trimmed_pupil_export_starts_with_the_exported_video(tmp_path, pattern):
    files = {
        "export/gaze_positions.csv": format_csv(
            PUPIL, [(7.5, n, 1, 0.5, 0.25) for n in (702, 749)]
        ),
        "export/pupil_positions.csv": format_csv(f"{PUPIL},diameter", [(7.5, 702, 1, 0.1, 0.1, 9)]),
        "export/export_info.csv": "key,value\r\nFrame Index Range:,700 - 749\r\n",
    }
    rows = read_lab_gaze(write_files(tmp_path, files), pattern=pattern).rows["a"]
    assert list_rows(rows, "frame", "y") == [(2, 270), (49, 270)]


@pytest.mark.parametrize("has_export_info", [True, False])
def test_trimmed_pupil_export_is_matched_to_the_videos_length(tmp_path, has_export_info):
    files = {"gaze/gaze_positions.csv": format_csv(PUPIL, [(7, n, 1, 0.5, 0.5) for n in (5, 54)])}
    if has_export_info:
        files["gaze/export_info.csv"] = "key,value\nFrame Index Range:,5 - 54\n"

    def read_frames(frame_count):
        rows = read_lab_gaze(
            write_files(tmp_path, files), {"a": make_video_header(frame_count)}
        ).rows["a"]
        return rows["frame"].to_list()

    assert (read_frames(50), read_frames(90)) == ([0, 49], [5, 54])
    with expect_error(fix="--first-frame N"):
        read_frames(53)


def test_data_viewer_requires_first_frame_when_one_frame_short(tmp_path):
    with expect_error(fix="--first-frame 0 or 1"):
        read_frame_spans(tmp_path, f"Video,{FRAMES}", [("a", 3, 20), ("a", 22, 49)])


def test_pro_lab_drops_samples_with_two_invalid_eyes(tmp_path):
    states = [("Valid", "Valid"), ("Invalid", "Valid"), ("Invalid", "Invalid")]
    names = "Recording timestamp [ms],Gaze point X,Gaze point Y,Validity left,Validity right"
    content = format_csv(names, ((40 * n, 50 + n, 60, *s) for n, s in enumerate(states)))
    assert read_valid_rows(tmp_path, content, "x", onset="first_sample", **FULL_SCREEN) == [50, 51]


def test_data_viewer_error_names_missing_last_frame_column(tmp_path):
    names = f"{REPORT},CURRENT_FIX_START,CURRENT_FIX_DURATION,VIDEO_FRAME_INDEX_START"
    with expect_error(fix="VIDEO_FRAME_INDEX_END") as error:
        read_valid_rows(
            tmp_path, format_csv(names, [("p", 50, 60, 700, 300, 1)]), "x", **FULL_SCREEN
        )
    assert "--onset-message" not in error.value.fix


def test_export_with_names_on_the_first_row_only_keeps_all_rows(tmp_path):
    rows = [("p", 50, 60, "a.mp4", 0, 900), ("", 70, 60, "", 1000, 1900)]
    content = format_csv(f"{REPORT},video,CURRENT_FIX_START,CURRENT_FIX_END", rows)
    actual = read_valid_rows(tmp_path, content, "observer", "x", onset="time_zero", **FULL_SCREEN)
    assert actual == [("p", 50), ("p", 70)]


def test_gazepoint_first_fixation_is_not_the_first_sample(tmp_path):
    content = format_csv("MEDIA_NAME,FPOGX,FPOGY,FPOGS,FPOGD", [("a", 0.2, 0.3, 0.5, 0.25)])
    assert read_valid_rows(tmp_path, content, "time_ms", onset="first_sample", **FULL_SCREEN) == [
        500
    ]
