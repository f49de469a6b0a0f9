"""The functions that run in the sandbox. Each imports only its own library, to start quickly."""

import io
import shutil
import zipfile
from pathlib import Path
from typing import Any

from avgaze.core.input_limits import MAX_IMAGE_SIDE, get_expansion_limit


def read_matlab_variables(path: Path, names: list[str] | None) -> Any:
    """Return the variables `names` of a MATLAB file, or all of them if `names` is None."""
    from pymatreader import read_mat

    return read_mat(path, variable_names=names)


def validate_matlab_file(path: Path) -> None:
    """Parse the whole file, without sending its variables back."""
    read_matlab_variables(path, None)


def read_matlab_map(subject: str, content: bytes, name: str) -> Any:
    """Return the variable `name` of the MATLAB file in `content` as a dense 2-D numeric array."""
    from scipy.io import loadmat

    array = loadmat(io.BytesIO(content), variable_names=[name])[name]
    MAX_IMAGE_SIDE.check_value(subject, max(array.shape))
    if hasattr(array, "toarray"):
        array.tocsc().check_format(full_check=True)  # Invalid indices would corrupt memory.
        array = array.toarray()
    if array.ndim != 2 or array.dtype.kind not in "buif" or not array.size:
        raise ValueError(f"a {array.dtype} array of shape {array.shape}")
    return array


def check_zip_expansion(subject: object, path: Path) -> None:
    """Raise if `path` is a zip file whose declared sizes exceed the expansion limit.

    Workbooks and checkpoints can be zip files too.
    """
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            byte_count = sum(member.file_size for member in archive.infolist())
        get_expansion_limit(path.stat().st_size).check_value(subject, byte_count)


def extract_zip(path: Path, directory: Path) -> None:
    """Write each member to `directory`, named by its index and limited to its declared size."""
    with zipfile.ZipFile(path) as archive:
        for index, member in enumerate(archive.infolist()):
            with archive.open(member) as content, (directory / str(index)).open("wb") as file:
                shutil.copyfileobj(content, file)


def list_seven_zip(path: Path) -> list[tuple[str, int, bool]]:
    """Return (name, size, is regular file) for each non-directory member of a 7z archive."""
    import py7zr

    with path.open("rb") as file, py7zr.SevenZipFile(file) as archive:
        members = [member for member in archive.list() if not member.is_directory]
    return [(member.filename, member.uncompressed, member.is_file) for member in members]


def extract_seven_zip(path: Path, directory: Path) -> None:
    """Extract a 7z archive into `directory`."""
    import py7zr

    with path.open("rb") as file, py7zr.SevenZipFile(file) as archive:
        archive.extractall(directory)


def read_sheet_heads(path: Path, row_count: int) -> dict[str, list[list[str]]]:
    """Return the first `row_count` rows of each sheet as text, by sheet name."""
    check_zip_expansion(path, path)
    workbook, heads = _open_workbook(path), {}
    for sheet in workbook.sheet_names:
        head = workbook.load_sheet(
            sheet, header_row=None, skip_rows=0, n_rows=row_count, dtypes="string"
        )
        heads[sheet] = [
            [cell or "" for cell in row.values()] for row in head.to_arrow().to_pylist()
        ]
    return heads


def read_sheet_table(path: Path, sheet: str, header_row: int) -> Any:
    """Return `sheet` as a pyarrow table, with the column names from `header_row`."""
    import pyarrow as pa

    cells = _open_workbook(path).load_sheet(sheet, header_row=header_row, schema_sample_rows=None)
    batch = cells.to_arrow()  # Its schema cannot be unpickled if a column is empty.
    return pa.table(batch.columns, batch.schema.names)


def _open_workbook(path: Path) -> Any:
    import fastexcel

    return fastexcel.read_excel(path.read_bytes())  # With a path, it trusts the file extension.
