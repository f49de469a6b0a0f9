"""Real exports, compared with values that plain Python parses from their text."""

import csv
import gzip
from collections import Counter

import polars as pl
import pytest

from avgaze.preprocessing.gaze.trackers.format_detection import read_gaze_file
from tests.support.gaze_tables import expect_error
from tests.support.labs import make_video_header, read_lab_gaze

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def exports(real_data):
    return real_data / "tracker-exports"


def find_export(exports, pattern):
    (path,) = exports.rglob(pattern)
    return path


def read_recording(path):
    (recording,) = read_gaze_file(path, {}, list(path.parent.iterdir()))
    return recording


def read_text_lines(path):
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return content.decode("utf-8-sig", "replace").splitlines()


def read_csv_rows(path, separator=","):
    return list(csv.DictReader(read_text_lines(path), delimiter=separator))


def get_valid_rows(recording):
    return recording.rows.filter(pl.col("drop_reason").is_null()).drop_nulls(["x", "y"])


def get_approximate_first_row(rows, *columns):
    return pytest.approx(rows.select(columns).row(0), rel=1e-14)


def parse_numbers(row, *names):
    return tuple(float(row[name].replace(",", ".")) for name in names)


@pytest.mark.parametrize(
    ("name", "screen", "start"),
    [
        ("eyelink_data_example.asc", (1680, 1050), (1835009, 1702.6, 1026.3)),
        ("bino250.asc.gz", (1024, 768), (5402374, 515.5, 392.75)),
        ("mono500.asc.gz", (1024, 768), (7196720, 512.8, 394.5)),
        ("monoRemote250.asc.gz", (1024, 768), (12976172, 513.2, 402.0)),
    ],
)
def test_eyelink_samples_match_source_text(exports, name, screen, start):
    path = find_export(exports, name)
    words = [line.split() for line in read_text_lines(path) if line.strip()]
    events = [(w[0], w[1], int(w[2]), int(w[3])) for w in words if w[0] in ("EBLINK", "ESACC")]
    blinks = [event for event in events if event[0] == "EBLINK"]
    eyes = next(w for w in words if w[0] == "SAMPLES")
    eyes = [name[0] for name in ("LEFT", "RIGHT") if name in eyes]

    def get_eye_state(eye, time, x):
        active = [e for e in events if e[1] == eye and e[2] <= time <= e[3]]
        if x == "." or any(b[1] == eye and e[2] <= b[2] <= e[3] for e in active for b in blinks):
            return "lost"
        return "saccade" if active else "tracked"

    samples = [line.split() for line in read_text_lines(path) if line[:1].isdigit()]
    states = (
        {get_eye_state(eye, int(cells[0]), x) for eye, x in zip(eyes, cells[1::3], strict=False)}
        for cells in samples
    )
    expected_count = sum(state - {"lost"} == {"tracked"} for state in states)
    recording = read_recording(path)
    assert (recording.rows.height, get_valid_rows(recording).height) == (
        len(samples),
        expected_count,
    )
    assert get_approximate_first_row(recording.rows, "time", "x", "y") == start
    assert recording.space.screen == screen


def test_eyelink_onset_is_message_time_minus_offset(exports):
    path = find_export(exports, "mono500.asc.gz")
    options = {"placement": "centre", "names": {"trial 0": "a", "trial 3": "b"}}
    with expect_error(actual="Target_display", fix="--onset-message"):
        read_lab_gaze(path.parent, "ab", path.name, **options)
    study = read_lab_gaze(
        path.parent, "ab", path.name, messages={"onset": "Target_display"}, **options
    )
    # MSG 7197300 -14 Target_display, and MSG 7205100 -14 Target_display.
    assert [study.study.presentations[video][0].onset for video in "ab"] == [7197314, 7205114]
    assert [presentation.trial for presentation in study.study.unlabeled_presentations] == [
        "1",
        "2",
    ]
    sample = next(line.split() for line in read_text_lines(path) if line.startswith("7197314"))
    in_video = (0, float(sample[1]) - 192, float(sample[2]) - 204)
    assert get_approximate_first_row(study.rows["a"], "time_ms", "x", "y") == in_video


def test_eyelink_href_units_are_rejected(exports):
    with expect_error(actual="HREF units", fix="edf2asc -sg"):
        read_recording(find_export(exports, "test_eyelink_HREF.asc"))


def test_data_viewer_fixation_report_matches_source_text(exports):
    path = find_export(exports, "FixData_v1_N15.xls")
    raw_rows, rows = read_csv_rows(path, "\t"), read_recording(path).rows
    assert Counter(rows["observer"]) == Counter(row["RECORDING_SESSION_LABEL"] for row in raw_rows)
    assert get_approximate_first_row(rows, "time", "duration_ms", "x", "y") == (
        22,
        786,
        511.8,
        417.5,
    )
    options = {"columns": {"video": "Target"}, "screen": (1024, 768), "placement": "stretch"}
    study = read_lab_gaze(path.parent, ["pistol"], path.name, onset="time_zero", **options)
    assert study.rows["pistol"].height == sum(row["Target"] == "pistol" for row in raw_rows)
    assert study.rows["pistol"]["observer"].n_unique() == 15


def test_smi_samples_match_source_text(exports):
    path = find_export(exports, "smi_data_example_recording1_Samples.txt")
    raw_rows = [line.split("\t") for line in read_text_lines(path) if "\tSMP\t" in line]
    tracked_rows = [cells for cells in raw_rows if cells[9:11] != ["0.00", "0.00"]]
    recording = read_recording(path)
    assert (recording.rows.height, get_valid_rows(recording).height) == (56116, len(tracked_rows))
    assert get_approximate_first_row(get_valid_rows(recording), "time", "x", "y") == parse_numbers(
        tracked_rows[0], 0, 9, 10
    )
    space = recording.space
    assert (space.screen, space.screen_cm, space.distance_cm) == ((1024, 768), (30, 20), 80)
    messages = {"onset": "Trigger-{video}-T", "end": "EndTrial"}
    study = read_lab_gaze(path.parent, ["2"], path.name, messages=messages, placement="fit")
    assert len(study.study.unknown_row_counts) == 34
    expected_count = sum(2707351244 <= int(cells[0]) < 2727341139 for cells in raw_rows)
    assert study.rows["2"].height == expected_count


def test_smi_samples_are_read_without_preamble(real_data):
    root, path = real_data / "dhf1k", real_data / "dhf1k/exportdata_train/P01/P01_Trail002.txt"
    pattern = "exportdata_train/{observer}/{observer}_Trail{video}.txt"
    options = {"screen": (1440, 900), "placement": "fit", "onset": "first_sample"}
    rows = read_lab_gaze(root, {"002": make_video_header(783)}, pattern, **options).rows["002"]
    assert (rows.height, rows["observer"].n_unique()) == (115_357, 17)
    x, y = parse_numbers(read_csv_rows(path, "\t")[0], "L POR X [px]", "L POR Y [px]")
    assert get_approximate_first_row(rows, "time_ms", "x", "y") == (0, x * 4 / 9, (y - 45) * 4 / 9)
    assert read_recording(path).unused_columns == ("L Dia X [px]", "L Dia Y [px]")


def test_smi_events_use_one_eye_and_start_at_stimulus(exports):
    path = find_export(exports, "SMI_Sample_67_Events.txt")
    texts = read_text_lines(path)
    kinds = Counter(line.split(",")[0] for line in texts)
    recording = read_recording(path)
    assert recording.rows.height == kinds["Fixation L"] + kinds["Fixation R"]
    valid_kinds = Counter(
        texts[line - 1].split(",")[0] for line in get_valid_rows(recording)["line"]
    )
    # 19 of the left eye's fixations have an axis at 0. The right eye's is kept where L is lost.
    assert valid_kinds == {"Fixation L": kinds["Fixation L"] - 19, "Fixation R": 1}
    assert 0 not in {*recording.rows["x"], *recording.rows["y"]}
    options = {"screen": (1920, 1440), "placement": "stretch"}
    (rows,) = read_lab_gaze(
        path.parent, ["mt430pn56168-scrrec"], path.name, **options
    ).rows.values()
    assert get_approximate_first_row(rows, "time_ms", "duration_ms", "x", "y") == (
        93.630,
        241.786,
        951.83 / 3,
        791.40 / 4,
    )


def test_tobii_studio_matches_source_text(exports):
    path = find_export(exports, "Rec 04-All-Data-2stimuli.tsv")
    raw_rows = [row for row in read_csv_rows(path, "\t") if not row["Event"]]
    tracked_rows = [
        row for row in raw_rows if min(parse_numbers(row, "ValidityLeft", "ValidityRight")) < 2
    ]
    recording = read_recording(path)
    assert (recording.rows.height, get_valid_rows(recording).height) == (
        len(raw_rows),
        len(tracked_rows),
    )
    assert get_approximate_first_row(recording.rows, "time", "x", "y") == (18, 640, 269)
    stimulus_rows = [row for row in tracked_rows if row["StimuliName"] == "SMI Label.bmp"]
    size = parse_numbers(stimulus_rows[0], "MediaWidth", "MediaHeight")
    videos, names = {"a": make_video_header(size=size)}, {"SMI Label.bmp": "a"}
    rows = read_lab_gaze(path.parent, videos, path.name, names=names).rows["a"].drop_nulls("x")
    mapped = [
        parse_numbers(row, "MappedGazeDataPointX", "MappedGazeDataPointY") for row in stimulus_rows
    ]
    assert rows.select("x", "y").rows() == mapped  # Tobii's own mapping.


def test_tobii_e_prime_matches_source_text(exports):
    path = find_export(exports, "*.gazedata")
    raw_rows, recording = read_csv_rows(path, "\t"), read_recording(path)
    tracked_count = sum(
        min(parse_numbers(row, "ValidityLeftEye", "ValidityRightEye")) < 2 for row in raw_rows
    )
    assert (recording.rows.height, get_valid_rows(recording).height) == (
        len(raw_rows),
        tracked_count,
    )
    means = (0.3549619 + 0.3668185) / 2, (0.4389255 + 0.4485955) / 2
    assert get_approximate_first_row(recording.rows, "time", "x", "y") == (1360680900777.68, *means)
    assert recording.rows["observer"][0] == "001"


def test_gazepoint_matches_source_text(exports):
    path = find_export(exports, "User 1_all_gaze.csv")
    raw_rows, samples = read_csv_rows(path), read_recording(path)
    tracked_rows = [
        row for row in raw_rows if (row["BPOGV"], row["FPOGV"], row["BKID"]) == ("1", "1", "0")
    ]
    assert (samples.rows.height, get_valid_rows(samples).height) == (
        len(raw_rows),
        len(tracked_rows),
    )
    assert get_approximate_first_row(get_valid_rows(samples), "x", "y") == parse_numbers(
        tracked_rows[0], "BPOGX", "BPOGY"
    )
    fixations = read_recording(path.with_name("User 1_fixations.csv"))
    assert get_valid_rows(fixations).height == len(read_csv_rows(fixations.path))
    assert get_approximate_first_row(fixations.rows, "time", "end", "x", "y") == (
        0,
        0.23007,
        0.43988,
        0.44991,
    )

    study = read_lab_gaze(
        path.parents[1], "a", "data", names={"NewMedia0": "a"}, placement="stretch"
    )
    assert study.rows["a"].height == len(raw_rows)  # The fixation export is skipped as a duplicate.
    assert study.rows["a"]["observer"][0] == "User 1"
    assert get_approximate_first_row(study.rows["a"][-1], "time_ms", "x") == (
        19123.69,
        0.62054 * 640,
    )


def test_pupil_player_matches_source_text(exports):
    path = find_export(exports, "gaze_positions.csv")
    raw_rows, samples = read_csv_rows(path), read_recording(path)
    confident_count = sum(float(row["confidence"]) >= 0.6 for row in raw_rows)
    assert (samples.rows.height, get_valid_rows(samples).height) == (len(raw_rows), confident_count)
    rows = read_lab_gaze(path.parent, {"world": make_video_header(1000)}, path.name).rows["world"]
    x, y = parse_numbers(raw_rows[0], "norm_pos_x", "norm_pos_y")
    assert get_approximate_first_row(rows, "frame", "x", "y") == (417, x * 640, (1 - y) * 360)
    fixations = read_recording(path.with_name("fixations.csv"))
    assert fixations.rows.height == len(read_csv_rows(fixations.path))
    assert get_approximate_first_row(fixations.rows, "frame", "last_frame", "x") == (
        417,
        423,
        0.5006076206214289,
    )


def test_pupil_cloud_matches_source_text(exports):
    path = find_export(exports, "Pupil Invisible/gaze.csv")
    raw_rows, samples = read_csv_rows(path), read_recording(path)
    open_eye_count = sum(not row["blink id"] for row in raw_rows)
    assert (samples.rows.height, get_valid_rows(samples).height) == (len(raw_rows), open_eye_count)
    fixations = read_recording(path.with_name("fixations.csv"))
    assert fixations.rows.height == len(read_csv_rows(fixations.path))
    assert get_approximate_first_row(fixations.rows, "x", "y") == (632.541, 643.173)

    frames = [
        int(row["timestamp [ns]"]) for row in read_csv_rows(path.with_name("world_timestamps.csv"))
    ]
    expected_frames = [
        sum(frame_time <= int(row["timestamp [ns]"]) for frame_time in frames) - 1
        for row in raw_rows[:300]
    ]
    videos = {"scene": make_video_header(len(frames), (1088, 1080))}
    rows = read_lab_gaze(path.parents[1], videos, "Pupil Invisible").rows["scene"]
    assert rows["frame"].head(300).to_list() == expected_frames
    assert get_approximate_first_row(rows, "x", "y") == (629.146, 647.936)


def test_bids_matches_source_text(exports):
    path = find_export(exports, "*_physio.tsv.gz")
    raw_rows, recording = [line.split("\t") for line in read_text_lines(path)], read_recording(path)
    assert recording.rows.height == len(raw_rows)
    assert get_approximate_first_row(recording.rows, "time", "x", "y") == parse_numbers(
        raw_rows[0], 0, 1, 2
    )
    assert (recording.rows["time"][-1], recording.space.screen) == (5000, (800, 600))
    options = {"placement": "centre", "onset": "time_zero"}
    rows = read_lab_gaze(path.parents[4], "a", "eyetracking*/**/*physio.tsv.gz", **options).rows[
        "a"
    ]
    assert (rows["observer"][0], rows["x"][0]) == ("sub-EP10", float(raw_rows[0][1]) - 80)


@pytest.mark.parametrize(
    ("name", "screen", "distance_cm"),
    [
        ("dsf_coord_data_example.coord", (1280, 720), 45),
        ("s1_actioncliptest00001.txt", (576, 304), 75.3),
        ("arff_data_example.arff", (1280, 720), 45),
    ],
)
def test_luebeck_matches_source_text(exports, name, screen, distance_cm):
    path = find_export(exports, name)
    raw_rows = [
        line.replace(",", " ").split() for line in read_text_lines(path) if line[:1].isdigit()
    ]
    recording = read_recording(path)
    tracked_count = sum(float(cells[3]) > 0 for cells in raw_rows)
    assert (recording.rows.height, get_valid_rows(recording).height) == (
        len(raw_rows),
        tracked_count,
    )
    assert (recording.space.screen, recording.space.distance_cm) == (screen, distance_cm)
    half = {"a": make_video_header(size=(screen[0] / 2, screen[1] / 2))}
    time_us, x, y = parse_numbers(raw_rows[0], 0, 1, 2)
    rows = read_lab_gaze(path.parent, half, path.name).rows["a"]
    assert get_approximate_first_row(rows, "time_ms", "x", "y") == (time_us / 1000, x / 2, y / 2)


@pytest.mark.parametrize(
    "name", ["events.csv", "world_timestamps.csv", "*_physio.json", "dataset_description.json"]
)
def test_sidecar_is_rejected_without_recording(exports, name):
    path = find_export(exports, name)
    with expect_error(expected="a tracker's export, or a header"):
        read_lab_gaze(path.parent, "a", path.name)
