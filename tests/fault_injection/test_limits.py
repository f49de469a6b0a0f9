"""Inputs that exceed the limits, and inputs just within them."""

import gzip
import tarfile
import tracemalloc

import numpy as np
import pytest

from avgaze.core import input_limits
from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.media.images import read_image_header
from avgaze.preprocessing.media.probe import probe_video
from avgaze.preprocessing.sources.archives import check_archive
from tests.support.faults.oversized_inputs import CASES, run_with_limits
from tests.support.media import run_ffmpeg_command, write_test_video
from tests.support.replicas import encode_image
from tests.support.workspaces import invoke_command, run_ingest

# `make stress` runs every case under the caps. `make test` runs these, and the others in-process.
CAPPED_CASES = {"A gzipped table of 4 GB in 4 MB", "params.yaml with 10 billion values by aliases"}
STRESS_ONLY_CASES = {"A 7z of 1 GB of zeros", "A predicted map of a billion pixels"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in CAPPED_CASES else pytest.mark.stress)
        for name in CASES
    ],
)
def test_command_rejects_oversized_input_within_resource_limits(workspace, name):
    command = CASES[name].prepare(workspace)
    assert CASES[name].expected_message in run_with_limits(workspace, command)


@pytest.mark.parametrize("name", sorted(CASES.keys() - CAPPED_CASES - STRESS_ONLY_CASES))
def test_command_rejects_oversized_input(workspace, name):
    command = CASES[name].prepare(workspace)
    with pytest.raises(AvgazeError) as caught:
        if command[0] == "ingest":
            run_ingest(workspace, "lab")
        else:
            invoke_command(workspace, " ".join(map(str, command)))
    assert CASES[name].expected_message in f"{caught.value.expected} {caught.value.actual}"


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_image_size_check_accepts_limit_and_rejects_one_more_pixel(kind):
    for shape in ((1, 16_384), (16_384, 1)):
        read_image_header("a", encode_image(np.zeros(shape, np.uint8), kind))
        with pytest.raises(AvgazeError, match="16,385"):
            read_image_header("a", encode_image(np.zeros(np.add(shape, 1), np.uint8), kind))


def test_image_size_check_ignores_jpeg_thumbnail():
    small, large = (encode_image(np.zeros((1, side), np.uint8)) for side in (8, 20_000))
    with pytest.raises(AvgazeError, match="20,000"):
        read_image_header(
            "a", b"\xff\xd8\xff\xe1" + (len(small) + 2).to_bytes(2) + small + large[2:]
        )


@pytest.mark.parametrize(
    ("kind", "size", "message"),
    [
        (tarfile.REGTYPE, 2**40, "bytes unpacked"),
        (tarfile.GNUTYPE_LONGNAME, 2**32, "at most 100,000 bytes"),
        (tarfile.REGTYPE, -512, "corrupt"),
    ],
)
def test_archive_check_rejects_tar_member_size_before_reading(
    tmp_path, monkeypatch, kind, size, message
):
    limit = input_limits.MAX_SMALL_FILE_BYTES._replace(maximum=100_000)
    monkeypatch.setattr("avgaze.preprocessing.sources.archives.MAX_SMALL_FILE_BYTES", limit)
    first, second = tarfile.TarInfo("a"), tarfile.TarInfo("b")
    second.type, second.size = kind, size
    headers = first.tobuf() + second.tobuf(tarfile.GNU_FORMAT)
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(headers + b"x" * 2**22))
    with pytest.raises(AvgazeError, match=message):
        check_archive(tmp_path / "a.tar.gz", "a.tar.gz", tmp_path, lambda _: False)


def test_probe_rejects_excess_frames_by_packets_or_header(tmp_path, monkeypatch):
    video_path = write_test_video(tmp_path / "a.mp4", options=("-movflags", "faststart"))
    assert len(probe_video(video_path).packet_times_us) == 50
    monkeypatch.setattr(
        input_limits, "MAX_VIDEO_FRAMES", input_limits.MAX_VIDEO_FRAMES._replace(maximum=49)
    )
    with pytest.raises(AvgazeError, match="at most 49 frames"):
        probe_video(video_path)
    (tmp_path / "start.mp4").write_bytes(video_path.read_bytes()[:-200])
    assert len(probe_video(tmp_path / "start.mp4").packet_times_us) < 50
    monkeypatch.setattr("avgaze.preprocessing.media.probe._MAX_UNCHECKED_SCAN_BYTES", 0)
    with pytest.raises(AvgazeError, match="at most 49 frames"):
        probe_video(tmp_path / "start.mp4")


def test_probe_uses_under_64_bytes_per_frame(tmp_path):
    run_ffmpeg_command(
        "-stream_loop",
        899,
        "-i",
        write_test_video(tmp_path / "a.mp4"),
        "-c",
        "copy",
        tmp_path / "b.mp4",
    )
    tracemalloc.start()
    try:
        times_us, peak = (
            probe_video(tmp_path / "b.mp4").packet_times_us,
            tracemalloc.get_traced_memory()[1],
        )
    finally:
        tracemalloc.stop()
    assert times_us.tolist() == list(range(0, 1800 * 10**6, 40_000))
    assert peak < 64 * len(times_us)
