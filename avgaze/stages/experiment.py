"""The train and evaluate stages, which validate and lock their inputs."""

from avgaze.artifacts.stage_context import acquire_stage_read_locks, format_stage_name
from avgaze.config.params import Params
from avgaze.core.errors import AvgazeError
from avgaze.core.run_id import RunId
from avgaze.core.workspace import Workspace
from avgaze.guards.output_paths import check_stage_outputs
from avgaze.guards.shard_integrity import guard_shards


def run_train_stage(workspace: Workspace, params: Params, run: RunId) -> None:
    """Train `run`, after preparing its starting weights."""
    settings = params.get_experiment(run)
    if settings.runs_of:
        actual = f"{run.experiment}, which only scores the runs of {settings.runs_of}"
        fix = f"train {settings.runs_of} instead"
        raise AvgazeError("params.yaml", "an experiment without `runs_of`", actual, fix)
    check_stage_outputs(workspace, [workspace.get_run_directory(run)])
    from avgaze.training.train import train_run

    for weights in settings.model.published_weights:
        from avgaze.stages.weights import prepare_weights

        prepare_weights(workspace, params, weights, only_if_outdated=True)
    with guard_shards(workspace, settings.training_datasets, flow=settings.model.needs_flow):
        train_run(workspace, run, settings)


def run_evaluate_stage(workspace: Workspace, params: Params, run: RunId) -> None:
    """Score `run` on its test videos."""
    settings = params.get_experiment(run)
    check_stage_outputs(workspace, [workspace.get_run_directory(run)])
    from avgaze.training.evaluate import evaluate_run

    with (
        acquire_stage_read_locks(
            workspace, format_stage_name("train", settings.get_training_run(run))
        ),
        guard_shards(workspace, settings.scored_datasets, flow=settings.model.needs_flow),
    ):
        evaluate_run(workspace, run, settings)
