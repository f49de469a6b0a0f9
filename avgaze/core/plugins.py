"""Loading a function or class from a user's Python file."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from avgaze.core.errors import AvgazeError, make_unknown_name_error


def load_plugin(file: Path, name: str) -> Any:
    """Execute the Python `file` and return its attribute `name`."""
    if not file.is_file():
        raise AvgazeError(
            file, f"a Python file that defines {name}", "no such file", "correct the path"
        )
    with translate_plugin_errors(file, "a Python file that imports without errors"):
        module = _load_module(file, file.read_bytes())
    if not hasattr(module, name):
        defined_names = [
            key
            for key, value in vars(module).items()
            if getattr(value, "__module__", "") == module.__name__
        ]
        raise make_unknown_name_error(file, "name", name, defined_names)
    return getattr(module, name)


@cache
def _load_module(file: Path, code: bytes) -> ModuleType:
    """Execute `code` as a module, bypassing the bytecode cache, which could be stale."""
    name = f"avgaze_user_{file.stem}"
    spec = spec_from_file_location(name, file, loader=SourceFileLoader(name, str(file)))
    assert spec
    module = sys.modules[name] = module_from_spec(spec)
    exec(compile(code, file, "exec"), vars(module))
    return module


@contextmanager
def translate_plugin_errors(file: Path, expected: str) -> Iterator[None]:
    """Convert an exception in the block to an `AvgazeError` that names the line of `file`."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == str(file)]
        subject = f"{file}, line {line_numbers[-1]}" if line_numbers else file
        raise AvgazeError(
            subject, expected, f"{type(error).__name__}: {error}", "correct the code in that file"
        ) from error
