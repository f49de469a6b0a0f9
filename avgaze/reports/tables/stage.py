"""The table stage, which writes one table of scores in each format."""

from collections.abc import Mapping

from avgaze.artifacts.manifest import EVALUATION_NAME, write_manifest
from avgaze.artifacts.schemas import TableManifest
from avgaze.artifacts.stage_context import acquire_stage_read_locks, enter_stage, format_stage_name
from avgaze.config.experiment import ExperimentSettings
from avgaze.config.table import TableSettings
from avgaze.core.workspace import Workspace
from avgaze.filesystem.atomic import write_group_atomically, write_text
from avgaze.filesystem.csv_files import format_csv
from avgaze.filesystem.hashing import hash_file
from avgaze.reports.tables.results import ExperimentResults
from avgaze.reports.tables.score_table import CSV_COLUMNS, ScoreTable
from avgaze.reports.tables.typesetting import render_latex, render_markdown


def write_table(
    workspace: Workspace,
    name: str,
    settings: TableSettings,
    experiments: Mapping[str, ExperimentSettings],
) -> str:
    """Write the table `name` as Markdown, CSV and LaTeX, and return the Markdown."""
    selected = {key: experiments[key] for key in settings.experiments}
    runs = [run for key in selected for run in selected[key].list_runs(key)]
    with (
        enter_stage(workspace, format_stage_name("table", name)),
        acquire_stage_read_locks(workspace, *(format_stage_name("evaluate", run) for run in runs)),
        write_group_atomically(workspace.get_table_path(name, ".json")) as temporary_directory,
    ):
        results = {key: ExperimentResults(workspace, key, selected[key]) for key in selected}
        table = ScoreTable(settings, results)
        title = (settings.title or name) + (" (simulated data)" if table.simulated else "")
        grids = [grid for grid in table.iter_grids() if any(grid.iter_blocks())]
        notes = list(table.iter_notes())
        markdown = render_markdown(title, grids, notes)
        files = {
            f"{name}.md": markdown,
            f"{name}.csv": format_csv(CSV_COLUMNS, table.records),
            f"{name}.tex": render_latex(title, grids, notes),
        }
        for file_name, content in files.items():
            write_text(temporary_directory / file_name, content)
        evaluation_paths = (workspace.get_run_directory(run) / EVALUATION_NAME for run in runs)
        manifest: TableManifest = {
            "kind": "table",
            "table": name,
            "simulated": table.simulated,
            "settings": settings.model_dump(),
            "notes": notes,
            "inputs": {
                path.relative_to(workspace.root).as_posix(): hash_file(path)
                for path in evaluation_paths
            },
            "outputs": {
                file_name: hash_file(temporary_directory / file_name) for file_name in files
            },
        }
        write_manifest(temporary_directory / f"{name}.json", **manifest)
    return markdown
