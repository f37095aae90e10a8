"""Maps an object file into this process, for as long as the process lives.

LLVM's own loader would cost each process 70 MB and a fifth of a second, and needs anonymous memory
that it can make executable.
"""

import ctypes
import mmap
import os
from collections.abc import Callable
from typing import Any, Final

from tiled import libc
from tiled.errors import ResourceError
from tiled.jit.linker import link

MAP_FIXED: Final = 0x10
EXPORT_PREFIX: Final = "export."

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]


def map_private(address: int, size: int, protection: int, flags: int, fd: int, offset: int) -> int:
    mapped: int = _libc.mmap(address, size, protection, mmap.MAP_PRIVATE | flags, fd, offset)
    if mapped == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapped


def find_symbol(name: str) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.in_dll(_libc, name))
    except ValueError:
        raise ResourceError(
            f"compiled code needs {name}, which this process does not have. "
            "It can call only the C library and CPython."
        ) from None


def _load(elf: bytes) -> dict[str, int]:
    """Returns each symbol's address. The code comes from a file, and is never writable."""
    image = link(elf, lambda size: map_private(0, size, 0, mmap.MAP_ANONYMOUS, -1, 0), find_symbol)
    parts = [
        (0, image.data_start, mmap.PROT_READ | mmap.PROT_EXEC),
        (image.data_start, len(image.content), mmap.PROT_READ | mmap.PROT_WRITE),
    ]
    with open(libc.memfd_create("tiled-code"), "wb") as file:
        file.write(image.content)
        file.flush()
        for start, end, protection in parts:
            if end > start:
                map_private(
                    image.base + start, end - start, protection, MAP_FIXED, file.fileno(), start
                )
    return image.symbols


class Library:
    """Exported functions, as attributes. They take ints, and release the interpreter lock."""

    def __init__(self, elf: bytes, exports: dict[str, int]) -> None:
        self._exports = exports
        try:
            self._symbols = _load(elf)
        except ResourceError:
            raise
        except OSError as error:
            raise ResourceError(
                f"cannot map compiled code: {error.strerror}. Check the limits on open files and "
                "address space (ulimit -n, ulimit -v), and that the security policy lets this "
                "process call memfd_create and map that file for execution."
            ) from error

    def address(self, name: str) -> int:
        """Where the export's C entry point is."""
        return self._symbols[EXPORT_PREFIX + name]

    def holding_lock(self, name: str, result: Any = ctypes.c_int64) -> Callable[..., Any]:
        """The export as a call that keeps the interpreter lock: cheaper, if it is short."""
        kind = ctypes.PYFUNCTYPE(result, *[ctypes.c_int64] * self._exports[name])
        return kind(self.address(name))

    def __getattr__(self, name: str) -> Callable[..., int]:
        if name not in self._exports:
            raise AttributeError(f"no export named {name}")
        kind = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * self._exports[name])
        function = kind(self.address(name))
        setattr(self, name, function)
        return function
