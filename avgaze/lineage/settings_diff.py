"""The results that `params.yaml` defines, and how their manifests differ from its settings."""

from collections.abc import Iterable, Iterator

from avgaze.artifacts.run_manifest import find_evaluation_changes, find_run_changes
from avgaze.artifacts.setting_changes import SettingChange, find_setting_changes, to_stored_form
from avgaze.config.declaration import LOCAL_GAZE_PATTERN
from avgaze.config.declaration_loader import load_declaration
from avgaze.config.params import Params
from avgaze.core.errors import format_list
from avgaze.core.run_id import RunId
from avgaze.core.workspace import Workspace
from avgaze.lineage.graph import LineageGraph
from avgaze.lineage.manifest_index import LoadedManifest, ManifestRef


def list_expected_manifests(params: Params) -> list[ManifestRef]:
    """Return the manifests that `params` defines, except flow and weights, which runs imply."""
    refs = [ManifestRef("shards", dataset) for dataset in params.datasets]
    for name, experiment in params.experiments.items():
        for run in params.list_runs(name):
            refs.append(ManifestRef("run", experiment.get_training_run(run)))
            refs.append(ManifestRef("evaluation", run))
    return refs + [ManifestRef("table", table) for table in params.tables]


def select_configured_results(graph: LineageGraph, params: Params) -> LineageGraph:
    """Return `graph` without the results of earlier settings, which DVC no longer tracks."""
    paths = {ref.path for ref in list_expected_manifests(params)}
    return graph.select_ancestors(
        *(node for node in graph.nodes.values() if node.state == "current" and node.path in paths)
    )


def describe_settings_changes(params: Params, record: LoadedManifest) -> Iterator[str]:
    """Yield a message for each difference between the settings in `record` and `params`."""
    if not (manifest := record.manifest):
        return
    name, run = record.ref.name, record.ref.subject
    if manifest["kind"] == "shards" and name in params.datasets:
        current = to_stored_form(params.datasets[name])
        changes = find_setting_changes(manifest.get("settings", {}), current)
        yield from _format_changes(f"datasets.{name}", changes)
    elif manifest["kind"] == "flow" and name in params.datasets:
        changes = find_setting_changes(manifest["settings"], to_stored_form(params.optical_flow))
        yield from _format_changes("optical_flow", changes)
    elif manifest["kind"] == "table" and (table := params.tables.get(name)):
        changes = find_setting_changes(manifest["settings"], to_stored_form(table))
        yield from _format_changes(f"tables.{name}", changes)
        runs = {item for key in table.experiments for item in params.list_runs(key)}
        if {parent.subject for parent in record.parents} != runs:
            yield "its folds or seeds differ from those of its experiments in params.yaml"
    elif manifest["kind"] == "run" and (experiment := params.experiments.get(name)):
        yield from _format_changes(f"experiments.{name}", find_run_changes(experiment, manifest))
    elif manifest["kind"] == "evaluation" and (experiment := params.experiments.get(name)):
        changes = find_evaluation_changes(experiment, manifest)
        yield from _format_changes(f"experiments.{name}", changes)
        training_run = experiment.get_training_run(run) if isinstance(run, RunId) else run
        if (expected := ManifestRef("run", training_run)) not in record.parents:
            yield f"it scored {manifest['run']}, but params.yaml now selects {expected.directory}"


def describe_declaration_changes(
    workspace: Workspace, params: Params, record: LoadedManifest
) -> Iterator[str]:
    """Yield a message if `record` holds shards whose dataset's declaration has changed.

    It names only the keys, because their values can identify observers.
    """
    manifest = record.manifest
    if not (manifest and manifest["kind"] == "shards" and record.ref.name in params.datasets):
        return
    stored = manifest["declaration"]
    current = to_stored_form(load_declaration(workspace, record.ref.name, stored["variant"]))
    # The manifest stores the path that replaced LOCAL_GAZE_PATTERN on the ingesting machine.
    current["gaze"] = {
        key: value for key, value in current["gaze"].items() if value != LOCAL_GAZE_PATTERN
    }
    if keys := [change.key for change in find_setting_changes(stored, current)]:
        yield f"its declaration has changed in {format_list(keys)}"


def _format_changes(section: str, changes: Iterable[SettingChange]) -> Iterator[str]:
    return (change.format_message(section) for change in changes)
