"""SHA-256 digests of files, directories and JSON values."""

import hashlib
import json
from pathlib import Path


def hash_file(path: Path) -> str:
    """Return the SHA-256 hex digest of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_json(value: object) -> str:
    """Return the SHA-256 hex digest of `value` serialized as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_directory(directory: Path) -> dict[str, str]:
    """Return the SHA-256 hex digest of each file below `directory`, by relative path."""
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): hash_file(path) for path in files}
