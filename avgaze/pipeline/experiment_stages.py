"""Definitions of the weights, train and evaluate stages of an experiment."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from avgaze.artifacts.manifest import MANIFEST_NAME
from avgaze.config.experiment import ExperimentSettings
from avgaze.config.model import CustomModelSettings, PublishedWeights
from avgaze.core.run_id import RunId
from avgaze.core.workspace import Workspace, is_url
from avgaze.pipeline.stage_builder import StageBuilder, StageDefinition

_LOSS_PLOT = {"x": "epoch", "y": ["train_loss", "val_loss"], "y_label": "loss"}
_SCORE_PLOT = {"template": "bar_horizontal", "x": "cc", "y": "name", "y_label": "video"}


def build_weights_stage(
    builder: StageBuilder, name: PublishedWeights
) -> tuple[str, StageDefinition]:
    """Return the name and the definition of the stage that prepares the weights `name`."""
    workspace, location = builder.workspace, builder.params.weights.get(name)
    local_files = []
    if location and not is_url(location):
        local_files.append(workspace.root / Path(location).expanduser())
    return builder.build_stage(
        ("weights", name),
        inputs=[workspace.settings_check_path, *local_files],
        modules=["avgaze.stages.weights"],
        params=[f"weights.{name}"],
        outs=[workspace.get_weights_directory(name)],
        git_tracked_outs=[] if local_files else [workspace.get_weight_pins_path(name)],
    )


def build_run_stages(builder: StageBuilder, run: RunId) -> Iterator[tuple[str, StageDefinition]]:
    """Yield the train and evaluate stages of `run`. With `runs_of` there is no train stage."""
    experiment = builder.params.experiments[run.experiment]
    if not experiment.runs_of:
        yield _build_train_stage(builder, run, experiment)
    yield _build_evaluate_stage(builder, run, experiment)


def list_result_files(builder: StageBuilder, run: RunId) -> list[Path]:
    """Return the outputs of the evaluate stage of `run` that tables read."""
    uses_audio = builder.params.experiments[run.experiment].model.uses_audio
    names = ["videos.csv", *(["sound.csv"] if uses_audio else []), "evaluation.json"]
    return [builder.workspace.get_run_directory(run) / name for name in names]


def _build_train_stage(
    builder: StageBuilder, run: RunId, experiment: ExperimentSettings
) -> tuple[str, StageDefinition]:
    workspace = builder.workspace
    data_directories = _list_data_directories(workspace, experiment, experiment.training_datasets)
    history_path = workspace.get_run_directory(run) / "history.csv"
    return builder.build_stage(
        ("train", run),
        inputs=[
            *(data_directories or [workspace.settings_check_path]),
            *map(workspace.get_weights_directory, experiment.model.published_weights),
            *_list_custom_code(workspace, experiment),
        ],
        modules=["avgaze.training.train"],
        params=[f"experiments.{run.experiment}.{key}" for key in ("model", "train", "training")],
        outs=[*_list_checkpoint_files(workspace, run), history_path],
        plots={history_path: _LOSS_PLOT} if experiment.model.is_network else {},
    )


def _build_evaluate_stage(
    builder: StageBuilder, run: RunId, experiment: ExperimentSettings
) -> tuple[str, StageDefinition]:
    workspace = builder.workspace
    run_directory = workspace.get_run_directory(run)
    return builder.build_stage(
        ("evaluate", run),
        inputs=[
            *_list_checkpoint_files(workspace, experiment.get_training_run(run)),
            *_list_data_directories(workspace, experiment, experiment.scored_datasets),
            *map(workspace.get_shard_directory, experiment.training_datasets),
            *_list_custom_code(workspace, experiment),
        ],
        modules=["avgaze.training.evaluate"],
        params=[
            f"experiments.{run.experiment}.{key}" for key in ("test", "test_whole", "protocol")
        ],
        outs=[
            run_directory / "scores.parquet",
            run_directory / "examples.png",
            run_directory / "extremes.parquet",
            *list_result_files(builder, run),
        ],
        metrics=[run_directory / "metrics.json"],
        plots={run_directory / "videos.csv": _SCORE_PLOT, run_directory / "examples.png": None},
    )


def _list_data_directories(
    workspace: Workspace, experiment: ExperimentSettings, datasets: Iterable[str]
) -> list[Path]:
    directories = []
    for dataset in datasets:
        directories.append(workspace.get_shard_directory(dataset))
        if experiment.model.needs_flow:
            directories.append(workspace.get_flow_directory(dataset))
    return directories


def _list_checkpoint_files(workspace: Workspace, run: RunId) -> list[Path]:
    run_directory = workspace.get_run_directory(run)
    return [run_directory / "model.safetensors", run_directory / MANIFEST_NAME]


def _list_custom_code(workspace: Workspace, experiment: ExperimentSettings) -> list[Path]:
    model = experiment.model
    return [workspace.root / model.file] if isinstance(model, CustomModelSettings) else []
