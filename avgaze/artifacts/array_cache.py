"""A cache of small results in `.avgaze/` that consist of NumPy arrays and JSON values."""

import hashlib
import io
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from avgaze.core.errors import AvgazeError
from avgaze.filesystem.atomic import remove_path, write_atomically
from avgaze.filesystem.hashing import hash_json

type Fields = Mapping[str, Any]  # Each value is an array or a JSON value.


class ArrayCache:
    """One file for each result, named by the digest of its key.

    A result that cannot be read or written is computed again. With no `directory`, nothing is
    stored. The caller must hold a lock that covers `directory`.
    """

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._retained_names: set[str] = set()

    def get_or_compute(self, key: object, compute: Callable[[], Fields]) -> Fields:
        """Return the cached fields for `key`, or call `compute` and store its result."""
        if not self._directory:
            return compute()
        self.retain_entry(key)
        path = self._directory / hash_json(key)
        if (fields := _read_entry(path)) is None:
            fields = compute()
            with suppress(AvgazeError, OSError):
                _write_entry(path, fields)
        return fields

    def retain_entry(self, key: object) -> None:
        """Protect the entry of `key` from `remove_unused_entries`, without reading it."""
        self._retained_names.add(hash_json(key))

    def remove_unused_entries(self) -> None:
        """Delete every entry that this object has neither returned nor retained."""
        if self._directory and self._directory.is_dir():
            for path in list(self._directory.iterdir()):
                if path.name not in self._retained_names:
                    remove_path(path)


def _compute_checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).hexdigest().encode()


def _write_entry(path: Path, fields: Fields) -> None:
    """Write a line with a checksum, a line of JSON, and then each array in the .npy format."""
    array_names = [name for name, value in fields.items() if isinstance(value, np.ndarray)]
    values = {name: value for name, value in fields.items() if name not in array_names}
    buffer = io.BytesIO()
    buffer.write(f"{json.dumps([values, array_names])}\n".encode())
    for name in array_names:
        np.save(buffer, fields[name], allow_pickle=False)
    payload = buffer.getvalue()
    with write_atomically(path, durable=False) as temporary_path:
        temporary_path.write_bytes(_compute_checksum(path, payload) + b"\n" + payload)


def _read_entry(path: Path) -> Fields | None:
    try:
        checksum, _, payload = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != _compute_checksum(path, payload):
        return None
    buffer = io.BytesIO(payload)
    values, array_names = json.loads(buffer.readline())
    return {**values, **{name: np.load(buffer) for name in array_names}}
