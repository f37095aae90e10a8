"""import-linter keeps compiled code out of plain folders. This keeps plain code out of the rest."""

import ast

from tests.support.programs import ROOT

COMPILING = {"export", "inline", "routine", "_inline", "intrinsic", "overload", "overload_method"}


def is_plain(path):
    """It has functions, and none of them is compiled."""
    functions = [node for node in ast.walk(ast.parse(path.read_text())) if hasattr(node, "returns")]
    decorators = (getattr(each, "func", each) for node in functions for each in node.decorator_list)
    return functions and not any(getattr(each, "id", None) in COMPILING for each in decorators)


def test_each_module_in_a_compiled_folder_is_compiled():
    for folder in "ring", "tile", "wire", "**/native":
        modules = list((ROOT / "tiled").glob(f"{folder}/*.py"))
        assert modules and [path for path in modules if is_plain(path)] == []
