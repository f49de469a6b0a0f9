"""Simulation of the `demo` dataset: objects move, one emits a tone, and gaze follows that one.

The frames and the choice of the sounding object use independent random streams, so the frames carry
no information about that choice.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import cv2
import ffmpeg
import numpy as np
import polars as pl
from numpy.typing import NDArray

from avgaze.config.declaration import SimulationSettings
from avgaze.preprocessing.media.ffmpeg_process import run_ffmpeg, to_file_url

WIDTH, HEIGHT, FPS = 256, 192, 25
_AUDIO_RATE_HZ = 44_100
_RADIUS_PX = 20
_TURN_FRAMES = (25, 50)
_GAZE_LAG_FRAMES = (2, 6)
_GAZE_SCATTER_PX = 6
_BLINK_FRACTION = 0.02


@dataclass(frozen=True)
class SceneObject:
    """A moving regular polygon, and the pitch of the tone that it emits."""

    color_bgr: tuple[int, int, int]
    corner_count: int
    pitch_hz: float


SCENE_OBJECTS = (
    SceneObject((60, 60, 230), 32, 330),
    SceneObject((70, 200, 70), 4, 1100),
    SceneObject((240, 130, 50), 3, 3000),
)


@dataclass(frozen=True)
class Scene:
    """The background, object trajectories and sounding object of one simulated video."""

    background: NDArray[np.uint8]
    positions: NDArray[np.float64]  # Shape (frame, object, xy), in pixels.
    sounding_indices: NDArray[np.int64]  # The index of the sounding object on each frame.


def list_video_names(simulation: SimulationSettings) -> list[str]:
    """Return the names of the simulated videos."""
    return [f"scene{number:03d}" for number in range(1, simulation.videos + 1)]


def _make_generator(
    simulation: SimulationSettings, video: str, purpose: str
) -> np.random.Generator:
    return np.random.default_rng([simulation.seed, *f"{video} {purpose}".encode()])


def make_scene(simulation: SimulationSettings, video: str) -> Scene:
    """Generate the scene of `video`, deterministically from its name and the seed."""
    visual_generator = _make_generator(simulation, video, "picture")
    brightness = visual_generator.integers(50, 110, (9, 12, 1))
    texture = brightness + visual_generator.integers(0, 16, (9, 12, 3))
    background = cv2.resize(
        texture.astype(np.uint8), (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC
    )
    shape = (len(SCENE_OBJECTS), 2)
    seconds = np.arange(simulation.frames)[:, None, None] / FPS
    oscillation = np.sin(
        seconds * visual_generator.uniform(0.4, 1.3, shape)
        + visual_generator.uniform(0, 2 * np.pi, shape)
    )
    center = np.array([WIDTH, HEIGHT]) / 2

    audio_generator = _make_generator(simulation, video, "turns")
    turn_count = simulation.frames // _TURN_FRAMES[0] + 1
    turns = audio_generator.integers(len(SCENE_OBJECTS)) + np.cumsum(
        audio_generator.integers(1, len(SCENE_OBJECTS), turn_count)
    )
    sounding_indices = np.repeat(
        turns % len(SCENE_OBJECTS), audio_generator.integers(*_TURN_FRAMES, turn_count)
    )
    positions = center + oscillation * (center - 1.5 * _RADIUS_PX)
    return Scene(np.asarray(background, np.uint8), positions, sounding_indices[: simulation.frames])


def write_video(simulation: SimulationSettings, video: str, path: Path) -> None:
    """Render `video` with its audio track, and encode it to `path`."""
    scene = make_scene(simulation, video)
    generator = _make_generator(simulation, video, "noise")
    object_pitches_hz = np.array([scene_object.pitch_hz for scene_object in SCENE_OBJECTS])
    pitch_hz = object_pitches_hz[scene.sounding_indices].repeat(_AUDIO_RATE_HZ // FPS)
    tone = generator.uniform(0.2, 0.4) * np.sin(2 * np.pi * np.cumsum(pitch_hz) / _AUDIO_RATE_HZ)
    with tempfile.TemporaryFile() as pcm:
        pcm.write((tone + generator.normal(0, 0.01, len(tone))).astype("<f4").data)
        pcm.seek(0)
        size = f"{WIDTH}x{HEIGHT}"
        output = ffmpeg.output(
            ffmpeg.input("pipe:0", format="rawvideo", pix_fmt="bgr24", s=size, framerate=FPS),
            ffmpeg.input(f"pipe:{pcm.fileno()}", format="f32le", ar=_AUDIO_RATE_HZ),
            to_file_url(path),
            vcodec="libx264",
            preset="veryfast",
            pix_fmt="yuv420p",
            acodec="aac",
            aac_coder="fast",
            threads=1,  # The encoder's bytes depend on its thread count.
            fflags="+bitexact",
            metadata="title=Simulated by avgaze",
        )
        fix = "use an FFmpeg that has the libx264 encoder"
        with run_ffmpeg(output, subject=path, fix=fix, pass_fds=[pcm.fileno()]) as process:
            assert process.stdin
            for positions in scene.positions:
                process.stdin.write(_draw_frame(scene.background, positions).data)


def _draw_frame(background: NDArray[np.uint8], positions: NDArray[np.float64]) -> NDArray[np.uint8]:
    frame = background.copy()
    for scene_object, position in zip(SCENE_OBJECTS, positions, strict=True):
        angles = (
            2 * np.pi * (np.arange(scene_object.corner_count) + 0.5) / scene_object.corner_count
        )
        outline = position + _RADIUS_PX * np.column_stack([np.sin(angles), np.cos(angles)])
        fixed_point_outline = np.rint(outline * 16).astype(np.int32)
        cv2.fillConvexPoly(frame, fixed_point_outline, scene_object.color_bgr, cv2.LINE_AA, shift=4)
    return frame


def simulate_gaze(simulation: SimulationSettings, video: str) -> pl.DataFrame:
    """Return gaze rows that follow the sounding object of `video`, with lag, noise and blinks."""
    scene, generator = make_scene(simulation, video), _make_generator(simulation, video, "gaze")
    frames = np.arange(simulation.frames)
    tables = []
    for observer in range(1, simulation.observers + 1):
        lag_frames = generator.integers(*_GAZE_LAG_FRAMES)
        target_indices = scene.sounding_indices[np.maximum(frames - lag_frames, 0)]
        noise = generator.normal(0, _GAZE_SCATTER_PX, (len(frames), 2))
        gaze = scene.positions[frames, target_indices] + noise
        gaze[generator.random(len(frames)) < _BLINK_FRACTION] = np.nan
        x, y = gaze.round(1).T
        columns = {"video": video, "observer": f"{observer:02d}", "frame": frames, "x": x, "y": y}
        tables.append(pl.DataFrame(columns, nan_to_null=True))
    return pl.concat(tables)
