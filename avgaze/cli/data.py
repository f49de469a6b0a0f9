"""Commands that list, fetch and preprocess datasets."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from avgaze.cli.options import (
    DatasetArgument,
    RepinOption,
    VideosOption,
    WorkersOption,
    open_workspace,
    split_names,
)
from avgaze.core.errors import AvgazeError
from avgaze.core.workspace import Workspace

commands = typer.Typer()


@commands.command()
def datasets(
    dataset: Annotated[
        str | None, typer.Argument(metavar="[DATASET]", help="Show this dataset's details.")
    ] = None,
) -> None:
    """List datasets with state, size, terms and citation."""
    from avgaze.reports.catalog.dataset_pages import render_dataset_page
    from avgaze.reports.catalog.listing import describe_datasets

    workspace = Workspace.find_nearest(Path.cwd()) or Workspace(Path.cwd())
    print(
        render_dataset_page(workspace, dataset).rstrip()
        if dataset
        else describe_datasets(workspace)
    )


@commands.command()
def fetch(
    dataset: DatasetArgument,
    videos: VideosOption = None,
    workers: WorkersOption = None,
    repin: RepinOption = False,
) -> None:
    """Download and verify a dataset's files."""
    root, selected = _check_arguments([dataset]), _parse_videos(videos)
    from avgaze.flows.fetch import fetch

    fetch(dataset, workspace=root, videos=selected, repin=repin, workers=workers)


@commands.command()
def ingest(
    dataset: DatasetArgument, videos: VideosOption = None, workers: WorkersOption = None
) -> None:
    """Fetch a dataset if necessary, then write its shards."""
    root, selected = _check_arguments([dataset]), _parse_videos(videos)
    from avgaze.flows.ingest import ingest

    ingest(dataset, workspace=root, videos=selected, workers=workers)


@commands.command()
def optical_flow(dataset: DatasetArgument, workers: WorkersOption = None) -> None:
    """Write optical-flow shards for an ingested dataset."""
    root = _check_arguments([dataset])
    from avgaze.flows.optical_flow import optical_flow

    optical_flow(dataset, workspace=root, workers=workers)


@commands.command()
def prepare(
    datasets: Annotated[
        list[str] | None,
        typer.Argument(metavar="[DATASET]...", help="Default: the six benchmark datasets."),
    ] = None,
    with_optical_flow: Annotated[
        bool, typer.Option("--optical-flow/--no-optical-flow", help="Also write optical flow.")
    ] = True,
    workers: WorkersOption = None,
) -> None:
    """Fetch, ingest and check several datasets in parallel."""
    names = split_names(datasets)
    root = _check_arguments(names)
    from avgaze.flows.prepare import BENCHMARK_DATASETS, prepare

    names = names or BENCHMARK_DATASETS
    prepare(names, workspace=root, with_optical_flow=with_optical_flow, workers=workers)


def _check_arguments(datasets: Sequence[str]) -> Path:
    """Validate `datasets` before the slow import of Prefect. Return the workspace's root."""
    from avgaze.config.declaration_loader import load_declaration

    workspace, _ = open_workspace()
    for dataset in datasets:
        load_declaration(workspace, dataset)
    return workspace.root


def _parse_videos(option: str | None) -> list[str] | None:
    if option is None:
        return None
    if not (names := split_names([option])):
        expected = "video names separated by commas"
        raise AvgazeError("--videos", expected, repr(option), "pass at least one name")
    return names
