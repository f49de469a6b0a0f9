"""Verifying shards against their manifest, and locking them while a command reads them."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from avgaze.artifacts.manifest import MANIFEST_NAME, read_manifest
from avgaze.artifacts.schemas import FlowManifest, ShardsManifest
from avgaze.artifacts.stage_context import (
    acquire_stage_read_locks,
    format_stage_command,
    format_stage_name,
)
from avgaze.core.errors import AvgazeError
from avgaze.core.workspace import Workspace
from avgaze.filesystem.atomic import detect_corruption
from avgaze.filesystem.change_detection import get_file_signature
from avgaze.filesystem.hashing import hash_file, hash_json
from avgaze.runtime.resources import get_cpu_count

_OutputManifest = ShardsManifest | FlowManifest


@contextmanager
def guard_shards(
    workspace: Workspace, datasets: Iterable[str], *, flow: bool = False
) -> Iterator[None]:
    """Verify the shards of `datasets`, and hold read locks on them for the block.

    With `flow`, their optical flow is included. Hashing is needed because a corrupt JPEG often
    still decodes.
    """
    directories: dict[tuple[str, str], Path] = {}
    for dataset in datasets:
        directories["ingest", dataset] = workspace.get_shard_directory(dataset)
        if flow:
            directories["optical-flow", dataset] = workspace.get_flow_directory(dataset)
    with acquire_stage_read_locks(workspace, *(format_stage_name(*stage) for stage in directories)):
        for stage, directory in directories.items():
            marker_path = workspace.get_verification_marker_path(format_stage_name(*stage))
            schema = ShardsManifest if stage[0] == "ingest" else FlowManifest
            _verify_outputs(directory, schema, marker_path, format_stage_command(*stage))
        yield


def _verify_outputs(
    directory: Path, schema: type[_OutputManifest], marker_path: Path, producer_command: str
) -> None:
    """Raise if a file in `directory` differs from its digest in the manifest.

    `marker_path` records a success, so files are hashed again only after one changes. Missing files
    are left for their reader to report.
    """
    if not (directory / MANIFEST_NAME).exists():
        return
    manifest = read_manifest(directory / MANIFEST_NAME, schema, producer_command=producer_command)
    outputs = manifest["outputs"]
    signatures = {
        name: signature
        for name in outputs
        if "/" not in name and (signature := get_file_signature(directory / name))
    }
    state_digest = hash_json([outputs, signatures]).encode()
    if marker_path.is_file() and marker_path.read_bytes() == state_digest:
        return
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        is_corrupt = list(
            pool.map(lambda name: detect_corruption(directory / name, outputs[name]), signatures)
        )
    if any(is_corrupt):
        corrupt_name = [*signatures][is_corrupt.index(True)]
        expected = f"SHA-256 {outputs[corrupt_name]:.8}, from `outputs` in {MANIFEST_NAME}"
        actual = (
            f"SHA-256 {hash_file(directory / corrupt_name):.8}; the file is modified or corrupt"
        )
        raise AvgazeError(directory / corrupt_name, expected, actual, f"run `{producer_command}`")
    with suppress(OSError):  # A missing or truncated marker only causes rehashing.
        marker_path.parent.mkdir(exist_ok=True)
        marker_path.write_bytes(state_digest)
