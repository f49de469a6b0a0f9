"""Parsers for DVC's files. DVC itself takes seconds to import, and a GPU node may lack it."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from avgaze.core.errors import LINE_BREAK, AvgazeError

_LOCK_FILE = "dvc.lock"
_STAGE_START = re.compile(rb"\n  [^ \n]")
_MD5 = re.compile(r"[0-9a-f]{32}(\.dir)?")
_OTHER_DIGEST_KEYS = {"etag", "checksum", "files", "dataset"}  # For users' remote inputs.


def read_stages(path: Path) -> dict[str, Any]:
    """Return the stages in `dvc.yaml` or `dvc.lock` by name, or {} if `path` does not exist."""
    return _parse_stages(path, path.read_bytes()) if path.exists() else {}


def check_lock_file(path: Path) -> None:
    """Raise if `dvc.lock` is truncated.

    Every command calls this, so only the last stage is parsed.
    """
    with suppress(OSError):
        content = path.read_bytes()
        stage_offsets = [match.start() for match in _STAGE_START.finditer(content)] or [0]
        try:
            _parse_stages(path, content[: stage_offsets[0]] + content[stage_offsets[-1] :])
        except AvgazeError:
            _parse_stages(path, content)  # The excerpt is invalid if other sections follow.


def _parse_stages(path: Path, content: bytes) -> dict[str, Any]:
    try:
        # Every value stays a string, and the C parser is ten times as fast as ruamel's.
        document = yaml.load(content, yaml.CBaseLoader) or {}
    except yaml.YAMLError:
        raise make_corrupt_dvc_file_error(path) from None
    stages = (document.get("stages") or {}) if isinstance(document, dict) else None
    if not isinstance(stages, dict):
        raise make_corrupt_dvc_file_error(path)
    if path.name == _LOCK_FILE and not (content.endswith(b"\n") and _is_complete_lock(document)):
        raise make_corrupt_dvc_file_error(path)
    return stages


def _is_complete_lock(document: dict[str, Any]) -> bool:
    """Return whether `document` has no truncated entry.

    Most truncations leave valid YAML. One between two entries is harmless: DVC reruns stages.
    """
    stages = document.get("stages")
    if document.get("schema") != "2.0" or not document.keys() <= {"schema", "stages", "datasets"}:
        return False
    return isinstance(stages, dict) and all(map(_is_complete_stage, stages.values()))


def _is_complete_stage(stage: object) -> bool:
    if not isinstance(stage, dict) or not stage.get("cmd") or "" in stage.values():
        return False
    params, deps, outs = stage.get("params", {}), stage.get("deps", []), stage.get("outs", [])
    if not (isinstance(params, dict) and isinstance(deps, list) and isinstance(outs, list)):
        return False
    return "" not in params.values() and all(map(_is_complete_entry, deps + outs))


def _is_complete_entry(entry: object) -> bool:
    if not isinstance(entry, dict):
        return False
    if not _OTHER_DIGEST_KEYS.isdisjoint(entry):
        return True
    return bool(_MD5.fullmatch(str(entry.get("md5")))) and "" not in entry.values()


def make_corrupt_dvc_file_error(path: Path) -> AvgazeError:
    """Return the error for a `dvc.yaml` or `dvc.lock` at `path` that cannot be parsed."""
    if path.name != _LOCK_FILE:
        fix = f"restore it with `git checkout {path.name}`"
        return AvgazeError(path, "DVC's stages in YAML", "a corrupt file", fix)
    actual = "a truncated or corrupt file; this happens if DVC is killed while it writes the file"
    fix = (
        f"delete {_LOCK_FILE} and run `dvc repro`, which restores finished stages from DVC's cache;"
        f"{LINE_BREAK}or, if the results were made elsewhere, run `git checkout {_LOCK_FILE}`"
    )
    return AvgazeError(path, "DVC's record of the stages' last run", actual, fix)


def get_object_path(md5: str) -> str:
    """Return the path of the object `md5` relative to a DVC cache or remote."""
    return f"files/md5/{md5[:2]}/{md5[2:]}"


def compute_directory_md5(files: dict[str, str]) -> str:
    """Return DVC's digest of a directory, given the MD5 of its `files` by relative path."""
    entries = [{"md5": md5, "relpath": name} for name, md5 in sorted(files.items())]
    return f"{hashlib.md5(json.dumps(entries).encode(), usedforsecurity=False).hexdigest()}.dir"


def read_directory_listing(listing_path: Path, md5: str) -> dict[str, str] | None:
    """Return the MD5 of each file in DVC's directory listing at `listing_path`.

    Return None if the listing is absent or corrupt, or if its digest is not `md5`.
    """
    with suppress(OSError, KeyError, TypeError, ValueError):
        md5_by_name = {
            entry["relpath"]: entry["md5"] for entry in json.loads(listing_path.read_bytes())
        }
        return md5_by_name if compute_directory_md5(md5_by_name) == md5 else None
    return None
