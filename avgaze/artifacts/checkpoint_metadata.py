"""The lineage embedded in a checkpoint: the run's record and the manifests of its input data.

It must be identical on every rerun, so it identifies the code by content. A git revision would
change the checkpoint's digest with each commit.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from avgaze.artifacts.anonymization import anonymize_manifest
from avgaze.artifacts.code_dependencies import compute_code_digest, list_code_files
from avgaze.artifacts.manifest import FORMAT_VERSION, parse_json_object
from avgaze.artifacts.schemas import (
    EmbeddedLineage,
    FlowManifest,
    RunRecord,
    ShardsManifest,
    validate_document,
)
from avgaze.core.errors import AvgazeError
from avgaze.core.redaction import redact_credentials
from avgaze.core.versions import get_package_versions
from avgaze.core.workspace import PACKAGE_DIRECTORY

# A single key, because safetensors writes multiple keys in random order.
_METADATA_KEY = "avgaze.lineage"
_MAX_HEADER_BYTES = 100_000_000  # The limit of the safetensors format.


def make_code_record(module: str) -> dict[str, str]:
    """Return avgaze's version and the digest of `module` and its imports."""
    return {**get_package_versions("avgaze"), "sha256": compute_code_digest(module)}


def build_checkpoint_metadata(
    run: RunRecord, parents: Iterable[tuple[str, ShardsManifest | FlowManifest]], module: str
) -> dict[str, str]:
    """Return the safetensors metadata that embeds the lineage of `run`.

    `parents` are the (digest, manifest) pairs of its inputs. `module` is the training module.
    """
    lineage = {
        "format_version": FORMAT_VERSION,
        "run": {"kind": "run"} | dict(run),
        "parents": {
            digest: anonymize_manifest(manifest) if manifest["kind"] == "shards" else manifest
            for digest, manifest in parents
        },
        "git_blobs": {
            file.relative_to(PACKAGE_DIRECTORY).as_posix(): _compute_git_blob_id(file)
            for file in list_code_files(module)
        },
    }
    return {_METADATA_KEY: json.dumps(redact_credentials(lineage), separators=(",", ":"))}


def _compute_git_blob_id(file: Path) -> str:
    """Return the object ID of `file`, as `git log --find-object` accepts it."""
    content = file.read_bytes()
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()


def read_embedded_lineage(checkpoint: Path) -> EmbeddedLineage | None:
    """Return the lineage in the header of `checkpoint`, or None if no run wrote that file."""
    with checkpoint.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = parse_json_object(
            file.read(header_size if header_size <= _MAX_HEADER_BYTES else 0)
        )
    fix = "copy the file again"
    if header is None or not isinstance(metadata := header.get("__metadata__", {}), dict):
        raise AvgazeError(checkpoint, "a safetensors file", "a corrupt header", fix)
    if not (text := metadata.get(_METADATA_KEY)):
        return None
    if (lineage := parse_json_object(str(text).encode())) is None:
        actual = f"a corrupt header whose value starts with {str(text)[:60]!r}"
        raise AvgazeError(checkpoint, f"JSON under `{_METADATA_KEY}`", actual, fix)
    return validate_document(lineage, EmbeddedLineage, checkpoint, fix)
