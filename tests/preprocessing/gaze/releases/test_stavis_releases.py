"""Ingest of the six STAViS releases, from replicas on a loopback server or on disk."""

import gzip
import shutil
from fractions import Fraction

import numpy as np
import polars as pl
import pytest
from scipy.sparse import csc_matrix

from avgaze.filesystem.hashing import hash_directory
from avgaze.preprocessing.gaze.releases import fixation_maps
from avgaze.preprocessing.sources.layout import SourceFile
from tests.support import replicas
from tests.support.error_fields import expect_error
from tests.support.media import read_stored_video
from tests.support.replicas import (
    GAZE_TARGET,
    STAVIS_DIRECTORIES,
    make_fold_lists,
    make_stavis_files,
    write_files,
    write_stavis,
)
from tests.support.workspaces import create_workspace, run_ingest

VIDEOS = ["V1_Speech1", "V2_Speech2", "V3_Speech3", "V4_Interview1"]
FIRST_VIDEO = "AVAD/V1_Speech1"


@pytest.fixture
def avad(workspace):
    """Return a function that ingests AVAD. Tests may edit its `files` and `lists` first."""

    def ingest_release(prefix="", **settings):
        write_stavis(
            workspace.get_raw_directory("stavis"),
            "avad",
            ingest_release.files,
            ingest_release.lists,
            prefix=prefix,
        )
        return run_ingest(workspace, "avad", repin=True, **settings)

    ingest_release.files, ingest_release.lists = (
        make_stavis_files("avad", VIDEOS),
        make_fold_lists("avad", VIDEOS),
    )
    return ingest_release


def hash_stored_files(directory):
    return {
        name: digest for name, digest in hash_directory(directory).items() if "manifest" not in name
    }


@pytest.fixture(scope="module")
def reference_digests(tmp_path_factory):
    workspace = create_workspace(tmp_path_factory.mktemp("reference"), "")
    files, lists = make_stavis_files("avad", VIDEOS), make_fold_lists("avad", VIDEOS)
    write_stavis(workspace.get_raw_directory("stavis"), "avad", files, lists, seed=7)
    return hash_stored_files(run_ingest(workspace, "avad").directory)


@pytest.mark.parametrize("dataset", STAVIS_DIRECTORIES)
@pytest.mark.slow
def test_stavis_release_ingests_from_mirror(workspace, server, dataset):
    videos, prefix = ["clip1", "clip10", "clip_2.5", "last"], STAVIS_DIRECTORIES[dataset]
    files = make_stavis_files(dataset, videos, 40)
    write_stavis(server.directory / "stavis", dataset, files, make_fold_lists(dataset, videos, 40))
    stored = run_ingest(workspace, dataset)

    assert {name: (v.n_frames, v.fps) for name, v in stored.videos.items()} == dict.fromkeys(
        videos, (40, 25)
    )
    video, names = (
        read_stored_video(stored.directory, "clip10"),
        [f"{n:05d}.jpg" for n in range(1, 41)],
    )
    assert video.jpegs == [files["video_frames"][f"{prefix}/clip10/img_{n}"] for n in names]
    assert video.maps == [files["annotations"][f"{prefix}/clip10/maps/eyeMap_{n}"] for n in names]
    assert video.audio.tolist() == [*replicas.generate_noise(35_180), *[0] * 100]
    assert video.record["sound_samples"] == {"padded_at_end": 100}
    assert [point for point in video.points if point[0] == 33] == [
        (33, "", 33.5 / 640, 0.5 / 480),
        (33, "", 512.5 / 640, 144.5 / 480),
    ]
    for fold in (1, 2, 3):
        test = videos[0 if dataset == "diem" else fold - 1]
        assert stored.list_split_videos(fold, "test") == [test]
        assert len(stored.list_split_videos(fold, "val")) == 1
        assert {
            *stored.list_split_videos(fold, "train"),
            *stored.list_split_videos(fold, "val"),
        } == {*videos} - {test}
    assert "not the published ones" in stored.summary
    assert not [path for path in workspace.root.rglob("*") if path.suffix in (".jpg", ".pack")]


def test_index_locates_published_map(avad):
    stored = avad()
    index = stored.index["V2_Speech2"]
    actual = stored.read_range(index["shard"][7], index["map_offset"][7], index["map_size"][7])
    assert actual == replicas.encode_density_map(7)


def test_ingest_ignores_path_prefix_and_macos_files(avad, reference_digests):
    for members in (*avad.files.values(), avad.lists):
        for name in list(members):
            directory, _, file = name.rpartition("/")
            members[f"{directory}/._{file}"] = members[f"__MACOSX/{name}"] = b"\0\5\26\7"
    avad.lists = {name: text.replace(b"\n", b" \r\n") for name, text in avad.lists.items()}
    assert hash_stored_files(avad(prefix="./release/").directory) == reference_digests


@pytest.mark.parametrize("prefix", ["", "data/"])
def test_extracted_release_gives_same_shards_and_is_not_modified(
    avad, workspace, reference_digests, tmp_path, monkeypatch, prefix
):
    directory = tmp_path / "sources" / "stavis"
    write_files(directory / prefix, avad.lists)
    for kind, members in avad.files.items():
        write_files(directory / prefix / kind, members | {f"{FIRST_VIDEO}/._img_00001.jpg": b""})
    before = hash_directory(directory)
    monkeypatch.setenv("AVGAZE_SOURCES", str(directory.parent))
    stored = run_ingest(workspace, "avad")
    assert hash_stored_files(stored.directory) == reference_digests
    assert hash_directory(directory) == before
    assert len(stored.manifest["inputs"]) == 6 + 4 * 4

    shutil.rmtree(directory / prefix / "annotations" / FIRST_VIDEO)
    with expect_error(expected="gaze of the videos V1_Speech1"):
        run_ingest(workspace, "avad")
    assert "cached results of 1 video" in run_ingest(workspace, "avad", videos=VIDEOS[3:]).summary


@pytest.mark.parametrize(
    "save",
    [
        lambda fixation_map: replicas.encode_matlab(False, eyeMap=fixation_map),
        lambda fixation_map: replicas.encode_matlab(eyeMap=fixation_map.astype(float)),
        lambda fixation_map: replicas.encode_matlab(eyeMap=fixation_map.astype(bool)),
        lambda fixation_map: replicas.encode_matlab(eyeMap=csc_matrix(fixation_map.astype(float))),
        lambda fixation_map: replicas.encode_matlab(
            False, eyeMap=fixation_map, other=np.ones_like(fixation_map)
        ),
        lambda fixation_map: replicas.encode_matlab(
            other=np.ones_like(fixation_map), eyeMap=fixation_map
        ),
    ],
)
def test_fixation_map_reader_accepts_every_matlab_encoding(tmp_path, save):
    """Frames 2 and 3 use the encoding under test, and the others the release's usual one."""
    files = []
    for frame in range(6):
        path = tmp_path / f"{frame + 1}.mat"
        content = replicas.encode_fixation_map(frame)
        path.write_bytes(save(replicas.make_fixation_map(frame)) if frame in (2, 3) else content)
        files.append(SourceFile("gaze", "a", path.stem, path.name, str(tmp_path), str(path)))
    rows = fixation_maps.read_video_gaze("a", {"gaze": files}, None).rows
    assert rows.select("frame", "x", "y").rows() == [
        (frame, (x + 0.5) / 640, (y + 0.5) / 480)
        for frame in range(6)
        for x, y in ((frame, 0), (512, 144))
    ]


def test_ingest_uses_smallest_file_count_and_reports_surplus(avad):
    avad.files = make_stavis_files("avad", [*VIDEOS, "unlisted"], 22)
    annotations = avad.files["annotations"]
    for n in (20, 21, 22):
        del annotations[f"{FIRST_VIDEO}/maps/eyeMap_{n:05d}.jpg"]
    del annotations["AVAD/V2_Speech2/maps/eyeMap_00003.jpg"]
    annotations["AVAD/V3_Speech3/fixMap_00002.mat"] = replicas.encode_matlab(
        eyeMap=np.zeros((480, 640))
    )
    del avad.files["video_audio"]["AVAD/V4_Interview1/V4_Interview1.wav"]
    stored = avad()

    assert [video.n_frames for video in stored.videos.values()] == [19, 20, 20, 20]
    first, second, third, fourth = stored.manifest["videos"].values()
    assert (first["frames"]["dropped_surplus"], first["gaze_rows"]["dropped_after_last_frame"]) == (
        3,
        6,
    )
    assert first["sound_samples"] == {"dropped_after_last_frame": 3 * 882 - 100}
    assert second["frames"]["without_map"] == third["frames"]["without_gaze"] == 1
    assert np.flatnonzero(stored.index["V2_Speech2"]["map_size"] == 0).tolist() == [2]
    assert read_stored_video(stored.directory, "V2_Speech2").maps[2] == replicas.encode_density_map(
        3
    )
    assert (fourth["sound"], stored.manifest["videos_not_ingested"]) == ("absent", ["unlisted"])
    for line in ("V1_Speech1 (19 of 20 frames)", "found for V4_Interview1", "them: unlisted"):
        assert line in stored.summary


def test_ingest_scales_oversized_frames_but_not_maps(avad):
    video = read_stored_video(avad(frames={"max_height": 128}).directory, VIDEOS[0])
    assert {image.shape for image in video.images} == {(128, 170, 3)}
    assert video.maps[0] == replicas.encode_density_map(0)


def test_extraction_follows_link_inside_archive(avad):
    frames = avad.files["video_frames"]
    frames[f"{FIRST_VIDEO}/img_00002.jpg"] = "../V2_Speech2/img_00002.jpg"
    stored = read_stored_video(avad().directory, "V1_Speech1").jpegs
    assert stored[:2] == [
        frames[f"{FIRST_VIDEO}/img_00001.jpg"],
        frames["AVAD/V2_Speech2/img_00002.jpg"],
    ]


def make_removal(kind, *prefixes):
    return lambda files: {
        kind: {n: c for n, c in files[kind].items() if not n.startswith(prefixes)}
    }


def make_replacement(kind, name, content):
    return lambda files: {kind: files[kind] | {name: content}}


@pytest.mark.parametrize(
    ("change", "error_fields"),
    [
        (
            make_removal("video_frames", FIRST_VIDEO),
            {"expected": "frames of the videos V1_Speech1"},
        ),
        (
            make_removal("annotations", f"{FIRST_VIDEO}/maps"),
            {"expected": "maps of the videos V1_Speech1"},
        ),
        (make_removal("video_frames", f"{FIRST_VIDEO}/img_00007"), {"actual": "no frame 7"}),
        (
            make_removal(
                "annotations", f"{FIRST_VIDEO}/fixMap_0001", f"{FIRST_VIDEO}/fixMap_00009"
            ),
            {"actual": "9 gaze files"},
        ),
        (make_replacement("video_frames", "../../outside.txt", b""), {"expected": "stay inside"}),
        (make_replacement("video_frames", "/outside.txt", b""), {"expected": "stay inside"}),
        (
            make_replacement("video_audio", "AVAD/link", "../../outside"),
            {"actual": "a link to '.*outside'"},
        ),
        (
            make_replacement("video_audio", "AVAD/link", "/outside"),
            {"actual": "a link to '/outside'"},
        ),
        (
            make_replacement("video_frames", f"copy/{FIRST_VIDEO}/img_00001.jpg", b""),
            {"expected": "only one matching `frames` file"},
        ),
        (
            make_replacement("video_frames", f"{FIRST_VIDEO}/img_00002.jpg", b"\xff\xd8"),
            {"subject": "00002.jpg$", "expected": "complete PNG or JPEG"},
        ),
        (
            make_replacement(
                "video_frames", f"{FIRST_VIDEO}/img_00002.jpg", replicas.encode_density_map(0)
            ),
            {"expected": "340x256"},
        ),
        (
            make_replacement(
                "annotations",
                f"{FIRST_VIDEO}/fixMap_00002.mat",
                replicas.encode_fixation_map(1)[:-9],
            ),
            {"subject": "00002.mat$"},
        ),
        (
            make_replacement(
                "annotations", f"{FIRST_VIDEO}/fixMap_00002.mat", replicas.encode_matlab(other=1)
            ),
            {"expected": "eyeMap"},
        ),
        (
            make_replacement(
                "video_audio",
                f"{FIRST_VIDEO}/V1_Speech1.wav",
                replicas.encode_wav(replicas.generate_noise(900))[:99],
            ),
            {"subject": "AVAD.tar.gz/AVAD/V1_Speech1/V1_Speech1.wav$", "expected": "900 samples"},
        ),
    ],
)
def test_ingest_rejects_invalid_release(avad, workspace, change, error_fields):
    avad.files |= change(avad.files)
    with expect_error(**error_fields):
        avad()
    assert not workspace.get_shard_directory("avad").exists()
    assert len(list(workspace.get_raw_directory("stavis").rglob("*.tar.gz"))) == 4
    assert not list(workspace.root.parent.rglob("outside*"))


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda original: original[: len(original) // 2],
        lambda original: original[:-6] + b"\0\0" + original[-4:],
        lambda original: gzip.compress(gzip.decompress(original)[:20_000]),
        lambda original: gzip.compress(
            gzip.decompress(original).replace(b"img_00009", b"img_00008")
        ),
    ],
    ids=["truncated", "checksum", "truncated tar", "header"],
)
def test_ingest_rejects_corrupt_archive_and_keeps_shards(avad, workspace, corrupt):
    avad()
    before, archive = (
        hash_directory(workspace.get_shard_directory("avad")),
        next(workspace.root.rglob("video_frames/*")),
    )
    archive.write_bytes(corrupt(archive.read_bytes()))
    with expect_error(subject="video_frames/AVAD.tar.gz$", actual="corrupt or truncated"):
        run_ingest(workspace, "avad", repin=True)
    assert hash_directory(workspace.get_shard_directory("avad")) == before


@pytest.mark.parametrize(
    ("text", "error_fields"),
    [
        (
            "V1_Speech1 20 24.999750\nV2_Speech2 20 24.999750",
            {"actual": "V2_Speech2 in both lists of fold 1"},
        ),
        ("V1_Speech1 21 24.999750", {"expected": "as in another list"}),
        ("V1_Speech1 20", {"subject": "line 1$"}),
        ("", {"expected": "a train and a test list for fold 1"}),
    ],
)
def test_ingest_rejects_invalid_fold_list(avad, text, error_fields):
    avad.lists["fold_lists/AVAD_list_test_1_fps.txt"] = text.encode()
    with expect_error(**error_fields):
        avad()


def test_fetch_rejects_and_does_not_pin_misplaced_archive(avad, workspace):
    audio, avad.files["video_audio"] = avad.files["video_audio"], avad.files["video_frames"]
    with expect_error(subject="video_audio/AVAD.tar.gz$", fix="mixed up"):
        avad()
    replicas.write_archive(
        workspace.get_raw_directory("stavis") / "video_audio" / "AVAD.tar.gz", audio
    )
    assert run_ingest(workspace, "avad").videos[VIDEOS[0]].has_audio


def test_ingest_reuses_every_video_after_split_change(avad, workspace):
    avad()
    stored = run_ingest(workspace, "avad", split={"test": VIDEOS[3:], "val": []})
    assert "reused the cached results of 4 videos" in stored.summary
    assert stored.manifest["folds"]["origin"] == "listed in params.yaml"
    assert (stored.list_split_videos(1, "train"), stored.list_split_videos(2, "test")) == (
        VIDEOS[:3],
        [],
    )


@pytest.mark.slow
def test_ingest_stores_real_frame_map_and_audio_unchanged(workspace, real_data):
    real, files = real_data / "stavis", make_stavis_files("avad", ["V18_Soccer2"], 150)
    real_files = [next((real / kind).rglob("*.*")) for kind in files]
    for kind, real_file in zip(files, real_files, strict=True):
        files[kind][real_file.relative_to(real / kind).as_posix()] = real_file.read_bytes()
    lists = {f"fold_lists/{file.name}": file.read_bytes() for file in real.glob("fold_lists/*")}
    write_stavis(workspace.get_raw_directory("stavis"), "avad", files, lists)
    stored = run_ingest(workspace, "avad", videos=["V18_Soccer2"])

    video, (frame, audio, published_map) = (
        read_stored_video(stored.directory, "V18_Soccer2"),
        real_files,
    )
    assert (video.jpegs[0], video.maps[0]) == (frame.read_bytes(), published_map.read_bytes())
    assert stored.videos["V18_Soccer2"].fps == float(Fraction(30_000, 1001))
    assert video.audio[:110_250].tobytes() in audio.read_bytes()
    assert video.record["sound_samples"] == {"padded_at_end": 110}  # From 5.000 s to 5.005 s.
    assert stored.read_points("V18_Soccer2", 149)[-1] == pytest.approx(GAZE_TARGET, abs=0.002)
    splits = pl.read_parquet(stored.directory / "splits.parquet")
    assert splits.filter(role="test")["fold"].to_list() == [2]
    assert "published; tested more than once: V26_Piano2, V39_Guitar4, V3_Speech3" in stored.summary
