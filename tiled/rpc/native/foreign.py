"""What the engine calls in the C library, and the Python objects that it makes.

The interpreter lock is the engine's only lock. Nothing here lets another thread in.
"""

import mmap
from typing import Final

from tiled.jit import cpython as py
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline
from tiled.shm.mapping import HUGE_PAGE

calloc = raw.external("calloc")
free = raw.external("free")
getrandom = raw.external("getrandom")
madvise = raw.external("madvise")
realloc = raw.external("realloc")
usleep = raw.external("usleep")

MADV_HUGEPAGE: Final = mmap.MADV_HUGEPAGE


@inline
def new_bytes(length: int) -> int:
    """A bytes object to fill in, or 0 if there is no memory."""
    made = py.PyBytes_FromStringAndSize(0, length)
    if raw.unlikely(made == 0):
        py.PyErr_Clear()
    elif raw.unlikely(length >= 2 * HUGE_PAGE):  # small pages cost more to fault in than to fill
        start = py.PyBytes_AS_STRING(made)
        madvise(
            (start + HUGE_PAGE - 1) & -HUGE_PAGE, (length - HUGE_PAGE) & -HUGE_PAGE, MADV_HUGEPAGE
        )
    return made


@inline
def bytes_of(source: int, length: int) -> int:
    """Never one of CPython's shared one-byte objects: a compiled handler may write to it."""
    made = new_bytes(length)
    if raw.likely(made != 0):
        raw.copy(py.PyBytes_AS_STRING(made), source, length)
    return made


@inline
def refill(spare: int, source: int, length: int) -> int:
    """`bytes_of`, in `spare` if that is ours alone and has room. It is taken over, and may be 0.

    The result may be longer than `length`, and is not for Python's eyes.
    """
    if spare:
        if py.is_sole_reference(spare) and length <= py.PyBytes_GET_SIZE(spare):
            raw.copy(py.PyBytes_AS_STRING(spare), source, length)
            return spare
        py.Py_DecRef(spare)
    return bytes_of(source, length)


@inline
def append(items: int, item: int) -> None:
    if py.PyList_Append(items, item) & 1:  # -1, in a C int
        py.PyErr_Clear()


@inline
def hand_over(items: int, item: int) -> None:
    """Append a new object, and give up our reference to it."""
    if item:
        append(items, item)
        py.Py_DecRef(item)
    else:
        py.PyErr_Clear()
