"""Makes Python built-ins of the functions in `tiled.client.native.builtins`."""

import ctypes
from collections.abc import Callable
from typing import Any, Final

from tiled import jit
from tiled.abi.session import CACHED_ADDRESSES, Session
from tiled.client.frames import NO_FRAMES
from tiled.jit.layout import I64, Layout
from tiled.shm.mapping import Mapping

LONGEST_WAIT_NS: Final = 250_000_000  # a daemon that is killed wakes nobody
METH_FASTCALL: Final = 0x80
_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class _Definition(Layout):  # PyMethodDef
    name: I64
    function: I64
    flags: I64
    doc: I64


def library() -> jit.Library:
    return jit.load("tiled.client.native.builtins")


@jit.once
def _definition(name: str) -> int:
    """A built-in reads its definition until it dies, so this one is never freed."""
    text = ctypes.create_string_buffer(name.encode())
    definition = _Definition(ctypes.addressof(text), library().address(name), METH_FASTCALL)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((text, definition)))
    return ctypes.addressof(definition)


class Builtins:
    """A session, and the built-ins that work on it. Whoever keeps one of those keeps this too."""

    def __init__(self, make_address: Callable[[bytes], object]) -> None:
        library()
        self._memory = Mapping(Session.SIZE)
        self._kept = make_address, [None] * CACHED_ADDRESSES, NO_FRAMES
        self.session = session = Session.at(self._memory.address)
        session.make_address, session.addresses, session.no_frames = map(id, self._kept)
        session.link = session.flag = session.leftovers_until = -1
        session.longest_wait = LONGEST_WAIT_NS

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        builtin: Callable[..., Any] = _new_builtin(_definition(name), self._memory.address, None)
        setattr(self, name, builtin)
        return builtin
