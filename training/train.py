"""The train stage: one fold of one experiment."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from avgaze.artifacts.checkpoint_metadata import build_checkpoint_metadata, make_code_record
from avgaze.artifacts.manifest import MANIFEST_NAME, write_manifest
from avgaze.artifacts.run_manifest import describe_model_caveat
from avgaze.artifacts.schemas import (
    FlowManifest,
    RunRecord,
    ShardsManifest,
    WeightsManifest,
    WeightsOrigin,
)
from avgaze.artifacts.stage_context import enter_stage, format_stage_name
from avgaze.config.experiment import ExperimentSettings
from avgaze.core.errors import AvgazeError
from avgaze.core.progress import log_status
from avgaze.core.run_id import RunId
from avgaze.core.versions import OPENCV_DISTRIBUTION, get_package_versions
from avgaze.core.workspace import Workspace
from avgaze.filesystem.atomic import (
    create_scratch_directory,
    remove_path,
    write_group_atomically,
    write_text,
)
from avgaze.filesystem.csv_files import format_csv
from avgaze.filesystem.hashing import hash_file, hash_json
from avgaze.runtime.process_group import RankInfo, launch_workers
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.leakage import select_videos_by_role
from avgaze.training.data.sampling import VideoClips
from avgaze.training.engine.device import DeviceContext, count_devices, select_device_type
from avgaze.training.engine.distributed import DdpStrategy, SingleProcessStrategy
from avgaze.training.engine.trainer import DivergedError, Trainer
from avgaze.training.model_factory import RESULT_FILE_NAMES, build_model
from avgaze.training.models.base import SaliencyModel, SaliencyNetwork
from avgaze.training.models.baselines import CenterBaseline
from avgaze.training.models.custom import CustomNetwork
from avgaze.training.models.weights import WEIGHTS_FILE_NAME, read_weights, write_weights

_HISTORY_FILE_NAME = "history.csv"
_HISTORY_COLUMNS = ("epoch", "train_loss", "val_loss", "val_cc")


def train_run(workspace: Workspace, run_id: RunId, experiment: ExperimentSettings) -> None:
    """Train the run `run_id` of `experiment`, and write its run directory."""
    settings = experiment.training
    device_count = settings.devices if experiment.model.is_network else 1
    device_type = select_device_type(settings)
    if device_type != "cpu" and (available_count := count_devices(device_type)) < device_count:
        expected = f"{device_count} {device_type} devices"
        fix = "use a machine with more devices, or lower training.devices"
        raise AvgazeError("training.devices", expected, str(available_count), fix)
    stage = format_stage_name("train", run_id)
    label = f"train {run_id.experiment} {run_id.name.replace('-', ' ')}"
    tasks = [partial(_train_on_rank, workspace, run_id, experiment, label)] * device_count
    with (
        enter_stage(workspace, stage),
        create_scratch_directory(workspace.get_scratch_directory(stage)),
    ):
        try:
            summaries = launch_workers(label, tasks, memory_setting="training.batch_size")
        except DivergedError:
            # An earlier run's scores could be mistaken for this run's.
            for name in RESULT_FILE_NAMES:
                remove_path(workspace.get_run_directory(run_id) / name)
            raise
    log_status(summaries[0])


def _train_on_rank(
    workspace: Workspace,
    run_id: RunId,
    experiment: ExperimentSettings,
    label: str,
    rank_info: RankInfo,
) -> str:
    """Train in one process, write the run if it is rank 0, and return the final status line."""
    stage, settings = format_stage_name("train", run_id), experiment.training
    if run_id.seed is not None:
        settings = settings.model_copy(update={"seed": run_id.seed})
    device_context = DeviceContext.from_settings(settings, rank_info)
    strategy = SingleProcessStrategy()
    if rank_info.world_size > 1:
        store_path = workspace.get_scratch_directory(stage) / "rendezvous"
        strategy = DdpStrategy(rank_info, device_context.device, store_path)
    torch.manual_seed(settings.seed)
    model = build_model(experiment.model, workspace.root)

    uses_shipped_maps = settings.targets == "shipped"
    clip_dataset = ClipDataset(
        workspace, experiment.training_datasets, model.inputs, shipped_maps=uses_shipped_maps
    )
    needs_validation = isinstance(model, SaliencyNetwork) and settings.keep == "best"
    required_by_role = {"train": experiment.model.is_trainable, "val": needs_validation}
    videos, duplicates = select_videos_by_role(clip_dataset, run_id.fold, required_by_role, label)
    if settings.train_on_val:
        videos = {"train": videos["train"] + videos["val"], "val": []}
    record: RunRecord = {
        "kind": "run",
        "experiment": run_id.experiment,
        "fold": run_id.fold,
        "simulated": clip_dataset.is_simulated,
        "model": experiment.model.model_dump(),
        "training": settings.model_dump(),
        "inputs": clip_dataset.get_manifest_digests(),
        "frames": clip_dataset.get_frame_settings(),
        "flow": clip_dataset.get_flow_settings(),
        "videos": {
            "train": _group_video_names(videos["train"]),
            "val": _group_video_names(videos["val"]),
        },
        "withheld_copies": duplicates,
        "tools": get_package_versions("torch", "numpy", OPENCV_DISTRIBUTION),
        "code": make_code_record(__name__),
    }
    if isinstance(model, CustomNetwork):
        record["model_file"] = model.file_record

    checkpoint_directory = workspace.get_checkpoint_directory(stage)
    history: list[dict[str, Any]] = []
    if isinstance(model, SaliencyNetwork):
        record["starting_weights"] = model.load_starting_weights(
            partial(_load_published_weights, workspace)
        )
        if caveat := describe_model_caveat(record):
            log_status(f"{label}: {caveat}")
        # Only a checkpoint with the same settings, data and code is resumed.
        checkpoint_path = checkpoint_directory / f"{hash_json(record)}.pt"
        if rank_info.is_rank_zero:
            _remove_stale_features(checkpoint_path)
        trainer = Trainer(
            label=label,
            network=model.to(device_context.device),
            clip_dataset=clip_dataset,
            settings=settings,
            device_context=device_context,
            checkpoint_path=checkpoint_path,
            strategy=strategy,
        )
        summary = trainer.fit_network(videos["train"], videos["val"])
        record = {**record, **summary}
        history = trainer.state.history
    elif isinstance(model, CenterBaseline):
        model.fit_mean_map(clip_dataset, videos["train"])

    if rank_info.is_rank_zero:
        run_directory = workspace.get_run_directory(run_id)
        _write_run(run_directory, model, clip_dataset, history, record)
        remove_path(checkpoint_directory)
    if clip_dataset.is_simulated:
        label += " (simulated data)"
    if "kept_epoch" in record:
        return f"{label}: done, kept epoch {record['kept_epoch']}"
    return f"{label}: done"


def _remove_stale_features(checkpoint_path: Path) -> None:
    """Delete the feature directories of other configurations, because they are large."""
    for path in checkpoint_path.parent.glob("*"):
        if path.stem != checkpoint_path.stem and path.is_dir():
            remove_path(path)


def _write_run(
    run_directory: Path,
    model: SaliencyModel,
    clip_dataset: ClipDataset,
    history: list[dict[str, Any]],
    record: RunRecord,
) -> None:
    """Replace the run with the weights of `model`, `history`, and a manifest of `record`."""
    parents: list[tuple[str, ShardsManifest | FlowManifest]] = [
        *((dataset.digest, dataset.manifest) for dataset in clip_dataset.datasets.values()),
        *((flow.digest, flow.manifest) for flow in clip_dataset.flows.values()),
    ]
    metadata = build_checkpoint_metadata(record, parents, __name__)
    manifest_path = run_directory / MANIFEST_NAME
    with write_group_atomically(manifest_path, stale_names=RESULT_FILE_NAMES) as directory:
        write_text(directory / _HISTORY_FILE_NAME, format_csv(_HISTORY_COLUMNS, history))
        write_weights(model.state_dict(), directory, metadata)
        names = (WEIGHTS_FILE_NAME, _HISTORY_FILE_NAME)
        outputs = {name: hash_file(directory / name) for name in names}
        write_manifest(directory / MANIFEST_NAME, **record, outputs=outputs)


def _load_published_weights(
    workspace: Workspace, name: str
) -> tuple[dict[str, torch.Tensor], WeightsOrigin]:
    weights, manifest = read_weights(
        workspace.get_weights_directory(name),
        WeightsManifest,
        producer_command=f"avgaze weights {name}",
    )
    return weights, manifest["origin"]


def _group_video_names(videos: list[VideoClips]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for video in videos:
        names.setdefault(video.dataset, []).append(video.video)
    return names
