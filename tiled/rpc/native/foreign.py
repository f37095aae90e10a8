"""What the compiled half calls in CPython and in the C library.

The interpreter lock is the engine's only lock. None of these runs Python code or the garbage
collector, and so none lets another thread in, except where it says so.
"""

import mmap
from typing import Final

from tiled.client.records import HUGE_PAGE
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline

PyBytes_AsString = raw.external("PyBytes_AsString")
PyBytes_FromStringAndSize = raw.external("PyBytes_FromStringAndSize")
PyBytes_Size = raw.external("PyBytes_Size")
PyErr_Clear = raw.external("PyErr_Clear")
PyEval_RestoreThread = raw.external("PyEval_RestoreThread")
PyEval_SaveThread = raw.external("PyEval_SaveThread")  # lets other threads in
PyList_Append = raw.external("PyList_Append")
PyList_SetItem = raw.external("PyList_SetItem")
PyList_Size = raw.external("PyList_Size")
PyLong_FromLongLong = raw.external("PyLong_FromLongLong")
PyObject_CallOneArg = raw.external("PyObject_CallOneArg")  # lets other threads in
PyTuple_GetItem = raw.external("PyTuple_GetItem")
PyTuple_Size = raw.external("PyTuple_Size")
Py_DecRef = raw.external("Py_DecRef")  # lets other threads in, unless it is of bytes or an int

calloc = raw.external("calloc")
free = raw.external("free")
getrandom = raw.external("getrandom")
madvise = raw.external("madvise")
realloc = raw.external("realloc")
sched_yield = raw.external("sched_yield")
usleep = raw.external("usleep")

OB_TYPE: Final = 8  # where a PyObject has its type
MADV_HUGEPAGE: Final = mmap.MADV_HUGEPAGE


@inline
def type_of(thing: int) -> int:
    return raw.load64(thing + OB_TYPE)


@inline
def new_bytes(length: int) -> int:
    """A bytes object to fill in, or 0 if there is no memory."""
    made = PyBytes_FromStringAndSize(0, length)
    if raw.unlikely(made == 0):
        PyErr_Clear()
    elif raw.unlikely(length >= 2 * HUGE_PAGE):  # small pages cost more to fault in than to fill
        start = PyBytes_AsString(made)
        madvise(
            (start + HUGE_PAGE - 1) & -HUGE_PAGE, (length - HUGE_PAGE) & -HUGE_PAGE, MADV_HUGEPAGE
        )
    return made


@inline
def bytes_of(source: int, length: int) -> int:
    """Never one of CPython's shared one-byte objects: a compiled handler may write to it."""
    made = new_bytes(length)
    if raw.likely(made != 0):
        raw.copy(PyBytes_AsString(made), source, length)
    return made


@inline
def append(items: int, item: int) -> None:
    if PyList_Append(items, item) & 1:  # -1, in a C int
        PyErr_Clear()


@inline
def hand_over(items: int, item: int) -> None:
    """Append a new object, and give up our reference to it."""
    if item:
        append(items, item)
        Py_DecRef(item)
    else:
        PyErr_Clear()
