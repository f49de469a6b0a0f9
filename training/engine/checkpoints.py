"""Checkpoint files for resuming training.

A file is a SHA-256 digest followed by the output of `torch.save`, because `torch.load` does not
detect flipped bits.
"""

import hashlib
import io
from pathlib import Path
from typing import Any

import torch

from avgaze.filesystem.atomic import write_atomically

_DIGEST_BYTES = 32


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    """Write `state` to `path` atomically."""
    content = io.BytesIO()
    # Serialize in memory: `torch.save` would report a full disk as a RuntimeError.
    torch.save(state, content)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(hashlib.sha256(content.getbuffer()).digest())
        file.write(content.getbuffer())


def read_checkpoint(path: Path) -> dict[str, Any] | None:
    """Return the state in `path`, or None if the file is corrupt."""
    with path.open("rb") as file:
        digest, content = file.read(_DIGEST_BYTES), file.read()
    if hashlib.sha256(content).digest() != digest:
        return None
    return dict(torch.load(io.BytesIO(content), "cpu", weights_only=True))
