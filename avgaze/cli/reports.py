"""The `table`, `report` and `cite` commands."""

import os
from pathlib import Path
from typing import Annotated

import typer

from avgaze.cli.options import open_workspace
from avgaze.core.workspace import REPORT_OUTPUTS, TABLE_SUFFIXES

commands = typer.Typer()


@commands.command()
def table(
    name: Annotated[str, typer.Argument(metavar="TABLE", help="A table's name in params.yaml.")],
) -> None:
    """Write a table of scores as Markdown, CSV and LaTeX."""
    from avgaze.core.errors import make_unknown_name_error
    from avgaze.guards.output_paths import check_stage_outputs
    from avgaze.reports.tables.stage import write_table

    workspace, params = open_workspace()
    if name not in params.tables:
        raise make_unknown_name_error("params.yaml", "table", name, params.tables)
    check_stage_outputs(
        workspace, [workspace.get_table_path(name, suffix) for suffix in TABLE_SUFFIXES]
    )
    print(write_table(workspace, name, params.tables[name], params.experiments), end="")


@commands.command()
def report() -> None:
    """Write reports/index.html, with BibTeX, OpenLineage and Croissant files beside it."""
    from avgaze.core.progress import log_status
    from avgaze.guards.output_paths import check_stage_outputs
    from avgaze.reports.report import write_report

    workspace, params = open_workspace()
    check_stage_outputs(workspace, map(workspace.get_report_path, REPORT_OUTPUTS))
    for warning in write_report(workspace, params):
        log_status(warning)
    print(f"Wrote {os.path.relpath(workspace.get_report_path('index.html'))}")


@commands.command()
def cite(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="Any path that `avgaze lineage` takes.")
    ],
) -> None:
    """Print BibTeX for the datasets, models, weights and protocols that a result uses."""
    from avgaze.core.progress import log_status
    from avgaze.lineage.target_resolution import resolve_target
    from avgaze.reports.exports.citations import (
        collect_citations,
        iter_published_sources,
        render_bibtex,
    )

    target = resolve_target(path)
    datasets = target.graph.get_children(target.node) if target.node.kind == "source" else []
    workspace, graph = (
        target.builder.workspace,
        target.graph.select_ancestors(target.node, *datasets),
    )
    published = iter_published_sources(workspace, graph) if workspace else ()
    if not (citations := collect_citations(graph, published)):
        log_status(f"Nothing to cite: no dataset of {path} has a `citation` in its declaration.")
    print(render_bibtex(citations), end="")
