"""Compiled functions that Python calls as built-ins, at a tenth of the cost of a ctypes call.

Each has the signature of METH_FASTCALL, with the session's address as `self`, and holds the
interpreter lock throughout. So each is atomic, provided that whatever can run Python code (making
a container, asking for a buffer) comes before or after its use of the session.
"""

from typing import Final

from tiled.abi.layout import IPV6, TO_MANY, Send
from tiled.abi.session import (
    ANY_COUNT,
    CACHED_ADDRESSES,
    HEADER_BYTES,
    KEY_WORDS,
    AddressRecord,
    Packet,
    Session,
)
from tiled.client.native import waiting
from tiled.client.native.builtins_send import (
    batch_arguments,
    longest,
    send_items,
    send_one,
    send_packets,
    send_rows,
)
from tiled.client.native.builtins_session import (
    has_unread,
    poll_doorbells,
    sleep,
    stop_rings,
    update_readiness,
    use_rings,
    wake_sleepers,
)
from tiled.client.native.locking import lock, unlock
from tiled.client.native.numba_calls import ask_python, receive, send, wait_for_any
from tiled.jit import cpython as py
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine
from tiled.jit.cpython import RAISED, Buffer, PyBUF_WRITABLE, argument, get_buffer, integer
from tiled.ring import reading
from tiled.ring.reading import pending, take
from tiled.wire.addresses import flow_hash, is_link_local, tos_of, unmapped

__all__ = [  # exports of other modules
    "ask_python",
    "has_unread",
    "longest",
    "poll_doorbells",
    "receive",
    "send",
    "send_items",
    "send_one",
    "send_packets",
    "send_rows",
    "sleep",
    "stop_rings",
    "update_readiness",
    "use_rings",
    "wait_for_any",
    "wake_sleepers",
]

PREFETCH: Final = 48  # packets ahead

_buffer, _packet, _key = raw.stack(Buffer.SIZE), raw.stack(Packet.SIZE), raw.stack(8 * KEY_WORDS)


@routine
def _new_address(session: Session, key: int, index: int) -> int:
    packed = py.PyBytes_FromStringAndSize(key, 8 * KEY_WORDS)
    if not packed:
        return RAISED
    address = py.PyObject_CallOneArg(session.make_address, packed)
    py.Py_DecRef(packed)
    if address:
        for word in range(KEY_WORDS):
            session.address_keys[KEY_WORDS * index + word] = raw.load64(key + 8 * word)
        py.Py_IncRef(address)
        py.PyList_SetItem(session.addresses, index, address)
    return address


@inline
def _address(session: Session, words: tuple[int, int, int, int, int], packet: Packet) -> int:
    key = _key()
    index = flow_hash(words[0] ^ words[3], words[1], words[4]) & (CACHED_ADDRESSES - 1)
    flags, keys, at = packet.flags & TO_MANY | 1, session.address_keys, KEY_WORDS * index
    differs = (keys[at] ^ words[0]) | (keys[at + 1] ^ words[1]) | (keys[at + 2] ^ words[2])
    differs |= (keys[at + 3] ^ words[3]) | (keys[at + 4] ^ words[4]) | (keys[at + 5] ^ flags)
    if raw.likely(differs == 0):
        address = py.PyList_GetItem(session.addresses, index)
        py.Py_IncRef(address)
        return address
    for word in range(KEY_WORDS - 1):
        raw.store64(key + 8 * word, words[word])
    raw.store64(key + HEADER_BYTES, flags)
    return _new_address(session, key, index)


@inline
def _next_datagram(self: int, more_follow: int) -> int:
    session, packets = Session.at(py.PyLong_AsLongLong(self)), _packet()
    pair = py.PyTuple_New(2)
    if not pair:
        return RAISED
    lock(session)
    taken = reading.take_inline(session, packets, 1)
    if not taken:
        if not more_follow:
            waiting.update_readiness(session)
        unlock(session)
        py.Py_DecRef(pair)
        return py.PyLong_FromLongLong(0)
    packet = Packet.at(packets)
    payload = py.PyBytes_FromStringAndSize(session.origin + packet.offset, packet.length)
    words = reading.reply_words(session.origin, packet)
    if not more_follow:
        waiting.update_readiness(session)
    unlock(session)
    py.PyTuple_SetItem(pair, 0, payload)
    address = _address(session, words, packet) if payload else RAISED
    if not address:
        py.Py_DecRef(pair)
        return RAISED
    py.PyTuple_SetItem(pair, 1, address)
    return pair


@export
def next_datagram(self: int, arguments: int, count: int) -> int:
    """() -> (payload, address), or 0 if there is none.

    With any argument, the caller calls `update_readiness` after its last one.
    """
    return _next_datagram(self, count)


@routine
def _next_batch(self: int, limit: int) -> int:
    session, found = Session.at(py.PyLong_AsLongLong(self)), py.PyTuple_New(3)
    if not found:
        return RAISED
    lock(session)
    wanted = pending(session, limit)
    packets = py.PyBytes_FromStringAndSize(0, wanted * Packet.SIZE)
    taken = take(session, py.PyBytes_AsString(packets), wanted) if packets else wanted
    frames, generation = session.frames or session.no_frames, session.generation
    py.Py_IncRef(frames)
    waiting.update_readiness(session)
    unlock(session)
    if taken != wanted:
        fewer = py.PyBytes_FromStringAndSize(py.PyBytes_AsString(packets), taken * Packet.SIZE)
        py.Py_DecRef(packets)
        packets = fewer
    number = py.PyLong_FromLongLong(generation)
    py.PyTuple_SetItem(found, 0, packets)
    py.PyTuple_SetItem(found, 1, frames)
    py.PyTuple_SetItem(found, 2, number)
    if packets and number:
        return found
    py.Py_DecRef(found)
    return RAISED


@export
def next_batch(self: int, arguments: int, count: int) -> int:
    """(limit) -> the bytes of up to that many `Packet`s, their `Frames`, and their generation."""
    return _next_batch(self, integer(arguments, 0))


@routine
def _await_packet(session: Session) -> bool:
    """One sleep, unless a packet waits. False if a signal's handler raised, before any is taken."""
    lock(session)
    is_empty = pending(session, 1) == 0
    if is_empty:
        take(session, 0, 0)  # releases the last batch
    unlock(session)
    if is_empty:
        waiting.sleep(session, 1, session.longest_wait, ANY_COUNT, True)
    return not is_empty or py.PyErr_CheckSignals() & 1 == 0


@export
def await_datagram(self: int, arguments: int, count: int) -> int:
    """(): `next_datagram` for a receive with no time-out. It may still find none."""
    is_awake = _await_packet(Session.at(py.PyLong_AsLongLong(self)))
    return _next_datagram(self, 0) if is_awake else RAISED


@export
def await_batch(self: int, arguments: int, count: int) -> int:
    """(limit): likewise for `next_batch`."""
    is_awake = _await_packet(Session.at(py.PyLong_AsLongLong(self)))
    return _next_batch(self, integer(arguments, 0)) if is_awake else RAISED


@export
def address_of_packet(self: int, arguments: int, count: int) -> int:
    """(packets, origin, index) -> its Address."""
    packets, _, origin = batch_arguments(arguments)
    packet = Packet.at(packets, integer(arguments, 2))
    words = reading.reply_words(origin, packet)
    return _address(Session.at(py.PyLong_AsLongLong(self)), words, packet)


@export
def payloads(self: int, arguments: int, count: int) -> int:
    """(packets, origin) -> a list of bytes."""
    packets, count, origin = batch_arguments(arguments)
    found = py.PyList_New(count)
    for index in range(count if found else 0):
        raw.prefetch(origin + Packet.at(packets, min(index + PREFETCH, count - 1)).offset)
        packet = Packet.at(packets, index)
        payload = py.PyBytes_FromStringAndSize(origin + packet.offset, packet.length)
        if not payload:
            py.Py_DecRef(found)
            return RAISED
        py.PyList_SetItem(found, index, payload)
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
    packets, count, origin = batch_arguments(arguments)
    buffer, size, offset = _buffer(), integer(arguments, 3), integer(arguments, 4)
    if not get_buffer(argument(arguments, 2), buffer, PyBUF_WRITABLE):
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
    py.PyBuffer_Release(buffer)
    return py.PyLong_FromLongLong(short)


@export
def scatter(self: int, arguments: int, count: int) -> int:
    """(packets, origin, out, size, offset, the bytes of an int64 for each): as `records`.

    Each goes to the row with its number, which the caller has checked; none if that is negative.
    """
    packets, count, origin = batch_arguments(arguments)
    buffer, size, offset = _buffer(), integer(arguments, 3), integer(arguments, 4)
    if not get_buffer(argument(arguments, 2), buffer, PyBUF_WRITABLE):
        return RAISED
    rows, short = py.PyBytes_AsString(argument(arguments, 5)), -1
    for index in range(count):
        row, packet = raw.load64(rows + 8 * index), packets + index * Packet.SIZE
        if row >= 0:
            target = Buffer.at(buffer).start + row * size
            if _copy_heads(packet, 1, origin, offset, target, size) == 0 and short < 0:
                short = index
    py.PyBuffer_Release(buffer)
    return py.PyLong_FromLongLong(short)


@export
def address_records(self: int, arguments: int, count: int) -> int:
    """(packets, origin, local) -> the bytes of an `AddressRecord` for each."""
    packets, count, origin = batch_arguments(arguments)
    local, found = (
        integer(arguments, 2),
        py.PyBytes_FromStringAndSize(0, count * AddressRecord.SIZE),
    )
    start = py.PyBytes_AsString(found) if found else 0
    for index in range(count if found else 0):
        packet, record = Packet.at(packets, index), AddressRecord.at(start, index)
        words = reading.reply_words(origin, packet)
        raw.fill(start + index * AddressRecord.SIZE, 0, AddressRecord.SIZE)
        record.high, record.low = words[2 * local], words[2 * local + 1]
        record.ipv4 = 0 if packet.flags & IPV6 else raw.swap32(unmapped(record.low))
        record.scope = packet.interface if is_link_local(record.high) else 0
        record.port = words[4] >> 16 * local
    return found


@export
def tos_bytes(self: int, arguments: int, count: int) -> int:
    """(packets, origin) -> a byte for each."""
    packets, count, origin = batch_arguments(arguments)
    found = py.PyBytes_FromStringAndSize(0, count)
    start = py.PyBytes_AsString(found) if found else 0
    for index in range(count if found else 0):
        packet = Packet.at(packets, index)
        ip = origin + packet.offset - packet.ip_back
        raw.store8(start + index, tos_of(ip, packet.flags & IPV6 != 0))
    return found


@export
def reply_headers(self: int, arguments: int, count: int) -> int:
    """(packets, origin) -> the bytes of a header for each."""
    packets, count, origin = batch_arguments(arguments)
    found = py.PyBytes_FromStringAndSize(0, count * HEADER_BYTES)
    start = py.PyBytes_AsString(found) if found else 0
    for index in range(count if found else 0):
        raw.prefetch(origin + Packet.at(packets, min(index + PREFETCH, count - 1)).offset - 28)
        header = Send.at(start + index * HEADER_BYTES)
        reading.write_reply_header(header, origin, Packet.at(packets, index))
    return found
