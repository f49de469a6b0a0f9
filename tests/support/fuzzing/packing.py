"""Deterministic serialization of synthetic values into each file format."""

import gzip
import io
import json
import tarfile
import zipfile
from datetime import datetime
from functools import partial
from typing import Any

import cv2
import h5py
import numpy as np
import polars as pl
import py7zr
import xlsxwriter
from scipy.io import savemat

from tests.support.fuzzing.mutations import PackedValue

Files = dict[str, Any]


def pack_json(value: Any) -> PackedValue:
    return PackedValue(value, lambda value: json.dumps(value).encode())


def pack_gzip(content: Any) -> PackedValue:
    return PackedValue(content, partial(gzip.compress, compresslevel=1, mtime=0))


def pack_zip(members: Files) -> bytes:
    """Pack `members` as a zip archive. A `str` member becomes a symbolic link."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, member in members.items():
            info = zipfile.ZipInfo(name)
            info.external_attr = (0o120777 if isinstance(member, str) else 0o100644) << 16
            kind = zipfile.ZIP_BZIP2 if name.endswith(".wav") else zipfile.ZIP_DEFLATED
            archive.writestr(info, member, kind)
    return content.getvalue()


def pack_tar(members: Files) -> PackedValue:
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, member in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(member, str):
                info.type, info.linkname, member = tarfile.SYMTYPE, member, b""
            info.size = len(member)
            archive.addfile(info, io.BytesIO(member))
    blocks = content.getvalue().rstrip(b"\0")
    return PackedValue(blocks + bytes(-len(blocks) % 512), _update_tar_checksums)


def _update_tar_checksums(blocks: bytes) -> PackedValue:
    """Recompute the header checksums, so that a mutated header passes validation."""
    tar = bytearray(blocks)
    for offset in range(0, len(tar) - 511, 512):
        if tar[offset + 257 : offset + 262] == b"ustar":
            tar[offset + 148 : offset + 156] = b" " * 8
            tar[offset + 148 : offset + 155] = b"%06o\0" % sum(tar[offset : offset + 512])
    return pack_gzip(bytes(tar) + bytes(1024))


def pack_7z(members: Files) -> bytes:
    filters = [{"id": py7zr.FILTER_LZMA2, "preset": 0}]
    with py7zr.SevenZipFile(content := io.BytesIO(), "w", filters=filters) as archive:
        archive.set_encoded_header_mode(False)
        for name, member in members.items():
            archive.writestr(member, name)
        for file in archive.header.files_info.files:
            file |= dict.fromkeys(("creationtime", "lastwritetime", "lastaccesstime"), 10**17)
    return content.getvalue()


def pack_mat(variables: Files, *, compressed: bool = False) -> bytes:
    savemat(content := io.BytesIO(), variables, do_compression=compressed, long_field_names=True)
    return b"MATLAB 5.0 MAT-file".ljust(116) + content.getvalue()[116:]  # Without the date.


def pack_mat_7_3(variables: Files) -> bytes:
    def write(group: Any, values: Files) -> None:
        for name, value in values.items():
            if isinstance(value, dict):
                write(group.create_group(name), value)
                group[name].attrs["MATLAB_class"] = np.bytes_("struct")
            else:
                group.create_dataset(name, data=np.atleast_2d(value).T, compression="gzip")
                group[name].attrs["MATLAB_class"] = np.bytes_("double")

    with h5py.File(content := io.BytesIO(), "w", userblock_size=512) as file:
        write(file, variables)
    return b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM" + content.getvalue()[128:]


def pack_workbook(sheets: Files) -> PackedValue:
    with xlsxwriter.Workbook(content := io.BytesIO(), {"in_memory": True}) as workbook:
        workbook.set_properties({"created": datetime(2020, 1, 1)})
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    with zipfile.ZipFile(content) as archive:
        names = (name for name in archive.namelist() if not name.startswith(("doc", "xl/theme")))
        return PackedValue({name: archive.read(name) for name in names}, pack_zip)


def pack_parquet(columns: Files) -> bytes:
    pl.DataFrame(columns, strict=False).write_parquet(content := io.BytesIO(), compression="lz4")
    return content.getvalue()


def pack_image(pixels: Any, suffix: str = ".png") -> PackedValue:
    return PackedValue(pixels, lambda pixels: cv2.imencode(suffix, pixels)[1].tobytes())
