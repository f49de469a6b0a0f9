"""Registration of a user's dataset and its experiments in `params.yaml`."""

from collections.abc import Mapping
from typing import Any

from avgaze.artifacts.manifest import MANIFEST_NAME
from avgaze.config.base import validate_settings
from avgaze.config.experiment import ExperimentSettings
from avgaze.config.params import Params, load_params
from avgaze.config.yaml_files import create_round_trip_yaml, read_yaml, to_flow_style, write_yaml
from avgaze.core.errors import AvgazeError, format_list, make_unknown_name_error
from avgaze.core.progress import log_status
from avgaze.core.workspace import Workspace, is_offline
from avgaze.workspace_ops.presets import PRESETS

_DEFAULT_EXPERIMENT = "fast"


def add_params_entries(workspace: Workspace, **sections: Mapping[str, Any]) -> Params:
    """Set the entries of `sections` in params.yaml, preserving the rest of the file's text."""
    return _write_entries(_read_params_document(workspace), workspace, **sections)


def _read_params_document(workspace: Workspace) -> Any:
    return read_yaml(workspace.params_path, create_round_trip_yaml()) or {}


def _write_entries(document: Any, workspace: Workspace, **sections: Mapping[str, Any]) -> Params:
    for section, entries in sections.items():
        for name, entry in entries.items():
            document[section] = document.get(section) or {}
            document[section][name] = to_flow_style(entry, depth=1 if entry else 0)
    write_yaml(workspace.params_path, document)
    return load_params(workspace)


def check_experiment_names(
    params: Params, dataset: str, base_experiment: str | None, *, test_only: bool
) -> None:
    """Raise `AvgazeError` if the experiments for `dataset` could not be registered."""
    if base_experiment and base_experiment not in params.experiments:
        raise make_unknown_name_error(
            "--experiment", "experiment", base_experiment, params.experiments
        )
    if test_only and not _find_source_experiments(params, dataset, base_experiment):
        expected = f"for --test-only, an experiment without `runs_of` that does not use {dataset}"
        candidates = [base_experiment] if base_experiment else list(params.experiments)
        actual = f"only {format_list(candidates)}" if candidates else "0 experiments"
        raise AvgazeError("params.yaml", expected, actual, "omit --test-only")
    names = (
        [f"{dataset}-{e}" for e in _find_source_experiments(params, dataset, base_experiment)]
        if test_only
        else [dataset]
    )
    for name in names:
        if name in params.experiments and dataset not in params.experiments[name].scored_datasets:
            expected = f"the experiment name {name} to be unused"
            datasets = format_list(params.experiments[name].scored_datasets)
            actual = f"an experiment {name} with the test datasets {datasets}"
            raise AvgazeError("params.yaml", expected, actual, "give the dataset another name")


def _find_source_experiments(
    params: Params, dataset: str, base_experiment: str | None
) -> list[str]:
    return [
        name
        for name, experiment in params.experiments.items()
        if base_experiment in (None, name)
        and not experiment.runs_of
        and dataset not in experiment.train + experiment.scored_datasets
    ]


def register_test_experiments(
    workspace: Workspace, dataset: str, base_experiment: str | None
) -> None:
    """Add a table, and experiments that score existing runs on all of `dataset`.

    Each trained experiment gets one. If none has been trained, every experiment does.
    """
    params = load_params(workspace)
    source_experiments = _find_source_experiments(params, dataset, base_experiment)
    trained = [
        name
        for name in source_experiments
        if all(
            (workspace.get_run_directory(run) / MANIFEST_NAME).exists()
            for run in params.list_runs(name)
        )
    ]
    rows = {source: f"{dataset}-{source}" for source in trained or source_experiments}
    entries = {name: {"runs_of": source, "test_whole": [dataset]} for source, name in rows.items()}
    table = {"title": f"Existing runs on all of {dataset}", "rows": rows}
    _add_missing_entries(workspace, params, entries, {f"{dataset}-test-only": table})


def register_training_experiments(
    workspace: Workspace,
    dataset: str,
    base_experiment: str | None,
    fold: int,
    *,
    has_validation_set: bool,
) -> None:
    """Add a table, a center baseline and an experiment that trains on `fold` of `dataset`.

    The model and the training settings come from `base_experiment`, or from a preset's `fast`.
    """
    params = load_params(workspace)
    template = (
        params.experiments[base_experiment] if base_experiment else _load_default_experiment()
    )
    template_settings = template.model_dump(mode="json", exclude_unset=True)
    # A user's dataset has no precomputed maps, and an explicit validation list must be held out.
    excluded_keys = {"targets"} | (
        {"train_on_val"} if params.datasets[dataset].split.val else set()
    )
    training = {
        key: value
        for key, value in template_settings.get("training", {}).items()
        if key not in excluded_keys
    }
    data_settings = {"train": [dataset], "test": [dataset], "folds": [fold]}
    existing = params.experiments.get(dataset)
    name = (
        dataset
        if not existing or _has_same_training(existing, template)
        else f"{base_experiment}-on-{dataset}"
    )
    entries = {
        name: {
            "model": template_settings["model"],
            **data_settings,
            "training": training | ({} if has_validation_set else {"keep": "last"}),
        },
        f"{dataset}-centre": {"model": {"name": "centre"}, **data_settings},
    }
    rows = {base_experiment or _DEFAULT_EXPERIMENT: name, "Centre": f"{dataset}-centre"}
    table = {"title": f"Test videos of {dataset}", "rows": rows, "compare_with": rows["Centre"]}
    _add_missing_entries(workspace, params, entries, {dataset: table})


def _has_same_training(existing: ExperimentSettings, template: ExperimentSettings) -> bool:
    """Compare the model and the training settings, ignoring those that depend on the dataset."""
    dataset_specific_keys = {"targets", "train_on_val", "keep"}
    first, second = (
        (e.model, e.training.model_dump(exclude=dataset_specific_keys))
        for e in (existing, template)
    )
    return first == second


def _load_default_experiment() -> ExperimentSettings:
    """Return `fast` from the `small` preset, or offline from `demo`, which has random weights."""
    if offline := is_offline() or is_offline("HF_HUB_OFFLINE"):
        log_status(
            f"Offline, so `{_DEFAULT_EXPERIMENT}` starts from random weights "
            "instead of a pretrained encoder."
        )
    preset = PRESETS["demo" if offline else "small"]
    return validate_settings(
        ExperimentSettings, read_yaml(preset)["experiments"][_DEFAULT_EXPERIMENT], preset
    )


def _add_missing_entries(
    workspace: Workspace, params: Params, experiments: dict[str, Any], tables: dict[str, Any]
) -> None:
    """Add entries without overwriting any, as the user may have edited them. Tables gain rows."""
    new_experiments = {
        name: entry for name, entry in experiments.items() if name not in params.experiments
    }
    document = _read_params_document(workspace)
    for name in tables.keys() & params.tables.keys():
        rows = {label: e for label, e in tables[name]["rows"].items() if e in new_experiments}
        _add_rows(document["tables"][name]["rows"], rows)
    new_tables = {name: table for name, table in tables.items() if name not in params.tables}
    _write_entries(document, workspace, experiments=new_experiments, tables=new_tables)


def _add_rows(existing_rows: dict[str, Any], rows: Mapping[str, str]) -> None:
    if all(isinstance(row, str) for row in existing_rows.values()):  # No column headings.
        for label, experiment in rows.items():
            existing_rows[experiment if label in existing_rows else label] = experiment
