"""The evaluate stage: scores each test frame of one fold exactly once."""

from functools import partial
from typing import Any

from avgaze.artifacts.accepted_findings import (
    format_findings,
    list_training_findings,
    make_finding_records,
)
from avgaze.artifacts.duplicate_records import describe_leaked_videos
from avgaze.artifacts.manifest import MANIFEST_NAME, write_manifest
from avgaze.artifacts.run_manifest import (
    describe_model_caveat,
    read_training_manifests,
    require_matching_settings,
)
from avgaze.artifacts.schemas import Digests, EvaluationManifest
from avgaze.artifacts.stage_context import enter_stage, format_stage_command, format_stage_name
from avgaze.config.experiment import ExperimentSettings, TrainingSettings
from avgaze.core.errors import AvgazeError, format_list
from avgaze.core.progress import log_status
from avgaze.core.run_id import RunId
from avgaze.core.versions import OPENCV_DISTRIBUTION, get_package_versions
from avgaze.core.workspace import Workspace
from avgaze.filesystem.atomic import write_group_atomically
from avgaze.filesystem.hashing import hash_file
from avgaze.runtime.process_group import RankInfo, launch_workers
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.engine.device import DeviceContext, count_devices, select_device_type
from avgaze.training.evaluation.audio_ablation import TRUE_AUDIO
from avgaze.training.evaluation.extreme_frames import draw_extreme_frames
from avgaze.training.evaluation.result_files import (
    ScoreLabels,
    ScoreSummary,
    write_audio_ablation,
    write_images,
    write_score_files,
)
from avgaze.training.evaluation.scoring_loop import ScoringLoop, VideoResult, gather_results
from avgaze.training.evaluation.visualization import draw_examples
from avgaze.training.model_factory import RESULT_FILE_NAMES, load_run
from avgaze.training.models.weights import WEIGHTS_FILE_NAME
from avgaze.training.scoring.aggregation import average_over_videos, format_means
from avgaze.training.scoring.intervals import Estimate, format_difference
from avgaze.training.scoring.leakage import (
    exclude_leaked_videos,
    find_leaked_videos,
    get_excluded_videos,
)
from avgaze.training.scoring.map_operations import disable_blas_threads
from avgaze.training.scoring.protocols import SCORERS, ObserverScorer, VideoScorer

_MANIFEST_NAME = "evaluation.json"


def evaluate_run(workspace: Workspace, run_id: RunId, experiment: ExperimentSettings) -> None:
    """Score the run `run_id` on its test videos, and write the result files into its directory."""
    title = f"{run_id.experiment}, {run_id.name.replace('-', ' ')}"
    with enter_stage(workspace, format_stage_name("evaluate", run_id)), disable_blas_threads():
        plan = _EvaluationPlan(workspace, run_id, experiment)
        results_by_rank = _score_on_devices(plan, f"evaluate {title}")
        videos, examples = gather_results(plan.scorers, results_by_rank)
        all_scores = [video[TRUE_AUDIO] for video in videos]

        title += ", simulated data" if plan.labels["simulated"] else ", real data"
        caption = [f"{title}: middle frames of test videos", plan.labels.get("caveat")]
        device_context = DeviceContext.from_settings(plan.settings)
        loop = ScoringLoop(plan.model, plan.clip_dataset, device_context)
        extreme_frames = draw_extreme_frames(all_scores, loop.predict_clip)

        manifest_path = workspace.get_run_directory(run_id) / _MANIFEST_NAME
        with write_group_atomically(manifest_path, stale_names=RESULT_FILE_NAMES) as directory:
            summary = write_score_files(directory, all_scores, plan.labels)
            if plan.model.inputs.sound:
                summary["sound_checks"] = write_audio_ablation(directory, videos)
            write_images(directory, draw_examples(caption, examples), extreme_frames)
            paths = (directory / name for name in RESULT_FILE_NAMES)
            outputs = {path.name: hash_file(path) for path in paths if path.exists()}
            manifest = plan.create_manifest(device_context, summary, outputs)
            write_manifest(directory / _MANIFEST_NAME, **manifest)
    _log_summary(f"{title}: {format_means(average_over_videos(all_scores))}", manifest)


class _EvaluationPlan:
    """The model and the videos of one evaluation, checked against each other.

    It is pickled as its arguments, so a worker process loads the model and the shards itself.
    """

    def __init__(self, workspace: Workspace, run_id: RunId, experiment: ExperimentSettings) -> None:
        self._workspace, self._run_id, self._experiment = workspace, run_id, experiment
        training_run = experiment.get_training_run(run_id)
        self._run_directory = run_directory = workspace.get_run_directory(training_run)
        command = format_stage_command("train", training_run)
        self.model, run_manifest = load_run(run_directory, producer_command=command)
        require_matching_settings(experiment, run_directory, run_manifest, command)
        self.settings = TrainingSettings.model_validate(run_manifest["training"])

        self.clip_dataset = ClipDataset(workspace, experiment.scored_datasets, self.model.inputs)
        self.clip_dataset.limit_cache_to_sequential_reads()
        self._findings = list_training_findings(
            read_training_manifests(run_directory / WEIGHTS_FILE_NAME)
        )
        for name, dataset in self.clip_dataset.datasets.items():
            self._findings += make_finding_records(name, "scoring", dataset.alignment_findings)
        scorers = self._create_scorers(run_manifest["model"]["name"])
        self._leaked_videos = find_leaked_videos(
            workspace, run_directory, run_manifest, scorers, experiment.test_whole
        )
        self.scorers = exclude_leaked_videos(scorers, self._leaked_videos)
        if (flow_settings := self.clip_dataset.get_flow_settings()) != run_manifest["flow"]:
            expected = f"the optical flow settings used in training, {run_manifest['flow']}"
            raise AvgazeError(run_directory, expected, str(flow_settings), "train the run again")

        self.labels: ScoreLabels = {
            "protocol": experiment.protocol,
            "simulated": self.clip_dataset.is_simulated or run_manifest["simulated"],
        }
        if caveat := describe_model_caveat(run_manifest):
            self.labels["caveat"] = caveat

    def __reduce__(self) -> tuple[Any, ...]:
        return _EvaluationPlan, (self._workspace, self._run_id, self._experiment)

    def _create_scorers(self, model_name: str) -> list[VideoScorer]:
        experiment, fold = self._experiment, self._run_id.fold
        scorer_class = ObserverScorer if model_name == "observers" else SCORERS[experiment.protocol]
        scorers: list[VideoScorer] = []
        for name, dataset in self.clip_dataset.datasets.items():
            is_whole = name in experiment.test_whole
            videos = dataset.videos if is_whole else dataset.list_split_videos(fold, "test")
            scorers += [scorer_class(dataset, video) for video in videos]
        if not any(scorer.frames for scorer in scorers):
            raise AvgazeError(
                f"fold {fold} of {format_list(self.clip_dataset.datasets)}",
                "at least 1 video with frames to score in the role `test`",
                "0 such videos",
                "add videos, or change `split` in params.yaml",
            )
        return scorers

    def create_manifest(
        self, device_context: DeviceContext, summary: ScoreSummary, outputs: Digests
    ) -> EvaluationManifest:
        """Return the content of evaluation.json. `outputs` has the result files' digests."""
        datasets = self.clip_dataset.datasets
        incomplete = {dataset for dataset, _ in get_excluded_videos(self._leaked_videos)}
        return {
            "kind": "evaluation",
            **self.labels,
            "run": self._run_directory.relative_to(self._workspace.root).as_posix(),
            "inputs": {
                "run": hash_file(self._run_directory / MANIFEST_NAME),
                **self.clip_dataset.get_manifest_digests(),
            },
            "tools": get_package_versions("torch", "numpy", OPENCV_DISTRIBUTION),
            "compute": device_context.to_manifest_entry(),
            "whole_and_as_published": [
                name
                for name, dataset in datasets.items()
                if dataset.is_as_published and name not in incomplete
            ],
            "seen_in_training": self._leaked_videos,
            "accepted_findings": self._findings,
            "total_videos": {name: len(dataset.videos) for name, dataset in datasets.items()},
            # mypy reports `format_version` and `seal` as missing, but `write_manifest` adds them.
            **summary,  # type: ignore[typeddict-item]
            "outputs": outputs,
        }


def _score_on_devices(plan: _EvaluationPlan, label: str) -> list[dict[int, VideoResult]]:
    # Scores do not depend on the number of devices, so fewer than in training are enough.
    available_count = count_devices(select_device_type(plan.settings))
    process_count = min(plan.settings.devices, available_count, len(plan.scorers))
    tasks = [partial(_score_on_rank, plan, label)] * process_count
    return launch_workers(label, tasks, memory_setting="training.devices")


def _score_on_rank(
    plan: _EvaluationPlan, label: str, rank_info: RankInfo
) -> dict[int, VideoResult]:
    device_context = DeviceContext.from_settings(plan.settings, rank_info)
    loop = ScoringLoop(plan.model, plan.clip_dataset, device_context)
    with disable_blas_threads():  # A worker process does not inherit the limit.
        return loop.score_local_videos(plan.scorers, label)


def _log_summary(headline: str, manifest: EvaluationManifest) -> None:
    """Print `headline`, then the notes and the audio ablation in `manifest`."""
    basis = f"{manifest['frames']['scored']:,} frames, protocol {manifest['protocol']}"
    if "caveat" in manifest:
        basis += f"; {manifest['caveat']}"
    log_status(f"{headline} ({basis})")
    for note in describe_leaked_videos(manifest["seen_in_training"]):
        log_status(f"  {note}")
    for note in format_findings(manifest.get("accepted_findings", [])):
        log_status(f"  {note}")
    for condition, differences in manifest.get("sound_checks", {}).items():
        if (cc := Estimate(**differences["cc"])).mean is not None:
            basis = "1 video" if cc.low is None else f"{cc.videos} videos, with a 95% interval"
            log_status(f"  with sound {condition}: cc {format_difference(cc)} on {basis}")
