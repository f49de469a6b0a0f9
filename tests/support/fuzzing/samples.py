"""Small, valid, synthetic files of each kind that avgaze reads, for the fuzzer to mutate."""

import io
import subprocess
import tempfile
import zipfile
from functools import cache, partial
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import polars as pl
from ruamel.yaml import YAML
from scipy.sparse import csc_array

from avgaze.config.declaration_loader import BUILT_IN_DIRECTORY
from avgaze.preprocessing.media.ffmpeg_process import find_executable
from avgaze.workspace_ops.presets import PRESETS
from tests.support.fuzzing.mutations import PackedValue
from tests.support.fuzzing.packing import (
    Files,
    pack_7z,
    pack_gzip,
    pack_image,
    pack_json,
    pack_mat,
    pack_mat_7_3,
    pack_parquet,
    pack_tar,
    pack_workbook,
    pack_zip,
)

WIDTH, HEIGHT, FRAME_COUNT = 640, 360, 25
LINE_MARKER = "0.40625"  # In every line of gaze, so that the lines can be counted.
_Y = f"18{LINE_MARKER}"
_CENTERED_SETTINGS = {"screen": [1280, 720], "placement": "centre"}


def _pack_matlab(rng: Random, variables: Files, *others: Any) -> PackedValue:
    return PackedValue(
        variables, rng.choice([pack_mat, partial(pack_mat, compressed=True), *others])
    )


def _format_lines(header: str, line: str, separator: str = ",") -> bytes:
    """Return `header` and one `line` per frame, with `|` replaced by `separator`."""
    lines = (
        line.format(
            n=n, n1=n + 1, ms=40 * n, end=40 * n + 39, s=n / 25, x=330 + n, y=_Y, f=LINE_MARKER
        )
        for n in range(FRAME_COUNT)
    )
    return "\n".join([*filter(None, [header]), *lines, ""]).replace("|", separator).encode()


def _make_study(files: Files, **keys: Any) -> Files:
    return {f"gaze/{name}": content for name, content in files.items()} | {"keys": pack_json(keys)}


def make_tables(rng: Random) -> Files:
    header, line, keys = rng.choice(
        [
            ("video|observer|frame|x|y", "a|p{n}|{n}|{x}|{y}", {}),
            ('"video"|"observer"|"time_ms"|"x"|"y"', '"a.mp4"|"007"|{ms}|{x}|{y}', {}),
            ("# Notes\nclip|subj|onset|dur|fix_x|fix_y", "b|p|{ms}|39|{x}|{y}", {}),
            ("trial|t|x|y|event", "1|{s}|{x}|{y}|fixation", {"onset": "first_sample"}),
            ("first_frame|last_frame|x|y", "{n1}|{n1}|0.5|{f}", {"units": "fractions"}),
            (
                "start_s|end_s|x|y",
                "{s}|1|{x}|{y}",
                _CENTERED_SETTINGS | {"correct": {"shift_ms": 5}},
            ),
            ("when|u|v", "{n}|{x}|{y}", {"columns": {"frame": "when", "x": "u", "y": "v"}}),
        ]
    )
    text = _format_lines(header, line, rng.choice(",;\t|"))
    one, two, zipped = {"a.csv": text}, {"p_a.csv": text, "q_a.csv": text}, pack_gzip(text)
    return _make_study(rng.choice([one, one, two, {"p_a.csv.gz": zipped}]), **keys)


def make_trackers(rng: Random) -> Files:
    viewer, media = "RECORDING_SESSION_LABEL|", "|a.mp4|0|0|640|360"
    header, line = rng.choice(
        [
            (
                f"{viewer}CURRENT_FIX_START|CURRENT_FIX_DURATION|CURRENT_FIX_X|CURRENT_FIX_Y|"
                "VIDEO_NAME_START|VIDEO_FRAME_INDEX_START|VIDEO_FRAME_INDEX_END",
                "p|{ms}|39|{x}|{y}|a.xvd|{n1}|{n1}",
            ),
            (
                f"{viewer}TRIAL_INDEX|TIMESTAMP|LEFT_GAZE_X|LEFT_GAZE_Y|RIGHT_GAZE_X|RIGHT_GAZE_Y|"
                "LEFT_IN_BLINK|VIDEO_NAME|VIDEO_FRAME_INDEX|SAMPLE_MESSAGE",
                "p|1|{ms}|{x}|{y}|340|200|0|a.xvd|{n1}|.",
            ),
            (
                "Recording timestamp [ms]|Sensor|Participant name|Event|Gaze point X|Gaze point Y|"
                "Presented Media name|Presented Media position X|Presented Media position Y|"
                f"Presented Media width|Presented Media height\n0||p|VideoStimulusStart||{media}",
                "{ms}|Eye Tracker|p||{x}|{y}" + media,
            ),
            (
                "Timestamp|GazePointX|GazePointY|ValidityLeft|ValidityRight|Event|StimuliName|"
                "MediaPosX|MediaPosY|MediaWidth|MediaHeight",
                "{ms}|{x}|{y}|0|4|" + media,
            ),
            (
                "Subject|TrialId|TETTime|XGazePosLeftEye|YGazePosLeftEye|XGazePosRightEye|"
                "YGazePosRightEye|ValidityLeftEye|ValidityRightEye",
                "1|a|{ms}|0.5|{f}|0.5|0.5|0|0",
            ),
            (
                "MEDIA_NAME|TIME(2020/01/01)|BPOGX|BPOGY|BPOGV|BKID|FPOGID|FPOGX|FPOGY|FPOGS|FPOGD|"
                "FPOGV|USER",
                "a|{s}|0.5|{f}|1|0|{n}|0.5|0.5|{s}|0.03|1|",
            ),
            ("gaze_timestamp|world_index|confidence|norm_pos_x|norm_pos_y", "{s}|{n}|1|0.5|{f}"),
            ("start_frame_index|end_frame_index|norm_pos_x|norm_pos_y", "{n}|{n1}|0.5|{f}"),
            ("timestamp [ns]|gaze x [px]|gaze y [px]|worn|blink id", "{ms}000000|{x}|{y}|1|"),
            (
                "start timestamp [ns]|end timestamp [ns]|fixation x [px]|fixation y [px]",
                "{ms}000000|{end}000000|{x}|{y}",
            ),
        ]
    )
    files = {"a/gaze.csv": _format_lines(header, line, rng.choice(",\t"))}
    if "[ns]" in header:
        files["a/world_timestamps.csv"] = _format_lines("timestamp [ns]", "{ms}000000")
    keys = {"screen": [640, 360]} if header.startswith((viewer, "Subject", "MEDIA")) else {}
    return _make_study(files, **keys, **({"onset": "first_sample"} if "TET" in header else {}))


def make_spreadsheets(rng: Random) -> Files:
    frames = np.arange(8)
    columns = {"video": ["a"] * 8, "observer": [7] * 8, rng.choice(["frame", "time_ms"]): frames}
    columns |= {"x": 330.5 + frames, "y": 180.5 + frames}
    rows = [list(columns), *map(list, pl.DataFrame(columns).rows())]
    workbook = PackedValue(
        rng.choice([{"gaze": rows}, {"notes": [["A"]], "gaze": rows}]), pack_workbook
    )
    return _make_study(
        rng.choice([{"a.xlsx": workbook}, {"a.parquet": PackedValue(columns, pack_parquet)}])
    )


def make_eyelink(rng: Random) -> Files:
    kind, line = rng.choice(
        [
            ("SAMPLES|GAZE|LEFT|RATE|25", "1{ms:03}|{x}|{y}|900.0|..."),
            ("SAMPLES|GAZE|LEFT|RIGHT", "1{ms:03}|{x}|{y}|900.0|.|.|0.0|....."),
            ("EVENTS|GAZE|LEFT|RIGHT", "EFIX L 1{ms:03}|1{end:03}|40|{x}|{y}|900"),
        ]
    )
    messages, line, keys = rng.choice(
        [
            ("MSG|1000 -5 VIDEO_ONSET\nMSG|1990 !V TRIAL_VAR movie a", line, {}),
            ("", "MSG|1{ms:03} 0 !V VFRAME {n1} 320 180 ../a.avi resize 640 360\n" + line, {}),
            ("MSG|1000 show a now", line, {"messages": {"onset": "show {video} now"}}),
            ("MSG|1000 b.mp4", "MSG|1{ms:03} F {n}\n" + line, {"messages": {"frame": "F {frame}"}}),
        ]
    )
    header = (
        f"** CONVERTED FROM p.edf\nMSG|1 DISPLAY_COORDS 0 0 1279 719\nMSG|900 TRIALID 1\n{kind}"
    )
    header += f"\n{messages}\nEBLINK L 1140|1170|30\nESACC L 1300|1340|40\nMSG|1950 blank_screen"
    return _make_study({"p.asc": _format_lines(header, line, "\t")}, placement="fit", **keys)


def make_smi(rng: Random) -> Files:
    samples = _format_lines(
        "## [iView]\n## Calibration Area:|640|360\n## Stimulus Dimension [mm]:|300|200\n"
        "## Head Distance [mm]:|700\nTime|Type|Trial|L POR X [px]|L POR Y [px]|R POR X [px]|"
        "R POR Y [px]|L Event Info\n1000000|MSG|1|# Message: a.avi",
        "1{ms:03}000|SMP|1|{x}|{y}|0.00|0.00|Fixation",
        "\t",
    )
    events = _format_lines(
        "Calibration Area: 640 360\nTable Header for Fixations:\n"
        "Event Type|Trial|Number|Start|End|Duration|Location X|Location Y\n"
        "UserEvent|1|1|1000000|# Message: a.avi\nSaccade L|1|1|5|6|1|3|3",
        "Fixation L|1|{n1}|1{ms:03}000|1{end:03}000|39000|{x}|{y}",
    )
    return _make_study({"p.txt": rng.choice([samples, events])})


def make_luebeck(rng: Random) -> Files:
    header = "gaze 1280 720\ngeometry distance 0.45 width 0.40 height 0.22"
    stated = {"width_px": 1280, "height_px": 720, "width_mm": 400, "height_mm": 225}
    arff = ["@RELATION gaze", *(f"%@METADATA {name} {value}" for name, value in stated.items())]
    arff += [f"@ATTRIBUTE {name} NUMERIC" for name in ("time", "x", "y", "confidence")]
    arff += ["%@METADATA distance_mm 450", "@ATTRIBUTE EYE_MOVEMENT_TYPE {FIX,BLINK}", "@DATA"]
    coord = {"p_a.coord": _format_lines(header, "{ms}000 {x} {y} 1")}
    return _make_study(
        rng.choice([coord, {"p_a.arff": _format_lines("\n".join(arff), "{ms}000|{x}|{y}|1|FIX")}])
    )


def make_bids(rng: Random) -> Files:
    run = "sub-01/beh/sub-01_task-film_"
    metadata = {"Columns": ["timestamp", "x_coordinate", "y_coordinate"], "SamplingFrequency": 25}
    metadata |= {"StartTime": 0, "timestamp": {"Units": rng.choice(["ms", ""])}}
    screen = {"ScreenResolution": [640, 360], "ScreenSize": [0.4, 0.2], "ScreenDistance": 0.6}
    screen |= {"ScreenOrigin": ["top", "left"]}
    events = b"onset\tduration\tstim_file\ttrial_type\n0\t0.5\ta.mp4\tfilm\n0.5\tn/a\tb.mp4\tfilm\n"
    return _make_study(
        {
            "task-film_physio.json": pack_json(metadata | {"x_coordinate": {"Units": "pixel"}}),
            "task-film_events.json": pack_json({"StimulusPresentation": screen}),
            f"{run}events.tsv": events,
            f"{run}recording-eye1_physio.tsv.gz": pack_gzip(
                _format_lines("", "7{ms:03}\t{x}\t{y}")
            ),
            f"{run}physioevents.json": pack_json({"Columns": ["onset", "duration", "trial_type"]}),
            f"{run}recording-eye1_physioevents.tsv.gz": pack_gzip(b"7600\t0.1\tblink\n"),
        }
    )


def make_diem(rng: Random) -> Files:
    text = _format_lines("", "{n1}|{x}|3{f}e1|900.0|1|640|480|900.0|1", rng.choice("\t "))
    return {f"event_data/{observer}.asc_1_a_640x360.txt": text for observer in ("s1", "s2")}


def make_ucf_sports(rng: Random) -> Files:
    text = _format_lines("", "{ms}000 30.1 700.5 {x} {y} " + rng.choice("FFFSB"))
    return {f"samples/{observer}_Lifting-001.avi.txt": text for observer in ("001", "017")} | {
        "geometry.txt": b"0.60\t0.475\t0.295\t1280\t720\n",
        "resolution.txt": b"Diving-001.avi\t720\t404\t10\nLifting-001.avi\t640\t360\t25\n",
    }


def _make_tracks(rng: Random, scale: float) -> Any:
    return scale * np.random.default_rng(rng.randrange(100)).uniform(0.3, 0.7, (2, 6, 3))


def make_coutrot(rng: Random) -> Files:
    info = {"fps": 25, "vidwidth": WIDTH, "vidheight": HEIGHT, "nframe": 6}
    clips = {f"clip_{n}": {"data": _make_tracks(rng, HEIGHT), "info": info} for n in (1, 2)}
    conditions = {"OriginalSounds": clips, "FacesSounds": {"clip_3": clips["clip_1"]}}
    return {"gaze.mat": _pack_matlab(rng, {"Coutrot_Database1": conditions}, pack_mat_7_3)}


def make_summe_etmd(rng: Random) -> Files:
    videos = {"a": _make_tracks(rng, 1), "b": _make_tracks(rng, 1)}
    return {"gaze.mat": _pack_matlab(rng, {"eye_data_all": videos}, pack_mat_7_3)}


def make_video_database(rng: Random) -> Files:
    database = {
        "video_names_list": np.array(["a", "b"], object),
        "videos_info": {"size": np.array([[WIDTH, HEIGHT]] * 2), "frames": np.array([25, 25])},
        "fixdata": np.array([[1 + n % 3, 1 + n % 2, 90 * n, 200, 330, 180] for n in range(8)]),
    }
    return {"gaze.mat": _pack_matlab(rng, {"video_database": database})}


def make_fixation_maps(rng: Random) -> Files:
    fixated = np.eye(12, 16, dtype=rng.choice([np.uint8, np.float64]))
    sparse = PackedValue(fixated, lambda pixels: {"eyeMap": csc_array(pixels)})
    mat = _pack_matlab(rng, rng.choice([{"eyeMap": fixated}, {"eyeMap": fixated}, sparse]))
    if rng.random() < 0.25:
        return {f"a/fixMap_{n}.png": pack_image(255 * fixated.astype(np.uint8)) for n in (1, 2)}
    return {f"a/fixMap_{n}.mat": mat for n in (1, 2, 3)}


def make_fold_lists(rng: Random) -> Files:
    fps = rng.choice(["25", "24.999750", "29.970030"])
    lines = [f"{video} 20 {fps}\n".encode() for video in ("a", "b", "c")]
    return {
        f"AVAD_list_{role}_{k}_fps.txt": b"".join(chosen)
        for k in (1, 2)
        for role, chosen in (("test", [lines[k]]), ("train", lines[:k] + lines[k + 1 :]))
    }


def make_archives(rng: Random) -> Files:
    members: Files = {f"top/AVAD/a/img_{n}.jpg": rng.randbytes(40) * 3 for n in (1, 2)}
    members |= {"top/AVAD/a/a.wav": bytes(90), f"{'long' * 30}/é.txt": b"notes"}
    linked = members | {"top/AVAD/b/img_1.jpg": "../a/img_1.jpg"}
    name, pack = rng.choice([("a.zip", pack_zip), ("a.tar.gz", pack_tar), ("a.7z", pack_7z)])
    return {name: PackedValue(members if pack is pack_7z else rng.choice([members, linked]), pack)}


@cache
def _load_settings_file(path: Path) -> PackedValue:
    def dump_yaml(value: Any) -> bytes:
        yaml = YAML(typ="safe")
        yaml.default_flow_style = False
        yaml.dump(value, content := io.BytesIO())
        return content.getvalue()

    return PackedValue(YAML(typ="safe").load(path), dump_yaml)


def make_settings(rng: Random) -> Files:
    if rng.random() < 0.3:
        return {"params.yaml": _load_settings_file(rng.choice(list(PRESETS.values())))}
    gaze = {"files": "gaze/{observer}_{video}.csv", "names": {"x": "a"}, "columns": {"x": "u"}}
    gaze |= {"placement": [0, 0, 64, 48], "messages": {"onset": "go {video}"}, "first_frame": 1}
    variants = {"heard": None, "silent": {"heard": False}}
    videos = rng.choice(["videos/{video}.{mp4,avi}", "**/*.mp4", "videos"])
    custom = pack_json({"source": "own", "videos": videos, "gaze": gaze, "variants": variants})
    built_in = _load_settings_file(rng.choice(sorted(BUILT_IN_DIRECTORY.glob("*.yaml"))))
    return {
        "params.yaml": pack_json({"datasets": {"own": {"split": {"test": ["a"], "val": ["b"]}}}}),
        "flows/datasets/own.yaml": rng.choice([custom, built_in]),
    }


def make_predictions(rng: Random) -> Files:
    ramp = np.arange(12 * 16, dtype=np.uint8).reshape(12, 16)
    suffix, pixels = rng.choice(
        [(".png", ramp), (".png", ramp.astype(np.uint16)), (".jpg", np.dstack([ramp] * 3))]
    )
    maps = {f"a/map_{n:03}{suffix}": pack_image(pixels, suffix) for n in range(3)}
    return maps | {"prediction.json": pack_json({"kind": "prediction", "frames": 3})}


def make_checkpoints(rng: Random) -> Files:
    import torch

    from avgaze.training.weights.conversion import get_tensor_shapes

    def pack_checkpoint(arrays: Files) -> PackedValue | bytes:
        # Broadcasting a single value keeps the file small.
        tensors = {
            name: torch.tensor(array).expand(shapes[name])
            if array.size == 1
            else torch.tensor(array)
            for name, array in arrays.items()
        }
        torch.save({"state_dict": tensors}, content := io.BytesIO())
        with zipfile.ZipFile(content) as archive:
            names = (name for name in archive.namelist() if "serialization_id" not in name)
            members = {name: archive.read(name) for name in names}
        pickled = "archive/data.pkl"
        return PackedValue(
            members[pickled], lambda new: PackedValue(members | {pickled: new}, pack_zip)
        )

    def pack_npy(layers: Files) -> bytes:
        np.save(content := io.BytesIO(), layers)
        return content.getvalue()

    def encode_field(number: int, content: bytes) -> bytes:
        return bytes([number << 3 | 2, len(content)]) + content

    shapes = {
        f"module.soundnet8.{k[7:]}": shape for k, shape in get_tensor_shapes("soundnet").items()
    }
    layer = dict.fromkeys(("biases", "gamma", "beta", "mean", "var"), np.ones(2, np.float32))
    layers = {f"conv{n}": layer | {"weights": np.ones((2, 1, 1, 2))} for n in range(1, 8)}
    blob = encode_field(6, encode_field(7, encode_field(1, b"\2\2")) + encode_field(5, bytes(16)))
    return rng.choice(
        [
            {
                "soundnet": PackedValue(
                    dict.fromkeys(shapes, np.ones(1, np.float32)), pack_checkpoint
                )
            },
            {"soundnet": PackedValue(layers, pack_npy)},
            {
                "deepnet": b"".join(
                    encode_field(2, encode_field(4, b"conv%d" % n) + blob * 2) for n in (1, 2)
                )
            },
        ]
    )


@cache
def _encode_video(suffix: str) -> bytes:
    sources = ("testsrc=size=32x32:rate=25:duration=0.2", "sine=duration=0.2:sample_rate=22050")
    command = [find_executable("ffmpeg"), "-v", "error"]
    command += [part for source in sources for part in ("-f", "lavfi", "-i", source)]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"a{suffix}")
        subprocess.run([*command, "-bitexact", "-threads", "1", path], check=True)
        return path.read_bytes()


def make_videos(rng: Random) -> Files:
    suffix = rng.choice([".mp4", ".mov", ".avi", ".mkv", ".ts", ".flv", ".wav"])
    return {f"a{suffix}": _encode_video(suffix)}
