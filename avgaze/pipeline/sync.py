"""Generation and validation of `dvc.yaml`, from `params.yaml` and the dataset declarations."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ruamel.yaml import YAML

from avgaze.artifacts.source_links import format_link_command, list_links, repair_links
from avgaze.artifacts.stage_context import acquire_stage_write_lock
from avgaze.config.declaration_loader import list_declaration_chain, load_declaration
from avgaze.config.params import load_params
from avgaze.config.yaml_files import create_round_trip_yaml, read_yaml, to_flow_style, write_yaml
from avgaze.core.errors import AvgazeError, format_list
from avgaze.core.progress import log_status
from avgaze.core.workspace import PACKAGE_DIRECTORY, PRESET_DIRECTORY, Workspace
from avgaze.filesystem.atomic import write_text
from avgaze.guards.output_paths import check_stage_outputs
from avgaze.pipeline.code_links import (
    add_missing_ignore_patterns,
    is_linked_code_current,
    list_linked_packages,
    update_code_links,
)
from avgaze.pipeline.dataset_stages import build_dataset_stages
from avgaze.pipeline.experiment_stages import build_run_stages, build_weights_stage
from avgaze.pipeline.push_policy import find_stages_with_restricted_frames
from avgaze.pipeline.report_stages import build_report_stages
from avgaze.pipeline.stage_builder import (
    GENERATED_META,
    StageBuilder,
    StageDefinition,
    get_entry_path,
)
from avgaze.pipeline.transaction import FileTransaction

CHECK_STAGE = "check-settings"
_SETTINGS_LOCK = "settings"
_HEADER = "Written by `avgaze sync` from params.yaml. Stages that you add are kept."


def _build_all_stages(builder: StageBuilder) -> dict[str, StageDefinition]:
    stages = [(CHECK_STAGE, _build_check_stage(builder))]
    for dataset in builder.params.datasets:
        stages += build_dataset_stages(builder, dataset)
    experiments = builder.params.experiments
    for weights in {w: None for e in experiments.values() for w in e.model.published_weights}:
        stages.append(build_weights_stage(builder, weights))
    for name in experiments:
        for run in builder.params.list_runs(name):
            stages += build_run_stages(builder, run)
    stages += build_report_stages(builder)
    return dict(stages)


def _build_check_stage(builder: StageBuilder) -> StageDefinition:
    # Every fetch depends on this stage, so it runs first. Its constant output invalidates nothing.
    inputs = [builder.workspace.params_path, *list_linked_packages()]
    inputs += [
        list_declaration_chain(builder.workspace, name)[0] for name in builder.params.datasets
    ]
    return {
        "cmd": "avgaze sync --check",
        "deps": builder.format_paths(inputs),
        # Not cached, because DVC's run-cache would skip the check for settings that passed before.
        "outs": [{builder.format_path(builder.workspace.settings_check_path): {"cache": False}}],
        "meta": to_flow_style(GENERATED_META),
    }


def _build_stages_and_plots(builder: StageBuilder) -> tuple[dict[str, StageDefinition], list[Any]]:
    """Return the generated stages and their plots. Only top-level plots allow several curves."""
    stages = _build_all_stages(builder)
    # Checked here, because DVC deletes a stage's outputs before it starts the stage's command.
    outputs = (out for s in stages.values() for out in (*s["outs"], *s.get("metrics", ())))
    check_stage_outputs(
        builder.workspace, (builder.workspace.root / get_entry_path(o) for o in outputs)
    )
    return stages, [plot for stage in stages.values() for plot in stage.pop("plots", [])]


def _read_pipeline(workspace: Workspace) -> Any:
    path = workspace.root / "dvc.yaml"
    document = read_yaml(path, create_round_trip_yaml()) if path.exists() else None
    return document or create_round_trip_yaml().load(f"# {_HEADER}\nstages:\nplots:\n")


def _select_generated_stages(document: Any) -> dict[str, StageDefinition]:
    stages = document.get("stages") or {}
    return {name: stage for name, stage in stages.items() if stage.get("meta") == GENERATED_META}


@contextmanager
def edit_settings(workspace: Workspace) -> Iterator[None]:
    """Lock the workspace's settings against other commands, and roll them back on an error."""
    transaction = FileTransaction(workspace, _SETTINGS_LOCK)
    paths = [workspace.root / name for name in ("params.yaml", "dvc.yaml", PRESET_DIRECTORY)]
    with (
        acquire_stage_write_lock(workspace, _SETTINGS_LOCK, wait=True),
        transaction.roll_back_on_error(paths),
    ):
        yield


def sync_pipeline(workspace: Workspace) -> list[str]:
    """Update `dvc.yaml` and the links in `code/`. Return one message for each change."""
    with acquire_stage_write_lock(workspace, _SETTINGS_LOCK, wait=True):
        return _sync_locked_pipeline(workspace)


def _sync_locked_pipeline(workspace: Workspace) -> list[str]:
    for source_directory in workspace.get_raw_directory("").glob("*/"):
        repair_links(source_directory)
    builder = StageBuilder(workspace)
    stages, plots = _build_stages_and_plots(builder)
    document = _read_pipeline(workspace)
    previous_stages = _select_generated_stages(document)
    user_stages = {
        n: stage for n, stage in (document.get("stages") or {}).items() if n not in previous_stages
    }
    if conflicts := user_stages.keys() & stages.keys():
        raise AvgazeError(
            workspace.root / "dvc.yaml",
            "custom stage names that differ from those that `avgaze sync` generates",
            f"custom stages named {format_list(sorted(conflicts))}",
            "rename or delete those stages",
        )
    previous_outputs = {
        get_entry_path(out) for stage in previous_stages.values() for out in stage.get("outs", [])
    }
    user_plots = [
        plot for plot in document.get("plots") or [] if get_entry_path(plot) not in previous_outputs
    ]
    changes = _describe_stage_changes(previous_stages, stages)
    # Updated in place, to preserve the comments between the user's stages.
    document["stages"] = document.get("stages") or {}
    for name in previous_stages.keys() - stages.keys():
        del document["stages"][name]
    document["stages"].update(stages)
    document["plots"] = plots + user_plots
    _remove_from_lock_file(workspace, list(find_stages_with_restricted_frames(builder, stages)))
    path = workspace.root / "dvc.yaml"
    previous_content = path.read_bytes() if path.exists() else None
    write_yaml(path, document)
    if not changes and path.read_bytes() != previous_content:
        changes.append("Rewrote the plots or the formatting of dvc.yaml; no stage changed.")
    if not workspace.is_checkout and update_code_links(workspace):
        changes.append("Linked code/ to the installed package.")
    if patterns := add_missing_ignore_patterns(workspace):
        changes.append(f"Added to .dvcignore: {format_list(patterns)}.")
    return changes


def _describe_stage_changes(
    old: dict[str, StageDefinition], new: dict[str, StageDefinition]
) -> list[str]:
    names_by_change = {
        "Added to": [name for name in new if name not in old],
        "Changed in": [name for name in new if name in old and old[name] != new[name]],
        "Removed from": [name for name in old if name not in new],
    }
    return [
        f"{change} dvc.yaml: {format_list(names)}."
        for change, names in names_by_change.items()
        if names
    ]


def _remove_from_lock_file(workspace: Workspace, stages: list[str]) -> None:
    if not stages:
        return
    path, yaml = workspace.root / "dvc.lock", YAML()  # The default indentation is DVC's.
    lock = read_yaml(path, yaml)
    for name in stages:
        del lock["stages"][name]
    write_yaml(path, lock, yaml)
    log_status(
        "Removed from dvc.lock, because their outputs may contain frames that are not shareable: "
        f"{format_list(stages)}. `dvc push` skips them until `dvc repro` has rerun them."
    )


def describe_missing_sources(workspace: Workspace) -> Iterator[str]:
    """Yield a warning for each user dataset whose source files are missing.

    This is not an error, because `dvc repro --allow-missing` can use shards that were pulled.
    """
    for name, settings in load_params(workspace).datasets.items():
        declaration = load_declaration(workspace, name, settings.variant)
        paths = [
            workspace.get_raw_directory(declaration.source) / part
            for part in declaration.source_paths
        ]
        paths += [link for path in paths for link in list_links(path)]
        if declaration.is_user_dataset and not all(path.exists() for path in paths):
            yield (
                f"The files of {name} are not on this machine, so `dvc repro` stops at "
                f"fetch-{name}. Link them with `{format_link_command(name)}`, or "
                "work from its stored shards with `dvc repro --allow-missing`."
            )


def check_pipeline(workspace: Workspace) -> None:
    """Raise `AvgazeError` if `sync_pipeline` would change a stage or the code that DVC tracks."""
    expected, actual = (
        _build_stages_and_plots(StageBuilder(workspace))[0],
        _select_generated_stages(_read_pipeline(workspace)),
    )
    outdated = [name for name in expected | actual if expected.get(name) != actual.get(name)]
    if outdated or not (workspace.is_checkout or is_linked_code_current(workspace)):
        raise AvgazeError(
            workspace.root / "dvc.yaml",
            "stages that match params.yaml and the installed code",
            f"outdated stages: {format_list(outdated)}"
            if outdated
            else f"a code/ directory that differs from the installed package {PACKAGE_DIRECTORY}",
            "run `avgaze sync`, then `dvc repro` again",
        )
    if not workspace.settings_check_path.exists():
        write_text(workspace.settings_check_path, "dvc.yaml matched params.yaml\n")
