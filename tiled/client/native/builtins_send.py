"""The built-ins that send. See `tiled.client.native.builtins`."""

from typing import Final

from tiled.abi.layout import Send
from tiled.abi.session import (
    ANNOUNCE_EVERY,
    BUFFERS,
    HEADER_BYTES,
    PACKETS,
    ROWS,
    Packet,
    Session,
    TxRequest,
)
from tiled.client.native.locking import lock, unlock
from tiled.jit import cpython as py
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline
from tiled.jit.cpython import RAISED, Buffer, PyBUF_SIMPLE, argument, get_buffer, integer
from tiled.jit.layout import offset_of
from tiled.ring.writing import announce, new_request, put, put_many

_LENGTH: Final = offset_of(Buffer, "length")

_buffer, _buffers = raw.stack(Buffer.SIZE), raw.stack(ANNOUNCE_EVERY * Buffer.SIZE)
_request = raw.stack(TxRequest.SIZE)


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
def batch_arguments(arguments: int) -> tuple[int, int, int]:
    """The first two arguments of a call about a batch: its packets, their count, its origin."""
    packets = argument(arguments, 0)
    count = py.PyBytes_Size(packets) // Packet.SIZE
    return py.PyBytes_AsString(packets), count, integer(arguments, 1)


@inline
def _request_from(at: int, arguments: int, count: int) -> TxRequest:
    """The first argument of a call that sends many is the bytes of one header, or of one each.

    The last three are the address, the width and the step of what goes in front of each payload.
    """
    request, headers = new_request(at), argument(arguments, 0)
    request.headers = py.PyBytes_AsString(headers)
    request.header_step = HEADER_BYTES if py.PyBytes_Size(headers) > HEADER_BYTES else 0
    request.heads, request.head_width = integer(arguments, count - 3), integer(arguments, count - 2)
    request.head_step = integer(arguments, count - 1)
    return request


@inline
def _send(self: int, request: TxRequest, first: int, kind: int) -> int:
    session = Session.at(py.PyLong_AsLongLong(self))
    lock(session)
    result = put_many(session, request, first, kind, False)
    unlock(session)
    return result


@inline
def _borrow(item: int, buffer: int, bytes_type: int) -> bool:
    """Fill in a Py_buffer. That of a bytes object gets no `owner`, and needs no release."""
    if py.type_of(item) != bytes_type:
        return get_buffer(item, buffer, PyBUF_SIMPLE)
    Buffer.at(buffer).owner = 0
    py.PyBytes_AsStringAndSize(item, buffer, buffer + _LENGTH)
    return True


@export
def send_items(self: int, arguments: int, count: int) -> int:
    """(headers, first, a tuple of buffers) -> the first that found no room, or TOO_LARGE."""
    request, sent = _request_from(_request(), arguments, count), integer(arguments, 1)
    items, buffers = argument(arguments, 2), _buffers()
    count, bytes_type = py.PyTuple_Size(items), py.type_of(argument(arguments, 0))
    while True:  # some at a time: asking for a buffer can run Python code, so not under the lock
        first, end, wanted = sent, sent, min(count, sent + ANNOUNCE_EVERY)
        request.rows = rows = buffers - first * Buffer.SIZE
        while end < wanted and _borrow(
            py.PyTuple_GetItem(items, end), rows + end * Buffer.SIZE, bytes_type
        ):
            end += 1
        request.count = end
        sent = _send(self, request, first, BUFFERS) if end == wanted else first
        for index in range(first, end):
            if Buffer.at(rows, index).owner:
                py.PyBuffer_Release(rows + index * Buffer.SIZE)
        if end < wanted:
            return RAISED
        if sent < wanted or sent == count:
            return py.PyLong_FromLongLong(sent)


@export
def send_rows(self: int, arguments: int, count: int) -> int:
    """(headers, first, address, count, width, lengths): as `send_items`, for rows of memory.

    `lengths` is the bytes of an int64 for each row, or empty for whole rows.
    """
    request, lengths = _request_from(_request(), arguments, count), argument(arguments, 5)
    request.rows, request.count = integer(arguments, 2), integer(arguments, 3)
    request.width = integer(arguments, 4)
    request.lengths = py.PyBytes_AsString(lengths) if py.PyBytes_Size(lengths) else 0
    return py.PyLong_FromLongLong(_send(self, request, integer(arguments, 1), ROWS))


@export
def send_packets(self: int, arguments: int, count: int) -> int:
    """(headers, first, packets, origin): as `send_items`, for a batch's own payloads."""
    request = _request_from(_request(), arguments, count)
    request.packets, request.count, request.origin = batch_arguments(arguments + 16)
    return py.PyLong_FromLongLong(_send(self, request, integer(arguments, 1), PACKETS))
