"""Fingerprints and duplicate detection."""

from dataclasses import replace
from itertools import combinations

import cv2
import numpy as np
import pyarrow.parquet as pq
import pytest

from avgaze.config.declaration import SimulationSettings
from avgaze.preprocessing.fetch import simulation as simulate
from avgaze.preprocessing.media.fingerprint import (
    FINGERPRINTS_FILE,
    compute_fingerprint,
    read_fingerprints,
)
from avgaze.preprocessing.splits import fingerprint_matching
from avgaze.preprocessing.splits.fingerprint_matching import match_fingerprints
from tests.support.media import H264, ingest_video_file, run_ffmpeg_command

DEMO = SimulationSettings(videos=30, frames=100, observers=1)
ALTERATIONS = {
    "lossy": "null",
    "squashed": "scale=120:160,setsar=1",
    "slower rate": "fps=15",
    "trimmed": "trim=0.9:3.3,setpts=PTS-STARTPTS",
    "letterboxed": "pad=iw:256:-1:-1",
    "pillarboxed": "pad=340:ih:-1:-1",
    "brighter": "eq=brightness=0.08:contrast=1.1",
    "logo": "drawbox=200:10:45:25:white:fill",
}


def ingest_fingerprint(path):
    ingest_video_file(path)
    table = pq.read_table(path.with_name(f"{path.name}.shards") / FINGERPRINTS_FILE)
    return read_fingerprints(table)[path.stem]


def render_frames(name, n_frames=100, background=None):
    scene = simulate.make_scene(DEMO.model_copy(update={"frames": n_frames}), name)
    if background:
        scene = replace(scene, background=simulate.make_scene(DEMO, background).background)
    return [simulate._draw_frame(scene.background, positions) for positions in scene.positions]


def compute_frames_fingerprint(frames):
    def read_frame(frame, flags):
        return cv2.imdecode(cv2.imencode(".jpg", frames[frame])[1], flags)

    return compute_fingerprint(np.arange(len(frames)) / 25, read_frame)


def match_videos(**videos):
    return match_fingerprints(
        {name: compute_frames_fingerprint(frames) for name, frames in videos.items()}
    )


@pytest.mark.slow
def test_match_fingerprints_pairs_altered_duplicates_only_with_original(tmp_path):
    for name in ("original", "other"):
        simulate.write_video(DEMO, name, tmp_path / f"{name}.mp4")
    for name, filters in ALTERATIONS.items():
        duplicate = tmp_path / f"{name}.mp4"
        run_ffmpeg_command(
            "-i", tmp_path / "original.mp4", "-an", "-vf", filters, *H264, "-crf", 30, duplicate
        )
    names = ["original", "other", *ALTERATIONS]
    pairs = match_fingerprints(
        {name: ingest_fingerprint(tmp_path / f"{name}.mp4") for name in names}
    )
    assert [duplicate for video, duplicate in pairs if video == "original"] == list(ALTERATIONS)
    assert not [pair for pair in pairs if "other" in pair]


@pytest.mark.slow
def test_match_fingerprints_separates_demo_scenes():
    assert (
        match_videos(**{name: render_frames(name) for name in simulate.list_video_names(DEMO)})
        == []
    )


def test_match_fingerprints_separates_takes_with_same_background():
    assert (
        match_videos(**{name: render_frames(name, background="studio") for name in "abcdefgh"})
        == []
    )


def test_match_fingerprints_ignores_shared_black_frames_and_title():
    title = render_frames("title", 1)[0]
    opening = [np.uint8(title * level) for level in np.clip(np.arange(-25, 125) / 25, 0, 1)]
    black = opening[:25]
    videos = {name: opening + render_frames(name, 50) + black for name in "ab"}
    assert match_videos(**videos, black=black, also_black=black) == []


def test_match_fingerprints_pairs_still_videos_by_appearance():
    still, other = render_frames("a", 1), render_frames("b", 1, background="a")
    assert match_videos(a=still * 50, b=other * 50, c=still, moving=render_frames("a")) == [
        ("a", "c")
    ]


def test_match_fingerprints_finds_excerpt_but_not_brief_overlap():
    random = np.random.default_rng(0)
    long_video = random.integers(256, size=(6000, 16, 16), dtype=np.uint8)
    brief_overlap = random.integers(256, size=(100, 16, 16), dtype=np.uint8)
    brief_overlap[40:50] = long_video[100:110]
    videos = {"excerpt": long_video[4321:4341], "long": long_video, "overlap": brief_overlap}
    assert match_fingerprints(videos) == [("excerpt", "long")]


def make_noise(seed, sample_count):
    return np.random.default_rng(seed).integers(256, size=(sample_count, 16, 16), dtype=np.uint8)


@pytest.mark.parametrize("start", [0, 100, 127, 230])
def test_match_fingerprints_finds_overlap_across_segments(start):
    first, second = make_noise(0, 300), make_noise(1, 400)
    second[230:290] = first[start : start + 60]
    assert match_fingerprints({"a": first, "b": second}) == [("a", "b")]


def test_match_fingerprints_adds_up_repeats_of_one_excerpt():
    first, second = make_noise(0, 1000), make_noise(1, 1200)
    first[:30] = second[500:530]
    assert match_fingerprints({"a": first, "b": second}) == []
    first[400:430] = first[800:830] = first[:30]
    assert match_fingerprints({"a": first, "b": second}) == [("a", "b")]


def test_match_fingerprints_needs_no_hash_collision_for_brief_motion(monkeypatch):
    monkeypatch.setattr(fingerprint_matching, "find_candidate_pairs", lambda *_: set())
    moving = make_noise(0, 20)
    mostly_still = np.concatenate([moving[:12], np.repeat(moving[11:12], 50, axis=0)])
    videos = {"brief": moving[:10], "moving": moving, "same": moving, "still": mostly_still}
    assert set(combinations(videos, 2)) - set(match_fingerprints(videos)) == {("moving", "same")}


def test_match_fingerprints_does_not_depend_on_other_videos():
    original = make_noise(0, 200)
    # From an exact duplicate to an unrelated video, so that some pairs are marginal.
    videos = {
        seed: np.uint8((1 - weight) * original + weight * make_noise(seed, 200))[seed:]
        for seed, weight in enumerate(np.linspace(0, 0.6, 8), 1)
    }
    expected = [
        pair for pair in combinations(videos, 2) if match_fingerprints({n: videos[n] for n in pair})
    ]
    assert 0 < len(expected) < 28
    assert match_fingerprints(videos) == expected


@pytest.mark.parametrize(
    ("names", "pair_count"),
    [
        (["RaceHorsesC", "RaceHorsesD"], 1),
        (["BasketballDrill", "BasketballDrillText"], 1),
        (["Vidyo1", "Vidyo3", "Vidyo4"], 0),
        (["Yan", "Simo", "Male", "Female", "Lee", "Couple"], 0),
    ],
)
@pytest.mark.slow
def test_match_fingerprints_separates_real_duplicates_from_similar_videos(
    real_data, tmp_path, names, pair_count
):
    fingerprints = {}
    for name in names:
        (tmp_path / f"{name}.avi").symlink_to(real_data / "hevc" / "videos" / f"{name}.avi")
        fingerprints[name] = ingest_fingerprint(tmp_path / f"{name}.avi")
    assert len(match_fingerprints(fingerprints)) == pair_count
