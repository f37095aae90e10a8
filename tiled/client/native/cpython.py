"""The functions of CPython's C API that compiled code calls. Objects are their addresses."""

from typing import Final

from tiled.abi.session import Packet
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline
from tiled.jit.intrinsics import external
from tiled.jit.layout import I64, Layout

PyBuffer_Release = external("PyBuffer_Release")
PyBytes_AsString = external("PyBytes_AsString")
PyBytes_FromStringAndSize = external("PyBytes_FromStringAndSize")
PyBytes_Size = external("PyBytes_Size")
PyErr_Fetch = external("PyErr_Fetch")
PyErr_NormalizeException = external("PyErr_NormalizeException")
PyException_SetTraceback = external("PyException_SetTraceback")
PyGILState_Check = external("PyGILState_Check")
PyGILState_Ensure = external("PyGILState_Ensure")
PyGILState_Release = external("PyGILState_Release")
PyList_GetItem = external("PyList_GetItem")
PyList_New = external("PyList_New")
PyList_SetItem = external("PyList_SetItem")
PyLong_AsLongLong = external("PyLong_AsLongLong")
PyLong_FromLongLong = external("PyLong_FromLongLong")
PyObject_CallOneArg = external("PyObject_CallOneArg")
PyObject_GetBuffer = external("PyObject_GetBuffer")
PyObject_SetAttr = external("PyObject_SetAttr")
PyTuple_GetItem = external("PyTuple_GetItem")
PyTuple_New = external("PyTuple_New")
PyTuple_SetItem = external("PyTuple_SetItem")
PyTuple_Size = external("PyTuple_Size")
Py_DecRef = external("Py_DecRef")
Py_IncRef = external("Py_IncRef")

RAISED: Final = 0  # a null object: an exception is set
PyBUF_SIMPLE, PyBUF_WRITABLE = 0, 1


class Buffer(Layout, size=80):  # Py_buffer
    start: I64
    owner: I64
    length: I64


@inline
def argument(arguments: int, index: int) -> int:
    return raw.load64(arguments + 8 * index)


@inline
def integer(arguments: int, index: int) -> int:
    return PyLong_AsLongLong(argument(arguments, index))


@inline
def batch_arguments(arguments: int) -> tuple[int, int, int]:
    """The first two arguments of a call about a batch: its packets, their count, its origin."""
    packets = argument(arguments, 0)
    return PyBytes_AsString(packets), PyBytes_Size(packets) // Packet.SIZE, integer(arguments, 1)


@inline
def get_buffer(owner: int, buffer: int, flags: int) -> bool:
    return PyObject_GetBuffer(owner, buffer, flags) & 0xFFFFFFFF == 0
