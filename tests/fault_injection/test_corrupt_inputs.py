"""A regression case for each kind of defect that fuzzing has found."""

import io
import struct
import tracemalloc

import numpy as np
import pytest
import torch

from avgaze.config.yaml_files import read_yaml
from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.gaze.releases.matlab import (
    convert_tracks_to_rows,
    translate_matlab_errors,
)
from avgaze.preprocessing.gaze.trackers.format_detection import read_gaze_file
from avgaze.preprocessing.media.images import detect_image_format
from avgaze.training.weights.conversion import get_tensor_shapes
from tests.support.fuzzing.mutations import pack_value
from tests.support.fuzzing.packing import pack_7z, pack_image, pack_mat, pack_workbook, pack_zip
from tests.support.fuzzing.targets import FUZZ_TARGETS
from tests.support.labs import list_rows, read_lab_gaze, write_files


def make_eyelink_files(*messages, line="1000\t330\t280\t900"):
    message_lines = "".join(f"MSG\t1000 {message}\n" for message in messages)
    return {"gaze/p.asc": f"** CONVERTED FROM p.edf\nSAMPLES\tGAZE\tLEFT\n{message_lines}{line}\n"}


def make_smi_files(header, row):
    return {"gaze/p.txt": f"## [iView]\n{header}\n{row}\n"}


def make_bids_files(
    columns='"timestamp", "x_coordinate", "y_coordinate"', extra="", event_columns="[]"
):
    return {
        "gaze/sub-1_physio.tsv": "0\t20\t20\n",
        "gaze/sub-1_physio.json": f'{{"Columns": [{columns}], "SamplingFrequency": 25 {extra}}}',
        "gaze/sub-1_physioevents.json": f'{{"Columns": {event_columns}}}',
    }


def make_database_files(**changes):
    info = {"size": np.array([[640, 360]]), "frames": 25}
    values = {"video_names_list": np.array(["a"], object), "videos_info": info}
    return {
        "gaze.mat": pack_mat({"video_database": values | {"fixdata": np.ones((2, 6))} | changes})
    }


def pack_unknown_type(variables, values):
    """Pack `values` with a type code that makes SciPy read past the end of its type table."""
    tag = struct.pack("<2I", 9, values.nbytes)
    return pack_mat(variables).replace(tag, struct.pack("<2I", 0, values.nbytes))


def make_patched_zip(old, new, name="top/AVAD/a/img_1.jpg"):
    return {"a.zip": pack_zip({name: b"0123456789" * 5}).replace(old, new)}


def make_declaration_files(text):
    declaration = f"{{source: own, gaze: {{file: a.csv}}, {text}}}"
    return {"params.yaml": "datasets: {own: {}}", "flows/datasets/own.yaml": declaration}


def make_soundnet_files(value):
    tensors = {key: value.expand(shape) for key, shape in get_tensor_shapes("soundnet").items()}
    torch.save({f"soundnet8.{k[7:]}": t for k, t in tensors.items()}, content := io.BytesIO())
    return {"soundnet": content.getvalue()}


TRACKS, ROWS = np.full((2, 4, 3), 0.5), [[0, 20, 20], ["frame", "x", "y"], [1, 20, 20]]
EVENTS = "Table Header for Fixations:\nKind,Start,End,Location X,Location Y\nFixation L,1,2,3,3"
REPORT = "CURRENT_FIX_START,CURRENT_FIX_DURATION,CURRENT_FIX_X,CURRENT_FIX_Y,VIDEO_FRAME_INDEX_END"
REGRESSION_CASES = [
    ("diem", {"event_data/s1.asc_1_a_640x360.txt": "# 330 300 9 1 640 480 9 1"}, "9 columns"),
    ("tables", {"gaze/a.csv": "0,20,20\nframe,x,y\n1,20,20"}, "line 1.*above the header in line"),
    (
        "spreadsheets",
        {"gaze/a.xlsx": pack_value(pack_workbook({"a": ROWS}))},
        "above the header in line",
    ),
    (
        "tables",
        {"gaze/a.csv": "frame,u\n0,2", "keys": "columns: {x: u, y: u}"},
        "separate columns for x and y",
    ),
    ("tables", {"gaze/a.csv": f"frame,x,y\n0,{'a' * 9000},2"}, r"a \.\.\. a"),
    ("tables", {"gaze/a.csv": "frame,x,y", "keys": "placement: [0, 0, 1e-320, 5]"}, "rectangle"),
    (
        "trackers",
        {"gaze/a.csv": f"{REPORT}\n0,9,20,20,1", "keys": "screen: [640, 360]"},
        "only timestamps",
    ),
    (
        "eyelink",
        make_eyelink_files("!V VFRAME 1 0 0 a.avi resize . 360"),
        "width and height on the screen",
    ),
    ("eyelink", make_eyelink_files(f"!V VFRAME {10**30} 0 0 a.avi"), "a frame number of at most"),
    (
        "eyelink",
        make_eyelink_files("DISPLAY_COORDS 0 0 0 0"),
        "right and bottom after DISPLAY_COORDS",
    ),
    ("eyelink", make_eyelink_files("٣5 VIDEO_ONSET"), "gaze without a video name"),
    (
        "smi",
        make_smi_files("Time,Type,L POR X [px],L POR Y [px],R POR X [px]", "1,SMP,2,2,2"),
        "`y2`",
    ),
    ("smi", {"gaze/p.txt": EVENTS}, "columns of time and of gaze"),
    ("luebeck", {"gaze/a.arff": "@RELATION a\n@ATTRIBUTE time\n@ATTRIBUTE y\n1,2"}, "`x`"),
    ("luebeck", {"gaze/a.coord": f"gaze 64 36\ngeometry distance {'9' * 400}"}, "distance_cm"),
    ("bids", make_bids_files('"timestamp", "x_coordinate", "z"'), "separate column for `y`"),
    (
        "bids",
        make_bids_files(extra=', "StimulusPresentation": {"ScreenSize": [1e999, 1]}'),
        "screen_cm",
    ),
    ("bids", make_bids_files(extra=', "StartTime": NaN'), "StartTime"),
    ("bids", make_bids_files(event_columns="5"), "a list under Columns"),
    ("summe_etmd", {"gaze.mat": pack_mat({"eye_data_all": {"a": TRACKS + 1j}})}, "complex"),
    ("summe_etmd", {"gaze.mat": pack_unknown_type({"eye_data_all": {"a": TRACKS}}, TRACKS)}, "MAT"),
    ("fixation_maps", {"a/fixMap_1.mat": pack_unknown_type({"eyeMap": TRACKS}, TRACKS)}, "eyeMap"),
    ("fixation_maps", {"a/fixMap_1.mat": pack_mat({"eyeMap": np.zeros((0, 4))})}, r"shape \(0"),
    ("fixation_maps", {"a/fixMap_1.mat": pack_mat({"eyeMap": np.diag([1, np.nan])})}, "NaN"),
    ("video_database", make_database_files(video_names_list=np.ones(1)), "names"),
    (
        "video_database",
        make_database_files(video_names_list=np.array(["a", "b"], object)),
        "shorter",
    ),
    (
        "video_database",
        make_database_files(videos_info={"size": [np.inf, 1], "frames": 1}),
        "infx1",
    ),
    ("video_database", make_database_files(fixdata=np.ones((6, 2))), "fixdata has the shape"),
    ("fold_lists", {"AVAD_list_test_fps.txt": f"a {'9' * 5000} 25"}, "line 1"),
    ("tables", {"gaze/a.csv": "0,20,30\nframe,x,y\n"}, "the header first"),
    ("tables", {"gaze/a.csv": b"frame,x,y\r0,1,1\r1,2,2\r\n"}, "one kind of line end"),
    ("archives", make_patched_zip("é".encode(), b"\xff\xff", "é"), "a corrupt or truncated file"),
    (
        "archives",
        make_patched_zip(b"BZh", b"BZ?", "top/AVAD/a/a.wav"),
        "a corrupt or truncated file",
    ),
    ("archives", make_patched_zip(struct.pack("<I", 50), struct.pack("<I", 60)), "50 of 60 bytes"),
    (
        "archives",
        {"a.zip": pack_zip({"top/AVAD/a/img_1.jpg": bytes(99)})[9:]},
        "a corrupt or truncated file",
    ),
    ("archives", {"a.zip": pack_zip({"": b""})}, "entries that match"),
    ("archives", {"a.7z": pack_7z({"a": b"1", "a/b": b"2"})}, "a corrupt or truncated file"),
    ("settings", {"params.yaml": "[" * 2000}, "valid YAML"),
    ("settings", {"params.yaml": "preset: !!bool maybe"}, "valid YAML"),
    ("settings", {"params.yaml": "preset: &a [*a]"}, "50 levels deep"),
    ("settings", make_declaration_files("videos: '{video}/{video}.mp4'"), "at most one"),
    ("settings", make_declaration_files("videos: 'a**/*.mp4'"), "entire path component"),
    ("settings", make_declaration_files('videos: "a\\0"'), "a valid file path"),
    ("settings", make_declaration_files("videos: a, variants: {one: [1]}"), "variants"),
    ("predictions", {"prediction.json": '{"kind": "prediction", "frames": 4294967296}'}, "frames"),
    ("checkpoints", make_soundnet_files(torch.tensor(np.nan)), "finite floats"),
    ("checkpoints", make_soundnet_files(torch.tensor(1j)), "finite floats"),
    ("videos", {"a.wav": b"RIFF\x10\0\0\0WAVEjunk\xff\0\0\0" + bytes(4)}, "FFmpeg"),
]


@pytest.mark.parametrize(
    ("reader", "files", "message"),
    REGRESSION_CASES,
    ids=[f"{reader}: {message}" for reader, _, message in REGRESSION_CASES],
)
def test_reader_reports_known_corruption(tmp_path, reader, files, message):
    with pytest.raises(AvgazeError, match=f"(?s){message}"):
        FUZZ_TARGETS[reader].read(write_files(tmp_path, files))


@pytest.mark.parametrize("preamble", ["screen,640,360\n", "\r", "Title\r\r\n"])
def test_table_reader_keeps_all_rows_after_preamble(tmp_path, preamble):
    write_files(tmp_path, {"gaze/a.csv": f"{preamble}frame,x,y\n0,20,30"})
    assert list_rows(read_lab_gaze(tmp_path).rows["a"], "x", "y") == [(20, 30)]


@pytest.mark.parametrize("data_rows", [[], [[0, None, 20, 30]]])
def test_workbook_reader_accepts_empty_columns(tmp_path, data_rows):
    workbook = pack_workbook({"a": [["frame", "notes", "x", "y"], *data_rows]})
    (recording,) = read_gaze_file(
        write_files(tmp_path, {"a.xlsx": pack_value(workbook)}) / "a.xlsx", {}
    )
    assert list_rows(recording.rows, "x", "y") == [(20, 30)] * len(data_rows)


def test_matlab_reader_rejects_non_text_name():
    with (
        pytest.raises(AvgazeError, match="is not a string"),
        translate_matlab_errors("a.mat", "tracks"),
    ):
        convert_tracks_to_rows("a.mat", b"\xff", TRACKS)  # HDF5 returns bytes if not UTF-8.


def test_weights_reader_allocates_little_for_corrupt_pickle_index(tmp_path):
    np.save(content := io.BytesIO(), {})
    write_files(tmp_path, {"soundnet": content.getvalue()[:128] + b"Nr" + struct.pack("<I", 10**7)})
    tracemalloc.start()
    with pytest.raises(AvgazeError, match="soundnet"):
        FUZZ_TARGETS["checkpoints"].read(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7


@pytest.mark.parametrize("chunk", [b"IDAT", b"IEND"])
def test_png_with_oversized_chunk_is_rejected_before_decoding(chunk):
    png = pack_value(pack_image(np.eye(9, dtype=np.uint8)))
    assert detect_image_format("a", png, "") == "png"
    offset = png.index(chunk)
    with pytest.raises(AvgazeError, match="a complete PNG"):
        detect_image_format("a", png[: offset - 4] + (2**31 - 1).to_bytes(4) + png[offset:], "")


@pytest.mark.filterwarnings("error")
def test_read_yaml_accepts_redefined_anchor(tmp_path):
    write_files(tmp_path, {"a.yaml": "[&a first, *a, &a second, *a]"})
    assert read_yaml(tmp_path / "a.yaml") == ["first", "first", "second", "second"]


def test_readers_treat_overflowing_numbers_as_missing(tmp_path):
    write_files(tmp_path, {"gaze/a.csv": "time_ms,x,y\n0,20,3.4e38\n-inf,20,30\n40,20,30"})
    rows = read_lab_gaze(tmp_path).rows["a"]
    assert list_rows(rows, "time_ms", "y") == [(0, None), (None, 30), (40, 30)]
    write_files(
        tmp_path,
        make_database_files(
            fixdata=np.array([[1e25, 1e25, 0, 9, 20, 20], [1, 1, np.inf, 9, 2, 2]])
        ),
    )
    assert FUZZ_TARGETS["video_database"].read(tmp_path) is None


def test_eyelink_fixations_get_frames_from_frame_messages(tmp_path):
    frames = "".join(f"MSG {1000 + 40 * n} !V VFRAME {n + 1} 0 0 a.avi\n" for n in range(5))
    write_files(
        tmp_path, {"gaze/p.asc": f"EVENTS GAZE LEFT\n{frames}EFIX L 1050 1130 80 20 30 900\n"}
    )
    assert list_rows(read_lab_gaze(tmp_path).rows["a"], "frame", "last_frame", "x") == [(1, 3, 20)]
