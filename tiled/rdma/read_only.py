"""Pinning memory that is mapped read-only.

Before Linux 6.2 the kernel pins every page for writing, whatever the card may do with it, and so
refuses a shared mapping that is read-only.
"""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager

from tiled.errors import ResourceError

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


@contextmanager
def briefly_writable(start: int, size: int) -> Iterator[None]:
    """For a second try at a registration that failed with EFAULT. The pages stay pinned after."""
    pages = start & -mmap.PAGESIZE, size + start % mmap.PAGESIZE
    if _libc.mprotect(*pages, mmap.PROT_READ | mmap.PROT_WRITE):
        raise ResourceError(
            f"cannot pin {size} bytes of a file that was opened only for reading: this kernel pins "
            "pages only for writing. Open the file for writing too (its mapping may stay "
            "read-only), or use Linux 6.2 or later."
        )
    try:
        yield
    finally:
        _libc.mprotect(*pages, mmap.PROT_READ)
