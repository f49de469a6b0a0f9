"""Locating a dataset's declaration and merging it with its base declarations and variant."""

from pathlib import Path
from typing import Any

from avgaze.config.base import validate_settings
from avgaze.config.declaration import Declaration
from avgaze.config.yaml_files import read_yaml
from avgaze.core.errors import AvgazeError, make_unknown_name_error
from avgaze.core.workspace import PACKAGE_DIRECTORY, Workspace

BUILT_IN_DIRECTORY = PACKAGE_DIRECTORY / "config" / "datasets"


def find_declaration_files(workspace: Workspace) -> dict[str, Path]:
    """Return each dataset's declaration file. A workspace's file overrides a built-in one."""
    directories = (BUILT_IN_DIRECTORY, workspace.declaration_directory)
    return {
        path.stem: path
        for directory in directories
        for path in sorted(directory.glob("[!.]*.yaml"))
    }


def load_declaration(workspace: Workspace, dataset: str, variant: str | None = None) -> Declaration:
    """Return the declaration of `dataset` with `variant` applied, by default its first variant."""
    path, *bases = list_declaration_chain(workspace, dataset)
    values = read_yaml(path)
    if isinstance(values, dict):
        values.pop("based_on", None)
        for base in bases:
            values = _merge_values(read_yaml(base), values)
        if subset := values.pop("subset", None):
            values = _expand_subset(values, str(subset))
        variants = values.get("variants") or {}
        variant_values = variants.values() if isinstance(variants, dict) else [True]
        if not all(isinstance(overrides, dict | None) for overrides in variant_values):
            expected = "a mapping with one `name: settings` entry per line"
            raise AvgazeError(f"{path}: variants", expected, repr(variants), "correct this setting")
        if variant and variant not in variants:
            subject = f"params.yaml: datasets.{dataset}.variant"
            raise make_unknown_name_error(subject, "variant", variant, variants)
        if variants:
            variant = variant or next(iter(variants))
            values = _merge_values(values, variants[variant] or {}) | {"variant": variant}
    return validate_settings(Declaration, values, path)


def list_declaration_chain(workspace: Workspace, dataset: str) -> list[Path]:
    """Return the declaration file of `dataset`, followed by those in its `based_on`."""
    files = find_declaration_files(workspace)
    if dataset not in files:
        raise make_unknown_name_error("unknown dataset", "dataset", dataset, sorted(files))
    values = read_yaml(files[dataset])
    names = values.get("based_on", []) if isinstance(values, dict) else []
    bases = {
        f"{path.parent.name}/{path.stem}": path
        for path in sorted(BUILT_IN_DIRECTORY.glob("*/*.yaml"))
    }
    names = list(map(str, names if isinstance(names, list) else [names]))
    for name in names:
        if name not in bases:
            raise make_unknown_name_error(f"{files[dataset]}: based_on", "base", name, bases)
    return [files[dataset], *(bases[name] for name in names)]


def _merge_values(base: Any, overrides: Any) -> Any:
    """Merge `overrides` into `base` recursively. Lists under `quirks` are concatenated."""
    if not (isinstance(base, dict) and isinstance(overrides, dict)):
        return overrides
    merged = base | {key: _merge_values(base.get(key), value) for key, value in overrides.items()}
    if isinstance(base.get("quirks"), list) and isinstance(overrides.get("quirks"), list):
        merged["quirks"] = overrides["quirks"] + base["quirks"]
    return merged


def _expand_subset(values: Any, subset: str) -> Any:
    if isinstance(values, dict):
        return {key: _expand_subset(value, subset) for key, value in values.items()}
    if isinstance(values, list):
        return [_expand_subset(value, subset) for value in values]
    return values.replace("{subset}", subset) if isinstance(values, str) else values
