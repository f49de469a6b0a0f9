"""Benchmark inputs: simulated or real videos, with simulated gaze."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

import numpy as np
import polars as pl

from avgaze.config.declaration import SimulationSettings
from avgaze.core.workspace import Workspace
from avgaze.preprocessing.fetch import simulation as simulate
from avgaze.preprocessing.media.ffmpeg_process import find_executable, to_file_url
from avgaze.preprocessing.media.probe import probe_video
from avgaze.preprocessing.media.video_formats import is_video_file
from avgaze.runtime.resources import get_cpu_count

DATASET = "bench"
OBSERVERS = 32
FPS = 25
_LOOP_S = 10
_BITS_PER_PIXEL = 0.11  # 2.5 Mbit/s at 720p, as streaming sites use.


def run_ffmpeg(*arguments: object) -> None:
    subprocess.run(
        [find_executable("ffmpeg"), "-nostdin", "-v", "fatal", *map(str, arguments)], check=True
    )


def simulate_video(path: Path, height: int, seconds: float) -> Path:
    """Write a noisy test pattern as H.264 and AAC. A long video loops its first ten seconds."""
    width, loop_s = round(height * 8 / 9) * 2, min(seconds, _LOOP_S)
    loop = path.with_name(f".loop-{height}-{loop_s}.mp4")
    if not loop.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        video_filter = f"testsrc2={width}x{height}:rate={FPS}:duration={loop_s},noise=alls=6:allf=t"
        bits = round(_BITS_PER_PIXEL * width * height * FPS)
        inputs = (
            "-f",
            "lavfi",
            "-i",
            video_filter,
            "-f",
            "lavfi",
            "-i",
            f"anoisesrc=d={loop_s}:seed=0",
        )
        run_ffmpeg(
            *inputs, "-preset", "veryfast", "-b:v", bits, "-pix_fmt", "yuv420p", to_file_url(loop)
        )
    repeats = ("-stream_loop", round(seconds / loop_s) - 1)
    run_ffmpeg(*repeats, "-i", to_file_url(loop), "-c", "copy", to_file_url(path))
    return path


def list_real_videos() -> list[Path]:
    """Return the videos in the directories of the PATH-style variable VIDEOS."""
    directories = filter(None, os.environ.get("VIDEOS", "").split(os.pathsep))
    return sorted(
        file
        for directory in directories
        for file in Path(directory).iterdir()
        if is_video_file(file.name)
    )


def make_workspace(root: Path, videos: list[Path]) -> Workspace:
    """Create a workspace that declares `videos` as `DATASET`."""
    workspace, source = Workspace(root), Workspace(root).get_raw_directory(DATASET) / "videos"
    source.mkdir(parents=True)
    for video in videos:
        (source / video.name).symlink_to(video.resolve())
    pl.concat(map(_simulate_gaze, videos)).write_csv(source.parent / "gaze.csv", float_precision=1)
    declare_dataset(workspace)
    return workspace


def simulate_study(directory: Path, study: SimulationSettings) -> Path:
    """Write distinct small videos to videos/, and matching gaze to gaze.csv."""
    (directory / "videos").mkdir(parents=True)
    names = simulate.list_video_names(study)
    files = (directory / "videos" / f"{name}.mp4" for name in names)
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        list(pool.map(simulate.write_video, repeat(study), names, files))
    pl.concat(simulate.simulate_gaze(study, name) for name in names).write_csv(
        directory / "gaze.csv"
    )
    return directory


def declare_dataset(workspace: Workspace) -> None:
    workspace.params_path.write_text(f"datasets: {{{DATASET}: {{}}}}\n")
    workspace.declaration_directory.mkdir(parents=True)
    declaration = f"source: {DATASET}\nvideos: videos/*\ngaze: {{file: gaze.csv}}\n"
    (workspace.declaration_directory / f"{DATASET}.yaml").write_text(declaration)


def _simulate_gaze(video: Path) -> pl.DataFrame:
    header = probe_video(video)
    frame, observer = np.divmod(np.arange(len(header.packet_times_us) * OBSERVERS), OBSERVERS)
    positions = np.random.default_rng(0).normal(0.5, 0.1, (len(frame), 2)).clip(0, 0.99)
    x, y = (positions * (header.width, header.height)).T
    columns = {"video": video.stem, "observer": observer.astype(str), "frame": frame}
    return pl.DataFrame(columns | {"x": x, "y": y})
