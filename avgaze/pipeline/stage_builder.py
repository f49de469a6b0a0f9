"""Construction of one stage entry of `dvc.yaml`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from avgaze.artifacts.stage_context import format_stage_command, format_stage_name
from avgaze.config.declaration_loader import load_declaration
from avgaze.config.params import load_params
from avgaze.config.yaml_files import read_yaml, to_flow_style
from avgaze.core.run_id import RunId
from avgaze.core.workspace import (
    CODE_DIRECTORY,
    PACKAGE_DIRECTORY,
    PROVENANCE_DIRECTORY,
    RUN_DIRECTORY,
    Workspace,
)
from avgaze.pipeline.code_packages import list_code_dependencies

GENERATED_META = {"written_by": "avgaze sync"}

# Outputs that contain neither the frames nor the gaze of the datasets that their stage reads.
_FRAMELESS_OUTPUT_PATTERNS = (
    *(
        f"{RUN_DIRECTORY}/*/*/*.json",
        f"{RUN_DIRECTORY}/*/*/*.csv",
        "model.safetensors",
        "scores.parquet",
    ),
    f"{PROVENANCE_DIRECTORY}/*.json",
)

StageDefinition = dict[str, Any]


def get_entry_path(entry: str | dict[str, Any]) -> str:
    """Return the path of an output or plot entry, which is a path or `{path: options}`."""
    return entry if isinstance(entry, str) else next(iter(entry))


def escape_interpolation(path: str) -> str:
    """Escape `${` in `path`, which DVC would interpolate in dvc.yaml."""
    return path.replace("${", r"\${")


def unescape_interpolation(path: str) -> str:
    """Return a path from dvc.yaml as dvc.lock spells it."""
    return path.replace(r"\${", "${")


def can_contain_frames(output_path: Path) -> bool:
    """Return whether a stage's output may contain frames or gaze of the datasets it reads."""
    return not any(map(output_path.match, _FRAMELESS_OUTPUT_PATTERNS))


class StageBuilder:
    """Builder of the stage definitions of one workspace.

    Build stages in dependency order: an output is restricted if an input of its stage is.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.params = load_params(workspace)
        self.raw_params = read_yaml(workspace.params_path)
        self._restricted_paths: set[Path] = set()
        for dataset, settings in self.params.datasets.items():
            declaration = load_declaration(workspace, dataset, settings.variant)
            if not declaration.shareable:
                self._restricted_paths |= {
                    workspace.get_shard_directory(dataset),
                    workspace.get_flow_directory(dataset),
                }
                if declaration.has_private_paths:  # The receipt lists those paths.
                    self._restricted_paths.add(workspace.get_receipt_path(dataset))

    def build_stage(
        self,
        command: tuple[str] | tuple[str, str | RunId],
        *,
        inputs: list[Path],
        modules: list[str],
        params: list[str],
        outs: list[Path],
        package_data: Iterable[Path] = (),
        git_tracked_outs: Iterable[Path] = (),
        metrics: Iterable[Path] = (),
        plots: dict[Path, Any] | None = None,
        omits_restricted_frames: bool = False,
        uses_run_cache: bool = True,
    ) -> tuple[str, StageDefinition]:
        """Return the name and the definition of the stage that runs `command`.

        `modules` are the entry points whose imports become code dependencies, `package_data` are
        the other files of avgaze that they read, and `params` are dotted keys of params.yaml.
        Outputs that may contain frames of a dataset that is not shareable get `push: false`, unless
        `omits_restricted_frames` states that the stage excludes those frames itself.
        """
        reads_restricted = not (
            omits_restricted_frames or self._restricted_paths.isdisjoint(inputs)
        )
        self._restricted_paths |= set(filter(can_contain_frames, outs if reads_restricted else ()))
        # Without `persist`, DVC deletes the outputs before it detects that an input is missing.
        persists = any(map(self._is_local_only, inputs))
        stage_id = format_stage_name(*command)
        provenance = self.workspace.get_provenance_path(stage_id)
        code_paths = list_code_dependencies(tuple(modules), tuple(package_data))
        stage = {
            "cmd": format_stage_command(*command),
            "deps": list(map(escape_interpolation, self.format_paths([*inputs, *code_paths]))),
            # DVC rejects a key that params.yaml omits.
            "params": [key for key in params if self._is_param_set(key)],
            "outs": [
                *(
                    self._build_output_entry(path, persists=persists)
                    for path in dict.fromkeys(outs)
                ),
                # DVC's run-cache skips a stage with a persistent output.
                self._build_output_entry(provenance, persists=persists or not uses_run_cache),
                # These also keep DVC's run-cache from restoring a stale receipt after `--repin`.
                *(
                    {self.format_path(path): {"cache": False, "persist": True}}
                    for path in git_tracked_outs
                ),
            ],
            "metrics": self.format_paths(metrics),
            "plots": [
                {self.format_path(path): to_flow_style(options)}
                if options
                else self.format_path(path)
                for path, options in (plots or {}).items()
            ],
            "meta": to_flow_style(GENERATED_META),
        }
        return stage_id, {field: value for field, value in stage.items() if value}

    def _build_output_entry(self, path: Path, *, persists: bool) -> str | dict[str, Any]:
        options = {"push": False} if path in self._restricted_paths else {}
        options |= {"persist": True} if persists else {}
        return {self.format_path(path): options} if options else self.format_path(path)

    def _is_local_only(self, path: Path) -> bool:
        """Return whether `path` is a user's file that neither git nor DVC transfers."""
        weights = (self.workspace.root / Path(p).expanduser() for p in self.params.weights.values())
        return path.is_relative_to(self.workspace.get_raw_directory("")) or path in weights

    def _is_param_set(self, dotted_key: str) -> bool:
        values = self.raw_params
        for key in dotted_key.split("."):
            if not isinstance(values, dict) or key not in values:
                return False
            values = values[key]
        return True

    def format_paths(self, paths: Iterable[Path]) -> list[str]:
        """Return `paths` in their dvc.yaml form, without duplicates."""
        return list(dict.fromkeys(map(self.format_path, paths)))

    def format_path(self, path: Path) -> str:
        """Return `path` in its dvc.yaml form. Installed code is reached through `code/`."""
        if not path.is_relative_to(PACKAGE_DIRECTORY):
            is_inside = path.is_relative_to(self.workspace.root)
            return (path.relative_to(self.workspace.root) if is_inside else path).as_posix()
        if self.workspace.is_checkout:
            return path.resolve().relative_to(self.workspace.root.resolve()).as_posix()
        return f"{CODE_DIRECTORY}/{path.relative_to(PACKAGE_DIRECTORY).as_posix()}"
