"""The input of every format detector and parser."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from avgaze.preprocessing.gaze.dialects.dialect import ColumnOverrides
from avgaze.preprocessing.gaze.tabular.raw_files import decode_prefix, read_file_prefix


@dataclass(frozen=True)
class TrackerFile:
    """A gaze file of unknown format, with the settings that affect how it is read."""

    path: Path
    column_overrides: ColumnOverrides = field(default_factory=dict)
    source_paths: Collection[Path] = ()  # The files among which sidecars are looked up.

    @cached_property
    def prefix(self) -> bytes:
        """The first bytes of the file, decompressed."""
        return read_file_prefix(self.path)

    @cached_property
    def prefix_text(self) -> str:
        """`prefix` as text, with LF line endings."""
        return "\n".join(decode_prefix(self.prefix).splitlines())
