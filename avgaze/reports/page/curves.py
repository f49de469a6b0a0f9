"""Training curves."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from avgaze.artifacts.manifest import is_output_intact
from avgaze.core.workspace import Workspace
from avgaze.filesystem.csv_files import read_csv
from avgaze.reports.page.axes import PlotAxis
from avgaze.reports.tables.results import ExperimentResults

_HISTORY_NAME = "history.csv"
_CHARTS = {"Loss": ("train_loss", "val_loss"), "Validation CC": ("val_cc",)}


@dataclass(frozen=True)
class TrainingCurve:
    """One column of one run's `history.csv`."""

    run: str
    is_validation: bool
    points: dict[int, float]  # By epoch.
    kept_epoch: int | None


@dataclass(frozen=True)
class TrainingChart:
    """The curves of one quantity over epochs, with their axes."""

    title: str
    lines: Sequence[TrainingCurve]
    x: PlotAxis
    y: PlotAxis


@dataclass(frozen=True)
class TrainingView:
    """The charts of one experiment."""

    experiment: str
    simulated: bool
    run_count: int
    charts: Sequence[TrainingChart]


def iter_training_views(
    workspace: Workspace, results: Mapping[str, ExperimentResults], warnings: list[str]
) -> Iterator[TrainingView]:
    """Yield the charts of each trained network, adding to `warnings` if a history is unusable."""
    for name, result in results.items():
        if result.experiment.runs_of:
            continue
        manifests = result.run_manifests
        paths = {run: workspace.get_run_directory(run) / _HISTORY_NAME for run in manifests}
        if not all(is_output_intact(paths[run], manifests[run]["outputs"]) for run in manifests):
            warnings.append(f"A history.csv of {name} is changed or missing: run `avgaze verify`.")
            continue
        charts = []
        for title, columns in _CHARTS.items():
            lines = [
                TrainingCurve(
                    run.name, column.startswith("val"), points, manifest.get("kept_epoch")
                )
                for run, manifest in manifests.items()
                for column in columns
                if (points := _read_points(paths[run], column))
            ]
            if lines:
                epochs = [epoch for line in lines for epoch in line.points]
                values = [value for line in lines for value in line.points.values()]
                epoch_axis = PlotAxis.from_values(epochs, min_step=1)
                charts.append(TrainingChart(title, lines, epoch_axis, PlotAxis.from_values(values)))
        if charts:
            simulated = any(manifest["simulated"] for manifest in manifests.values())
            yield TrainingView(name, simulated, len(manifests), charts)


def _read_points(history_path: Path, column: str) -> dict[int, float]:
    points = {
        int(row["epoch"]): float(row[column]) for row in read_csv(history_path) if row[column]
    }
    return {epoch: value for epoch, value in points.items() if math.isfinite(value)}
