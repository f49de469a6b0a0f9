"""An experiment's scores on each video, pooled over its folds and seeds."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from avgaze.artifacts.accepted_findings import format_findings
from avgaze.artifacts.duplicate_records import describe_leaked_videos
from avgaze.artifacts.manifest import (
    EVALUATION_NAME,
    MANIFEST_NAME,
    is_output_intact,
    read_manifest,
)
from avgaze.artifacts.run_manifest import (
    describe_model_caveat,
    find_evaluation_changes,
    require_matching_settings,
    require_unchanged_settings,
)
from avgaze.artifacts.schemas import EvaluationManifest, RunManifest, ShardsManifest
from avgaze.artifacts.stage_context import format_stage_command
from avgaze.config.experiment import ExperimentSettings
from avgaze.core.errors import AvgazeError
from avgaze.core.run_id import RunId
from avgaze.core.workspace import Workspace
from avgaze.filesystem.csv_files import read_csv
from avgaze.filesystem.hashing import hash_file
from avgaze.training.scoring.intervals import (
    METRIC_BOUNDS,
    Estimate,
    estimate_mean,
    get_difference_bounds,
    subtract_scores,
)

VideoFoldKey = tuple[str, str, int]  # Dataset, video, fold.
_RowsByVideoAndSeed = dict[VideoFoldKey, dict[int | None, dict[str, str]]]


class ExperimentResults:
    """The per-video scores of one experiment. Construction raises if they are not current."""

    def __init__(self, workspace: Workspace, name: str, experiment: ExperimentSettings) -> None:
        self.experiment = experiment
        self.run_manifests: dict[RunId, RunManifest] = {}
        self.evaluations: dict[RunId, EvaluationManifest] = {}
        self.total_videos: dict[str, int] = {}  # By dataset, including unscored videos.
        self._rows: dict[str, _RowsByVideoAndSeed] = defaultdict(dict)  # By audio condition.
        for run in experiment.list_runs(name):
            run_manifest, evaluation = _read_current_manifests(workspace, experiment, run)
            self.run_manifests[run], self.evaluations[run] = run_manifest, evaluation
            self.caveat = describe_model_caveat(run_manifest) or ""
            self.total_videos |= _read_total_videos(workspace, evaluation)
            for row in _iter_score_rows(workspace, run, evaluation):
                rows_by_video = self._rows[row.get("sound", "true")]
                rows_by_video.setdefault((row["dataset"], row["video"], run.fold), {})[run.seed] = (
                    row
                )

    @property
    def simulated(self) -> bool:
        """Whether any run was trained or scored on simulated data."""
        return any(evaluation["simulated"] for evaluation in self.evaluations.values())

    @property
    def duplicate_notes(self) -> list[str]:
        """The notes on test videos whose content a run trained or validated on."""
        return list(
            describe_leaked_videos(
                [
                    record
                    for evaluation in self.evaluations.values()
                    for record in evaluation["seen_in_training"]
                ]
            )
        )

    def describe_findings(self, datasets: Collection[str]) -> list[str]:
        """Return a note for each accepted finding that affects the scores on `datasets`."""
        return format_findings(
            record
            for evaluation in self.evaluations.values()
            for record in evaluation.get("accepted_findings", ())
            if record["used_for"] == "training" or record["dataset"] in datasets
        )

    def get_scores_by_video(
        self, metrics: Iterable[str], audio_condition: str = "true"
    ) -> dict[VideoFoldKey, dict[str, float]]:
        """Return the score of each video and metric, which `estimate_mean` averages."""
        rows: dict[VideoFoldKey, dict[str, float]] = {
            key: {} for key in sorted(self._rows[audio_condition])
        }
        for metric in metrics:
            for key, score in self._average_over_seeds(
                self.experiment.scored_datasets, metric, audio_condition
            ).items():
                rows[key][metric] = score
        return rows

    def count_videos(self, dataset: str, audio_condition: str = "true") -> int:
        """Return the number of videos of `dataset` that were scored with `audio_condition`."""
        return len({video for name, video, _ in self._rows[audio_condition] if name == dataset})

    def is_tested_on(self, dataset: str, videos: str) -> bool:
        """Return whether the test set is the published `videos`: "all", or fold numbers."""
        if not all(
            dataset in evaluation["whole_and_as_published"]
            for evaluation in self.evaluations.values()
        ):
            return False
        if dataset in self.experiment.test_whole or videos == "all":
            return dataset in self.experiment.test_whole and videos == "all"
        return set(map(int, videos.split())) <= set(self.experiment.folds)

    def _average_over_seeds(
        self, datasets: Collection[str], metric: str, audio_condition: str = "true"
    ) -> dict[VideoFoldKey, float]:
        """Return each video's mean over seeds, omitting videos for which `metric` is undefined."""
        return {
            key: statistics.fmean(values)
            for key, by_seed in sorted(self._rows[audio_condition].items())
            if key[0] in datasets
            and (values := [float(row[metric]) for row in by_seed.values() if row[metric]])
        }

    def estimate_mean(self, datasets: Collection[str], metric: str) -> Estimate:
        """Return the mean of `metric` over the videos of `datasets`, with its interval."""
        scores = (
            (key[:2], score) for key, score in self._average_over_seeds(datasets, metric).items()
        )
        return estimate_mean(scores, METRIC_BOUNDS[metric])

    def estimate_paired_difference(
        self,
        baseline: ExperimentResults,
        datasets: Collection[str],
        metric: str,
        audio_condition: str = "true",
    ) -> Estimate:
        """Return the mean of this experiment's scores minus those of `baseline`.

        Scores are paired by video and fold. `baseline` is always scored with the true audio.
        """
        scores, baseline_scores = (
            self._average_over_seeds(datasets, metric, audio_condition),
            baseline._average_over_seeds(datasets, metric),
        )
        differences = (
            (key[:2], subtract_scores(scores[key], baseline_scores.get(key))) for key in scores
        )
        return estimate_mean(differences, get_difference_bounds(metric))

    def compute_seed_deviation(self, datasets: Collection[str], metric: str) -> float | None:
        """Return the standard deviation of the per-seed means, or None for a single seed."""
        by_seed: dict[int | None, list[float]] = defaultdict(list)
        for key, rows in self._rows["true"].items():
            for seed, row in rows.items():
                if key[0] in datasets and row[metric]:
                    by_seed[seed].append(float(row[metric]))
        means = [statistics.fmean(values) for values in by_seed.values() if values]
        return statistics.stdev(means) if len(means) > 1 else None


def _read_current_manifests(
    workspace: Workspace, experiment: ExperimentSettings, run: RunId
) -> tuple[RunManifest, EvaluationManifest]:
    """Return the manifests of `run` and of its evaluation, or raise if either is outdated."""
    training_run = experiment.get_training_run(run)
    run_path = workspace.get_run_directory(training_run) / MANIFEST_NAME
    command = format_stage_command("train", training_run)
    run_manifest = read_manifest(run_path, RunManifest, producer_command=command)
    require_matching_settings(experiment, run_path.parent, run_manifest, command)

    path = workspace.get_run_directory(run) / EVALUATION_NAME
    command = format_stage_command("evaluate", run)
    evaluation = read_manifest(path, EvaluationManifest, producer_command=command)
    require_unchanged_settings(
        find_evaluation_changes(experiment, evaluation), path.parent, command
    )
    if (scored_digest := evaluation["inputs"]["run"]) != (digest := hash_file(run_path)):
        expected = f"scores of the current run, whose manifest has SHA-256 {digest[:8]}"
        actual = f"scores of an earlier run, whose manifest had SHA-256 {scored_digest[:8]}"
        raise AvgazeError(path.parent, expected, actual, f"run `{command}`")
    return run_manifest, evaluation


def _read_total_videos(workspace: Workspace, evaluation: EvaluationManifest) -> dict[str, int]:
    """Return each dataset's video count, from its shards if `evaluation` does not record it."""
    totals: dict[str, int] = dict(evaluation.get("total_videos", {}))
    for dataset, digest in evaluation["inputs"]["shards"].items():
        path = workspace.get_shard_directory(dataset) / MANIFEST_NAME
        if dataset not in totals and path.is_file() and hash_file(path) == digest:
            manifest = read_manifest(
                path, ShardsManifest, producer_command=format_stage_command("ingest", dataset)
            )
            totals[dataset] = len(manifest["videos"])
    return totals


def _iter_score_rows(
    workspace: Workspace, run: RunId, evaluation: EvaluationManifest
) -> Iterator[dict[str, str]]:
    for name in sorted(evaluation["outputs"].keys() & {"videos.csv", "sound.csv"}):
        path = workspace.get_run_directory(run) / name
        if not is_output_intact(path, evaluation["outputs"]):
            expected = f"SHA-256 {evaluation['outputs'][name][:8]}, as {EVALUATION_NAME} records"
            actual = f"SHA-256 {hash_file(path)[:8]}" if path.is_file() else "no such file"
            fix = f"run `{format_stage_command('evaluate', run)}`"
            raise AvgazeError(path, expected, actual, fix)
        yield from read_csv(path)
