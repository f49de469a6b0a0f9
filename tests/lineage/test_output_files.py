"""Reading result files that may be corrupt."""

import pytest

from avgaze.filesystem.csv_files import format_csv
from avgaze.lineage.output_files import read_csv_columns


@pytest.mark.parametrize("text", ["=1+1", "'=1+1", "'", "''", "'tis", "-", "\tx", "a\nb"])
def test_read_csv_columns_restores_escaped_names(tmp_path, text):
    (tmp_path / "a.csv").write_text(format_csv(["video"], [{"video": text}]))
    assert read_csv_columns(tmp_path / "a.csv", ["video"]) == [{"video": text}]


@pytest.mark.parametrize("content", [None, b"", b"\xff\n1\n", b"clip\na\n"])
def test_read_csv_columns_returns_no_rows_for_an_unusable_file(tmp_path, content):
    if content is not None:
        (tmp_path / "a.csv").write_bytes(content)
    assert read_csv_columns(tmp_path / "a.csv", ["video"]) == []
