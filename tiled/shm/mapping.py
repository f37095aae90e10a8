"""Memory mappings that hold no descriptor, and can be placed side by side."""

import ctypes
import errno
import mmap
import os
import time
import weakref
from typing import Final

from tiled.abi.layout import KINDS, LAYOUT_VERSION, MAGIC, Header
from tiled.errors import ResourceError, VersionMismatch

MAP_FIXED: Final = 0x10
MAP_NORESERVE: Final = 0x4000
HUGE_PAGE: Final = 2 << 20
MADV_COLLAPSE: Final = 25
COLLAPSE_SECONDS: Final = 0.25  # of CPU: a host with fragmented memory must not hold up the start

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def mib(size: int) -> str:
    return f"{size / (1 << 20):.1f} MiB"


def _map(address: int, size: int, writable: bool, flags: int, fd: int) -> int:
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    if fd < 0:
        flags |= mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
    else:
        flags |= mmap.MAP_SHARED
    mapped: int = _libc.mmap(address, size, protection, flags, fd, 0)
    if mapped == -1:
        raise ResourceError(
            f"cannot map {mib(size)}: {os.strerror(ctypes.get_errno())}. "
            "Look at the address-space limit (ulimit -v) and at vm.max_map_count."
        )
    return mapped


class Mapping:
    """A range of addresses, unmapped on `close` or when the last reference goes.

    With no `fd` it is private memory, zeroed, that costs nothing until it is touched.
    """

    def __init__(
        self, size: int, fd: int = -1, *, writable: bool = True, populate: bool = False
    ) -> None:
        self.size = size
        flags = mmap.MAP_POPULATE if populate else 0
        # A file's huge pages are mapped whole only at an address that is a multiple of their size.
        slack = HUGE_PAGE if fd >= 0 and size >= HUGE_PAGE else 0
        start = _map(0, size + slack, False, 0, -1) if slack else _map(0, size, writable, flags, fd)
        self.close = weakref.finalize(self, _libc.munmap, start, size + slack)
        self.address = start + (slack and -start % slack)
        if slack:
            _map(self.address, size, writable, flags | MAP_FIXED, fd)
        self.close.atexit = False  # other threads may still be reading

    def place(self, address: int, size: int, fd: int = -1, *, writable: bool = False) -> None:
        """Replace a part of the range."""
        _map(address, size, writable, MAP_FIXED | (mmap.MAP_POPULATE if fd >= 0 else 0), fd)


def prefer_huge_pages(memory: Mapping, fd: int) -> None:
    """Only a wish. On small pages, a reader misses the TLB for every second packet.

    From Linux 6.1 this works on any tmpfs, unless transparent_hugepage/shmem_enabled is "deny".
    """
    deadline = time.thread_time() + COLLAPSE_SECONDS
    for offset in range(0, memory.size - HUGE_PAGE + 1, HUGE_PAGE):
        os.pwrite(fd, b"\0", offset)  # the kernel collapses no range that is all holes
        start, length = ctypes.c_void_p(memory.address + offset), ctypes.c_size_t(HUGE_PAGE)
        if _libc.madvise(start, length, MADV_COLLAPSE) and ctypes.get_errno() != errno.EAGAIN:
            break
        if time.thread_time() > deadline:
            break


def write_header(address: int, kind: int, size: int, label: bytes = b"") -> None:
    header = Header.at(address)
    header.version, header.kind, header.size = LAYOUT_VERSION, kind, size
    header.label_length = len(label)
    ctypes.memmove(address + size - len(label), label, len(label))
    header.magic = MAGIC


def read_header(fd: int, kind: int) -> Header:
    """The header of a segment, if that is of `kind` and has the layout that we know."""
    header = Header.from_buffer_copy(os.pread(fd, Header.SIZE, 0).ljust(Header.SIZE, b"\0"))
    if header.magic == MAGIC and header.version != LAYOUT_VERSION:
        raise VersionMismatch(
            f"the daemon's shared memory has layout {header.version}, and this tiled knows "
            f"layout {LAYOUT_VERSION}. Install the same version of tiled as the daemon has."
        )
    if header.magic != MAGIC or header.kind != kind or header.size != os.fstat(fd).st_size:
        raise VersionMismatch(
            f"the daemon's shared memory is not a tiled {KINDS[kind]}. "
            "Stop the daemon, run `tiled clean`, and start it again."
        )
    return header


def map_segment(fd: int, kind: int, *, writable: bool = True, populate: bool = False) -> Mapping:
    return Mapping(read_header(fd, kind).size, fd, writable=writable, populate=populate)
