"""Switching `params.yaml` between presets without losing the user's edits."""

import copy
from pathlib import Path
from typing import Any

from avgaze.config.params import load_params
from avgaze.config.yaml_files import create_round_trip_yaml, read_yaml, write_yaml
from avgaze.core.errors import make_unknown_name_error
from avgaze.core.workspace import PACKAGE_DIRECTORY, PRESET_DIRECTORY, Workspace
from avgaze.filesystem.atomic import remove_path, write_text

PRESETS = {
    path.stem: path for path in sorted((PACKAGE_DIRECTORY / "config" / "presets").glob("*.yaml"))
}
_SECTIONS = ("datasets", "weights", "experiments", "tables")


def get_preset_file(preset: str) -> Path:
    """Return the path of the built-in `preset`, or raise `AvgazeError` if it is unknown."""
    if preset not in PRESETS:
        raise make_unknown_name_error("unknown preset", "preset", preset, PRESETS)
    return PRESETS[preset]


def apply_preset(workspace: Workspace, preset: str) -> list[str]:
    """Rewrite `params.yaml` from `preset`. Return messages on where the user's edits are.

    Entries that the user added are copied, together with the entries that they refer to. Edits to a
    preset's entries are saved in `presets/<name>.yaml` until that preset is applied again.
    """
    preset_path = get_preset_file(preset)
    params = load_params(workspace)

    def get_saved_path(name: str) -> Path:
        return workspace.root / PRESET_DIRECTORY / f"{name}.yaml"

    if params.preset == preset:
        # A killed `use` can leave this file, which would later be mistaken for the latest edits.
        return (
            _rename_to_backup(get_saved_path(preset), workspace)
            if get_saved_path(preset).exists()
            else []
        )
    messages = []
    text = workspace.params_path.read_text(encoding="utf-8-sig")
    current = read_yaml(workspace.params_path, create_round_trip_yaml())
    previous_preset_path = PRESETS.get(params.preset or "")

    if not previous_preset_path or text != previous_preset_path.read_text(encoding="utf-8"):
        backup_path = _find_unused_path(get_saved_path(params.preset or "own"), text)
        write_text(backup_path, text)
        messages.append(
            f"Your edited settings are saved in {backup_path.relative_to(workspace.root)}."
        )

    user_entries = _list_added_entries(
        current, read_yaml(previous_preset_path) if previous_preset_path else {}
    )
    for table in map(params.tables.__getitem__, user_entries["tables"]):
        user_entries["experiments"] += table.experiments
    user_entries["experiments"] += filter(
        None, [params.experiments[e].runs_of for e in user_entries["experiments"]]
    )
    for experiment in map(params.experiments.__getitem__, user_entries["experiments"]):
        user_entries["datasets"] += experiment.train + experiment.scored_datasets

    has_saved_edits = get_saved_path(preset).exists()
    document = read_yaml(
        get_saved_path(preset) if has_saved_edits else preset_path, create_round_trip_yaml()
    )
    for section, names in _list_added_entries(document, read_yaml(preset_path)).items():
        for name in names:  # For entries that the user added, the current file takes precedence.
            if name in (current.get(section) or {}):
                user_entries[section].append(name)
            else:
                del document[section][name]
    added, replaced = _copy_entries(user_entries, current, document)
    messages += [f"Copied {entry} to the new params.yaml." for entry in added]
    messages += [f"Copied your {entry}, which replaces that of {preset}." for entry in replaced]
    if has_saved_edits or any(user_entries.values()):
        write_yaml(workspace.params_path, document)
    else:
        write_text(workspace.params_path, preset_path.read_text(encoding="utf-8"))
    if has_saved_edits:
        messages.append(f"Restored your earlier edits to {preset}.")
        if replaced:
            messages += _rename_to_backup(get_saved_path(preset), workspace)
        else:
            remove_path(get_saved_path(preset))
    return messages


def _copy_entries(
    user_entries: dict[str, list[str]], current: Any, document: Any
) -> tuple[list[str], list[str]]:
    """Copy `user_entries` from `current` to `document`. Return the added and the replaced keys."""
    added, replaced = [], []
    for section, names in user_entries.items():
        for name in dict.fromkeys(names):
            entries = document[section] = document.get(section) or {}
            if name not in entries:
                added.append(f"{section}.{name}")
            elif entries[name] != current[section][name]:
                replaced.append(f"{section}.{name}")
            entries[name] = _strip_anchors(copy.deepcopy(current[section][name]))
    return added, replaced


def _strip_anchors(node: Any) -> Any:
    """Remove YAML anchors, which could capture aliases of the same name in another file."""
    if hasattr(node, "yaml_set_anchor"):
        node.yaml_set_anchor(None)
    if isinstance(node, dict):
        merged = list(getattr(node, "merge", ()))
        for child in (*node.values(), *merged):
            _strip_anchors(child)
    elif isinstance(node, list):
        for child in node:
            _strip_anchors(child)
    return node


def _list_added_entries(document: Any, preset_document: Any) -> dict[str, list[str]]:
    return {
        section: [
            n for n in document.get(section) or {} if n not in preset_document.get(section, {})
        ]
        for section in _SECTIONS
    }


def _rename_to_backup(path: Path, workspace: Workspace) -> list[str]:
    backup_path = path.rename(_find_unused_path(path.with_stem(f"{path.stem}-replaced")))
    return [f"The replaced settings are saved in {backup_path.relative_to(workspace.root)}."]


def _find_unused_path(path: Path, text: str | None = None) -> Path:
    """Return a path like `path` that is unused, or has `text` from an interrupted `use`."""
    while path.exists() and path.read_text(encoding="utf-8", errors="replace") != text:
        path = path.with_stem(f"{path.stem}-newer")
    return path
