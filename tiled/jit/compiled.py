"""Decorators for the functions of a compiled module."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

import tiled.jit.lowering  # noqa: F401  (registers the layouts with numba)

Function = TypeVar("Function", bound=Callable[..., Any])

# Both are set by the build process before it imports the module to compile.
options: dict[str, str] = {}  # what was passed to `load`, for a module to specialise itself on
building = False

# For a module that takes in a user's code.
notes: dict[str, Any] = {}  # JSON, for whoever loads it
other_sources: dict[str, str] = {}  # the digests of the files that the code came from


def _compile(function: Callable[..., Any], *, inlined: bool) -> Any:
    dispatcher = numba.njit(
        _nrt=False,
        error_model="numpy",
        nogil=True,
        no_rewrites=True,  # they serve arrays
        forceinline=inlined,
        no_cpython_wrapper=building,
        no_cfunc_wrapper=building,
    )(function)
    resolve = dispatcher.get_call_template
    # numba would compile the function again for each constant that is passed to it.
    dispatcher.get_call_template = lambda args, named: resolve(
        tuple(map(numba.types.unliteral, args)),
        {name: numba.types.unliteral(kind) for name, kind in dict(named).items()},
    )
    return dispatcher


def inline(function: Function) -> Function:
    """Compile into every caller. For the per-packet path."""
    return cast(Function, _compile(function, inlined=True))


def routine(function: Function) -> Function:
    """Compile as a function of its own. For per-batch work, and for rare or large code."""
    return cast(Function, _compile(function, inlined=False))


def export(function: Function) -> Function:
    """A `routine` that `load` makes callable, if it is in the loaded module's namespace.

    Its parameters are annotated as `int` or as a layout, and Python passes addresses for layouts.
    """
    dispatcher = _compile(function, inlined=False)
    dispatcher.exported = True
    return cast(Function, dispatcher)
