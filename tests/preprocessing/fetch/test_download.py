"""Tests of the downloader and the pins, against an HTTP server on loopback."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from traceback import format_exception_only

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from avgaze.config.declaration_loader import find_declaration_files, load_declaration
from avgaze.core.errors import AvgazeError
from avgaze.core.executor import run_sequentially
from avgaze.filesystem.hashing import hash_file
from avgaze.preprocessing.fetch.dataset import check_disk_for_downloads, fetch_dataset
from avgaze.preprocessing.fetch.download import download_with_retries
from avgaze.preprocessing.sources.source import Source
from tests.support.error_fields import expect_error
from tests.support.file_server import FileServer
from tests.support.replicas import encode_video, write_archive
from tests.support.workspaces import create_workspace, run_fetch

DECLARATION = """\
source: lab
upstream: the lab's page
terms: Ask first.
downloads:
  - {file: all.zip, holds: [videos, gaze], urls: [URL/upstream/all.zip]}
videos: videos/{video}.mp4
gaze: {file: gaze.csv}
"""
FILES = {
    "gaze.csv": b"video,observer,frame,x,y\na,1,0,5,5",
    "pad": random.Random(0).randbytes(10**6),
}


@pytest.fixture
def lab(tmp_path, server):
    class Lab:
        files = FILES | {"videos/a.mp4": encode_video(".mp4", 3, (128, 64))}
        served = write_archive(server.directory / "lab" / "all.zip", files)
        workspace = create_workspace(
            tmp_path / "workspace", "", lab=DECLARATION.replace("URL", server.url)
        )
        target = workspace.get_raw_directory("lab") / "all.zip"
        partial_path = workspace.get_raw_directory("lab") / ".downloads" / "all.zip.partial"

        def fetch_files(self, repin=False):
            return run_fetch(Source.from_workspace(self.workspace, "lab", None), repin=repin)

        def get_fetch_error(self):
            with expect_error() as raised:
                self.fetch_files()
            return raised.value

        def read_pin(self):
            return json.loads(self.workspace.get_pins_path("lab").read_text())["all.zip"]["sha256"]

    return Lab()


def test_fetch_pins_download_and_does_not_repeat_it(lab, server):
    assert (
        lab.fetch_files().files == {"all.zip": hash_file(lab.served)} == {"all.zip": lab.read_pin()}
    )
    lab.fetch_files()
    assert server.requests == ["lab/all.zip"]


@pytest.mark.parametrize(
    "faults",
    [
        [503, 503],
        [("cut", 300_000)] * 3,
        [("cut", 600_000), "no range"],
        ["no length"],
        [("quiet cut", 600_000)],
    ],
)
def test_download_retries_on_transient_fault(lab, server, faults):
    server.faults["all.zip"] = list(faults)
    lab.fetch_files()
    assert hash_file(lab.target) == hash_file(lab.served)


@pytest.mark.parametrize(
    ("fault", "message"),
    [(503, "HTTP 503"), (404, "HTTP 404"), ("page", "a web page"), (("cut", 9), "interrupted")],
)
def test_download_reports_persistent_fault_and_resumes_later(lab, server, fault, message):
    server.faults["all.zip"] = [("cut", 700_000), *[fault] * 9]
    error = lab.get_fetch_error()
    assert message in error.actual
    for part in ("700,000 bytes received", f"put it in {lab.target.parent}/", "Ask first."):
        assert part in error.fix
    assert not lab.target.exists()

    server.faults.clear()
    server.bytes_sent = 0
    lab.fetch_files()
    assert hash_file(lab.target) == hash_file(lab.served)
    assert server.bytes_sent < 400_000


def test_download_keeps_partial_file_when_restarted_transfer_fails(lab, server, monkeypatch):
    server.faults["all.zip"] = [("cut", 700_000), 404]
    lab.get_fetch_error()
    # With this overlap, the transfer restarts at offset 0.
    monkeypatch.setattr("avgaze.preprocessing.fetch.download._OVERLAP_BYTES", 10**9)
    server.faults["all.zip"] = [("cut", 100_000)] * 3
    assert "interrupted" in lab.get_fetch_error().actual
    assert lab.partial_path.read_bytes() == lab.served.read_bytes()[:700_000]


@pytest.mark.parametrize("faults", [[], ["no range"]])
@pytest.mark.parametrize("byte_count", [2 * 10**6, 10**4])
def test_download_restarts_when_file_changes_between_attempts(lab, server, faults, byte_count):
    server.faults["all.zip"] = [("cut", 700_000), 404, *faults]
    lab.get_fetch_error()
    write_archive(lab.served, lab.files | {"pad": random.Random(1).randbytes(byte_count)})
    lab.fetch_files()
    assert hash_file(lab.target) == hash_file(lab.served)


FAULTS = st.sampled_from([503, "no range"]) | st.tuples(st.just("cut"), st.integers(0, 250_000))


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(FAULTS, max_size=6))
def test_download_gives_same_bytes_after_any_interruptions(tmp_path, server, faults):
    served, target = server.directory / "file", tmp_path / "downloads" / "file"
    served.parent.mkdir(exist_ok=True)
    served.write_bytes(FILES["pad"][:250_000])
    shutil.rmtree(target.parent, ignore_errors=True)
    server.faults["file"] = faults
    while not target.exists():
        try:
            download_with_retries(
                [f"{server.url}/file"], target, check_file=id, fix="", on_progress=id
            )
        except AvgazeError:
            assert not target.exists()
    assert target.read_bytes() == served.read_bytes()


def test_download_tries_mirrors_in_order_before_upstream(lab, server, tmp_path, monkeypatch):
    monkeypatch.delenv("AVGAZE_OFFLINE")  # This declaration's upstream is the same server.
    shutil.move(lab.served.parent, server.directory / "upstream")
    monkeypatch.setenv("AVGAZE_MIRRORS", f"{server.url}/first/ {server.url}/second")
    server.faults["all.zip"] = [503]
    lab.fetch_files()
    assert server.requests == ["first/lab/all.zip", "second/lab/all.zip", "upstream/all.zip"]


def test_download_uses_next_mirror_on_digest_mismatch(lab, server, tmp_path, monkeypatch):
    lab.fetch_files()
    lab.target.unlink()
    with FileServer(tmp_path / "bad") as bad:
        write_archive(bad.directory / "lab" / "all.zip", FILES)
        monkeypatch.setenv("AVGAZE_MIRRORS", f"{bad.url},{server.url}")
        lab.fetch_files()
    assert (bad.requests, hash_file(lab.target)) == (["lab/all.zip"], hash_file(lab.served))


def test_fetch_skips_upstream_when_offline(lab, server, monkeypatch):
    monkeypatch.delenv("AVGAZE_MIRRORS")
    assert "AVGAZE_OFFLINE is set" in lab.get_fetch_error().actual
    assert server.requests == []


def test_fetch_downloads_nothing_when_sources_directory_is_missing(lab, server, monkeypatch):
    monkeypatch.setenv("AVGAZE_SOURCES", "../sorces")
    assert "correct AVGAZE_SOURCES" in lab.get_fetch_error().fix
    assert server.requests == []


def test_download_error_redacts_mirror_password(lab, server, monkeypatch):
    monkeypatch.setenv("AVGAZE_MIRRORS", server.url.replace("//", "//me:secret@") + "/none")
    assert "secret" not in "".join(format_exception_only(lab.get_fetch_error()))


def test_fetch_rejects_digest_mismatch_until_repin(lab, server):
    lab.fetch_files()
    first = lab.read_pin()
    lab.target.unlink()
    write_archive(lab.served, lab.files | {"pad": b"other"})
    error = lab.get_fetch_error()
    assert first in error.expected
    assert hash_file(lab.served) in error.actual
    assert "--repin" in error.fix
    assert "is kept" in error.__notes__[0]
    assert (lab.read_pin(), lab.target.exists()) == (first, False)

    server.requests.clear()
    lab.fetch_files(repin=True)
    assert (lab.read_pin(), server.requests) == (hash_file(lab.served), [])


def test_fetch_verifies_manually_placed_archive(lab, server):
    lab.target.parent.mkdir(parents=True)
    original = lab.served.read_bytes()
    flipped = original[:500_000] + bytes([original[500_000] ^ 1]) + original[500_001:]
    for content, message in {
        b"<html>": "a web page",
        original[:-99]: "truncated",
        flipped: "CRC",
    }.items():
        lab.target.write_bytes(content)
        assert message in lab.get_fetch_error().actual
        assert lab.target.read_bytes() == content
    lab.target.write_bytes(original)
    lab.fetch_files()
    write_archive(lab.target, lab.files | {"pad": b"other"})
    assert "--repin" in lab.get_fetch_error().fix
    assert server.requests == []


def test_pin_accepts_rebuilt_zip_with_same_contents(lab):
    lab.fetch_files()
    first = lab.read_pin()
    write_archive(lab.target, lab.files, seed=1, date=(2026, 5, 5, 0, 0, 0))
    assert lab.fetch_files().files["all.zip"] != first == lab.read_pin()


def test_fetch_fails_before_transfer_when_disk_is_too_small(lab, server):
    server.reported_size = 10**17
    assert "GB of free disk space to download lab" in lab.get_fetch_error().expected
    assert server.requests == []


def test_built_in_declarations_list_published_urls(workspace):
    urls = {
        url
        for name in find_declaration_files(workspace)
        for download in load_declaration(workspace, name).downloads
        for url in download.urls
    }
    stavis = "http://cvsp.cs.ntua.gr/research/stavis/data"
    assert {url for url in urls if url.startswith(stavis)} == {
        f"{stavis}/{kind}/{name}.tar.gz"
        for kind in ("video_frames", "video_audio", "annotations")
        for name in ("AVAD", "Coutrot_db1", "Coutrot_db2", "DIEM", "ETMD_av", "SumMe")
    } | {f"{stavis}/fold_lists.tar.gz"}
    assert len(urls) == 19 + 7


def test_download_restarts_when_partial_file_is_corrupt(lab, server):
    server.faults["all.zip"] = [("cut", 700_000), 404]
    lab.get_fetch_error()
    partial_content = lab.partial_path.read_bytes()
    lab.partial_path.write_bytes(partial_content[:300_000] + bytes(10) + partial_content[300_010:])
    lab.fetch_files()
    assert hash_file(lab.target) == lab.read_pin() == hash_file(lab.served)
    assert [path.name for path in lab.partial_path.parent.iterdir()] == ["all.zip.lock"]


def test_concurrent_fetches_download_shared_file_once(lab, server):
    shutil.copy(*(lab.workspace.declaration_directory / f"{name}.yaml" for name in ("lab", "same")))
    sources = [Source.from_workspace(lab.workspace, name, None) for name in ("lab", "same")]
    server.pause_s = 0.01
    fetch = partial(
        fetch_dataset,
        requested_videos=None,
        scratch_directory=lab.workspace.root,
        executor=run_sequentially,
        repin=False,
    )
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(fetch, sources)
    assert (first.files, server.requests) == (second.files, ["lab/all.zip"])
    assert (
        lab.workspace.get_pins_path("same").read_text()
        == lab.workspace.get_pins_path("lab").read_text()
    )


def test_disk_check_sums_datasets_and_counts_a_shared_file_once(lab, server):
    declaration = DECLARATION.replace("URL", server.url)
    other = declaration.replace("source: lab", "source: other")
    create_workspace(lab.workspace.root, "", same=declaration, other=other)
    shutil.copytree(server.directory / "lab", server.directory / "other")
    server.reported_size = shutil.disk_usage(server.directory).free * 2 // 3
    sources = [
        Source.from_workspace(lab.workspace, name, None) for name in ("lab", "same", "other")
    ]
    check_disk_for_downloads(sources[:2])
    with expect_error(expected="to download lab, same, other"):
        check_disk_for_downloads(sources)
