"""Tests that in `demo` the audio, and nothing else, determines where gaze goes."""

import numpy as np
import pytest

from avgaze.config.declaration import SimulationSettings
from avgaze.preprocessing.fetch import simulation as simulate
from avgaze.preprocessing.shards.reader import StoredDataset


@pytest.mark.slow
def test_simulated_gaze_follows_object_with_audible_pitch(ingested_once):
    stored, on_target = StoredDataset(ingested_once.get_shard_directory("tiny")), []
    for video in stored.videos:
        for frame in range(6, 40):
            spectrum = np.abs(np.fft.rfft(stored.read_audio(video, range(frame - 3, frame - 2))))
            scene_object = min(
                simulate.SCENE_OBJECTS,
                key=lambda candidate: abs(candidate.pitch_hz - 25 * spectrum.argmax()),
            )
            image = stored.read_frame(video, frame, (256, 192)).astype(int)
            y, x = np.nonzero(np.abs(image - scene_object.color_bgr).max(axis=2) < 30)
            gaze = np.median(stored.read_points(video, frame), axis=0) * (256, 192)
            on_target.append(np.hypot(x - gaze[0], y - gaze[1]).min(initial=np.inf) < 15)
    assert np.mean(on_target) > 0.9


def test_sounding_object_is_independent_of_appearance_position_and_speed():
    simulation = SimulationSettings(videos=900, frames=60, observers=1)
    scenes = [
        simulate.make_scene(simulation, video) for video in simulate.list_video_names(simulation)
    ]
    sounding = np.array([scene.sounding_indices for scene in scenes])
    positions = np.array([scene.positions for scene in scenes])
    guesses = [
        *range(3),
        np.linalg.norm(positions - (128, 96), axis=3).argmin(axis=2),
        np.linalg.norm(np.gradient(positions, axis=1), axis=3).argmax(axis=2),
    ]
    assert [np.mean(sounding == guess) for guess in guesses] == pytest.approx([1 / 3] * 5, abs=0.04)
