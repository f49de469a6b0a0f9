"""Readers of result files that tolerate corruption, which `avgaze verify` reports separately."""

import csv
from collections.abc import Collection
from pathlib import Path

from avgaze.core.workspace import Workspace
from avgaze.filesystem.csv_files import read_csv


def read_csv_columns(path: Path, columns: Collection[str]) -> list[dict[str, str]]:
    """Return the rows of `path`, or [] if it is unreadable or lacks one of `columns`."""
    try:
        rows = read_csv(path)
    except OSError, UnicodeDecodeError, csv.Error:
        return []
    return rows if rows and rows[0].keys() >= set(columns) else []


def read_frame_digests(workspace: Workspace, dataset: str) -> dict[str, str] | None:
    """Return the digest of each video's stored frames, or None if the table is unreadable.

    A flow manifest records these digests as its `inputs`.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(workspace.get_shard_directory(dataset) / "videos.parquet")
        return dict(zip(*file.read(["video", "frames_sha256"]).to_pydict().values(), strict=True))
    except OSError, ValueError, pa.ArrowException:
        return None
