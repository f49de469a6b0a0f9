"""The weights stage, which converts a published checkpoint to safetensors with avgaze's keys."""

from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from avgaze.artifacts.manifest import MANIFEST_NAME, write_manifest
from avgaze.artifacts.stage_context import acquire_stage_write_lock, enter_stage, format_stage_name
from avgaze.config.params import Params
from avgaze.core.errors import make_unknown_name_error
from avgaze.core.progress import log_status
from avgaze.core.redaction import redact_url
from avgaze.core.workspace import Workspace, is_url
from avgaze.filesystem.atomic import read_json, write_atomically
from avgaze.filesystem.hashing import hash_file
from avgaze.guards.output_paths import check_stage_outputs
from avgaze.preprocessing.fetch.weights import PUBLISHED_CHECKPOINTS, open_checkpoint_file
from avgaze.runtime.sandboxed_parsers import check_zip_expansion
from avgaze.training.models.weights import WEIGHTS_FILE_NAME, write_weights
from avgaze.training.weights.conversion import convert_checkpoint


def prepare_weights(
    workspace: Workspace,
    params: Params,
    requested_name: str,
    *,
    repin: bool = False,
    only_if_outdated: bool = False,
) -> None:
    """Download or read the checkpoint `requested_name`, and store its converted weights.

    `repin` accepts a download that differs from its pinned digest. With `only_if_outdated`, weights
    that came from the same location are reused.
    """
    name = next((name for name in PUBLISHED_CHECKPOINTS if name == requested_name.lower()), None)
    if not name:
        raise make_unknown_name_error(
            "unknown weights", "checkpoint", requested_name, PUBLISHED_CHECKPOINTS
        )
    output_directory, location = workspace.get_weights_directory(name), params.weights.get(name)
    check_stage_outputs(workspace, [output_directory])
    request = _describe_location(workspace, location or PUBLISHED_CHECKPOINTS[name][0])
    stage = format_stage_name("weights", name)
    # Concurrent training runs wait for the first of them to prepare the weights.
    with acquire_stage_write_lock(workspace, stage, wait=only_if_outdated):
        can_reuse = only_if_outdated and (output_directory / MANIFEST_NAME).exists()
        if (
            can_reuse
            and request.items() <= read_json(output_directory / MANIFEST_NAME)["origin"].items()
        ):
            return
        with (
            enter_stage(workspace, stage),
            open_checkpoint_file(workspace, name, location, repin=repin) as (path, display_name),
            write_atomically(output_directory) as temporary_directory,
        ):
            with suppress(BadZipFile):  # `convert_checkpoint` reports this error.
                check_zip_expansion(display_name, path)
            weights, metadata = convert_checkpoint(name, path, display_name)
            origin = metadata | request | {"checkpoint_sha256": hash_file(path)}
            write_weights(weights, temporary_directory)
            outputs = {WEIGHTS_FILE_NAME: hash_file(temporary_directory / WEIGHTS_FILE_NAME)}
            write_manifest(
                temporary_directory / MANIFEST_NAME, "weights", origin=origin, outputs=outputs
            )
    log_status(f"weights {name}: {len(weights)} tensors of {metadata['name']} from {display_name}")


def _describe_location(workspace: Workspace, location: str) -> dict[str, Any]:
    """Describe `location` for run manifests, without credentials, query or local directory."""
    if is_url(location):
        return {"url": redact_url(location)}
    path = workspace.root / Path(location).expanduser()
    return {"file": path.name} | ({"file_sha256": hash_file(path)} if path.is_file() else {})
