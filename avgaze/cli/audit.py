"""The `lineage` and `verify` commands."""

import gc
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from avgaze.cli.options import WorkersOption
from avgaze.core.workspace import Workspace

commands = typer.Typer()


class LineageFormat(StrEnum):
    """Output format of `avgaze lineage`."""

    text = "text"
    json = "json"
    mermaid = "mermaid"


@commands.command()
def lineage(
    path: Annotated[
        Path,
        typer.Argument(metavar="PATH", help="A table, score, checkpoint, shard or source file."),
    ],
    forward: Annotated[
        bool,
        typer.Option(
            "--forward", help="Show what was derived from PATH. Default for a source file."
        ),
    ] = False,
    row: Annotated[
        str | None, typer.Option(metavar="LABEL", help="Only this row or experiment of a table.")
    ] = None,
    video: Annotated[
        str | None, typer.Option(metavar="NAME", help="Trace one video: NAME or DATASET/NAME.")
    ] = None,
    frame: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Trace one frame of --video, from 0.")
    ] = None,
    output_format: Annotated[
        LineageFormat,
        typer.Option(
            "--format",
            case_sensitive=False,
            help="The output format. Only text shows observers' names.",
        ),
    ] = LineageFormat.text,
) -> None:
    """Trace a result back to its source files, or a source file forward to its results."""
    from avgaze.lineage.rendering import render_json, render_mermaid, render_tree
    from avgaze.lineage.target_resolution import resolve_target
    from avgaze.lineage.trace import trace_lineage

    target = resolve_target(path, show_real_names=output_format == LineageFormat.text)
    forward = (forward and row is None) or target.node.kind == "source"
    graph, root = trace_lineage(target, forward=forward, row=row, video=video, frame=frame)
    if output_format == LineageFormat.text:
        print(render_tree(graph, root, forward=forward), end="")
    elif output_format == LineageFormat.json:
        print(render_json(graph, root), end="")
    else:
        print(render_mermaid(graph), end="")


@commands.command()
def verify(
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    workers: WorkersOption = None,
) -> None:
    """Hash every file again, and check that each result matches its inputs."""
    gc.disable()  # The imports and the YAML parser create many objects but little garbage.
    from avgaze.verification.verify import verify_workspace

    result = verify_workspace(Workspace.find_current(), workers=workers)
    print(result.to_json() if as_json else result.to_text())
    if result.faults:
        raise typer.Exit(1)
