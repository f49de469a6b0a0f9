"""Time the ingest of a STAViS dataset from its archives."""

import io
import json
import os
import random
import subprocess
import tarfile
import wave
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import scipy.io
from PIL import Image

from avgaze.filesystem.atomic import create_scratch_directory, write_text
from avgaze.runtime.resources import get_cpu_count
from benchmarks.rows import AVGAZE, Row, compare_wall_times, print_rows, run_command

FRAMES_PER_VIDEO = 2000  # The six datasets' mean is 1,931.
KINDS = ("video_frames", "video_audio", "annotations")
_DISTINCT_FRAME_COUNT = 500


def write_replica(directory: Path, video_count: int) -> None:
    """Write simulated archives whose shuffled members have the sizes of real frames and maps."""
    rng = np.random.default_rng(0)
    frames, maps, fixations = zip(
        *(_simulate_frame(rng) for _ in range(_DISTINCT_FRAME_COUNT)), strict=True
    )
    videos, audio = [f"video{n}" for n in range(video_count)], io.BytesIO()
    with wave.open(audio, "wb") as wav:
        wav.setparams((1, 2, 22_050, 0, "NONE", ""))
        wav.writeframes(rng.normal(0, 2000, FRAMES_PER_VIDEO * 882).astype("<i2").tobytes())

    def list_frame_members(name: str, contents: tuple[bytes, ...]) -> list[tuple[str, bytes]]:
        return [
            (f"AVAD/{video}/{name % (n + 1)}", contents[n % _DISTINCT_FRAME_COUNT])
            for video in videos
            for n in range(FRAMES_PER_VIDEO)
        ]

    def make_fold_list(role: str, k: int) -> tuple[str, bytes]:
        names = [v for n, v in enumerate(videos) if (n % 3 + 1 == k) == (role == "test")]
        lines = "".join(f"{video} {FRAMES_PER_VIDEO} 24.999750\n" for video in names)
        return f"fold_lists/AVAD_list_{role}_{k}_fps.txt", lines.encode()

    archives = {
        "fold_lists": [make_fold_list(role, k) for role in ("train", "test") for k in (1, 2, 3)],
        "video_frames/AVAD": list_frame_members("img_%05d.jpg", frames),
        "video_audio/AVAD": [(f"AVAD/{video}/{video}.wav", audio.getvalue()) for video in videos],
        "annotations/AVAD": list_frame_members("fixMap_%05d.mat", fixations)
        + list_frame_members("maps/eyeMap_%05d.jpg", maps),
    }
    for name, members in archives.items():
        random.Random(0).shuffle(members)
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        options = {"compresslevel": 6, "format": tarfile.GNU_FORMAT}
        with tarfile.open(directory / f"{name}.tar.gz", "w:gz", **options) as tar:
            for member_name, content in members:
                member = tarfile.TarInfo(member_name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


def _simulate_frame(rng: np.random.Generator) -> tuple[bytes, bytes, bytes]:
    frame, density, fixations = io.BytesIO(), io.BytesIO(), io.BytesIO()
    texture = Image.fromarray(rng.integers(0, 256, (24, 32, 3), np.uint8))
    texture.resize((340, 256)).save(frame, "JPEG", quality=95)
    x, y = rng.normal((320, 240), 40, (16, 2)).astype(int).T
    fixated = np.zeros((480, 640), np.uint8)
    fixated[y, x] = 1
    scipy.io.savemat(fixations, {"eyeMap": fixated}, do_compression=True)
    vertical, horizontal = (
        np.exp(-((np.arange(n) - centers[:, None]) ** 2) / 722)
        for n, centers in ((480, y), (640, x))
    )
    blurred = vertical.T @ horizontal
    Image.fromarray((255 * blurred / blurred.max()).astype(np.uint8)).save(density, "JPEG")
    return frame.getvalue(), density.getvalue(), fixations.getvalue()


def run_baseline(archives: Path, directory: Path) -> None:
    """Extract with `tar xzf`, then write equivalent shards on all cores."""
    with ProcessPoolExecutor(get_cpu_count()) as pool:
        list(pool.map(partial(_unpack_archive, archives, directory), KINDS))
        videos = sorted(path.name for path in (directory / "video_frames" / "AVAD").iterdir())
        list(pool.map(partial(_write_shard, directory), videos))


def _unpack_archive(archives: Path, directory: Path, kind: str) -> None:
    (directory / kind).mkdir(parents=True)
    subprocess.run(
        ["tar", "xzf", archives / kind / "AVAD.tar.gz", "-C", directory / kind], check=True
    )


def _write_shard(directory: Path, video: str) -> None:
    frames, audio, annotations = (directory / kind / "AVAD" / video for kind in KINDS)
    with (
        wave.open(str(audio / f"{video}.wav")) as wav,
        tarfile.open(directory / f"{video}.tar", "w") as tar,
    ):
        for first in range(0, FRAMES_PER_VIDEO, 32):
            members, points = {"json": json.dumps({"first_frame": first}).encode()}, []
            for n in range(first, min(first + 32, FRAMES_PER_VIDEO)):
                members[f"{n - first:03d}.jpg"] = (frames / f"img_{n + 1:05d}.jpg").read_bytes()
                map_path = annotations / "maps" / f"eyeMap_{n + 1:05d}.jpg"
                members[f"map{n - first:03d}.jpg"] = map_path.read_bytes()
                y, x = np.nonzero(
                    scipy.io.loadmat(annotations / f"fixMap_{n + 1:05d}.mat")["eyeMap"]
                )
                points.append(np.column_stack([np.full(len(x), n), x / 640, y / 480]))
            members["wav"] = wav.readframes(32 * 882)
            members["fixations.npy"] = np.concatenate(points).tobytes()
            for extension, content in members.items():
                member = tarfile.TarInfo(f"{video}_{first:07d}.{extension}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


def measure_rows(directory: Path) -> Iterator[Row]:
    for video_count in (3, 15):
        with create_scratch_directory(directory / "both") as root:
            archives, workspace = root / "stavis", root / "workspace"
            write_replica(archives, video_count)
            write_text(workspace / "params.yaml", "")
            os.environ.update(AVGAZE_SOURCES=str(root), AVGAZE_OFFLINE="1")
            actual_s, baseline_s = compare_wall_times(
                partial(run_command, workspace, *AVGAZE, "ingest", "avad"),
                partial(run_baseline, archives, root / "unpacked"),
                rounds=1,
            )
        description = f"simulated STAViS archives, {video_count * FRAMES_PER_VIDEO:,} frames"
        baseline = "`tar xzf` and a loop"
        yield Row(
            job="`ingest`",
            input=description,
            value=actual_s,
            unit="s",
            baseline=baseline,
            baseline_value=baseline_s,
        )


if __name__ == "__main__":
    print_rows(measure_rows)
