"""Gives new code to a process whose sandbox no longer lets it map any.

The supervisor appends code to a file. Each worker has mapped all of that file, privately and
never writable, before its sandbox closed. The first page is the worker's own: it has a jump to each
function of the C library that such code may call.
"""

import mmap
import os
from typing import Final

from tiled import libc
from tiled.errors import ResourceError
from tiled.jit.layout import round_up
from tiled.jit.linker import STUB_SIZE, Image, link, stubs_for
from tiled.jit.loader import EXPORT_PREFIX, MAP_FIXED, find_symbol, map_private

ARENA_BYTES: Final = 64 << 20
_EXECUTABLE: Final = mmap.PROT_READ | mmap.PROT_EXEC
_MATHS: Final = """
    acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor fma fmax
    fmin fmod hypot ldexp log log10 log1p log2 nearbyint pow rint round sin sincos sinh sqrt tan
    tanh trunc
"""
CALLABLE: Final = (
    *("bcmp", "memcmp", "memcpy", "memmove", "memset"),
    *(name + suffix for name in _MATHS.split() for suffix in ("", "f")),
)


def _stub_of(name: str) -> int:
    if name.startswith("numba.dynamic.globals"):
        raise ResourceError("it uses a C function, or a global array above 1 MB or with gaps")
    if name.startswith(".numba.unresolved"):
        raise ResourceError("a function calls itself")
    if name not in CALLABLE:
        raise ResourceError(f"it needs {name}, which a tile does not have")
    return STUB_SIZE * CALLABLE.index(name)


def link_at(elf: bytes, offset: int) -> Image:
    """For that place in an arena. Raises ResourceError, with a clause, if it cannot run there."""
    image = link(elf, lambda _: offset, _stub_of, movable=True)
    if len(image.content) > image.data_start:
        raise ResourceError("it has variables of its own")
    return image


class Arena:
    """The supervisor's side. Code is never taken out, since a tile may still be running it."""

    def __init__(self) -> None:
        self.fd = libc.memfd_create("tiled-handlers")
        os.ftruncate(self.fd, ARENA_BYTES)
        self._end = mmap.PAGESIZE
        self._offsets: dict[tuple[bytes, str], int] = {}

    def add(self, elf: bytes, export: str) -> int:
        """Returns the offset of that export."""
        if (elf, export) not in self._offsets:
            image = link_at(elf, self._end)
            if self._end + len(image.content) > ARENA_BYTES:
                raise ResourceError(
                    f"the handlers since the start have filled their {ARENA_BYTES >> 20} MiB of "
                    "code. Restart the daemon."
                )
            os.posix_fallocate(self.fd, self._end, len(image.content))
            os.pwrite(self.fd, image.content, self._end)
            self._end += round_up(len(image.content), mmap.PAGESIZE)
            self._offsets[elf, export] = image.symbols[EXPORT_PREFIX + export]
        return self._offsets[elf, export]


def map_arena(fd: int) -> int:
    """A worker's side. Returns the address that offsets count from, for as long as it lives."""
    base = map_private(0, ARENA_BYTES, _EXECUTABLE, 0, fd, 0)
    with open(libc.memfd_create("tiled-code"), "wb") as file:
        file.write(stubs_for(map(find_symbol, CALLABLE)))
        file.flush()
        map_private(base, mmap.PAGESIZE, _EXECUTABLE, MAP_FIXED, file.fileno(), 0)
    return base
