"""Resolution of a flow's parameters to a workspace and dataset settings."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from avgaze.config.dataset import DatasetSettings
from avgaze.config.declaration_loader import load_declaration
from avgaze.config.params import load_params
from avgaze.core.errors import AvgazeError
from avgaze.core.workspace import Workspace
from avgaze.guards.output_paths import check_stage_outputs
from avgaze.pipeline.transaction import delete_abandoned_backups

NameList = Annotated[list[str], Field(min_length=1)]
WorkerCount = Annotated[int, Field(ge=1)]


def resolve_workspace(directory: str | os.PathLike[str] | None) -> Workspace:
    """Return the workspace at or above `directory`, which defaults to the current one."""
    path = Path(os.path.normpath(Path(directory).expanduser().absolute())) if directory else None
    if path and not path.is_dir():  # Otherwise a workspace above it would be used.
        raise AvgazeError("workspace", "an existing directory", str(path), "correct the path")
    workspace = Workspace.find_current(path)
    delete_abandoned_backups(workspace)
    return workspace


def load_dataset_settings(
    workspace: Workspace, dataset: str, videos: Sequence[str] | None
) -> DatasetSettings:
    """Return the dataset's entry in params.yaml. `videos` replaces its list of videos."""
    settings = load_params(workspace).datasets.get(dataset, DatasetSettings())
    load_declaration(workspace, dataset)
    check_stage_outputs(
        workspace, [workspace.get_receipt_path(dataset), workspace.get_shard_directory(dataset)]
    )
    return settings.model_copy(update={"videos": tuple(videos)} if videos else {})
