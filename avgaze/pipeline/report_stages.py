"""Definitions of the quality, table and report stages."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from avgaze.artifacts.stage_context import format_stage_name
from avgaze.config.declaration_loader import list_declaration_chain
from avgaze.core.run_id import RunId
from avgaze.core.workspace import PACKAGE_DIRECTORY, REPORT_OUTPUTS, TABLE_SUFFIXES
from avgaze.pipeline.experiment_stages import list_result_files
from avgaze.pipeline.stage_builder import StageBuilder, StageDefinition

_REPORTS_PACKAGE = PACKAGE_DIRECTORY / "reports"


def build_report_stages(builder: StageBuilder) -> Iterator[tuple[str, StageDefinition]]:
    """Yield the name and the definition of each quality and table stage, then of the report."""
    yield from (_build_quality_stage(builder, dataset) for dataset in builder.params.datasets)
    yield from (_build_table_stage(builder, name) for name in builder.params.tables)
    yield _build_report_stage(builder)


def _build_quality_stage(builder: StageBuilder, dataset: str) -> tuple[str, StageDefinition]:
    """Build `quality-<dataset>`. The name `check-<dataset>` could collide with `check-settings`."""
    output_path = builder.workspace.get_quality_path(dataset)
    name, stage = builder.build_stage(
        ("quality", dataset),
        inputs=[builder.workspace.get_shard_directory(dataset)],
        modules=["avgaze.preprocessing.quality"],
        params=[],
        outs=[output_path],
    )
    command = f"avgaze check {dataset} --out {builder.format_path(output_path)}"
    return name, stage | {"cmd": command, "outs": stage["outs"][:1]}  # Without the provenance.


def _iter_result_files(builder: StageBuilder, experiments: Iterable[str]) -> Iterator[Path]:
    for name in experiments:
        for run in builder.params.list_runs(name):
            training_run = builder.params.experiments[name].get_training_run(run)
            yield builder.workspace.get_run_directory(training_run) / "manifest.json"
            yield from list_result_files(builder, run)


def _build_table_stage(builder: StageBuilder, name: str) -> tuple[str, StageDefinition]:
    results = _iter_result_files(builder, builder.params.tables[name].experiments)
    return builder.build_stage(
        ("table", name),
        inputs=list(results),
        package_data=[_REPORTS_PACKAGE / "tables/published.csv"],
        modules=["avgaze.reports.tables.stage"],
        params=[f"tables.{name}"],
        outs=[builder.workspace.get_table_path(name, suffix) for suffix in TABLE_SUFFIXES],
    )


def _build_report_stage(builder: StageBuilder) -> tuple[str, StageDefinition]:
    package_data = (
        _REPORTS_PACKAGE / name
        for name in ("tables/published.csv", "exports/references.yaml", "page/templates")
    )
    workspace = builder.workspace
    return builder.build_stage(
        ("report",),
        inputs=[
            workspace.settings_check_path,
            workspace.params_path,
            *_iter_report_inputs(builder),
        ],
        package_data=package_data,
        modules=["avgaze.reports.report"],
        params=[],
        outs=list(map(workspace.get_report_path, REPORT_OUTPUTS)),
        omits_restricted_frames=True,
    )


def _iter_report_inputs(builder: StageBuilder) -> Iterator[Path]:
    """Yield the files that the report reads, including provenance for its dates and revisions."""
    workspace, params = builder.workspace, builder.params

    def add_provenance(path: Path, verb: str, subject: str | RunId) -> list[Path]:
        return [path, workspace.get_provenance_path(format_stage_name(verb, subject))]

    for name in params.datasets:
        yield from list_declaration_chain(workspace, name)
        yield from (
            workspace.get_quality_path(name),
            *add_provenance(workspace.get_shard_directory(name), "ingest", name),
        )
    yield from _iter_result_files(builder, params.experiments)
    for name, experiment in params.experiments.items():
        if experiment.model.needs_flow:
            for dataset in experiment.training_datasets + experiment.scored_datasets:
                manifest_path = workspace.get_flow_directory(dataset) / "manifest.json"
                yield from add_provenance(manifest_path, "optical-flow", dataset)
        for weights in experiment.model.published_weights:
            yield from add_provenance(
                workspace.get_weights_directory(weights) / "manifest.json", "weights", weights
            )
        for run in params.list_runs(name):
            run_directory = workspace.get_run_directory(run)
            yield from add_provenance(run_directory / "extremes.parquet", "evaluate", run)
            if not experiment.runs_of:
                yield from add_provenance(run_directory / "history.csv", "train", run)
    for name in params.tables:
        yield from add_provenance(workspace.get_table_path(name, ".json"), "table", name)
