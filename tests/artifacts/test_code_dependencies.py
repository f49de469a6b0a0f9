"""The search for the modules that a source file imports."""

import ast

from avgaze.artifacts.code_dependencies import _IMPORT_PATTERN
from avgaze.core.workspace import PACKAGE_DIRECTORY


def list_avgaze_imports(source):
    nodes = ast.walk(ast.parse(source))
    imports = (ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))
    return {statement for statement in imports if " avgaze" in statement}


def test_import_pattern_finds_every_import_in_the_package():
    for path in PACKAGE_DIRECTORY.rglob("*.py", recurse_symlinks=True):
        source = path.read_text("utf-8")
        statements = "\n".join(_IMPORT_PATTERN.findall(source))
        assert list_avgaze_imports(statements) == list_avgaze_imports(source), path
