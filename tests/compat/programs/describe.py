"""Prints the public names, signatures and flags of whichever tiled it imports, as JSON."""

import contextlib
import importlib
import inspect
import io
import json
import os
import re
import sys

import tiled
import tiled.cli

MODULES = "tiled", "tiled.aio", "tiled.compiled", "tiled.formats", "tiled.rpc", "tiled.segments"
# The constructors of other classes are private.
CONSTRUCTED = "Server", "Client", "Exporter", "Importer", "Peer"


def parameters(function):
    return [
        (each.name, each.kind.name, None if each.default is each.empty else repr(each.default))
        for each in inspect.signature(function).parameters.values()
    ]


def describe(path, thing):
    """Yields a path and its facts, for `thing` and for its members."""
    if inspect.isclass(thing):
        yield path, {"bases": [base.__name__ for base in thing.__mro__[1:]]}
        if thing.__name__ in CONSTRUCTED:
            yield f"{path}()", {"parameters": parameters(thing)}
        for name, member in inspect.getmembers(thing):
            is_ours = any(name in vars(b) and "tiled" in b.__module__ for b in thing.__mro__)
            if is_ours and (name[0] != "_" or name in ("__enter__", "__len__", "__getitem__")):
                yield from describe(f"{path}.{name}", member)
    elif inspect.isfunction(thing):
        is_async = inspect.iscoroutinefunction(thing)
        yield path, {"parameters": parameters(thing), "value": "async" if is_async else "plain"}
    else:
        yield path, {"value": thing} if isinstance(thing, int) else {}


def help_rows(*command):
    """Each row of the tables in a command's help."""
    sys.argv = ["tiled", *command, "--help"]
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        tiled.cli.main()
    return re.findall(r"(?m)^│[ *]+(.*?) *│$", text.getvalue())


def flags(command):
    """Each spelling of each flag, with its choices."""
    for row in help_rows(command):
        choices = re.findall(r"\[choices: (.*?)\]", row)
        for flag in re.findall(r"(?<!\S)--?[a-z][\w-]*", row.partition("  ")[0]):
            yield flag
            yield from (f"{flag} {each}" for some in choices for each in some.split(", "))


os.environ["COLUMNS"] = "500"  # no row wraps
names = {}
for module in map(importlib.import_module, MODULES):
    for name in module.__all__:
        names.update(describe(f"{module.__name__}.{name}", getattr(module, name)))
commands = [row.split()[0] for row in help_rows() if row[0] != "-"]
usage = [*commands, *(f"{command} {flag}" for command in commands for flag in flags(command))]
print(json.dumps({"file": tiled.__file__, "names": names, "usage": usage}))
