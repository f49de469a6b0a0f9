"""The optical-flow stage: from a dataset's shards to flow shards."""

from avgaze.artifacts.stage_context import enter_stage, format_stage_name
from avgaze.artifacts.task_cache import TaskCache, TaskResult, describe_reuse
from avgaze.config.optical_flow import FlowSettings
from avgaze.core.executor import TaskExecutor
from avgaze.core.progress import ProgressCallback
from avgaze.core.workspace import Workspace
from avgaze.preprocessing.optical_flow.shards import (
    FlowResult,
    compute_chunk_flow,
    compute_video_flow,
    list_pending_chunks,
    publish_flow,
)
from avgaze.preprocessing.shards.reader import StoredDataset


def run_optical_flow_stage(
    workspace: Workspace, dataset: str, settings: FlowSettings, executor: TaskExecutor
) -> list[str]:
    """Write the flow shards of `dataset`, and return the lines of a summary."""
    stored_dataset = StoredDataset(workspace.get_shard_directory(dataset))
    stage = format_stage_name("optical-flow", dataset)
    cache = TaskCache.from_stage(workspace, stage)

    def compute_video(video: str, _advance: ProgressCallback) -> TaskResult[FlowResult]:
        return compute_video_flow(stored_dataset, video, settings, cache)

    with enter_stage(workspace, stage):
        chunks = {
            f"{video} {frames[0]}-{frames[-1]}": (video, frames)
            for video, frames in list_pending_chunks(stored_dataset, settings, cache)
        }

        def compute_chunk(name: str, _advance: ProgressCallback) -> None:
            compute_chunk_flow(stored_dataset, *chunks[name], settings, cache)

        chunk_sizes = {name: len(frames) for name, (_, frames) in chunks.items()}
        executor(f"optical-flow {dataset}", compute_chunk, chunk_sizes)
        frame_counts = {name: video.n_frames for name, video in stored_dataset.videos.items()}
        task_results = executor(f"write-shards {dataset}", compute_video, frame_counts)
        summary = publish_flow(
            stored_dataset, settings, task_results, workspace.get_flow_directory(dataset)
        )
        cache.remove_all_except(task_results)
    return [f"optical-flow {dataset}: {line}" for line in (summary, *describe_reuse(task_results))]
