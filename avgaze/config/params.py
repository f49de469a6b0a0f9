"""Loading `params.yaml` and checking its sections against each other."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from avgaze.config.base import Identifier, InvalidSettingError, Settings, load_settings
from avgaze.config.dataset import DatasetSettings, SplitSettings
from avgaze.config.declaration import Declaration
from avgaze.config.declaration_loader import load_declaration
from avgaze.config.experiment import ExperimentSettings
from avgaze.config.model import PublishedWeights
from avgaze.config.optical_flow import FlowSettings
from avgaze.config.table import TableSettings
from avgaze.core.errors import AvgazeError, format_list, make_unknown_name_error
from avgaze.core.run_id import RunId
from avgaze.core.workspace import Workspace

_EmptyAsDict = BeforeValidator(lambda section: {} if section is None else section)
_TRAINING_KEYS = ("model", "train", "training", "folds", "seeds")


def _resolve_runs_of(experiments: Any) -> Any:
    """Copy the training settings into each experiment from the one that its `runs_of` names."""
    if not isinstance(experiments, dict):
        return {} if experiments is None else experiments
    sections = {name: values for name, values in experiments.items() if isinstance(values, dict)}
    source_sections = {
        name: values for name, values in sections.items() if not values.get("runs_of")
    }
    resolved = dict(experiments)
    for name in sections.keys() - source_sections.keys():
        if (source_name := str(sections[name]["runs_of"])) not in source_sections:
            raise InvalidSettingError(
                make_unknown_name_error(
                    f"{name}.runs_of", "experiment", source_name, source_sections
                )
            )
        if conflicting_keys := [key for key in _TRAINING_KEYS if key in sections[name]]:
            expected = f"no training settings, because `runs_of` takes them from {source_name}"
            actual = f"`{format_list(conflicting_keys)}`"
            raise InvalidSettingError(AvgazeError(name, expected, actual, "remove those settings"))
        inherited = {
            key: value
            for key, value in source_sections[source_name].items()
            if key in _TRAINING_KEYS
        }
        resolved[name] = sections[name] | inherited
    return resolved


class Params(Settings):
    """The contents of `params.yaml`."""

    preset: Identifier | None = None
    datasets: Annotated[dict[Identifier, DatasetSettings], _EmptyAsDict] = {}
    optical_flow: FlowSettings = FlowSettings()
    weights: Annotated[dict[PublishedWeights, str], _EmptyAsDict] = {}  # A URL or a file.
    experiments: Annotated[
        dict[Identifier, ExperimentSettings], BeforeValidator(_resolve_runs_of)
    ] = {}
    tables: Annotated[dict[Identifier, TableSettings], _EmptyAsDict] = {}

    def list_runs(self, name: str) -> list[RunId]:
        """Return the runs of the experiment `name`: one for each fold and seed."""
        return self.experiments[name].list_runs(name)

    def get_experiment(self, run: RunId) -> ExperimentSettings:
        """Return the experiment of `run`, or raise if it has no run with that fold and seed."""
        name, fold, seed = run
        if name not in self.experiments:
            raise make_unknown_name_error("params.yaml", "experiment", name, self.experiments)
        experiment = self.experiments[name]
        for option, value, valid_values in (
            ("fold", fold, experiment.folds),
            ("seed", seed, experiment.seeds),
        ):
            if value not in (valid_values or [None]):
                raise AvgazeError(
                    f"params.yaml: experiments.{name}.{option}s",
                    f"one of the {option}s {format_list(valid_values)}"
                    if valid_values
                    else f"no --{option}",
                    f"no --{option}" if value is None else f"--{option} {value}",
                    f"correct --{option}, or add the {option} to that list in params.yaml",
                )
        return experiment


def load_params(workspace: Workspace) -> Params:
    """Load `params.yaml`, and validate it against the declarations of its datasets."""
    params = load_settings(Params, workspace.params_path)
    declarations = {
        name: load_declaration(workspace, name, settings.variant)
        for name, settings in params.datasets.items()
    }
    fold_counts = {
        name: _count_folds(workspace, name, settings.split, declarations[name])
        for name, settings in params.datasets.items()
    }
    for name, experiment in params.experiments.items():
        subject = f"{workspace.params_path}: experiments.{name}"
        for dataset in experiment.train + experiment.scored_datasets:
            if dataset not in params.datasets:
                load_declaration(workspace, dataset)
                raise AvgazeError(
                    subject,
                    f"datasets listed under `datasets`: {format_list(params.datasets)}",
                    repr(dataset),
                    f"add `{dataset}: {{}}` under `datasets`",
                )
            if (
                dataset not in experiment.test_whole
                and max(experiment.folds) > fold_counts[dataset]
            ):
                raise AvgazeError(
                    f"{subject}.folds",
                    f"folds up to {fold_counts[dataset]}, the fold count of {dataset}",
                    format_list(experiment.folds),
                    f"correct the list, or datasets.{dataset}.split",
                )
        _check_density_maps(subject, experiment, params, declarations)
    for name, table in params.tables.items():
        _check_table(f"{workspace.params_path}: tables.{name}", table, params)
    return params


def _count_folds(
    workspace: Workspace, dataset: str, split: SplitSettings, declaration: Declaration
) -> int:
    fold_count = split.count_folds(declaration.folds)
    if "folds" in split.model_fields_set and split.folds != fold_count:
        raise AvgazeError(
            f"{workspace.params_path}: datasets.{dataset}.split.folds",
            f"{fold_count}, the number of published folds of {dataset}",
            str(split.folds),
            "remove this setting, or list test videos of your own under `test`",
        )
    return fold_count


def _check_density_maps(
    subject: str,
    experiment: ExperimentSettings,
    params: Params,
    declarations: dict[str, Declaration],
) -> None:
    """Raise if the protocol needs density maps that a dataset lacks, before any training starts."""
    if experiment.protocol != "stavis":
        return
    for dataset in experiment.scored_datasets:
        declaration = declarations[dataset]
        if not declaration.maps and (
            declaration.variant is None or params.datasets[dataset].variant
        ):
            expected = "datasets that ship density maps, for the protocol `stavis`"
            actual = f"{dataset}, which has no density maps"
            raise AvgazeError(subject, expected, actual, "use the protocol `standard`")


def _check_table(subject: str, table: TableSettings, params: Params) -> None:
    for name in table.experiments:
        if name not in params.experiments:
            raise make_unknown_name_error(f"{subject}.rows", "experiment", name, params.experiments)
    experiments = [params.experiments[name] for name in table.experiments]
    if len(protocols := {experiment.protocol for experiment in experiments}) > 1:
        actual = format_list(sorted(protocols))
        raise AvgazeError(subject, "rows of one protocol", actual, "define one table per protocol")
    scored_datasets = dict.fromkeys(
        dataset for experiment in experiments for dataset in experiment.scored_datasets
    )
    for dataset in table.datasets:
        if dataset not in scored_datasets:
            raise make_unknown_name_error(
                f"{subject}.datasets", "scored dataset", dataset, scored_datasets
            )
