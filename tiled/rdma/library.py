"""Finds pyverbs, which comes from the host's distribution because it must match libibverbs."""

import ctypes
import importlib
import importlib.machinery
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Final

from tiled.errors import ResourceError
from tiled.jit import once

# Where distributions put it. A virtual environment does not look there by itself.
SYSTEM_FOLDERS: Final = (
    "/usr/lib/python3/dist-packages",
    "/usr/lib64/python3.*/site-packages",
    "/usr/lib/python3.*/site-packages",
    "/usr/local/lib*/python3.*/*-packages",
)
_MODULES: Final = ("device", "pd", "mr", "cq", "qp", "wr", "addr", "base")


def _candidates() -> Iterator[Path]:
    found = importlib.util.find_spec("pyverbs")
    yield from map(Path, (found and found.submodule_search_locations) or ())
    for pattern in SYSTEM_FOLDERS:
        yield from sorted(Path("/").glob(f"{pattern.lstrip('/')}/pyverbs"))


def find_pyverbs() -> Path:
    """The folder of a pyverbs that was built for this Python. Imports nothing."""
    others = []
    for folder in _candidates():
        for module in folder.glob("device.*so"):
            if module.name.removeprefix("device") in importlib.machinery.EXTENSION_SUFFIXES:
                return folder
            others.append(module)
    if others:
        raise ResourceError(f"pyverbs was built for another Python ({others[0]})")
    raise ResourceError("pyverbs is not installed")


def _import_package(folder: Path) -> None:
    """This package alone: the rest of its folder must not shadow the environment's own."""
    spec = importlib.machinery.ModuleSpec("pyverbs", None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    sys.modules.setdefault("pyverbs", importlib.util.module_from_spec(spec))


@once
def pyverbs() -> Any:
    """Its modules as attributes, such as `pyverbs().pd.PD`. An error's text is a clause."""
    folder = find_pyverbs()
    _import_package(folder)
    # Importing it would configure the root logger, if that had no handler.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        return SimpleNamespace(
            **{name: importlib.import_module(f"pyverbs.{name}") for name in _MODULES},
            mlx5dv=importlib.import_module("pyverbs.providers.mlx5.mlx5dv"),
            Error=importlib.import_module("pyverbs.pyverbs_error").PyverbsError,
        )
    except (ImportError, ValueError) as error:  # Cython raises ValueError for a changed struct
        raise ResourceError(
            f"the pyverbs in {folder} does not match this host's libibverbs ({error})"
        ) from error
    finally:
        logging.root.removeHandler(placeholder)


def _is_readable(address: int, size: int) -> bool:
    reader, writer = os.pipe()
    try:
        return os.write(writer, (ctypes.c_char * size).from_address(address)) == size
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)


class UnknownLayout(ResourceError):
    pass


def struct_of(thing: Any, layout: Any, **known: int) -> int:
    """An object's first own field points to it. That is no promise, so it is checked."""
    field = id(thing) + pyverbs().base.PyverbsCM.__basicsize__
    pointer = ctypes.c_uint64.from_address(field).value
    found = (getattr(layout.at(pointer), name) == value for name, value in known.items())
    if pointer and _is_readable(pointer, layout.SIZE) and all(found):
        return pointer
    raise UnknownLayout(f"this pyverbs lays out its {type(thing).__name__} in an unknown way")
