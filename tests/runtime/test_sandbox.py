"""Downloaded files that are parsed or expanded in the sandbox, and not in the calling process."""

import signal
import struct
import zipfile

import numpy as np
import py7zr
import pytest

from avgaze.config.params import load_params
from avgaze.core import input_limits
from avgaze.core.errors import AvgazeError, CorruptFileError, InterruptedToolError
from avgaze.preprocessing.fetch.pins import PinStore
from avgaze.preprocessing.sources.archives import check_archive, open_archive
from avgaze.runtime.sandbox import ParserError, run_in_sandbox
from avgaze.stages.weights import prepare_weights
from tests.support.replicas import encode_matlab
from tests.support.workspaces import create_workspace

METHODS = [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA, zipfile.ZIP_ZSTANDARD]
MEMBERS = {"top/a.txt": b"gaze" * 1000, "b.txt": b""}


def write_zip(path, method, members):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def read_members(path):
    members = {}
    with open_archive(path, path.name, path.parent) as entries:
        for entry in entries:
            with entry.open() as file:
                members[entry.name] = file.read()
    return members


@pytest.fixture
def lower_expansion_limit(monkeypatch):
    monkeypatch.setattr(input_limits, "_MIN_EXPANSION_LIMIT_BYTES", 10**6)
    monkeypatch.setattr(input_limits, "MAX_EXPANSION_RATIO", 2)


def test_sandbox_recovers_after_crash_timeout_or_memory_error():
    for signal_number, message in {signal.SIGSEGV: "crashed", signal.SIGPROF: "timed out"}.items():
        with pytest.raises(ParserError, match=message):
            run_in_sandbox("a.mat", 0, signal.raise_signal, signal_number)
    with pytest.raises(InterruptedToolError):
        run_in_sandbox("a.mat", 0, signal.raise_signal, signal.SIGTERM)
    with pytest.raises(AvgazeError) as caught:
        run_in_sandbox("a.mat", 0, bytearray, 2**32)
    assert "1,000,000,000 bytes unpacked" in caught.value.expected
    assert 0 < run_in_sandbox("a.mat", 0, signal.getitimer, signal.ITIMER_PROF)[0] < 10


def test_pins_parse_a_matlab_file_only_in_the_sandbox(tmp_path, monkeypatch):
    monkeypatch.delattr("pymatreader.read_mat")
    pins, path = PinStore(tmp_path / "pins.json", tmp_path, repin_command=""), tmp_path / "a.mat"
    content = encode_matlab(gaze=np.arange(1000))
    path.write_bytes(content[:-50])
    with pytest.raises(CorruptFileError):
        pins.verify_file("a.mat", path, display_path=path, is_expected=bool)
    path.write_bytes(content)
    assert (
        pins.verify_file("a.mat", path, display_path=path, is_expected=bool)
        in pins.path.read_text()
    )


@pytest.mark.parametrize("method", METHODS)
def test_zip_member_is_expanded_only_in_the_sandbox(tmp_path, monkeypatch, method):
    path = write_zip(tmp_path / "a.zip", method, MEMBERS)
    monkeypatch.delattr("zipfile._get_decompressor")
    assert read_members(path) == MEMBERS
    assert list(tmp_path.iterdir()) == [path]


def test_seven_zip_is_expanded_only_in_the_sandbox(tmp_path, monkeypatch):
    with py7zr.SevenZipFile(tmp_path / "a.7z", "w", filters=[{"id": py7zr.FILTER_DEFLATE}]) as file:
        file.writestr(b"gaze", "top/a.txt")
    monkeypatch.delattr("py7zr.SevenZipFile")
    assert read_members(tmp_path / "a.7z") == {"top/a.txt": b"gaze"}


@pytest.mark.parametrize("method", METHODS)
def test_zip_member_that_understates_its_size_is_rejected(tmp_path, method):
    path = write_zip(tmp_path / "a.zip", method, {"a": bytes(2_000_000)})
    sizes = (struct.pack("<I", size) for size in (2_000_000, 100))
    path.write_bytes(path.read_bytes().replace(*sizes))
    with pytest.raises(CorruptFileError, match="CRC"):
        check_archive(path, "a.zip", tmp_path, bool)


@pytest.mark.parametrize("method", METHODS)
def test_zip_over_the_expansion_limit_is_rejected(tmp_path, lower_expansion_limit, method):
    path = write_zip(tmp_path / "a.zip", method, {"a": bytes(2_000_000)})
    with pytest.raises(AvgazeError, match="bytes unpacked"):
        check_archive(path, "a.zip", tmp_path, bool)


def test_checkpoint_over_the_expansion_limit_is_rejected(tmp_path, lower_expansion_limit):
    workspace = create_workspace(tmp_path, "weights: {soundnet: a.pth}")
    write_zip(tmp_path / "a.pth", zipfile.ZIP_DEFLATED, {"a/data.pkl": bytes(2_000_000)})
    with pytest.raises(AvgazeError, match="bytes unpacked"):
        prepare_weights(workspace, load_params(workspace), "soundnet")
