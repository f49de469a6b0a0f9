"""Ingest applies every check on gaze files, and no file changes what is stored for another."""

import re
import shutil

import polars as pl
import pytest

from avgaze.preprocessing.gaze.studies.unusable_files import compute_file_id
from avgaze.preprocessing.quality import check_dataset
from tests.support.error_fields import expect_error
from tests.support.labs import list_rows, make_video_header, read_lab_gaze, write_files
from tests.support.media import H264, write_test_video
from tests.support.workspaces import create_workspace, run_ingest

VIDEOS = ("007", "008")
FRAME_COUNT = 20


@pytest.fixture(scope="module")
def video_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    for video in VIDEOS:
        write_test_video(directory / f"{video}.mp4", FRAME_COUNT, scene=video)
    return directory


@pytest.fixture
def source(workspace, video_directory):
    """The source directory of the dataset `lab`, with two observers' files."""
    shutil.copytree(video_directory, workspace.get_raw_directory("lab") / "videos")
    files = {f"gaze/{name}.csv": format_table(x) for name, x in (("ann", 30), ("bea", 40))}
    return write_files(workspace.get_raw_directory("lab"), files)


def format_table(x, column="frame", start=0, step=1, videos=VIDEOS):
    rows = [f"{v},{start + step * n},{x + n},20" for v in videos for n in range(FRAME_COUNT)]
    return "\n".join([f"video,{column},x,y", *rows])


def ingest_lab(workspace, gaze_keys="", declared=""):
    text = f"source: lab\nvideos: videos\ngaze: {{files: gaze, {gaze_keys}}}\n{declared}"
    return run_ingest(create_workspace(workspace.root, "", lab=text), "lab")


def read_points(dataset):
    """Return each observer's (video, frame, x in pixels)."""
    points = pl.read_parquet(dataset.directory / "fixations.parquet")
    return {
        observer: rows.select("video", "frame", (128 * pl.col("x")).round(3)).rows()
        for (observer,), rows in points.group_by("observer")
    }


def list_expected_points(x):
    return [(video, n, x + n) for video in VIDEOS for n in range(FRAME_COUNT)]


@pytest.mark.parametrize(
    "content",
    [
        format_table(50, videos=["7", "8"]),
        format_table(50, videos=["clips/007.MP4", "08"]),
        format_table(50, start=1),
    ],
    ids=["names without zeros", "names as paths", "frames from 1"],
)
@pytest.mark.slow
def test_ingest_infers_format_of_each_file_separately(workspace, source, content):
    write_files(source, {"gaze/abe.csv": content})
    expected = {"abe": 50, "ann": 30, "bea": 40}
    assert read_points(ingest_lab(workspace)) == {
        observer: list_expected_points(x) for observer, x in expected.items()
    }


@pytest.mark.slow
def test_later_file_that_contradicts_declared_first_frame_is_rejected(workspace, source):
    write_files(source, {"gaze/cat.csv": format_table(50, start=1)})
    with expect_error(subject=r"cat\.csv$", expected="count from 0", actual="count from 1"):
        ingest_lab(workspace, "first_frame: 0")


def test_ambiguous_file_uses_first_frame_of_other_files_only_if_they_agree(tmp_path):
    def format_frames(frames):
        return "frame,x,y\n" + "".join(f"{frame},{frame + 5},6\n" for frame in frames)

    write_files(tmp_path, {"gaze/p.csv": format_frames([1, 50]), "gaze/q.csv": format_frames([7])})
    assert read_lab_gaze(tmp_path).rows["a"]["frame"].to_list() == [0, 49, 6]
    write_files(tmp_path, {"gaze/r.csv": format_frames([0, 49])})
    with expect_error(subject=r"q\.csv$", actual=r"r\.csv counts from 0 and p\.csv from 1"):
        read_lab_gaze(tmp_path)


def test_observers_with_different_frame_bases_in_one_file_are_rejected(tmp_path):
    starts = {"p": 0, "q": 0, "r": 0, "s": 1}
    rows = [f"{name},{start + n},5,6" for name, start in starts.items() for n in range(50)]
    write_files(tmp_path, {"gaze/all.csv": "\n".join(["observer,frame,x,y", *rows])})
    with expect_error(actual="some observers with a count from 0 and some with a count from 1"):
        read_lab_gaze(tmp_path)


def test_each_file_has_its_own_time_unit(tmp_path):
    def format_times(times):
        return "time,x,y\n" + "".join(f"{time},{index + 5},6\n" for index, time in enumerate(times))

    write_files(
        tmp_path, {"gaze/p.csv": format_times([0, 1900]), "gaze/q.csv": format_times([0, 1.8])}
    )
    assert read_lab_gaze(tmp_path).rows["a"]["time_ms"].to_list() == [0, 1900, 0, 1800]
    # Half a recording in seconds must not be read in the other file's milliseconds.
    write_files(tmp_path, {"gaze/q.csv": format_times([0, 0.9])})
    with expect_error(subject=r"q\.csv$", fix="--time-unit"):
        read_lab_gaze(tmp_path)


def test_later_video_with_delayed_first_frame_requires_a_clock(tmp_path):
    write_files(tmp_path, {"gaze/p.csv": "video,time_ms,x,y\na,0,5,6\nb,900,5,6"})
    assert read_lab_gaze(tmp_path, ["a"]).inferred_keys == {}
    with expect_error(actual=r"b by 0\.80 s"):
        read_lab_gaze(
            tmp_path,
            {"a": make_video_header(), "b": make_video_header(first_frame_s=0.8, audio_start_s=0)},
        )


@pytest.mark.slow
def test_single_sample_at_zero_is_lost_unless_declared_otherwise(workspace, source):
    write_files(source, {"gaze/cat.csv": "video,frame,x,y\n007,0,0,0\n007,1,9,9"})
    assert read_points(ingest_lab(workspace))["cat"] == [("007", 1, 9)]
    assert len(read_points(ingest_lab(workspace, "lost_at_zero: false"))["cat"]) == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (format_table(50, start=600), "frame numbers up to 619"),
        ("video,observer,frame,x,y\n" + "007,cat,-9,5,6\n" * 40, "40 before first frame"),
        (format_table(900), "100% of the gaze outside the frame"),
        (format_table(50).replace(",20\n", ",NaN\n").removesuffix("20"), "40 no position"),
    ],
    ids=["late", "early", "outside the frame", "no positions"],
)
@pytest.mark.slow
def test_file_that_loses_all_gaze_is_rejected_until_accepted(workspace, source, content, cause):
    write_files(source, {"gaze/cat.csv": content})
    with expect_error(subject=r"cat\.csv$", actual=cause) as raised:
        ingest_lab(workspace)
    assert not workspace.get_shard_directory("lab").exists()

    (file_id,) = re.findall(r"sha256:\w+", raised.value.fix)
    dataset = ingest_lab(workspace, declared=f"accept_unusable_files: ['{file_id}']")
    assert set(read_points(dataset)) == {"ann", "bea"}
    assert "40 unusable file" in dataset.summary


@pytest.mark.slow
def test_error_names_the_file_on_the_wrong_clock(workspace, source):
    starts = {"ann": 0, "bea": 5000, "cat": 0}
    write_files(
        source,
        {f"gaze/{n}.csv": format_table(ord(n[0]), "time_ms", t, 40) for n, t in starts.items()},
    )
    with expect_error(subject=r"bea\.csv$", actual=r"times from 5\.0 to 5\.8 s"):
        ingest_lab(workspace)


@pytest.mark.slow
def test_dataset_without_gaze_is_rejected_despite_acceptance(workspace, source):
    write_files(source, {f"gaze/{name}.csv": format_table(900) for name in ("ann", "bea")})
    with expect_error(subject=r"ann\.csv", expected="at least one frame", actual="off picture"):
        ingest_lab(workspace, declared="accept_findings: [outside]")


@pytest.mark.slow
def test_accepted_gaze_outside_the_frame_is_recorded_as_a_finding(workspace, source):
    write_files(source, {"gaze/cat.csv": format_table(124)})
    (finding,) = ingest_lab(workspace, declared="accept_findings: [outside]").alignment_findings
    assert (finding["code"], finding["accepted"]) == ("outside", True)
    assert "75% of the gaze outside the frame" in finding["message"]
    assert "cat" not in str(finding)


@pytest.mark.parametrize(
    ("name", "newline"), [("ann (1).csv", "\n"), ("Copy of ann.csv", "\r\n"), ("a/b.txt", "\n")]
)
@pytest.mark.slow
def test_duplicate_gaze_file_counts_once(workspace, source, name, newline):
    write_files(source, {f"gaze/{name}": format_table(30).replace("\n", newline)})
    dataset = ingest_lab(workspace)
    assert sorted(read_points(dataset).values()) == list(map(list_expected_points, (30, 40)))
    assert "40 duplicate" in dataset.summary


@pytest.mark.slow
def test_quality_check_ignores_duplicates_and_unusable_files(workspace, source):
    write_files(source, {"gaze/ann.csv": format_table(30).replace(",30,20", ",NaN,NaN")})
    expected = check_dataset(ingest_lab(workspace).directory, workers=1)
    shutil.copy(source / "gaze" / "bea.csv", source / "gaze" / "copy.csv")
    write_files(source, {"gaze/cat.csv": format_table(900)})
    declared = f"accept_unusable_files: ['{compute_file_id(source / 'gaze' / 'cat.csv')}']"
    check = check_dataset(ingest_lab(workspace, declared=declared).directory, workers=1)
    assert (check.videos, check.observers) == (expected.videos, expected.observers)


def test_equal_gaze_of_two_named_observers_counts_twice(tmp_path):
    rows = "".join(f"NAME,{frame},{frame + 5},6\n" for frame in range(50))
    write_files(
        tmp_path, {f"gaze/{n}.csv": "observer,frame,x,y\n" + rows.replace("NAME", n) for n in "pq"}
    )
    assert read_lab_gaze(tmp_path).rows["a"]["drop_reason"].null_count() == 100


def test_viewings_of_one_fixation_each_stay_separate(tmp_path):
    content = "video,trial,time_ms,duration_ms,x,y\na,1,0,1900,5,6\na,2,0,1900,50,60"
    rows = read_lab_gaze(write_files(tmp_path, {"gaze/p.csv": content})).rows["a"]
    assert list_rows(rows, "observer", "x") == [("p", 5), ("p (2)", 50)]


def test_names_of_different_observers_in_one_file_match_independently(tmp_path):
    write_files(tmp_path, {"gaze/all.csv": "video,observer,frame,x,y\n7,p,0,5,6\n007,q,0,7,8"})
    assert sorted(read_lab_gaze(tmp_path, ["007"]).rows["007"]["observer"]) == ["p", "q"]


@pytest.mark.slow
def test_sigma_in_degrees_is_converted_for_each_video(workspace, source):
    keys = "screen: [256, 128], placement: centre, screen_cm: [51.2, 25.6], distance_cm: 57.296"
    write_files(
        source, {f"gaze/{n}.csv": f"video,frame,x,y\n007,0,{ord(n[0])},60" for n in ("ann", "bea")}
    )
    (source / "videos" / "008.mp4").unlink()
    # A degree at that distance is 1 cm, or 5 pixels.
    assert ingest_lab(workspace, keys, "sigma_degrees: 1").get_sigma("007") == round(5 / 128, 5)

    write_test_video(source / "videos" / "wide.mp4", 5, options=(*H264, "-s", "256x128"))
    write_files(source, {"gaze/cat.csv": "video,frame,x,y\nwide,0,100,60"})
    dataset = ingest_lab(workspace, keys, "sigma_degrees: 1")
    assert dataset.get_sigma("007") == round(5 / 128, 5)
    assert dataset.get_sigma("wide") == round(5 / 256, 5)


@pytest.mark.slow
def test_without_excludes_only_the_videos_that_it_names(workspace, source):
    assert list(ingest_lab(workspace, declared="without: ['008']").videos) == ["007"]
    write_test_video(source / "videos" / "new.mp4", FRAME_COUNT, scene="new")
    write_files(source, {"gaze/cat.csv": format_table(50, videos=["new"])})
    dataset = ingest_lab(workspace, declared="without: ['008']")
    assert list(dataset.videos) == ["007", "new"]
    assert "excluded by `without`: 008" in dataset.summary
    with expect_error(fix="did you mean '008'"):
        ingest_lab(workspace, declared="without: ['0088']")
