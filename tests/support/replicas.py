"""Small simulated replicas of the published releases, with the same file layouts.

Every observer looks at `GAZE_TARGET`, in each release's units. Each frame encodes its own number.
"""

import io
import random
import tarfile
import tempfile
import wave
import zipfile
from functools import cache
from pathlib import Path

import numpy as np
import py7zr
from PIL import Image
from scipy.io import savemat

from tests.support.media import B_FRAMES, make_numbered_frames, write_test_video

GAZE_TARGET = (0.8, 0.3)
STAVIS_DIRECTORIES = {
    "avad": "AVAD",
    "coutrot1": "Coutrot_db1",
    "coutrot2": "Coutrot_db2",
    "diem": "DIEM",
    "etmd": "ETMD_av",
    "summe": "SumMe",
}


def write_archive(path, files, *, prefix="", seed=0, date=(2020, 1, 1, 0, 0, 0)):
    """Write `files` to an archive in shuffled order. A string value makes a symbolic link."""
    path.parent.mkdir(parents=True, exist_ok=True)
    members = random.Random(seed).sample(sorted(files.items()), len(files))
    members = [(prefix + name, content) for name, content in members]
    if path.suffix == ".7z":
        with py7zr.SevenZipFile(path, "w") as archive:
            for name, content in members:
                archive.writestr(content, name)
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in members:
                member = zipfile.ZipInfo(name, date)
                member.external_attr = (0o120777 if isinstance(content, str) else 0o100644) << 16
                archive.writestr(member, content, zipfile.ZIP_DEFLATED)
    else:
        with tarfile.open(path, "w:gz", compresslevel=1) as archive:
            for name, content in members:
                member = tarfile.TarInfo(name)
                if isinstance(content, str):
                    member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return path


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def encode_matlab(compressed=True, **variables):
    content = io.BytesIO()
    savemat(content, variables, do_compression=compressed, long_field_names=True)
    return content.getvalue()


def encode_image(array, image_format="JPEG"):
    content = io.BytesIO()
    Image.fromarray(array).save(content, image_format)
    return content.getvalue()


def generate_noise(sample_count):
    return np.random.default_rng(sample_count).integers(-9000, 9000, sample_count, np.int16)


def encode_wav(samples, rate=22_050, channels=1):
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(samples.repeat(channels).tobytes())
    return content.getvalue()


def encode_beep_wav(start_s, duration_s, rate=44_100):
    times = np.arange(round(duration_s * rate)) / rate
    tone = (
        20_000
        * np.cos(2 * np.pi * 2000 * (times - start_s))
        * (abs(times - start_s - 0.02) <= 0.02)
    )
    return encode_wav(tone.astype(np.int16), rate, channels=2)


@cache
def encode_video(suffix, frame_count, size, rate=25, beep_s=None):
    with tempfile.TemporaryDirectory() as directory:
        width, height = size
        options = (
            *B_FRAMES,
            "-s",
            f"{width}x{height}",
            "-vf",
            "setsar=1",
            "-aspect",
            width / height,
        )
        audio_options = (
            {"beeps_s": [beep_s], "audio_span_s": (0, frame_count / rate)} if beep_s else {}
        )
        options += ("-c:a", "pcm_s16le") if beep_s and suffix == ".avi" else ()
        path = Path(directory, f"video{suffix}")
        return write_test_video(
            path, frame_count, rate=str(rate), options=options, **audio_options
        ).read_bytes()


@cache
def encode_numbered_frame(number, size=(340, 256), image_format="JPEG", scene=None):
    frame = Image.fromarray(make_numbered_frames(number + 1, scene=scene)[-1])
    return encode_image(np.asarray(frame.convert("RGB").resize(size)), image_format)


def make_fixation_map(frame, size=(640, 480), dtype=np.uint8):
    """Return a map that marks `GAZE_TARGET`, and the pixel in row 0 whose column is `frame`."""
    fixation_map = np.zeros(size[::-1], dtype)
    fixation_map[int(GAZE_TARGET[1] * size[1]), int(GAZE_TARGET[0] * size[0])] = 1
    fixation_map[0, frame] = 1
    return fixation_map


@cache
def encode_density_map(frame, size=(640, 480), image_format="JPEG", target=GAZE_TARGET):
    y, x = np.ogrid[: size[1], : size[0]]
    distance = np.hypot(x - target[0] * size[0] + frame % 3, y - target[1] * size[1])
    return encode_image((255 * np.exp(-0.5 * (distance / 19) ** 2)).astype(np.uint8), image_format)


@cache
def encode_fixation_map(frame):
    return encode_matlab(eyeMap=make_fixation_map(frame))


def make_stavis_files(dataset, videos, frame_count=20, fps=25):
    """Return the files of a STAViS release, grouped by archive."""
    prefix = STAVIS_DIRECTORIES[dataset]
    frames, audio, annotations = {}, {}, {}
    for name in videos:
        audio[f"{prefix}/{name}/{name}.wav"] = encode_wav(
            generate_noise(int(frame_count / fps * 22_050) - 100)
        )
        annotations[f"{prefix}/{name}/eye_tracks.mat"] = encode_matlab(tracks=np.zeros(2))
        for n in range(frame_count):
            frames[f"{prefix}/{name}/img_{n + 1:05d}.jpg"] = encode_numbered_frame(
                n, scene=prefix + name
            )
            annotations[f"{prefix}/{name}/fixMap_{n + 1:05d}.mat"] = encode_fixation_map(n)
            annotations[f"{prefix}/{name}/maps/eyeMap_{n + 1:05d}.jpg"] = encode_density_map(n)
    return {"video_frames": frames, "video_audio": audio, "annotations": annotations}


def make_fold_lists(dataset, videos, frame_count=20, fps="24.999750"):
    """Return fold lists in which fold k tests the kth video. DIEM's one split tests the first."""
    lists = {}
    for k in [""] if dataset == "diem" else ["_1", "_2", "_3"]:
        test = [videos[int(k[1:] or 1) - 1]]
        for role, names in {"test": test, "train": [v for v in videos if v not in test]}.items():
            lines = "\n\n".join(f"{name} {frame_count} {fps}" for name in names)
            lists[f"fold_lists/{STAVIS_DIRECTORIES[dataset]}_list_{role}{k}_fps.txt"] = (
                lines.encode()
            )
    return lists


def write_stavis(directory, dataset, files, lists, **options):
    write_archive(directory / "fold_lists.tar.gz", lists, **options)
    for archive_directory, members in files.items():
        write_archive(
            directory / archive_directory / f"{STAVIS_DIRECTORIES[dataset]}.tar.gz",
            members,
            **options,
        )


def make_diem_files(name, frame_count=30, size=None):
    """Return a video's files. Observer 1 always fixates; observer 2 has each drop reason once."""
    width, height = map(int, name.rpartition("_")[2].split("x"))
    x, y = (1280 - width) / 2 + GAZE_TARGET[0] * width, (960 - height) / 2 + GAZE_TARGET[1] * height
    valid_row = f"{x - 20}\t{y + 5}\t1000.0\t1\t{x + 20}\t{y - 5}\t1000.0\t1"
    dropped_rows = [
        "0\t0\t0\t-1\t0\t0\t0\t-1",
        f"{x}\t{y}\t0.0\t0\t{x}\t{y}\t900.0\t1",
        f"{x}\t{y}\t900.0\t2\t{x}\t{y}\t900.0\t1",
        f"{x}\t{(960 - height) / 2 - 1}\t900.0\t1\t{x}\t{y}\t900.0\t1",
    ]
    files = {
        f"video/{name}.mp4": encode_video(".mp4", frame_count, size or (width, height), 30),
        f"audio/{name}.wav": encode_beep_wav(0.5, frame_count / 30),
    }
    for subject, rows in {
        "diem1s01": [valid_row] * frame_count,
        "diem2s4b": dropped_rows + [valid_row] * 10,
    }.items():
        text = "".join(f"{frame}\t{row}\r\n" for frame, row in enumerate(rows, 1))
        files[f"event_data/{subject}.asc_12_{name}.txt"] = text.encode()
    return files


def make_tracks(x, y, frame_count, observer_count=3):
    """Return positions of shape (xy, frame, observer). The last observer is missing on frame 1."""
    positions = np.array([x, y], float)[:, None, None] * np.ones((2, frame_count, observer_count))
    positions[:, 1, -1] = np.nan
    return positions


def encode_coutrot_database(number, size, **conditions):
    """Encode a Coutrot database. Each of `conditions` maps clip names to tracks."""
    database = {"Header": "Eye positions"} if number == 1 else {}
    for condition, clips in conditions.items():
        info = {"fps": 25, "vidwidth": size[0], "vidheight": size[1]}
        database[condition] = {
            name: {"data": data, "info": info | {"nframe": data.shape[1]}}
            for name, data in clips.items()
        }
    return encode_matlab(**{f"Coutrot_Database{number}": database})


def make_summe_etmd_files(eye_data):
    files = {"SumMe_ETMD/eyetracking/all_videos.mat": encode_matlab(eye_data_all=eye_data)}
    for name in eye_data:
        suffix = ".avi" if name.endswith("color") else ".mp4"
        files[f"SumMe_ETMD/video/{name}{suffix}"] = encode_video(suffix, 25, (128, 64), beep_s=0.2)
        files[f"SumMe_ETMD/audio_mono/{name}.wav"] = encode_beep_wav(0.5, 1)
    return files


def make_ucf_gaze_files(clips, duration_s=2, fps=10, events="FFFFFFFFSB"):
    """Return gaze files for 720x404 clips, which fill the width of the 1280x1024 screen."""
    scale = 720 / 1280
    x, y = GAZE_TARGET[0] * 720 / scale, GAZE_TARGET[1] * 404 / scale + (1024 - 404 / scale) / 2
    rows = [
        f"{2000 * n} 30.1 700.5 {f'{x} {y}' if event == 'F' else '640 512'} {event}\n"
        for n in range(int(500 * duration_s))
        for event in [events[n % len(events)]]
    ]
    files = {
        "gaze_ucfsa/geometry.txt": b"0.60\t0.475\t0.295\t1280\t1024\n",
        "gaze_ucfsa/resolution.txt": "".join(f"{c}.avi\t720\t404\t{fps}\n" for c in clips).encode(),
    }
    for name in (f"{subject}_{clip}" for clip in clips for subject in ("001", "017")):
        files[f"gaze_ucfsa/samples/{name}.avi.txt"] = "".join(rows).encode()
    return files


def make_dhf1k_files(role, action, number, frame_count=12):
    files, size = {}, (720, 404)
    for n in range(frame_count):
        directory, name = f"UCF/{role}/{action}-{number}", f"{action}_{number}_{n + 1:03d}"
        files[f"{directory}/images/{name}.png"] = encode_numbered_frame(
            n, size, "PNG", action + number
        )
        files[f"{directory}/maps/{name}.png"] = encode_density_map(n, size, "PNG")
        files[f"{directory}/fixation/{name}.png"] = encode_image(
            255 * make_fixation_map(n, size), "PNG"
        )
        files[f"{directory}/fixation/maps/{name}.mat"] = encode_matlab(I=np.zeros(1))
    return files
