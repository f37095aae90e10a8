"""import-linter keeps compiled code out of plain folders. This keeps plain code out of native/."""

import ast

from tests.support.programs import ROOT

COMPILING = {"export", "inline", "routine", "_inline", "intrinsic", "overload", "overload_method"}


def is_compiled(path):
    functions = [node for node in ast.walk(ast.parse(path.read_text())) if hasattr(node, "returns")]
    decorators = (getattr(each, "func", each) for node in functions for each in node.decorator_list)
    return any(getattr(each, "id", None) in COMPILING for each in decorators)


def test_each_module_in_a_consumers_native_folder_is_compiled():
    for package in "client", "rpc", "segments":
        modules = set((ROOT / "tiled" / package / "native").glob("[!_]*.py"))
        assert modules and [path for path in modules if not is_compiled(path)] == []
