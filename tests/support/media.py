"""Test videos with self-describing content, and shard readers independent of avgaze's."""

import io
import json
import subprocess
import tarfile
import tempfile
import wave
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import polars as pl
from PIL import Image

from avgaze.config.dataset import FrameSettings
from avgaze.preprocessing.gaze.schema import VideoExpectations
from avgaze.preprocessing.ingest.video import VideoJob, ingest_video
from avgaze.preprocessing.media.ffmpeg_process import find_executable

WIDTH, HEIGHT, BITS = 128, 64, 16
AUDIO_RATE = 48_000
H264 = ("-c:v", "libx264", "-preset", "veryfast", "-pix_fmt", "yuv420p")
B_FRAMES = (*H264, "-x264-params", "bframes=3:b-adapt=0:scenecut=0")
NO_GAZE = pl.DataFrame(schema={"observer": str, "frame": int, "x": float, "y": float})


def run_ffmpeg_command(*arguments, stdin=None):
    command = [find_executable("ffmpeg"), "-v", "error", "-y", *map(str, arguments)]
    subprocess.run(command, input=stdin, check=True)


def make_numbered_frames(n_frames, flashes=(), scene=None):
    """Return frames whose upper half encodes the frame number in binary.

    The lower half is white in the frames listed in `flashes`. Videos are duplicates of each other
    unless they have different `scene` names, which seed a pattern in the lower half.
    """
    bits = np.arange(n_frames)[:, None] >> np.arange(BITS) & 1
    frames = np.zeros((n_frames, HEIGHT, WIDTH), np.uint8)
    frames[:, : HEIGHT // 2] = 255 * bits.repeat(WIDTH // BITS, axis=1)[:, None]
    if scene:
        pattern = np.random.default_rng([*scene.encode()]).integers(2, size=(4, 16))
        frames[:, HEIGHT // 2 :] = 255 * pattern.repeat(8, axis=0).repeat(8, axis=1)
    frames[list(flashes), HEIGHT // 2 :] = 255
    return frames


def write_test_video(
    path,
    n_frames=50,
    *,
    rate="25",
    frame_time=None,
    flashes=(),
    beeps_s=None,
    audio_span_s=(0, 2),
    options=B_FRAMES,
    scene=None,
):
    """Encode numbered frames to `path`, with a beep at each time in `beeps_s`.

    `frame_time` is an FFmpeg expression of the frame index N, and times are on the container's
    clock. The audio covers `audio_span_s`. There is no audio track if `beeps_s` is None.
    """
    audio = None if beeps_s is None else (tuple(beeps_s), *audio_span_s)
    content = _encode_test_video(
        path.suffix, n_frames, rate, frame_time, tuple(flashes), scene, audio, tuple(options)
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


@cache  # Many tests use the same video, and starting FFmpeg is most of their cost.
def _encode_test_video(suffix, n_frames, rate, frame_time, flashes, scene, audio, options):
    inputs = ["-f", "rawvideo", "-pix_fmt", "gray", "-s", f"{WIDTH}x{HEIGHT}"]
    inputs += ["-framerate", rate, "-i", "pipe:0"]
    with tempfile.TemporaryDirectory() as directory:
        path, audio_path = Path(directory, f"video{suffix}"), Path(directory, "audio.pcm")
        if audio:
            beeps_s, start_s, end_s = audio
            samples = np.zeros(round((end_s - start_s) * AUDIO_RATE), "<i2")
            beep = 20_000 * np.cos(2 * np.pi * 2000 * np.arange(AUDIO_RATE // 25) / AUDIO_RATE)
            for time_s in beeps_s:
                samples[round((time_s - start_s) * AUDIO_RATE) :][: len(beep)] = beep
            samples.tofile(audio_path)
            inputs += ["-f", "s16le", "-ar", AUDIO_RATE, "-i", audio_path]
            if start_s:
                inputs += ["-af", f"asetpts=PTS+{start_s}/TB"]
        if frame_time:
            inputs += ["-vf", f"settb=1/90000,setpts='({frame_time})/TB'"]
            inputs += ["-fps_mode", "passthrough", "-enc_time_base:v", "1:90000"]
        frames = make_numbered_frames(n_frames, flashes, scene)
        run_ffmpeg_command(*inputs, *options, path, stdin=frames.tobytes())
        return path.read_bytes()


@dataclass
class ShardContents:
    record: dict
    jpegs: list
    maps: list
    times_s: np.ndarray
    audio: np.ndarray
    points: np.ndarray

    @cached_property
    def images(self):
        return [np.array(Image.open(io.BytesIO(jpeg))) for jpeg in self.jpegs]

    @property
    def frame_numbers(self):
        blocks = np.array([image[HEIGHT // 4, 4 :: WIDTH // BITS, 0] for image in self.images])
        return ((blocks > 128) << np.arange(BITS)).sum(axis=1).tolist()

    @property
    def flash_times_s(self):
        return self.times_s[[image[-8:].mean() > 128 for image in self.images]]

    @property
    def beep_times_s(self):
        loud = np.flatnonzero(np.abs(self.audio.astype(int)) > 10_000)
        return loud[np.diff(loud, prepend=-(10**6)) > 2205] / 22_050


def ingest_video_file(path, *, gaze=NO_GAZE, clock="frame", expectations=None, **frame_settings):
    """Ingest one video file, and read its shards back without avgaze's reader."""
    directory = path.with_name(f"{path.name}.shards")
    directory.mkdir()
    job = VideoJob(
        dataset="test",
        video=path.stem,
        visual_input=path,
        gaze=gaze,
        clock=clock,
        expectations=expectations or VideoExpectations(),
        frame_settings=FrameSettings(**frame_settings),
    )
    record = ingest_video(job, directory)
    return read_shards(directory, record["row"]["shards"], record)


def read_stored_video(directory, video):
    """Read `video` from a shard directory, with its manifest counts as the record."""
    (shards,) = pl.read_parquet(directory / "videos.parquet").filter(video=video)["shards"]
    manifest = json.loads((directory / "manifest.json").read_text())
    return read_shards(directory, shards, manifest["videos"][video])


def read_shards(directory, shards, record):
    jpegs, maps, times_s, audio, points = [], [], [], b"", []
    for shard in shards:
        with tarfile.open(directory / shard) as tar:
            for member in tar:
                content = io.BytesIO(tar.extractfile(member).read())
                if member.name.endswith((".jpg", ".png")):
                    (maps if ".map" in member.name else jpegs).append(content.read())
                elif member.name.endswith(".json"):
                    times_s += json.load(content)["frame_times"]
                elif member.name.endswith(".wav"):
                    with wave.open(content) as wav:
                        audio += wav.readframes(wav.getnframes())
                else:
                    points += np.load(content).tolist()
    return ShardContents(
        record, jpegs, maps, np.array(times_s), np.frombuffer(audio, "<i2"), points
    )
