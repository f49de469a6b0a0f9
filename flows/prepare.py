"""The flow that prepares several datasets in parallel."""

import threading
from pathlib import Path

from avgaze.artifacts.stage_context import acquire_stage_read_locks, format_stage_name
from avgaze.config.declaration_loader import load_declaration
from avgaze.core.errors import AvgazeError
from avgaze.core.progress import ProgressCallback, log_status
from avgaze.flows.artifacts import create_text_artifact
from avgaze.flows.definition import define_flow
from avgaze.flows.ingest import ingest
from avgaze.flows.optical_flow import optical_flow
from avgaze.flows.parameters import NameList, WorkerCount, load_dataset_settings, resolve_workspace
from avgaze.flows.ray_cluster import RayCluster
from avgaze.flows.task_executor import PrefectExecutor, share_thread_pool
from avgaze.preprocessing.fetch.dataset import check_disk_for_downloads
from avgaze.preprocessing.quality import check_dataset
from avgaze.preprocessing.sources.source import Source
from avgaze.runtime.resources import get_cpu_count

BENCHMARK_DATASETS = ["avad", "coutrot1", "coutrot2", "diem", "etmd", "summe"]


@define_flow("prepare")
def prepare(
    datasets: NameList = BENCHMARK_DATASETS,
    *,
    workspace: Path | None = None,
    with_optical_flow: bool = True,
    workers: WorkerCount | None = None,
) -> dict[str, Path]:
    """Fetch, ingest and check datasets in parallel. Return each dataset's shard directory.

    If one dataset fails, the others still finish.

    Args:
        datasets: Names that `avgaze datasets` lists. The default is the six benchmark datasets.
        workspace: The workspace's directory. The default is the current one.
        with_optical_flow: Also write optical-flow shards.
        workers: The number of videos to decode at once, over all datasets. The default is the
            number of usable cores.
    """
    paths, worker_count = resolve_workspace(workspace), workers or get_cpu_count()
    sizes = dict.fromkeys(datasets, 1)
    # A mistyped name fails before any download.
    downloading = [dataset for dataset in sizes if load_declaration(paths, dataset).downloads]
    variants = {name: load_dataset_settings(paths, name, None).variant for name in downloading}
    check_disk_for_downloads([Source.from_workspace(paths, *item) for item in variants.items()])
    RayCluster.from_environment(paths)  # Connects to Ray before the threads start.
    check_lock = threading.Lock()  # Each check already uses `worker_count` threads.

    def prepare_dataset(dataset: str, _advance: ProgressCallback) -> Path:
        try:
            shard_directory = ingest(dataset, workspace=paths.root, workers=worker_count)
            with check_lock, acquire_stage_read_locks(paths, format_stage_name("ingest", dataset)):
                text = check_dataset(shard_directory, workers=worker_count).format_text(
                    tables=False
                )
            log_status(text)
            create_text_artifact("check", dataset, text)
            if with_optical_flow:
                optical_flow(dataset, workspace=paths.root, workers=worker_count)
        except (AvgazeError, OSError) as error:
            if len(sizes) > 1:  # Only one error is raised, and not until all datasets end.
                log_status(f"prepare {dataset} failed: {error}")
            raise
        return shard_directory

    # The tasks of the subflows have their own retries.
    executor = PrefectExecutor(len(sizes), is_cpu_bound=False, retries=0)
    with share_thread_pool(worker_count):
        return dict(zip(sizes, executor("prepare", prepare_dataset, sizes), strict=True))
