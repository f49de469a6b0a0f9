"""Editing of the declaration file of a user's dataset."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from avgaze.config.base import NAME_PATTERN
from avgaze.config.declaration import LOCAL_GAZE_PATTERN
from avgaze.config.declaration_loader import BUILT_IN_DIRECTORY, load_declaration
from avgaze.config.yaml_files import create_round_trip_yaml, read_yaml, to_flow_style, write_yaml
from avgaze.core.errors import AvgazeError
from avgaze.core.workspace import Workspace
from avgaze.filesystem.atomic import write_atomically
from avgaze.preprocessing.discovery.user_files import GazePattern

# An error lists only the entries that are missing, so a rerun must keep the existing ones.
_CUMULATIVE_KEYS = ("accept_unusable_files",)
_DECLARATION_TEMPLATE = """\
# Written by `avgaze add`. After an edit, run `avgaze add {name}` to ingest and check it again.
# Paths are relative to data/raw/{name}/, which holds links to your files.
# {{local}} is the file or pattern given to --gaze, which is recorded there and not in git.
source: {name}
terms: not stated
citation: none
"""


@dataclass(frozen=True)
class DeclarationFile:
    """The declaration of `dataset` in `workspace`, which need not exist yet.

    The constructor raises if a user's dataset cannot have the name `dataset`.
    """

    workspace: Workspace
    dataset: str

    def __post_init__(self) -> None:
        subject, fix = "the dataset's name", "choose another name"
        if not re.fullmatch(NAME_PATTERN, self.dataset):
            expected = "a name of letters, digits, - and _"
            raise AvgazeError(subject, expected, repr(self.dataset), fix)
        if (BUILT_IN_DIRECTORY / self.path.name).exists() and not self._is_user_dataset():
            actual = f"{self.dataset}, which is built in"
            raise AvgazeError(subject, "a name that is not in use", actual, fix)

    def _is_user_dataset(self) -> bool:
        return self.path.exists() and load_declaration(self.workspace, self.dataset).is_user_dataset

    @property
    def path(self) -> Path:
        """The YAML file."""
        return self.workspace.declaration_directory / f"{self.dataset}.yaml"

    @property
    def reader_path(self) -> Path:
        """The path to which a custom reader from outside the workspace is copied."""
        return self.path.with_suffix(".py")

    def try_read(self) -> object:
        """Return the file's unvalidated YAML document, or None if the file does not exist."""
        return read_yaml(self.path) if self.path.exists() else None

    def import_reader(self, reader: str) -> str:
        """Return `reader` (FILE.py:FUNCTION) with the file relative to the workspace.

        A file outside the workspace is copied in, so that git tracks it.
        """
        file, _, function = reader.rpartition(":")
        if not file.endswith(".py"):
            return reader
        path, root = Path(file).expanduser().resolve(), self.workspace.root.resolve()
        if not path.is_file():
            raise AvgazeError(path, "the reader's Python file", "no such file", "correct --reader")
        if not path.is_relative_to(root):
            with write_atomically(self.reader_path) as temporary_path:
                temporary_path.write_bytes(path.read_bytes())
            path = self.reader_path.resolve()
        return f"{path.relative_to(root).as_posix()}:{function}"

    def update_keys(
        self,
        dataset_keys: Mapping[str, Any],
        gaze_keys: Mapping[str, Any],
        *,
        has_linked_videos: bool = False,
        gaze_pattern: GazePattern | None = None,
    ) -> None:
        """Set the given keys, preserving the file's other keys and comments.

        `has_linked_videos` and `gaze_pattern` point the declaration to the files that were linked.
        """
        yaml = create_round_trip_yaml()
        if self.path.exists():
            document = read_yaml(self.path, yaml)
        else:
            document = yaml.load(_DECLARATION_TEMPLATE.format(name=self.dataset))
        if not isinstance(document, dict) or not isinstance(document.get("gaze", {}), dict):
            raise AvgazeError(
                self.path,
                "a YAML mapping, with another mapping under `gaze`",
                f"{document!r:.200}",
                "correct or delete the file",
            )
        # The template's `source` is set again, because YAML reads a name such as 2024 as a number.
        if has_linked_videos or gaze_pattern or not self.path.exists():
            document["source"] = self.dataset
        if has_linked_videos:
            document["videos"] = "videos"
        gaze_section = document.setdefault("gaze", {})
        if gaze_pattern:
            key, pattern = gaze_pattern
            gaze_section.pop("files" if key == "file" else "file", None)
            # Git tracks this file, and any part of the user's path may be a participant's name.
            gaze_section[key] = pattern if pattern == "gaze" else LOCAL_GAZE_PATTERN
        if "sigma_degrees" in dataset_keys:
            document.pop("sigma", None)
        cumulative_keys = {
            key: list(dict.fromkeys([*document[key], *dataset_keys[key]]))
            for key in _CUMULATIVE_KEYS
            if key in dataset_keys and isinstance(document.get(key), list)
        }
        _merge_keys(gaze_section, gaze_keys)
        _merge_keys(document, {**dataset_keys, **cumulative_keys})
        write_yaml(self.path, document)


def _merge_keys(section: dict[str, Any], values: Mapping[str, Any]) -> None:
    """Set `values` in `section`. A mapping is merged with the existing one."""
    for key, value in values.items():
        should_merge = isinstance(value, dict) and isinstance(section.get(key), dict)
        section[key] = to_flow_style({**section[key], **value} if should_merge else value)
