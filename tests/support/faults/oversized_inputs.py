"""An input beyond each limit, and running a command under caps on memory and CPU time."""

import gzip
import os
import struct
import subprocess
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import polars as pl
import py7zr
from isal import isal_zlib

from avgaze.core.workspace import Workspace
from avgaze.filesystem.atomic import write_json
from tests.support.fuzzing.mutations import pack_value
from tests.support.fuzzing.packing import pack_workbook, pack_zip
from tests.support.media import run_ffmpeg_command
from tests.support.workspaces import run_ingest

MAX_MEMORY_BYTES, MAX_CPU_S = 3 * 2**30, 60
_BLOCK_BYTES, _BOMB_BYTES = 2**24, 2**32 - 2**25
_TABLE = b"observer,frame,x,y\np,0,20,20\np,1,20,20\n"
_UNPACKED = "bytes unpacked from"

Command = list[object]


class LimitCase(NamedTuple):
    prepare: Callable[[Workspace], Command]
    expected_message: str


def _deflate_zeros(
    start: bytes, byte_count: int, checksum: Callable[..., int]
) -> tuple[bytes, int]:
    """Return `start` and `byte_count` zeros as a raw deflate stream, and their checksum."""
    compressor, zeros = zlib.compressobj(wbits=-15), bytes(_BLOCK_BYTES)
    head, block = (
        compressor.compress(part) + compressor.flush(zlib.Z_FULL_FLUSH) for part in (start, zeros)
    )
    total = checksum(start)
    for _ in range(byte_count // _BLOCK_BYTES):
        total = checksum(zeros, total)
    return head + block * (byte_count // _BLOCK_BYTES) + compressor.flush(), total


def _make_zlib_bomb(start: bytes, byte_count: int) -> bytes:
    stream, total = _deflate_zeros(start, byte_count, isal_zlib.adler32)
    return b"\x78\x9c" + stream + total.to_bytes(4)


def _make_gzip_bomb(start: bytes, filler: bytes = b"\0", level: int = 6) -> bytes:
    return gzip.compress(start) + gzip.compress(filler * _BLOCK_BYTES, level) * (
        _BOMB_BYTES // _BLOCK_BYTES
    )


def _append_zip_bomb(path: Path, name: str) -> None:
    stream, total = _deflate_zeros(b"", _BOMB_BYTES, isal_zlib.crc32)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(member := zipfile.ZipInfo(name), stream)
        member.compress_type, member.file_size, member.CRC = (
            zipfile.ZIP_DEFLATED,
            _BOMB_BYTES,
            total,
        )


def _make_png_bomb() -> bytes:
    """Return a black PNG of 32,767 by 32,768 pixels. Each row starts with a filter byte."""
    chunks = (
        b"IHDR" + struct.pack(">IIB4x", 2**15 - 1, 2**15, 8),
        b"IDAT" + _make_zlib_bomb(b"", 2**30),
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
        for chunk in (*chunks, b"IEND")
    )


def _write_video(path: Path, source: str = "s=64x48:d=0.08") -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    run_ffmpeg_command("-f", "lavfi", "-i", f"color={source}", "-c:v", "mjpeg", path)
    return path


def _prepare_add(workspace: Workspace, name: str, content: bytes, *video_options: str) -> Command:
    (gaze := workspace.root.with_name(name)).write_bytes(content)
    video = _write_video(gaze.with_name("a.mkv"), *video_options)
    return ["add", "lab", "--videos", video, "--gaze", gaze]


def _prepare_parquet(workspace: Workspace) -> Command:
    command = _prepare_add(workspace, "a.parquet", b"")
    rows = pl.LazyFrame().select(frame=pl.repeat(None, 2**22, dtype=pl.Boolean))
    rows = rows.with_columns(x="frame", y="frame")
    pl.concat([rows] * 120).sink_parquet(str(command[-1]), row_group_size=2**22)
    return command


def _prepare_workbook_bomb(workspace: Workspace) -> Command:
    command = _prepare_add(
        workspace, "a.xlsx", pack_value(pack_workbook({"gaze": [["frame", "x", "y"]]}))
    )
    _append_zip_bomb(Path(str(command[-1])), "xl/worksheets/sheet2.xml")
    return command


def _prepare_distant_cell(workspace: Workspace) -> Command:
    members = pack_workbook({"gaze": [["frame", "x", "y"], [0, 20, 20]]}).value
    sheet = "xl/worksheets/sheet1.xml"
    members[sheet] = members[sheet].replace(b'r="C2"', b'r="XFD1048576"')
    return _prepare_add(workspace, "a.xlsx", pack_zip(members))


def _prepare_ingest(
    workspace: Workspace, files: dict[str, bytes], **declaration: object
) -> Command:
    files = {"gaze.csv": _TABLE} | files
    for name, content in files.items():
        (workspace.get_raw_directory("lab") / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace.get_raw_directory("lab") / name).write_bytes(content)
    values = {"source": "lab", "gaze": {"file": "gaze.csv"}} | declaration
    write_json(workspace.declaration_directory / "lab.yaml", values)
    return ["ingest", "lab"]


def _prepare_frames(image: bytes, fps: float, workspace: Workspace) -> Command:
    return _prepare_ingest(workspace, {"a/1.png": image}, frames="{video}/{frame}.png", fps=fps)


def _prepare_archive(name: str, workspace: Workspace) -> Command:
    downloads = [{"file": name, "holds": ["videos"]}]
    command = _prepare_ingest(
        workspace, {}, upstream="none", downloads=downloads, videos="{video}.mkv"
    )
    path = workspace.get_raw_directory("lab") / name
    if name.endswith(".zip"):
        _append_zip_bomb(path, "a.mkv")
    elif name.endswith(".gz"):  # The zeros follow the tar's end, so no header declares them.
        path.write_bytes(_make_gzip_bomb(b""))
    else:
        with (zeros := path.with_name("zeros")).open("wb") as file:
            file.truncate(2**30)
        with py7zr.SevenZipFile(path, "w", filters=[{"id": py7zr.FILTER_ZSTD}]) as archive:
            archive.write(zeros, "a.mkv")
    return command


def _prepare_matlab(workspace: Workspace) -> Command:
    """Declare a MATLAB file with one uint8 array: its flags, dimensions, name and data."""
    array = struct.pack(
        "<4I4I2I16s", 6, 8, 9, 0, 5, 8, 2**16, _BOMB_BYTES >> 16, 1, 14, b"video_database"
    )
    array += struct.pack("<2I", 2, _BOMB_BYTES)
    stream = _make_zlib_bomb(struct.pack("<2I", 14, len(array) + _BOMB_BYTES) + array, _BOMB_BYTES)
    content = b"MATLAB 5.0".ljust(124) + b"\0\1IM" + struct.pack("<2I", 15, len(stream)) + stream
    _write_video(workspace.get_raw_directory("lab") / "a.mkv")
    gaze = {"file": "gaze.mat", "reader": "video_database", "clock": "picture"}
    return _prepare_ingest(workspace, {"gaze.mat": content}, videos="{video}.mkv", gaze=gaze)


def _prepare_long_fixations(workspace: Workspace) -> Command:
    _write_video(workspace.get_raw_directory("lab") / "a.mkv", "s=16x16:d=100")
    table = b"observer,frame,last_frame,x,y\n" + b"p,0,2499,8,8\n" * 400_000
    return _prepare_ingest(workspace, {"gaze.csv": table}, videos="{video}.mkv")


def _prepare_predicted_map(workspace: Workspace) -> Command:
    _write_video(workspace.get_raw_directory("lab") / "a.mkv")
    _prepare_ingest(workspace, {}, videos="{video}.mkv")
    run_ingest(workspace, "lab")
    (maps := workspace.root / "maps" / "a").mkdir(parents=True)
    for frame in range(2):
        (maps / f"{frame}.png").write_bytes(_make_png_bomb())
    return ["score", "lab", "--predictions", maps.parent, "--out", "scores.json"]


def _prepare_aliases(workspace: Workspace) -> Command:
    lines = (f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(10))
    workspace.params_path.write_text(f"a0: &a0 [x]\n{''.join(lines)}preset: *a10\n")
    return ["sync"]


CASES = {
    "A video 20,000 pixels wide": LimitCase(
        lambda workspace: _prepare_add(workspace, "a.csv", _TABLE, "s=20000x16:d=0.08"),
        "16,384 pixels",
    ),
    "A video of 50 hours": LimitCase(
        lambda workspace: _prepare_add(workspace, "a.csv", _TABLE, "s=64x48:r=1/600:d=180000"),
        "86,400 seconds",
    ),
    "A gzipped table of 4 billion rows": LimitCase(
        lambda workspace: _prepare_add(workspace, "a.csv.gz", _make_gzip_bomb(_TABLE, b"\n", 1)),
        "500,000,000 rows",
    ),
    "A Parquet file of 503 million rows": LimitCase(_prepare_parquet, "500,000,000 rows"),
    "A gzipped table of 4 GB in 4 MB": LimitCase(
        lambda workspace: _prepare_add(workspace, "a.csv.gz", _make_gzip_bomb(_TABLE, b" ")),
        _UNPACKED,
    ),
    "A workbook of 4 GB in 4 MB": LimitCase(_prepare_workbook_bomb, _UNPACKED),
    "A workbook with a cell at XFD1048576": LimitCase(_prepare_distant_cell, "ran out of memory"),
    "params.yaml with 10 billion values by aliases": LimitCase(
        _prepare_aliases, "1,000,000 values"
    ),
    "A zip of 4 GB in 4 MB": LimitCase(partial(_prepare_archive, "a.zip"), _UNPACKED),
    "A tar.gz of 4 GB in 4 MB": LimitCase(partial(_prepare_archive, "a.tar.gz"), _UNPACKED),
    "A 7z of 1 GB of zeros": LimitCase(partial(_prepare_archive, "a.7z"), _UNPACKED),
    "A MATLAB file of 4 GB in 4 MB": LimitCase(_prepare_matlab, _UNPACKED),
    "A frame of a billion pixels": LimitCase(
        lambda workspace: _prepare_frames(_make_png_bomb(), 25, workspace), "16,384 pixels"
    ),
    "A frame that lasts 11 days": LimitCase(partial(_prepare_frames, b"", 1e-6), "86,400 seconds"),
    "Fixations on a billion frames in all": LimitCase(
        _prepare_long_fixations, "200,000,000 frames"
    ),
    "A predicted map of a billion pixels": LimitCase(_prepare_predicted_map, "16,384 pixels"),
}


def run_with_limits(workspace: Workspace, command: Command) -> str:
    """Return the output of a command that must fail. The caps apply to each of its processes."""
    shell = f'ulimit -d {MAX_MEMORY_BYTES // 1024} -t {MAX_CPU_S} && exec "$@"'
    # Each thread reserves memory, which would count on a machine with many cores.
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "2")
    process = subprocess.run(
        ["bash", "-c", shell, "bash", "avgaze", *map(str, command)],
        cwd=workspace.root,
        env=os.environ | threads,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert process.returncode == 1 and "Traceback" not in process.stdout, process.stdout
    return process.stdout
