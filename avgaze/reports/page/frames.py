"""Each experiment's best and worst test frames."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow.parquet as pq

from avgaze.artifacts.manifest import is_output_intact
from avgaze.artifacts.stage_context import format_stage_command
from avgaze.core.workspace import Workspace
from avgaze.reports.tables.results import ExperimentResults

EXTREMES_NAME = "extremes.parquet"
_MAX_FRAMES_PER_KIND = 3

ExtremeFrameRow = dict[str, Any]  # A row of extremes.parquet.


@dataclass(frozen=True)
class ExtremeFramesView:
    """One experiment's frames, under the keys "best" and "worst" of `by_kind`."""

    experiment: str
    simulated: bool
    is_network: bool
    by_kind: dict[str, list[ExtremeFrameRow]]
    restricted_datasets: list[str]
    repair_commands: list[str]  # For the runs whose extremes.parquet is changed or missing.


def iter_frame_views(
    workspace: Workspace, results: Mapping[str, ExperimentResults], shareable: Collection[str]
) -> Iterator[ExtremeFramesView]:
    """Yield the extreme frames of each experiment, from the `shareable` datasets only."""
    for name, result in results.items():
        experiment, frames, repair_commands = result.experiment, [], []
        for run, evaluation in result.evaluations.items():
            path = workspace.get_run_directory(run) / EXTREMES_NAME
            if is_output_intact(path, evaluation["outputs"]):
                rows = pq.ParquetFile(path).read().to_pylist()
                frames += [row for row in rows if row["dataset"] in shareable]
            elif any(dataset in shareable for dataset in experiment.scored_datasets):
                repair_commands.append(format_stage_command("evaluate", run))
        if len(frames) > 2 and len({frame["cc"] for frame in frames}) == 1:
            continue  # A constant map has no best frame.
        by_kind = {kind: _select_top_frames(frames, kind) for kind in ("best", "worst") if frames}
        restricted_datasets = [
            dataset for dataset in experiment.scored_datasets if dataset not in shareable
        ]
        yield ExtremeFramesView(
            name,
            result.simulated,
            experiment.model.is_network,
            by_kind,
            restricted_datasets,
            repair_commands,
        )


def _select_top_frames(frames: list[ExtremeFrameRow], kind: str) -> list[ExtremeFrameRow]:
    by_video: dict[tuple[str, str], ExtremeFrameRow] = {}
    for frame in sorted(frames, key=lambda frame: frame["cc"], reverse=kind == "best"):
        if frame["kind"] == kind:
            by_video.setdefault((frame["dataset"], frame["video"]), frame)
    return list(by_video.values())[:_MAX_FRAMES_PER_KIND]
