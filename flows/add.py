"""The flow that declares, ingests, checks and registers a user's dataset."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from avgaze.artifacts.dvc_files import check_lock_file
from avgaze.artifacts.stage_context import acquire_stage_write_lock, format_stage_name
from avgaze.config.base import validate_settings
from avgaze.config.dataset import DatasetSettings
from avgaze.config.declaration_loader import load_declaration
from avgaze.config.gaze_declaration import GazeDeclaration
from avgaze.config.params import Params, load_params
from avgaze.core.errors import LINE_BREAK, AvgazeError, format_list
from avgaze.core.workspace import Workspace
from avgaze.filesystem.atomic import create_scratch_directory, write_json, write_text
from avgaze.filesystem.change_detection import FileChangeGuard
from avgaze.flows.artifacts import create_text_artifact
from avgaze.flows.definition import define_flow
from avgaze.flows.ingest import ingest_inventory
from avgaze.flows.parameters import WorkerCount, resolve_workspace
from avgaze.guards.output_paths import check_stage_outputs
from avgaze.pipeline.sync import edit_settings, sync_pipeline
from avgaze.pipeline.transaction import FileTransaction
from avgaze.preprocessing.discovery.declaration_inference import infer_declaration
from avgaze.preprocessing.discovery.split_seed import choose_split_seed
from avgaze.preprocessing.discovery.user_files import find_user_files
from avgaze.preprocessing.gaze.schema import SharedGaze
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.preprocessing.sources.inventory import SourceInventory, build_inventory
from avgaze.preprocessing.sources.source import Source
from avgaze.preprocessing.splits.assignment import validate_split_lists
from avgaze.runtime.resources import get_cpu_count
from avgaze.workspace_ops.dataset_links import LinkPlan
from avgaze.workspace_ops.declaration_file import DeclarationFile
from avgaze.workspace_ops.registration import (
    add_params_entries,
    check_experiment_names,
    register_test_experiments,
    register_training_experiments,
)

if TYPE_CHECKING:
    from avgaze.preprocessing.quality import DatasetCheck

_DATASET_KEYS = (
    "sigma_degrees",
    "accept_damage",
    "accept_findings",
    "accept_unusable_files",
    "without",
)
_DECLARATION_KEYS = {*GazeDeclaration.model_fields, *_DATASET_KEYS}


@dataclass(frozen=True)
class AddResult:
    """The declaration, shard directory, quality check and experiments of an added dataset."""

    declaration: Path
    shards: Path
    check: DatasetCheck
    experiments: list[str]


# The declaration's own validation names the expected values, so Prefect's is off.
@define_flow("add", run_name="{name}", validate_parameters=False)
def add(
    name: str,
    *,
    videos: str | Path | None = None,
    gaze: str | Path | None = None,
    workspace: str | Path | None = None,
    test_only: bool = False,
    experiment: str | None = None,
    test: Sequence[str] = (),
    val: Sequence[str] = (),
    without: Sequence[str] = (),
    workers: WorkerCount | None = None,
    reader: str | None = None,
    columns: dict[str, str] | None = None,
    names: dict[str, str] | None = None,
    clock: str | None = None,
    first_frame: int | None = None,
    time_unit: str | None = None,
    onset: str | None = None,
    messages: dict[str, str] | None = None,
    units: str | None = None,
    origin: str | None = None,
    screen: Sequence[int] | None = None,
    placement: str | Sequence[float] | None = None,
    screen_cm: Sequence[float] | None = None,
    distance_cm: float | None = None,
    lost_at_zero: bool | None = None,
    correct: dict[str, Any] | None = None,
    sigma_degrees: float | None = None,
    accept_damage: Sequence[str] = (),
    accept_findings: Sequence[str] = (),
    accept_unusable_files: Sequence[str] = (),
) -> AddResult:
    """Declare, ingest, check and register your own recordings, as `avgaze add` does.

    Each parameter is an option of that command or a key of the declaration. After an `AvgazeError`
    the workspace is unchanged, unless the error is a finding of the alignment audit.
    """
    options = {
        key: value
        for key, value in locals().items()
        if key in _DECLARATION_KEYS and value not in (None, (), [], {})
    }
    paths, workers = resolve_workspace(workspace), workers or get_cpu_count()
    # `sync` would detect a corrupt dvc.lock only after the ingest.
    check_lock_file(paths.root / "dvc.lock")
    declaration = DeclarationFile(paths, name)
    stage = format_stage_name("ingest", name)

    # Locked from the start, so that no command reads shards that may be rolled back.
    with (
        acquire_stage_write_lock(paths, stage),
        acquire_stage_write_lock(paths, format_stage_name("fetch", name)),
    ):
        params = load_params(paths)
        if not declaration.path.exists() and not (videos and gaze):
            expected = f"--videos and --gaze, because {name} has no declaration yet"
            actual = f"--videos {videos or 'is missing'}, --gaze {gaze or 'is missing'}"
            raise AvgazeError("avgaze add", expected, actual, "pass both options")
        check_experiment_names(params, name, experiment, test_only=test_only)
        files = find_user_files(paths.root, videos, gaze)
        is_in_use = bool(_list_dataset_experiments(params, name))
        links = LinkPlan(declaration, files, is_in_use=is_in_use)
        transaction = FileTransaction(paths, stage)
        output_paths = _list_output_paths(paths, name)
        marker_path = paths.get_incomplete_marker_path(name)
        generated_paths = [*output_paths, marker_path]
        user_editable = [*links.changed_paths, declaration.reader_path, declaration.path]
        with (
            transaction.roll_back_on_error(generated_paths, user_editable=user_editable),
            links.remap_links_in_errors(),
            create_scratch_directory(
                paths.get_scratch_directory(f"add-{name}")
            ) as scratch_directory,
        ):
            if gaze:
                write_text(marker_path, "")
            with transaction.record_edits():
                _write_declaration(declaration, links, options, has_linked_videos=files.has_videos)
            check_stage_outputs(paths, output_paths)  # The new links are sources too.
            entry = _get_params_entry(params, name)
            if without:
                entry.pop("videos", None)
            inventory, shared_gaze = _complete_declaration(
                declaration,
                _validate_params_entry(paths, name, entry),
                transaction,
                scratch_directory,
            )
            if split := _choose_split(params, inventory, {"test": test, "val": val}):
                entry["split"] = split
            settings = _validate_params_entry(paths, name, entry)
            if test or val:
                validate_split_lists("--test and --val", settings.split, inventory.videos, ())
            shard_directory = ingest_inventory(inventory, shared_gaze, settings, workers)
            del shared_gaze  # The check needs the memory.
            check = _check_shards(paths, name, workers)
            # Locked this late, so that a rollback never reverts edits made during the ingest.
            with edit_settings(paths):
                is_listed = name in load_params(paths).datasets
                if not is_listed or entry != _get_params_entry(params, name):
                    add_params_entries(paths, datasets={name: entry})
                accepted_findings = load_declaration(paths, name).accept_findings
                experiments = []
                if not check.list_unaccepted_findings(accepted_findings):
                    experiments = _register_experiments(paths, name, experiment, test_only)
                sync_pipeline(paths)
    result = AddResult(declaration.path, shard_directory, check, experiments)
    _report_result(paths, name, result, test_only)
    return result


def _list_output_paths(workspace: Workspace, name: str) -> list[Path]:
    return [
        workspace.get_receipt_path(name),
        workspace.get_shard_directory(name),
        workspace.get_quality_path(name),
        workspace.get_provenance_path(format_stage_name("fetch", name)),
        workspace.get_provenance_path(format_stage_name("ingest", name)),
    ]


def _write_declaration(
    declaration: DeclarationFile,
    links: LinkPlan,
    options: dict[str, Any],
    *,
    has_linked_videos: bool,
) -> None:
    """Create the `links`, and declare them with the `options` that the user gave."""
    gaze_keys = {key: value for key, value in options.items() if key not in _DATASET_KEYS}
    if "reader" in gaze_keys:
        gaze_keys["reader"] = declaration.import_reader(str(gaze_keys["reader"]))
    links.create_links()
    declaration.update_keys(
        {key: options[key] for key in _DATASET_KEYS if key in options},
        gaze_keys,
        has_linked_videos=has_linked_videos,
        gaze_pattern=links.gaze_pattern,
    )


def _complete_declaration(
    declaration: DeclarationFile,
    settings: DatasetSettings,
    transaction: FileTransaction,
    scratch_directory: Path,
) -> tuple[SourceInventory, SharedGaze | None]:
    """Read the user's files, print the summary, and declare the keys that the files determine.

    Return the inventory and the gaze, so that ingest does not list or parse the files again.
    """
    # After an edit by the user, the gaze would not match the declaration that ingest records.
    with FileChangeGuard([declaration.path]):
        source = Source.from_workspace(declaration.workspace, declaration.dataset, settings.variant)
        inventory = build_inventory(source, settings.videos, scratch_directory)
        inferred = infer_declaration(inventory)
    print("\n".join(inferred.summary_lines), flush=True)
    with transaction.record_edits():
        declaration.update_keys(inferred.dataset_keys, inferred.gaze_keys)
    source.workspace.get_incomplete_marker_path(source.dataset).unlink(missing_ok=True)
    source.reload_declaration()
    return inventory, inferred.gaze


def _choose_split(
    params: Params, inventory: SourceInventory, videos_by_role: dict[str, Sequence[str]]
) -> dict[str, Any]:
    """Return the dataset's new `split` for params.yaml; empty to keep the current one."""
    source = inventory.source
    if any(videos_by_role.values()):
        return {role: list(videos) for role, videos in videos_by_role.items() if videos}
    if source.dataset in params.datasets or source.declaration.folds:
        return {}
    return {"folds": 3, "seed": choose_split_seed(inventory.videos)}


def _check_shards(workspace: Workspace, name: str, workers: int) -> DatasetCheck:
    """Run the quality check on the shards of `name`, and print and store its result."""
    from avgaze.preprocessing.quality import check_dataset  # SciPy would delay the first output.

    check = check_dataset(workspace.get_shard_directory(name), workers=workers)
    # For a report that is written before `dvc repro` runs the quality stage.
    write_json(workspace.get_quality_path(name), check.as_json())
    text = check.format_text(tables=False)
    print(text, flush=True)
    create_text_artifact("check", name, text)
    return check


def _get_params_entry(params: Params, name: str) -> dict[str, Any]:
    return params.datasets.get(name, DatasetSettings()).model_dump(mode="json", exclude_unset=True)


def _validate_params_entry(
    workspace: Workspace, name: str, entry: dict[str, Any]
) -> DatasetSettings:
    params = validate_settings(Params, {"datasets": {name: entry}}, workspace.params_path)
    return params.datasets[name]


def _register_experiments(
    workspace: Workspace, name: str, base_experiment: str | None, test_only: bool
) -> list[str]:
    # Checked again, because params.yaml may have changed during the ingest.
    check_experiment_names(load_params(workspace), name, base_experiment, test_only=test_only)
    if test_only:
        register_test_experiments(workspace, name, base_experiment)
    elif base_experiment or not _list_dataset_experiments(load_params(workspace), name):
        _register_training(workspace, name, base_experiment)
    return _list_dataset_experiments(load_params(workspace), name)


def _list_dataset_experiments(params: Params, dataset: str) -> list[str]:
    return [
        name
        for name, experiment in params.experiments.items()
        if dataset in experiment.train + experiment.scored_datasets
    ]


def _register_training(workspace: Workspace, name: str, base_experiment: str | None) -> None:
    dataset = StoredDataset(workspace.get_shard_directory(name))

    def has_gaze(fold: int, role: str) -> bool:
        return any(
            len(dataset.find_frames_with_gaze(video))
            for video in dataset.list_split_videos(fold, role)
        )

    folds = sorted(set(dataset.read_table("splits.parquet")["fold"].to_pylist()))
    usable_folds = [fold for fold in folds if has_gaze(fold, "train") and has_gaze(fold, "test")]
    if usable_folds:
        fold = min(usable_folds, key=lambda fold: not has_gaze(fold, "val"))
        register_training_experiments(
            workspace, name, base_experiment, fold, has_validation_set=has_gaze(fold, "val")
        )


def _report_result(workspace: Workspace, name: str, result: AddResult, test_only: bool) -> None:
    declaration = result.declaration.relative_to(workspace.root)
    rerun_command = f"avgaze add {name} --test-only" if test_only else f"avgaze add {name}"
    if findings := result.check.list_unaccepted_findings(
        load_declaration(workspace, name).accept_findings
    ):
        codes = ", ".join(dict.fromkeys(finding.code for finding in findings))
        fixes = [
            f"inspect the gaze with `avgaze preview {name} {shlex.quote(findings[0].videos[0])}`",
            f"apply the correction in {declaration}, or add `accept_findings: [{codes}]`",
            f"then run `{rerun_command}`. The shards are kept, but no experiment is added yet",
        ]
        actual = f";{LINE_BREAK}".join(finding.message for finding in findings)
        expected = "gaze that is aligned with the video"
        raise AvgazeError(name, expected, actual, f";{LINE_BREAK}".join(fixes))
    print(f"Added {name}; its declaration is {declaration}.")
    if result.experiments:
        known_tables = load_params(workspace).tables
        tables = [
            format_stage_name("table", table)
            for table in (name, f"{name}-test-only")
            if table in known_tables
        ]
        print(f"Experiments on {name}: {format_list(result.experiments)}.")
        tables_hint = f", or `dvc repro {' '.join(tables)}` for only these" if tables else ""
        print(f"Run `dvc repro`{tables_hint}.")
    else:
        print(
            f"{name} has too few distinct videos for a training and a test set, so no experiment "
            f"was added. To score existing runs on it, run `{rerun_command} --test-only`."
        )
