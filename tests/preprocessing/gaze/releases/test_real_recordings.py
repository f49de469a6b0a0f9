"""Ingest of the real `mufvet` and `hevc` files. The expected values were counted outside avgaze."""

import polars as pl
import pytest
from scipy.io import loadmat

from avgaze.preprocessing.gaze.releases import video_database
from avgaze.preprocessing.sources.source import Source
from tests.support.workspaces import create_workspace, run_fetch, run_ingest

pytestmark = pytest.mark.slow


def ingest_real_dataset(tmp_path_factory, real_data, dataset, videos):
    workspace = create_workspace(tmp_path_factory.mktemp(dataset), "")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AVGAZE_SOURCES", str(real_data))
        return run_ingest(workspace, dataset, videos=videos, frames={"max_height": 32})


@pytest.fixture(scope="module")
def mufvet(tmp_path_factory, real_data):
    return ingest_real_dataset(tmp_path_factory, real_data, "mufvet", ["012", "025", "053", "071"])


@pytest.fixture(scope="module")
def hevc(tmp_path_factory, real_data):
    return ingest_real_dataset(tmp_path_factory, real_data, "hevc", ["BQTerrace", "Lee"])


@pytest.mark.parametrize(
    ("video", "fps", "frame_count", "first_frame_s", "fixation_count", "has_audio"),
    [
        ("012", 24_000 / 1001, 396, 0, 1543, True),
        ("025", 25, 455, 1.8, 1841, True),
        ("053", 30_000 / 1001, 618, 0.393, 1817, True),
        ("071", 25, 400, 0, 1200, False),
    ],
)
def test_mufvet_stores_expected_video_metadata(
    mufvet, video, fps, frame_count, first_frame_s, fixation_count, has_audio
):
    stored = mufvet.videos[video]
    assert (stored.fps, stored.first_frame_s) == pytest.approx((fps, first_frame_s), abs=0.001)
    assert (stored.n_frames, stored.has_audio) == (frame_count, has_audio)
    assert mufvet.manifest["videos"][video]["gaze_rows"]["read"] == fixation_count


def test_mufvet_aligns_gaze_on_container_clock(mufvet, real_data):
    file = real_data / "mufvet" / "Our_database" / "video_database.mat"
    rows = loadmat(file, simplify_cells=True)["video_database"]["fixdata"].astype(int)
    frame_start_ms = 1800 + 40 * 200
    expected = {
        (str(observer), x / 1280, y / 720)
        for observer, video, onset, length, x, y in rows.tolist()
        if video == 25 and onset <= frame_start_ms and onset + length >= frame_start_ms + 40
    }
    stored = pl.from_arrow(mufvet.read_table("fixations.parquet")).filter(video="025", frame=200)
    actual = {observer: (x, y) for observer, x, y in stored.select("observer", "x", "y").rows()}
    assert len(expected) > 25
    assert all(actual[observer] == pytest.approx((x, y)) for observer, x, y in expected)


def test_ingest_counts_audio_after_last_frame(mufvet):
    dropped = mufvet.manifest["videos"]["012"]["sound_samples"]["dropped_after_last_frame"]
    assert dropped / 22_050 == pytest.approx(3.4, abs=0.1)


def test_video_database_reads_observer_0_as_unknown(real_data):
    rows = video_database.read_gaze_file(
        real_data / "mufvet" / "Our_database" / "video_database.mat"
    ).rows
    assert rows.filter(pl.col("observer").is_null())["video"].to_list() == ["069"]


def test_ingest_counts_every_row_as_kept_or_dropped(mufvet, hevc):
    for dataset, row_count in ((mufvet, 145_889), (hevc, 26_914)):
        counts = dataset.manifest["totals"]["gaze_rows"]
        dropped = sum(count for reason, count in counts.items() if reason.startswith("dropped"))
        assert counts["read"] == counts["kept"] + dropped == row_count


def test_hevc_tolerates_known_inconsistencies(hevc):
    manifest = hevc.manifest
    assert manifest["video_files"]["Lee"] == "videos/Lee.avi"
    assert manifest["totals"]["gaze_rows"]["dropped_no_video_named"] == 1
    assert manifest["videos"]["Lee"]["gaze_rows"]["dropped_after_last_frame"] > 0
    frames = manifest["videos"]["BQTerrace"]["frames"]
    assert (frames["decoded"], frames["in_gaze_file"]) == (601, 600)
    assert {video.first_frame_s for video in hevc.videos.values()} == {0}


def test_hevc_maps_video_name_to_file_name_with_space(workspace, real_data, monkeypatch):
    monkeypatch.setenv("AVGAZE_SOURCES", str(real_data))
    receipt = run_fetch(Source.from_workspace(workspace, "hevc", None), ["BasketballDrive"])
    assert receipt.videos == {"BasketballDrive": "videos/Basketball Drive.avi"}
