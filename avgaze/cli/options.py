"""Arguments and workspace lookup that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from avgaze.core.errors import AvgazeError
from avgaze.core.workspace import Workspace

if TYPE_CHECKING:
    from avgaze.config.params import Params

DatasetArgument = Annotated[
    str, typer.Argument(metavar="DATASET", help="A name that `avgaze datasets` lists.")
]
ExperimentArgument = Annotated[
    str, typer.Argument(metavar="EXPERIMENT", help="An experiment's name in params.yaml.")
]
FoldOption = Annotated[int, typer.Option(metavar="K", help="The fold, from 1.")]
SeedOption = Annotated[
    int | None, typer.Option(metavar="S", help="One of the experiment's `seeds`.")
]
RepinOption = Annotated[
    bool, typer.Option("--repin", help="Accept files that differ from their pinned digests.")
]
VideosOption = Annotated[
    str | None,
    typer.Option(metavar="A,B", help="Use these videos instead of those in params.yaml."),
]
WorkersOption = Annotated[
    int | None,
    typer.Option(
        min=1,
        envvar="AVGAZE_WORKERS",
        help="The number of parallel tasks. Default: the number of usable cores.",
    ),
]


def split_names(options: Sequence[str] | None) -> list[str]:
    """Return the names in `options`, each of which is a comma-separated list."""
    return [name for text in options or () for name in map(str.strip, text.split(",")) if name]


def get_shard_directory(workspace: Workspace, dataset: str) -> Path:
    """Return the shard directory of `dataset`, or raise `AvgazeError` if the name is unknown."""
    from avgaze.config.declaration_loader import load_declaration

    if not workspace.get_shard_directory(dataset).exists():
        load_declaration(workspace, dataset)  # Raises for an unknown name.
    return workspace.get_shard_directory(dataset)


def find_workspace(*, needs_dvc_lock: bool = False) -> Workspace:
    """Return the current workspace. A corrupt dvc.lock only warns unless `needs_dvc_lock`."""
    from avgaze.artifacts.dvc_files import check_lock_file
    from avgaze.core.progress import log_status

    workspace = Workspace.find_current()
    try:
        check_lock_file(workspace.root / "dvc.lock")
    except AvgazeError as error:
        if needs_dvc_lock:
            raise
        log_status(f"warning: {error}")
    return workspace


def open_workspace() -> tuple[Workspace, "Params"]:
    """Return the current workspace and its validated params.yaml."""
    from avgaze.config.params import load_params

    workspace = find_workspace()
    return workspace, load_params(workspace)
