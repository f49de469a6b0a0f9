import json
import subprocess

import cv2
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from avgaze.artifacts.manifest import write_manifest
from avgaze.cli.app import app
from avgaze.config.declaration import SimulationSettings
from avgaze.core.errors import AvgazeError
from avgaze.core.workspace import PACKAGE_DIRECTORY
from avgaze.filesystem.hashing import hash_directory
from avgaze.preprocessing.fetch import simulation as simulate
from avgaze.preprocessing.quality import Limits, check_dataset
from avgaze.preprocessing.quality.alignment import visual_features
from avgaze.preprocessing.quality.alignment.audit import Misalignment
from avgaze.preprocessing.quality.alignment.findings import describe_misalignment
from avgaze.preprocessing.quality.alignment.transforms import TRANSFORMS
from tests.support.media import H264, run_ffmpeg_command, write_test_video
from tests.support.workspaces import create_workspace, run_ingest, train_experiment

pytestmark = pytest.mark.slow

SCENES = SimulationSettings(videos=3, frames=200, observers=5, seed=1)
W, H = simulate.WIDTH, simulate.HEIGHT
X, Y, FRAME = pl.col("x"), pl.col("y"), pl.col("frame")


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Simulated videos, and their gaze."""
    directory, names = tmp_path_factory.mktemp("scenes"), simulate.list_video_names(SCENES)
    for name in names:
        simulate.write_video(SCENES, name, directory / f"{name}.mp4")
    return sorted(directory.iterdir()), pl.concat(simulate.simulate_gaze(SCENES, n) for n in names)


@pytest.fixture(scope="module", autouse=True)
def cache_alignment_features():
    """Extract each video's features once, because the tests vary only the gaze."""
    features = {}

    def get_features(dataset, video):
        stored_video = dataset.videos[video]
        key = stored_video.frames_sha256, stored_video.first_frame_s
        if key not in features:
            features[key] = visual_features.extract_alignment_features(dataset, video)
        return features[key]

    with pytest.MonkeyPatch.context() as patch:
        target = "avgaze.preprocessing.quality.alignment.dataset.extract_alignment_features"
        patch.setattr(target, get_features)
        yield


def ingest_lab(workspace, videos, gaze, settings=None, extra_declaration=""):
    """Ingest `videos` and `gaze` as the dataset `lab`. `settings` has a finding's format."""
    declared = {"file": "gaze.csv", "correct": {}}
    for key, value in (settings or {}).items():
        (declared["correct"] if "correct" in key else declared)[key.split(".")[-1]] = value
    text = f"source: lab\nvideos: '*.mp4'\ngaze: {json.dumps(declared)}\n{extra_declaration}"
    create_workspace(workspace.root, "", lab=text)
    source = workspace.get_raw_directory("lab")
    source.mkdir(parents=True, exist_ok=True)
    for video in videos:
        (source / video.name).write_bytes(video.read_bytes())
    gaze.write_csv(source / "gaze.csv")
    return run_ingest(workspace, "lab")


def ingest_and_check(*arguments, **options):
    return check_dataset(ingest_lab(*arguments, **options).directory, workers=2)


def get_outcomes(result, prefix=""):
    return {check.code: check.outcome for check in result.checks if check.code.startswith(prefix)}


def test_check_dataset_passes_clean_gaze_and_writes_nothing(workspace, scenes):
    directory = ingest_lab(workspace, *scenes).directory
    before = hash_directory(workspace.root)
    result = check_dataset(directory, workers=2)
    assert set(get_outcomes(result).values()) == {"passed"}
    assert hash_directory(workspace.root) == before
    assert result.as_json() == check_dataset(directory, workers=1).as_json()


@pytest.mark.parametrize(
    ("distortion", "code", "key", "value", "tolerance"),
    [
        ([FRAME + 25], "time_shift", "shift_ms", -1000, 50),
        ([FRAME - 25], "time_shift", "shift_ms", 1000, 50),
        ([-Y + H], "flip_y", "flip_y", True, 0),
        ([-X + W], "flip_x", "flip_x", True, 0),
        ([X + 0.15 * W, Y - 0.15 * H], "offset", "offset", [-0.15, 0.15], 0.03),
        ([X / 2, Y / 2], "scale", "scale", [2, 2], 0.1),
    ],
)
def test_audit_detects_misalignment_and_suggests_working_correction(
    workspace, scenes, distortion, code, key, value, tolerance
):
    videos, gaze = scenes[0], scenes[1].with_columns(distortion).filter(FRAME.is_between(0, 199))
    (finding,) = ingest_and_check(workspace, videos, gaze, {"gaze.first_frame": 0}).findings
    assert (finding.code, len(finding.videos)) == (code, 3)
    assert finding.settings[f"gaze.correct.{key}"] == pytest.approx(value, abs=tolerance)
    corrected = ingest_and_check(
        workspace, videos, gaze, {"gaze.first_frame": 0, **finding.settings}
    )
    assert set(get_outcomes(corrected, "alignment").values()) == {"passed"}


@given(
    transform=st.sampled_from([transform for transform in TRANSFORMS if transform.codes]),
    flips=st.tuples(st.booleans(), st.booleans()),
    scale=st.tuples(*[st.floats(0.5, 2)] * 2),
    offset=st.tuples(*[st.floats(-0.3, 0.3)] * 2),
)
def test_finding_settings_include_existing_correction(transform, flips, scale, offset):
    def apply_correction(point, flip_x, flip_y, scale, offset):
        return (point - 0.5) * np.where([flip_x, flip_y], -1, 1) * scale + 0.5 + offset

    correction = {"flip_x": flips[0], "flip_y": flips[1], "scale": scale, "offset": offset}
    misalignment = Misalignment(videos=("a",), is_confident=True, gain=1, transform=transform)
    gaze = {"reader": "table", "clock": "frame", "correct": correction, "origin": None}
    findings = describe_misalignment(misalignment, {"gaze": gaze, "accept_findings": []})
    total = correction | {k.split(".")[-1]: v for f in findings for k, v in f.settings.items()}
    point = np.array([0.1, 0.8])
    expected = (
        (apply_correction(point, **correction) - 0.5) * transform.factor + 0.5 + transform.offset
    )
    np.testing.assert_allclose(apply_correction(point, **total), expected, atol=0.052)


def test_audit_names_single_misaligned_video(workspace, scenes):
    late = pl.when(video="scene002").then(FRAME + 25).otherwise(FRAME)
    result = ingest_and_check(
        workspace, scenes[0], scenes[1].with_columns(late).filter(FRAME < 200)
    )
    (finding,) = result.findings
    assert (finding.code, finding.videos, finding.settings) == ("time_shift", ("scene002",), {})


def test_audit_reports_no_shift_when_first_second_is_missing(workspace, scenes):
    result = ingest_and_check(
        workspace, scenes[0], scenes[1].filter(FRAME >= 25), {"gaze.first_frame": 0}
    )
    assert get_outcomes(result)["alignment_time"] == "passed"
    assert get_outcomes(result)["empty_frames"] == "warning"


@pytest.mark.parametrize(
    "case",
    [
        "tiny",
        "still",
        "one observer",
        "one frame",
        "staring",
        "jitter",
        "no agreement",
    ],
)
def test_audit_skips_video_with_insufficient_data(workspace, scenes, tmp_path, case):
    video, gaze = scenes[0][0], scenes[1].filter(video="scene001").with_columns(-Y + H)
    if case == "one observer":
        gaze = gaze.filter(observer="01")
    elif case == "staring":
        gaze = gaze.with_columns(x=pl.col("observer").cast(int) * 4 + 20, y=30)
    elif case == "jitter":
        x, y = np.random.default_rng(0).normal(50, 8, (2, gaze.height))
        gaze = gaze.with_columns(x=x, y=y)
    elif case == "no agreement":
        gaze = gaze.with_columns((X + 50 * pl.col("observer").cast(int)) % W)
    else:
        n_frames = {"tiny": 40, "one frame": 1, "still": 200}[case]
        frozen = ("-vf", "loop=-1:1") if case == "still" else ()
        run_ffmpeg_command(
            "-i", video, *frozen, "-frames:v", n_frames, *H264, video := tmp_path / video.name
        )
        gaze = gaze.filter(n_frames > FRAME)
    result = ingest_and_check(workspace, [video], gaze, {"gaze.first_frame": 0})
    assert set(get_outcomes(result, "alignment").values()) == {"not_checked"}
    assert not result.findings + result.suspicions
    assert "could not be checked" in result.format_text()
    json.dumps(result.as_json(), allow_nan=False)


def test_audit_detects_shift_in_segments_of_long_video(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(visual_features, "_SEGMENT_STEPS", 120)  # 36 of the video's 44 s.
    long = SimulationSettings(videos=1, frames=1100, observers=3, seed=2)
    simulate.write_video(long, "scene001", video := tmp_path / "scene001.mp4")
    gaze = simulate.simulate_gaze(long, "scene001").with_columns((FRAME + 50) % 1100)
    # The shift wraps around, so there is no gap at either end to reveal it.
    (finding,) = ingest_and_check(workspace, [video], gaze).findings
    assert finding.settings["gaze.correct.shift_ms"] == pytest.approx(-2000, abs=300)


def test_check_dataset_reports_loss_and_audio_by_video_and_observer(workspace, tmp_path):
    sounds = {"none": None, "silent": [], "beeps": [1]}
    videos = [
        write_test_video(tmp_path / f"{name}.mp4", beeps_s=beeps) for name, beeps in sounds.items()
    ]
    x_positions = {"ann": 30, "bea": 31, "cat": 32, "dee": 33, "stray": 110}
    rows = [(v, o, n, x, 20) for v in sounds for o, x in x_positions.items() for n in range(40)]
    gaze = pl.DataFrame(rows, schema=["video", "observer", "frame", "x", "y"], orient="row")
    lost = pl.when(FRAME < 20, observer="ann").then(None)
    lost = lost.when(FRAME < 10, observer="bea", video="none").then(-5).otherwise(X)
    dataset = ingest_lab(workspace, videos, gaze.with_columns(x=lost))
    result = check_dataset(dataset.directory, workers=1, limits=Limits(max_loss=0.12))

    fractions = [
        result.videos["none"][f"{k}_share"] for k in ("missing", "off_picture", "empty_frame")
    ]
    assert fractions == [20 / 200, 10 / 200, 10 / 50]
    assert result.observers["ann"]["missing_share"] == 0.5
    assert result.observers["bea"]["videos"]["none"]["off_picture_share"] == 0.25
    remarks = {name: o["remarks"] for name, o in result.observers.items() if o["remarks"]}
    assert remarks == {"ann": ["high gaze loss"], "stray": ["low agreement"]}
    checks = {check.code: check for check in result.checks}
    assert checks["gaze_loss"].videos == ("none",)
    assert checks["sound"].message == "no audio track: none; silent audio track: silent"
    public_output = json.dumps(result.as_json() | {"observers": None}) + result.format_text(
        tables=False
    )
    assert "stray" not in public_output and "stray" in result.format_text()


def test_agreement_equals_nss_on_rendered_map(workspace, tmp_path):
    points = np.random.default_rng(0).normal((64, 32), 5, (6, 2)).round()
    gaze = pl.DataFrame({"video": "a", "observer": list("abcdef"), "frame": 0})
    gaze = gaze.with_columns(x=points[:, 0], y=points[:, 1])
    result = ingest_and_check(workspace, [write_test_video(tmp_path / "a.mp4", 1)], gaze)
    for name, (x, y) in zip("abcdef", points.astype(int), strict=True):
        others = np.zeros((64, 128))
        np.add.at(others, tuple(points.astype(int).T[::-1]), 1)
        others[y, x] -= 1
        density = cv2.GaussianBlur(others, (0, 0), 0.03 * 128)
        nss = (density[y, x] - density.mean()) / density.std()
        assert result.observers[name]["agreement_nss"] == pytest.approx(nss, abs=0.02)


def test_check_command_fails_only_on_unaccepted_finding_with_strict(workspace, scenes, monkeypatch):
    def invoke_check(*arguments):
        return CliRunner().invoke(app, ["check", *arguments], catch_exceptions=False)

    monkeypatch.chdir(workspace.root)
    monkeypatch.setattr(cv2, "setNumThreads", lambda _: None)  # It would affect later tests.
    flipped = scenes[0], scenes[1].with_columns(-Y + H)
    ingest_lab(workspace, *flipped)
    printed = subprocess.check_output(["avgaze", "check", "lab", "--json", "--out", "a.json"])
    assert json.loads(printed) == json.loads((workspace.root / "a.json").read_text())
    assert json.loads(printed)["findings"][0]["code"] == "flip_y"

    result = invoke_check("lab", "--strict")
    assert result.exit_code == 1
    assert "gaze.correct.flip_y: true" in result.output
    assert "gaze.origin: bottom_left" in result.output

    ingest_lab(workspace, *flipped, extra_declaration="accept_findings: [flip_y]\n")
    result = invoke_check("lab", "--strict")
    assert result.exit_code == 0
    assert "accepted finding flip_y" in result.output

    with pytest.raises(AvgazeError, match="avgaze ingest demo"):
        invoke_check("demo")


def test_check_dataset_reports_stored_text_or_reruns_missing_audit(workspace, scenes):
    dataset = ingest_lab(workspace, scenes[0], scenes[1].with_columns(-Y + H))
    manifest, path = dataset.manifest, dataset.directory / "manifest.json"
    expected = check_dataset(dataset.directory, workers=1).findings

    manifest["alignment"]["findings"][0]["message"] = "an earlier version's wording"
    write_manifest(path, **manifest)
    assert (
        "an earlier version's wording" in check_dataset(dataset.directory, workers=1).format_text()
    )

    del manifest["alignment"]
    write_manifest(path, **manifest)
    assert check_dataset(dataset.directory, workers=1).findings == expected


def test_training_rejects_finding_until_accepted(workspace, scenes):
    def train_on_flipped_gaze(declared):
        dataset = ingest_lab(
            workspace, scenes[0], scenes[1].with_columns(-Y + H), extra_declaration=declared
        )
        assert "the alignment audit found flip_y" in dataset.summary
        workspace.params_path.write_text(
            "datasets: {lab: {}}\n"
            "experiments: {centre: {model: {name: centre}, train: [lab], test: [lab]}}"
        )
        return train_experiment(workspace, "centre")

    with pytest.raises(AvgazeError, match=r"(?s)upside down.*accept_findings: \[flip_y\]"):
        train_on_flipped_gaze("")
    with pytest.raises(AvgazeError, match="upside down"):
        train_on_flipped_gaze("accept_findings: [offset]\n")
    assert (train_on_flipped_gaze("accept_findings: [flip_y]\n") / "manifest.json").exists()


def test_audit_detects_wrong_clock_in_mufvet(workspace, real_data, monkeypatch):
    monkeypatch.setenv("AVGAZE_SOURCES", str(real_data))
    shipped = (PACKAGE_DIRECTORY / "config" / "datasets" / "mufvet.yaml").read_text()
    create_workspace(
        workspace.root, "", naive=shipped.replace("clock: container", "clock: picture")
    )
    dataset = run_ingest(workspace, "naive", videos=("011", "012", "021"))
    (finding,) = check_dataset(dataset.directory, workers=2).findings
    assert (finding.settings, finding.videos) == ({"gaze.clock": "container"}, ("011", "021"))
