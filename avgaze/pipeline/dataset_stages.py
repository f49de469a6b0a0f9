"""Definitions of the fetch, ingest and optical-flow stages of a dataset."""

from collections.abc import Iterator

from avgaze.config.declaration_loader import list_declaration_chain, load_declaration
from avgaze.pipeline.stage_builder import StageBuilder, StageDefinition


def build_dataset_stages(
    builder: StageBuilder, dataset: str
) -> Iterator[tuple[str, StageDefinition]]:
    """Yield the name and the definition of each stage that prepares `dataset`."""
    workspace = builder.workspace
    declaration = load_declaration(workspace, dataset)
    variants = [load_declaration(workspace, dataset, name) for name in declaration.variants]
    variants = variants or [declaration]
    declaration_files = list_declaration_chain(workspace, dataset)
    source_paths = []
    if declaration.is_user_dataset:
        # Each path is listed, because DVC does not follow directory links inside a dependency.
        source_paths = [
            workspace.get_raw_directory(declaration.source) / name
            for name in declaration.source_paths
        ]
    custom_readers = [
        workspace.root / v.gaze.custom_reader[0] for v in variants if v.gaze.custom_reader
    ]
    yield builder.build_stage(
        ("fetch", dataset),
        inputs=[workspace.settings_check_path, *declaration_files, *source_paths],
        modules=["avgaze.preprocessing.fetch.stage"],
        params=[f"datasets.{dataset}.{key}" for key in ("videos", "variant")],
        outs=[workspace.get_receipt_path(dataset)],
        git_tracked_outs=[workspace.get_pins_path(dataset)]
        if any(d.downloads for d in variants)
        else [],
    )
    yield builder.build_stage(
        ("ingest", dataset),
        inputs=[workspace.get_receipt_path(dataset), *declaration_files, *custom_readers],
        modules=["avgaze.preprocessing.ingest.stage"],
        params=[f"datasets.{dataset}"],
        outs=[workspace.get_shard_directory(dataset)],
        # A run-cache hit would not report removed observers or delete their cached results.
        uses_run_cache=not declaration.has_private_paths,
    )
    experiments = builder.params.experiments.values()
    if any(
        e.model.needs_flow and dataset in e.training_datasets + e.scored_datasets
        for e in experiments
    ):
        yield builder.build_stage(
            ("optical-flow", dataset),
            inputs=[workspace.get_shard_directory(dataset)],
            modules=["avgaze.preprocessing.optical_flow.stage"],
            params=["optical_flow"],
            outs=[workspace.get_flow_directory(dataset)],
        )
