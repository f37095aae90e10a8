"""The built-ins that send. See `tiled.client.native.builtins`."""

from tiled.abi.layout import Send
from tiled.abi.session import HEADER_BYTES, TOO_LARGE, Packet, Session
from tiled.client.native import cpython as py
from tiled.client.native.cpython import (
    RAISED,
    Buffer,
    PyBUF_SIMPLE,
    argument,
    batch_arguments,
    get_buffer,
    integer,
)
from tiled.client.native.locking import lock, unlock
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline
from tiled.ring.writing import announce, put, put_nth

_buffer = raw.stack(Buffer.SIZE)


@export
def send_one(self: int, arguments: int, count: int) -> int:
    """(payload, header) -> its length, FULL or TOO_LARGE."""
    session, buffer = Session.at(py.PyLong_AsLongLong(self)), _buffer()
    if not get_buffer(argument(arguments, 0), buffer, PyBUF_SIMPLE):
        return RAISED
    header = Send.at(py.PyBytes_AsString(argument(arguments, 1)))
    lock(session)
    result = put(session, header, Buffer.at(buffer).start, Buffer.at(buffer).length)
    announce(session)
    unlock(session)
    py.PyBuffer_Release(buffer)
    return py.PyLong_FromLongLong(result)


@export
def longest(self: int, arguments: int, count: int) -> int:
    """(a tuple of buffers) -> the length of the longest."""
    items, buffer, found = argument(arguments, 0), _buffer(), 0
    for index in range(py.PyTuple_Size(items)):
        if not get_buffer(py.PyTuple_GetItem(items, index), buffer, PyBUF_SIMPLE):
            return RAISED
        found = max(found, Buffer.at(buffer).length)
        py.PyBuffer_Release(buffer)
    return py.PyLong_FromLongLong(found)


@inline
def _headers(arguments: int) -> tuple[int, int, int]:
    """The first two arguments of a call that sends many: one header or one each, and a start."""
    headers = argument(arguments, 0)
    step = HEADER_BYTES if py.PyBytes_Size(headers) > HEADER_BYTES else 0
    return py.PyBytes_AsString(headers), step, integer(arguments, 1)


@inline
def _sent_up_to(session: Session, index: int, result: int) -> int:
    announce(session)
    unlock(session)
    return py.PyLong_FromLongLong(result if result == TOO_LARGE else index)


@export
def send_items(self: int, arguments: int, count: int) -> int:
    """(headers, start, a tuple of buffers) -> the first that found no room, or TOO_LARGE."""
    session, buffer, result = Session.at(py.PyLong_AsLongLong(self)), _buffer(), 0
    (headers, step, index), items = _headers(arguments), argument(arguments, 2)
    for _ in range(index, py.PyTuple_Size(items)):
        if not get_buffer(py.PyTuple_GetItem(items, index), buffer, PyBUF_SIMPLE):
            lock(session)
            announce(session)
            unlock(session)
            return RAISED
        header = Send.at(headers + index * step)
        lock(session)  # not for the whole loop: asking for a buffer can run Python code
        result = put_nth(session, index, header, Buffer.at(buffer).start, Buffer.at(buffer).length)
        unlock(session)
        py.PyBuffer_Release(buffer)
        if result < 0:
            break
        index += 1
    lock(session)
    return _sent_up_to(session, index, result)


@export
def send_rows(self: int, arguments: int, count: int) -> int:
    """(headers, start, address, rows, stride, lengths): as `send_items`, for rows of memory.

    `lengths` is the bytes of one int64, or of one for each row.
    """
    session, result = Session.at(py.PyLong_AsLongLong(self)), 0
    (headers, step, index), rows = _headers(arguments), integer(arguments, 2)
    count, stride, packed = integer(arguments, 3), integer(arguments, 4), argument(arguments, 5)
    lengths, length_step = py.PyBytes_AsString(packed), 8 if py.PyBytes_Size(packed) > 8 else 0
    lock(session)
    while index < count:
        header, length = Send.at(headers + index * step), raw.load64(lengths + index * length_step)
        result = put_nth(session, index, header, rows + index * stride, length)
        if result < 0:
            break
        index += 1
    return _sent_up_to(session, index, result)


@export
def send_packets(self: int, arguments: int, count: int) -> int:
    """(headers, start, packets, origin): as `send_items`, for a batch's own payloads."""
    session, result = Session.at(py.PyLong_AsLongLong(self)), 0
    headers, step, index = _headers(arguments)
    packets, count, origin = batch_arguments(arguments + 16)
    lock(session)
    while index < count:
        header, packet = Send.at(headers + index * step), Packet.at(packets, index)
        result = put_nth(session, index, header, origin + packet.offset, packet.length)
        if result < 0:
            break
        index += 1
    return _sent_up_to(session, index, result)
