"""Reading and writing manifests, which record a result's inputs identically on every rerun."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, overload

from avgaze.artifacts.schemas import (
    MANIFEST_SCHEMAS,
    AlignmentFindingRecord,
    AnyShardsManifest,
    Manifest,
    ManifestValidationError,
    validate_document,
)
from avgaze.core.errors import AvgazeError, format_list
from avgaze.core.redaction import redact_credentials
from avgaze.filesystem.atomic import write_text
from avgaze.filesystem.hashing import hash_file

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"
EVALUATION_NAME = "evaluation.json"
_SEAL_PATTERN = re.compile(rb',\n  "seal": "([0-9a-f]{64})"\n}\n\Z')


def write_manifest(path: Path, kind: str, **fields: object) -> None:
    """Write a manifest of `kind` with `fields`, without any credentials in URLs.

    A typed manifest is written with `write_manifest(path, **manifest)`. The last key, `seal`, is
    the SHA-256 of the text before it, which reveals later edits.
    """
    manifest = redact_credentials({"format_version": FORMAT_VERSION, "kind": kind, **fields})
    manifest.pop("seal", None)
    text = json.dumps(manifest, indent=2, ensure_ascii=False, allow_nan=False).removesuffix("\n}")
    write_text(path, f'{text},\n  "seal": "{hashlib.sha256(text.encode()).hexdigest()}"\n}}\n')


def list_alignment_findings(manifest: AnyShardsManifest) -> list[AlignmentFindingRecord]:
    """Return the audit's findings. Shards that 0.2.0 wrote have no audit, and so have none."""
    return list(manifest["alignment"]["findings"]) if "alignment" in manifest else []


def has_valid_checksum(content: bytes) -> bool:
    """Return whether `content` ends with a `seal` that is the SHA-256 of the text before it."""
    seal = _SEAL_PATTERN.search(content)
    if not seal:
        return False
    return hashlib.sha256(content[: seal.start()]).hexdigest() == seal[1].decode()


def is_output_intact(path: Path, outputs: Mapping[str, str]) -> bool:
    """Return whether the file `path` has the digest that a manifest's `outputs` record for it."""
    return path.is_file() and hash_file(path) == outputs.get(path.name)


def read_json_if_valid[T](path: Path, schema: type[T]) -> T | None:
    """Return the JSON object in `path`, or None if it is unreadable or violates `schema`."""
    try:
        return validate_document(parse_json_object(path.read_bytes()), schema, path, "")
    except (OSError, ManifestValidationError):
        return None


def parse_json_object(content: bytes) -> dict[str, Any] | None:
    """Return the JSON object in `content`, or None if it holds anything else."""
    try:
        document = json.loads(content.decode())
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None


def require_supported_version(document: dict[str, Any], path: str | Path) -> None:
    """Raise unless the manifest `document`, read from `path`, has the current format version."""
    if (version := document.get("format_version")) != FORMAT_VERSION:
        expected = f"format version {FORMAT_VERSION}"
        raise AvgazeError(path, expected, f"version {version}", "upgrade avgaze")


@overload
def read_manifest[M: Manifest](path: Path, schema: type[M], *, producer_command: str) -> M: ...
@overload
def read_manifest(path: Path, *, producer_command: str) -> Manifest: ...
def read_manifest(
    path: Path, schema: type[Any] | None = None, *, producer_command: str
) -> Manifest:
    """Return the manifest at `path`, after checking its format version, seal and schema.

    `schema` defaults to that of the manifest's `kind`. `producer_command` is the command to
    suggest if the file is missing, corrupt or edited.
    """
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        raise AvgazeError(path, "a manifest", "no such file", f"run `{producer_command}`") from None
    fix = f"delete it and run `{producer_command}`"
    document = parse_json_object(content)
    if document is None or "format_version" not in document:
        raise AvgazeError(
            path, "a manifest", f"a corrupt file that starts with {content[:40]!r}", fix
        )
    require_supported_version(document, path)
    if not has_valid_checksum(content):
        expected = "a manifest whose `seal` is the SHA-256 of its text"
        actual = "an edited file, whose `seal` is missing or does not match"
        raise AvgazeError(path, expected, actual, f"restore it, or {fix}")
    kind = str(document.get("kind"))
    if not (schema := schema or MANIFEST_SCHEMAS.get(kind)):
        expected = f"one of {format_list(MANIFEST_SCHEMAS)} for `kind`"
        raise AvgazeError(path, expected, repr(kind), "upgrade avgaze")
    manifest: Manifest = validate_document(document, schema, path, fix)
    return manifest
