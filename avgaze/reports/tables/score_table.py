"""A table of experiments' scores, with intervals, paired differences and published rows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from string import ascii_lowercase
from typing import Any

from avgaze.config.table import TableSettings
from avgaze.core.errors import format_list
from avgaze.reports.tables.published import UNSTATED_PROTOCOL, read_published_rows
from avgaze.reports.tables.results import ExperimentResults
from avgaze.reports.tables.typesetting import TextGrid
from avgaze.training.scoring.intervals import INTERVAL_NOTE, Estimate, format_difference

METRIC_NAMES = {
    "cc": "CC↑",
    "nss": "NSS↑",
    "sim": "SIM↑",
    "auc_judd": "AUC-Judd↑",
    "sauc": "sAUC↑",
    "kld": "KLD↓",
    "auc_borji": "AUC-Borji↑",
    "ig": "IG↑",
    "chi2": "χ²↓",
    "ncc": "NCC↑",
}
AUDIO_CONDITION_LABELS = {"muted": "muted", "shifted": "shifted", "other_video": "another video's"}
CSV_COLUMNS = ["kind", "row", "head", "dataset", "metric", "mean", "low", "high", "videos"]
CSV_COLUMNS += ["seed_deviation", "experiment", "protocol", "source", "caveat", "total_videos"]


@dataclass(frozen=True)
class ColumnGroup:
    """The metric columns under one heading."""

    head: str  # A heading from the `rows` setting, or "" if it has no headings.
    datasets: tuple[str, ...]

    def __str__(self) -> str:
        return " on ".join(filter(None, [self.head, " and ".join(self.datasets)]))


class ScoreTable:
    """The estimates, published rows and notes of one table."""

    def __init__(self, settings: TableSettings, results: dict[str, ExperimentResults]) -> None:
        self.settings, self.results = settings, results
        experiments = [result.experiment for result in results.values()]
        self.protocol = experiments[0].protocol
        self.datasets = settings.datasets or tuple(
            dict.fromkeys(
                dataset for experiment in experiments for dataset in experiment.scored_datasets
            )
        )
        heads = dict.fromkeys(head for row in settings.rows.values() for head in row)
        dataset_groups = (
            [self.datasets] if settings.pooled else [(dataset,) for dataset in self.datasets]
        )
        self.groups = [ColumnGroup(head, datasets) for datasets in dataset_groups for head in heads]
        self.simulated = any(result.simulated for result in results.values())
        self.published = [
            row
            for row in read_published_rows(settings.published, self.datasets, self.protocol)
            if ColumnGroup(row["head"], (row["dataset"],)) in self.groups
            and any(row.get(metric) for metric in settings.metrics)
        ]
        sources = dict.fromkeys((row["source"], row["note"]) for row in self.published)
        self.marks = dict(zip(sources, ascii_lowercase, strict=False))
        self.records: list[dict[str, Any]] = []  # One CSV row for each computed value.

    def _format_label(self, label: str, experiments: Iterable[str]) -> str:
        """Append † for a caveat and ‡ for an accepted finding, which the notes explain."""
        results = [self.results[name] for name in experiments if name in self.results]
        if any(result.caveat for result in results):
            label += " †"
        if any(result.describe_findings(self.datasets) for result in results):
            label += " ‡"
        return label

    def _list_caveats(self, kind: str, result: ExperimentResults, group: ColumnGroup) -> list[str]:
        """Return the caveats of one value. The CSV has no footnotes, so each row repeats them."""
        caveats = ["simulated data"] if self.simulated else []
        caveats += [result.caveat, *result.duplicate_notes]
        caveats += result.describe_findings(group.datasets)
        if kind == f"less {self.settings.compare_with}":
            baseline = self.results[str(self.settings.compare_with)]
            notes = filter(None, [baseline.caveat, *baseline.describe_findings(group.datasets)])
            caveats += [
                f"{self.settings.compare_with}: {note}" for note in notes if note not in caveats
            ]
        return [caveat for caveat in caveats if caveat]

    def compute_estimates(
        self,
        kind: str,
        estimator: Callable[[ExperimentResults, tuple[str, ...], str], Estimate | None],
    ) -> list[tuple[str, list[Estimate | None]]]:
        """Return each row's label and its `estimator` value for each column group and metric.

        Each value is also appended to `records`, with `kind` in the CSV column of that name.
        """
        rows = []
        for label, by_head in self.settings.rows.items():
            cells: list[Estimate | None] = []
            for group, metric in product(self.groups, self.settings.metrics):
                result = self.results.get(name := by_head.get(group.head, ""))
                # A mean over fewer datasets would not be comparable with the other rows'.
                has_all_datasets = result and set(group.datasets) <= set(
                    result.experiment.scored_datasets
                )
                estimate = (
                    estimator(result, group.datasets, metric)
                    if result and has_all_datasets
                    else None
                )
                cells.append(estimate if estimate and estimate.videos else None)
                if result and estimate and estimate.videos:
                    totals = [result.total_videos.get(dataset, 0) for dataset in group.datasets]
                    deviation = (
                        result.compute_seed_deviation(group.datasets, metric)
                        if kind == "score"
                        else None
                    )
                    self.records.append(
                        self._make_record_key(kind, label, group, metric)
                        | estimate._asdict()
                        | {
                            "seed_deviation": deviation,
                            "experiment": name,
                            "protocol": self.protocol,
                            "caveat": "; ".join(self._list_caveats(kind, result, group)),
                            "total_videos": sum(totals) if all(totals) else None,
                        }
                    )
            rows.append((self._format_label(label, by_head.values()), cells))
        return rows

    def _make_record_key(
        self, kind: str, label: str, group: ColumnGroup, metric: str
    ) -> dict[str, Any]:
        dataset = " ".join(group.datasets)
        return {
            "kind": kind,
            "row": label,
            "head": group.head,
            "dataset": dataset,
            "metric": metric,
        }

    def _build_published_rows(self) -> list[tuple[str, list[str]]]:
        by_label: dict[str, dict[ColumnGroup, dict[str, str]]] = {}
        for row in self.published:
            label = f"{row['model']}, published ({self.marks[row['source'], row['note']]})"
            group = ColumnGroup(row["head"], (row["dataset"],))
            by_label.setdefault(label, {})[group] = row
            self.records += [
                self._make_record_key("published", row["model"], group, metric)
                | {"mean": row[metric], "protocol": row["protocol"]}
                | {"source": row["source"], "caveat": row["note"]}
                for metric in self.settings.metrics
                if row.get(metric)
            ]
        columns = list(product(self.groups, self.settings.metrics))
        return [
            (label, [rows.get(group, {}).get(metric, "") for group, metric in columns])
            for label, rows in by_label.items()
        ]

    def iter_grids(self) -> Iterator[TextGrid]:
        """Yield the grids of means, intervals, paired differences and audio ablations."""
        heads = list(map(str, self.groups))
        columns = [METRIC_NAMES[metric] for metric in self.settings.metrics]
        scores = self.compute_estimates("score", ExperimentResults.estimate_mean)
        rows = _format_cells(scores, lambda cell: f"{cell.mean:z.3f}")
        yield TextGrid(
            "", heads, columns, rows + self._build_published_rows(), 10, rule_before=len(rows)
        )
        intervals = _format_cells(
            scores, lambda cell: "" if cell.low is None else f"{cell.low:z.3f} to {cell.high:z.3f}"
        )
        yield TextGrid("95% intervals over videos", heads, columns, intervals, 5)
        if name := self.settings.compare_with:
            baseline = self.results[name]
            differences = self.compute_estimates(
                f"less {name}",
                lambda result, *arguments: (
                    None
                    if result is baseline
                    else result.estimate_paired_difference(baseline, *arguments)
                ),
            )
            caption = f"Paired differences from {name}, with 95% intervals"
            yield TextGrid(
                caption, heads, columns, _format_cells(differences, format_difference), 5
            )
        audio_rows = [
            (f"{label}, {condition_label}", cells)
            for audio_condition, condition_label in AUDIO_CONDITION_LABELS.items()
            for label, cells in self.compute_estimates(
                f"{audio_condition} less true sound", _make_audio_estimator(audio_condition)
            )
        ]
        caption = "Paired differences from the true audio, on videos with audio, with 95% intervals"
        yield TextGrid(caption, heads, columns, _format_cells(audio_rows, format_difference), 5)

    def _describe_test_videos(self, result: ExperimentResults) -> str:
        experiment = result.experiment
        counts = (
            _format_video_count(result, dataset)
            for dataset in self.datasets
            if dataset in experiment.scored_datasets
        )
        noun = "folds" if len(experiment.folds) > 1 else "fold"
        return f"{noun} {format_list(experiment.folds, 99)}: {format_list(counts, 99)}"

    def _describe_audio_ablation(self, result: ExperimentResults) -> Iterator[str]:
        if count := sum(result.count_videos(dataset, "muted") for dataset in self.datasets):
            yield f"the audio ablation uses {count} of the scored videos"

    def _group_notes(
        self, prefix: str, get_notes: Callable[[ExperimentResults], Iterable[str]]
    ) -> Iterator[str]:
        """Yield each distinct note once, after the experiments that it applies to."""
        experiments: dict[str, list[str]] = {}
        for name, result in self.results.items():
            for note in get_notes(result):
                experiments.setdefault(note, []).append(name)
        for note, names in experiments.items():
            yield f"{prefix}{format_list(names, 99)}: {note}."

    def iter_notes(self) -> Iterator[str]:
        """Yield the table's footnotes."""
        yield f"Protocol {self.protocol}. Means over frames, then over videos. {INTERVAL_NOTE}"
        experiments_by_test_set: dict[str, list[str]] = {}
        for name, result in self.results.items():
            experiments_by_test_set.setdefault(self._describe_test_videos(result), []).append(name)
        for videos, names in experiments_by_test_set.items():
            subject = format_list(names, 99) if len(experiments_by_test_set) > 1 else "All"
            yield f"{subject} tested on {videos}."
        for name, result in self.results.items():
            if seeds := result.experiment.seeds:
                yield f"{name} is the mean of {len(seeds)} seeds; the CSV has their deviation."
        yield from self._group_notes("", self._describe_audio_ablation)
        yield from self._group_notes("", lambda result: result.duplicate_notes)
        yield from self._group_notes("† ", lambda result: filter(None, [result.caveat]))
        yield from self._group_notes("‡ ", lambda result: result.describe_findings(self.datasets))
        for (source, note), mark in self.marks.items():
            yield f"({mark}) {source}. {note}".strip()
        if any(row["protocol"] == UNSTATED_PROTOCOL for row in self.published):
            yield "The two-stream paper states no protocol, so its rows may not be comparable."
        incomparable_datasets = {
            row["dataset"]: None
            for row in self.published
            for result in self.results.values()
            if row["dataset"] in result.experiment.scored_datasets
            and not result.is_tested_on(row["dataset"], row["tested_on"])
        }
        if incomparable_datasets:
            yield (
                f"Our rows use different videos or splits of {format_list(incomparable_datasets)} "
                "than the published rows, and are not comparable with them."
            )


def _format_video_count(result: ExperimentResults, dataset: str) -> str:
    total = f" of {result.total_videos[dataset]}" if dataset in result.total_videos else ""
    return f"{result.count_videos(dataset)}{total} videos of {dataset}"


def _make_audio_estimator(
    audio_condition: str,
) -> Callable[[ExperimentResults, tuple[str, ...], str], Estimate | None]:
    return lambda result, datasets, metric: result.estimate_paired_difference(
        result, datasets, metric, audio_condition
    )


def _format_cells(
    rows: list[tuple[str, list[Estimate | None]]], format_estimate: Callable[[Estimate], str]
) -> list[tuple[str, list[str]]]:
    return [
        (label, [format_estimate(cell) if cell else "" for cell in cells]) for label, cells in rows
    ]
