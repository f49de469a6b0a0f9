"""The flow that downloads a dataset's files."""

from pathlib import Path

from avgaze.flows.definition import define_flow
from avgaze.flows.parameters import NameList, WorkerCount, load_dataset_settings, resolve_workspace
from avgaze.flows.task_executor import PrefectExecutor
from avgaze.preprocessing.fetch.stage import run_fetch_stage
from avgaze.preprocessing.sources.source import Source
from avgaze.runtime.resources import get_cpu_count


@define_flow("fetch", run_name="{dataset}")
def fetch(
    dataset: str,
    *,
    workspace: Path | None = None,
    videos: NameList | None = None,
    repin: bool = False,
    workers: WorkerCount | None = None,
) -> Path:
    """Download, find or simulate a dataset's files and verify them. Return the receipt's path.

    Args:
        dataset: A name that `avgaze datasets` lists.
        workspace: The workspace's directory. The default is the current one.
        videos: Only these videos, instead of those that params.yaml selects.
        repin: Accept files that differ from their pinned digests.
        workers: The number of parallel tasks. The default is the number of usable cores.
    """
    paths = resolve_workspace(workspace)
    settings = load_dataset_settings(paths, dataset, videos)
    source = Source.from_workspace(paths, dataset, settings.variant)
    run_fetch_stage(source, settings.videos, create_fetch_executor(workers), repin=repin)
    return paths.get_receipt_path(dataset)


def create_fetch_executor(workers: int | None) -> PrefectExecutor:
    """Return an executor of local threads, because Ray nodes often have no internet access."""
    return PrefectExecutor(workers or get_cpu_count(), is_cpu_bound=False)
