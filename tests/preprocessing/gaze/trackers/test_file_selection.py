"""Selection of gaze files in a directory, and detection of duplicate exports."""

import gzip
import io
import zipfile

import pytest

from tests.support.gaze_tables import expect_error
from tests.support.labs import read_lab_gaze, write_files


def make_samples(x, video="a", start=0):
    rows = (f"{video},{start + 40 * index},{x + 100 * (index // 10)},50\n" for index in range(20))
    return "video,time_ms,x,y\n" + "".join(rows)


def make_fixations(x, videos="a"):
    rows = (f"{v},{400 * n},360,{x + 100 * n},50\n" for v in videos for n in range(2))
    return "video,time_ms,duration_ms,x,y\n" + "".join(rows)


def read_directory(tmp_path, files, videos=("a",)):
    return read_lab_gaze(
        write_files(tmp_path, {f"gaze/{name}": content for name, content in files.items()}), videos
    )


def get_files(result, video="a"):
    return [
        presentation.file.removeprefix("gaze/")
        for presentation in result.study.presentations[video]
    ]


def test_table_is_read_with_any_extension_and_other_files_are_skipped(tmp_path):
    with zipfile.ZipFile(document := io.BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", "<a/>")
    tables = {name: make_samples(n) for n, name in enumerate(["p1.txt", "p2.m", "p3"], 10)}
    tables["p4.gz"] = gzip.compress(make_samples(40).encode())
    skipped_files = {
        "README.txt": make_samples(50),
        "format.md": "| video | frame | x | y |\n|-|-|-|-|\n| a | 0 | 1 | 2 |",
        "notes.txt": "Participant 2 wore glasses.\nThe screen had 1280 by 720 pixels.",
        "NOTES": "The columns are\nvideo,time_ms,x,y\nas agreed.",
        "run.log": "1.5\tEXP\tstarted\n2.5\tEXP\tstopped",
        "setup.png": b"\x89PNG\r\n\x1a\n\0\0",
        "consent.docx": document.getvalue(),
        "p1.txt.bak": make_samples(60),
        "p5.txt": "",
    }
    result = read_directory(tmp_path, tables | skipped_files)
    assert get_files(result) == list(tables)
    assert set(result.rows["a"]["observer"]) == {"p1", "p2", "p3", "p4"}
    assert set(result.study.skipped_files) == {f"gaze/{name}" for name in skipped_files}


@pytest.mark.parametrize("old, new", [(",x,", ",h,"), (",50\n", ",5o\n")])
def test_invalid_table_with_different_extension_is_rejected(tmp_path, old, new):
    with expect_error(subject=r"p2\.log"):
        read_directory(
            tmp_path, {"p1.csv": make_samples(10), "p2.log": make_samples(20).replace(old, new)}
        )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p1.txt", make_samples(14)),
        ("p1.txt", make_samples(10, start=1000)),
        ("p1_fixations.csv", make_fixations(40)),
    ],
)
def test_different_recordings_with_one_name_are_both_read(tmp_path, name, content):
    result = read_directory(tmp_path, {"p1.csv": make_samples(10), name: content})
    assert get_files(result) == ["p1.csv", name]


def test_samples_do_not_replace_fixations_of_different_video(tmp_path):
    files = {"p1_samples.csv": make_samples(10), "p1_fixations.csv": make_fixations(10, "b")}
    assert get_files(read_directory(tmp_path, files, "ab"), "b") == ["p1_fixations.csv"]


@pytest.mark.parametrize(
    ("name", "content"),
    [("p1.tsv", make_samples(10).replace(",", "\t")), ("p1_fixations.csv", make_fixations(10.5))],
)
def test_duplicate_export_is_read_once(tmp_path, name, content):
    result = read_directory(tmp_path, {"p1.csv": make_samples(10), name: content})
    assert get_files(result) == ["p1.csv"]
    assert result.study.skipped_files == {f"gaze/{name}": "duplicate exports of a recording"}


@pytest.mark.parametrize(
    ("content", "patterns"),
    [
        (make_fixations(10, "ab"), {"actual": "50% of its rows"}),
        ("frame,x,y\n0,5,6", {"actual": "no common clock"}),
    ],
)
def test_export_is_rejected_when_overlap_is_ambiguous(tmp_path, content, patterns):
    with expect_error(**patterns):
        read_directory(tmp_path, {"p1.csv": make_samples(10), "p1_fixations.csv": content}, "ab")


def make_unnamed_tables(*names):
    return {f"{name}.csv": f"frame,x,y\n0,{x},6" for x, name in enumerate(names, 5)}


def test_path_without_video_name_is_kept_when_dataset_has_one_video(tmp_path):
    result = read_directory(tmp_path, make_unnamed_tables("p1", "p2_dog"), ["dog"])
    assert result.rows["dog"]["observer"].to_list() == ["p1", "p2"]


def test_paths_of_unknown_video_are_excluded(tmp_path):
    result = read_directory(tmp_path, make_unnamed_tables("p1_dog", "p1_cat", "p2_cat"), ["dog"])
    assert (get_files(result, "dog"), len(result.study.unlabeled_presentations)) == (
        ["p1_dog.csv"],
        2,
    )


@pytest.mark.parametrize(
    ("names", "videos"),
    [
        (["anna_smith", "p2_dog"], ["dog"]),
        (["p1", "dog"], ["dog"]),
        (["p1", "p2_dog", "p2_cat"], ["dog", "cat"]),
        (["p1_Trial003", "p1_Trial002"], ["002"]),
    ],
)
def test_path_with_ambiguous_video_is_rejected(tmp_path, names, videos):
    with expect_error(subject=rf"{names[0]}\.csv", expected="a video's name"):
        read_directory(tmp_path, make_unnamed_tables(*names), videos)
