"""Rejection of an ingest that drops all gaze of the dataset, or of one of its gaze files."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from avgaze.artifacts.task_cache import TaskResult
from avgaze.core.errors import LINE_BREAK, AvgazeError, format_list
from avgaze.preprocessing.gaze.studies.unusable_files import format_accept_unusable_fix
from avgaze.preprocessing.ingest.plan import IngestPlan
from avgaze.preprocessing.ingest.video_result import VideoResult

# Rows with these outcomes are stored, are represented by another row, or are dropped on purpose.
_ACCOUNTED_OUTCOMES = (
    "kept",
    "dropped_for_another_on_the_same_frame",
    "dropped_duplicate",
    "dropped_unusable_file",
)
_FIX = "correct the file, or the options that say how to read its times and positions"


def require_stored_gaze(plan: IngestPlan, task_results: Sequence[TaskResult[VideoResult]]) -> None:
    """Raise AvgazeError if no gaze was stored for the dataset, or for one of its gaze files."""
    counts_by_file: dict[Path, Counter[str]] = defaultdict(Counter)
    total_counts = Counter[str]()
    for result in (task_result.result for task_result in task_results):
        total_counts.update(result["counts"]["gaze_rows"])
        for index, source in enumerate(plan.gaze.sources.get(result["row"]["video"], ())):
            counts_by_file[source.path].update(
                result["gaze_rows_by_presentation"].get(str(index), {})
            )
    lost_paths = [
        path
        for path, row_counts in counts_by_file.items()
        if not any(map(row_counts.get, _ACCOUNTED_OUTCOMES))
    ]
    if not total_counts["kept"]:
        subject = format_list(lost_paths, 3) if lost_paths else plan.inventory.source.dataset
        raise AvgazeError(subject, "gaze on at least one frame", _format_losses(total_counts), _FIX)
    if lost_paths:
        actual = _format_losses(counts_by_file[lost_paths[0]])
        if lost_paths[1:]:
            names = format_list(path.name for path in lost_paths[1:])
            actual += f";{LINE_BREAK}the same applies to {names}"
        fix = f"{_FIX};{LINE_BREAK}{format_accept_unusable_fix(lost_paths)}"
        raise AvgazeError(
            lost_paths[0], "at least one gaze row of this file on a video frame", actual, fix
        )


def format_drop_reasons(row_counts: Mapping[str, int]) -> list[str]:
    """Return the count of dropped rows for each reason, the most frequent first."""
    return [
        f"{count:,} {reason.removeprefix('dropped_').replace('_', ' ')}"
        for reason, count in Counter(row_counts).most_common()
        if reason.startswith("dropped_")
    ]


def _format_losses(row_counts: Mapping[str, int]) -> str:
    if reasons := format_drop_reasons(row_counts):
        return f"no gaze, because all rows were dropped: {format_list(reasons)}"
    return "no gaze, because no row lies between a video's onset and its end"
