"""Fails if tiled's source, on any path, names what this build of the standard library lacks."""

import ast
import importlib
from pathlib import Path

import tiled

BUILT_FROM_HEADERS = {
    "errno",
    "fcntl",
    "mmap",
    "os",
    "resource",
    "select",
    "signal",
    "socket",
    "termios",
    "time",
}


def names_in(source):
    nodes = list(ast.walk(ast.parse(source)))
    imported = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in imported:
            yield node.value.id, node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.module, each.name) for each in node.names)


lacking = {
    f"{module}.{name} in {path}"
    for path in Path(tiled.__file__).parent.rglob("*.py")
    for module, name in names_in(path.read_bytes())
    if module in BUILT_FROM_HEADERS and not hasattr(importlib.import_module(module), name)
}
assert not lacking, f"take these from tiled.libc: {sorted(lacking)}"
