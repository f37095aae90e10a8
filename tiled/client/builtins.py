"""Compiled functions that Python calls as built-ins, at a tenth of the cost of a ctypes call.

Each has the signature of METH_FASTCALL, with the session's address as `self`, and holds the
interpreter lock throughout. So each is atomic, provided that whatever can run Python code (making
a container, asking for a buffer) comes before or after its use of the session.
"""

from typing import Final

from tiled.client import reading, writing
from tiled.client.reading import ask_to_be_woken, pending, take
from tiled.client.state import (
    CACHED_ADDRESSES,
    HEADER_BYTES,
    KEY_WORDS,
    TOO_LARGE,
    Endpoint,
    Packet,
    Session,
)
from tiled.client.writing import announce
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine
from tiled.jit.layout import I64, Layout
from tiled.shm.layout import IPV6, TO_MANY, Send
from tiled.wire.addresses import flow_hash, is_link_local, unmapped

__all__ = ["announce", "ask_to_be_woken", "pending", "take"]  # exports of other modules

PyBytes_AsString = raw.external("PyBytes_AsString")
PyBytes_FromStringAndSize = raw.external("PyBytes_FromStringAndSize")
PyBytes_Size = raw.external("PyBytes_Size")
PyBuffer_Release = raw.external("PyBuffer_Release")
PyList_GetItem = raw.external("PyList_GetItem")
PyList_New = raw.external("PyList_New")
PyList_SetItem = raw.external("PyList_SetItem")
PyLong_AsLongLong = raw.external("PyLong_AsLongLong")
PyLong_FromLongLong = raw.external("PyLong_FromLongLong")
PyObject_CallOneArg = raw.external("PyObject_CallOneArg")
PyObject_GetBuffer = raw.external("PyObject_GetBuffer")
PyTuple_GetItem = raw.external("PyTuple_GetItem")
PyTuple_New = raw.external("PyTuple_New")
PyTuple_SetItem = raw.external("PyTuple_SetItem")
PyTuple_Size = raw.external("PyTuple_Size")
Py_DecRef = raw.external("Py_DecRef")
Py_IncRef = raw.external("Py_IncRef")

RAISED: Final = 0  # a null object: an exception is set
PyBUF_SIMPLE, PyBUF_WRITABLE = 0, 1
ANNOUNCE_EVERY: Final = 64  # so that the tile can start on a long batch
PREFETCH: Final = 16


class Buffer(Layout, size=80):  # Py_buffer
    start: I64
    owner: I64
    length: I64


_buffer, _packet, _key = raw.stack(Buffer.SIZE), raw.stack(Packet.SIZE), raw.stack(8 * KEY_WORDS)


@inline
def _argument(arguments: int, index: int) -> int:
    return raw.load64(arguments + 8 * index)


@inline
def _integer(arguments: int, index: int) -> int:
    return PyLong_AsLongLong(_argument(arguments, index))


@inline
def _packets(arguments: int) -> tuple[int, int, int]:
    """The first two arguments of a call about a batch: its packets, their count, its origin."""
    packets = _argument(arguments, 0)
    return PyBytes_AsString(packets), PyBytes_Size(packets) // Packet.SIZE, _integer(arguments, 1)


@inline
def _get_buffer(owner: int, buffer: int, flags: int) -> bool:
    return PyObject_GetBuffer(owner, buffer, flags) & 0xFFFFFFFF == 0


@routine
def _new_address(session: Session, key: int, index: int) -> int:
    packed = PyBytes_FromStringAndSize(key, 8 * KEY_WORDS)
    if not packed:
        return RAISED
    address = PyObject_CallOneArg(session.make_address, packed)
    Py_DecRef(packed)
    if address:
        for word in range(KEY_WORDS):
            session.address_keys[KEY_WORDS * index + word] = raw.load64(key + 8 * word)
        Py_IncRef(address)
        PyList_SetItem(session.addresses, index, address)
    return address


@inline
def _address(session: Session, origin: int, packet: Packet) -> int:
    words, key = reading.reply_words(origin, packet), _key()
    index = flow_hash(words[0] ^ words[3], words[1], words[4]) & (CACHED_ADDRESSES - 1)
    flags, keys, at = packet.flags & TO_MANY | 1, session.address_keys, KEY_WORDS * index
    differs = (keys[at] ^ words[0]) | (keys[at + 1] ^ words[1]) | (keys[at + 2] ^ words[2])
    differs |= (keys[at + 3] ^ words[3]) | (keys[at + 4] ^ words[4]) | (keys[at + 5] ^ flags)
    if raw.likely(differs == 0):
        address = PyList_GetItem(session.addresses, index)
        Py_IncRef(address)
        return address
    for word in range(KEY_WORDS - 1):
        raw.store64(key + 8 * word, words[word])
    raw.store64(key + HEADER_BYTES, flags)
    return _new_address(session, key, index)


@export
def next_datagram(self: int, arguments: int, count: int) -> int:
    """() -> (payload, address), or 0 if there is none."""
    session, packets = Session.at(PyLong_AsLongLong(self)), _packet()
    pair = PyTuple_New(2)
    if not pair:
        return RAISED
    if not reading.take_inline(session, packets, 1):
        Py_DecRef(pair)
        return PyLong_FromLongLong(0)
    packet = Packet.at(packets)
    payload = PyBytes_FromStringAndSize(session.origin + packet.offset, packet.length)
    PyTuple_SetItem(pair, 0, payload)
    address = _address(session, session.origin, packet) if payload else RAISED
    if not address:
        Py_DecRef(pair)
        return RAISED
    PyTuple_SetItem(pair, 1, address)
    return pair


@export
def next_batch(self: int, arguments: int, count: int) -> int:
    """(limit) -> the bytes of up to that many `Packet`s."""
    session = Session.at(PyLong_AsLongLong(self))
    wanted = pending(session, _integer(arguments, 0))
    packets = PyBytes_FromStringAndSize(0, wanted * Packet.SIZE)
    if not packets:
        return RAISED
    taken = take(session, PyBytes_AsString(packets), wanted)
    if taken == wanted:
        return packets
    fewer = PyBytes_FromStringAndSize(PyBytes_AsString(packets), taken * Packet.SIZE)
    Py_DecRef(packets)
    return fewer


@export
def may_sleep(self: int, arguments: int, count: int) -> int:
    """() -> whether nothing waits, having asked to be woken."""
    return PyLong_FromLongLong(ask_to_be_woken(Session.at(PyLong_AsLongLong(self))))


@export
def has_unread(self: int, arguments: int, count: int) -> int:
    return PyLong_FromLongLong(pending(Session.at(PyLong_AsLongLong(self)), 1))


@export
def address_of_packet(self: int, arguments: int, count: int) -> int:
    """(packets, origin, index) -> its Address."""
    packets, _, origin = _packets(arguments)
    packet = Packet.at(packets, _integer(arguments, 2))
    return _address(Session.at(PyLong_AsLongLong(self)), origin, packet)


@export
def payloads(self: int, arguments: int, count: int) -> int:
    """(packets, origin) -> a list of bytes."""
    packets, count, origin = _packets(arguments)
    found = PyList_New(count)
    for index in range(count if found else 0):
        raw.prefetch(origin + Packet.at(packets, min(index + PREFETCH, count - 1)).offset)
        packet = Packet.at(packets, index)
        payload = PyBytes_FromStringAndSize(origin + packet.offset, packet.length)
        if not payload:
            Py_DecRef(found)
            return RAISED
        PyList_SetItem(found, index, payload)
    return found


@inline
def _copy_heads(packets: int, count: int, origin: int, offset: int, out: int, size: int) -> int:
    """Returns the first packet that is too short, or -1."""
    short = -1
    for index in range(count):
        packet, target = Packet.at(packets, index), out + index * size
        raw.prefetch(origin + offset + Packet.at(packets, min(index + PREFETCH, count - 1)).offset)
        if raw.likely(packet.length >= offset + size):
            raw.copy(target, origin + packet.offset + offset, size)
        else:
            short = index if short < 0 else short
            raw.fill(target, 0, size)
            raw.copy(target, origin + packet.offset + offset, max(0, packet.length - offset))
    return short


@export
def records(self: int, arguments: int, count: int) -> int:
    """(packets, origin, out, size, offset) -> the first packet that is too short, or -1."""
    packets, count, origin = _packets(arguments)
    buffer, size, offset = _buffer(), _integer(arguments, 3), _integer(arguments, 4)
    if not _get_buffer(_argument(arguments, 2), buffer, PyBUF_WRITABLE):
        return RAISED
    out, count = Buffer.at(buffer).start, min(count, Buffer.at(buffer).length // size)
    if size == 8:  # a constant size makes a copy one instruction
        short = _copy_heads(packets, count, origin, offset, out, 8)
    elif size == 4:
        short = _copy_heads(packets, count, origin, offset, out, 4)
    elif size == 16:
        short = _copy_heads(packets, count, origin, offset, out, 16)
    else:
        short = _copy_heads(packets, count, origin, offset, out, size)
    PyBuffer_Release(buffer)
    return PyLong_FromLongLong(short)


@export
def endpoints(self: int, arguments: int, count: int) -> int:
    """(packets, origin, local) -> the bytes of an `Endpoint` for each."""
    packets, count, origin = _packets(arguments)
    local, found = _integer(arguments, 2), PyBytes_FromStringAndSize(0, count * Endpoint.SIZE)
    start = PyBytes_AsString(found) if found else 0
    for index in range(count if found else 0):
        packet, endpoint = Packet.at(packets, index), Endpoint.at(start, index)
        words = reading.reply_words(origin, packet)
        raw.fill(start + index * Endpoint.SIZE, 0, Endpoint.SIZE)
        endpoint.high, endpoint.low = words[2 * local], words[2 * local + 1]
        endpoint.ipv4 = 0 if packet.flags & IPV6 else raw.swap32(unmapped(endpoint.low))
        endpoint.scope = packet.interface if is_link_local(endpoint.high) else 0
        endpoint.port = words[4] >> 16 * local
    return found


@export
def reply_headers(self: int, arguments: int, count: int) -> int:
    """(packets, origin) -> the bytes of a header for each."""
    packets, count, origin = _packets(arguments)
    found = PyBytes_FromStringAndSize(0, count * HEADER_BYTES)
    start = PyBytes_AsString(found) if found else 0
    for index in range(count if found else 0):
        raw.prefetch(origin + Packet.at(packets, min(index + PREFETCH, count - 1)).offset - 28)
        header = Send.at(start + index * HEADER_BYTES)
        reading.write_reply_header(header, origin, Packet.at(packets, index))
    return found


@export
def send_one(self: int, arguments: int, count: int) -> int:
    """(payload, header) -> its length, FULL or TOO_LARGE."""
    session, buffer = Session.at(PyLong_AsLongLong(self)), _buffer()
    if not _get_buffer(_argument(arguments, 0), buffer, PyBUF_SIMPLE):
        return RAISED
    header = Send.at(PyBytes_AsString(_argument(arguments, 1)))
    result = writing.put(session, header, Buffer.at(buffer).start, Buffer.at(buffer).length)
    announce(session)
    PyBuffer_Release(buffer)
    return PyLong_FromLongLong(result)


@export
def longest(self: int, arguments: int, count: int) -> int:
    """(a tuple of buffers) -> the length of the longest."""
    items, buffer, found = _argument(arguments, 0), _buffer(), 0
    for index in range(PyTuple_Size(items)):
        if not _get_buffer(PyTuple_GetItem(items, index), buffer, PyBUF_SIMPLE):
            return RAISED
        found = max(found, Buffer.at(buffer).length)
        PyBuffer_Release(buffer)
    return PyLong_FromLongLong(found)


@inline
def _headers(arguments: int) -> tuple[int, int, int]:
    """The first two arguments of a call that sends many: one header or one each, and a start."""
    headers = _argument(arguments, 0)
    step = HEADER_BYTES if PyBytes_Size(headers) > HEADER_BYTES else 0
    return PyBytes_AsString(headers), step, _integer(arguments, 1)


@inline
def _sent_up_to(session: Session, index: int, result: int) -> int:
    announce(session)
    return PyLong_FromLongLong(result if result == TOO_LARGE else index)


@export
def send_items(self: int, arguments: int, count: int) -> int:
    """(headers, start, a tuple of buffers) -> the first that found no room, or TOO_LARGE."""
    session, buffer, result = Session.at(PyLong_AsLongLong(self)), _buffer(), 0
    (headers, step, index), items = _headers(arguments), _argument(arguments, 2)
    for _ in range(index, PyTuple_Size(items)):
        if not _get_buffer(PyTuple_GetItem(items, index), buffer, PyBUF_SIMPLE):
            announce(session)
            return RAISED
        header = Send.at(headers + index * step)
        result = writing.put(session, header, Buffer.at(buffer).start, Buffer.at(buffer).length)
        PyBuffer_Release(buffer)
        if result < 0:
            break
        index += 1
        if index % ANNOUNCE_EVERY == 0:
            announce(session)
    return _sent_up_to(session, index, result)


@export
def send_rows(self: int, arguments: int, count: int) -> int:
    """(headers, start, address, rows, stride, lengths): as `send_items`, for rows of memory.

    `lengths` is the bytes of one int64, or of one for each row.
    """
    session, result = Session.at(PyLong_AsLongLong(self)), 0
    (headers, step, index), rows = _headers(arguments), _integer(arguments, 2)
    count, stride, packed = _integer(arguments, 3), _integer(arguments, 4), _argument(arguments, 5)
    lengths, length_step = PyBytes_AsString(packed), 8 if PyBytes_Size(packed) > 8 else 0
    while index < count:
        header, length = Send.at(headers + index * step), raw.load64(lengths + index * length_step)
        result = writing.put(session, header, rows + index * stride, length)
        if result < 0:
            break
        index += 1
        if index % ANNOUNCE_EVERY == 0:
            announce(session)
    return _sent_up_to(session, index, result)


@export
def send_packets(self: int, arguments: int, count: int) -> int:
    """(headers, start, packets, origin): as `send_items`, for a batch's own payloads."""
    session, result = Session.at(PyLong_AsLongLong(self)), 0
    (headers, step, index), (packets, count, origin) = _headers(arguments), _packets(arguments + 16)
    while index < count:
        header, packet = Send.at(headers + index * step), Packet.at(packets, index)
        result = writing.put(session, header, origin + packet.offset, packet.length)
        if result < 0:
            break
        index += 1
        if index % ANNOUNCE_EVERY == 0:
            announce(session)
    return _sent_up_to(session, index, result)
