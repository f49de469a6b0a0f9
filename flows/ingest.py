"""The flow that turns a dataset's videos and gaze into shards."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from avgaze.config.dataset import DatasetSettings, SplitSettings
from avgaze.flows.artifacts import publish_summary
from avgaze.flows.definition import define_flow
from avgaze.flows.fetch import create_fetch_executor, fetch
from avgaze.flows.parameters import NameList, WorkerCount, load_dataset_settings, resolve_workspace
from avgaze.flows.ray_cluster import RayCluster
from avgaze.flows.task_executor import PrefectExecutor
from avgaze.preprocessing.fetch.stage import run_fetch_stage
from avgaze.preprocessing.gaze.schema import SharedGaze
from avgaze.preprocessing.ingest.stage import run_ingest_stage
from avgaze.preprocessing.sources.inventory import SourceInventory
from avgaze.preprocessing.sources.source import Source
from avgaze.runtime.resources import get_cpu_count


@define_flow("ingest", run_name="{dataset}")
def ingest(
    dataset: str,
    *,
    workspace: Path | None = None,
    videos: NameList | None = None,
    split: SplitSettings | None = None,
    workers: WorkerCount | None = None,
) -> Path:
    """Fetch a dataset if necessary, then write its shards. Return their directory.

    Args:
        dataset: A name that `avgaze datasets` lists.
        workspace: The workspace's directory. The default is the current one.
        videos: Only these videos, instead of those that params.yaml selects.
        split: The folds, instead of the dataset's `split` in params.yaml.
        workers: The number of parallel tasks. The default is the number of usable cores.
    """
    paths, workers = resolve_workspace(workspace), workers or get_cpu_count()
    settings = load_dataset_settings(paths, dataset, videos)
    settings = settings.model_copy(update={"split": split} if split else {})
    source = Source.from_workspace(paths, dataset, settings.variant)
    run_fetch = partial(fetch, dataset, workspace=paths.root, videos=videos, workers=workers)
    return _ingest_source(source, settings, workers, run_fetch)


def ingest_inventory(
    inventory: SourceInventory, gaze: SharedGaze | None, settings: DatasetSettings, workers: int
) -> Path:
    """Run the ingest flow on a source that is already listed, and whose `gaze` is already read.

    The subflows are closures, because a Prefect server stores the parameters of a flow.
    """
    source = inventory.source

    @define_flow("fetch", run_name="{dataset}")
    def run_fetch(dataset: str) -> None:
        executor = create_fetch_executor(workers)
        run_fetch_stage(source, settings.videos, executor, inventory=inventory)

    @define_flow("ingest", run_name="{dataset}")
    def run_ingest(dataset: str) -> Path:
        return _ingest_source(
            source, settings, workers, partial(run_fetch, dataset), inventory, gaze
        )

    return run_ingest(source.dataset)


def _ingest_source(
    source: Source,
    settings: DatasetSettings,
    workers: int,
    run_fetch: Callable[[], object],
    inventory: SourceInventory | None = None,
    gaze: SharedGaze | None = None,
) -> Path:
    cluster = RayCluster.from_environment(source.workspace, run_ingest_stage.__module__)
    summary = run_ingest_stage(
        source,
        settings,
        PrefectExecutor(workers, cluster),
        workers=workers,
        fetch=run_fetch,
        fetch_executor=create_fetch_executor(workers),
        inventory=inventory,
        gaze=gaze,
    )
    publish_summary("ingest", source.dataset, summary)
    return source.workspace.get_shard_directory(source.dataset)
