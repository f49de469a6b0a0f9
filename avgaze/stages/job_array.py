"""Parallel training and evaluation jobs, which run outside DVC and are then added to `dvc.lock`.

`dvc commit` would accept any files as current. So a job writes a receipt for each stage, which is a
digest of its inputs and outputs, and a stage is committed only if its receipt still matches.
"""

import json
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path

from avgaze.artifacts.dvc_files import read_stages
from avgaze.artifacts.manifest import MANIFEST_NAME
from avgaze.artifacts.stage_context import format_stage_command
from avgaze.config.model import ModelSettings
from avgaze.core.errors import AvgazeError, format_list, make_unknown_name_error
from avgaze.core.progress import log_status
from avgaze.core.run_id import RunId
from avgaze.core.workspace import CODE_DIRECTORY, PACKAGE_DIRECTORY, Workspace
from avgaze.filesystem.atomic import write_text
from avgaze.filesystem.hashing import hash_file, hash_json
from avgaze.pipeline.code_packages import is_code_path
from avgaze.pipeline.experiment_stages import build_run_stages
from avgaze.pipeline.stage_builder import (
    StageBuilder,
    StageDefinition,
    get_entry_path,
    unescape_interpolation,
)
from avgaze.pipeline.sync import check_pipeline
from avgaze.stages.experiment import run_evaluate_stage, run_train_stage

_RESUBMIT_FIX = "run `avgaze jobs prepare` again, and submit what it lists"


@dataclass(frozen=True)
class JobStage:
    """One DVC stage of a job."""

    builder: StageBuilder
    run: RunId
    name: str
    definition: StageDefinition

    @property
    def input_paths(self) -> list[Path]:
        """The paths of the stage's data and code dependencies."""
        return list(map(self._resolve_path, self.definition["deps"]))

    @property
    def receipt_path(self) -> Path:
        """The file that holds the digest of the finished stage."""
        return self.builder.workspace.state_directory / "jobs" / self.name

    def list_missing_inputs(self) -> list[str]:
        """Return the dependencies that are not on this machine's disk."""
        return [name for name, digest in self._hash_paths("deps").items() if not digest]

    def hash_inputs(self) -> str:
        """Return a digest of the stage's command, parameter values and dependencies."""
        param_values = {
            key: reduce(getitem, key.split("."), self.builder.raw_params)
            for key in self.definition.get("params", ())
        }
        return hash_json([self.definition["cmd"], param_values, self._hash_paths("deps")])

    def hash_state(self) -> str:
        """Return a digest of the stage's inputs and outputs, as its receipt stores it."""
        return hash_json([self.hash_inputs(), self._hash_paths("outs", "metrics")])

    def is_receipt_current(self) -> bool:
        """Return whether the stage has finished with its current inputs and outputs."""
        path = self.receipt_path
        return path.exists() and path.read_bytes() == self.hash_state().encode()

    def _hash_paths(self, *fields: str) -> dict[str, str | None]:
        entries = (entry for field in fields for entry in self.definition.get(field, ()))
        return {name: _hash_path(self._resolve_path(name)) for name in map(get_entry_path, entries)}

    def _resolve_path(self, name: str) -> Path:
        """Resolve a dvc.yaml path. `code/` means the package that this process runs."""
        name = unescape_interpolation(name)
        if name.startswith(f"{CODE_DIRECTORY}/"):
            return PACKAGE_DIRECTORY / name.removeprefix(f"{CODE_DIRECTORY}/")
        return self.builder.workspace.root / name


def _hash_path(path: Path) -> str | None:
    """Hash a file, a package's modules or a data directory's manifest. Return None if missing."""
    if path.is_dir() and is_code_path(path):
        modules = path.rglob("[!.]*.py")
        return hash_json({file.relative_to(path).as_posix(): hash_file(file) for file in modules})
    file = path / MANIFEST_NAME if path.is_dir() else path
    return hash_file(file) if file.exists() else None


def _build_job_stages(builder: StageBuilder, training_run: RunId) -> list[JobStage]:
    """Return the train stage of a run, then each experiment's evaluate stage for that run."""
    runs = [training_run] + [
        training_run._replace(experiment=name)
        for name, experiment in builder.params.experiments.items()
        if experiment.runs_of == training_run.experiment
    ]
    return [
        JobStage(builder, run, name, definition)
        for run in runs
        for name, definition in build_run_stages(builder, run)
    ]


def _build_jobs(workspace: Workspace, names: Sequence[str]) -> dict[RunId, list[JobStage]]:
    """Return the stages of the job of each training run that the experiments `names` need."""
    check_pipeline(workspace)
    builder = StageBuilder(workspace)
    experiments = builder.params.experiments
    jobs = {}
    for name in names or experiments:
        if name not in experiments:
            raise make_unknown_name_error("params.yaml", "experiment", name, experiments)
        for run in builder.params.list_runs(experiments[name].runs_of or name):
            jobs[run] = _build_job_stages(builder, run)
    return jobs


def prepare_jobs(workspace: Workspace, names: Sequence[str]) -> list[str]:
    """Produce the inputs of the experiments `names`. Return the commands of the pending jobs."""
    jobs = _build_jobs(workspace, names)
    stages = {stage.name: stage for job in jobs.values() for stage in job}
    inputs = {dep for stage in stages.values() for dep in stage.definition["deps"]}
    upstream_stages = [
        name
        for name, definition in read_stages(workspace.root / "dvc.yaml").items()
        if name not in stages
        and not inputs.isdisjoint(map(get_entry_path, definition.get("outs", ())))
    ]
    _run_dvc(workspace, "repro", upstream_stages)
    # Hashed before `dvc status`, so that an edit in between invalidates the receipt.
    states = {name: stage.hash_state() for name, stage in stages.items()}
    for name in stages.keys() - _find_stale_stages(workspace, stages):
        write_text(stages[name].receipt_path, states[name])
    pending_models = {
        run: job[0].builder.params.experiments[run.experiment].model
        for run, job in jobs.items()
        if not all(stage.is_receipt_current() for stage in job)
    }
    _download_hub_weights(pending_models.values())
    log_status(f"{len(pending_models)} of {len(jobs)} jobs need to run.")
    return [format_stage_command("jobs run", run) for run in pending_models]


def _download_hub_weights(models: Iterable[ModelSettings]) -> None:
    from avgaze.training.model_factory import iter_hub_weights
    from avgaze.training.models.weights import fetch_hub_file

    weights_by_repository = {
        record["repository"]: (record, setting)
        for model in models
        for record, setting in iter_hub_weights(model)
    }
    for repository, (record, setting) in weights_by_repository.items():
        log_status(f"{repository}: in {fetch_hub_file(record, setting)}")


def run_job(workspace: Workspace, run: RunId) -> None:
    """Train and evaluate `run`. A restarted job skips the stages that it has finished."""
    builder = StageBuilder(workspace)
    stages = _build_job_stages(builder, builder.params.get_experiment(run).get_training_run(run))
    code_paths = {path for stage in stages for path in stage.input_paths if is_code_path(path)}
    code_digests = {path: _hash_path(path) for path in code_paths}  # Before it is imported.
    for stage in stages:
        # Shards that were read from S3 would give a receipt that matches any version of them.
        if missing := stage.list_missing_inputs():
            expected = "all inputs of the stage on a local disk"
            actual = f"missing: {format_list(missing)}"
            raise AvgazeError(stage.name, expected, actual, _RESUBMIT_FIX)
        if stage.is_receipt_current():
            log_status(f"{stage.name}: already finished")
            continue
        input_digest = stage.hash_inputs()
        run_stage = run_train_stage if stage is stages[0] else run_evaluate_stage
        run_stage(workspace, builder.params, stage.run)
        changed = [path for path, digest in code_digests.items() if _hash_path(path) != digest]
        if changed or stage.hash_inputs() != input_digest:
            expected = "code and data that do not change while the job runs"
            actual = f"changes in {format_list(sorted(changed)) if changed else 'its input data'}"
            raise AvgazeError(stage.name, expected, actual, _RESUBMIT_FIX)
        write_text(stage.receipt_path, stage.hash_state())


def record_jobs(workspace: Workspace, names: Sequence[str]) -> None:
    """Commit the stages with a current receipt to `dvc.lock`, and raise if others are stale."""
    jobs = _build_jobs(workspace, names).values()
    stale = _find_stale_stages(workspace, [stage.name for job in jobs for stage in job])
    finished: list[str] = []
    unfinished: list[str] = []
    for training, *evaluations in jobs:
        if training.name in stale and not training.is_receipt_current():
            unfinished.append(training.name)
            continue
        for stage in (training, *evaluations):
            if stage.name in stale:
                (finished if stage.is_receipt_current() else unfinished).append(stage.name)
    _run_dvc(workspace, "commit", finished, "--force")
    log_status(f"Recorded in dvc.lock: {format_list(finished)}")
    if unfinished:
        expected = "results of a job that finished with the current settings, code and data"
        actual = "no such results for these stages"
        raise AvgazeError(format_list(unfinished), expected, actual, _RESUBMIT_FIX)


def _find_stale_stages(workspace: Workspace, stages: Iterable[str]) -> set[str]:
    return set(json.loads(_run_dvc(workspace, "status", stages, "--json") or "{}"))


def _run_dvc(
    workspace: Workspace, subcommand: str, stages: Iterable[str], *options: str
) -> str | None:
    if not (stages := list(stages)):  # Without targets, DVC would process every stage.
        return None
    command = [sys.executable, "-m", "dvc", subcommand, *options, *stages]
    output = subprocess.PIPE if "--json" in options else 2  # stdout is for the list of jobs.
    result = subprocess.run(command, cwd=workspace.root, stdout=output, text=True)
    if result.returncode:
        fix = "fix the error that DVC printed above, then run this command again"
        raise AvgazeError(
            workspace.root,
            f"`dvc {subcommand}` to succeed",
            f"exit status {result.returncode}",
            fix,
        )
    return result.stdout
