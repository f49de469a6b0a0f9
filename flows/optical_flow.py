"""The flow that computes optical flow from a dataset's shards."""

from pathlib import Path

from avgaze.config.declaration_loader import load_declaration
from avgaze.config.params import load_params
from avgaze.flows.artifacts import publish_summary
from avgaze.flows.definition import define_flow
from avgaze.flows.parameters import WorkerCount, resolve_workspace
from avgaze.flows.ray_cluster import RayCluster
from avgaze.flows.task_executor import PrefectExecutor
from avgaze.guards.output_paths import check_stage_outputs
from avgaze.guards.shard_integrity import guard_shards
from avgaze.preprocessing.optical_flow.stage import run_optical_flow_stage
from avgaze.runtime.resources import get_cpu_count


@define_flow("optical-flow", run_name="{dataset}")
def optical_flow(
    dataset: str, *, workspace: Path | None = None, workers: WorkerCount | None = None
) -> Path:
    """Write optical-flow shards for an ingested dataset. Return their directory.

    Args:
        dataset: A name that `avgaze datasets` lists.
        workspace: The workspace's directory. The default is the current one.
        workers: The number of parallel tasks. The default is the number of usable cores.
    """
    paths = resolve_workspace(workspace)
    settings = load_params(paths).optical_flow
    load_declaration(paths, dataset)
    check_stage_outputs(paths, [paths.get_flow_directory(dataset)])
    cluster = RayCluster.from_environment(paths, run_optical_flow_stage.__module__)
    with guard_shards(paths, [dataset]):
        executor = PrefectExecutor(workers or get_cpu_count(), cluster)
        summary = run_optical_flow_stage(paths, dataset, settings, executor)
    publish_summary("optical-flow", dataset, summary)
    return paths.get_flow_directory(dataset)
