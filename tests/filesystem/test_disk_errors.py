"""Disk space and permission errors become messages that name the directory."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import ffmpeg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from avgaze.core.errors import AvgazeError
from avgaze.filesystem.disk_errors import translate_disk_errors
from avgaze.preprocessing.media.ffmpeg_process import run_ffmpeg
from avgaze.runtime.sandbox import run_in_sandbox
from avgaze.training.data.loader import create_data_loader

FULL_DEVICE = Path("/dev/full")


def write_with_python():
    FULL_DEVICE.write_text("a")


def write_with_pyarrow():
    with pa.OSFile(str(FULL_DEVICE), "w") as file:
        pq.write_table(pa.table({"a": [1]}), file)


def write_with_ffmpeg():
    with FULL_DEVICE.open("wb") as file:
        tone = ffmpeg.input("sine=d=1", format="lavfi")
        output = tone.output(f"pipe:{file.fileno()}", format="s16le")
        options = {"fix": "fetch it again", "pass_fds": [file.fileno()], "tolerated_errors": []}
        with run_ffmpeg(output, subject=Path("video.mp4"), **options):
            pass


def write_in_sandbox():
    run_in_sandbox("a.7z", 0, Path.write_text, FULL_DEVICE, "a")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(
    "write", [write_with_python, write_with_pyarrow, write_with_ffmpeg, write_in_sandbox]
)
def test_translation_reports_full_disk(tmp_path, write):
    with pytest.raises(AvgazeError) as caught, translate_disk_errors(tmp_path):
        write()
    assert (caught.value.subject, caught.value.actual) == (str(tmp_path), "the disk is full")
    assert caught.value.fix.startswith("free up disk space")


@pytest.mark.parametrize(
    "error", [FileNotFoundError(errno.ENOENT, "missing"), ValueError(os.strerror(errno.ENOSPC))]
)
def test_translation_passes_other_errors_through(tmp_path, error):
    with pytest.raises(type(error)), translate_disk_errors(tmp_path):
        raise error


def test_loader_worker_reports_full_shared_memory():
    def collate(_items):
        raise RuntimeError(f"unable to allocate shared memory: {os.strerror(errno.ENOSPC)} (28)")

    loader = create_data_loader([0], num_workers=1, collate_fn=collate)
    assert loader.collate_fn([0]).subject == "/dev/shm"


def test_ffmpeg_failure_without_log_suggests_checking_disk_space(tmp_path):
    silent = ffmpeg.input(str(tmp_path / "missing.mp4")).output("pipe:1", loglevel="quiet")
    with (
        pytest.raises(AvgazeError) as caught,
        run_ffmpeg(silent, subject=Path("video.mp4"), fix="fetch it again"),
    ):
        pass
    assert "an empty log" in caught.value.actual
    assert caught.value.fix.endswith("has free space; if it does, fetch it again")


def test_translation_distinguishes_unreadable_from_read_only_directory(tmp_path):
    as_user = () if os.geteuid() else ("setpriv", "--bounding-set=-dac_override,-dac_read_search")
    (tmp_path / "closed").mkdir(0)
    program = """if True:
        from pathlib import Path
        from avgaze.filesystem.disk_errors import translate_disk_errors
        try:
            with translate_disk_errors(Path()):
                Path("closed/videos").stat()
        except Exception as error:
            print(error.subject, error.expected)
    """
    command = [*as_user, sys.executable, "-c", program]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    (tmp_path / "closed").rmdir()
    assert output == f"{tmp_path / 'closed'} permission to read\n"
