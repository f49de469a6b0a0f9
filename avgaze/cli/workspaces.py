"""The `init`, `use` and `sync` commands."""

from pathlib import Path
from typing import Annotated

import typer

from avgaze.cli.options import find_workspace

commands = typer.Typer()
_PRESET_HELP = "demo, small, paper-av or paper-two-stream."


@commands.command()
def init(
    directory: Annotated[Path, typer.Argument(metavar="DIR")],
    preset: Annotated[str, typer.Option(help=_PRESET_HELP)] = "demo",
) -> None:
    """Create a workspace that is ready for `dvc repro`."""
    from avgaze.guards.output_paths import check_outputs
    from avgaze.workspace_ops.initialization import init_workspace

    check_outputs(directory, command="init")
    committed = init_workspace(directory, preset)
    print(f"Created a workspace in {directory}. Run `dvc repro` there.")
    if not committed:
        print("git could not create the commit that `dvc exp run` needs. Run `git commit` there.")


@commands.command()
def use(preset: Annotated[str, typer.Argument(metavar="PRESET", help=_PRESET_HELP)]) -> None:
    """Set params.yaml to a preset, keeping your edits."""
    from avgaze.pipeline import sync as pipeline
    from avgaze.workspace_ops.presets import apply_preset

    workspace = find_workspace(needs_dvc_lock=True)
    with pipeline.edit_settings(workspace):
        messages = apply_preset(workspace, preset)
        pipeline.sync_pipeline(workspace)
    print(*messages, f"Using {preset}. Run `dvc repro`.", sep="\n")


@commands.command()
def sync(
    check: Annotated[
        bool, typer.Option("--check", help="Do not update dvc.yaml; fail if it is outdated.")
    ] = False,
) -> None:
    """Update dvc.yaml from params.yaml."""
    from avgaze.pipeline import sync as pipeline

    workspace, changes = find_workspace(needs_dvc_lock=True), []
    if check:
        pipeline.check_pipeline(workspace)
    else:
        changes = pipeline.sync_pipeline(workspace)
    lines = changes or ["dvc.yaml is up to date."]
    print(*lines, *pipeline.describe_missing_sources(workspace), sep="\n")
