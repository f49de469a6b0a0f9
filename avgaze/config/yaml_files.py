"""Reading and writing YAML files that users edit, with limits on their size."""

import copy
import io
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.constructor import SafeConstructor

from avgaze.core.errors import AvgazeError
from avgaze.core.input_limits import MAX_YAML_BYTES, MAX_YAML_VALUES
from avgaze.filesystem.atomic import write_text

_MAX_NESTING_DEPTH = 50


class _TextConstructor(SafeConstructor):
    """A constructor that leaves numbers as text, so that a video named `025` is not read as 25."""


_construct_text: Callable[..., Any] = _TextConstructor.construct_scalar
for _tag in ("int", "float", "timestamp"):
    _TextConstructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _construct_text)


def create_round_trip_yaml() -> YAML:
    """Return a YAML parser that preserves comments, key order and quotes."""
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 100
    yaml.indent(mapping=2, sequence=4, offset=2)
    return yaml


def to_flow_style(value: Any, depth: int = 0) -> Any:
    """Mark all lists, and the mappings at `depth` or deeper, to be written on one line."""
    if isinstance(value, Mapping):
        mapping = CommentedMap({key: to_flow_style(item, depth - 1) for key, item in value.items()})
        if depth <= 0:
            mapping.fa.set_flow_style()
        return mapping
    if isinstance(value, list | tuple):
        items = CommentedSeq(map(to_flow_style, value))
        items.fa.set_flow_style()
        return items
    return value


def write_yaml(path: Path, document: object, yaml: YAML | None = None) -> None:
    """Write `document` to `path` atomically. `yaml` defaults to the round-trip parser."""
    text = io.StringIO()
    (yaml or create_round_trip_yaml()).dump(document, text)
    write_text(path, text.getvalue())


def read_yaml(path: Path, yaml: YAML | None = None) -> Any:
    """Parse a YAML file and check its size. The default `yaml` parser leaves numbers as text."""
    MAX_YAML_BYTES.check_value(path, path.stat().st_size)
    content = path.read_bytes()
    if yaml:
        return _parse_yaml(path, content, yaml)
    return copy.deepcopy(_parse_settings(path, content))  # Callers modify the document.


@lru_cache(128)
def _parse_settings(path: Path, content: bytes) -> Any:
    """Parse each version of a file once. Several layers of one command load the same settings."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _TextConstructor
    return _parse_yaml(path, content, yaml)


def _parse_yaml(path: Path, content: bytes, yaml: YAML) -> Any:
    yaml.composer.warn_double_anchors = False  # YAML allows them; the last one applies.
    try:
        document = yaml.load(content)
    except Exception as error:  # Invalid tags and keys raise built-in exception types.
        mark = getattr(error, "problem_mark", None)
        raise AvgazeError(
            f"{path}, line {mark.line + 1}" if mark else path,
            "valid YAML in UTF-8",
            getattr(error, "problem", None) or str(error).partition("\n")[0] or repr(error),
            "correct the file; indent with spaces, not tabs",
        ) from None
    _check_size(path, document)
    return document


def _check_size(path: Path, document: Any) -> None:
    """Raise if `document` is too large or deep. Aliases can expand exponentially or form cycles."""
    level, value_count = [document], 0
    for _ in range(_MAX_NESTING_DEPTH):
        containers = [value for value in level if isinstance(value, dict | list | tuple)]
        if (value_count := value_count + sum(map(len, containers))) > MAX_YAML_VALUES.maximum:
            raise MAX_YAML_VALUES.make_error(path)
        level = [
            value
            for container in containers
            for value in (container.values() if isinstance(container, dict) else container)
        ]
    if level:
        expected = f"values nested at most {_MAX_NESTING_DEPTH} levels deep"
        actual = f"more than {_MAX_NESTING_DEPTH} levels, or an alias that contains itself"
        raise AvgazeError(path, expected, actual, "correct the file")
