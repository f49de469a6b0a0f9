"""Workspace paths as manifests and `dvc.lock` spell them: POSIX strings relative to the root."""

from pathlib import Path

from avgaze.core.workspace import Workspace

RELATIVE_WORKSPACE = Workspace(Path())
RAW_PREFIX = f"{RELATIVE_WORKSPACE.get_raw_directory('').as_posix()}/"
PROVENANCE_PREFIX = f"{RELATIVE_WORKSPACE.get_provenance_path('*').parent.as_posix()}/"
_PINS_PREFIX = f"{RELATIVE_WORKSPACE.get_pins_path('*').parent.as_posix()}/"


def format_source_path(source: str, name: str = "") -> str:
    """Return the path of the file `name` of `source`, or of its directory."""
    return f"{RAW_PREFIX}{source}/{name}" if name else f"{RAW_PREFIX}{source}"


def format_receipt_path(dataset: str) -> str:
    """Return the path of the receipt of `dataset`."""
    return RELATIVE_WORKSPACE.get_receipt_path(dataset).as_posix()


def format_provenance_path(stage: str) -> str:
    """Return the path of the provenance record of `stage`."""
    return RELATIVE_WORKSPACE.get_provenance_path(stage).as_posix()


def is_result_path(path: str) -> bool:
    """Return whether the stage output `path` is a result, rather than provenance or a pin."""
    return not path.startswith((PROVENANCE_PREFIX, _PINS_PREFIX))
