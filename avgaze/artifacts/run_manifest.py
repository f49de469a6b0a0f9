"""Queries on a run's manifest. This module imports no PyTorch."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from avgaze.artifacts.checkpoint_metadata import read_embedded_lineage
from avgaze.artifacts.schemas import (
    EvaluationManifest,
    PartialShardsManifest,
    RunRecord,
    format_json_value,
)
from avgaze.artifacts.setting_changes import SettingChange, find_setting_changes, to_stored_form
from avgaze.config.experiment import ExperimentSettings, TrainingSettings
from avgaze.config.model import ModelSettings
from avgaze.core.errors import AvgazeError, format_list

# These settings describe the machine, so a run stays current when they change.
_HARDWARE_SETTINGS = {"device", "precision", "cpu_threads"}


def find_run_changes(experiment: ExperimentSettings, run: RunRecord) -> Iterator[SettingChange]:
    """Yield each setting of `experiment` that differs from those that `run` was trained with."""
    ignored_keys = _HARDWARE_SETTINGS | ({"seed"} if experiment.seeds else set())
    model = _add_defaults(run["model"], ModelSettings)
    yield from find_setting_changes(model, to_stored_form(experiment.model), "model.")
    yield from _find_dataset_change("train", run["inputs"]["shards"], experiment.training_datasets)
    training = _add_defaults(run["training"], TrainingSettings)
    training = {key: value for key, value in training.items() if key not in ignored_keys}
    yield from find_setting_changes(training, to_stored_form(experiment.training), "training.")


def find_evaluation_changes(
    experiment: ExperimentSettings, evaluation: EvaluationManifest
) -> Iterator[SettingChange]:
    """Yield each setting of `experiment` that differs from those that `evaluation` used."""
    if evaluation["protocol"] != experiment.protocol:
        yield SettingChange("protocol", evaluation["protocol"], experiment.protocol)
    scored_datasets = evaluation["inputs"]["shards"]
    yield from _find_dataset_change("test", scored_datasets, experiment.scored_datasets)


def _find_dataset_change(
    key: str, stored: Iterable[str], current: Iterable[str]
) -> Iterator[SettingChange]:
    if set(stored) != set(current):
        yield SettingChange(key, sorted(stored), sorted(current))


def _add_defaults(stored: dict[str, Any], settings_type: Any) -> dict[str, Any]:
    """Return `stored` with the default of each setting that a later version added."""
    try:
        return to_stored_form(TypeAdapter(settings_type).validate_python(stored))
    except ValidationError:  # This version cannot express them, so compare them as stored.
        return stored


def require_unchanged_settings(
    changes: Iterable[SettingChange], directory: Path, command: str
) -> None:
    """Raise if the result in `directory` has any `changes`. `command` creates it again.

    DVC would rerun the stage first, but a command can also be run by hand after params.yaml is
    edited.
    """
    if not (changes := list(changes)):
        return
    sections = format_list(dict.fromkeys(change.key.partition(".")[0] for change in changes))
    expected = format_list(f"{key} = {format_json_value(value)}" for key, _, value in changes)
    actual = format_list(f"{key} = {format_json_value(value)}" for key, value, _ in changes)
    raise AvgazeError(
        directory,
        f"a run with the settings in params.yaml: {expected}",
        f"a different `{sections}`: {actual}",
        f"run `{command}`",
    )


def require_matching_settings(
    experiment: ExperimentSettings, run_directory: Path, manifest: RunRecord, command: str
) -> None:
    """Raise if the run's `manifest` records settings that differ from `experiment`."""
    require_unchanged_settings(find_run_changes(experiment, manifest), run_directory, command)


def read_training_manifests(checkpoint: Path) -> dict[str, PartialShardsManifest]:
    """Return the shards' manifest of each dataset, as it was when `checkpoint` was trained."""
    lineage = read_embedded_lineage(checkpoint)
    parents = lineage["parents"].values() if lineage else ()
    return {parent["dataset"]: parent for parent in parents if parent["kind"] == "shards"}


def describe_model_caveat(manifest: RunRecord) -> str | None:
    """Return the caveat for the scores of `observers`, or of a network that is not a paper's."""
    model = manifest["model"]["name"]
    if model == "observers":
        return "its ground truth has only half of the observers, so it is not an upper bound"
    if model == "own":
        return f"this workspace's own model, {manifest['model']['network']}"
    records = manifest.get("starting_weights", {})  # A baseline has none.
    if all(record["is_the_papers"] for record in records.values()):
        return None
    starting_weights = ", ".join(f"{part} {record['name']}" for part, record in records.items())
    if model == "fast":
        return f"avgaze's own model, from no paper ({starting_weights})"
    return f"not the paper's starting weights ({starting_weights})"
