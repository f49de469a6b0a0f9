"""The report's tables of scores, paired differences and audio ablations."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from avgaze.config.params import Params
from avgaze.config.table import TableSettings
from avgaze.reports.page.axes import PlotAxis
from avgaze.reports.tables.results import ExperimentResults
from avgaze.reports.tables.score_table import AUDIO_CONDITION_LABELS, ColumnGroup, ScoreTable
from avgaze.training.scoring.intervals import Estimate

_DEFAULT_METRICS = TableSettings.model_fields["metrics"].default
# With fewer videos, the intervals of an audio ablation are too wide to show most real changes.
MIN_VERDICT_VIDEO_COUNT = 5


def is_significant(difference: Estimate) -> bool:
    """Return whether the interval of `difference`, rounded as printed, excludes zero."""
    bounds = [round(bound or 0, 3) for bound in (difference.low, difference.high)]
    return not bounds[0] <= 0 <= bounds[1]


@dataclass(frozen=True)
class ScoreRow:
    """One experiment's estimate for each metric of a block."""

    label: str
    experiment: str
    cells: Sequence[Estimate | None]


@dataclass(frozen=True)
class PublishedRow:
    """One published model's score for each metric of a block."""

    label: str
    mark: str  # The letter of its footnote.
    cells: Sequence[str]


@dataclass(frozen=True)
class ScoreBlock:
    """The rows of a table for one column group."""

    head: str
    datasets: Sequence[str]
    metrics: Sequence[str]
    rows: Sequence[ScoreRow]
    published: Sequence[PublishedRow] = ()
    is_difference: bool = False

    @property
    def axis(self) -> PlotAxis:
        """The axis of the first metric, which is also plotted."""
        measured_values = (bound for row in self.rows if row.cells[0] for bound in row.cells[0][:3])
        published_values = (float(row.cells[0]) for row in self.published if row.cells[0])
        values = [0, *published_values, *(bound for bound in measured_values if bound is not None)]
        # Five labels like -0.005 fit the column.
        return PlotAxis.from_values(values, max_tick_count=5)


@dataclass(frozen=True)
class TableView:
    """The values that `scores.html` shows for one table."""

    name: str
    title: str
    simulated: bool
    scores: Sequence[ScoreBlock]
    compared_with: str | None
    differences: Sequence[ScoreBlock]
    notes: Sequence[str]
    published_sources: Sequence[str]


@dataclass(frozen=True)
class AudioAblationView:
    """One experiment's score differences with muted or mismatched audio."""

    experiment: str
    simulated: bool
    block: ScoreBlock
    notes: Sequence[str] = ()

    @property
    def verdict(self) -> str:
        """The conclusion. It ignores muting, because silence may just be out of distribution."""
        changes = [
            row.cells[0] for row in self.block.rows if row.label != AUDIO_CONDITION_LABELS["muted"]
        ]
        decreases = [
            is_significant(change) and (change.mean or 0) < 0
            for change in changes
            if change and change.videos >= MIN_VERDICT_VIDEO_COUNT
        ]
        if not decreases:
            return "Too few test videos have audio for a conclusion."
        if all(decreases):
            return "CC decreases when the audio does not match the video."
        if any(decreases):
            return "CC decreases significantly with only one of the two kinds of mismatched audio."
        return "CC does not decrease significantly when the audio does not match the video."


def iter_table_views(
    params: Params, results: Mapping[str, ExperimentResults]
) -> Iterator[TableView]:
    """Yield the tables in `params` that have results, then tables of the other experiments."""
    tabled_experiments = {name for table in params.tables.values() for name in table.experiments}
    rows_by_protocol: dict[str, dict[str, str]] = {}
    for name in (name for name in results if name not in tabled_experiments):
        rows_by_protocol.setdefault(results[name].experiment.protocol, {})[name] = name
    title = "Other experiments" if params.tables else "All experiments"
    tables = params.tables | {
        f"protocol.{protocol}": TableSettings.model_validate({"title": title, "rows": rows})
        for protocol, rows in rows_by_protocol.items()
    }
    for name, settings in tables.items():
        if available_results := {
            key: results[key] for key in settings.experiments if key in results
        }:
            yield _build_table_view(name, ScoreTable(settings, available_results))


def _build_table_view(name: str, table: ScoreTable) -> TableView:
    settings = table.settings
    baseline = table.results.get(settings.compare_with or "")

    def subtract_baseline(
        result: ExperimentResults, datasets: tuple[str, ...], metric: str
    ) -> Estimate | None:
        return (
            None
            if baseline is None or result is baseline
            else result.estimate_paired_difference(baseline, datasets, metric)
        )

    def iter_blocks(
        rows: list[tuple[str, list[Estimate | None]]], *, is_difference: bool
    ) -> Iterator[ScoreBlock]:
        width = len(settings.metrics)
        for group_index, group in enumerate(table.groups):
            nonempty_rows = [
                ScoreRow(label, by_head[group.head], group_cells)
                for (label, cells), by_head in zip(rows, settings.rows.values(), strict=True)
                if any(group_cells := cells[group_index * width : (group_index + 1) * width])
            ]
            published = [] if is_difference else list(_iter_published_rows(table, group))
            if nonempty_rows:
                head = str(group)
                yield ScoreBlock(
                    head, group.datasets, settings.metrics, nonempty_rows, published, is_difference
                )

    return TableView(
        name,
        settings.title or name,
        table.simulated,
        list(
            iter_blocks(
                table.compute_estimates("score", ExperimentResults.estimate_mean),
                is_difference=False,
            )
        ),
        settings.compare_with,
        list(
            iter_blocks(
                table.compute_estimates("difference", subtract_baseline), is_difference=True
            )
        ),
        list(table.iter_notes()),
        [row["source"] for row in table.published],
    )


def _iter_published_rows(table: ScoreTable, group: ColumnGroup) -> Iterator[PublishedRow]:
    for row in table.published:
        if ColumnGroup(row["head"], (row["dataset"],)) == group:
            cells = [row.get(metric, "") for metric in table.settings.metrics]
            yield PublishedRow(row["model"], table.marks[row["source"], row["note"]], cells)


def iter_audio_ablation_views(
    results: Mapping[str, ExperimentResults],
) -> Iterator[AudioAblationView]:
    """Yield the audio ablation of each experiment that has one."""
    for name, result in results.items():
        datasets = result.experiment.scored_datasets
        rows = [
            ScoreRow(label, name, cells)
            for audio_condition, label in AUDIO_CONDITION_LABELS.items()
            if any(
                cells := _mask_empty_estimates(
                    result.estimate_paired_difference(result, datasets, metric, audio_condition)
                    for metric in _DEFAULT_METRICS
                )
            )
        ]
        if rows:
            block = ScoreBlock("Audio", datasets, _DEFAULT_METRICS, rows, is_difference=True)
            yield AudioAblationView(
                name, result.simulated, block, result.describe_findings(datasets)
            )


def _mask_empty_estimates(estimates: Iterable[Estimate]) -> list[Estimate | None]:
    return [estimate if estimate.videos else None for estimate in estimates]


def list_displayed_metrics(params: Params) -> list[str]:
    """Return the metrics of all tables in `params`, followed by the default metrics."""
    in_tables = (metric for table in params.tables.values() for metric in table.metrics)
    return list(dict.fromkeys([*in_tables, *_DEFAULT_METRICS]))
