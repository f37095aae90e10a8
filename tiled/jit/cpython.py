"""The functions of CPython's C API that compiled code calls. Objects are their addresses.

Only the low 32 bits of a result that is a C int have a meaning.
"""

from typing import Final

from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline
from tiled.jit.intrinsics import external
from tiled.jit.layout import I64, Layout

# These run no Python code, so no other thread gets in. SetItem is as Py_DecRef of the old item.
PyBytes_AsString = external("PyBytes_AsString")
PyBytes_AsStringAndSize = external("PyBytes_AsStringAndSize")
PyBytes_FromStringAndSize = external("PyBytes_FromStringAndSize")
PyBytes_Size = external("PyBytes_Size")
PyErr_Clear = external("PyErr_Clear")
PyErr_Fetch = external("PyErr_Fetch")
PyException_SetTraceback = external("PyException_SetTraceback")
PyGILState_Check = external("PyGILState_Check")
PyList_Append = external("PyList_Append")
PyList_GetItem = external("PyList_GetItem")
PyList_SetItem = external("PyList_SetItem")
PyList_Size = external("PyList_Size")
PyLong_AsLongLong = external("PyLong_AsLongLong")
PyLong_FromLongLong = external("PyLong_FromLongLong")
PyTuple_GetItem = external("PyTuple_GetItem")
PyTuple_SetItem = external("PyTuple_SetItem")
PyTuple_Size = external("PyTuple_Size")
Py_IncRef = external("Py_IncRef")

# These may let other threads in. Py_DecRef does not if the object is bytes or an int.
PyBuffer_Release = external("PyBuffer_Release")
PyErr_CheckSignals = external("PyErr_CheckSignals")
PyErr_NormalizeException = external("PyErr_NormalizeException")
PyEval_RestoreThread = external("PyEval_RestoreThread")
PyEval_SaveThread = external("PyEval_SaveThread")
PyGILState_Ensure = external("PyGILState_Ensure")
PyGILState_Release = external("PyGILState_Release")
PyList_New = external("PyList_New")
PyObject_CallOneArg = external("PyObject_CallOneArg")
PyObject_GetBuffer = external("PyObject_GetBuffer")
PyObject_SetAttr = external("PyObject_SetAttr")
PyTuple_New = external("PyTuple_New")
Py_DecRef = external("Py_DecRef")

RAISED: Final = 0  # a null object: an exception is set
PyBUF_SIMPLE, PyBUF_WRITABLE = 0, 1
OB_TYPE, OB_SIZE, OB_SVAL = 8, 16, 32  # where a bytes object has its type, length and content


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
def type_of(thing: int) -> int:
    return raw.load64(thing + OB_TYPE)


@inline
def PyBytes_AS_STRING(thing: int) -> int:
    return thing + OB_SVAL


@inline
def PyBytes_GET_SIZE(thing: int) -> int:
    return raw.load64(thing + OB_SIZE)


@inline
def is_sole_reference(thing: int) -> bool:
    return raw.load64(thing) == 1


@inline
def get_buffer(owner: int, buffer: int, flags: int) -> bool:
    return PyObject_GetBuffer(owner, buffer, flags) & 0xFFFFFFFF == 0
