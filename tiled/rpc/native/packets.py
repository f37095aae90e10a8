"""Writing packets into the channel's send rings, and reading their headers."""

import time
from typing import Final

from tiled.abi.layout import Send
from tiled.abi.session import FULL
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import I64, Layout, address_of
from tiled.port.native import port
from tiled.rdma.verbs import IbvMr
from tiled.rpc import wire
from tiled.rpc.layout import MILLISECOND, SERVING, Engine, Link, Slot
from tiled.rpc.native.foreign import usleep
from tiled.rpc.native.regions import place_in_page

ROOM_WAIT: Final = 2 * MILLISECOND
ROOM_PAUSE_US: Final = 20


class Arrival(Layout):
    """A received packet, taken apart. The step's three fields are 0 in a small one."""

    request_type: I64
    length: I64
    session: I64
    index: I64
    step: I64
    detail: I64
    value: I64
    body: I64  # what follows the header, or the step word
    body_length: I64
    route: Send  # back to its sender


@inline
def clock() -> int:
    return raw.clock_ns(time.CLOCK_MONOTONIC)


@routine
def _reserve_patiently(engine: Engine, route: Send, length: int) -> int:
    """A tile empties a ring in far less than a retransmission would take, unless it is stuck."""
    until = clock() + ROOM_WAIT
    port.flush(engine.port)
    while True:
        target = port.reserve(engine.port, route, length)
        if target >= 0:
            return target
        if target != FULL or engine.is_choked or not port.can_send(engine.port) or clock() > until:
            engine.is_choked = 1
            engine.counters.unsent += 1
            return 0
        usleep(ROOM_PAUSE_US)


@inline
def _reserve(engine: Engine, route: Send, size: int) -> int:
    target = port.reserve(engine.port, route, size)
    return _reserve_patiently(engine, route, size) if raw.unlikely(target < 0) else target


@routine
def _send_pack(engine: Engine) -> None:
    size, engine.pack_length = engine.pack_length, 0
    target = _reserve(engine, engine.pack_route, size)
    if target:
        raw.copy(target, engine.pack, size)


@inline
def flush(engine: Engine) -> None:
    if engine.pack_length:
        _send_pack(engine)
    port.flush(engine.port)


@inline
def _write_header(target: int, low: int, index: int, packet_type: int) -> None:
    raw.store64(target, low)
    raw.store64(target + 8, index | packet_type << wire.TYPE_SHIFT)


@inline
def _room_in_pack(engine: Engine, link: Link, size: int) -> int:
    used = engine.pack_length
    if raw.likely(used > 0 and engine.pack_session == link.session and used + size <= link.packet):
        engine.counters.packed += 1
    else:
        if used:
            _send_pack(engine)
        used, engine.pack_session = 0, link.session
        raw.copy(address_of(engine.pack_route), address_of(link.route), Send.SIZE)
    engine.pack_length = used + size
    return engine.pack + used


@inline
def _start(engine: Engine, route: Send, size: int, low: int, index: int, packet_type: int) -> int:
    """Write a header, and return where its packet is. 0 means as good as lost on the way."""
    if engine.pack_length:  # nothing overtakes it
        _send_pack(engine)
    target = _reserve(engine, route, size)
    if target:
        _write_header(target, low, index, packet_type)
    return target


@inline
def _low_word(request_type: int, length: int, session: int) -> int:
    return request_type | length << 8 | session << 32


@inline
def step_word(step: int, detail: int, value: int) -> int:
    return step | detail << 8 | value << 32


@inline
def is_small(link: Link, length: int) -> bool:
    return length <= link.packet - wire.HEADER


@routine
def send_control(
    engine: Engine, route: Send, packet_type: int, low: int, index: int, word: int, more: int
) -> int:
    """Returns where to write the `more` bytes after the step word, or 0."""
    target = _start(engine, route, wire.CONTROL + more, low, index, packet_type)
    if not target:
        return 0
    raw.store64(target + wire.HEADER, word)
    return target + wire.CONTROL


@inline
def _large_type(link: Link) -> int:
    return wire.LARGE_RESPONSE if link.state == SERVING else wire.LARGE_REQUEST


@inline
def send_step(engine: Engine, link: Link, index: int, word: int, more: int) -> int:
    """A control message that is about no message's body."""
    low = _low_word(0, 0, link.remote)
    return send_control(engine, link.route, _large_type(link), low, index, word, more)


@inline
def send_about(engine: Engine, link: Link, slot: Slot, length: int, word: int, more: int) -> int:
    """A control message about the slot's request or response, which has `length` bytes."""
    low = _low_word(slot.request_type, length, link.remote)
    return send_control(engine, link.route, _large_type(link), low, slot.index, word, more)


@inline
def send_message(engine: Engine, link: Link, slot: Slot) -> None:
    """The slot's whole message if it is small, else the offer of it."""
    length = slot.length
    if raw.unlikely(not is_small(link, length)):
        word = wire.OFFER
        if slot.region:
            word = step_word(wire.OFFER, place_in_page(slot.data), IbvMr.at(slot.region).rkey)
        send_about(engine, link, slot, length, word, 0)
        return
    low = _low_word(slot.request_type, length, link.remote)
    packet_type = wire.SMALL_RESPONSE if link.state == SERVING else wire.SMALL_REQUEST
    target = _room_in_pack(engine, link, wire.HEADER + length)
    _write_header(target, low, slot.index, packet_type)
    if raw.likely(target != 0):
        raw.copy(target + wire.HEADER, slot.data, length)


@inline
def _fits_its_step(arrival: Arrival) -> bool:
    step, more = arrival.step, arrival.body_length
    if step == wire.PIECE or step == wire.HELLO:  # by the session's terms; by the version
        return True
    if step == wire.FAILED:
        return more == arrival.length
    if step == wire.PULL or step == wire.CHALLENGE:
        return more == wire.CONTROL_WITH_WORD - wire.CONTROL
    if step == wire.WELCOME:
        return more == wire.GREETING - wire.CONTROL + wire.PAIR_ADDRESS * (
            arrival.request_type & wire.RDMA != 0
        )
    return more == 0 and wire.HELLO <= step <= wire.FAILED


@inline
def size_of_small(message: int) -> int:
    return wire.HEADER + (raw.load32(message) >> 8)


@inline
def is_pack(payload: int, size: int) -> bool:
    """Whether it is several small messages of one type and session, whose lengths add up."""
    if size < 2 * wire.HEADER or size_of_small(payload) >= size:
        return False
    session, packet_type = raw.load32(payload + 4), raw.load8(payload + 15) >> 6
    message, end = payload, payload + size
    while message + wire.HEADER <= end:
        if raw.load32(message + 4) != session or raw.load8(message + 15) >> 6 != packet_type:
            return False
        message += size_of_small(message)
    is_of_small = packet_type == wire.SMALL_REQUEST or packet_type == wire.SMALL_RESPONSE
    return message == end and is_of_small


@inline
def parse(arrival: Arrival, payload: int, size: int) -> int:
    """Returns the packet's type, or -1 if its length does not fit what it says it is."""
    if raw.unlikely(size < wire.HEADER):
        return -1
    low, high = raw.load64(payload), raw.load64(payload + 8)
    arrival.request_type, arrival.length = low & 0xFF, low >> 8 & wire.MAX_MESSAGE
    arrival.session, arrival.index = raw.shift_right(low, 32), high & wire.INDEX_MASK
    packet_type = raw.shift_right(high, wire.TYPE_SHIFT)
    if packet_type == wire.SMALL_REQUEST or packet_type == wire.SMALL_RESPONSE:
        arrival.step = arrival.detail = arrival.value = 0
        arrival.body, arrival.body_length = payload + wire.HEADER, size - wire.HEADER
        return packet_type if arrival.length == arrival.body_length else -1
    if size < wire.CONTROL:
        return -1
    word = raw.load64(payload + wire.HEADER)
    arrival.step, arrival.detail = word & 0xFF, word >> 8 & 0xFFFFFF
    arrival.value = raw.shift_right(word, 32)
    arrival.body, arrival.body_length = payload + wire.CONTROL, size - wire.CONTROL
    return packet_type if _fits_its_step(arrival) else -1
