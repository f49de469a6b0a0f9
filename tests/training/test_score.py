"""`avgaze score`, and the `stavis` protocol against a reference implementation."""

import io
import json
import shutil
from functools import partial
from multiprocessing.context import SpawnProcess

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.runtime.process_group import launch_workers
from avgaze.training.score import score_predictions
from avgaze.training.scoring.protocols import StandardScorer, StavisScorer
from tests.support import replicas
from tests.support.replicas import GAZE_TARGET, make_fold_lists, make_stavis_files, write_stavis
from tests.support.workspaces import create_workspace, run_command, run_ingest

VIDEOS = ["a", "b", "c"]


@pytest.fixture(scope="module")
def avad(tmp_path_factory):
    """On frame n one observer looks at column n of the top row. Frame 10 of `a` has no gaze."""
    workspace = create_workspace(tmp_path_factory.mktemp("avad"), "")
    files = make_stavis_files("avad", VIDEOS, 14)
    empty_map = np.zeros((480, 640), np.uint8)
    files["annotations"]["AVAD/a/fixMap_00011.mat"] = replicas.encode_matlab(eyeMap=empty_map)
    files["annotations"]["AVAD/a/maps/eyeMap_00011.jpg"] = replicas.encode_image(empty_map)
    write_stavis(
        workspace.get_raw_directory("stavis"), "avad", files, make_fold_lists("avad", VIDEOS, 12)
    )
    run_ingest(workspace, "avad")
    return workspace


def make_prediction(frame, size=(112, 112)):
    y, x = np.mgrid[: size[1], : size[0]] + 0.5
    return np.exp(
        -((x / size[0] - GAZE_TARGET[0] + frame / 200) ** 2 + (y / size[1] - GAZE_TARGET[1]) ** 2)
        / 0.01
    )


def write_maps(
    maps_directory,
    name="{:05d}.png",
    *,
    first=0,
    frames=range(12),
    videos=VIDEOS,
    size=(112, 112),
    mode="L",
):
    for video in videos:
        (maps_directory / video).mkdir(parents=True, exist_ok=True)
        for frame in frames:
            levels = make_prediction(frame, size)
            image = Image.fromarray(np.rint(levels * 65_535).astype(np.uint16))
            if mode != "I;16":
                image = Image.fromarray(np.rint(levels * 255).astype(np.uint8)).convert(mode)
            image.save(maps_directory / video / name.format(frame + first), quality=95)
    return maps_directory


def run_score(workspace, maps_directory, protocol="standard", fold=None, first=None):
    output_path = maps_directory.with_suffix(".json")
    score_predictions(
        workspace.get_shard_directory("avad"),
        maps_directory,
        output_path,
        fold=fold,
        protocol=protocol,
        workers=2,
        first=first,
    )
    return json.loads(output_path.read_text())


@pytest.mark.slow
def test_score_command_matches_standard_scorer(avad, tmp_path):
    arguments = (
        "--predictions",
        write_maps(tmp_path / "maps"),
        "--out",
        tmp_path / "new" / "s.json",
    )
    assert "protocol standard" in run_command(
        avad.root, "avgaze", "score", "avad", *arguments, "--fold", 2
    )
    actual = json.loads((tmp_path / "new" / "s.json").read_text())
    scorer = StandardScorer(StoredDataset(avad.get_shard_directory("avad")), "b")
    frames = [
        scorer.score_frame(n, np.rint(255 * make_prediction(n)).astype(np.float32))
        for n in range(12)
    ]
    for metric in ("cc", "nss", "sim", "auc_judd", "sauc", "kld"):
        assert actual[metric] == pytest.approx(np.mean([frame[metric] for frame in frames]))
    assert (list(actual["videos"]), actual["folders_not_scored"]) == (["b"], ["a", "c"])


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["standard", "stavis"])
@pytest.mark.parametrize(
    "saved",
    [
        {"name": "img_{}.PNG", "first": 1},
        {"name": "model2_frame{:03d}.jpg"},
        {"name": "{}.jpeg", "mode": "RGB", "size": (1280, 720)},
        {"mode": "RGBA", "size": (84, 56)},
        {"mode": "I;16"},
        {"frames": range(14)},  # The source has two frames more than it lists.
    ],
)
def test_score_accepts_common_file_names_and_formats(avad, tmp_path, protocol, saved):
    # The size affects the blur.
    size = saved.get("size", (112, 112)) if protocol == "stavis" else (112, 112)
    clean = run_score(avad, write_maps(tmp_path / "clean", videos="b", size=size), protocol)
    maps_directory = write_maps(tmp_path / "saved", videos="b", **saved)
    for other in ("._00001.png", "overlay.mp4", "notes1.txt"):
        (maps_directory / "b" / other).touch()
    actual = run_score(avad, maps_directory, protocol)
    assert (actual["cc"], actual["nss"]) == pytest.approx((clean["cc"], clean["nss"]), rel=0.01)
    assert actual["inputs"]["predictions"] != clean["inputs"]["predictions"] or "frames" in saved


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 1])
def test_stavis_needs_no_map_for_the_first_eight_frames(avad, tmp_path, first):
    complete = run_score(avad, write_maps(tmp_path / "whole"), "stavis")
    actual = run_score(
        avad, write_maps(tmp_path / "rest", first=first, frames=range(8, 12)), "stavis"
    )
    assert (actual["videos"], actual["numbered_from"]) == (complete["videos"], first)
    assert (actual["frames"]["scored"], actual["frames"]["left_out_at_start"]) == (12, 24)
    # As in the published scores, a frame without gaze is excluded from CC but scores 0 in SIM.
    assert (actual["frames"]["undefined"]["cc"], actual["frames"]["undefined"]["sim"]) == (1, 0)
    assert actual["videos"]["a"]["sim"] == pytest.approx(
        0.75 * actual["videos"]["b"]["sim"], rel=0.02
    )


@pytest.mark.slow
def test_score_requires_first_if_numbering_is_ambiguous(avad, tmp_path):
    maps_directory = write_maps(tmp_path / "maps", frames=range(8, 14))
    with pytest.raises(AvgazeError, match="--first 0 or --first 1"):
        run_score(avad, maps_directory, "stavis")
    complete = run_score(avad, write_maps(tmp_path / "whole"), "stavis")
    assert run_score(avad, maps_directory, "stavis", first=0)["videos"] == complete["videos"]


@pytest.mark.slow
def test_stavis_scorer_matches_reference_implementation(avad):
    raw = (3 + 0.01 * make_prediction(9) * np.random.default_rng(0).random((112, 112))).astype(
        np.float32
    )
    levels = np.rint(255 * (raw - raw.min()) / np.ptp(raw))
    blurred = gaussian_filter(levels, 2, mode="reflect", radius=6)
    large = np.asarray(Image.fromarray(blurred).resize((640, 480), Image.Resampling.BICUBIC))
    shipped = np.asarray(Image.open(io.BytesIO(replicas.encode_density_map(9))))
    unit = (large - large.min()) / np.ptp(large)
    fixated, others = unit[[0, 144], [9, 512]], unit[0, [n for n in range(12) if n != 9]]
    rates = [[0, *((v >= t / 10).mean() for t in range(10, -1, -1)), 1] for v in (fixated, others)]
    expected = {
        "cc": np.corrcoef(large.ravel(), shipped.ravel())[0, 1],
        "nss": (fixated.mean() - unit.mean()) / unit.std(ddof=1),
        "sim": np.minimum(unit / unit.sum(), shipped / shipped.sum()).sum(),
        "sauc": np.trapezoid(*rates),
    }
    actual = StavisScorer(StoredDataset(avad.get_shard_directory("avad")), "b").score_frame(9, raw)
    assert {metric: actual[metric] for metric in expected} == pytest.approx(expected, rel=0.003)


@pytest.mark.slow
@pytest.mark.parametrize("size", [(56, 56), (384, 224), (640, 480), (1280, 720)])
def test_score_blurs_at_the_maps_own_size_under_stavis(avad, tmp_path, size):
    directory = write_maps(tmp_path / "maps", videos="b", frames=range(8, 12), size=size)
    expected = []
    for frame in range(8, 12):
        levels = np.asarray(Image.open(directory / "b" / f"{frame:05d}.png"), np.float32)
        blurred = Image.fromarray(gaussian_filter(levels, 2, mode="reflect", radius=6))
        resized = np.asarray(blurred.resize((640, 480), Image.Resampling.BICUBIC))
        truth = np.asarray(Image.open(io.BytesIO(replicas.encode_density_map(frame))))
        shifted = resized - resized.min()
        cc = np.corrcoef(resized.ravel(), truth.ravel())[0, 1]
        expected.append((cc, np.minimum(shifted / shifted.sum(), truth / truth.sum()).sum()))
    actual = run_score(avad, directory, "stavis")
    assert [actual["cc"], actual["sim"]] == pytest.approx(np.mean(expected, axis=0), abs=0.002)


def write_color_map(maps_directory):
    Image.new("RGB", (9, 9), (200, 20, 20)).save(maps_directory / "a" / "00003.png")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (
            lambda f: [(f / "b" / f"0000{n}.png").unlink() for n in (3, 4, 5, 9)],
            {},
            r"b \(3 to 5, 9\)",
        ),
        (lambda f: (f / "b" / "00000.png").unlink(), {}, r"b \(0\)"),
        (lambda f: (f / "b" / "00011.png").unlink(), {"protocol": "stavis"}, r"b \(11\)"),
        (lambda f: shutil.rmtree(f / "a"), {"fold": 1}, "no subdirectory for a"),
        (lambda f: (f / "a").rename(f / "aa"), {}, "did you mean 'a'"),
        (lambda f: write_maps(f, frames=range(30), videos="c"), {}, r"c \(up to 29, for 12 frames"),
        (lambda f: write_maps(f, "other_{}.png", frames=[2]), {}, "00002.png and other_2.png"),
        (
            lambda f: (f / "a" / "00003.png").write_bytes(b"\x89PNG"),
            {},
            "00003.png\n.*complete PNG",
        ),
        (write_color_map, {}, "a gray map"),
        (lambda f: None, {"fold": 4}, "among 1, 2, 3"),
        (lambda f: None, {"protocol": "stavis2"}, "did you mean 'stavis'"),
    ],
)
def test_score_names_missing_or_invalid_input(avad, tmp_path, change, options, message):
    change(maps_directory := write_maps(tmp_path / "maps", size=(16, 16)))
    with pytest.raises(AvgazeError, match=message):
        run_score(avad, maps_directory, **options)
    assert not maps_directory.with_suffix(".json").exists()


@pytest.mark.slow
def test_stavis_needs_shipped_maps(ingested_once):
    with pytest.raises(AvgazeError, match="use the protocol `standard`"):
        StavisScorer(StoredDataset(ingested_once.get_shard_directory("tiny")), "scene001")


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["standard", "stavis"])
def test_score_gives_same_result_with_several_processes(avad, tmp_path, monkeypatch, protocol):
    maps = write_maps(tmp_path / "maps")
    expected = run_score(avad, maps, protocol)
    monkeypatch.setattr("avgaze.training.score._MIN_FRAMES_PER_PROCESS", 1)
    assert run_score(avad, maps, protocol) == expected
    last = max((maps / "c").iterdir(), key=lambda path: (len(path.name), path))
    last.write_bytes(last.read_bytes()[:40])
    with pytest.raises(AvgazeError, match=f"(?s)c/{last.name}.*complete PNG"):
        run_score(avad, maps, protocol)


@pytest.mark.slow
def test_launch_workers_reports_process_killed_before_receiving_task(monkeypatch):
    start = SpawnProcess.start
    monkeypatch.setattr(SpawnProcess, "start", lambda process: (start(process), process.kill()))
    with pytest.raises(AvgazeError, match=r"(?s)by signal 9.*lower --workers"):
        launch_workers("score", [partial(print, bytes(10**7))] * 2, memory_setting="--workers")
