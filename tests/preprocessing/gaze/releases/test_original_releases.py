"""Ingest of the original releases and UCF-Sports, from replicas and from real excerpts."""

import json

import numpy as np
import polars as pl
import pytest
from scipy.io import loadmat

from avgaze.config.declaration_loader import load_declaration
from avgaze.filesystem.hashing import hash_directory
from avgaze.preprocessing.gaze.releases import coutrot
from tests.support import replicas
from tests.support.error_fields import expect_error
from tests.support.media import read_stored_video
from tests.support.replicas import GAZE_TARGET, make_tracks, write_archive, write_files
from tests.support.workspaces import create_workspace, run_ingest

AMI, KETCH = "ami_ib4010_left_720x576", "tv_ketch2_672x544"


def assert_stored_video(stored, video, *, frame_count, observers, beep_s, test_folds, fold_count=3):
    """Check the frames, audio, gaze position and folds of `video`, and return its counts."""
    actual = read_stored_video(stored.directory, video)
    assert len(actual.jpegs) == stored.videos[video].n_frames == frame_count
    assert stored.videos[video].has_audio == (beep_s is not None)
    assert actual.beep_times_s == pytest.approx([beep_s] if beep_s else [], abs=0.005)
    first = [point for point in actual.points if point[0] == frame_count - 1]
    assert [point[1] for point in first] == observers
    assert np.array([point[2:] for point in actual.points]) == pytest.approx(
        np.tile(GAZE_TARGET, (len(actual.points), 1)), abs=1e-6
    )
    splits = pl.read_parquet(stored.directory / "splits.parquet").filter(video=video)
    assert (splits.filter(role="test")["fold"].to_list(), splits.height) == (test_folds, fold_count)
    assert stored.manifest["folds"]["origin"] == "published"
    return actual.record


@pytest.mark.slow
def test_diem_gives_same_shards_from_every_packaging(tmp_path, server):
    workspaces = [
        create_workspace(tmp_path / name, "") for name in ("mirror", "by hand", "unpacked", "tar")
    ]
    by_hand, unpacked = (workspace.get_raw_directory("diem") for workspace in workspaces[1:3])
    nested = {}
    for name, prefix in ((AMI, ""), (KETCH, f"{KETCH}/")):
        write_files(unpacked / name / prefix, replicas.make_diem_files(name))
        archive = write_archive(
            by_hand / f"{name}.7z", replicas.make_diem_files(name), prefix=prefix
        )
        nested[f"informatik3/wtm/datasets/External Datasets/DIEM/{name}.7z"] = archive.read_bytes()
    write_archive(server.directory / "diem" / "diem.tar.gz", nested)
    write_files(workspaces[3].get_raw_directory("diem"), nested)
    stored = [run_ingest(w, "diem_original", videos=[AMI, KETCH]) for w in workspaces]

    expected = {"frame_count": 30, "observers": ["diem1s01"], "beep_s": 0.5}
    assert_stored_video(stored[0], KETCH, **expected, test_folds=[])
    counts = assert_stored_video(stored[0], AMI, **expected, test_folds=[1, 2, 3])["gaze_rows"]
    lost = ("no_position", "blink", "saccade", "off_picture")
    assert counts == {"read": 44, "kept": 40} | {f"dropped_{reason}": 1 for reason in lost}
    second = [
        p[0] for p in read_stored_video(stored[0].directory, AMI).points if p[1] == "diem2s4b"
    ]
    assert second == list(range(4, 14))
    assert len({str(one.manifest["outputs"]) for one in stored}) == len(server.requests) == 1
    assert json.loads(workspaces[1].get_pins_path("diem_original").read_text()).keys() == {
        f"{AMI}.7z",
        f"{KETCH}.7z",
    }


@pytest.mark.slow
def test_diem_reader_matches_reference_counts_on_real_gaze(workspace, real_data, monkeypatch):
    name = "arctic_bears_1066x710"
    monkeypatch.setenv("AVGAZE_SOURCES", str(real_data))
    write_files(
        workspace.get_raw_directory("diem"),
        {f"{name}/video/{name}.mp4": replicas.encode_video(".mp4", 2785, (96, 64), 30)},
    )
    stored = run_ingest(workspace, "diem_original", videos=[name])
    points = pl.read_parquet(stored.directory / "fixations.parquet")
    assert (points.height, points["observer"].n_unique()) == (113_916, 49)
    assert (points["x"].mean(), points["y"].mean()) == pytest.approx((0.4892, 0.4910), abs=5e-5)
    assert stored.manifest["totals"]["gaze_rows"]["read"] == 136_465


@pytest.mark.parametrize(
    ("name", "content", "subject", "expected"),
    [
        ("txt", b"1\t5\t5\t1\t900\t5\t5\t1\t900\r\n", "event_data", "a flag from -1 to 2"),
        ("txt", b"1\t5\t5\r\n", r"\.txt$", "9 columns"),
        ("mp4", lambda: replicas.encode_video(".mp4", 20, (720, 576), 30), r"\.mp4$", "30 frames"),
        (
            "mp4",
            lambda: replicas.encode_video(".mp4", 30, (640, 360), 30),
            r"\.7z/video/",
            "720x576",
        ),
        ("mp4", None, r"\.7z$", r"video/\{video\}.mp4"),
    ],
)
@pytest.mark.slow
def test_diem_ingest_rejects_inconsistent_files(workspace, name, content, subject, expected):
    files = replicas.make_diem_files(AMI)
    changed = next(file for file in files if file.endswith(name))
    files[changed] = content() if callable(content) else content
    write_archive(
        workspace.get_raw_directory("diem") / f"{AMI}.7z", {n: c for n, c in files.items() if c}
    )
    with expect_error(subject=subject, expected=expected):
        run_ingest(workspace, "diem_original", videos=[AMI])


def test_fetch_rejects_corrupt_7z(workspace):
    archive = write_archive(
        workspace.get_raw_directory("diem") / f"{AMI}.7z", replicas.make_diem_files(AMI)
    )
    original = archive.read_bytes()
    for content in (original[:-50], original[:200] + bytes(50) + original[250:]):
        archive.write_bytes(content)
        with expect_error(actual="corrupt or truncated"):
            run_ingest(workspace, "diem_original", videos=[AMI])


def write_coutrot_release(workspace, number, size, suffix=".avi", frame_count=25, **conditions):
    clips = {name for condition_clips in conditions.values() for name in condition_clips}
    directory, prefix = workspace.get_raw_directory(f"coutrot{number}"), f"ERB{number + 2}_Stimuli"
    video = replicas.encode_video(suffix, frame_count, (size[0] // 4, size[1] // 4), beep_s=0.4)
    write_archive(
        directory / f"{prefix}.zip", {f"{prefix}/{name}{suffix}": video for name in clips}
    )
    gaze = replicas.encode_coutrot_database(number, size, **conditions)
    write_files(directory, {f"coutrot_database{number}.mat": gaze})


@pytest.mark.slow
def test_coutrot1_ingests_videos_of_selected_condition(workspace, server):
    clips = {f"clip_{n}": make_tracks(576, 172.8, 30) for n in range(1, 61)}
    original = {name: clips.pop(name) for name in ("clip_7", "clip_8")}
    write_coutrot_release(
        workspace,
        1,
        (720, 576),
        OriginalSounds=original,
        FacesSounds={"clip_5": clips["clip_5"][..., :1]},
        SameCatSounds=clips,
    )
    (server.directory / "coutrot1").mkdir(parents=True)
    gaze = workspace.get_raw_directory("coutrot1") / "coutrot_database1.mat"
    gaze.rename(server.directory / "coutrot1" / gaze.name)
    with expect_error(expected="MD5 e32e408d4970e74607234df4133a4ae2, as published"):
        run_ingest(workspace, "coutrot1_original")

    stored = run_ingest(workspace, "coutrot1_original", repin=True)
    counts = assert_stored_video(
        stored, "clip7", frame_count=25, observers=list("123"), beep_s=0.4, test_folds=[2]
    )
    assert counts["gaze_rows"] == {
        "read": 90,
        "kept": 74,
        "dropped_no_position": 1,
        "dropped_after_last_frame": 15,
    }
    assert list(stored.videos) == ["clip7", "clip8"]
    assert stored.manifest["videos_not_shown"] == sorted(name.replace("_", "") for name in clips)
    assert "did not see them: clip1, clip10" in stored.summary
    with expect_error(expected="gaze for clip5"):
        run_ingest(workspace, "coutrot1_original", videos=["clip_5"])

    # These observers heard another clip's audio.
    stored = run_ingest(workspace, "coutrot1_original", variant="FacesSounds")
    assert_stored_video(
        stored, "clip5", frame_count=25, observers=["1"], beep_s=None, test_folds=[1]
    )


@pytest.mark.slow
def test_coutrot_reader_infers_one_based_pixels_on_real_gaze(workspace, real_data):
    excerpt = loadmat(real_data / "coutrot1" / "EyeData_Coutrot.mat", simplify_cells=True)
    x, y = (excerpt["example_EyeData_Coutrot"]["with_os"][axis] for axis in ("x_pos", "y_pos"))
    clips = {f"clip_{46 + n}": np.stack([x[:, n].T, y[:, n].T]) for n in range(15)}
    write_coutrot_release(workspace, 1, (720, 576), frame_count=200, OriginalSounds=clips)
    path = workspace.get_raw_directory("coutrot1") / "coutrot_database1.mat"
    gaze = coutrot.read_gaze_file(path, load_declaration(workspace, "coutrot1_original").gaze)
    rows = gaze.rows.filter(pl.all_horizontal(pl.col("x", "y").is_between(0, 1, closed="left")))
    assert rows.height == np.sum(~np.isnan(x + y)) > 51_000
    start = rows.filter(frame=0)
    assert (720 * start["x"].median(), 576 * start["y"].median()) == pytest.approx(
        (360, 288), abs=5
    )

    stored = run_ingest(workspace, "coutrot1_original", videos=["clip50"], repin=True)
    assert "counted from 1" in stored.manifest["gaze_readings"]["gaze pixels"]
    points = pl.read_parquet(stored.directory / "fixations.parquet")
    assert points.height == rows.filter(video="clip_50").height
    (point,) = points.filter(observer="3", frame=120).select("x", "y").rows()
    assert point == pytest.approx(((x[2, 4, 120] - 0.5) / 720, (y[2, 4, 120] - 0.5) / 576))


@pytest.mark.parametrize(
    ("shift", "suffix", "interpretation"),
    [((0, 0), ".avi", "the video's"), ((24, 260), ".mp4", "a 1280x1024")],
)
@pytest.mark.slow
def test_coutrot_reader_infers_video_or_screen_coordinates(
    workspace, shift, suffix, interpretation
):
    """The second clip starts at the center, and then has gaze near the prefix and bottom."""
    wide_range = make_tracks(616, 252, 25)
    wide_range[1, 2:] = np.linspace(10, 490, 23)[:, None]
    clips = {"clip_2": make_tracks(985.6, 151.2, 25), "clip_3": wide_range}
    clips = {name: data + np.reshape(shift, (2, 1, 1)) for name, data in clips.items()}
    write_coutrot_release(
        workspace, 2, (1232, 504), suffix, Visual={"clip_2": wide_range}, AudioVisual=clips
    )
    stored = run_ingest(workspace, "coutrot2_original", videos=["clip2"])
    assert_stored_video(
        stored, "clip2", frame_count=25, observers=list("123"), beep_s=0.4, test_folds=[1]
    )
    assert f"gaze pixels: {interpretation}" in stored.summary


@pytest.mark.parametrize(
    ("start", "interpretation"), [((616, 262), "the video's"), ((640, 500), "a 1280")]
)
def test_coutrot_reader_breaks_tie_by_start_position(workspace, start, interpretation):
    data = make_tracks(900, 400, 25)
    data[:, 0] = np.reshape(start, (2, 1))
    write_coutrot_release(workspace, 2, (1232, 504), AudioVisual={"clip_2": data})
    assert interpretation in run_ingest(workspace, "coutrot2_original", videos=["clip2"]).summary


@pytest.mark.parametrize(
    ("conditions", "error_fields"),
    [
        (
            {"AudioVisual": make_tracks(1700, 900, 25)},
            {"actual": "0% if the pixels are the video's, 0% if the pixels are a 1280"},
        ),
        ({"AudioVisual": make_tracks(0.8, 0.3, 25)}, {"expected": "in pixels"}),
        ({"AudioVisual": make_tracks(900, 200, 250)}, {"expected": "250 frames"}),
        ({"AudioVisual": np.ones((25, 2, 3))}, {"actual": "not .2, frames, observers"}),
        ({"Audio": make_tracks(900, 200, 25)}, {"expected": "one of the conditions Audio"}),
    ],
)
def test_coutrot_ingest_rejects_invalid_gaze(workspace, conditions, error_fields):
    write_coutrot_release(
        workspace, 2, (1232, 504), **{c: {"clip_2": d} for c, d in conditions.items()}
    )
    with expect_error(**error_fields):
        run_ingest(workspace, "coutrot2_original", videos=["clip2"])


def test_fetch_does_not_pin_truncated_matlab_file(workspace):
    write_coutrot_release(
        workspace, 2, (1232, 504), AudioVisual={"clip_2": make_tracks(900, 200, 25)}
    )
    gaze = workspace.get_raw_directory("coutrot2") / "coutrot_database2.mat"
    original = gaze.read_bytes()
    gaze.write_bytes(original[:-20])
    with expect_error(actual="corrupt or truncated"):
        run_ingest(workspace, "coutrot2_original", videos=["clip2"])
    gaze.write_bytes(original)
    assert run_ingest(workspace, "coutrot2_original", videos=["clip2"]).videos


@pytest.mark.slow
def test_summe_and_etmd_share_one_download(workspace, server):
    data = np.concatenate([make_tracks(*GAZE_TARGET, 25, 10), np.ones((1, 25, 10))])
    data[:2, 2, 0], data[:2, 3, 0] = 0, (1.2, 0.5)
    files = replicas.make_summe_etmd_files({"Base_jumping": data, "CHI_1_color": data[:2]})
    files["SumMe_ETMD/video/Base_jumping.avi"] = b"the MP4 comes first"
    write_archive(server.directory / "summe_etmd" / "SumMe_ETMD.zip", files)
    expected = {"frame_count": 25, "observers": sorted(map(str, range(1, 11))), "beep_s": 0.5}
    for dataset, video, fold in (("summe", "Base_jumping", 3), ("etmd", "CHI_1_color", 1)):
        stored = run_ingest(workspace, f"{dataset}_original", videos=[video])
        counts = assert_stored_video(stored, video, **expected, test_folds=[fold])["gaze_rows"]
        assert (counts["dropped_no_position"], counts["dropped_off_picture"]) == (2, 1)
    assert len(server.requests) == 1
    with expect_error(expected="gaze for Air_Force_One, Bearpark_climbing"):
        run_ingest(workspace, "summe_original")


def test_summe_reader_rejects_gaze_in_pixels(workspace):
    write_files(
        workspace.get_raw_directory("summe_etmd"),
        replicas.make_summe_etmd_files({"Jumps": make_tracks(90, 20, 25)}),
    )
    with expect_error(expected="fractions of the frame size"):
        run_ingest(workspace, "summe_original", videos=["Jumps"])


UCF_CLIPS = ["Diving-Side_001", "Diving-Side_008"]


@pytest.fixture
def ingest_ucf(workspace, server):
    """Return a function that ingests UCF-Sports. One clip has only frames, as in the release."""
    files = {
        "ucf action/Diving-Side/001/2538-5_70133.avi": replicas.encode_video(
            ".avi", 20, (720, 404), 10
        )
    }
    for n in range(20):
        frame = replicas.encode_numbered_frame(n, (720, 404))
        files[f"ucf action/Diving-Side/008/RF1-18602_70{90 + n}.jpg"] = frame
        files[f"ucf action/Diving-Side/001/jpeg/2538-5_70{133 + n}.jpg"] = frame
        files[f"ucf action/Diving-Side/001/2538-5_70{133 + n}.jpg"] = frame
    write_archive(server.directory / "ucf_sports" / "ucf_sports_actions.zip", files)

    def ingest_release(**gaze):
        files = replicas.make_ucf_gaze_files(UCF_CLIPS, **gaze)
        write_archive(workspace.get_raw_directory("ucf_sports") / "gaze_ucfsa.zip", files)
        return run_ingest(workspace, "ucf_sports", videos=UCF_CLIPS)

    return ingest_release


@pytest.mark.slow
def test_ucf_sports_ingests_original_release(ingest_ucf):
    stored = ingest_ucf()
    expected = {"frame_count": 20, "observers": ["001", "017"], "beep_s": None, "fold_count": 1}
    assert_stored_video(stored, "Diving-Side-008", **expected, test_folds=[])
    counts = assert_stored_video(stored, "Diving-Side-001", **expected, test_folds=[1])["gaze_rows"]
    assert (counts["kept"], counts["dropped_blink"], counts["dropped_saccade"]) == (40, 200, 200)
    for video in stored.videos:
        images = read_stored_video(stored.directory, video).images
        bits = np.array([image[64, 14::28, 0][:5] > 128 for image in images])
        assert (bits << np.arange(5)).sum(axis=1).tolist() == list(range(20))


@pytest.mark.parametrize(
    ("gaze", "error_fields"),
    [
        ({"fps": 25}, {"actual": "20 frames at 25"}),
        ({"fps": 25, "duration_s": 0.8}, {"actual": "20 frames at 10"}),
        ({"duration_s": 4}, {"expected": "about 4.00 s"}),
        ({"events": "X"}, {"expected": "F, S and B", "actual": "^X in"}),
    ],
)
@pytest.mark.slow
def test_ucf_sports_rejects_inconsistent_gaze(ingest_ucf, gaze, error_fields):
    with expect_error(**error_fields):
        ingest_ucf(**gaze)


def test_ucf_sports_rejects_gap_in_frame_numbers(workspace):
    frames = {
        f"Diving-Side/008/a_70{n}.jpg": replicas.encode_numbered_frame(0, (720, 404))
        for n in (11, 13)
    }
    write_files(
        workspace.get_raw_directory("ucf_sports"),
        frames | replicas.make_ucf_gaze_files(UCF_CLIPS, 0.2),
    )
    with expect_error(expected="no gap"):
        run_ingest(workspace, "ucf_sports", videos=UCF_CLIPS[1:])


def test_ucf_sports_ingests_dhf1k_variant(workspace):
    clips = {
        "Lifting-001": ("testing", "Lifting", "001"),
        "Run-Side-005": ("training", "Run-Side", "005"),
    }
    for n, clip in enumerate(clips.values()):  # Google Drive splits a directory into several zips.
        write_archive(
            workspace.get_raw_directory("ucf_sports") / f"UCF-2027-00{n}.zip",
            replicas.make_dhf1k_files(*clip),
        )
    stored = run_ingest(workspace, "ucf_sports", videos=list(clips))

    assert "(variant dhf1k)" in stored.summary
    video, row = read_stored_video(stored.directory, "Run-Side-005"), stored.videos["Run-Side-005"]
    assert (row.n_frames, row.fps, row.has_audio, row.width) == (12, 10, False, 720)
    assert video.images[0].shape == (256, 456, 3)
    assert video.maps == [replicas.encode_density_map(n, (720, 404), "PNG") for n in range(12)]
    assert stored.read_points("Run-Side-005", 9) == pytest.approx(
        np.array([(9.5, 0.5), (576.5, 121.5)]) / (720, 404)
    )
    assert stored.list_split_videos(1, "test") == ["Lifting-001"]


@pytest.mark.parametrize(
    ("dataset", "parts"),
    [
        (
            "ucf_sports",
            ["gaze_ucfsa.zip after logging in", "Academic use only", "UCF*.zip", "drive."],
        ),
        ("coutrot1_original", ["ERB3_Stimuli.zip in a browser, from https://mega.nz/", "Terms:"]),
    ],
)
def test_fetch_error_gives_instructions_for_manual_download(workspace, dataset, parts):
    before = hash_directory(workspace.root)
    with expect_error() as raised:
        run_ingest(workspace, dataset)
    directory = workspace.get_raw_directory(dataset.removesuffix("_original"))
    assert all(part in raised.value.fix for part in [*parts, f"put it in {directory}/"])
    assert hash_directory(workspace.root) == before


@pytest.mark.parametrize(
    ("dataset", "archive", "video", "file", "frame_count"),
    [
        ("mufvet", "find", "071", "Our_database/raw_videos/071.mp4", 400),
        ("hevc", "video_database", "BasketballPass", "videos/BasketballPass.avi", 500),
    ],
)
@pytest.mark.slow
def test_fetch_downloads_git_repository_as_zip(
    workspace, server, real_data, dataset, archive, video, file, frame_count
):
    directory = real_data / dataset
    files = [directory / file, next(directory.rglob("*.mat"))]
    members = {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}
    write_archive(
        server.directory / dataset / f"{archive}.zip", members, prefix=f"{archive}-8cf110b/"
    )
    server.faults[f"{archive}.zip"] = ["no length"]
    stored = run_ingest(workspace, dataset, videos=[video], frames={"max_height": 32})
    assert stored.videos[video].n_frames == frame_count
    assert len(stored.find_frames_with_gaze(video)) > 0.95 * frame_count
