"""The ingest baseline: write a full-size JPEG, a map and a `.mat` file for each frame.

python -m benchmarks.loose_files SOURCE OUT, where SOURCE holds videos/ and gaze.csv.
"""

import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from multiprocessing import get_context
from pathlib import Path

import cv2
import numpy as np
import polars as pl
from scipy.io import savemat

from avgaze.preprocessing.media.ffmpeg_process import find_executable, to_file_url
from avgaze.runtime.resources import get_cpu_count

MAP_WIDTH, MAP_HEIGHT, SIGMA_PX = 640, 480, 19


def prepare_video(video: Path, gaze: pl.DataFrame, output_directory: Path) -> None:
    cv2.setNumThreads(1)
    directory = output_directory / video.stem
    directory.mkdir(parents=True)
    command = [
        find_executable("ffmpeg"),
        "-nostdin",
        "-v",
        "fatal",
        "-threads",
        "1",
        "-i",
        to_file_url(video),
    ]
    passthrough_options = [
        "-vf",
        "setpts=N/TB",
        "-fps_mode",
        "passthrough",
    ]  # Source timestamps can repeat.
    frame_options = ["-threads", "1", *passthrough_options, "-q:v", "2", "img_%05d.jpg"]
    subprocess.run([*command, *frame_options], cwd=directory, check=True)
    subprocess.run([*command, "-vn", "-ac", "1", "-ar", "22050", "sound.wav"], cwd=directory)
    height, width = cv2.imread(directory / "img_00001.jpg").shape[:2]
    for (frame,), points in gaze.partition_by("frame", as_dict=True).items():
        x, y = points["x"].to_numpy() / width, points["y"].to_numpy() / height
        fixated = np.zeros((MAP_HEIGHT, MAP_WIDTH), np.uint8)
        fixated[(y * MAP_HEIGHT).astype(int), (x * MAP_WIDTH).astype(int)] = 1
        blurred = cv2.GaussianBlur(fixated.astype(np.float32), (0, 0), SIGMA_PX)
        levels = cv2.convertScaleAbs(blurred, alpha=255 / blurred.max())
        cv2.imwrite(directory / f"eyeMap_{frame + 1:05d}.jpg", levels)
        savemat(directory / f"fixMap_{frame + 1:05d}.mat", {"eyeMap": fixated}, do_compression=True)


def prepare_dataset(source: Path, output_directory: Path) -> None:
    videos = sorted((source / "videos").iterdir(), key=lambda video: -video.stat().st_size)
    gaze = pl.read_csv(source / "gaze.csv", schema_overrides={"video": pl.String})
    rows = (gaze.filter(video=video.stem) for video in videos)
    with ProcessPoolExecutor(get_cpu_count(), get_context("spawn")) as pool:
        list(pool.map(prepare_video, videos, rows, repeat(output_directory)))


if __name__ == "__main__":
    prepare_dataset(*map(Path, sys.argv[1:]))
