"""Compiles a user's function with every check on, or says at which line that fails."""

import dis
import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, Final

import numba
from numba import types
from numba.core import config
from numba.core.dispatcher import Dispatcher
from numba.core.typed_passes import BaseTypeInference
from numba.extending import intrinsic, register_jitable

from tiled.errors import ConfigError
from tiled.handlers.declaration import Handler, Verdict
from tiled.handlers.native.packet import PACKET, Fields, inline
from tiled.jit.lowering import WORD, View

UNCHECKED: Final = {"as_strided", "carray", "ctypes", "farray", "flat"}  # numba checks no index
_NOT_USERS: Final = {*sys.stdlib_module_names, "numba", "numpy", "tiled"}
_RULE: Final = "A handler cannot allocate, print or call the interpreter."
_CAUSES: Final = {  # numba's words, and ours
    "NRT": f"this allocates memory. {_RULE}",
    r"Untyped global name '(\w+)'": rf"\1 is a Python object. {_RULE}",
    r"Unknown attribute '(\w+)' of type packet": r"a packet has no \1.",
    r"No definition for lowering packet\.(\w+) =": r"a packet's \1 cannot be set.",
    r"Can't unify return type": "every way out must return PASS, DROP, REPLY or FORWARD.",
    r"TypingError: (?!Failed in)(.+)": r"\1.",
}

config.BOUNDSCHECK = 1  # in the functions that it calls too
types.Boolean.bitwidth = 8  # without which a record cannot have an array of them
# numba's cache holds no code that we could link.
Dispatcher.enable_caching = lambda self: None  # type: ignore[method-assign]


def _let_views_be_returned() -> None:
    """With no runtime, numba lets no function return an array. Here none owns its memory."""
    infer = BaseTypeInference.run_pass

    def run_pass(self: Any, state: Any) -> Any:
        had, state.targetctx.enable_nrt = state.targetctx.enable_nrt, True
        try:
            return infer(self, state)
        finally:
            state.targetctx.enable_nrt = had

    BaseTypeInference.run_pass = run_pass


_let_views_be_returned()


def place_of(function: FunctionType) -> str:
    return f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _refusal(step: dis.Instruction, function: FunctionType) -> str | None:
    if step.argval in UNCHECKED:
        return f"the accesses of {step.argval} are not checked. Index or slice the array."
    value = function.__globals__.get(step.argval) if step.opname == "LOAD_GLOBAL" else None
    if step.argval in ("objmode", "print") or value is numba.objmode:
        return f"{step.argval} needs the interpreter. {_RULE}"
    return None


def _prepare(function: FunctionType, seen: set[FunctionType]) -> None:
    """Refuse what has no checks, and let it call the user's plain functions."""
    seen.add(function)
    names = set()
    for each in _instructions(function.__code__):
        if each.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"):
            names.add(each.argval)
            if why := _refusal(each, function):
                line = each.positions and each.positions.lineno
                raise ConfigError(f"{function.__code__.co_filename}:{line}: {why}")
    values = [function.__globals__.get(name) for name in sorted(names)]
    values += (cell.cell_contents for cell in function.__closure__ or ())
    for value in values:
        if isinstance(value, ModuleType) and value.__name__.split(".")[0] not in _NOT_USERS:
            values += (vars(value).get(name) for name in sorted(names) if name not in sys.modules)
        plain = value.py_func if isinstance(value, Dispatcher) else value
        if not isinstance(plain, FunctionType) or plain in seen:
            continue
        if (plain.__module__ or "").split(".")[0] not in _NOT_USERS:
            register_jitable(forceinline=True)(plain)
            _prepare(plain, seen)


def _explain(error: Exception, function: FunctionType, files: set[str]) -> ConfigError:
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    if line := getattr(getattr(error, "loc", None), "line", None):
        text += f'\nFile "{error.loc.filename}", line {line}'  # type: ignore[attr-defined]
    if name := re.search(r"lowering packet\.(\w+) =", text):  # numba gives this one no line
        for step in _instructions(function.__code__):
            if (step.opname, step.argval) == ("STORE_ATTR", name[1]) and step.positions:
                text += f'\nFile "{function.__code__.co_filename}", line {step.positions.lineno}'
    places = re.finditer(r'File "([^"]+)", line (\d+)|at (/.+?) \((\d+)\)', text)
    found = ((each[1] or each[3], each[2] or each[4]) for each in places)
    own = (f"{file}:{line}" for name, line in found for file in files if _is_same(name, file))
    place = next(own, place_of(function))
    for pattern, words in _CAUSES.items():
        if match := re.search(pattern, text):
            return ConfigError(f"{place}: {match.expand(words)}")
    lines = (each.strip() for each in text.splitlines() if not each.startswith("Failed in"))
    said = " ".join(" ".join(lines).split("There are")[0].split("File ")[0].split()) or repr(error)
    return ConfigError(f"{place}: numba cannot compile this: {said[:300]}")


def _is_same(name: str, file: str) -> bool:
    """numba shows a path from the current folder."""
    return file.endswith(re.sub(r"^(\.\./)+", "/", name))


def translate(handler: Handler) -> Any:
    """A compiled `call(fields, state, table)`, which gives the verdict, or -1 if it raised."""
    function, seen = handler.function, set[FunctionType]()
    _prepare(function, seen)
    records = [(at, kind) for at, kind in enumerate((handler.state, handler.table), 1) if kind]
    arguments = PACKET, *(numba.from_dtype(kind) for _, kind in records)
    dispatcher: Any = inline(function)
    try:
        dispatcher.compile(arguments)
    except Exception as error:
        raise _explain(error, function, {each.__code__.co_filename for each in seen}) from None
    result = dispatcher.overloads[arguments]
    if result.signature.return_type != numba.typeof(Verdict.PASS):
        raise ConfigError(
            f"{place_of(function)}: every way out of {function.__name__} must return tiled.PASS, "
            "DROP, REPLY or FORWARD."
        )

    def emit(context: Any, builder: Any, _: Any, given: Any) -> Any:
        values = [given[0]] + [
            builder.inttoptr(given[at], context.get_value_type(kind))
            for (at, _), kind in zip(records, arguments[1:], strict=True)
        ]
        context.add_linking_libs([result.library])
        status, verdict = context.call_internal_no_propagate(
            builder, result.fndesc, result.signature, values
        )
        return builder.select(status.is_error, WORD(-1), verdict)

    @intrinsic  # type: ignore[untyped-decorator]
    def call(_: Any, fields: Any, state: Any, table: Any) -> Any:
        return types.int64(View(Fields), types.int64, types.int64), emit

    return call
